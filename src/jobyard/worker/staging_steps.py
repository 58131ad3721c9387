"""The form of an attempt that copies files before and after its command, each in a process."""

from __future__ import annotations

from collections.abc import Generator

from jobyard.model.order import Order
from jobyard.model.outcome import Cause, Outcome

# Yields each process to start, and is sent its outcome. Returns the attempt's, and any teardown.
StagingSteps = Generator[Order, Outcome, tuple[Outcome, Order | None]]


def failure_of(step: Outcome, cause: Cause, error: str) -> Outcome:
    """The outcome of an attempt whose copy has failed. If the worker stopped it, that is why."""
    if step.cause not in (Cause.EXIT_CODE, Cause.SIGNAL):
        return step
    return Outcome(cause, detail=error or str(step), wall=step.wall)
