"""How far a run has come: as a whole, by rule, and where it is in trouble."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Final

from msgspec import Struct

from jobyard.model.job import LOCAL, Job, Rule
from jobyard.model.policy import Policy
from jobyard.model.records import IN_FLIGHT, JobRecord, State
from jobyard.schedule.ranking import typical_times
from jobyard.schedule.tally import RuleTally, Tally
from jobyard.schedule.task import Task
from jobyard.web.snapshot import Snapshot

TROUBLE: Final = (State.FAILED, State.HELD, State.CANCELLED)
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
    """The time left comes from the same tally as the terminal's, refilled from the records."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        typical = typical_times(snapshot.jobs.values())
        self.rules = [
            RuleProgress(name, Counter([job.state for job in jobs]), typical.get(name))
            for name, jobs in snapshot.by_rule.items()
        ]
        self.left = self._estimate() if snapshot.is_live else None

    @property
    def verdict(self) -> tuple[State, str]:
        """A word for the whole run, and the state whose colour it takes."""
        snapshot, counts = self._snapshot, self._snapshot.counts
        if snapshot.is_live:
            return State.RUNNING, "Running"
        if not snapshot.run:
            return State.WAITING, "Not started"
        if any(counts[state] for state in IN_FLIGHT):
            return State.HELD, "No controller"
        for state in TROUBLE:
            if counts[state]:
                return state, state.capitalize()
        if counts[State.WAITING]:
            return State.WAITING, "Stopped"
        return (State.FAILED, "Failed") if snapshot.run.exit_status == 1 else (State.DONE, "Done")

    def _estimate(self) -> float | None:
        snapshot, whole = self._snapshot, Tally()
        assert snapshot.run
        active = {
            name: [self._task(job) for job in jobs if job.state in IN_FLIGHT]
            for name, jobs in snapshot.by_rule.items()
        }
        every = [task for tasks in active.values() for task in tasks]
        cores = sum(task.resources.cores for task in every if task.site != LOCAL)
        cores = cores or snapshot.run.capacity.get("cores", 1)
        for rule in self.rules:
            jobs = snapshot.by_rule[rule.name]
            sample = self._task(next((job for job in jobs if job.token), jobs[0]))
            sample.estimate = sample.resources.time if rule.typical is None else rule.typical
            alone = Tally()
            alone.rules[rule.name] = whole.rules[rule.name] = tally = RuleTally(sample)
            tally.counts.update(rule.counts)
            if active[rule.name] or rule.counts[State.WAITING]:
                rule.left = alone.time_left(active[rule.name], cores, snapshot.taken)
        return whole.time_left(every, cores, snapshot.taken)

    def _task(self, record: JobRecord) -> Task:
        task = Task(Job(record.id, Rule(record.rule)), record, Policy())
        if attempt := self._snapshot.last_attempt(record):
            task.resources, task.began = attempt.order.resources, attempt.started or 0.0
            if allocation := self._snapshot.allocations.get(attempt.allocation):
                task.site = allocation.site
        return task


def troubles(jobs: Iterable[JobRecord]) -> list[list[JobRecord]]:
    """Jobs of one rule that went wrong in one way make one group. The worst come first."""
    groups = defaultdict(list)
    for job in jobs:
        if job.state in TROUBLE:
            groups[job.state, job.rule, job.cause].append(job)
    return sorted(groups.values(), key=lambda group: (TROUBLE.index(group[0].state), -len(group)))
