"""One reading of the state folder, kept in memory, from which every part of a page is drawn."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property

from jobyard.model.accounting import Account, RuleAccount, account, summarise
from jobyard.model.fingerprint import is_stand_in
from jobyard.model.records import Attempt, JobRecord, State
from jobyard.queries.attempts import attempts_of
from jobyard.queries.view import RecordWithoutResult, StateView
from jobyard.queries.waits import Waits


class Snapshot:
    def __init__(self) -> None:
        with StateView.open() as view:
            self.jobs: dict[str, JobRecord] = {
                one.id: one for one in view.planned(RecordWithoutResult)
            }
            attempts = list(view.attempts())
            self.runs = runs = view.runs
            self.allocations = view.allocations()
            has_others = any(attempt.order.job not in self.jobs for attempt in attempts)
            has_adopted = any(j.state is State.DONE and not j.token for j in self.jobs.values())
            has_stand_ins = any(is_stand_in(path) for one in attempts for path in one.order.outputs)
            # Only the whole records know adopted outputs, what a stand-in is for, and attempts
            # under a rule's old name.
            whole = view.planned(JobRecord) if has_others or has_adopted or has_stand_ins else []
            self.histories = attempts_of(whole, attempts)
        self._results = {record.id: record.result for record in whole}
        self.taken = time.time()
        self.is_live = runs.is_served
        under_way = [attempt for attempt in attempts if not attempt.outcome]
        self.waits = Waits(runs, under_way, self.allocations, view.unjudged)
        self.run, self.controller = view.run, view.controller
        # The summary speaks of the oldest live run, or else of the latest.
        self.main_run = runs.live[0] if runs.live else runs.all.get(max(runs.all, default=0))
        self.notices, self.unjudged = view.notices, view.unjudged
        self.counts = Counter([record.state for record in self.jobs.values()])
        self.accounts = list(map(account, attempts))
        self.attempts: dict[str, list[Attempt]] = {}
        for attempt in attempts:
            self.attempts.setdefault(attempt.order.job, []).append(attempt)
        self._by_row = {record.row: record for record in self.jobs.values()}

    @property
    def is_idle(self) -> bool:
        """Whether nothing can change without a write to the store."""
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
        """The started attempts of the last run that began any, and of those beside it."""
        started = [one for one in self.accounts if one.started]
        run = max((one.run for one in started), default=0)
        began = min((one.started or 0 for one in started if one.run == run), default=0)
        runs = {run, *(one.number for one in self.runs.live)}
        if self.runs.has_clients:
            runs.update(one.number for one in self.runs.all.values() if (one.ended or 0) > began)
        return [one for one in started if one.run in runs or self.end_of(one) > began]

    def run_of(self, record: JobRecord) -> int:
        return run.number if (run := self.runs.of(record.run)) else 0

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

    def history(self, record: JobRecord) -> list[Attempt]:
        return (self.histories or self.attempts).get(record.id, [])

    def peak_memory(self, record: JobRecord) -> int:
        """The most that it used in its latest series of attempts."""
        series = self.attempts.get(record.id, [])[-max(1, record.attempts) :]
        return max([one.outcome.peak_memory for one in series if one.outcome], default=0)

    def outputs(self, record: JobRecord) -> Sequence[str]:
        """Its outputs, if it has started or has a result."""
        if result := self._results.get(record.id):
            return result.real_outputs
        attempt = self.last_attempt(record)
        return attempt.order.outputs if attempt else ()

    def situation(self, record: JobRecord) -> str:
        """What `jobyard why` says is happening to a job that is not done."""
        return self.waits.describe(record, [f"{p.id} ({p.state})" for p in self.blockers(record)])

    @cached_property
    def _children(self) -> dict[int, list[JobRecord]]:
        found = defaultdict(list)
        for record in self.jobs.values():
            for row in record.parents:
                found[row].append(record)
        return dict(found)
