"""See that the jobs which pipes connect end together."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable

from jobyard.model.order import Order
from jobyard.model.outcome import Cause, Outcome
from jobyard.worker.outputs import remove_pipe
from jobyard.worker.running import Running


class PipedJobs:
    def __init__(self, size: int) -> None:
        self._left = size
        self._pipes: list[str] = []
        self._abandoned: list[str] = []  # those with one end gone
        self._failed = ""
        self._stop_at = math.inf

    def add(self, order: Order) -> None:
        self._pipes += order.pipes

    def end(self, order: Order, outcome: Outcome, now: float, grace: float) -> bool:
        """Note that one of the jobs has ended. True for the last, with which the pipes go."""
        own = {*order.outputs, *(order.fingerprint.inputs if order.fingerprint else ())}
        self._abandoned += own.intersection(self._pipes)
        if outcome.cause is not Cause.SUCCESS and not (
            order.on_exit.contested and outcome.exit_code
        ):
            # Its reader is likely to be failing too, and that is the failure worth reporting.
            self._stop_at = min(self._stop_at, now + grace * outcome.is_broken_pipe)
            self._failed = self._failed or order.job
        self._left -= 1
        for path in self._pipes if not self._left else ():
            remove_pipe(path)
        return not self._left

    def check(self, members: Iterable[Running], now: float) -> None:
        for path in self._abandoned:  # whoever is waiting for the other end to open it goes on
            with contextlib.suppress(OSError):
                os.close(os.open(path, os.O_RDWR | os.O_NONBLOCK))
        for running in members if now >= self._stop_at else ():
            running.stop(Cause.CANCELLED, f"{self._failed} failed", now)
            self._stop_at = math.inf
