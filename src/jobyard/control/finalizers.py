"""Start and retry the jobs that finalize others, and apply their verdicts."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from jobyard.control.tracker import AttemptTracker
from jobyard.model.job import Job
from jobyard.model.outcome import Cause
from jobyard.model.records import FINAL, State
from jobyard.plan.finalizers import why_repeated
from jobyard.schedule.task import Moved, Task

_TROUBLE = (State.FAILED, State.CANCELLED)


class Finalizers:
    def __init__(self, attempts: AttemptTracker, task_for: Callable[[Job, str], Task]) -> None:
        self._attempts = attempts
        self._scheduler = attempts.scheduler
        self._task_for = task_for
        self._covered: dict[str, list[Job]] = {}  # by finalizer; also through inner ones
        self._accepting: set[str] = set()
        # The finalizers that a failure blocks: how many are above each, and where its search ended.
        self._blocked: dict[str, tuple[int, int]] = {}
        self._aborting: list[Job] = []

    def add(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if coverage := job.rule.coverage:
                for finalizer in coverage.finalizers:
                    self._covered.setdefault(finalizer.job, []).append(job)
                    if finalizer.accepts_failures:
                        self._accepting.add(finalizer.job)
                if coverage.aborts and job.id not in self._scheduler.tasks:  # in an earlier run
                    self._aborting.append(job)

    def moved(self, move: Moved) -> None:
        job, outcome = move.task.job, move.outcome
        if coverage := job.rule.coverage:
            if move.state in _TROUBLE:
                for height, finalizer in enumerate(reversed(coverage.finalizers)):
                    self._blocked.setdefault(finalizer.job, (height, 0))
            if coverage.aborts and outcome and move.state in (State.DONE, State.FAILED):
                self._abort_if_asked(job)
        if outcome and job.id in self._covered:
            if move.state is State.WAITING and outcome.cause in (Cause.EXIT_CODE, Cause.SIGNAL):
                self._retry(move.task)
            elif move.state is State.DONE and job.id in self._accepting:
                self._accept_failures(job.id)

    def start_due(self) -> None:
        """Start those whose jobs can go no further. Inner ones go first, and hold the outer."""
        while self._aborting:
            self._abort_if_asked(self._aborting.pop())
        for name in sorted(self._blocked, key=self._blocked.__getitem__, reverse=True):
            finalizer = self._scheduler.tasks.get(name)
            if finalizer is None or not finalizer.blockers or self._unblock(finalizer):
                del self._blocked[name]

    def _unblock(self, finalizer: Task) -> bool:
        name, tasks = finalizer.job.id, self._scheduler.tasks
        covered, (height, start) = self._covered[name], self._blocked[name]
        for offset in range(len(covered)):
            task = tasks.get(covered[index := (start + offset) % len(covered)].id)
            if task and task.record.state not in FINAL and not task.blockers:
                self._blocked[name] = height, index
                return False
        unfinished = list(filter(self._scheduler.dependencies.is_unfinished, finalizer.job.awaited))
        if not set(covered).issuperset(unfinished):
            return False
        for job in unfinished if name in self._accepting else ():
            records = self._attempts.records
            records.change(records[job.id], result=None)  # it is not judging an earlier try's
        finalizer.reason = finalizer.reason or "a job that it answers for did not succeed"
        self._scheduler.dependencies.unblock(finalizer, [tasks[job.id] for job in unfinished])
        return True

    def _retry(self, finalizer: Task) -> None:
        records, again = self._attempts.records, dict[Job, Task]()
        for job in self._in_order(finalizer.job.id):
            record = records[job.id]
            if (
                record.state is not State.DONE
                or why_repeated(job, record.token, records)
                or any(parent in again for parent in job.parents)
            ):
                known = self._scheduler.tasks.get(job.id)
                again[job] = task = known if known and known.is_own else self._task_for(job, "")
                task.reason = f"{finalizer.job.id} is being retried"
        self._scheduler.dependencies.redo(finalizer, list(again.values()))

    def _accept_failures(self, name: str) -> None:
        for job in filter(self._scheduler.dependencies.is_unfinished, self._in_order(name)):
            task = self._scheduler.tasks[job.id]
            self._attempts.records.change(task.record, result=None)
            self._scheduler.mark_done(task, f"{name} succeeded without it")

    def _abort_if_asked(self, job: Job) -> None:
        assert job.rule.coverage and job.rule.coverage.aborts
        (code, finalizer), record = job.rule.coverage.aborts, self._attempts.records[job.id]
        if record.exit_status == code and record.token:
            reason = f"{job.id} ended with exit code {code}, which aborts the rest"
            self._attempts.notice(f"{reason}.")
            for coverage in self._covered[finalizer]:
                if task := self._scheduler.tasks.get(coverage.id):
                    self._scheduler.stop(task, State.CANCELLED, reason, by_user=False)

    def _in_order(self, name: str) -> list[Job]:
        """Parents first, which the order in which a growing graph brought them is not."""
        from graphlib import TopologicalSorter

        covered = dict.fromkeys(self._covered[name])
        order = TopologicalSorter({job: job.parents for job in covered}).static_order()
        return [job for job in order if job in covered]
