"""The event loop: take the scheduler's instructions, carry them out, and commit what happened.

Nothing leaves the process until the store has it.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Final

from jobyard.control.claims import Admission, Claims
from jobyard.control.clean_up import delete_temporary, record_without_attempt
from jobyard.control.completion import Completion
from jobyard.control.execution import Execution
from jobyard.control.housekeeping import housekeeping
from jobyard.control.interventions import Interventions
from jobyard.control.notices import Notices
from jobyard.control.options import Options, Reporter
from jobyard.control.recovery import recover
from jobyard.control.tracker import AttemptTracker
from jobyard.control.turns import check_turn
from jobyard.control.wakeups import Wakeups
from jobyard.model.errors import JobyardError
from jobyard.model.files import STATE_FOLDER
from jobyard.model.job import LOCAL, Job
from jobyard.model.layout import BUFFERS, QUEUE
from jobyard.model.messages import WorkerSettings
from jobyard.model.order import Order, Parent
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import State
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
    StopAttempt,
    Task,
)
from jobyard.sites.context import SiteContext
from jobyard.sites.open_sites import OpenSites
from jobyard.store.job_records import JobRecords
from jobyard.store.lease import Lease
from jobyard.store.queue_files import ClientFiles, client_numbers
from jobyard.store.state_folder import make_state_folder, remedy_for, share_with_group
from jobyard.store.store import Store, StoreError
from jobyard.system import fresh
from jobyard.system.hasher import Hasher
from jobyard.system.process_id import this_process, this_user

if TYPE_CHECKING:  # a run that uses neither does not pay for importing them
    from jobyard.buffers.manager import BufferManager
    from jobyard.control.queue.server import QueueServer
    from jobyard.notify.notifier import Notifier

STORE_PATIENCE: Final = 30.0  # seconds of failing to write, before the controller gives up
TICK: Final = 0.2
_SYNC_INTERVAL: Final = 2.0
_LEAVING: Final = 5.0  # seconds to wait for an idle worker to say goodbye
_LOCAL_LISTING: Final = 0.005  # seconds between looks for new clients
_NETWORK_LISTING: Final = 0.1
_FOR_EACH_CLIENT: Final = 2e-5  # so that listing takes a tenth of the time at most


class Controller:
    scheduler_type = Scheduler

    def __init__(
        self,
        store: Store,
        capacity: Capacity,
        options: Options,
        reporter: Reporter,
        notifier: Notifier | None,
    ) -> None:
        self.store = store
        self.reporter = reporter
        self.wakeups = Wakeups()
        self.records = records = JobRecords(store)
        store.run_number = store.last_key("runs")
        self.scheduler = scheduler = self.scheduler_type(
            capacity,
            keep_going=options.keep_going,
            serial=max((record.serial for record in records.values()), default=0),
            seed=time.time_ns(),
            has_buffers=True,
        )
        scheduler.tick(time.time())
        self.attempts = attempts = AttemptTracker(store, records, scheduler, reporter.notice)
        self.was_cut_short = store.was_cut_short()
        self.may_adopt = not self.was_cut_short and not store.damage  # see `Assessor`
        self.claims = Claims(attempts)
        self.admission: Admission = self.claims
        worker_settings = WorkerSettings(
            controller=this_process(),
            halt_on_failure=not options.keep_going,
            grace=options.grace,
            linger=options.output_wait,
            user=this_user(),
        )
        self.sites = OpenSites(
            SiteContext(
                attempts,
                attempts.allocations,
                scheduler,
                store,
                worker_settings,
                reporter.notice,
                self.wakeups.wake,
                self._outputs_staying,
                self._give_up,
            )
        )
        # Two, so that a finished job does not wait behind the sources of all that are to come.
        self.source_hasher = Hasher(reporter.progress, self.wakeups.wake)
        self._output_hasher = Hasher(reporter.progress, self.wakeups.wake)
        self.completion = Completion(
            attempts,
            self.sites,
            self.open_buffers,
            hasher=self._output_hasher,
            wake=self.wakeups.wake,
            output_wait=options.output_wait,
            drops_temporary=options.disk is not None,
        )
        self.notices = Notices(
            store, records, self.completion.setbacks, notifier, reporter.notice, options.notify
        )
        self.interventions = Interventions(attempts, self.claims, self.sites, reporter)
        self.execution: Execution | None = None  # once there is a plan to carry out
        self.buffers: BufferManager | None = None  # once a job needs one
        self.server: QueueServer | None = None  # once the queue has a client
        self.hands_on = True  # on leaving, it starts a successor if clients need one
        self._serves = False
        self._next_listing = 0.0
        self._listing_gap = _NETWORK_LISTING if fresh.View().may_be_stale else _LOCAL_LISTING
        self._has_halted = False
        self._output_wait = options.output_wait
        self._spent: list[str] = []  # temporary files to delete after the next commit
        self._failing_since: float | None = None
        self._next_sync = self._next_line = 0.0

    @classmethod
    @contextlib.contextmanager
    def open(
        cls,
        capacity: Capacity,
        options: Options,
        reporter: Reporter,
        notifier: Notifier | None,
        *,
        serves: bool = False,
    ) -> Iterator[Controller]:
        """Take the folder's lease, and catch up with what has happened since the last holder.

        Unless it `serves` the queue's clients, they wait for the next.
        """
        with contextlib.ExitStack() as leaving, contextlib.ExitStack() as stack:
            lease = None
            try:
                make_state_folder()
                lease = Lease.acquire(reporter.notice)
                stack.callback(lease.release)
                stack.callback(share_with_group)
                store = Store.open(lease)
                share_with_group()
            except OSError as error:
                if lease:
                    lease.check()  # a successor may have moved the files
                raise JobyardError(
                    f"cannot write to {os.path.abspath(STATE_FOLDER)}: {error.strerror}",
                    remedy_for(error),
                ) from None
            stack.callback(store.close)
            controller = cls(store, capacity, options, reporter, notifier)
            stack.callback(controller.close)
            if os.path.isdir(BUFFERS):  # an earlier run may have left some
                controller.open_buffers()
            recover(controller.attempts, controller.completion)
            if not options.out_of_turn:
                check_turn(controller.attempts, controller.save)
            stack.enter_context(housekeeping(controller.attempts, options.cache.software_size))
            controller.sites.open(options.sites, options.on, offline=options.offline, serves=serves)
            for task in controller.scheduler.in_flight:
                if task.record.intent:  # repeated until it is confirmed
                    controller._stop(task)
            controller._apply_instructions()
            leaving.callback(controller._hand_on)
            controller._serves = serves
            with contextlib.suppress(OSError):  # a folder that is there takes one call to look into
                os.mkdir(QUEUE)
            controller._serve_clients()
            yield controller

    def open_buffers(self) -> BufferManager:
        if self.buffers is None:
            from jobyard.buffers.context import BufferContext
            from jobyard.buffers.manager import BufferManager

            attempts, notice = self.attempts, self.reporter.notice
            self.buffers = BufferManager(
                BufferContext(
                    self.scheduler,
                    self.store,
                    self.records,
                    attempts.open,
                    notice,
                    self._output_wait,
                )
            )
        return self.buffers

    def run_until(self, is_finished: Callable[[], bool], *, dispatches: bool = True) -> None:
        """Turn the event loop until `is_finished`, with all that has happened stored."""
        scheduler, sites = self.scheduler, self.sites.values()
        while True:
            self.store.check_lease()
            scheduler.tick(time.time())
            while self.wakeups.signals:
                self.interventions.apply_signal(self.wakeups.signals.pop(0))
                self._has_halted = False  # it may have left more jobs to the clients
            if execution := self.execution:
                execution.plan.inventory.look_again()
                execution.resume_checks()
            # What has ended
            for site in sites:
                site.collect()
            if self.buffers:
                self.buffers.collect()
            self.completion.complete_attempts(execution)
            for site in sites:
                site.watch_nodes()
            self._apply_instructions()
            # What people have asked for
            for request in self.interventions.take_requests():
                self.interventions.apply_request(request)
                self._apply_instructions()
            self._serve_clients()
            if scheduler.halted and not self._has_halted:
                self._has_halted = True
                self.sites.take_back()
                if self.server:
                    self.server.joined.take_over_from_own_run()
            # What can start
            if self.buffers:
                self.buffers.advance(has_asked_for_all=bool(execution) and dispatches)
                self._apply_instructions()
            if dispatches:
                scheduler.dispatch()
            self._apply_instructions()
            for site in sites if (execution or self.server) and dispatches else ():
                site.size_pilots()
            if execution:
                execution.keep_to_disk_budget()
            self._note_line()
            is_stored = self.commit()
            if is_stored and dispatches and scheduler.has_room_to_give:
                self.wakeups.wake()  # the room can be used at once
            self.source_hasher.report_progress()
            self._output_hasher.report_progress()
            self.reporter.tick()
            if is_stored and is_finished():
                return
            self.wakeups.wait(TICK)

    def commit(self, *, durable: bool = False) -> bool:
        """Store what has changed, and then act on it. False if that must be tried again."""
        store, now = self.store, time.monotonic()
        try:
            self.completion.archive.flush()
            self.interventions.flush()
            # A power cut must not leave an allocation running that the store never heard of.
            store.commit(durable=durable or store.has_new_allocations)
            for site in self.sites.values():
                site.send()
            if self.buffers:
                self.buffers.send()
            if self.server:
                self.server.committed()
            if store.has_unsynced_jobs and now >= self._next_sync:
                self._next_sync = now + _SYNC_INTERVAL
                store.sync()
        except (StoreError, OSError) as error:
            store.check_lease()
            self._failed_to_write(error, now)
            return False
        if self._failing_since is not None:
            self._failing_since = None
            self.reporter.notice("The state folder can be written again.")
        self.notices.committed()
        self.interventions.committed()
        self._discard_spent()
        return True

    def wind_down(self) -> None:
        """Let the workers and pilots go, unless a successor is to go on with clients' jobs."""
        self._serves, sites, batch = False, self.sites.values(), self.sites.batch.values()
        deadline = time.monotonic() + _LEAVING
        if hands_over := bool(self.server and self.server.has_work):
            self.sites[LOCAL].take_back()
        else:
            self.sites.wind_down()

        def is_ready() -> bool:
            if hands_over:
                return not any(site.is_submitting for site in batch)
            return not any(site.is_leaving for site in sites)

        self.run_until(lambda: time.monotonic() > deadline or is_ready(), dispatches=not hands_over)

    def save(self) -> None:
        """Commit durably, however many tries it takes."""
        self._apply_instructions()
        while not self.commit(durable=True):
            self.wakeups.wait(TICK)

    def finish(self) -> None:
        """Store the last changes, send the notices that are owed, and store that too."""
        self.save()
        self.notices.close()
        self.commit()

    def start(self, task: Task, parents: tuple[Parent, ...] = ()) -> None:
        """Order an attempt of a job, which may be ahead of the end of its `parents`."""
        site, run = self.sites[task.site], 0
        try:
            copies = site.copies_files(task)
            if task.client and self.server:
                order, run = self.server.build_order(task, copies=copies)
            else:
                assert self.execution
                inventory = self.execution.plan.inventory
                if (
                    paths := self.buffers.claim(task, inventory) if self.buffers else None
                ) is False:
                    self.scheduler.returned(task)
                    return
                order = self.execution.orders.build_order(task, parents, paths, copies=copies)
            allocation = site.place(task, [order], order.resources)
        except (JobyardError, OSError) as error:
            self._could_not_start(task, error)
            return
        self.attempts.begin(order, allocation, run)

    def _serve_clients(self) -> None:
        """Take the requests of the queue's clients."""
        if not self._serves:
            return
        if self.sites.unreachable:
            self.sites.try_again()
        numbers = []
        if (now := time.monotonic()) >= self._next_listing:
            numbers = client_numbers()
            self._next_listing = now + self._listing_gap + len(numbers) * _FOR_EACH_CLIENT
        if numbers and not self.server:
            from jobyard.control.queue.server import QueueServer

            parts = self.attempts, self.claims, self.completion, self.sites, self.source_hasher
            self.server = QueueServer(*parts, may_adopt=self.may_adopt)
        if server := self.server:
            for client, request in server.take_requests(numbers):
                server.apply_request(client, request)
                self._apply_instructions()
            self._apply_instructions()

    def _discard_spent(self) -> None:
        while self._spent and self.execution:
            if self.execution.discard(path := self._spent.pop(), self._delete_temporary):
                for site in self.sites.values():
                    site.discard(path)
            self.scheduler.discarded(path)

    def _delete_temporary(self, path: str) -> bool:
        assert self.execution
        if self.server and self.server.joined.keeps(
            path, self.execution.plan.graph.producers[path].id
        ):
            return False
        return delete_temporary(path, self.store, self.reporter.notice)

    def _apply_instructions(self) -> None:
        while instructions := self.scheduler.take() or self._start_finalizers():
            for instruction in instructions:
                if type(instruction) is Moved:
                    self._moved(instruction)
                elif type(instruction) is Check:
                    self._check(instruction.task)
                elif type(instruction) is Stage:
                    self._stage(instruction)
                elif type(instruction) is Start:
                    if self.server and self.server.writer_for(instruction.task):
                        self.scheduler.returned(instruction.task)  # its next check waits
                    else:
                        self.start(instruction.task)
                elif type(instruction) is StartTogether:
                    self._start_together(instruction)
                elif type(instruction) is StopAttempt:
                    self._stop(instruction.task)
                elif type(instruction) is Discard:
                    self._spent.append(instruction.path)
                elif type(instruction) is Grew:
                    self.reporter.grew(instruction.tasks)

    def _check(self, task: Task) -> None:
        server = self.server
        if server and (writer := server.writer_for(task)) and self.scheduler.wants_answer(task):
            server.readers.wait(task, writer)
        elif server and task.client:
            server.check(task)
        elif self.execution:
            self.execution.check(task)

    def _note_line(self) -> None:
        """Store what the runs may use and, once a second, which jobs are next."""
        store, selector = self.store, self.scheduler.selector
        if not (store.run or self.server):
            return
        now, known = time.monotonic(), store.controller_state.capacity
        if now >= self._next_line or not selector.shares <= known.keys():
            self._next_line = now + 1
            capacity = self.scheduler.capacity.amounts()
            capacity |= {name: selector.capacity[name] for name in selector.shares}
            line = self.scheduler.line()
            store.change_controller_state(process=this_process(), capacity=capacity, line=line)

    def _start_finalizers(self) -> list[Instruction]:
        if self.execution and self.execution.finalizers:
            self.execution.finalizers.start_due()
        return self.scheduler.take()

    def _moved(self, move: Moved) -> None:
        record = move.task.record
        self.records.save(record)
        if self.buffers:
            self.buffers.moved(move)
        self.notices.job_moved(move)
        if move.task.is_own:
            self._report(move)
        if self.server:
            self.server.moved(move)
        if self.execution and self.execution.finalizers:
            self.execution.finalizers.moved(move)
        if record.record_file and not move.outcome and self.store.lease_number:
            store = self.store
            record_without_attempt(move, store.run_number, store.gated, self.reporter.notice)

    def _report(self, move: Moved) -> None:
        record = move.task.record
        self.reporter.moved(move)
        is_trouble = move.outcome and move.state in (State.FAILED, State.HELD)
        if is_trouble and (attempt := self.completion.setbacks.get(record.id)):
            self.reporter.troubled(record, attempt)

    def _stage(self, instruction: Stage) -> None:
        assert self.execution
        task, inventory = instruction.task, self.execution.plan.inventory
        client = site.client if (site := self.sites.batch.get(task.site)) else None
        self.open_buffers().stage(
            task,
            inventory,
            instruction.input_size,
            client.settings.for_rule(task.job.rule.name)[1] if client else None,
            shares_files=not (client and client.job_settings.sandbox),
        )

    def _start_together(self, bundle: StartTogether) -> None:
        assert self.execution
        tasks = [(stage, task) for stage, some in enumerate(bundle.stages) for task in some]
        orders: dict[Job, Order] = {}
        site, builder = self.sites[tasks[0][1].site], self.execution.orders
        try:
            for stage, task in tasks:
                copies = site.copies_files(task)
                orders[task.job] = builder.build_member_order(task, stage, orders, copies=copies)
            allocation = site.place(task, [*orders.values()], bundle.resources)
        except (JobyardError, OSError) as error:
            for _, other in tasks:
                if other is not task:
                    self.scheduler.returned(other)
            self._could_not_start(task, error)
            return
        for order in orders.values():
            self.attempts.begin(order, allocation)

    def _could_not_start(self, task: Task, error: Exception) -> None:
        outcome = Outcome(Cause.EXIT_CODE, 126, detail=f"it could not be started: {error}")
        self.scheduler.end(task, outcome, Verdict(State.FAILED, str(outcome)))

    def _give_up(self, tasks: list[Task], error: JobyardError) -> None:
        """Stop the runs that a site cannot serve, and hold the jobs of other clients."""
        if any(task.is_own for task in tasks):
            raise error
        reason = ". ".join(filter(None, (error.problem, error.remedy)))
        for task in self.server.joined.stop_runs(tasks, error) if self.server else tasks:
            self.scheduler.stop(task, State.HELD, reason, by_user=False)

    def _stop(self, task: Task) -> None:
        self.records.save(task.record)
        if allocation := self.attempts.allocation_of(task):
            self.sites.stop(allocation, task.record.token)

    def _outputs_staying(self, paths: tuple[str, ...]) -> dict[str, bool]:
        intermediates = self.execution and self.execution.intermediates
        return intermediates.staying(paths) if intermediates else {}

    def _failed_to_write(self, error: Exception, now: float) -> None:
        if self._failing_since is None:
            self._failing_since = now
            self.reporter.notice(
                f"{error}. Nothing new starts until that works; running jobs go on."
            )
        if getattr(error, "damaged", False) or now - self._failing_since > STORE_PATIENCE:
            raise StoreError(str(error))

    def _hand_on(self) -> None:
        """Start a successor for the clients. The lease is free by now, so none can be missed."""
        numbers, server = client_numbers(), self.server
        if not self.hands_on or not any(ClientFiles(number).is_ours() for number in numbers):
            return
        if not server or server.has_work or server.has_unread(numbers):
            from jobyard.control.queue.client import start_controller

            start_controller()

    def close(self) -> None:
        if self.server:
            self.server.close()
        self.source_hasher.close()
        self._output_hasher.close()
        self.sites.close()
        if self.buffers:
            self.buffers.close()
        self.wakeups.close()
