"""The rows of the job table, and the search over them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Final, Literal

from msgspec import Struct

from jobyard.model.errors import abridge
from jobyard.model.printable import printable
from jobyard.model.records import JobRecord, State
from jobyard.model.units import format_duration, format_size
from jobyard.plan.choosing import choose
from jobyard.queries.troubles import kind_of_trouble
from jobyard.web.progress import URGENCY
from jobyard.web.snapshot import Snapshot

PAGE: Final = 25
_size: Final = lru_cache(maxsize=1024)(format_size)


def brief_duration(seconds: float) -> str:
    """Format a duration, in milliseconds if it would round to 0s."""
    return f"{max(1, round(seconds * 1000))}ms" if 0 < seconds < 0.1 else format_duration(seconds)


class Query(Struct, frozen=True):
    """A search of the job table. A report has no server, so page.js repeats `matching`."""

    text: str = ""
    state: str = ""
    rule: str = ""
    kind: str = ""  # of trouble
    run: str = ""
    order: Literal["", "time", "memory"] = ""
    page: int = 0


class JobRow(Struct, array_like=True, gc=False):
    id: str
    rule: str
    state: State
    attempts: int
    node: str
    reason: str
    seconds: float
    time: str
    peak: int
    memory: str
    kind: str
    run: int
    outputs: Sequence[str]


class JobTable:
    """The jobs of a snapshot, with those in trouble first and then those under way."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.jobs = sorted(snapshot.jobs.values(), key=lambda job: URGENCY[job.state])

    def matching(self, query: Query) -> list[JobRecord]:
        jobs, snapshot = self.jobs, self._snapshot
        if text := query.text.strip():
            found = self._named(text)
            if not found and len(words := text.split()) > 1:
                found = [job for word in words for job in self._named(word)]
            rows = {job.row for job in found}
            jobs = [job for job in jobs if job.row in rows]
        if query.state:
            jobs = [job for job in jobs if job.state == query.state]
        if query.rule:
            jobs = [job for job in jobs if job.rule == query.rule]
        if query.kind:
            jobs = [job for job in jobs if kind_of_trouble(job) == query.kind]
        if query.run:
            jobs = [job for job in jobs if str(snapshot.run_of(job)) == query.run]
        if query.order:
            amount = snapshot.seconds if query.order == "time" else snapshot.peak_memory
            jobs = sorted(jobs, key=lambda job: -(amount(job) or 0))
        return jobs

    def row(self, job: JobRecord) -> JobRow:
        seconds, peak = self._snapshot.seconds(job), self._snapshot.peak_memory(job)
        return JobRow(
            job.id,
            job.rule,
            job.state,
            job.attempts,
            job.node or "",
            printable(self._reason(job)),
            round(seconds or 0, 3),
            "" if seconds is None else brief_duration(seconds),
            peak,
            _size(peak) if peak else "",
            kind_of_trouble(job),
            self._snapshot.run_of(job),
            self._snapshot.outputs(job),
        )

    def _named(self, word: str) -> list[JobRecord]:
        """The jobs that a word names on the command line; or else by a node or a part of an id."""
        jobs, part = self.jobs, word.lower()
        return (
            choose([word], jobs, lambda j: (j.id, j.rule), self._snapshot.outputs, strict=False)
            or [job for job in jobs if job.node == word]
            or [job for job in jobs if job.id.lower().startswith(part)]
            or [job for job in jobs if part in job.id.lower()]
        )

    def _reason(self, job: JobRecord) -> str:
        if job.state is not State.WAITING:
            return job.reason
        if blockers := self._snapshot.blockers(job):
            return f"needs {abridge([one.id for one in blockers], 1)}"
        return self._snapshot.situation(job) if self._snapshot.is_live else job.reason
