"""Predict the memory or the time of a rule's next job from those that have been measured."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Final

from msgspec import Struct

from jobyard.model.errors import count

GROWTH: Final = 2  # by which a resource that ran out is raised
_MARGINS: Final = {"memory": 1.1, "time": 1.5}
_DOUBT: Final = 0.3  # is added to the margin, divided by the number of jobs measured
_COVERED: Final = 0.95  # of the measured jobs; to provide for a rare giant would cost all the rest
_FEWEST_FOR_A_LINE: Final = 3
_LEAST_SPREAD: Final = 1.25  # largest input over smallest; within less, a slope is noise
_LEAST_EXPLAINED: Final = 0.6  # of the variance

Sample = tuple[int | None, float]  # a job's input size, if it is known, and an amount


class Estimate(Struct, frozen=True, gc=False):
    """An amount as a straight line over input size. The line is level if size says nothing."""

    base: float
    slope: float
    usual: float  # for a job whose input size is not known
    jobs: int
    has_short_jobs: bool = False  # it rests on jobs that ran out, and have yet to succeed

    def at(self, input_size: int | None) -> float:
        return self.usual if input_size is None else self.base + self.slope * input_size

    def __str__(self) -> str:
        how = ", by input size" * bool(self.slope) + ", after some ran out" * self.has_short_jobs
        return f"estimated from {count(self.jobs, 'job')} of its rule{how}"


def with_margin(name: str, amount: float, jobs: int = 1) -> float:
    return amount * (_MARGINS[name] + _DOUBT / jobs)


def estimate(name: str, used: Sequence[Sample], too_little: Sequence[Sample]) -> Estimate | None:
    """Estimate the resource `name` from what jobs have used, and from what others ran out of."""
    samples = [(size, with_margin(name, amount, len(used))) for size, amount in used]
    fitted = _fit(samples)
    raised = [
        (size, amount * GROWTH)
        for size, amount in too_little
        if not fitted or fitted.at(size) <= amount
    ]
    return _fit([*samples, *raised], has_short_jobs=True) if raised else fitted


def rounded_up(amount: float, unit: int) -> int:
    """Round to three bits of `unit`s, so that like jobs ask for the same and can share an array."""
    units = math.ceil(amount / unit)
    step = 1 << max(0, units.bit_length() - 3)
    return math.ceil(units / step) * step * unit


def _fit(samples: Sequence[Sample], *, has_short_jobs: bool = False) -> Estimate | None:
    if not samples:
        return None
    sized = [(size, amount) for size, amount in samples if size is not None]
    base = usual = _high([amount for _, amount in samples])
    if slope := _slope(sized):
        base = _high([amount - slope * size for size, amount in sized])
    return Estimate(base, slope, usual, len(samples), has_short_jobs)


def _slope(samples: Sequence[tuple[int, float]]) -> float:
    """Give the slope of the least-squares line, or 0 if input size predicts too little."""
    sizes, amounts = [size for size, _ in samples], [amount for _, amount in samples]
    if len(set(sizes)) < _FEWEST_FOR_A_LINE or max(sizes) < min(sizes) * _LEAST_SPREAD:
        return 0.0
    from statistics import correlation, linear_regression

    if len(set(amounts)) == 1 or correlation(sizes, amounts) < math.sqrt(_LEAST_EXPLAINED):
        return 0.0
    return linear_regression(sizes, amounts).slope


def _high(values: Sequence[float]) -> float:
    return sorted(values)[math.ceil(_COVERED * len(values)) - 1]
