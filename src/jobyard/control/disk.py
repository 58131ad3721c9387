"""Give the disk budget its facts: declared and remembered sizes, and what is on the disk."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Container, Mapping
from functools import partial
from typing import Final

from jobyard.control.options import Options
from jobyard.control.planning import Plan, capacity_for
from jobyard.control.tracker import AttemptTracker
from jobyard.model.errors import JobyardError, abridge
from jobyard.model.files import PIPE, folders_above
from jobyard.model.job import LOCAL, Job
from jobyard.model.layout import ASIDE
from jobyard.model.records import Result, State
from jobyard.model.units import format_size, format_size_at_least
from jobyard.plan.inventory import NEVER_SEEN
from jobyard.schedule.disk import DiskBudget
from jobyard.schedule.disk_queue import DiskQueue
from jobyard.system.observe import is_unchanged, measure, walk

_CORES_OF_A_CLUSTER: Final = 64  # a guess, which shapes the order and never the budget


class Sizes:
    """Estimates the sizes of temporary outputs.

    It takes the declared size; else the file's last; else the largest of its kind.
    """

    def __init__(self, plan: Plan, attempts: AttemptTracker) -> None:
        self.plan = plan
        self._differed: Counter[str] = Counter()
        self.attempts = attempts
        self._last: dict[str, int] = {}
        self._largest: dict[tuple[str, int], int] = {}  # by rule and place among its outputs
        self._foreseen: dict[str, int] = {}
        self._warned: set[str] = set()
        self.is_strict = True  # until the run begins, an error in a size is the workflow's
        for record in attempts.records.values():
            if record.result:
                self._remember(record.rule, record.result)

    def expected(self, job: Job) -> Mapping[str, int | None]:
        return self.expected_of(job, self.plan.graph.temporary)

    def expected_of(self, job: Job, paths: Container[str]) -> dict[str, int | None]:
        found = {}
        for index, path in enumerate(job.outputs if job.rule.marks else ()):
            if path in paths:
                size = 0 if job.rule.marks[index] & PIPE else self._declared(job, index)
                if size is None:
                    size = self._last.get(path, self._largest.get((job.rule.name, index)))
                found[path], self._foreseen[path] = size, size or 0
        return found

    def on_disk(self, path: str) -> int:
        return (measure(path) or (0,))[0]

    def is_kept(self, path: str) -> bool:
        """Whether a temporary file must stay. What was adopted or edited is not ours to delete."""
        record = self.attempts.records.get(self.plan.graph.producers[path].id)
        if self.is_spared(path) or not record or not record.result or not record.result.token:
            return True
        return not any(one.path == path and is_unchanged(one) for one in record.result.outputs)

    def came_out_different(self, job: Job) -> None:
        self._differed.update(job.outputs)

    def is_spared(self, path: str) -> bool:
        """Whether a file comes out different each time.

        It then stays, or its readers might rerun for ever.
        """
        return self._differed[path] > 1

    def size_of(self, path: str) -> int:
        """The size of any file, as it will be when it is read."""
        if (producer := self.plan.graph.producers.get(path)) in self.plan.assessment.pending:
            assert producer
            record = self.attempts.records.get(producer.id)
            if self.is_strict or not record or record.state is not State.DONE:
                return self._foreseen.get(path, self._last.get(path, 0))
        return self.plan.inventory.size_and_time(path)[0]

    def learn(self, job: Job, result: Result) -> None:
        self._remember(job.rule.name, result)
        for index, state in enumerate(result.outputs if job.rule.marks else ()):
            exceeds = state.size > self._foreseen.get(state.path, state.size)
            if exceeds and (declared := self._declared(job, index)) is not None:
                self._warn_once(
                    job,
                    f"{job.id} wrote {format_size_at_least(state.size)} to {state.path}, but "
                    f"declares {format_size(declared)}, so the disk budget may not hold. "
                    "Raise its size.",
                )

    def _remember(self, rule: str, result: Result) -> None:
        for index, state in enumerate(result.outputs):
            if state.digest != NEVER_SEEN:
                self._last[state.path] = state.size
                self._largest[rule, index] = max(state.size, self._largest.get((rule, index), 0))

    def _declared(self, job: Job, index: int) -> int | None:
        try:
            return job.rule.declared_size(job, index, partial(self._input_size, job))
        except JobyardError as error:
            if not self.is_strict:
                if all(os.path.lexists(path) for path in job.inputs):
                    self._warn_once(job, f"{error.problem}. The size is taken as not declared.")
            elif not any(parent in self.plan.assessment.pending for parent in job.parents):
                raise
            return None  # the function may well cope once the inputs exist

    def _input_size(self, job: Job) -> int:
        return sum(map(self.size_of, job.inputs))

    def _warn_once(self, job: Job, text: str) -> None:
        if job.rule.name not in self._warned:
            self._warned.add(job.rule.name)
            self.attempts.notice(text)


class DiskPlan:
    """A way through a plan that keeps few temporary files. It lasts for all passes of a run."""

    def __init__(self, plan: Plan, attempts: AttemptTracker, options: Options) -> None:
        self.sizes = Sizes(plan, attempts)
        self._attempts = attempts
        self._leads = options.order == "disk"
        self._aside = _set_aside_bytes(plan.graph.temporary) if options.disk is not None else 0
        cores = capacity_for(options).cores if options.on == LOCAL else _CORES_OF_A_CLUSTER
        self._unsized: dict[str, None] = {}  # rules
        self._left = self._left_bytes(plan) if options.disk is not None else 0
        self.budget = DiskBudget(options.disk, self.sizes, cores, self._aside + self._left)
        self.budget.turns = {name: one.turn for name, one in attempts.records.items() if one.turn}
        self.disk_queue: DiskQueue | None = None
        self._told_of_stall = False
        self._search(plan)

    def check(self) -> None:
        budget = self.budget
        if budget.limit is None or budget.needed <= budget.limit or not budget.steps:
            return
        error = refusal(budget)
        remedy = error.remedy
        if (earlier := budget.present - self._aside - self._left) > 0:
            remedy += f" Earlier runs have left {format_size(earlier)} of them."
        if self._left:
            remedy += f" --until keeps {format_size(self._left)} of them for a later run."
        if self._aside:
            remedy += f" `jobyard clean` frees the {format_size(self._aside)} of failed attempts."
        raise JobyardError(error.problem, remedy)

    def notices(self) -> list[str]:
        unknown = {job.rule.name: None for job, step in self.budget.steps.items() if step.unknown}
        unknown |= self._unsized
        if self.budget.limit is None or not unknown:
            return []
        return [
            f"The temporary outputs of {abridge(unknown)} have no declared or remembered size, so "
            "the disk budget cannot be promised. Such jobs run one at a time until their rule's "
            'size has been seen. Declare it with temp(path, size="2G").'
        ]

    def queue_for(self, plan: Plan) -> DiskQueue:
        if plan is not self.sizes.plan:
            self._search(plan)
        self.sizes.is_strict = False
        self.disk_queue = DiskQueue(self.budget, plan.graph, self._standby, leads=self._leads)
        return self.disk_queue

    def store_turns(self) -> None:
        """Store the jobs' turns, so that the next run knows this way too, and report a stall."""
        attempts, budget = self._attempts, self.budget
        while budget.new_turns and budget.limit is not None:
            name, turn = budget.new_turns.popitem()
            attempts.records.change(attempts.records[name], turn=turn)
        stalled = bool(self.disk_queue and self.disk_queue.stalled)
        if stalled and not self._told_of_stall:
            problem = "the disk budget has no room left beside the jobs that failed or are held"
            if budget.needed > (budget.limit or 0):
                problem = f"with the files that are there now, {refusal(budget).problem}"
            attempts.notice(f"Nothing more can start: {problem}.")
        self._told_of_stall = stalled

    def _left_bytes(self, plan: Plan) -> int:
        """The room for the files that `--until` keeps, which is booked for the whole run."""
        graph, total = plan.graph, 0
        for job in graph.jobs if graph.left else ():
            for path, size in self.sizes.expected_of(job, graph.left).items():
                runs = job in plan.assessment.pending
                total += max(self.sizes.on_disk(path), (size or 0) * runs)
                if runs and size is None:
                    self._unsized[job.rule.name] = None
        return total

    def _search(self, plan: Plan) -> None:
        self.sizes.plan, pending, attempts = plan, plan.assessment.pending, self._attempts
        self._standby = plan.assessment.on_standby(plan.graph, plan.inventory)
        jobs = [job for job in plan.graph.jobs if job in pending or job in self._standby]
        live = (token for token in attempts.open if not attempts.has_failed(token))
        out = {attempts.open[token].order.job for token in live}
        self.budget.plan(plan.graph, jobs, {job for job in jobs if job.id in out})


def check_disk(plan: Plan, attempts: AttemptTracker, options: Options) -> DiskPlan | None:
    """Plan the use of the disk if the run minds it. Refuses a budget with no way to finish."""
    if not options.minds_disk:
        return None
    disk = DiskPlan(plan, attempts, options)
    disk.check()
    return disk


def refusal(budget: DiskBudget) -> JobyardError:
    smallest = format_size_at_least(budget.needed)
    return JobyardError(
        f"no order was found that keeps the temporary files within the disk budget of "
        f"{format_size(budget.limit or 0)}; the smallest budget found is {smallest} "
        f"({budget.needed} bytes)",
        f"Give --disk {smallest} or more.",
    )


def _set_aside_bytes(temporary: set[str]) -> int:
    """The size of the temporary outputs of attempts that failed in a run without a budget."""
    total = 0
    for file, status in walk(ASIDE):
        path = file[len(ASIDE) + 1 :].partition("/")[2]
        if any(one in temporary or f"/{one}" in temporary for one in (path, *folders_above(path))):
            total += status.st_size
    return total
