"""Keep a job from starting while another run's job is writing one of its inputs.

Within a run, the graph sees to that. But a job that is done for one run may be made again by
another, and a submitted job may write what a run takes for a source.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain

from jobyard.control.claims import Claims
from jobyard.control.tracker import AttemptTracker
from jobyard.model.records import FINAL, IN_FLIGHT, JobRecord, State
from jobyard.schedule.task import Task


class WaitingReaders:
    def __init__(self, attempts: AttemptTracker, claims: Claims) -> None:
        self._attempts = attempts
        self._records = attempts.records
        self._scheduler = attempts.scheduler
        self._claims = claims
        self._begun = {task.record.row: task.record for task in attempts.scheduler.in_flight}
        self._readers: dict[int, tuple[JobRecord, dict[Task, None]]] = {}  # by the writer's row

    def moved(self, record: JobRecord) -> None:
        if record.state in IN_FLIGHT:
            self._begun[record.row] = record
        elif record.state in FINAL:
            self._begun.pop(record.row, None)

    def writer_for(
        self, task: Task, inputs: Iterable[str], parents: Iterable[int]
    ) -> JobRecord | None:
        """Find a job that has begun, and that makes one of these or has one of these rows."""
        makers = map(self._records.get, filter(None, map(self._claims.writer_id, inputs)))
        for record in filter(None, chain(makers, map(self._begun.get, parents))):
            writer = self._writing(record)
            if writer and writer is not task and not (writer.is_own and task.is_own):
                return record
        return None

    def wait(self, task: Task, writer: JobRecord) -> None:
        """Answer a `Check` with another, once the writer has ended."""
        task.checking = False
        self._scheduler.sleeping.add(task)
        self._readers.setdefault(writer.row, (writer, {}))[1][task] = None
        self._records.change(task.record, reason=f"it comes after {writer.id}")

    def resume(self) -> None:
        scheduler = self._scheduler
        for row in [row for row, (one, _) in self._readers.items() if not self._writing(one)]:
            for task in filter(scheduler.sleeping.__contains__, self._readers.pop(row)[1]):
                scheduler.sleeping.discard(task)
                self._records.change(task.record, reason="")
                scheduler.advance(task)

    def _writing(self, record: JobRecord) -> Task | None:
        """A job's task, if it is out, or is between attempts and will go on."""
        task = self._scheduler.tasks.get(record.id)
        if not task or (task.is_orphan and self._attempts.has_receipt(record.token)):
            return None  # one that has failed stays open until a run brings its policy
        if record.state in IN_FLIGHT:
            return task
        goes_on = task.client or (task.is_own and not self._scheduler.halted)
        has_begun = record.state is State.WAITING and record.in_series and record.attempts
        return task if goes_on and has_begun else None
