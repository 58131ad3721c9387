"""Send an executor's calls to the queue, and complete their futures from its news."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from typing import Any, Final

from msgspec import structs

from jobyard.control.queue.client import QueueClient
from jobyard.executor.calls import CallBuilder
from jobyard.executor.packing import CallFuture, PartStore
from jobyard.executor.session import ScriptSession
from jobyard.model.errors import CallFailed, JobyardError
from jobyard.model.messages import Message
from jobyard.model.queue import AddJobs, CallNews, CancelJobs, ClientHello, QueueAnswer, QueuedRule
from jobyard.model.records import FINAL, State
from jobyard.store.queue_files import ClientFiles
from jobyard.system.claim import open_fresh
from jobyard.worker import values

_BATCH: Final = 0.01  # seconds for which calls gather behind one that has just been sent
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1  # between looks at the news
_FEW: Final = 100  # unfinished calls, up to which quick answers matter more than batches
_CANCEL_PATIENCE: Final = 3.0  # seconds, after which a call is stopped even if it has started

_log = logging.getLogger("jobyard")


class _Future(CallFuture):
    def __init__(self, connection: ExecutorConnection, job: str, value_file: str) -> None:
        super().__init__()
        self.connection, self.job, self.value_file = connection, job, value_file
        self.parts: Sequence[str] = ()
        self.parents: Sequence[CallFuture] = ()

    def cancel(self) -> bool:
        self.connection.cancel([self])
        return self.cancelled()


class ExecutorConnection:
    """Any thread may call it. Its own reads the news, and so runs the futures' callbacks."""

    def __init__(self, hello: ClientHello, session: ScriptSession) -> None:
        self._home = os.getcwd()
        self._client = QueueClient()
        self._client.open(hello)
        self._client.ensure_controller()
        self._parts = PartStore(ClientFiles(self._client.number).parts)
        self._builder = CallBuilder(session, self._parts)
        self._lock = threading.RLock()  # for all below, and for the client and the parts
        self._news_came = threading.Condition(self._lock)
        self._futures: dict[str, _Future] = {}  # of the jobs that have not ended
        self._rules: dict[str, QueuedRule] = {}  # as last sent
        self._unsent: list[Message] = []
        self._sent_at = 0.0
        self._asked = self._answered = 0  # serial numbers
        self._is_closing = self._has_said_why = False
        self._failure: Exception | None = None
        self._wakeup = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="jobyard", daemon=True)
        self._thread.start()

    def submit(
        self, rule: QueuedRule, function: Callable[..., Any], args: Any, kwargs: Any, *, cache: bool
    ) -> Future[Any]:
        with self._lock:
            self._check()
            job, executable, parts, parents = self._builder.build(
                function, args, kwargs, cache=cache
            )
            self._parts.hold(parts)
        for other in {one.connection for one in parents if isinstance(one, _Future)} - {self}:
            other.await_controller()
        future = _Future(self, job.id, f"{executable.values}/{job.id}")
        future.parts, future.parents = parts, parents
        rule = structs.replace(rule, name=job.rule, executable=executable)
        with self._lock:
            self._check()
            self._futures[job.id] = future
            if self._rules.get(rule.name) != rule:
                self._rules[rule.name] = rule
                self._unsent.append(rule)
            last = self._unsent[-1] if self._unsent else None
            if type(last) is AddJobs and last.jobs[0].rule == job.rule:  # they are refused as one
                last.jobs.append(job)
            else:
                self._unsent.append(AddJobs([job]))
            if not self._wakeup.is_set():
                self._wakeup.set()
            if len(self._futures) == 1 or time.monotonic() > self._sent_at + _BATCH:
                self._send()
        return future

    def cancel(
        self, futures: Iterable[Future[Any]] | None = None, *, running: bool = False
    ) -> None:
        """Cancel those of the calls, or of all, that have not started, and wait to see which."""
        with self._lock:
            ours = self._futures.values() if futures is None else futures
            chosen = [one for one in ours if isinstance(one, _Future) and not one.done()]
            waiting = chosen = [one for one in chosen if running or not one.running()]
            if chosen and not running and threading.current_thread() is not self._thread:
                self._send(CancelJobs([one.job for one in chosen], only_waiting=True))
                self._wakeup.set()
                deadline = time.monotonic() + _CANCEL_PATIENCE
                while waiting and self._news_came.wait(deadline - time.monotonic()):
                    waiting = [one for one in waiting if not (one.running() or one.done())]
            if waiting:
                self._send(CancelJobs([one.job for one in waiting]))
        for future in waiting:
            _cancel(future)

    def await_controller(self) -> None:
        """Wait until the controller knows all calls so far, so that another client's may follow."""
        with self._lock:
            if self._futures and threading.current_thread() is not self._thread:
                self._asked = serial = self._asked + 1
                self._send(AddJobs([], serial))
                self._wakeup.set()
                self._news_came.wait_for(lambda: self._answered >= serial or not self._futures)

    def close(self, *, wait: bool) -> None:
        """Take no more calls, and leave the queue when the last has ended."""
        with self._lock:
            self._is_closing = True
            self._send()
        self._wakeup.set()
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    @property
    def is_open(self) -> bool:
        return self._thread.is_alive()

    def _check(self) -> None:
        if self._failure:
            raise self._failure
        if self._is_closing:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if os.getcwd() != self._home:
            problem = f"this Executor belongs to {self._home}, and the script has left that folder"
            raise JobyardError(problem, "Change back before you submit, or make another Executor.")

    def _send(self, *more: Message) -> None:
        if self._unsent or more:
            requests, self._unsent = (*self._unsent, *more), []
            self._client.send(*requests)
            self._sent_at = time.monotonic()

    # The thread

    def _follow(self) -> None:
        pause = _SHORTEST_PAUSE
        try:
            while self._futures or not self._is_closing:
                time.sleep(least := _BATCH if len(self._futures) > _FEW else _SHORTEST_PAUSE)
                is_woken = self._wakeup.wait(pause - least if self._futures else 1)
                self._wakeup.clear()
                is_busy = self._take_turn() or is_woken or self._unsent
                pause = least if is_busy else min(pause * 1.3, _LONGEST_PAUSE)
        except Exception as error:
            with self._lock:
                self._failure, futures, self._futures = error, self._futures, {}
                self._news_came.notify_all()
            for future in futures.values():
                with contextlib.suppress(InvalidStateError):
                    future.set_exception(error)
        else:
            self._parts.collect(spared=0)
        self._client.close()

    def _take_turn(self) -> bool:
        with self._lock:
            if time.monotonic() > self._sent_at + _BATCH:
                self._send()
            self._parts.collect()
        if self._futures and os.getcwd() == self._home:
            self._client.ensure_controller()
            if self._client.must_wait and not self._has_said_why:
                self._has_said_why = True
                _log.warning("The calls wait until this folder's present controller has left.")
        news = self._client.read_news()
        for one in news:
            if type(one) is CallNews and (future := self._futures.get(one.id)):
                self._apply(future, one)
            elif type(one) is QueueAnswer:
                self._answered = max(self._answered, one.serial)
        if news:
            with self._lock:
                self._news_came.notify_all()
        return bool(news)

    def _apply(self, future: _Future, news: CallNews) -> None:
        if news.state is State.HELD:
            _log.warning("%s is held: %s. See `jobyard release`.", news.id, news.reason)
        elif news.state is State.RUNNING:
            with self._lock:
                if not (future.running() or future.done()):
                    future.set_running_or_notify_cancel()
        elif news.state in FINAL:
            with contextlib.suppress(InvalidStateError):  # it was cancelled meanwhile
                self._complete(future, news)
            with self._lock:
                self._parts.release(future.parts)
                future.parts = future.parents = ()
                del self._futures[news.id]

    def _complete(self, future: _Future, news: CallNews) -> None:
        failures = (one.exception() for one in future.parents if one.done() and not one.cancelled())
        if news.state is State.CANCELLED and (failure := next(filter(None, failures), None)):
            future.set_exception(failure)
        elif news.state is State.CANCELLED and news.value is None:
            _cancel(future)
        else:
            try:
                value = values.decode(news.value or self._read_value(future, news))
            except BaseException as error:
                future.set_exception(error.with_traceback(None))
            else:
                future.set_result(value)

    def _read_value(self, future: _Future, news: CallNews) -> bytes:
        if news.value is not None:
            path = os.path.join(self._home, future.value_file)
            with contextlib.suppress(FileNotFoundError), open_fresh(path) as file:
                return file.read()
        if news.state is State.DONE:
            raise CallFailed(f"{news.id} has left no value in {future.value_file}")
        raise CallFailed(f"{news.id} failed: {news.reason}")


def _cancel(future: _Future) -> None:
    """Show a future as cancelled, which for one that is running takes an exception."""
    with contextlib.suppress(InvalidStateError, RuntimeError):
        if not future.done() and Future.cancel(future):
            future.set_running_or_notify_cancel()  # for `wait` and `as_completed`
        else:
            future.set_exception(CancelledError(f"{future.job} was cancelled"))
