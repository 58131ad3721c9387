"""Start, retry and heed the jobs that answer for others. See `model/ward.py`."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from jobyard.control.books import Books
from jobyard.model.job import Job
from jobyard.model.outcome import Cause
from jobyard.model.records import FINAL, State
from jobyard.plan.wards import why_repeated
from jobyard.schedule.task import Moved, Task

_TROUBLE = (State.FAILED, State.CANCELLED)


class Guardians:
    def __init__(self, books: Books, task_for: Callable[[Job, str], Task]) -> None:
        self._books = books
        self._scheduler = books.scheduler
        self._task_for = task_for
        self._wards: dict[str, list[Job]] = {}  # by guardian; also the wards of its wards
        self._absolving: set[str] = set()
        # The guardians that a failure blocks: how many are above each, and where its search ended.
        self._blocked: dict[str, tuple[int, int]] = {}
        self._aborting: list[Job] = []

    def add(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if ward := job.rule.ward:
                for guardian in ward.guardians:
                    self._wards.setdefault(guardian.job, []).append(job)
                    if guardian.absolves:
                        self._absolving.add(guardian.job)
                if ward.aborts and job.id not in self._scheduler.tasks:  # in an earlier run
                    self._aborting.append(job)

    def moved(self, move: Moved) -> None:
        job, outcome = move.task.job, move.outcome
        if ward := job.rule.ward:
            if move.state in _TROUBLE:
                for height, guardian in enumerate(reversed(ward.guardians)):
                    self._blocked.setdefault(guardian.job, (height, 0))
            if ward.aborts and outcome and move.state in (State.DONE, State.FAILED):
                self._abort_if_asked(job)
        if outcome and job.id in self._wards:
            if move.state is State.WAITING and outcome.cause in (Cause.EXIT_CODE, Cause.SIGNAL):
                self._retry(move.task)
            elif move.state is State.DONE and job.id in self._absolving:
                self._absolve(job.id)

    def tend(self) -> None:
        """Inner guardians go first, since one that starts keeps the outer ones waiting."""
        while self._aborting:
            self._abort_if_asked(self._aborting.pop())
        for name in sorted(self._blocked, key=self._blocked.__getitem__, reverse=True):
            guardian = self._scheduler.tasks.get(name)
            if guardian is None or not guardian.blockers or self._unblock(guardian):
                del self._blocked[name]

    def _unblock(self, guardian: Task) -> bool:
        name, tasks = guardian.job.id, self._scheduler.tasks
        wards, (height, start) = self._wards[name], self._blocked[name]
        for offset in range(len(wards)):
            task = tasks.get(wards[index := (start + offset) % len(wards)].id)
            if task and task.record.state not in FINAL and not task.blockers:
                self._blocked[name] = height, index
                return False
        unfinished = list(filter(self._scheduler.dependencies.is_unfinished, guardian.job.awaited))
        if not set(wards).issuperset(unfinished):
            return False
        for job in unfinished if name in self._absolving else ():
            record = self._books.records[job.id]  # an earlier try's is not what it is judging
            record.result, self._books.store.jobs[record.row] = None, record
        guardian.reason = guardian.reason or "a job that it answers for did not succeed"
        self._scheduler.dependencies.unblock(guardian, [tasks[job.id] for job in unfinished])
        return True

    def _retry(self, guardian: Task) -> None:
        records, again = self._books.records, dict[Job, Task]()
        for job in self._in_order(guardian.job.id):
            record = records[job.id]
            if (
                record.state is not State.DONE
                or why_repeated(job, record.token, records)
                or any(parent in again for parent in job.parents)
            ):
                known = self._scheduler.tasks.get(job.id)
                again[job] = task = known if known and not known.stray else self._task_for(job, "")
                task.reason = f"{guardian.job.id} is being retried"
        self._scheduler.dependencies.redo(guardian, list(again.values()))

    def _absolve(self, name: str) -> None:
        for job in filter(self._scheduler.dependencies.is_unfinished, self._in_order(name)):
            task = self._scheduler.tasks[job.id]
            task.record.result = None
            self._scheduler.concede(task, f"{name} succeeded without it")

    def _abort_if_asked(self, job: Job) -> None:
        assert job.rule.ward and job.rule.ward.aborts
        (code, guardian), record = job.rule.ward.aborts, self._books.records[job.id]
        if record.exit_status == code and record.token:
            reason = f"{job.id} ended with exit code {code}, which aborts the rest"
            self._books.notice(f"{reason}.")
            for ward in self._wards[guardian]:
                if task := self._scheduler.tasks.get(ward.id):
                    self._scheduler.stop(task, State.CANCELLED, reason, by_user=False)

    def _in_order(self, name: str) -> list[Job]:
        """Parents first, which the order in which a growing graph brought them is not."""
        from graphlib import TopologicalSorter

        wards = dict.fromkeys(self._wards[name])
        order = TopologicalSorter({job: job.parents for job in wards}).static_order()
        return [job for job in order if job in wards]
