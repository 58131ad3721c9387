"""The public `Executor`."""

from __future__ import annotations

import atexit
import concurrent.futures
import copy
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from itertools import islice
from types import TracebackType
from typing import Any, Final, Self, TypeVar

from msgspec import structs

from jobyard.config.resources import whole_number
from jobyard.control.queue.client import hello_from_here
from jobyard.executor.connection import ExecutorConnection
from jobyard.executor.options import read_options
from jobyard.executor.session import ScriptSession
from jobyard.formats.randomness import note_seeding
from jobyard.model.job import LOCAL
from jobyard.model.records import RunKind
from jobyard.system import fresh, machine

T = TypeVar("T")

_WORKERS_ON_A_SITE: Final = 1000  # what Dask and joblib are told, unless there is a limit

_lock = threading.Lock()
_sessions: dict[str, ScriptSession] = {}  # by the project's folder
_connections: list[ExecutorConnection] = []

note_seeding()


class Executor(concurrent.futures.Executor):
    """Runs calls as jobs in the current folder, here or on a site.

    A script that is killed and run again gets back its finished and its running calls.
    The keywords are those of `options`, for every call. `limits` offers named resources.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        limits: Mapping[str, int] | None = None,
        **options: Any,
    ) -> None:
        if max_workers is not None and max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        self._limit = max_workers and whole_number(max_workers)
        # A named resource keeps the limit on sites, whose cores are not ours to count.
        self._workers = f"max_workers-{os.urandom(3).hex()}"
        self._configure(options)
        hello, cores = hello_from_here(RunKind.EXECUTOR), self._rule.resources.cores
        hello.named = {name: whole_number(amount) for name, amount in (limits or {}).items()}
        hello.cores, hello.memory, hello.gpus = machine.cores(), machine.memory(), machine.gpus()
        if self._limit:
            hello.named[self._workers] = self._limit
        if is_local := self._rule.site == LOCAL:
            hello.needs_this_machine = True
            hello.lent_cores = int(os.environ.get("JOBYARD_CORES") or 0)
            hello.cores = self._limit * cores if self._limit else hello.cores
        usual = max(1, hello.cores // cores) if is_local else _WORKERS_ON_A_SITE
        self._max_workers = self._limit or usual  # the name by which Dask knows it
        with _lock:
            if (folder := os.getcwd()) not in _sessions or not fresh.exists(
                _sessions[folder].folder
            ):
                _sessions[folder] = ScriptSession()
            self._session = _sessions[folder]
            self._connection = ExecutorConnection(hello, self._session)
            _connections[:] = [one for one in (*_connections, self._connection) if one.is_open]
        weakref.finalize(self, self._connection.close, wait=False).atexit = False

    def options(self, **options: Any) -> Self:
        """Give this executor with other resources, policy, `priority`, `on` or `cache`.

        The two share their processes and their `shutdown`.
        """
        other = copy.copy(self)
        vars(other)["_original"] = self  # which closes the connection when it is collected
        inherited = {**self._options, "site_options": None} if "on" in options else self._options
        other._configure({**inherited, **options})
        return other

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Queue a call. A future among its arguments stands for its value, and is waited for."""
        cache = bool(self._options.get("cache"))
        return self._connection.submit(self._rule, fn, args, kwargs, cache=cache)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """As the standard `map`, but it needs no `chunksize`, and cancels the rest as one."""
        if buffersize is not None and buffersize < 1:
            raise ValueError("buffersize must be None or > 0")
        deadline = None if timeout is None else time.monotonic() + timeout
        submitted = (self.submit(fn, *args) for args in zip(*iterables, strict=False))
        futures = deque(islice(submitted, buffersize))

        def results() -> Iterator[T]:
            try:
                while futures:
                    futures[0].exception(deadline and deadline - time.monotonic())
                    futures.extend(islice(submitted, 1))
                    yield futures.popleft().result()
            finally:
                self._connection.cancel(futures)

        return results()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if cancel_futures:
            self._connection.cancel()
        self._connection.close(wait=wait)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Wait for the calls. Ctrl-C cancels them, and keeps the finished ones for the next run."""
        self._session.is_cut_short |= isinstance(error, SystemExit) and bool(error.code)
        try:
            self.shutdown(wait=not isinstance(error, KeyboardInterrupt))
        finally:
            if isinstance(sys.exception() or error, KeyboardInterrupt):
                self._session.is_cut_short = True
                self._connection.cancel(running=True)

    def _configure(self, options: Mapping[str, Any]) -> None:
        self._options, self._rule = options, read_options(options)
        if self._limit and self._rule.site != LOCAL:
            named = tuple(sorted((*self._rule.resources.named, (self._workers, 1))))
            self._rule.resources = structs.replace(self._rule.resources, named=named)


@atexit.register
def _end_script() -> None:
    """Wait for a script's calls and end its session, unless the script is dying of an exception."""
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for connection in _connections:
        if isinstance(error, KeyboardInterrupt):
            connection.cancel(running=True)
        connection.close(wait=not error)
    for session in _sessions.values():
        if not error and not session.is_cut_short:
            session.end()


os.register_at_fork(after_in_child=_sessions.clear)
os.register_at_fork(after_in_child=_connections.clear)
