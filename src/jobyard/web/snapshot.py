"""One reading of the state folder, kept in memory, from which every part of a page is drawn."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from functools import cached_property

from msgspec import field

from jobyard.control.queries.accounting import Account, RuleAccount, account, summarise
from jobyard.control.queries.explain import describe_flight, describe_wait
from jobyard.control.queries.view import View
from jobyard.model.records import IN_FLIGHT, Attempt, JobRecord, Result, State
from jobyard.model.units import format_size


class _Lean(JobRecord):
    """Without its result, which is the larger part of a record and on no page."""

    result: Result | None = field(default=None, name="unread")


class Snapshot:
    def __init__(self) -> None:
        with View.open() as view:
            self.jobs: dict[str, JobRecord] = {one.id: one for one in view.planned(_Lean)}
            attempts = list(view.attempts())
            self.allocations = view.allocations()
        self.taken = time.time()
        self.run, self.controller = view.run, view.controller
        self.notices, self.unjudged = view.notices, view.unjudged
        self.counts = Counter([record.state for record in self.jobs.values()])
        self.accounts = list(map(account, attempts))
        self.attempts: dict[str, list[Attempt]] = {}
        for attempt in attempts:
            self.attempts.setdefault(attempt.order.job, []).append(attempt)
        self._by_row = {record.row: record for record in self.jobs.values()}

    @property
    def is_live(self) -> bool:
        """A controller that only delivers a request runs nothing."""
        return bool(self.controller and self.run and self.run.ended is None)

    @property
    def is_still(self) -> bool:
        """Nothing can change without a write to the store."""
        return not self.controller and all(one.closed for one in self.allocations.values())

    @cached_property
    def by_rule(self) -> dict[str, list[JobRecord]]:
        found = defaultdict(list)
        for record in self.jobs.values():
            found[record.rule].append(record)
        return dict(found)

    @cached_property
    def usage(self) -> list[RuleAccount]:
        return summarise(self.accounts)

    @cached_property
    def latest(self) -> list[Account]:
        """The started attempts of the last run that began any, and those that it adopted."""
        started = [one for one in self.accounts if one.started]
        run = max((one.run for one in started), default=0)
        began = min((one.started or 0 for one in started if one.run == run), default=0)
        return [one for one in started if one.run == run or self.end_of(one) > began]

    def end_of(self, attempt: Account) -> float:
        return max(attempt.ended or self.taken, attempt.started or 0)

    def parents(self, record: JobRecord) -> list[JobRecord]:
        return [self._by_row[row] for row in record.parents if row in self._by_row]

    def blockers(self, record: JobRecord) -> list[JobRecord]:
        return [parent for parent in self.parents(record) if parent.state is not State.DONE]

    def children(self, record: JobRecord) -> list[JobRecord]:
        return self._children.get(record.row, [])

    def last_attempt(self, record: JobRecord) -> Attempt | None:
        return self.attempts[record.id][-1] if record.id in self.attempts else None

    def seconds(self, record: JobRecord) -> float | None:
        """How long its latest attempt ran, or has run so far."""
        attempt = self.last_attempt(record)
        if not attempt or not attempt.started or record.state is State.WAITING:
            return None
        return attempt.outcome.wall if attempt.outcome else max(0, self.taken - attempt.started)

    def situation(self, record: JobRecord) -> str:
        """What `jobyard why` says is happening to it, as far as that needs no workflow."""
        if record.state is State.DONE:
            return ""
        attempt = self.last_attempt(record)
        if record.state in IN_FLIGHT and attempt and attempt.allocation in self.allocations:
            allocation = self.allocations[attempt.allocation]
            return describe_flight(record, attempt, allocation, ended=False)
        blockers = [f"{p.id} ({p.state})" for p in self.blockers(record)]
        run = self.run if self.is_live else None
        if (wait := describe_wait(record, blockers, run)) or not run:
            return wait
        if run.disk is not None and record.turn:
            return f"it waits for disk space, within the budget of {format_size(run.disk)}"
        return record.reason or run.site_notes.get(run.on) or "it waits for resources or its turn"

    @cached_property
    def _children(self) -> dict[int, list[JobRecord]]:
        found = defaultdict(list)
        for record in self.jobs.values():
            for row in record.parents:
                found[row].append(record)
        return dict(found)
