"""The exerciser's latest sweep, as a matrix of resource by test."""

from __future__ import annotations

from collections import Counter
from functools import lru_cache

from jobyard.exercise.folders import sweep_folders
from jobyard.exercise.history import RECENT, Report, latest_report
from jobyard.exercise.records import RESULT, Cell, Status
from jobyard.store.database import stamp


class Matrix:
    """Resources that did not pass come first."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.tests = list(dict.fromkeys(cell.test for cell in report.results))
        self.counts = Counter(cell.status for cell in report.results)
        self.troubles = [cell for cell in report.results if cell.status is not Status.PASS]
        self.rates = {(one.resource, one.test): one for one in report.pass_rates}
        self.changes = {(one.resource, one.test): one for one in report.changes}
        self.rows: dict[str, dict[str, Cell]] = {}
        for cell in self.troubles + report.results:
            self.rows.setdefault(cell.resource, {})[cell.test] = cell


def latest_matrix(working: str) -> Matrix | None:
    stamps = [stamp(f"{folder}/{RESULT}") for folder in sweep_folders(working)[-RECENT:]]
    return _read(working, *stamps)


@lru_cache(maxsize=1)
def _read(working: str, *_stamps: str) -> Matrix | None:
    report = latest_report(working)
    return Matrix(report) if report else None
