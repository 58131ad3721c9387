"""Gather the jobs of a group or a pipeline, which are handed out together.

A member does not wait for its parents in the group to be done, but only for them to be ready. Once
all are, one of them represents the group in the ready queue.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from jobyard.model.job import Job
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import IN_FLIGHT, State
from jobyard.plan.graph import Graph
from jobyard.schedule.exit_policy import Verdict
from jobyard.schedule.ready import withdraw
from jobyard.schedule.stages import Pipelines, stages_of
from jobyard.schedule.task import JobGroup, Task


class Bundles:
    def __init__(self, graph: Graph) -> None:
        self.pipelines: Pipelines = graph.pipelines
        self._graph = graph
        self.changed: dict[JobGroup, None] = {}
        self._incomplete: dict[JobGroup, None] = {}
        self._groups: dict[tuple[str, str], JobGroup] = {}
        self._piped: dict[Job, JobGroup] = {}

    def enrol(self, task: Task, *, has_allocations: bool) -> None:
        """Add a job to its group, if any. A named one counts only where jobs `has_allocations`."""
        job = task.job
        mates = self.pipelines.get(job, (job,))
        group = task.group or next(filter(None, map(self._piped.get, mates)), None)
        name = next((one.rule.group_of(one) for one in mates if one.rule.group), "")
        if not group and name and has_allocations and not self._graph.reads_indirectly(job):
            group = self._groups.setdefault((task.site, name), JobGroup())
        if len(mates) > 1:
            group = self._piped[job] = group or JobGroup()
        if group:
            task.group, group.members[job] = group, task

    def note(self, task: Task, *, ready: bool) -> None:
        """Record that a member has become ready, or has changed in any other way."""
        group = task.group
        assert group
        if group.stages:
            withdraw(group.stages[0][0])
            group.stages = []
        if ready:
            group.ready[task] = None
        else:
            group.ready.pop(task, None)
        self.changed[group] = None

    def form(self, *, last_resort: bool) -> Iterator[JobGroup]:
        """Lay out the groups that can go in `stages`. As a `last_resort`, a group goes in parts."""
        groups, self.changed = self.changed, {}
        for group in list(groups | self._incomplete if last_resort else groups):
            self._incomplete.pop(group, None)
            if not group.ready:
                continue
            absent = [
                task
                for task in group.members.values()
                if task not in group.ready and task.record.state is not State.DONE
            ]
            hopeless = self._with_dependants(group, filter(_is_hopeless, absent))
            if not last_resort and not hopeless.issuperset(absent):
                self._incomplete[group] = None
                continue
            behind = self._with_dependants(group, absent)
            going = [task.job for task in group.ready if task not in behind]
            stages = stages_of(going, self.pipelines)
            group.stages = [[group.members[job] for job in stage] for stage in stages]
            if going:
                yield group

    def _with_dependants(self, group: JobGroup, tasks: Iterable[Task]) -> set[Task]:
        """Add to these members the ones that cannot run without them."""
        found = set(stack := list(tasks))
        while stack:
            task = stack.pop()
            mates = map(group.members.get, self.pipelines.get(task.job, ()))
            for other in (*(task.children or ()), *mates):
                if other and other.group is group and other not in found:
                    found.add(other)
                    stack.append(other)
        return found


def _is_hopeless(task: Task) -> bool:
    """Whether it is no use waiting for a member: it needs a person, or perhaps another member."""
    state = task.record.state
    return task.job.provisional or (state is not State.WAITING and state not in IN_FLIGHT)


def piped_verdicts(
    endings: Sequence[tuple[Task, Outcome, Verdict]], *, whole: bool
) -> Mapping[Task, Verdict]:
    """Adjust a pipeline's verdicts so that all its jobs are done, or none is.

    `whole` is false if one of them never started.
    """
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
    """Whether the outcome may be the mere consequence of another job's failure."""
    return outcome.cause is Cause.CANCELLED or outcome.is_broken_pipe
