"""A small operating system: hosts, processes, threads and signals, on a virtual clock.

Each thread is a greenlet, so only one runs at a time and the seed decides which. A killed process
is never resumed, so none of its `finally` blocks run, just as after SIGKILL.
"""

from __future__ import annotations

import heapq
import itertools
import math
import os
import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

from greenlet import greenlet

EPOCH = 2_000_000_000.0
_FIRST_PID = 5_000_000  # above any real one
_IGNORED = (signal.SIGCHLD, signal.SIGCONT, signal.SIGURG)
_write = os.write


@dataclass(eq=False)
class Process:
    pid: int
    name: str
    host: str
    parent: Process | None
    group: int
    session: str  # the allocation that it belongs to
    status: int | None = None  # as `wait` gives it
    frozen_until: float = 0.0
    threads: list[Thread] = field(default_factory=list)
    children: list[Process] = field(default_factory=list)
    handlers: dict[int, object] = field(default_factory=dict)
    pending: list[int] = field(default_factory=list)
    wakeup_fd: int = -1
    steps: int = 0
    traps: dict[int, Callable[[], None]] = field(default_factory=dict)  # by step

    @property
    def alive(self) -> bool:
        return self.status is None


@dataclass(eq=False)
class Thread:
    process: Process
    stack: greenlet
    alarm: int = 0  # which of its entries in the agenda counts


class Kernel:
    def __init__(self, random: Random) -> None:
        self.random = random
        self.now = 0.0
        self.skew: dict[str, float] = {}  # of each host's wall clock
        self.processes: dict[int, Process] = {}
        self.steps = 0
        self.stumble = 0.1  # the chance that others get to run before a step
        self.on_switch: Callable[[], None] = lambda: None
        self.on_crash: Callable[[BaseException], None] = lambda _: None
        self.thread: Thread
        self._agenda: list[tuple[float, int, Thread]] = []
        self._serial = itertools.count(1)
        self._hub = greenlet.getcurrent()

    @property
    def process(self) -> Process:
        return self.thread.process

    def time(self) -> float:
        return EPOCH + self.now + self.skew.get(self.process.host, 0.0)

    def run(self) -> None:
        while self._agenda:
            due, alarm, thread = heapq.heappop(self._agenda)
            if alarm != thread.alarm or not thread.process.alive or thread.stack.dead:
                continue
            self.now = max(self.now, due)
            if thread.process.frozen_until > self.now:
                self.wake(thread, thread.process.frozen_until - self.now)
                continue
            self.thread = thread
            thread.stack.switch()
            self.on_switch()

    def spawn(
        self,
        name: str,
        main: Callable[[], int | None],
        *,
        host: str = "",
        session: str | None = None,
        group: int = 0,
    ) -> Process:
        """A child of the current process, unless it is given a host."""
        parent, pid = None if host else self.process, _FIRST_PID + len(self.processes)
        if parent:
            host, session = parent.host, parent.session if session is None else session
        process = Process(pid, name, host, parent, group or pid, session or "")
        self.processes[pid] = process
        if parent:
            parent.children.append(process)
        self.start_thread(process, lambda: self.exit(main() or 0))
        return process

    def start_thread(self, process: Process, main: Callable[[], object]) -> Thread:
        def guarded() -> None:
            try:
                main()
            except BaseException as error:
                self.on_crash(error)
                self.exit(1)

        process.threads.append(thread := Thread(process, greenlet(guarded, self._hub)))
        self.wake(thread, self.random.uniform(0, 0.02))
        return thread

    def wake(self, thread: Thread, after: float = 0.0) -> None:
        thread.alarm = next(self._serial)
        if after < math.inf:
            heapq.heappush(self._agenda, (self.now + after, thread.alarm, thread))

    def pause(self, seconds: float = math.inf) -> None:
        """Until then, or until it is woken."""
        thread = self.thread
        self.wake(thread, seconds + 1e-4)
        self._hub.switch()
        process = thread.process
        while process.pending and thread is process.threads[0]:
            if callable(handler := process.handlers[number := process.pending.pop(0)]):
                handler(number, None)

    def sleep(self, seconds: float) -> None:
        until = self.now + seconds
        while self.now < until:
            self.pause(until - self.now)

    def wait_for(self, condition: Callable[[], object], seconds: float, gap: float = 0.5) -> bool:
        until = self.now + seconds
        while not condition() and self.now < until:
            self.pause(min(gap, until - self.now))
        return bool(condition())

    def step(self) -> None:
        """The process is about to change something that others can see."""
        process = self.process
        self.steps += 1
        process.steps += 1
        if trap := process.traps.pop(process.steps, None):
            trap()
        if trap or self.random.random() < self.stumble:
            self.pause(self.random.uniform(0, 0.05))

    def exit(self, code: int) -> None:
        self.end(self.process, code << 8)
        self._hub.switch()

    def end(self, process: Process, status: int) -> None:
        if process.alive:
            process.status = status
            if process.parent:
                self.signal(process.parent, signal.SIGCHLD)

    def signal(self, process: Process, number: int) -> None:
        if not process.alive or not number:
            return
        if callable(process.handlers.get(number)):
            process.pending.append(number)
            if process.wakeup_fd >= 0:
                _write(process.wakeup_fd, bytes([number]))
            self.wake(process.threads[0])
        elif number not in _IGNORED and process.handlers.get(number) != signal.SIG_IGN:
            self.end(process, number)

    def living(self, chosen: Callable[[Process], object]) -> list[Process]:
        return [one for one in self.processes.values() if one.status is None and chosen(one)]

    def kill_all(self, chosen: Callable[[Process], object]) -> None:
        for process in self.living(chosen):
            self.signal(process, signal.SIGKILL)
