"""Read finished sweeps, and compare one with those before it. Nothing here writes."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from statistics import median_low
from typing import Final

import msgspec
from msgspec import Struct

from jobyard.exercise.folders import USUAL_WORKING_FOLDER, sweep_folders
from jobyard.exercise.records import RESULT, Cell, Status, SweepResult
from jobyard.store.documents import read_document

RECENT: Final = 30  # sweeps that pass rates are taken over
_REMEMBERED: Final = 100  # sweeps that decide which nodes are next
_SLOW_FACTOR: Final = 3.0
_SLOW_SECONDS: Final = 2.0  # below this, a difference is noise


class Change(Struct, gc=False):
    resource: str
    test: str
    before: Status | None  # None where the resource is new, or has gone
    after: Status | None


class PassRate(Struct, gc=False):
    resource: str
    test: str
    passed: int = 0
    sweeps: int = 0


class Slow(Struct, gc=False):
    resource: str
    test: str
    node: str
    seconds: float
    typical: float


class SweepSummary(Struct):
    """A whole sweep, in one line."""

    sweep: str
    started: float
    passed: int
    total: int


class SweepReport(Struct):
    sweep: str
    site: str
    started: float
    ended: float
    results: list[Cell]
    skipped: list[str]
    previous: str | None  # the sweep that `changes` are from
    changes: list[Change]
    slow: list[Slow]
    pass_rates: list[PassRate]
    history: list[SweepSummary]  # the oldest comes first, and this sweep last
    finished: bool = True


def results(working: str, site: str | None) -> Iterator[SweepResult]:
    """Read the finished sweeps, the newest first. Raises `JobyardError` for a newer format."""
    for folder in reversed(sweep_folders(working)):
        if (result := result_in(folder)) and site in (None, result.site):
            yield result


def result_in(folder: str) -> SweepResult | None:
    try:
        return read_document(f"{folder}/{RESULT}", SweepResult)
    except (OSError, msgspec.DecodeError):  # unfinished, or not ours
        return None


def latest_report(
    working: str = USUAL_WORKING_FOLDER, site: str | None = None
) -> SweepReport | None:
    latest = next(results(working, site), None)
    return report_on(latest, working) if latest else None


def last_tested(working: str, site: str) -> dict[str, float]:
    """When each node was last chosen, whatever came of it."""
    moments: dict[str, float] = {}
    for result in islice(results(working, site), _REMEMBERED):
        for cell in result.results:
            for sample in cell.samples:
                moments.setdefault(sample.node, result.started)
    return moments


def report_on(result: SweepResult, working: str) -> SweepReport:
    rates = {
        (cell.resource, cell.test): PassRate(cell.resource, cell.test) for cell in result.results
    }
    tests = {cell.test for cell in result.results}
    history = [_count(result, rates)]
    previous, changes = None, []
    earlier = (one for one in results(working, result.site) if one.started < result.started)
    for one in islice(earlier, RECENT - 1):
        history.append(_count(one, rates))
        if previous is None and any(cell.test in tests for cell in one.results):
            previous, changes = one.sweep, _changes(one, result)
    return SweepReport(
        *(result.sweep, result.site, result.started, result.ended, result.results, result.skipped),
        *(previous, changes, _slow(result.results), list(rates.values()), history[::-1]),
        result.finished,
    )


def _count(result: SweepResult, rates: dict[tuple[str, str], PassRate]) -> SweepSummary:
    """Add a sweep to the pass rates, and sum it up. A test's own fault is not counted in them."""
    for cell in result.results:
        if (rate := rates.get((cell.resource, cell.test))) and cell.status is not Status.ERROR:
            rate.sweeps += 1
            rate.passed += cell.status is Status.PASS
    passed = sum(cell.status is Status.PASS for cell in result.results)
    return SweepSummary(result.sweep, result.started, passed, len(result.results))


def _changes(earlier: SweepResult, later: SweepResult) -> list[Change]:
    before, after = ({(c.resource, c.test): c.status for c in r.results} for r in (earlier, later))
    in_both = {test for _, test in before} & {test for _, test in after}
    return [
        Change(*key, before.get(key), after.get(key))
        for key in after | before
        if key[1] in in_both and before.get(key) != after.get(key)
    ]


def _slow(cells: list[Cell]) -> list[Slow]:
    timed = [
        Slow(cell.resource, cell.test, sample.node, sample.seconds, 0.0)
        for cell in cells
        for sample in cell.samples
        if sample.status is Status.PASS and sample.seconds is not None
    ]
    by_test: dict[str, list[float]] = {}
    for one in timed:
        by_test.setdefault(one.test, []).append(one.seconds)
    typical = {test: median_low(times) for test, times in by_test.items()}
    for one in timed:
        one.typical = typical[one.test]
    return [
        s for s in timed if s.seconds > max(s.typical * _SLOW_FACTOR, s.typical + _SLOW_SECONDS)
    ]
