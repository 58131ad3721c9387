"""The rows of the job table, and the search over them."""

from __future__ import annotations

from functools import cached_property
from typing import Final

from msgspec import Struct

from jobyard.model.errors import abridge
from jobyard.model.printable import printable
from jobyard.model.records import JobRecord, State
from jobyard.model.units import format_duration
from jobyard.web.progress import URGENCY
from jobyard.web.snapshot import Snapshot

PAGE: Final = 25


def brief_duration(seconds: float) -> str:
    """Also for the times that would round to 0s."""
    return f"{max(1, round(seconds * 1000))}ms" if 0 < seconds < 0.1 else format_duration(seconds)


class Query(Struct, frozen=True):
    """A report has no server, so `matching` has a twin in page.js."""

    text: str = ""
    state: str = ""
    rule: str = ""
    longest: bool = False
    page: int = 0


class Row(Struct, array_like=True, gc=False):
    id: str
    rule: str
    state: State
    attempts: int
    node: str
    reason: str
    seconds: float
    time: str


class JobTable:
    """Jobs in trouble come first, then those under way."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.jobs = sorted(snapshot.jobs.values(), key=lambda job: URGENCY[job.state])

    def matching(self, query: Query) -> list[JobRecord]:
        jobs = self.jobs
        if words := query.text.lower().split():
            found = list(zip(jobs, self._texts, strict=True))
            for word in words:
                found = [pair for pair in found if word in pair[1]]
            jobs = [job for job, _ in found]
        if query.state:
            jobs = [job for job in jobs if job.state == query.state]
        if query.rule:
            jobs = [job for job in jobs if job.rule == query.rule]
        if query.longest:
            jobs = sorted(jobs, key=lambda job: -(self._snapshot.seconds(job) or 0))
        return jobs

    def row(self, job: JobRecord) -> Row:
        seconds = self._snapshot.seconds(job)
        took = "" if seconds is None else brief_duration(seconds)
        node, reason = job.node or "", self._reason(job)
        return Row(
            job.id, job.rule, job.state, job.attempts, node, reason, round(seconds or 0, 3), took
        )

    def _reason(self, job: JobRecord) -> str:
        if job.state is State.WAITING and not job.reason:
            blockers = self._snapshot.blockers(job)
            return f"needs {abridge([one.id for one in blockers], 1)}" if blockers else ""
        return printable(job.reason)

    @cached_property
    def _texts(self) -> list[str]:
        return [f"{j.id} {j.state} {j.node or ''} {self._reason(j)}".lower() for j in self.jobs]
