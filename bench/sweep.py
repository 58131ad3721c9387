"""How planning and reporting a sweep grow with the size of the pool."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench.harness import Figure, Probe, Row, Sample, Scratch, add_sizes, require, timed

_SIMULATOR = Path(__file__).with_name("sweep_simulated.py")


def add_options(parser: argparse.ArgumentParser) -> None:
    add_sizes(parser, ("--machines", 10_000, "simulated machines in the sweep row"))


def rows(options: argparse.Namespace) -> dict[str, Row]:
    sizes = max(1, options.machines // 10), max(1, options.machines)

    def figures(small: Sample, large: Sample) -> Iterator[Figure]:
        label = f"Sweep of {sizes[1]:,} machines"
        growth = large.cpu / sizes[1] / (small.cpu / sizes[0])
        detail = f"{large.cpu:.3g} s and {small.cpu:.3g} s of CPU"
        yield Figure(
            f"{label}: CPU a machine, against {sizes[0]:,}", growth, "x", 1.5, detail=detail
        )
        yield Figure(f"{label}: peak memory", large.memory, "MB", 500)

    return {"sweep": Row([Probe(f"sweep of {n:,}", partial(_run, n)) for n in sizes], figures)}


def _run(machines: int, scratch: Scratch) -> Sample:
    folder = scratch.folder()
    argv = ["time", "-f%M %U %S", "-ousage", sys.executable, "-P", str(_SIMULATOR), str(machines)]
    wall = timed(argv, folder).wall
    cases = (folder / "log").read_text().count("<testcase ")
    require(cases == 7 * machines, f"the report has {cases:,} cases, not {7 * machines:,}")
    memory, user, system = map(float, (folder / "usage").read_text().split())
    return Sample(wall, user + system, memory * 1024 / 1e6)
