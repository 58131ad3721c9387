"""Point the standard library at the simulated kernel. There is no way back, so fork first.

Files are real. Every call that changes one is a step, before which the process may be killed,
frozen or overtaken, and which fails while the disk is full.
"""

from __future__ import annotations

import builtins
import contextlib
import errno
import math
import os
import queue
import resource
import select
import signal
import sqlite3
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable

from campaign.kernel import EPOCH, Kernel, Thread

from jobyard.buffers.pool_queue import QueuedJob
from jobyard.model.job import Job, Rule
from jobyard.schedule.task import Task
from jobyard.sites.allocations import Allocation
from jobyard.system import kernel as linux
from jobyard.system import process_id, processes

_USAGE = resource.struct_rusage((0.1, 0.0, 1024, *[0] * 13))


class Disk:
    def __init__(self, kernel: Kernel) -> None:
        self.full_until = 0.0
        self.on_append: Callable[[str], None] = lambda path: None
        self.on_commit: Callable[[], None] = lambda: None
        self._kernel = kernel
        self._real_open, self._real_utime = open, os.utime
        self._unstamped: list[str] = []
        self._paths: dict[int, str] = {}  # of the descriptors that are open for writing
        self._selecting: dict[int, Thread] = {}
        self._pipes: dict[int, int] = {}  # the reading end, by the writing end

    @property
    def is_full(self) -> bool:
        return self._kernel.now < self.full_until

    def install(self) -> None:
        self._kernel.on_switch = self._stamp
        for name in "rename", "replace", "unlink", "rmdir", "truncate":
            setattr(os, name, self._as_step(getattr(os, name), takes_room=False))
        for name in "link", "symlink", "mkdir", "mkfifo":
            setattr(os, name, self._as_step(getattr(os, name), takes_room=True))
        os.fsync = lambda descriptor: None
        os.utime = self._utime
        builtins.open = self._open
        self._install_descriptors()
        self._install_sqlite()

    def _step(self, *, takes_room: bool) -> None:
        self._stamp()
        self._kernel.step()
        if takes_room and self.is_full:
            raise _no_space()

    def _as_step(self, call, *, takes_room: bool):
        def stepped(path, *rest, **named):
            exists = call.__name__ == "mkdir" and os.path.exists(path)
            self._step(takes_room=takes_room and not exists)
            return call(path, *rest, **named)

        return stepped

    def _stamp(self) -> None:
        """Modification times follow the virtual clock."""
        while self._unstamped:
            with contextlib.suppress(OSError):
                self._utime(self._unstamped.pop())

    def _utime(self, path, *times, **named) -> None:
        times = times or (named and [None]) or [(EPOCH + self._kernel.now,) * 2]
        self._real_utime(path, *times, **named)

    def _open(self, path, mode="r", *rest, **named):
        if mode in ("r", "rb") or isinstance(path, int):
            return self._real_open(path, mode, *rest, **named)
        self._step(takes_room=False)
        file = self._real_open(path, mode, *rest, **named)
        self._utime(path)
        if self.is_full:  # an empty file takes no room
            file.close()
            raise _no_space()
        self._unstamped.append(path)
        return file

    def _install_descriptors(self) -> None:
        kernel, selecting = self._kernel, self._selecting
        os_open, os_write, os_close, os_pipe = os.open, os.write, os.close, os.pipe
        ready = select.select

        def open_(path, flags, *rest, **named):
            if writes := flags & os.O_CREAT:
                self._step(takes_room=False)
            descriptor = os_open(path, flags, *rest, **named)
            self._paths.pop(descriptor, None)
            if writes:
                self._paths[descriptor] = path
            return descriptor

        def close(descriptor):
            self._paths.pop(descriptor, None)
            self._pipes.pop(descriptor, None)
            os_close(descriptor)

        def pipe():
            reading, writing = os_pipe()
            self._pipes[writing] = reading
            return reading, writing

        def write(descriptor, data):
            if descriptor == 2:
                return len(data)
            if descriptor in self._pipes:
                if reader := selecting.get(self._pipes[descriptor]):
                    kernel.wake(reader)
                return os_write(descriptor, data)
            self._step(takes_room=True)
            if kernel.random.random() < 0.05:  # a short write, which a death leaves torn
                data = data[: kernel.random.randint(1, len(data))]
            written = os_write(descriptor, data)
            if path := self._paths.get(descriptor):
                self._unstamped.append(path)
                self.on_append(path)
            return written

        def select_(reading, _writing, _errors, seconds):
            if seconds and not ready(reading, [], [], 0)[0]:
                selecting[reading[0]] = kernel.thread
                kernel.pause(seconds + kernel.random.uniform(0, 0.6))  # a busy machine
                del selecting[reading[0]]
            else:
                kernel.pause(0.001)
            return ready(reading, [], [], 0)

        os.open, os.write, os.close, os.pipe, select.select = open_, write, close, pipe, select_

    def _install_sqlite(self) -> None:
        disk, connect = self, sqlite3.connect

        class Connection(sqlite3.Connection):
            def execute(self, statement, *values):
                if statement != "COMMIT" or self.is_copy:
                    return super().execute(statement, *values)
                disk._step(takes_room=False)
                if disk.is_full:
                    error = sqlite3.OperationalError("database or disk is full")
                    error.sqlite_errorcode = sqlite3.SQLITE_FULL
                    raise error
                cursor = super().execute(statement)
                disk.on_commit()
                disk._step(takes_room=False)
                return cursor

        def connect_(name, **named):
            connection = connect(name, **named, factory=Connection)
            connection.is_copy = not name.startswith("file:.jobyard/")
            return connection

        sqlite3.connect = connect_


def _no_space() -> OSError:
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def install(kernel: Kernel) -> Disk:
    time.monotonic, time.time, time.sleep = lambda: kernel.now, kernel.time, kernel.sleep
    time.time_ns = lambda: int(kernel.time() * 1e9)
    time.strftime = lambda form, at=None, real=time.strftime: real(
        form, at or time.gmtime(kernel.time())
    )
    os.urandom = kernel.random.randbytes
    _install_threads(kernel)
    _install_processes(kernel)
    _order_sets()
    (disk := Disk(kernel)).install()
    return disk


def _order_sets() -> None:
    """These hash by their addresses, which would make no two runs of a seed alike."""
    Job.__hash__ = lambda job: hash(job.id)
    Task.__hash__ = lambda task: hash(task.record.id)
    QueuedJob.__hash__ = lambda queued: hash(queued.task)
    Rule.__hash__ = lambda rule: hash(getattr(rule, "name", ""))
    Allocation.__hash__ = lambda allocation: hash(allocation.name)


def _install_threads(kernel: Kernel) -> None:
    class SimulatedThread:
        def __init__(self, target, name="", daemon=True):
            self._target = target

        def start(self):
            self._thread = kernel.start_thread(kernel.process, self._target)

        def is_alive(self):
            return not self._thread.stack.dead

        def join(self, seconds=math.inf):
            kernel.wait_for(lambda: not self.is_alive(), seconds, 0.1)

    class Event:
        _is_set = False

        def set(self):
            self._is_set = True

        def is_set(self):
            return self._is_set

        def wait(self, seconds):
            return kernel.wait_for(lambda: self._is_set, seconds, seconds)

    class Condition(contextlib.nullcontext):
        """With one waiter. It needs no lock, as no step is taken under it."""

        _waiter = None

        def wait(self, seconds=math.inf):
            self._waiter = kernel.thread
            kernel.pause(seconds)
            self._waiter = None

        def notify(self):
            if self._waiter:
                kernel.wake(self._waiter)

    class Queue(deque):
        _reader = None

        def empty(self):
            return not self

        def put(self, item):
            self.append(item)
            if self._reader:
                kernel.wake(self._reader)

        def get(self):
            while not self:
                self._reader = kernel.thread
                kernel.pause()
            self._reader = None
            return self.popleft()

    threading.Thread, threading.Event, queue.SimpleQueue = SimulatedThread, Event, Queue
    threading.Condition = Condition


def _install_processes(kernel: Kernel) -> None:
    uname = os.uname()

    def in_group(group):
        return kernel.living(lambda one: one.group == group)

    def kill(pid, number):
        found = in_group(-pid) if pid < 0 else kernel.living(lambda one: one.pid == pid)
        if not found:
            raise ProcessLookupError
        for process in found:
            kernel.signal(process, number)

    def wait4(_pid, _flags):
        for child in (children := kernel.process.children):
            if not child.alive:
                children.remove(child)
                return child.pid, child.status, _USAGE
        return 0, 0, _USAGE

    def handle(number, handler):
        handlers = kernel.process.handlers
        previous, handlers[number] = handlers.get(number, signal.SIG_DFL), handler
        return previous

    def set_wakeup_fd(descriptor, **_):
        previous, kernel.process.wakeup_fd = kernel.process.wakeup_fd, descriptor
        return previous

    def birth(pid):
        return "1" if pid in kernel.processes and kernel.processes[pid].alive else None

    def survivors(worker, _slots):
        token, host = worker.partition("/")[0], kernel.process.host
        return [one.pid for one in kernel.living(lambda p: (p.session, p.host) == (token, host))]

    os.getpid, os.getppid = lambda: kernel.process.pid, lambda: kernel.process.parent.pid
    os.uname = lambda: os.uname_result((uname[0], kernel.process.host, *uname[2:]))
    os.kill, os.killpg = kill, lambda group, number: kill(-group, number)
    os.wait4, os._exit = wait4, kernel.exit
    os.fork = lambda: 1  # only a pilot forks, for a relay that a shared folder does not need
    signal.signal, signal.set_wakeup_fd = handle, set_wakeup_fd
    signal.setitimer = signal.pthread_sigmask = lambda *_: None
    subprocess.Popen = None  # see `programs`

    # What Jobyard reads from /proc.
    process_id._here = lambda: (kernel.process.host, f"boot-{kernel.process.host}", "1")
    process_id._birth = birth
    processes.tree = lambda group, *_: [one.pid for one in in_group(group)]
    processes.Orphans.__init__ = lambda _: None
    processes.Orphans.has_any_of = lambda *_: False
    processes.survivors = survivors
    processes.outside_group = lambda *_: []
    processes.resident_memory = lambda *_, **__: 0
    linux.oom_kills = lambda: None
