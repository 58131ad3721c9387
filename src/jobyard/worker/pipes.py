"""See that the jobs which pipes connect end together."""

from __future__ import annotations

import contextlib
import math
import os
import stat
from collections.abc import Iterable
from typing import Final

from jobyard.model.order import Order
from jobyard.model.outcome import Cause, Outcome
from jobyard.worker.outputs import remove_pipe
from jobyard.worker.running import Running

REPLACED: Final = "is a pipe, but a file was put in its place; write into it, or make it temp()"


def fail_if_replaced(order: Order, outcome: Outcome) -> None:
    """Fail a writer that has put a file in place of its pipe, which its reader may never see."""
    if outcome.cause is Cause.SUCCESS or (order.on_exit.contested and outcome.exit_code):
        for path in order.pipes:
            with contextlib.suppress(OSError):  # a reader may delete what it has read
                if not stat.S_ISFIFO(os.lstat(path).st_mode):
                    outcome.cause, outcome.detail = Cause.MISSING_OUTPUT, f"{path} {REPLACED}"


class PipedJobs:
    def __init__(self, size: int) -> None:
        self._left = size
        self._pipes: dict[str, str] = {}  # each to a name that holds even if a job deletes it
        self._handles: list[int] = []
        self._abandoned: list[str] = []  # those with one end gone
        self._failed = ""
        self._stop_at = math.inf

    def add(self, order: Order) -> None:
        """Take note of a job's pipes, once they are made."""
        for path in order.pipes:
            self._pipes[path] = path
            if hasattr(os, "O_PATH") and os.path.isdir("/proc/self/fd"):
                self._handles.append(os.open(path, os.O_PATH))  # this opens neither end
                self._pipes[path] = f"/proc/self/fd/{self._handles[-1]}"

    def end(self, order: Order, outcome: Outcome, now: float, grace: float) -> bool:
        """Note that one of the jobs has ended. True for the last, with which the pipes go."""
        own = {*order.outputs, *(order.fingerprint.inputs if order.fingerprint else ())}
        self._abandoned += own.intersection(self._pipes)
        if outcome.cause is not Cause.SUCCESS and not (
            order.on_exit.contested
            and outcome.exit_code
            and outcome.cause is not Cause.MISSING_OUTPUT
        ):
            # Its reader is likely to be failing too, and that is the failure worth reporting.
            self._stop_at = min(self._stop_at, now + grace * outcome.is_broken_pipe)
            self._failed = self._failed or order.job
        self._left -= 1
        for path in self._pipes if not self._left else ():
            remove_pipe(path)
        for handle in self._handles if not self._left else ():
            os.close(handle)
        return not self._left

    def check(self, members: Iterable[Running], now: float) -> None:
        for path in self._abandoned:  # whoever is waiting for the other end to open it goes on
            with contextlib.suppress(OSError):
                os.close(os.open(self._pipes[path], os.O_RDWR | os.O_NONBLOCK))
        for running in members if now >= self._stop_at else ():
            running.stop(Cause.CANCELLED, f"{self._failed} failed", now)
            self._stop_at = math.inf
