"""Drive the real scheduler on a virtual clock and a virtual disk."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from heapq import heappop, heappush
from itertools import count

from jobyard.model.job import Job
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import State
from jobyard.plan.graph import Graph
from jobyard.schedule.scheduler import Scheduler
from jobyard.schedule.task import Check, Discard, Instruction, Start, Stop, Task


class VirtualDisk:
    """A file takes its whole size from the start of the job that makes it."""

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


class Simulation:
    """Dispatch is free. `attempt` says how each attempt ends, and its `wall` says when."""

    def __init__(
        self, scheduler: Scheduler, disk: VirtualDisk, attempt: Callable[[Task], Outcome]
    ) -> None:
        self.scheduler = scheduler
        self.disk = disk
        self._attempt = attempt
        self._running: dict[Task, int] = {}
        self._endings: list[tuple[float, int, Task, Outcome]] = []
        self._serials = count()
        scheduler.sends_ahead = False  # that hides a delay which there is not here

    def run(self) -> float:
        """Until nothing more happens. Returns the time."""
        while self.step():
            pass
        return self.scheduler.now

    def step(self) -> bool:
        """Start what can start, and go on to the next moment. False if there is none."""
        scheduler, endings = self.scheduler, self._endings
        self._obey()
        scheduler.dispatch()
        while self._obey() or scheduler.has_room_to_give:
            scheduler.dispatch()
        while endings and self._running.get(endings[0][2]) != endings[0][1]:
            heappop(endings)  # it was stopped
        moment = min(scheduler.next_timer, endings[0][0] if endings else math.inf)
        if moment == math.inf or not scheduler.is_busy:
            return False
        scheduler.tick(moment)
        while endings and endings[0][0] <= scheduler.now:
            _, serial, task, outcome = heappop(endings)
            if self._running.get(task) == serial:
                self._end(task, outcome)
        return True

    def check(self, task: Task) -> None:
        """Every job is out of date, and has all its inputs."""
        sizes, readers = self.disk.sizes, self.scheduler.readers
        size = sum([sizes.get(path, 0) for path in task.job.inputs])
        freed = sum([sizes.get(path, 0) * readers.share(path) for path in task.job.inputs])
        declared = task.declared or task.resources
        self.scheduler.ready(task, lambda _: declared, int(freed), size)

    def _obey(self) -> bool:
        obeyed = False
        while instructions := self.scheduler.take():
            obeyed = True
            for instruction in instructions:
                self._carry_out(instruction)
        return obeyed

    def _carry_out(self, instruction: Instruction) -> None:
        scheduler = self.scheduler
        if type(instruction) is Check and scheduler.wants_answer(instruction.task):
            self.check(instruction.task)
        elif type(instruction) is Start:
            task = instruction.task
            scheduler.started(task, scheduler.now, "simulated")
            self.disk.write(task.job)
            outcome = self._attempt(task)
            serial = self._running[task] = next(self._serials)
            heappush(self._endings, (scheduler.now + outcome.wall, serial, task, outcome))
        elif type(instruction) is Stop and (task := instruction.task) in self._running:
            self._end(task, Outcome(Cause.CANCELLED, wall=scheduler.now - task.began))
        elif type(instruction) is Discard:
            if scheduler.readers.is_spent(instruction.path):
                self.disk.delete(instruction.path)
            scheduler.discarded(instruction.path)

    def _end(self, task: Task, outcome: Outcome) -> None:
        del self._running[task]
        verdict = self.scheduler.judge(task, outcome)
        for path in task.job.outputs if verdict.state is not State.DONE else ():
            self.disk.delete(path)
        self.scheduler.end(task, outcome, verdict)


def critical_path(jobs: Sequence[Job], seconds: Mapping[Job, float]) -> list[Job]:
    """The longest chain. `jobs` come after their parents."""
    ends: dict[Job, float] = {}
    for job in jobs:
        ends[job] = seconds[job] + max([ends[parent] for parent in job.parents], default=0.0)
    chain: list[Job] = []
    choices = jobs[::-1]
    while choices:
        chain.append(max(choices, key=ends.__getitem__))
        choices = chain[-1].parents
    return chain[::-1]
