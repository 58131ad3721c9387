"""How far a run has come: as a whole, by rule, and where it is in trouble."""

from __future__ import annotations

from collections import Counter
from typing import Final

from msgspec import Struct

from jobyard.model.job import LOCAL, Job, Rule
from jobyard.model.policy import Policy
from jobyard.model.records import IN_FLIGHT, JobRecord, State
from jobyard.queries.waits import TROUBLE, blocked_rows, next_step, only_holds_remain
from jobyard.schedule.ranking import typical_times
from jobyard.schedule.tally import Tally
from jobyard.schedule.task import RuleTally, Task
from jobyard.web.snapshot import Snapshot

_ORDER: Final = (
    State.FAILED,
    State.HELD,
    State.RUNNING,
    State.QUEUED,
    State.CANCELLED,
    State.WAITING,
    State.DONE,
)
URGENCY: Final = {state: rank for rank, state in enumerate(_ORDER)}


class RuleProgress(Struct):
    name: str
    counts: Counter[State]
    typical: float | None
    left: float | None = None  # if it had the run's cores to itself

    @property
    def urgency(self) -> int:
        return min(URGENCY[state] for state in self.counts)


class Progress:
    """A run's progress, by rule and as a whole. The time left is estimated as on the terminal."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        typical = typical_times(snapshot.jobs.values())
        self.rules = [
            RuleProgress(name, Counter([job.state for job in jobs]), typical.get(name))
            for name, jobs in snapshot.by_rule.items()
        ]
        self.left = self._estimate() if snapshot.is_live else None
        jobs = snapshot.jobs.values()
        self.next_step = next_step(snapshot.counts, jobs, snapshot.runs)
        self.runs = snapshot.runs.statuses((job.run, job.state) for job in jobs)
        self._is_held = only_holds_remain(snapshot.counts, jobs)

    @property
    def verdict(self) -> tuple[State, str]:
        """A word for the whole run, and the state whose colour it takes."""
        snapshot, counts = self._snapshot, self._snapshot.counts
        if self._is_held:
            return State.HELD, "Held"
        if snapshot.is_live:
            return State.RUNNING, "Running"
        if not snapshot.main_run:
            return State.WAITING, "Not started"
        if any(counts[state] for state in IN_FLIGHT):
            return State.HELD, "No controller"
        for state in TROUBLE:
            if counts[state]:
                return state, state.capitalize()
        if counts[State.WAITING]:
            return State.WAITING, "Stopped"
        return (State.FAILED, "Failed") if self.has_failed_hook else (State.DONE, "Done")

    @property
    def has_failed_hook(self) -> bool:
        run, counts = self._snapshot.main_run, self._snapshot.counts
        is_all_done = counts[State.DONE] == counts.total()
        return bool(run and run.is_workflow and run.exit_status == 1 and is_all_done)

    def _estimate(self) -> float | None:
        snapshot, whole = self._snapshot, Tally()
        active = {
            name: [self._task(job) for job in jobs if job.state in IN_FLIGHT]
            for name, jobs in snapshot.by_rule.items()
        }
        every = [task for tasks in active.values() for task in tasks]
        if not every:  # what is left waits for a person, a time or a place
            return None
        blocked = blocked_rows(snapshot.jobs.values(), TROUBLE)
        cores = sum(task.resources.cores for task in every if task.site != LOCAL)
        cores = cores or snapshot.runs.state.capacity.get("cores", 1)
        for rule in self.rules:
            jobs = snapshot.by_rule[rule.name]
            sample = self._task(next((job for job in jobs if job.token), jobs[0]))
            sample.estimate = sample.resources.time if rule.typical is None else rule.typical
            alone = Tally()
            alone.rules[rule.name] = whole.rules[rule.name] = tally = RuleTally(
                sample.resources.cores, sample.estimate
            )
            tally.counts.update(rule.counts)
            tally.counts[State.WAITING] -= sum(job.row in blocked for job in jobs if blocked)
            if (
                not (run := snapshot.runs.of(jobs[0].run))
                or run.note
                or not snapshot.runs.is_going(run)
            ):
                tally.counts[State.WAITING] = 0
            if active[rule.name] or tally.counts[State.WAITING]:
                rule.left = alone.time_left(active[rule.name], cores, snapshot.taken)
        return whole.time_left(every, cores, snapshot.taken)

    def _task(self, record: JobRecord) -> Task:
        task = Task(Job(record.id, Rule(record.rule)), record, Policy())
        if attempt := self._snapshot.last_attempt(record):
            task.resources, task.began = attempt.order.resources, attempt.started or 0.0
            if allocation := self._snapshot.allocations.get(attempt.allocation):
                task.site = allocation.site
        return task
