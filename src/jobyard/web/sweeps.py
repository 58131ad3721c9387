"""The exerciser's latest sweep, as a matrix of resource by test."""

from __future__ import annotations

import os
import re
from collections import Counter
from functools import lru_cache
from pathlib import Path

import msgspec

from jobyard.exercise.folders import sweep_folders
from jobyard.exercise.history import RECENT, SweepReport, latest_report
from jobyard.exercise.records import PLAN, RESULT, SHARED_LOG, Cell, Status, SweepPlan
from jobyard.model.errors import JobyardError
from jobyard.store.database import stamp
from jobyard.store.documents import read_document
from jobyard.system.process_id import ProcessId


class Matrix:
    """A sweep's results by resource and test. Resources that did not pass come first."""

    def __init__(self, report: SweepReport) -> None:
        self.report = report
        self.tests = list(dict.fromkeys(cell.test for cell in report.results))
        self.counts = Counter(cell.status for cell in report.results)
        self.troubles = [cell for cell in report.results if cell.status is not Status.PASS]
        self.rates = {(one.resource, one.test): one for one in report.pass_rates}
        self.changes = {(one.resource, one.test): one for one in report.changes}
        self.rows: dict[str, dict[str, Cell]] = {}
        for cell in self.troubles + report.results:
            self.rows.setdefault(cell.resource, {})[cell.test] = cell


class OpenSweep(msgspec.Struct):
    """A sweep that has no result yet."""

    name: str
    plan: SweepPlan
    is_running: bool
    nodes: int
    ended: int  # of its jobs


def open_sweep(working: str) -> OpenSweep | None:
    """The latest sweep, if it is unfinished."""
    try:
        folder = sweep_folders(working)[-1]
        if os.path.exists(f"{folder}/{RESULT}"):
            return None
        plan, log = read_document(f"{folder}/{PLAN}", SweepPlan), Path(folder, SHARED_LOG)
        events = log.read_bytes() if log.exists() else b""
    except (IndexError, OSError, JobyardError, msgspec.DecodeError):
        return None
    ended = set(re.findall(rb"^00[59] \(([\d.]+)\)", events, re.MULTILINE))
    owner, nodes = ProcessId.parse(plan.owner), {target.node for target in plan.targets}
    is_running = bool(owner and owner.is_alive() is not False)
    return OpenSweep(os.path.basename(folder), plan, is_running, len(nodes), len(ended))


def latest_matrix(working: str) -> Matrix | None:
    stamps = [stamp(f"{folder}/{RESULT}") for folder in sweep_folders(working)[-RECENT:]]
    return _read(working, *stamps)


@lru_cache(maxsize=1)
def _read(working: str, *_stamps: str) -> Matrix | None:
    report = latest_report(working)
    return Matrix(report) if report else None
