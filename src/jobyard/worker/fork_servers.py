"""Start function jobs as forks of a process that has already imported their packages.

Packages read the environment as they load, as for their number of threads, so the worker cannot
import them itself. The first job to need them does, under its own limits, and leaves a copy of
itself behind as the fork server. The worker adopts that, and each job that it forks.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import math
import os
import pickle
import random
import select
import socket
import sys
import time
from collections.abc import Callable
from functools import lru_cache, partial
from types import ModuleType
from typing import Any, Final, NoReturn

from jobyard.formats import randomness
from jobyard.formats.user_code import is_users
from jobyard.model.order import Order
from jobyard.worker.function import (
    become_attempt,
    fork_function,
    fork_job,
    import_runtime,
    run_as_script,
    split_environment,
)
from jobyard.worker.link import Link

_bare_fork: Final = ctypes.PyDLL(None).fork  # it leaves Python's costly hooks to the second fork
_MOST_SERVERS: Final = 8
_BATCH: Final = 16  # processes that are forked at once, which saves a second fork for each
_QUICK: Final = 0.1  # seconds between jobs, below which that is worth it
_HARMLESS_THREAD: Final = "jemalloc_bg_thd"  # Arrow's allocator, which prepares for forks


class ForkServers:
    """One for each set of packages and environment. Until it is ready, jobs import their own."""

    def __init__(self) -> None:
        self._servers: dict[object, _ForkServer] = {}  # the last to be used is last

    def start_job(self, order: Order, output: int, environment: dict[bytes, bytes]) -> int:
        import_runtime()
        if all(name in sys.modules for name in order.executable.imports):
            return fork_function(order, output, environment)
        lasting, own = split_environment(environment)
        folders = _import_path(order.executable.function)
        key = order.executable.imports, lasting, folders, _installations(folders)
        if server := self._servers.pop(key, None):
            try:
                pid = server.start_job(order, output, own)
            except EOFError:
                server.link.close()
            else:
                self._servers[key] = server
                return pid or fork_function(order, output, environment)
        if len(self._servers) >= _MOST_SERVERS:
            self._servers.pop(next(iter(self._servers))).link.close()
        ours, theirs = Link.pair()
        self._servers[key] = _ForkServer(ours)
        try:
            return fork_job(partial(_run_first_job, order, folders, theirs), output, environment)
        finally:
            theirs.close()


class _ForkServer:
    """The worker's end of a fork server."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self._is_usable: bool | None = None  # None while its first job is importing
        self._batch, self._last_request = 1, -math.inf
        self._forked = 0  # processes that were asked for, and have no job yet

    def start_job(self, order: Order, output: int, variables: dict[bytes, bytes]) -> int:
        """Give the id of the job's process, or 0 if this server cannot start it."""
        if self._is_usable is None:
            (poll := select.poll()).register(self.link, select.POLLIN)
            if poll.poll(0):
                self._is_usable = self.link.receive()[0]
            if self._is_usable is False:
                self.link.close()
        if not self._is_usable:
            return 0
        if not self._forked:
            is_quick = (now := time.monotonic()) - self._last_request < _QUICK * self._batch
            self._forked = self._batch = _BATCH if is_quick else 1
            self._last_request = now
            self.link.send(self._batch)
        self._forked -= 1
        pid, (descriptor,) = self.link.receive()
        with contextlib.closing(Link.received(descriptor)) as job:
            executable = order.executable
            job.send((order.token, variables, executable.function, executable.argument), output)
        return int(pid)


@lru_cache(1000)
def _import_path(function_file: str) -> tuple[str, ...]:
    with open(function_file, "rb") as file:
        return tuple(pickle.load(file))


def _installations(folders: tuple[str, ...]) -> tuple[int, ...]:
    """Take stamps that change when a package is installed or upgraded."""
    places = (one for one in folders if one.endswith("-packages") and os.path.isdir(one))
    return tuple(os.stat(place).st_mtime_ns for place in places)


def _run_first_job(order: Order, folders: tuple[str, ...], link: Link) -> int:
    """Import the packages, fork the server unless one of them forbids that, and run the job."""
    sys.path[:] = dict.fromkeys([*folders, *sys.path])
    randomness.note_seeding()
    gc.freeze()
    is_usable = _import(order.executable.imports)
    sys.stdout.flush()
    if is_usable:
        generators = list(filter(randomness.is_unseeded, _generators()))
        gc.freeze()
        left, leaving = os.pipe()
        _fork_orphans(lambda: os.fork() or _serve(link, generators, left, leaving))
        os.close(leaving)
        os.read(left, 1)  # it ends when the server no longer belongs to this job
        os.close(left)
        # Only a fork shows this: a library that is prepared for one ends its threads first.
        is_usable = not _has_threads()
    with contextlib.suppress(EOFError):
        link.send(is_usable)
    link.close()
    return run_as_script(order.executable.function, order.executable.argument)


def _import(names: tuple[str, ...]) -> bool:
    """Import each `module` or `module:member`. False if jobs could not share the result."""
    modules, descriptors = set(sys.modules), os.listdir("/proc/self/fd")
    try:
        for name in names:
            module, _, member = name.partition(":")
            __import__(module, fromlist=member.split())
    except Exception:  # the job meets the same error, and reports it
        return False
    new = [sys.modules[name] for name in sys.modules.keys() - modules]
    specs = (vars(one).get("__spec__") for one in new if type(one) is ModuleType)
    has_users_code = any(spec and spec.has_location and is_users(spec.origin) for spec in specs)
    return not has_users_code and os.listdir("/proc/self/fd") == descriptors


def _generators() -> list[Any]:
    """Find the random generators that the packages have made."""
    numpy = sys.modules.get("numpy.random")
    kinds = (random.Random, numpy.BitGenerator) if numpy else random.Random
    return [one for one in gc.get_objects() if issubclass(type(one), kinds)]


def _has_threads() -> bool:
    for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        try:
            with open(f"/proc/self/task/{thread}/comm") as name:
                if name.read().strip() != _HARMLESS_THREAD:
                    return True
        except OSError:  # it was on its way out
            continue
    return False


def _serve(link: Link, generators: list[Any], *leaving: int) -> NoReturn:
    os.setpgid(0, 0)
    become_attempt(0, {}, os.open(os.devnull, os.O_WRONLY))
    for descriptor in leaving:
        os.close(descriptor)
    while True:
        _fork_orphans(partial(_fork_jobs, link, generators, link.receive()[0]))


def _fork_jobs(link: Link, generators: list[Any], count: int) -> None:
    """Fork processes that each wait for a job, and send the worker a link to each."""
    for _ in range(count):
        ours, theirs = socket.socketpair()
        if not (pid := os.fork()):
            link.close()
            ours.close()
            _run_job(Link(theirs), generators)
        os.setpgid(pid, pid)
        link.send(pid, ours.fileno())
        ours.close()
        theirs.close()


def _run_job(link: Link, generators: list[Any]) -> NoReturn:
    (token, variables, function_file, argument), (output,) = link.receive()
    link.close()
    become_attempt(token, variables, output)
    for one in generators:
        one.seed() if isinstance(one, random.Random) else one.__init__()
    os._exit(run_as_script(function_file, argument))


def _fork_orphans(fork: Callable[[], object]) -> None:
    """Call `fork` in a child that then exits, so that the worker adopts what it has forked."""
    if not (child := _bare_fork()):
        try:
            fork()
            os._exit(0)
        finally:
            os._exit(1)
    if child < 0 or os.waitpid(child, 0)[1]:
        raise ChildProcessError("cannot fork")
