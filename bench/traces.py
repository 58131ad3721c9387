"""How good the order of jobs is, on WfFormat traces and a virtual clock. Nothing is timed.

A task takes one core, and dispatch is free. An intermediate file is live from its writer's start
to its last reader's end. The reference orders are simulated here, with none of Jobyard's scheduler.
"""

from __future__ import annotations

import argparse
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from heapq import heappop, heappush
from itertools import count
from pathlib import Path
from statistics import fmean, geometric_mean

from bench.harness import Figure, Row, require
from bench.shapes import SHAPES, generate
from jobyard.control.options import Options
from jobyard.formats import wfformat
from jobyard.formats.wfformat import Trace
from jobyard.model.errors import JobyardError
from jobyard.model.job import Job
from jobyard.queries.traces import replay

CORES = (4, 16, 64)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--traces", type=Path, metavar="DIR", help="WfFormat files, for its row")


def rows(options: argparse.Namespace) -> dict[str, Row]:
    def figures() -> Iterator[Figure]:
        paths = sorted(options.traces.glob("*.json")) if options.traces else []
        require(paths, "the traces row needs --traces DIR, with WfFormat 1.5 files in it")
        return compare([wfformat.read(str(path)) for path in paths])

    def generated() -> Iterator[Figure]:
        traces = [generate(shape, 300, seed) for shape in SHAPES for seed in range(3)]
        for figure in compare(traces):  # the bars are for real traces
            yield replace(figure, label=f"Generated: {figure.label}", bar=None)

    return {"traces": Row([], figures), "shapes": Row([], generated)}


def compare(traces: list[Trace]) -> Iterator[Figure]:
    ratios: defaultdict[str, list[float]] = defaultdict(list)
    for trace in traces:
        orders = reference_orders(trace)
        for cores in CORES:
            theirs = {name: list_schedule(trace, keys, cores) for name, keys in orders.items()}
            by_time = replay(trace, Options(cores=cores))
            by_disk = replay(trace, Options(cores=cores, order="disk"))
            bound, first_in = by_time.lower_bound, theirs["fifo"][1]
            ratios["time"].append(by_time.makespan / bound)
            ratios["greedy time"].append(theirs["greedy"][0] / bound)
            ratios["disk time"].append(by_disk.makespan / bound)
            if first_in:
                ratios["disk"].append(by_disk.peak_bytes / first_in)
                ratios["greedy disk"].append(theirs["greedy"][1] / first_in)
            budget = int(1.1 * min(peak for _, peak in theirs.values()))
            try:
                within = replay(trace, Options(cores=cores, disk=budget))
            except JobyardError:
                continue
            if within.peak_bytes <= budget:
                ratios["within"].append(within.makespan / bound)
    mean = {name: f"{geometric_mean(values):.3f}" for name, values in ratios.items()}
    cases = len(traces) * len(CORES)
    detail = f"{mean['time']}; Snakemake's order {mean['greedy time']}"
    yield Figure(
        "Makespan over its lower bound", geometric_mean(ratios["time"]), "x", 1.05, detail=detail
    )
    detail = (
        f"{mean['disk']}; Snakemake's order {mean['greedy disk']}; makespan {mean['disk time']}"
    )
    label = "Peak bytes with --order disk, against first in, first out"
    yield Figure(label, geometric_mean(ratios["disk"]), "x", 0.77, detail=detail)
    label = "Finish within 1.1 x the best reference order's peak"
    detail = f"of {cases}; makespan {mean.get('within')}"
    yield Figure(label, len(ratios["within"]), "cases", cases, None, True, detail)


def reference_orders(trace: Trace) -> dict[str, dict[Job, object]]:
    """A key for each job. The ready job with the lowest goes first."""
    jobs, children = trace.graph.jobs, _children(trace)
    by_rule = defaultdict(list)
    for job in jobs:
        by_rule[job.rule].append(trace.seconds[job])
    means = {rule: fmean(times) for rule, times in by_rule.items()}

    def longest_chain(cost: dict[Job, float]) -> dict[Job, object]:
        keys = {}
        for job in reversed(jobs):
            keys[job] = min((keys[child] for child in children[job]), default=0) - cost[job]
        return keys

    def largest_inputs(job: Job) -> tuple[int, int]:
        return -_temporary(trace, job.inputs), -sum(trace.sizes.get(p, 0) for p in job.inputs)

    finished: dict[Job, object] = {}
    stack = [(job, False) for job in reversed(trace.seconds) if not children[job]]
    while stack:
        job, opened = stack.pop()
        if opened:
            finished[job] = len(finished)
        elif job not in finished:
            stack += [(job, True), *((parent, False) for parent in reversed(job.parents))]
    return {
        "fifo": dict.fromkeys(jobs, 0),
        "greedy": {job: largest_inputs(job) for job in jobs},
        "rank by own time": longest_chain(trace.seconds),
        "rank by mean time": longest_chain({job: means[job.rule] for job in jobs}),
        "rank by depth": longest_chain(dict.fromkeys(jobs, 1)),
        "depth first": finished,
    }


def list_schedule(trace: Trace, keys: dict[Job, object], cores: int) -> tuple[float, int]:
    """The makespan and the peak bytes. Ties go to the job that was ready first."""
    children, arrivals = _children(trace), count()
    blockers = {job: len(job.parents) for job in trace.seconds}
    readers = Counter(path for job in blockers for path in job.inputs)
    ready = sorted((keys[job], next(arrivals), job) for job in blockers if not job.parents)
    running, now, live, peak = [], 0.0, 0, 0
    while ready or running:
        while ready and len(running) < cores:
            _, arrival, job = heappop(ready)
            heappush(running, (now + trace.seconds[job], arrival, job))
            live += _temporary(trace, job.outputs)
        now, peak = running[0][0], max(peak, live)
        while running and running[0][0] == now:
            job = heappop(running)[2]
            readers.subtract(job.inputs)
            live -= _temporary(trace, [p for p in job.inputs + job.outputs if not readers[p]])
            for child in children[job]:
                blockers[child] -= 1
                if not blockers[child]:
                    heappush(ready, (keys[child], next(arrivals), child))
    return now, peak


def _children(trace: Trace) -> defaultdict[Job, list[Job]]:
    children = defaultdict(list)
    for job in trace.seconds:  # in the file's order
        for parent in job.parents:
            children[parent].append(job)
    return children


def _temporary(trace: Trace, paths: tuple[str, ...] | list[str]) -> int:
    return sum(trace.sizes[path] for path in paths if path in trace.graph.temporary)
