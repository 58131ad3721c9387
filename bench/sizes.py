"""How much memory the estimates reserve, on WfFormat traces and a virtual clock. Nothing is timed.

No rule declares memory, and nothing is remembered. Each job is submitted by itself. One that has
too little is killed only at the very end of its run, which is the worst case, and is repeated.
"""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Iterator
from statistics import geometric_mean

from bench.harness import Figure, Row, require
from bench.traces import CORES
from jobyard.formats import wfformat
from jobyard.formats.wfformat import Trace
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.policy import Policy
from jobyard.model.records import JobRecord, State
from jobyard.model.resources import Bounds
from jobyard.model.units import MIB, format_size
from jobyard.schedule.capacity import Capacity
from jobyard.schedule.scheduler import Scheduler
from jobyard.schedule.simulation import Simulation, VirtualDisk
from jobyard.schedule.task import Task

DEFAULTS = (256 * MIB, 1024 * MIB)  # of the site


def add_options(parser: argparse.ArgumentParser) -> None:
    """`--traces` is shared with the row of that name."""


def rows(options: argparse.Namespace) -> dict[str, Row]:
    def figures() -> Iterator[Figure]:
        paths = sorted(options.traces.glob("*.json")) if options.traces else []
        traces = [trace for trace in map(wfformat.read, map(str, paths)) if trace.memory]
        require(traces, "the sizes row needs --traces DIR, with traces that record memory")
        return compare(traces)

    return {"sizes": Row([], figures)}


def compare(traces: list[Trace]) -> Iterator[Figure]:
    for default in DEFAULTS:
        for places in CORES:
            totals = [replay(trace, default, places) for trace in traces]
            total = sum(totals, Counter())
            each = geometric_mean([one["reserved"] / one["used"] for one in totals])
            least = geometric_mean([one["maximum"] / one["used"] for one in totals])
            halfway = sum((replay(trace, default, places, 0.5) for trace in traces), Counter())
            maximum, sooner = (n / total["used"] for n in (total["maximum"], halfway["reserved"]))
            yield Figure(
                f"Memory reserved over used: default {format_size(default)}, {places} at once",
                total["reserved"] / total["used"],
                "x",
                2,
                detail=f"each rule's true maximum {maximum:.2f} x; {total['repeats']} repeats of "
                f"{total['jobs']} jobs; killed halfway {sooner:.2f} x; "
                f"mean of traces {each:.2f} x, and {least:.2f} x for their maxima",
            )


def replay(trace: Trace, default: int, places: int, killed_at: float = 1.0) -> Counter[str]:
    """Add up byte-seconds: used, reserved, and reserved if each rule had declared its maximum."""
    graph, total = trace.graph, Counter[str]()
    largest = Counter()
    for job, peak in trace.memory.items():
        largest[job.rule] = max(largest[job.rule], peak, default)
    for job, peak in trace.memory.items():
        total["used"] += peak * trace.seconds[job]
        total["maximum"] += largest[job.rule] * trace.seconds[job]
        total["jobs"] += 1

    def attempt(task: Task) -> Outcome:
        given, seconds = task.resources.memory or default, trace.seconds[task.job]
        peak = trace.memory.get(task.job, 0)
        seconds *= killed_at if peak > given else 1
        total["reserved"] += given * seconds * bool(peak)
        total["repeats"] += peak > given
        cause = Cause.OUT_OF_MEMORY if peak > given else Cause.SUCCESS
        return Outcome(cause, wall=seconds, peak_memory=min(peak, given))

    scheduler = Scheduler(Capacity(places={"site": places}))
    scheduler.sizing.sites["site"] = lambda rule, resources: Bounds(default_memory=default)
    tasks = [
        Task(job, JobRecord(row, job.id, job.rule.name), Policy(), "site")
        for row, job in enumerate(graph.jobs)
    ]
    scheduler.add(graph, tasks, {})
    Simulation(scheduler, VirtualDisk(graph, trace.sizes), attempt).run()
    require(all(task.record.state is State.DONE for task in tasks), "a job did not finish")
    return total
