"""Gather the jobs of a group or a pipeline, which are handed out together.

A member does not wait for its parents in the band to be done, but only for them to be ready.
Once all are, one of them stands in the ready queue for the lot.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from jobyard.model.job import Job
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import IN_FLIGHT, State
from jobyard.schedule.exit_policy import Verdict
from jobyard.schedule.ready import withdraw
from jobyard.schedule.stages import Pipelines, stages_of
from jobyard.schedule.task import Task


class Band:
    __slots__ = ("is_group", "members", "ready", "stages")

    def __init__(self, *, is_group: bool) -> None:
        self.is_group = is_group
        self.members: dict[Job, Task] = {}
        self.ready: dict[Task, None] = {}
        self.stages: list[list[Task]] = []  # of the bundle that is in the queue

    def unfinished_parents(self, task: Task) -> list[Task]:
        parents = (self.members.get(parent) for parent in task.job.parents)
        return [one for one in parents if one and one.record.state is not State.DONE]

    def lets_check(self, task: Task) -> bool:
        parents = () if task.job.provisional else self.unfinished_parents(task)
        return task not in self.ready and all(parent in self.ready for parent in parents)


class Bundles:
    def __init__(self, pipelines: Pipelines) -> None:
        self.pipelines = pipelines
        self.changed: dict[Band, None] = {}
        self._incomplete: dict[Band, None] = {}
        self._groups: dict[tuple[str, str], Band] = {}
        self._piped: dict[Job, Band] = {}

    def enrol(self, task: Task, *, has_allocations: bool) -> None:
        """A group means something only on a site where jobs `has_allocations` of their own."""
        job = task.job
        mates = self.pipelines.get(job, (job,))
        band = task.band or next(filter(None, map(self._piped.get, mates)), None)
        name = next((one.rule.group_of(one) for one in mates if one.rule.group), "")
        if not band and name and has_allocations:
            band = self._groups.setdefault((task.site, name), Band(is_group=True))
        if len(mates) > 1:
            band = self._piped[job] = band or Band(is_group=False)
        if band:
            task.band, band.members[job] = band, task

    def note(self, task: Task, *, ready: bool) -> None:
        """A member has become ready, or has changed in any other way."""
        band = task.band
        assert band
        if band.stages:
            withdraw(band.stages[0][0])
            band.stages = []
        if ready:
            band.ready[task] = None
        else:
            band.ready.pop(task, None)
        self.changed[band] = None

    def form(self, *, last_resort: bool) -> Iterator[Band]:
        """The bands that now have `stages`. As a `last_resort`, a group goes in parts."""
        bands, self.changed = self.changed, {}
        for band in list(bands | self._incomplete if last_resort else bands):
            self._incomplete.pop(band, None)
            if not band.ready:
                continue
            absent = [
                task
                for task in band.members.values()
                if task not in band.ready and task.record.state is not State.DONE
            ]
            hopeless = self._with_dependants(band, filter(_is_hopeless, absent))
            if not last_resort and not hopeless.issuperset(absent):
                self._incomplete[band] = None
                continue
            behind = self._with_dependants(band, absent)
            going = [task.job for task in band.ready if task not in behind]
            stages = stages_of(going, self.pipelines)
            band.stages = [[band.members[job] for job in stage] for stage in stages]
            if going:
                yield band

    def _with_dependants(self, band: Band, tasks: Iterable[Task]) -> set[Task]:
        """With the members that cannot run without them."""
        found = set(stack := list(tasks))
        while stack:
            task = stack.pop()
            mates = map(band.members.get, self.pipelines.get(task.job, ()))
            for other in (*(task.children or ()), *mates):
                if other and other.band is band and other not in found:
                    found.add(other)
                    stack.append(other)
        return found


def _is_hopeless(task: Task) -> bool:
    """Not worth waiting for: it needs a person, or may need one of the others to run first."""
    state = task.record.state
    return task.job.provisional or (state is not State.WAITING and state not in IN_FLIGHT)


def piped_verdicts(
    endings: Sequence[tuple[Task, Outcome, Verdict]], *, whole: bool
) -> Mapping[Task, Verdict]:
    """All of a pipeline are done, or none is. `whole` is false if one of them never started."""
    verdicts = {task: verdict for task, _, verdict in endings}
    unfinished = [ending for ending in endings if ending[2].state is not State.DONE]
    if whole and not unfinished:
        return verdicts
    first_causes = (
        [task for task, outcome, _ in unfinished if task.record.intent or not _follows(outcome)]
        or [task for task, outcome, _ in unfinished if whole and outcome.is_broken_pipe]
        or [task for task, _, _ in unfinished if whole]
    )
    other = first_causes[0].job.id if first_causes else "a job"
    innocent = Verdict(State.WAITING, f"{other}, which a pipe connects it to, did not succeed")
    return {task: verdicts[task] if task in first_causes else innocent for task in verdicts}


def _follows(outcome: Outcome) -> bool:
    """Whether it may be the mere consequence of another's failure."""
    return outcome.cause is Cause.CANCELLED or outcome.is_broken_pipe
