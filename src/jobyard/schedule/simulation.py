"""Drive the real scheduler on a virtual clock and a virtual disk."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from heapq import heappop, heappush
from itertools import chain, count
from typing import NamedTuple

from jobyard.model.job import Job
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import State
from jobyard.plan.graph import Graph, parents_first
from jobyard.schedule.bundles import piped_verdicts
from jobyard.schedule.scheduler import Scheduler
from jobyard.schedule.task import (
    Check,
    Discard,
    Instruction,
    Start,
    StartTogether,
    StopAttempt,
    Task,
)


class VirtualDisk:
    """Counts temporary files. Each takes its whole size from the start of the job that makes it."""

    def __init__(self, graph: Graph, sizes: Mapping[str, int]) -> None:
        self.files: dict[str, int] = {}  # the temporary ones
        self.used = self.peak = 0
        self.sizes = sizes
        self._temporary = graph.temporary

    def write(self, job: Job) -> None:
        for path in job.outputs:
            if path in self._temporary:
                self.delete(path)
                size = self.files[path] = self.sizes.get(path, 0)
                self.used += size
        self.peak = max(self.peak, self.used)

    def delete(self, path: str) -> None:
        self.used -= self.files.pop(path, 0)

    def expected(self, job: Job) -> Mapping[str, int | None]:
        return {path: self.sizes.get(path) for path in job.outputs if path in self._temporary}

    def on_disk(self, path: str) -> int:
        return self.files.get(path, 0)

    def is_kept(self, path: str) -> bool:
        return False


class _RunningJobs(NamedTuple):
    """Jobs that start together. They end together too, and then the `later` stages follow."""

    outcomes: dict[Task, Outcome]
    later: list[list[Task]]


class Simulation:
    """Plays control's part for a scheduler, at no cost in time.

    `attempt` says how each attempt ends, and its `wall` says when.
    """

    def __init__(
        self, scheduler: Scheduler, disk: VirtualDisk, attempt: Callable[[Task], Outcome]
    ) -> None:
        self.scheduler = scheduler
        self.disk = disk
        self._attempt = attempt
        self._running: dict[Task, _RunningJobs] = {}
        self._endings: list[tuple[float, int, _RunningJobs]] = []
        self._serials = count()
        scheduler.dispatcher.sends_ahead = False  # that hides a delay which there is not here

    def run(self) -> float:
        """Step until nothing more happens, and return the time."""
        while self.step():
            pass
        return self.scheduler.now

    def step(self) -> bool:
        """Start what can start, and go on to the next moment. False if there is none."""
        scheduler, endings = self.scheduler, self._endings
        self._apply_instructions()
        scheduler.dispatch()
        while self._apply_instructions() or scheduler.dispatcher.has_room_to_give:
            scheduler.dispatch()
        while endings and not self._is_running(endings[0][2]):
            heappop(endings)  # it was stopped
        moment = min(scheduler.next_timer, endings[0][0] if endings else math.inf)
        if moment == math.inf or not scheduler.is_busy:
            return False
        scheduler.tick(moment)
        while endings and endings[0][0] <= scheduler.now:
            if self._is_running(batch := heappop(endings)[2]):
                self._end(batch)
        return True

    def check(self, task: Task) -> None:
        """Answer a `Check`, as if every job were out of date and had all its inputs."""
        sizes, readers = self.disk.sizes, self.scheduler.dependencies.readers
        size = sum([sizes.get(path, 0) for path in task.job.inputs])
        freed = sum([sizes.get(path, 0) * readers.share(path) for path in task.job.inputs])
        declared = task.declared or task.resources
        self.scheduler.ready(task, lambda _: declared, int(freed), size)

    def _apply_instructions(self) -> bool:
        applied = False
        while instructions := self.scheduler.take():
            applied = True
            for instruction in instructions:
                self._carry_out(instruction)
        return applied

    def _carry_out(self, instruction: Instruction) -> None:
        scheduler = self.scheduler
        if type(instruction) is Check and scheduler.wants_answer(instruction.task):
            self.check(instruction.task)
        elif type(instruction) is Start:
            self._start([[instruction.task]])
        elif type(instruction) is StartTogether:
            self._start(instruction.stages)
        elif type(instruction) is StopAttempt and (batch := self._running.get(instruction.task)):
            self._stop(instruction.task, batch)
        elif type(instruction) is Discard:
            if scheduler.dependencies.readers.is_spent(instruction.path):
                self.disk.delete(instruction.path)
            scheduler.discarded(instruction.path)

    def _start(self, stages: list[list[Task]]) -> None:
        scheduler, (stage, *later) = self.scheduler, stages
        if any(task.record.intent for task in stage):
            self._give_back(stages)
            return
        for task in stage:
            scheduler.started(task, scheduler.now, "simulated")
            self.disk.write(task.job)
        batch = _RunningJobs({task: self._attempt(task) for task in stage}, later)
        self._running.update(dict.fromkeys(stage, batch))
        end = scheduler.now + max([outcome.wall for outcome in batch.outcomes.values()])
        heappush(self._endings, (end, next(self._serials), batch))

    def _stop(self, task: Task, batch: _RunningJobs) -> None:
        """Stop a job with its pipeline. The rest of a group's stage goes on."""
        scheduler = self.scheduler
        jobs = scheduler.dispatcher.bundles.pipelines.get(task.job, (task.job,))
        for job in jobs:
            stopped = Outcome(Cause.CANCELLED, wall=scheduler.now - task.began)
            batch.outcomes[scheduler.tasks[job.id]] = stopped
        if len(jobs) == len(batch.outcomes):
            self._end(batch)

    def _is_running(self, batch: _RunningJobs) -> bool:
        return self._running.get(next(iter(batch.outcomes))) is batch

    def _end(self, batch: _RunningJobs) -> None:
        scheduler, pipelines = self.scheduler, self.scheduler.dispatcher.bundles.pipelines
        units = defaultdict(list)
        for task, outcome in batch.outcomes.items():
            del self._running[task]
            ending = task, outcome, scheduler.judge(task, outcome)
            units[pipelines.get(task.job, (task.job,))].append(ending)
        for endings in units.values():
            verdicts = piped_verdicts(endings, whole=True) if len(endings) > 1 else {}
            for task, outcome, verdict in endings:
                verdict = verdicts.get(task, verdict)
                for path in task.job.outputs if verdict.state is not State.DONE else ():
                    self.disk.delete(path)
                scheduler.end(task, outcome, verdict)
        if any(task.record.state is not State.DONE for task in batch.outcomes):
            self._give_back(batch.later)
        elif batch.later:
            self._start(batch.later)

    def _give_back(self, stages: list[list[Task]]) -> None:
        for task in chain.from_iterable(stages):
            self.scheduler.returned(task)


def critical_path(graph: Graph, seconds: Mapping[Job, float]) -> tuple[list[Job], float]:
    """The longest chain and its length. A pipe's reader starts with its writer."""
    starts: dict[Job, float] = {}

    def awaited(job: Job, parent: Job) -> float:
        return starts[parent] + (0 if parent in graph.pipelines.get(job, ()) else seconds[parent])

    for job in parents_first(graph.jobs):
        starts[job] = max([awaited(job, parent) for parent in job.parents], default=0.0)
    if not starts:
        return [], 0.0
    path = [last := max(reversed(starts), key=lambda job: starts[job] + seconds[job])]
    while path[-1].parents:
        path.append(max(path[-1].parents, key=partial(awaited, path[-1])))
    return path[::-1], starts[last] + seconds[last]
