"""Python calls: the Executor against its peers, function rules, and the memory of a long queue."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench.harness import Figure, Probe, Row, Sample, Scratch, add_sizes, timed

_RUNNERS = str(Path(__file__).with_name("call_runners.py"))


def add_options(parser: argparse.ArgumentParser) -> None:
    add_sizes(
        parser,
        ("--calls", 10_000, "calls in the calls and peers rows"),
        ("--functions", 1000, "jobs in the functions row"),
        ("--queued", 1_000_000, "calls in the queued row"),
    )


def rows(options: argparse.Namespace) -> dict[str, Row]:
    def probes(size: int, *runners: str) -> list[Probe]:
        return [Probe(f"{size:,} calls: {name}", partial(_run, name, size)) for name in runners]

    def against(
        label: str, size: int, bar: float, goal: float, ours: Sample, *peers: Sample
    ) -> Iterator[Figure]:
        detail = " and ".join(f"{size / one.wall:,.0f}" for one in (ours, *peers)) + " a second"
        ratio = min(one.wall for one in peers) / ours.wall
        yield Figure(f"{size:,} {label}", ratio, "x", bar, goal, True, detail)

    def memory(sample: Sample) -> Iterator[Figure]:
        label = f"The controller's memory with {options.queued:,} calls queued"
        yield Figure(label, sample.memory, "MB", 1500, 700)

    calls, functions = options.calls, options.functions
    return {
        "calls": Row(
            probes(calls, "executor", "process_pool"),
            partial(against, "calls: rate against ProcessPoolExecutor", calls, 0.2, 1),
        ),
        "peers": Row(
            probes(calls, "executor", "dask", "parsl"),
            partial(against, "calls: rate against the faster of Dask and Parsl", calls, 3, 10),
        ),
        "functions": Row(
            probes(functions, "rule", "rule_that_imports"),
            partial(
                against, "function jobs: rate against importing NumPy in each", functions, 10, 20
            ),
        ),
        "queued": Row(probes(options.queued, "queued"), memory),
    }


def _run(runner: str, size: int, scratch: Scratch) -> Sample:
    path = f"{Path(sys.executable).parent}:/usr/bin:/bin"  # Parsl starts its programs by name
    sample = timed(
        [sys.executable, _RUNNERS, runner, str(size)], folder := scratch.folder(), {"PATH": path}
    )
    peak = folder / "memory"
    return Sample(sample.wall, memory=int(peak.read_text()) / 1e6 if peak.exists() else 0)
