"""Traces: make one of past attempts or of a workflow's memory, and replay one."""

from __future__ import annotations

import os
from collections.abc import Sequence

from msgspec import Struct

from jobyard.control.disk import Sizes, refusal
from jobyard.control.options import Options
from jobyard.formats.wfformat import Trace, write
from jobyard.model.errors import JobyardError, abridge, count
from jobyard.model.files import TEMP, folders_above
from jobyard.model.job import Job, Rule
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.policy import Policy
from jobyard.model.records import Attempt, JobRecord, State
from jobyard.model.resources import Resources
from jobyard.plan.graph import Graph, parents_first
from jobyard.plan.staleness import FORCED
from jobyard.queries.view import StateView
from jobyard.schedule import ranking
from jobyard.schedule.capacity import Capacity
from jobyard.schedule.disk import DiskBudget
from jobyard.schedule.disk_queue import DiskQueue
from jobyard.schedule.scheduler import Scheduler
from jobyard.schedule.simulation import Simulation, VirtualDisk, critical_path
from jobyard.schedule.task import Task
from jobyard.system.observe import measure

_PLENTY = 1 << 61


class Prediction(Struct):
    jobs: int
    cores: int
    makespan: float  # seconds, as are the next two
    lower_bound: float  # the longer of the critical path and the work spread over all cores
    critical_path_seconds: float
    peak_bytes: int
    critical_path: list[str]  # ids of jobs


def export(results: Sequence[tuple[Attempt, JobRecord]]) -> dict[str, object]:
    """A WfFormat document of the attempts that gave these jobs their results."""
    if not results:
        raise JobyardError("none of these jobs is done", "`jobyard history` lists the attempts.")
    began = min(attempt.started or 0.0 for attempt, _ in results)
    ended = max((attempt.started or 0.0) + (record.seconds or 0.0) for attempt, record in results)
    return write(_of_results(results), os.path.basename(os.getcwd()) or "/", began, ended)


def _of_results(results: Sequence[tuple[Attempt, JobRecord]]) -> Trace:
    trace = Trace(graph := Graph([], {}, set()), {}, {}, {})
    jobs: dict[str, Job] = {}
    for attempt, record in results:
        order = attempt.order
        assert record.result
        job = jobs[order.job] = Job(order.job, Rule(order.rule), (), order.outputs)
        trace.seconds[job], trace.resources[job] = record.seconds or 0.0, order.resources
        trace.sizes.update((state.path, state.size) for state in record.result.outputs)
        graph.producers.update(dict.fromkeys(order.outputs, job))
        graph.temporary.update(
            p for p, m in zip(order.outputs, order.marks, strict=False) if m & TEMP
        )
    for _, record in results:
        assert record.result
        job, made_from = jobs[record.id], record.result.fingerprint
        # A file in an output folder stands for the folder.
        job.inputs = tuple(
            {
                next((p for p in (path, *folders_above(path)) if p in graph.producers), path): None
                for path in made_from.inputs
            }
        )
        parents = (*map(graph.producers.get, job.inputs), *map(jobs.get, made_from.after))
        job.parents = tuple({parent: None for parent in parents if parent})
        for path in job.inputs:
            if path not in trace.sizes:
                trace.sizes[path] = (measure(path) or (0,))[0]
    graph.jobs = parents_first(jobs.values())
    return trace


def of_workflow(graph: Graph, view: StateView) -> tuple[Trace, list[str]]:
    """Make a trace of every job, as if none had run, and say what had to be guessed."""
    plan, records = view.plan(graph), view.tracker.records
    plan.assessment.pending = dict.fromkeys(graph.jobs, FORCED)
    sizes, trace = Sizes(plan, view.tracker), Trace(graph, {}, {}, {})
    tasks = []
    unsized: dict[str, None] = {}
    for job in graph.jobs:
        trace.sizes.update({path: sizes.size_of(path) for path in job.inputs})
        for path, size in sizes.expected(job).items():
            trace.sizes[path] = size or 0
            if size is None:
                unsized[job.rule.name] = None
        input_size = sum([trace.sizes[path] for path in job.inputs])
        trace.resources[job] = job.rule.resources_for(job, input_size, 1)
        record = records.get(job.id) or JobRecord(0, job.id, job.rule.name)
        tasks.append(Task(job, record, Policy(), resources=trace.resources[job]))
    ranking.rank(tasks, ranking.typical_times(records.values()))
    for task in tasks:  # with no children, its rank is the scheduler's guess at its own time
        trace.seconds[task.job] = task.rank if task.record.seconds is None else task.record.seconds
    notes = []
    if provisional := [job for job in graph.jobs if job.provisional]:
        names = abridge(job.id for job in provisional)
        notes.append(f"Jobs that are not yet known are left out: those that {names} will need.")
        for job in provisional:
            job.provisional = False
    if untimed := [task.job.id for task in tasks if task.record.seconds is None]:
        notes.append(
            f"No time is remembered for {count(len(untimed), 'job')} ({abridge(untimed)}). Each is "
            "given its rule's mean, else its declared time, else the mean of the rest, else 1s."
        )
    if unsized:
        notes.append(f"The temporary outputs of {abridge(unsized)} have no size, and count as 0.")
    return trace, notes


def replay(trace: Trace, options: Options) -> Prediction:
    """Simulate a trace on one machine.

    It has `options.cores`, and plenty of whatever the options do not limit.
    """
    graph, cores, policy = trace.graph, options.cores or 1, Policy()
    capacity = _capacity(trace, options)
    scheduler, disk = Scheduler(capacity), VirtualDisk(graph, trace.sizes)
    disk_queue = None
    if options.minds_disk:
        budget = DiskBudget(options.disk, disk, cores)
        budget.plan(graph, graph.jobs, ())
        if options.disk is not None and budget.needed > options.disk:
            raise refusal(budget)
        disk_queue = DiskQueue(budget, graph, leads=options.order == "disk")
    tasks = []
    for row, job in enumerate(graph.jobs):
        record = JobRecord(row, job.id, job.rule.name, seconds=trace.seconds[job])
        tasks.append(Task(job, record, policy, resources=trace.resources[job]))
    scheduler.add(graph, tasks, {}, disk_queue)
    makespan = Simulation(
        scheduler, disk, lambda task: Outcome(Cause.SUCCESS, 0, wall=trace.seconds[task.job])
    ).run()
    if unfinished := next((task for task in tasks if task.record.state is State.HELD), None):
        raise JobyardError(
            f"{unfinished.job.id} can never start: {unfinished.record.reason}",
            "Give more with --cores, --memory or --resource.",
        )
    assert all(task.record.state is State.DONE for task in tasks)
    chain, longest = critical_path(graph, trace.seconds)
    work = sum(trace.seconds[job] * trace.resources[job].cores for job in graph.jobs)
    times = (round(float(one), 6) for one in (makespan, max(longest, work / cores), longest))
    makespan, bound, longest = times
    return Prediction(len(tasks), cores, makespan, bound, longest, disk.peak, [j.id for j in chain])


def _capacity(trace: Trace, options: Options) -> Capacity:
    requests: set[Resources] = set(trace.resources.values())
    named = {name: _PLENTY for one in requests for name, _ in one.named} | dict(options.resources)
    memory, cores = named.pop("memory", options.memory or _PLENTY), options.cores or 1
    gpus = named.pop(
        "gpus", min(cores, len(trace.resources)) * max((r.gpus for r in requests), default=0)
    )
    return Capacity(cores, memory, tuple(map(str, range(gpus))), named)
