"""The event loop. Nothing leaves the process until the store has it."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Final

from jobyard.control import aftermath, recovery
from jobyard.control.books import Books
from jobyard.control.execution import Execution
from jobyard.control.interventions import Interventions
from jobyard.control.notices import Notices
from jobyard.control.options import Options, Reporter
from jobyard.control.sites.local_site import LocalSite
from jobyard.control.sites.site import Site
from jobyard.control.wakeups import Wakeups
from jobyard.model.errors import JobyardError
from jobyard.model.files import STATE_FOLDER
from jobyard.model.job import LOCAL, Job
from jobyard.model.layout import BUFFERS
from jobyard.model.messages import Order, Parent, Terms
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import Attempt, State
from jobyard.schedule.capacity import Capacity
from jobyard.schedule.exit_policy import Verdict
from jobyard.schedule.scheduler import Scheduler
from jobyard.schedule.task import (
    Check,
    Discard,
    Grew,
    Instruction,
    Moved,
    Stage,
    Start,
    StartTogether,
    Stop,
    Task,
)
from jobyard.store.lease import Lease
from jobyard.store.store import Store, StoreError
from jobyard.worker.identity import ProcessId

if TYPE_CHECKING:
    from jobyard.control.buffers.buffering import Buffering
    from jobyard.notify.courier import Courier

STORE_PATIENCE: Final = 30.0  # seconds of failing to write, before the controller gives up
_TICK: Final = 0.2
_SYNC_INTERVAL: Final = 2.0


class Controller:
    def __init__(
        self,
        lease: Lease,
        store: Store,
        capacity: Capacity,
        options: Options,
        reporter: Reporter,
        courier: Courier | None,
    ) -> None:
        self.store = store
        self.reporter = reporter
        self.wakeups = Wakeups()
        records = recovery.load_records(store)
        self.scheduler = Scheduler(
            capacity,
            keep_going=options.keep_going,
            serial=max((record.serial for record in records.values()), default=0),
            seed=time.time_ns(),
        )
        self.scheduler.tick(time.time())
        self.books = Books(store, records, self.scheduler, reporter.notice)
        self.books.settlement.output_wait = options.output_wait
        self.books.is_thrifty = options.disk is not None
        self.books.run = store.last_key("runs")
        self.notices = Notices(self.books, courier)
        self.execution: Execution | None = None
        self.interventions = Interventions(self)
        self.dispatches = True
        self.site_tables: dict[str, dict[str, Any]] = {}
        self._closing = contextlib.ExitStack()
        self.sites: dict[str, Site] = {}
        self.scheduler.dispatcher.stages = True
        self.buffering: Buffering | None = None
        self.books.settlement.stage_out = lambda *ending: self.buffers().verdict(*ending)
        self._lease = lease
        self._terms = Terms(
            controller=str(ProcessId.of(os.getpid())),
            halt_on_failure=not options.keep_going,
            grace=options.grace,
            linger=options.output_wait,
        )
        self._spent: list[str] = []
        self._wound_down = False
        self._failing_since: float | None = None
        self._next_sync = 0.0
        self._unsynced = False

    @classmethod
    @contextlib.contextmanager
    def open(
        cls,
        capacity: Capacity,
        options: Options,
        reporter: Reporter,
        courier: Courier | None,
    ) -> Iterator[Controller]:
        with contextlib.ExitStack() as stack:
            lease = None
            try:
                _make_state_folder()
                lease = Lease.acquire(reporter.notice)
                stack.callback(lease.release)
                store = Store.open(lease)
            except OSError as error:
                if lease:
                    lease.check()  # a successor may have moved the files
                raise JobyardError(
                    f"cannot write to {os.path.abspath(STATE_FOLDER)}: {error.strerror}",
                    "Make room there, or run in a folder of your own with -C.",
                ) from None
            stack.callback(store.close)
            controller = cls(lease, store, capacity, options, reporter, courier)
            stack.callback(controller._close)
            if os.path.isdir(BUFFERS):  # an earlier run may have left some
                controller.buffers()
            recovery.recover(controller.books)
            controller._open_sites(options)
            for task in controller.scheduler.in_flight:
                if task.record.intent:  # repeated until it is confirmed
                    controller.stop(task)
            controller.obey()
            yield controller

    def _open_sites(self, options: Options) -> None:
        """Also those on which an earlier run has left jobs, with the options that it had."""
        wake, last = self.wakeups.wake, self.store.last_run()
        self.sites[LOCAL] = LocalSite(self.books, wake, self._terms)
        inherited = {link.allocation.site for link in self.books.links.values()} - {LOCAL}
        if (options.sites or inherited) and not options.offline:
            from jobyard.control.pilots.pilot_channel import PilotChannel
            from jobyard.control.sites.batch_site import BatchSite
            from jobyard.control.sites.connection import Connection, with_inherited

            channel = PilotChannel(wake, self.reporter.notice, options.on)
            self._closing.callback(lambda: channel.close(for_good=not self.books.links))
            for name, settings in with_inherited(options.sites, inherited, last).items():
                connection = Connection(settings)
                self._closing.callback(connection.close)
                self.sites[name] = BatchSite(connection, self.books, wake, self._terms, channel)
                self.site_tables[name] = dict(settings.table)

    def buffers(self) -> Buffering:
        if self.buffering is None:
            from jobyard.control.buffers.buffering import Buffering

            self.buffering = Buffering(self)
            self._closing.callback(self.buffering.close)
        return self.buffering

    def pump(self, finished: Callable[[], bool]) -> None:
        while True:
            self._lease.check()
            self.scheduler.tick(time.time())
            while self.wakeups.signals:
                self.interventions.signalled(self.wakeups.signals.pop(0))
            if self.execution:
                self.execution.plan.inventory.look_again()
            for site in self.sites.values():
                site.collect()
            if self.buffering:
                self.buffering.collect()
            self.books.settlement.settle()
            for site in self.sites.values():
                site.tend()
            self.obey()
            self.interventions.take_requests()
            if self.scheduler.halted:
                self.wind_down()
            if self.buffering:
                self.buffering.advance()
                self.obey()
            if self.dispatches:
                self.scheduler.dispatch()
            self.obey()
            for site in self.sites.values() if self.execution and self.dispatches else ():
                site.steer()
            if self.books.disk and self.execution:
                self.execution.revive_early()
                self.books.disk.keep_up()
            stored = self.commit()
            self.reporter.tick()
            if stored and finished():
                return
            self.wakeups.wait(_TICK)

    def commit(self, *, durable: bool = False) -> bool:
        """Store what has changed, and then act on it. False if that must be tried again."""
        store, now = self.store, time.monotonic()
        self._unsynced |= bool(store.jobs)
        try:
            self.books.archive.flush()
            # A power cut must not leave an allocation running that the store never heard of.
            store.commit(
                durable=durable
                or any(not one.native_id for one in store.allocations.values() if one)
            )
            for site in self.sites.values():
                site.send()
            if self.buffering:
                self.buffering.send()
            if self._unsynced and now >= self._next_sync:
                self._unsynced, self._next_sync = False, now + _SYNC_INTERVAL
                store.sync()
        except (StoreError, OSError) as error:
            self._lease.check()
            self._failed_to_write(error, now)
            return False
        if self._failing_since is not None:
            self._failing_since = None
            self.reporter.notice("The state folder can be written again.")
        self.notices.committed()
        self.interventions.committed()
        while self._spent and self.execution:
            if self.execution.discard(path := self._spent.pop()):
                for site in self.sites.values():
                    site.discard(path)
            self.scheduler.discarded(path)
        if self.dispatches and self.scheduler.dispatcher.has_room_to_give:
            self.wakeups.wake()  # the room can be used at once
        return True

    def save(self) -> None:
        """Commit durably, however many tries it takes."""
        self.obey()
        while not self.commit(durable=True):
            self.wakeups.wait(_TICK)

    def finish(self) -> None:
        """Store the last changes, send what is owed, and store that too."""
        self.save()
        self.notices.close()
        self.commit()

    @property
    def has_idle_workers(self) -> bool:
        return any(site.is_leaving for site in self.sites.values())

    def wind_down(self) -> None:
        if not self._wound_down:
            self._wound_down = True
            for site in self.sites.values():
                site.wind_down()
            if run := self.books.run_record:
                run.note = self.scheduler.halted
                self.store.runs[run.number] = run

    def _failed_to_write(self, error: Exception, now: float) -> None:
        if self._failing_since is None:
            self._failing_since = now
            self.reporter.notice(
                f"{error}. Nothing new starts until that works; running jobs go on."
            )
        if getattr(error, "damaged", False) or now - self._failing_since > STORE_PATIENCE:
            raise StoreError(str(error))

    def obey(self) -> None:
        while instructions := self.scheduler.take() or self._tend_guardians():
            for instruction in instructions:
                if type(instruction) is Moved:
                    self._moved(instruction)
                elif type(instruction) is Check:
                    assert self.execution
                    self.execution.check(instruction.task)
                elif type(instruction) is Stage:
                    self.buffers().stage(instruction.task, instruction.input_size)
                elif type(instruction) is Start:
                    self.start(instruction.task)
                elif type(instruction) is StartTogether:
                    self._start_together(instruction)
                elif type(instruction) is Stop:
                    self.stop(instruction.task)
                elif type(instruction) is Discard:
                    self._spent.append(instruction.path)
                elif type(instruction) is Grew:
                    self.reporter.grew(instruction.tasks)

    def _tend_guardians(self) -> list[Instruction]:
        if self.execution and self.execution.guardians:
            self.execution.guardians.tend()
        return self.scheduler.take()

    def _moved(self, move: Moved) -> None:
        record = move.task.record
        self.store.jobs[record.row] = record
        if self.buffering:
            self.buffering.moved(move)
        self.notices.job_moved(move)
        self.reporter.moved(move)
        if self.execution and self.execution.guardians:
            self.execution.guardians.moved(move)
        if record.record_file and not move.outcome:
            gated, notice = self._lease.gated, self.reporter.notice
            aftermath.record_without_attempt(move, self.books.run, gated, notice)

    def start(self, task: Task, parents: tuple[Parent, ...] = ()) -> None:
        assert self.execution
        try:
            if (lodging := self.buffering.claim(task) if self.buffering else None) is False:
                self.scheduler.returned(task)
                return
            site = self.sites[task.site]
            order = self.execution.ordering.order(
                task, parents, lodging, copies=site.copies_files(task)
            )
            link = site.place(task, order)
        except (JobyardError, OSError) as error:
            self._could_not_start(task, error)
            return
        self.books.begin(Attempt(order, link.allocation.name, self.books.run), link)

    def _start_together(self, bundle: StartTogether) -> None:
        assert self.execution
        tasks = [(stage, task) for stage, some in enumerate(bundle.stages) for task in some]
        orders: dict[Job, Order] = {}
        site = self.sites[tasks[0][1].site]
        try:
            for stage, task in tasks:
                copies = site.copies_files(task)
                orders[task.job] = self.execution.ordering.order_beside(
                    task, stage, orders, copies=copies
                )
            link = site.place_together(task, [*orders.values()], bundle.resources)
        except (JobyardError, OSError) as error:
            for _, other in tasks:
                if other is not task:
                    self.scheduler.returned(other)
            self._could_not_start(task, error)
            return
        for order in orders.values():
            self.books.begin(Attempt(order, link.allocation.name, self.books.run), link)

    def _could_not_start(self, task: Task, error: Exception) -> None:
        outcome = Outcome(Cause.EXIT_CODE, 126, detail=f"it could not be started: {error}")
        self.scheduler.end(task, outcome, Verdict(State.FAILED, str(outcome)))

    def stop(self, task: Task, *, at_once: bool = False) -> None:
        self.store.jobs[task.record.row] = task.record
        if attempt := self.books.open.get(task.record.token):
            link = self.books.links[attempt.allocation]
            if not link.over and (site := self.sites.get(link.allocation.site)):
                site.stop(link, attempt.order.token, at_once=at_once)

    def _close(self) -> None:
        for site in self.sites.values():
            site.close()
        self._closing.close()
        self.wakeups.close()


def _make_state_folder() -> None:
    if not os.path.isdir(STATE_FOLDER):
        os.makedirs(STATE_FOLDER, exist_ok=True)
        with open(f"{STATE_FOLDER}/.gitignore", "w") as file:
            file.write("*\n")
