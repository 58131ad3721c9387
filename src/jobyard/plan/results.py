"""Find a result by its outputs or its work, whatever job or configuration it was made under."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from operator import attrgetter
from typing import Protocol

from jobyard.model.job import Job
from jobyard.model.records import JobRecord, OtherResult
from jobyard.plan.graph import Graph


class DisplacedResults(Protocol):
    """The stored results that their jobs' records no longer hold. See `JobRecords`."""

    has_displaced: bool

    def displaced(self, path: str) -> OtherResult | None: ...


class OtherResults:
    """The results that no job of the graph has as its own."""

    def __init__(
        self, graph: Graph, records: Mapping[str, JobRecord], stored: DisplacedResults
    ) -> None:
        self.taken: dict[Job, OtherResult | None] = {}  # what replaces the result in each's record
        self._graph = graph
        self._records = records
        self._stored = stored

    def exist(self) -> bool:
        """Whether there may be any results outside the graph. It is quick, and errs towards yes."""
        if self._stored.has_displaced:
            return True
        records = self._records
        ids = map(attrgetter("id"), self._graph.jobs)
        return bool(records) and len(records) > sum(map(records.__contains__, ids))

    def afresh(self) -> OtherResults:
        """Give one that also knows the results that were recorded since this was first asked."""
        return OtherResults(self._graph, self._records, self._stored)

    def of_path(self, path: str) -> list[OtherResult]:
        found = [
            one
            for one in self._in_records.get(path, ())
            if self._records[one.job].result is one.result
        ]
        if self._stored.has_displaced and (displaced := self._stored.displaced(path)):
            found.append(displaced)
        return found

    def of_job(self, job: Job) -> OtherResult | None:
        """The latest result with just these outputs, or else with some of them."""
        if not self._in_records and not self._stored.has_displaced:
            return None
        found = [one for path in job.outputs for one in self.of_path(path)]
        found = list({id(one): one for one in found}.values())
        return max(
            found, key=lambda one: (one.result.is_of(job.outputs), one.result.token), default=None
        )

    def later_rival(self, job: Job, token: int) -> str:
        """The id under which the job's work has run in another form since this attempt, if any.

        That may have overwritten its files. A step that only joins others has no parameters.
        """
        for name in job.rule.rivals:
            if (record := self._records.get(name)) and record.token > token:
                work = record.result.fingerprint if record.result else record.failed_as
                if work and work.params:
                    return name
        return ""

    @cached_property
    def _in_records(self) -> dict[str, list[OtherResult]]:
        by_path: dict[str, list[OtherResult]] = {}
        done = [record for record in self._records.values() if record.result]
        outputs = {job.id: job.outputs for job in self._graph.jobs} if done else {}
        for record in done:
            if (result := record.result) and not result.is_of(outputs.get(record.id, ())):
                other = OtherResult(record.id, result, same_since=record.same_since)
                for state in result.outputs:
                    by_path.setdefault(state.path, []).append(other)
        return by_path
