"""How fast the real controller feeds many pilots, when their jobs take no time."""

from __future__ import annotations

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from bench.harness import Figure, Probe, Row, Sample, Scratch, add_sizes, require, timed
from bench.workloads import Workload, write

_SIMULATOR = Path(__file__).with_name("pilots_simulated.py")


def add_options(parser: argparse.ArgumentParser) -> None:
    add_sizes(
        parser,
        ("--crowd", 1_000, "simulated pilots, of one core each, in the crowd row"),
        ("--crowd-jobs", 200_000, "jobs in the crowd row"),
        parse=_positive,
    )


def rows(options: argparse.Namespace) -> dict[str, Row]:
    pilots, work = options.crowd, Workload(options.crowd_jobs)
    label = f"{pilots:,} simulated pilots, {work.jobs:,} jobs"

    def figures(run: Sample) -> Iterator[Figure]:
        detail = f"{run.wall:.3g} s from the first order to the controller's exit"
        yield Figure(f"{label}: rate", work.jobs / run.wall, "jobs/s", 3000, None, True, detail)
        detail = f"{run.cpu:.3g} s, with planning and handshakes"
        yield Figure("The controller's CPU a job", run.cpu / work.jobs * 1e6, "us", detail=detail)
        yield Figure("The controller's peak memory", run.memory, "MB", 1000)

    return {"crowd": Row([Probe(label, lambda scratch: _run(pilots, work, scratch))], figures)}


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("give 1 or more")
    return int(text)


def _run(pilots: int, work: Workload, scratch: Scratch) -> Sample:
    folder = scratch.folder()
    run = [*write("jobyard", work, folder), "-q", "--on=workers", "-o", "listen=127.0.0.1"]
    argv = [sys.executable, "-P", str(_SIMULATOR), str(pilots)]
    with subprocess.Popen(argv, cwd=folder, stdout=subprocess.PIPE) as simulator:
        try:
            # If the pilots fail, the controller waits for others for ever.
            limit = ["timeout", "--foreground", "--signal=KILL", str(120 + work.jobs // 200)]
            timed(["time", "-f%M %U %S", "-ousage", *limit, *run], folder)
            ended = time.monotonic()
            began = simulator.communicate(timeout=60)[0]
        finally:
            simulator.kill()
    require(simulator.returncode == 0, "the simulated pilots failed")
    work.check_made(folder)
    memory, user, system = map(float, (folder / "usage").read_text().split())
    return Sample(ended - float(began), user + system, memory * 1024 / 1e6)
