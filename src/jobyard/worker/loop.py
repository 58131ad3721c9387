"""The worker's event loop: one thread, woken by signals."""

from __future__ import annotations

import contextlib
import math
import os
import re
import select
import signal
import time
from collections import deque
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Final

from jobyard.model import messages
from jobyard.model.errors import JobyardError
from jobyard.model.layout import Spool
from jobyard.model.messages import Offer, Order, Receipt, Returned, Started, Terms
from jobyard.model.outcome import EXPIRED, Cause, Outcome
from jobyard.worker import kernel, outputs
from jobyard.worker.capture import Capture
from jobyard.worker.claim import latest_lease
from jobyard.worker.identity import DOORBELL, ProcessId, node_name
from jobyard.worker.mailbox import Reader, Writer
from jobyard.worker.pipes import Pipeline
from jobyard.worker.running import Running
from jobyard.worker.spawn import Spawner

if TYPE_CHECKING:
    from jobyard.buffers.on_node import Course
    from jobyard.model.files import FileState

_TICK: Final = 0.5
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
        """A pilot makes an `offer`, rings its `relay`, and leaves when idle for `patience`."""
        now = time.monotonic()
        self._offer = offer
        self._relay = relay
        self._patience = patience
        self._deadline = now + offer.lifetime if offer and offer.lifetime else math.inf
        self._last_busy = self._next_heartbeat = now
        self._spool = spool
        self._inbox: Reader[messages.Instruction] = Reader(spool.inbox, messages.Instruction)
        self._journal = Writer(spool.journal)
        self._capture = Capture(spool)
        self._spawner = Spawner()
        self._terms = Terms()
        self._controller: ProcessId | None = None
        self._queue: deque[Order] = deque()
        self._running: dict[int, Running] = {}
        self._courses: dict[int, tuple[Order, Course]] = {}  # of attempts that are staged here
        self._delivered: dict[int, tuple[FileState, ...]] = {}  # see `Receipt`
        self._pipelines: dict[tuple[int, ...], Pipeline] = {}  # that have begun
        self._succeeded: set[int] = set()  # the tokens, in an allocation that is no pilot's
        self._cores = self._memory = 0  # in use
        self._closing = False  # no more orders are taken
        self._refill_at = 0  # the controller is woken when the queue is this short
        self._urgent = False  # the controller should hear of the journal's news at once
        self._failed_at = 0  # the journal's size before the last failure's receipt
        self._oom_kills = kernel.oom_kills()

    def run(self) -> None:
        wakeups = _catch(signal.SIGCHLD, signal.SIGCONT, signal.SIGTERM, signal.SIGINT, DOORBELL)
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
            if self._running:
                self._last_busy = now
            if now >= next_poll or DOORBELL in signals:
                self._read_inbox(now)
                next_poll = now + self._terms.poll
            due = min(next_poll, self._tend(now))
            if self._start_what_fits():
                due = min(due, *(running.due for running in self._running.values()), next_poll)
            if self._flush() and self._closing and not self._running and not self._queue:
                break
            ready = select.select([wakeups], [], [], max(0, due - time.monotonic()))[0]
            # A signal that comes as the time runs out must still be seen before any job ends.
            ready = ready or select.select([wakeups], [], [], 0)[0]
            signals = os.read(wakeups, 4096) if ready else b""
        self._capture.close()
        self._journal.add(messages.Left())
        self._urgent = True
        self._flush()

    def _read_inbox(self, now: float) -> None:
        # Looked at first, so that whatever a controller wrote before dying is still read.
        abandoned = self._controller is not None and self._controller.is_alive() is False
        for message in self._inbox.read():
            match message:
                case Terms():
                    self._terms = message
                    self._controller = ProcessId.parse(message.controller)
                case messages.Orders():
                    self._accept(message)
                case messages.Stop():
                    self._stop(message, now)
                case messages.Close():
                    self._closing = True
                    self._give_back_queue()
        if now >= self._next_heartbeat:
            self._next_heartbeat = now + self._terms.poll / 2
            try:
                os.utime(self._spool.claim)
            except OSError as error:
                abandoned |= isinstance(error, FileNotFoundError)
        if self._terms.sandbox and os.path.isdir(f"{self._spool.stem}.arriving"):
            self._last_busy = now  # its relay is fetching inputs
        idle = not self._queue and not self._running and now - self._last_busy > self._patience
        self._closing |= abandoned or idle

    def _accept(self, batch: messages.Orders) -> None:
        if batch.lease and batch.lease < latest_lease():
            # A frozen controller may have written them after its successor had looked here.
            self._give_back(batch.orders)
            return
        self._queue += batch.orders
        if self._terms.direct:
            from jobyard.worker.preconditions import may_start, share_gpus

            share_gpus(batch.orders)
            self._closing |= not all(may_start(one, self._terms.linger) for one in batch.orders)
        self._refill_at = len(self._queue) // 3
        if self._closing or (self._failed_at and batch.seen <= self._failed_at):
            self._give_back_queue()
        self._closing |= batch.last

    def _stop(self, request: messages.Stop, now: float) -> None:
        tokens = set(request.tokens)
        tokens.update([mate for one in self._queue if one.token in tokens for mate in one.mates])
        self._give_back([order for order in self._queue if order.token in tokens])
        self._queue = deque(order for order in self._queue if order.token not in tokens)
        for running in self._running.values():
            if running.order.token in tokens and not request.only_waiting:
                running.stop(Cause.CANCELLED, "", now, at_once=request.at_once)

    def _evict(self, why: str, now: float) -> None:
        self._closing = True
        self._give_back_queue()
        for running in self._running.values():
            running.stop(Cause.PREEMPTED, why, now)

    def _give_back_queue(self) -> None:
        self._give_back(list(self._queue))
        self._queue.clear()

    def _give_back(self, orders: list[Order]) -> None:
        if orders:
            self._journal.add(Returned([order.token for order in orders], self._closing))
            self._urgent = True

    def _tend(self, now: float) -> float:
        """Reap and police the running jobs. Returns when that is next needed."""
        try:
            while (reaped := os.wait4(-1, _WAIT_FLAGS))[0]:
                if running := self._running.get(reaped[0]):
                    running.note(reaped[1], reaped[2], now)
                elif os.WIFEXITED(reaped[1]) or os.WIFSIGNALED(reaped[1]):
                    for running in self._running.values():
                        if reaped[0] in running.members:
                            running.note_orphan(reaped[2])
        except ChildProcessError:
            pass
        due = now + _TICK
        for running in list(self._running.values()):
            if running.due <= now and running.tend(now):
                del self._running[running.pid]
                if running.order.token in self._courses:
                    self._follow_course(running.order.token, running.slot, running.outcome())
                    due = now
                elif running.order.token > 0:
                    self._finish(running.order, running.slot, running.outcome())
            else:
                due = min(due, running.due)
        for mates, pipeline in self._pipelines.items():
            members = [one for one in self._running.values() if one.order.mates == mates]
            pipeline.tend(members, now)
            due = min([due, *(one.due for one in members)])
        return due

    def _start_what_fits(self) -> bool:
        """Strictly in order, so that nothing overtakes a wide job."""
        queue, started = self._queue, False
        while queue:
            first = queue[0]
            orders = list(islice(queue, len(first.mates) or 1))
            if self._running and not self._has_room_for(orders):
                break
            if first.needs and time.monotonic() + first.needs > self._deadline:
                self._closing = True  # the claim is closing
                self._give_back_queue()
                break
            for _ in orders:
                queue.popleft()
            if first.stage and any(one.token not in self._succeeded for one in first.awaited):
                self._give_back(orders)
                continue
            for order in orders:
                self._start(order)
            started = True
        return started and bool(self._running)

    def _has_room_for(self, orders: list[Order]) -> bool:
        cores, memory = self._cores, self._memory
        for order in orders:
            cores, memory = cores + order.resources.cores, memory + order.resources.memory
        if 0 < self._terms.cores < cores or 0 < self._terms.memory < memory:
            return False
        stage = orders[0].stage
        return not stage or all(one.order.stage == stage for one in self._running.values())

    def _start(self, order: Order) -> None:
        slot = self._capture.take()
        self._cores += order.resources.cores
        self._memory += order.resources.memory
        self._urgent |= len(self._queue) <= self._refill_at
        if self._urgent:
            self._refill_at = 0
        if order.mates:
            self._pipelines.setdefault(order.mates, Pipeline(len(order.mates))).add(order)
        try:
            for path in order.outputs if self._terms.sandbox else ():
                outputs.remove(path)
            kept = outputs.make_room(order)
            self._journal.add(Started(order.token, round(time.time(), 3), slot, kept, order.job))
            self._journal.flush()  # nothing runs unless it is known to have started
            if order.on_node or order.urls:
                self._courses[order.token] = order, self._course(order)
                self._follow_course(order.token, slot, None)
                return
            now = time.monotonic()
            output = self._capture.descriptor(slot)
            pid = self._spawner.spawn(order, output, self._capture.script_path(slot))
        except (OSError, ValueError) as error:
            detail = f"it could not be started: {error}"
            self._finish(order, slot, Outcome(Cause.EXIT_CODE, _COULD_NOT_START, detail=detail))
        else:
            self._running[pid] = Running(order, pid, slot, self._terms, self._running, now)

    def _course(self, order: Order) -> Course:
        if order.urls:
            from jobyard.worker import url_staging

            deliver = partial(self._delivered.__setitem__, order.token)
            return url_staging.course(order, deliver, self._terms.sandbox)
        from jobyard.buffers import on_node

        return on_node.course(order, self._journal, self._flush)

    def _follow_course(self, token: int, slot: int, last: Outcome | None) -> None:
        """Start the attempt's next process; or end it, and then tear its buffer down."""
        order, course = self._courses[token]
        try:
            self._spawn_step(course.send(last) if last else next(course), slot)
            return
        except StopIteration as end:
            outcome, teardown = end.value
        except (OSError, ValueError, JobyardError) as error:
            detail = f"it could not be started: {error}"
            outcome, teardown = Outcome(Cause.EXIT_CODE, _COULD_NOT_START, detail=detail), None
        del self._courses[token]
        self._finish(order, slot, outcome)
        if teardown and self._flush():
            with contextlib.suppress(OSError):  # else a sweep does it
                self._spawn_step(teardown, None)

    def _spawn_step(self, step: Order, slot: int | None) -> None:
        output = 2 if slot is None else self._capture.descriptor(slot)
        pid = self._spawner.spawn(step, output, self._capture.script_path(slot or 0))
        now = time.monotonic()
        self._running[pid] = Running(step, pid, slot or 0, self._terms, self._running, now)

    def _finish(self, order: Order, slot: int, outcome: Outcome) -> None:
        self._last_busy = time.monotonic()
        self._cores -= order.resources.cores
        self._memory -= order.resources.memory
        vouched = self._terms.direct and self._oom_kills is not None and _has_own_control_group()
        if self._was_killed_for_memory(outcome, alone=vouched):
            outcome.cause, outcome.detail = Cause.OUT_OF_MEMORY, "the kernel killed a process"
        delivered = self._delivered.pop(order.token, ())
        stored = {state.path: state for state in delivered} if delivered else None
        made = outputs.collect(order, stored) if outcome.cause is Cause.SUCCESS else None
        if made is not None and self._terms.direct:
            self._succeeded.add(order.token)
        pipeline = self._pipelines.get(order.mates)
        if pipeline and pipeline.end(order, outcome, self._last_busy, self._terms.grace):
            del self._pipelines[order.mates]
        log = self._capture.release(slot, order.token)
        self._urgent |= not self._queue or made is None
        awaits_copy = bool(order.staging) and outcome.cause is Cause.SUCCESS and not order.on_node
        if made is None and not awaits_copy and self._terms.halt_on_failure:
            # The controller decides whether the run goes on; until it has heard, nothing starts.
            self._flush()
            self._failed_at = self._journal.size
            self._give_back_queue()
        self._journal.add(Receipt(order.token, outcome, made, log, vouched, delivered))
        if order.scratch and os.path.lexists(order.scratch):
            self._flush()
            outputs.remove_quietly(order.scratch)

    def _was_killed_for_memory(self, outcome: Outcome, *, alone: bool) -> bool:
        """Where others share the kernel's count, only a job that died of SIGKILL is blamed."""
        if outcome.cause not in (Cause.SUCCESS, Cause.SIGNAL, Cause.EXIT_CODE):
            return False
        if not alone and signal.SIGKILL not in (outcome.signal, (outcome.exit_code or 0) - 128):
            return False
        before, self._oom_kills = self._oom_kills, kernel.oom_kills()
        return before != self._oom_kills

    def _flush(self) -> bool:
        """False if the disk is full. The entries are kept, and nothing is lost by waiting."""
        try:
            self._journal.flush()
        except FileNotFoundError:
            self._closing = True  # the state folder was deleted, so no one will ever read them
            self._queue.clear()
            return True
        except OSError:
            return False
        if self._urgent and (listener := self._relay or self._controller):
            listener.ring()
        self._urgent = False
        return True


def _has_own_control_group() -> bool:
    with open("/proc/self/cgroup", errors="replace") as file:
        return bool(re.search(r":(memory)?:.*(/job_\d|htcondor|/oar|kubepods)", file.read()))


def _catch(*numbers: int) -> int:
    """A descriptor from which the numbers of these signals can be read as they arrive."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    for number in numbers:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    return reading
