"""The worker's event loop: one thread, woken by signals. Only hashing has others."""

from __future__ import annotations

import contextlib
import faulthandler
import math
import os
import select
import signal
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Final

from jobyard.model import messages
from jobyard.model.errors import JobyardError
from jobyard.model.files import DIRECTORY
from jobyard.model.layout import Spool
from jobyard.model.messages import Finishing, Offer, Receipt, Returned, Started, WorkerSettings
from jobyard.model.order import Order
from jobyard.model.outcome import EXPIRED, Cause, Outcome
from jobyard.model.printable import printable
from jobyard.system import fresh, kernel
from jobyard.system.claim import latest_lease
from jobyard.system.files import remove, remove_quietly
from jobyard.system.mailbox import Reader, Writer
from jobyard.system.observe import have_stamps
from jobyard.system.process_id import WAKEUP_SIGNAL, ProcessId, node_name
from jobyard.system.processes import Orphans
from jobyard.worker import outputs
from jobyard.worker.capture import Capture
from jobyard.worker.neighbours import Neighbours, narrow_slurm_variables
from jobyard.worker.pipes import PipedJobs, fail_if_replaced
from jobyard.worker.preconditions import Preconditions, share_gpus
from jobyard.worker.running import Running
from jobyard.worker.spawn import Spawner

if TYPE_CHECKING:
    from jobyard.model.files import FileState
    from jobyard.worker.call_processes import CallProcesses
    from jobyard.worker.hashing import OutputHashing
    from jobyard.worker.staging_steps import StagingSteps

_TICK: Final = 0.5
_HASHING_TICK: Final = 0.02
_FREEZE: Final = 2 * _TICK  # oversleeping by this much, then SIGCONT, means we were suspended
_NO_GAP: Final = (-math.inf, -math.inf)
_WAIT_FLAGS: Final = os.WNOHANG | os.WUNTRACED | os.WCONTINUED
_COULD_NOT_START: Final = 126


class Worker:
    def __init__(
        self,
        spool: Spool,
        offer: Offer | None = None,
        relay: ProcessId | None = None,
        patience: float = math.inf,
    ) -> None:
        """Set up the worker.

        A pilot makes an `offer`, wakes its `relay`, and leaves when idle for `patience`.
        """
        now = time.monotonic()
        self.exit_status = 0
        self._offer = offer
        self._relay = relay
        self._patience = patience
        self._deadline = now + offer.lifetime if offer and offer.lifetime else math.inf
        self._last_busy = self._next_heartbeat = now
        self._spool = spool
        self._inbox: Reader[messages.Instruction] = Reader(spool.inbox, messages.Instruction)
        self._journal = Writer(spool.journal, keep_open=True)
        self._capture = Capture(spool)
        self._neighbours = Neighbours() if offer else None
        self._spawner = Spawner(narrow_slurm_variables if offer and offer.slurm_job else None)
        self._orphans = Orphans()
        self._writing_late: set[int] = set()  # the tokens of which the controller has been told so
        self._preconditions = Preconditions()
        self._settings = WorkerSettings()
        self._controller: ProcessId | None = None
        self._queue: deque[Order] = deque()
        self._running: dict[int, Running] = {}
        self._stagings: dict[
            int, tuple[Order, StagingSteps]
        ] = {}  # of attempts that are staged here
        self._on_leaving: dict[str, Callable[[], None]] = {}  # by pool
        self._delivered: dict[int, tuple[FileState, ...]] = {}  # see `Receipt`
        self._pipelines: dict[tuple[int, ...], PipedJobs] = {}  # that have begun
        self._succeeded: set[int] = set()  # the tokens, in an allocation that is no pilot's
        self._hashing: OutputHashing | None = None  # once a job has made a large output
        self._cores = self._memory = 0  # in use
        self._closing = False  # no more orders are taken
        self._refill_at = 0  # the controller is woken when the queue is this short
        self._urgent = False  # the controller should hear of the journal's news at once
        self._failed_at = 0  # the journal's size before the last failure's receipt
        self._oom_kills = kernel.oom_kills()

    def run(self) -> None:
        """Work until there is no more to do.

        An exception is noted in the journal, and raised. A fatal signal is told on standard error.
        """
        faulthandler.enable(2)
        try:
            self._loop()
        except Exception as error:
            self._journal.add(messages.Crashed(printable(f"{type(error).__name__}: {error}")[:500]))
            self._urgent = True
            self._capture.close_descriptors()  # it may have run out of them
            self._flush()
            raise

    def _loop(self) -> None:
        wakeups = _catch(
            signal.SIGCHLD, signal.SIGCONT, signal.SIGTERM, signal.SIGINT, WAKEUP_SIGNAL
        )
        self._journal.add(messages.Joined(node_name(), self._offer))
        self._urgent = True
        next_poll, signals, last_round, gap = 0.0, b"", time.monotonic(), _NO_GAP
        while True:
            now = time.monotonic()
            if now - last_round > _FREEZE:
                gap = last_round, now
            last_round = now
            if signal.SIGCONT in signals and now - gap[1] < _FREEZE:
                for running in self._running.values():
                    running.note_freeze(*gap)
                gap = _NO_GAP
            if signal.SIGTERM in signals or signal.SIGINT in signals:
                self._evict("its worker was told to end", now)
            if now >= self._deadline:
                self._deadline = math.inf
                self._evict(EXPIRED, now)
            if self._running or self._hashing:
                self._last_busy = now
            if now >= next_poll or WAKEUP_SIGNAL in signals:
                self._read_inbox(now)
                next_poll = now + self._settings.poll
            due = min(next_poll, self._watch_jobs(now))
            if self._start_what_fits():
                due = min(due, *(running.due for running in self._running.values()), next_poll)
            if self._hashing:
                self._add_receipts(self._hashing.take_finished())
                due = min(due, now + _HASHING_TICK)
            if self._flush() and self._closing and not self._has_work():
                break
            ready = select.select([wakeups], [], [], max(0, due - time.monotonic()))[0]
            # A signal that comes as the time runs out must still be seen before any job ends.
            ready = ready or select.select([wakeups], [], [], 0)[0]
            signals = os.read(wakeups, 4096) if ready else b""
        self._capture.close()
        for tidy_up in self._on_leaving.values():
            tidy_up()
        self._journal.add(messages.Left())
        self._urgent = True
        self._flush()

    def _has_work(self) -> bool:
        return bool(self._running or self._queue or self._hashing)

    def _read_inbox(self, now: float) -> None:
        # Looked at first, so that whatever a controller wrote before dying is still read.
        abandoned = self._controller is not None and self._controller.is_alive() is False
        for message in self._inbox.read():
            match message:
                case WorkerSettings():
                    self._settings = message
                    self._controller = ProcessId.parse(message.controller)
                case messages.Orders():
                    self._accept(message)
                case messages.Stop():
                    self._stop(message, now)
                case messages.Close():
                    self._closing = True
                    self._give_back_queue()
        if now >= self._next_heartbeat:
            self._next_heartbeat = now + self._settings.poll / 2
            try:
                os.utime(self._spool.claim)
            except OSError as error:
                abandoned |= isinstance(error, FileNotFoundError)
        if self._settings.sandbox and os.path.isdir(f"{self._spool.stem}.arriving"):
            self._last_busy = now  # its relay is fetching inputs
        idle = not self._has_work() and now - self._last_busy > self._patience
        self._closing |= abandoned or idle

    def _accept(self, batch: messages.Orders) -> None:
        if batch.lease and batch.lease < latest_lease():
            # A frozen controller may have written them after its successor had looked here.
            self._give_back(batch.orders)
            return
        self._queue += batch.orders
        if self._settings.direct:
            share_gpus(batch.orders)
            if len(batch.orders) == 1:
                batch.orders[0].executable.imports = ()  # no other job would share them
        if not self._settings.is_local:  # else the controller has looked, on this very machine
            self._preconditions.prepare(batch.orders, time.monotonic(), self._settings.linger)
        self._refill_at = len(self._queue) // 3
        if self._closing or (self._failed_at and batch.seen <= self._failed_at):
            self._give_back_queue()
        self._closing |= batch.last

    def _stop(self, request: messages.Stop, now: float) -> None:
        tokens = set(request.tokens)
        tokens.update(
            [mate for one in self._queue if one.token in tokens for mate in one.peers.mates]
        )
        self._give_back([order for order in self._queue if order.token in tokens])
        if self._inbox.damage:  # an order that is not here may have been in a damaged line
            held = chain(self._queue, (running.order for running in self._running.values()))
            if lost := tokens.difference(order.token for order in held):
                self._journal.add(Returned(sorted(lost), self._closing))
                self._urgent = True
        self._queue = deque(order for order in self._queue if order.token not in tokens)
        for running in self._running.values():
            if running.order.token in tokens and not request.only_waiting:
                running.stop(Cause.CANCELLED, "", now, at_once=request.at_once)
        if self._hashing and not request.only_waiting:
            self._add_receipts(self._hashing.give_up(tokens))

    def _evict(self, why: str, now: float) -> None:
        self._closing = True
        self._give_back_queue()
        for running in self._running.values():
            running.stop(Cause.PREEMPTED, why, now)
        if self._hashing:
            self._add_receipts(self._hashing.give_up())

    def _give_back_queue(self) -> None:
        self._give_back(list(self._queue))
        self._queue.clear()

    def _give_back(self, orders: list[Order]) -> None:
        if orders:
            self._journal.add(Returned([order.token for order in orders], self._closing))
            self._urgent = True

    def _watch_jobs(self, now: float) -> float:
        """Reap the running jobs, and enforce their limits. Returns when that is next needed."""
        if calls := self._spawner.calls:
            self._finish_calls(calls, now)
        try:
            while (reaped := os.wait4(-1, _WAIT_FLAGS))[0]:
                if calls and (os.WIFEXITED(reaped[1]) or os.WIFSIGNALED(reaped[1])):
                    calls.dismiss(reaped[0])
                if running := self._running.get(reaped[0]):
                    running.note(reaped[1], reaped[2], now)
                elif os.WIFEXITED(reaped[1]) or os.WIFSIGNALED(reaped[1]):
                    for running in self._running.values():
                        if reaped[0] in running.members:
                            running.note_orphan(*reaped)
        except ChildProcessError:
            pass
        due = now + _TICK
        for running in list(self._running.values()):
            if running.due <= now and running.check(now):
                del self._running[running.pid]
                if running.order.token in self._stagings:
                    self._take_staging_step(running.order.token, running.slot, running.outcome())
                    due = now
                elif running.order.token > 0:
                    self._finish(running.order, running.slot, running.outcome())
            else:
                due = min(due, running.due)
                if running.is_writing_late and running.order.token not in self._writing_late:
                    self._writing_late.add(running.order.token)
                    reason = "its command has ended, but a process that it started is still writing"
                    self._journal.add(Finishing(running.order.token, reason))
        for mates, pipeline in self._pipelines.items():
            members = [one for one in self._running.values() if one.order.peers.mates == mates]
            pipeline.check(members, now)
            due = min([due, *(one.due for one in members)])
        return due

    def _finish_calls(self, calls: CallProcesses, now: float) -> None:
        for pid, end in calls.take_ends():
            running = self._running[pid]
            if outcome := running.outcome_of_call(end, now):
                del self._running[pid]
                self._finish(running.order, running.slot, outcome, end.value)
            else:
                calls.dismiss(pid)

    def _start_what_fits(self) -> bool:
        """Start the jobs that fit, strictly in order, so that nothing overtakes a wide job."""
        queue, started = self._queue, False
        while queue:
            first = queue[0]
            orders = list(islice(queue, len(first.peers.mates) or 1))
            if self._running and not self._has_room_for(orders):
                break
            now = time.monotonic()
            verdicts = [self._preconditions.may_start(order, now) for order in orders]
            if None in verdicts:
                break
            if False in verdicts or (
                first.conditions.needs and now + first.conditions.needs > self._deadline
            ):
                self._closing = True
                self._give_back_queue()
                break
            for _ in orders:
                queue.popleft()
            if first.peers.stage and any(
                one.token not in self._succeeded for one in first.peers.awaited
            ):
                self._give_back(orders)
                continue
            for order in orders:
                self._start(order)
            started = True
        return started and bool(self._running)

    def _has_room_for(self, orders: list[Order]) -> bool:
        if self._neighbours and not self._neighbours.admit(orders[0]):
            return False
        cores, memory = self._cores, self._memory
        for order in orders:
            cores, memory = cores + order.resources.cores, memory + order.memory
        if 0 < self._settings.cores < cores or 0 < self._settings.memory < memory:
            return False
        stage = orders[0].peers.stage
        return not stage or all(one.order.peers.stage == stage for one in self._running.values())

    def _start(self, order: Order) -> None:
        slot = self._capture.take()
        self._cores += order.resources.cores
        self._memory += order.memory
        if self._neighbours:
            self._neighbours.note_start(order)
        self._urgent |= len(self._queue) <= self._refill_at
        if self._urgent:
            self._refill_at = 0
        if order.peers.mates:
            self._pipelines.setdefault(order.peers.mates, PipedJobs(len(order.peers.mates)))
        try:
            for path in order.outputs if self._settings.sandbox else ():
                remove(path)
            kept = outputs.make_room(order)
            if order.peers.mates:
                self._pipelines[order.peers.mates].add(order)
            self._journal.add(Started(order.token, round(time.time(), 3), slot, kept, order.job))
            self._journal.flush()  # nothing runs unless it is known to have started
            if order.transfers.on_node or order.transfers.urls:
                self._stagings[order.token] = order, self._staging_steps(order)
                self._take_staging_step(order.token, slot, None)
                return
            now = time.monotonic()
            output = self._capture.descriptor(slot)
            pid = self._spawner.spawn(order, output, self._capture.script_path(slot))
        except (OSError, ValueError) as error:
            detail = f"it could not be started: {error}"
            self._finish(order, slot, Outcome(Cause.EXIT_CODE, _COULD_NOT_START, detail=detail))
        else:
            self._running[pid] = Running(
                order, pid, slot, self._settings, self._running, self._orphans, now
            )

    def _staging_steps(self, order: Order) -> StagingSteps:
        if order.transfers.urls:
            from jobyard.worker import url_staging

            deliver = partial(self._delivered.__setitem__, order.token)
            return url_staging.staging_steps(order, deliver, self._settings.sandbox)
        from jobyard.worker import buffer_staging

        return buffer_staging.staging_steps(order, self._journal, self._flush, self._on_leaving)

    def _take_staging_step(self, token: int, slot: int, last: Outcome | None) -> None:
        """Start the attempt's next process; or end it, and then tear its buffer down."""
        order, steps = self._stagings[token]
        try:
            self._spawn_step(steps.send(last) if last else next(steps), slot)
            return
        except StopIteration as end:
            outcome, teardown = end.value
        except (OSError, ValueError, JobyardError) as error:
            detail = f"it could not be started: {error}"
            outcome, teardown = Outcome(Cause.EXIT_CODE, _COULD_NOT_START, detail=detail), None
        del self._stagings[token]
        self._finish(order, slot, outcome)
        if teardown and self._flush():
            with contextlib.suppress(OSError):  # else a sweep does it
                self._spawn_step(teardown, None)

    def _spawn_step(self, step: Order, slot: int | None) -> None:
        output = 2 if slot is None else self._capture.descriptor(slot)
        pid = self._spawner.spawn(step, output, self._capture.script_path(slot or 0))
        now = time.monotonic()
        self._running[pid] = Running(
            step, pid, slot or 0, self._settings, self._running, self._orphans, now
        )

    def _finish(self, order: Order, slot: int, outcome: Outcome, value: bytes = b"") -> None:
        self._last_busy = time.monotonic()
        self._cores -= order.resources.cores
        self._memory -= order.memory
        vouched = (
            self._settings.direct and self._oom_kills is not None and kernel.has_own_control_group()
        )
        if self._neighbours:
            self._neighbours.judge(order.token, outcome, self._running.values())
        elif self._was_killed_for_memory(outcome, alone=vouched):
            outcome.cause, outcome.detail = Cause.OUT_OF_MEMORY, "the kernel killed a process"
        delivered = self._delivered.pop(order.token, ())
        stored = {state.path: state for state in delivered} if delivered else None
        if pipeline := self._pipelines.get(order.peers.mates):
            fail_if_replaced(order, outcome)
        succeeded = outcome.cause is Cause.SUCCESS
        awaits_copy = succeeded and bool(order.transfers.buffer) and not order.transfers.on_node
        # A folder may be there before the copy has filled it, as when it holds a log.
        is_partial = awaits_copy and (order.logs or any(mark & DIRECTORY for mark in order.marks))
        made = outputs.collect(order, stored) if succeeded and not is_partial else None
        if made is not None and self._settings.direct:
            self._succeeded.add(order.token)
        elif order.on_exit.fails_allocation:
            self.exit_status = 1
        if pipeline and pipeline.end(order, outcome, self._last_busy, self._settings.grace):
            del self._pipelines[order.peers.mates]
        log = self._capture.release(slot, order.token)
        self._urgent |= not self._queue or made is None
        missing = made is None and not all(map(fresh.View().exists, order.files))
        steady = bool(order.sources) and have_stamps(order.sources)
        receipt = Receipt(order.token, outcome, made, log, vouched, delivered, missing, steady)
        receipt.value = value
        for state in made or ():
            receipt.has_unread |= state.is_unread
        if receipt.has_unread and not self._settings.sandbox:  # whose results must first get home
            self._hash_outputs(order, receipt)
        elif made is None and not awaits_copy and self._settings.halt_on_failure:
            self._report_failure(receipt)
        else:
            self._journal.add(receipt)
        if order.conditions.scratch and os.path.lexists(order.conditions.scratch):
            self._flush()
            remove_quietly(order.conditions.scratch)

    def _report_failure(self, receipt: Receipt) -> None:
        """Start nothing until the controller has heard of it, and decided whether the run goes on.

        The receipt goes first, since the controller may read a write that is only half done.
        """
        self._flush()
        self._failed_at, self._urgent = self._journal.size, True
        self._journal.add(receipt)
        self._give_back_queue()

    def _hash_outputs(self, order: Order, receipt: Receipt) -> None:
        """Start hashing a job's large outputs.

        Its success is recorded first, so that this can be cut short at no loss.
        """
        from jobyard.worker.hashing import OutputHashing

        reason = "it has ended, and its outputs are being hashed"
        self._journal.add(Finishing(order.token, reason, receipt))
        self._urgent = True
        self._flush()
        if self._hashing is None:
            self._hashing = OutputHashing()
        self._hashing.add(order, receipt)

    def _add_receipts(self, receipts: list[Receipt]) -> None:
        if receipts:
            self._journal.add(*receipts)
            self._urgent = True

    def _was_killed_for_memory(self, outcome: Outcome, *, alone: bool) -> bool:
        """Whether the kernel killed the job for memory.

        Where others share the kernel's count, only a job that died of SIGKILL is blamed.
        """
        if outcome.cause not in (Cause.SUCCESS, Cause.SIGNAL, Cause.EXIT_CODE):
            return False
        if not alone and signal.SIGKILL not in (outcome.signal, (outcome.exit_code or 0) - 128):
            return False
        before, self._oom_kills = self._oom_kills, kernel.oom_kills()
        return before != self._oom_kills

    def _flush(self) -> bool:
        """Write the journal's new entries.

        False if the disk is full. The entries are kept, and nothing is lost by waiting.
        """
        try:
            self._journal.flush()
        except FileNotFoundError:
            self._closing = True  # the state folder was deleted, so no one will ever read them
            self._queue.clear()
            return True
        except OSError:
            return False
        if self._urgent and (listener := self._relay or self._controller):
            listener.wake()
        self._urgent = False
        return True


def _catch(*numbers: int) -> int:
    """A descriptor from which the numbers of these signals can be read as they arrive."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    for number in numbers:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    return reading
