"""Keep processes that make one call after another, as those of a process pool do."""

from __future__ import annotations

import gc
import os
import resource
import select
import signal
import sys
from collections.abc import Hashable, Iterator
from functools import partial
from typing import Final, NamedTuple

from jobyard.model.order import Order
from jobyard.worker.call import finish_script
from jobyard.worker.function import become_attempt, fork_job, split_environment
from jobyard.worker.invocation import Invoker
from jobyard.worker.link import Link
from jobyard.worker.values import LARGEST_INLINE

_TIME_TO_EXIT: Final = 10  # seconds


class CallEnd(NamedTuple):
    exit_code: int
    problem: str
    value: bytes
    user_cpu: float
    system_cpu: float
    peak_memory: int  # its process's so far, in the unit of `getrusage`


class _CallProcess(NamedTuple):
    pid: int
    link: Link
    kind: Hashable  # it serves calls with the same code and environment
    gpus: frozenset[str]


class CallProcesses:
    def __init__(self) -> None:
        self._idle: list[_CallProcess] = []  # the longest idle is first
        self._busy: dict[int, _CallProcess] = {}  # by descriptor
        self._most_busy = 0  # at one time; about as many processes are kept
        self._poll = select.poll()

    def start_call(self, order: Order, output: int, environment: dict[bytes, bytes]) -> int:
        """Hand the call to an idle process or a new one, and return that process's id."""
        lasting, own = split_environment(environment)
        limit = order.conditions.enforce_memory and order.resources.memory
        kind = order.executable.function, limit, lasting
        request = order.token, own, order.executable.argument, order.value_file
        for process in reversed(self._idle):
            if process.kind == kind:
                self._idle.remove(process)
                try:
                    process.link.send(request, output)
                    break
                except EOFError:
                    process.link.close()
        else:
            self.free_gpus(order)
            if self._idle and len(self._idle) + len(self._busy) > self._most_busy:
                self._idle.pop(0).link.close()
            ours, theirs = Link.pair()
            body = partial(_serve, theirs, order.executable.function, *request[2:])
            try:
                pid = fork_job(body, output, environment)
            finally:
                theirs.close()
            process = _CallProcess(pid, ours, kind, frozenset(order.conditions.gpus or ()))
        self._busy[process.link.fileno()] = process
        self._most_busy = max(self._most_busy, len(self._busy))
        self._poll.register(process.link, select.POLLIN)
        return process.pid

    def take_ends(self) -> Iterator[tuple[int, CallEnd]]:
        """Give the calls that have ended, by their processes, which are idle from then on."""
        for descriptor, _ in self._poll.poll(0):
            self._poll.unregister(descriptor)
            process = self._busy.pop(descriptor)
            try:
                end = CallEnd(*process.link.receive()[0])
            except EOFError:  # the worker sees how its process ends
                process.link.close()
            else:
                self._idle.append(process)
                yield process.pid, end

    def dismiss(self, pid: int) -> None:
        """Give a process no more calls. If it still lives, it leaves."""
        for process in [*self._idle, *self._busy.values()]:
            if process.pid == pid:
                if self._busy.pop(process.link.fileno(), None):
                    self._poll.unregister(process.link)
                else:
                    self._idle.remove(process)
                process.link.close()

    def free_gpus(self, order: Order) -> None:
        """End the idle processes that may hold memory on a GPU that this job is given."""
        for process in list(self._idle):
            if process.gpus.intersection(order.conditions.gpus or ()):
                self.dismiss(process.pid)


def _serve(link: Link, function_file: str, argument: bytes, value_file: str) -> int:
    gc.freeze()  # the worker's files are not this process's to flush
    signal.signal(signal.SIGINT, signal.default_int_handler)
    worker, invoker, before = os.getppid(), Invoker(function_file), (0.0, 0.0, 0)
    try:
        while True:
            end = invoker.invoke(argument, value_file, LARGEST_INLINE)
            user, system, peak = now = _usage()
            link.send((*end, user - before[0], system - before[1], peak))
            os.kill(worker, signal.SIGCHLD)
            before = now
            (token, variables, argument, value_file), (output,) = link.receive()
            become_attempt(token, variables, output)
    except (EOFError, ProcessLookupError):
        become_attempt(0, {}, os.open(os.devnull, os.O_WRONLY))  # the log is another job's by now
        signal.signal(signal.SIGALRM, _end_group)
        signal.alarm(_TIME_TO_EXIT)
        finish_script()
        _end_group()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    return 1


def _end_group(*_: object) -> None:
    """End this process, and any that its calls have left running."""
    os.killpg(0, signal.SIGKILL)


def _usage() -> tuple[float, float, int]:
    own, children = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    peak = max(own.ru_maxrss, children.ru_maxrss)
    return own.ru_utime + children.ru_utime, own.ru_stime + children.ru_stime, peak
