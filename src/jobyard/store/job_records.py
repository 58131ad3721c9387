"""Every job's record, in memory, and the ways in which one changes outside the scheduler."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from typing import TypedDict, Unpack

from msgspec import structs

from jobyard.model.files import FileState
from jobyard.model.fingerprint import Fingerprint
from jobyard.model.outcome import Cause
from jobyard.model.records import JobRecord, OtherResult, Result
from jobyard.model.resources import Resources
from jobyard.store.store import Store


class RecordChanges(TypedDict, total=False):
    """The fields that are not the scheduler's alone. `JobRecord` says what each means."""

    token: int
    attempts: int
    native_id: str | None
    node: str | None
    reason: str
    cause: Cause
    result: Result | None
    value: bytes
    forced: str
    requested: tuple[str, ...]
    previous: tuple[FileState, ...]
    same_since: tuple[str, int]
    checkpoint: tuple[str, Fingerprint] | None
    withheld: Fingerprint | None
    failed_as: Fingerprint | None
    undelivered: bytes
    outgrew: bool
    planned: bool
    run: int
    parents: tuple[int, ...]
    common_parents: tuple[int, ...]
    due_outputs: tuple[str, ...]
    memos: dict[str, bytes]
    record_file: str
    turn: int
    asks: Resources
    site: str


class JobRecords(dict[str, JobRecord]):
    """The records by job id. Whatever changes through these methods is in the next commit."""

    def __init__(self, store: Store, only: Iterable[JobRecord] = ()) -> None:
        """A reader that needs few of the records gives them as `only`."""
        super().__init__((record.id, record) for record in only or store.read("jobs", JobRecord))
        self.save = store.save_job  # for a record that the scheduler has changed
        self.has_displaced = store.has_results()
        self.displaced = store.result  # by one of its outputs
        self._store = store
        self._by_token: dict[int, Result] | None = None  # made when it is first needed
        self._last_row = store.last_key("jobs")
        tokens = (record.token for record in self.values())  # also of attempts given back
        self._last_token = max(store.last_key("attempts"), max(tokens, default=0))

    def get_or_add(self, job_id: str, rule: str) -> JobRecord:
        if (record := self.get(job_id)) is None:
            self._last_row += 1
            record = self[job_id] = JobRecord(self._last_row, job_id, rule)
            self.save(record)
        return record

    def change(self, record: JobRecord, **changes: Unpack[RecordChanges]) -> None:
        if (old := record.result) and not _is_same(old, changes.get("result", old)):
            self.keep_for_provenance(record)
        for name, value in changes.items():
            setattr(record, name, value)
        if self._by_token is not None and record.result:
            self._by_token[record.result.token] = record.result
        self.save(record)

    def result_of_attempt(self, job_id: str, token: int) -> Result | None:
        """Find what an attempt made, also if another configuration has taken its job's id."""
        if (record := self.get(job_id)) and record.result and record.result.token == token:
            return record.result
        if self._by_token is None:
            results = [one.result for one in self._store.results()]
            results += [one.result for one in self.values() if one.result]
            self._by_token = {result.token: result for result in results}
        return self._by_token.get(token)

    def rename(self, record: JobRecord, job_id: str) -> None:
        """Give a job another id. Any record that had that id gets the job's old one."""
        old = record.id
        other = self.get_or_add(job_id, record.rule)
        self[job_id], self[old], record.id, other.id = record, other, job_id, old
        if other.token < record.token:  # no order under that id may look new, nor look like its own
            other.token = self.new_token()
        self.change(other, planned=False)
        self.save(record)

    def keep_for_provenance(self, record: JobRecord) -> None:
        """Keep a result that is about to be replaced, since others may have been made from it."""
        if record.result:
            self._store.save_replaced(OtherResult(record.id, record.result))

    def displace(self, record: JobRecord, outputs: Sequence[str]) -> None:
        """Store a job's result apart, if it has an output that the job no longer has."""
        if result := record.result:
            wanted = set(outputs)
            if key := next((s.path for s in result.outputs if s.path not in wanted), None):
                self._store.save_result(OtherResult(record.id, result, key, record.same_since))
                self.has_displaced = True

    def take_over(
        self, record: JobRecord, outputs: Sequence[str], other: OtherResult | None
    ) -> None:
        """Give a job the result of the outputs that it now has, or none, in place of its own."""
        self.displace(record, outputs)
        if other and other.result.is_of(outputs):  # the same outputs have one result, in one place
            if (holder := self.get(other.job)) and holder.result is other.result:
                self.change(holder, result=None, node=None)
            for path in outputs if self.has_displaced else ():
                if (stored := self.displaced(path)) and stored.result.is_of(outputs):
                    self._store.delete_result(path)
        self.change(record, result=other.result if other else None, node=None)
        if other and other.same_since:
            self.change(record, same_since=other.same_since)

    def amend(self, other: OtherResult, result: Result) -> None:
        """Replace a result where it is kept."""
        if other.key:
            self._store.save_result(structs.replace(other, result=result))
        else:
            self.change(self[other.job], result=result)

    def new_token(self) -> int:
        """A number for an attempt or an event, from the clock in case the store has been lost."""
        self._last_token = max(self._last_token + 1, time.time_ns() // 1000)
        return self._last_token

    def note_token(self, token: int) -> None:
        """Keep new tokens above one that was found in an inbox."""
        self._last_token = max(self._last_token, token)


def _is_same(old: Result, new: Result | None) -> bool:
    """Whether a result still says how its outputs were made, though stamps or notes differ."""
    if new is old or new is None or new.token != old.token:
        return new is old
    now, then = new.fingerprint, old.fingerprint
    return not now.change_since(then) and not now.programs_changed_since(then)
