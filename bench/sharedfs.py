"""Rows for a network file system, each against the same run on local disk.

`make bench-sharedfs` mounts tests/clusters/testbeds/sharedfs.sh on every node of a Slurm. Each call
to its server takes a millisecond, and each sample starts with empty caches.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench import slurm
from bench.harness import JOBYARD, Figure, Probe, Row, Sample, Scratch, add_sizes, require, timed
from bench.workloads import Workload, stamps, write

_AS_ROOT = Path(__file__).parents[1] / "tests/clusters/as-root"
_LATENCY_MS = 1


def add_options(parser: argparse.ArgumentParser) -> None:
    add_sizes(
        parser,
        ("--shared-outputs", 10_000, "outputs in the shared-second row"),
        ("--shared-jobs", 1_000, "jobs in the shared-pilots row"),
    )


def rows(options: argparse.Namespace) -> dict[str, Row]:
    done, short = Workload(options.shared_outputs), Workload(options.shared_jobs)
    idle = f"nothing to do for {done.jobs:,} outputs"
    busy = f"{short.jobs:,} short jobs in pilots"
    return {
        "shared-second": _row(idle, done, _second_run, "output", calls_bar=0.1, time_bar=3),
        "shared-pilots": _row(busy, short, _in_pilots, "job", calls_bar=12, time_bar=2),
    }


def _row(
    title: str,
    work: Workload,
    take: Callable[[Workload, bool, Scratch], Sample],
    each: str,
    *,
    calls_bar: float,
    time_bar: float,
) -> Row:
    def figures(shared: Sample, local: Sample) -> Iterator[Figure]:
        label, detail = f"Network file system, {title}", f"{shared.calls:,.0f} from all machines"
        name = f"{label}: server calls for each {each}"
        yield Figure(name, shared.calls / work.jobs, "calls", calls_bar, detail=detail)
        name, ratio = f"{label}: time against local disk", shared.wall / local.wall
        detail = f"{shared.wall:.3g} s against {local.wall:.3g} s"
        yield Figure(name, ratio, "x", time_bar, detail=detail)

    places = {"network file system": True, "local disk": False}
    probes = [Probe(f"{title}, {name}", partial(take, work, on)) for name, on in places.items()]
    return Row(probes, figures)


def _second_run(work: Workload, is_shared: bool, scratch: Scratch) -> Sample:
    key = "finished", work, is_shared
    if key not in scratch.kept:
        scratch.kept[key] = folder = _folder(is_shared, scratch)
        timed([*write("jobyard", work, folder), "-q"], folder)
        work.check_made(folder)
    folder = scratch.kept[key]
    before = stamps(folder)
    sample = _counted(lambda: timed([JOBYARD, "run"], folder))
    require("Nothing to do" in (folder / "log").read_text(), "the second run had work to do")
    require(stamps(folder) == before, "the second run changed an output")
    return sample


def _in_pilots(work: Workload, is_shared: bool, scratch: Scratch) -> Sample:
    folder = _folder(is_shared, scratch)
    write("jobyard", work, folder)
    (folder / "out").rmdir()  # as in a first run
    slurm.await_empty_queue()
    command = [JOBYARD, "run", "-q", "--on", "slurm"]
    sample = _counted(lambda: timed(command, folder, slurm.environment()))
    os.listdir(folder)  # this machine may remember `out` as missing
    work.check_made(folder)
    return sample


def _folder(is_shared: bool, scratch: Scratch) -> Path:
    require("SHAREDFS" in os.environ, "this row needs its testbed: use `make bench-sharedfs`")
    return Path(tempfile.mkdtemp(dir=os.environ["SHAREDFS"])) if is_shared else scratch.folder()


def _counted(run: Callable[[], Sample]) -> Sample:
    """Take a sample with latency and empty caches, and print its calls by machine and kind."""
    _testbed("latency", str(_LATENCY_MS))
    _testbed("drop")
    before = _calls()
    sample = run()
    calls = _calls() - before
    _testbed("latency", "0")
    if calls:
        print(", ".join(f"{number:,} {kind}" for kind, number in calls.items()), file=sys.stderr)
    return replace(sample, calls=calls.total())


def _calls() -> Counter[str]:
    (_, *kinds, _), *clients = map(str.split, _testbed("counts").splitlines())
    calls: Counter[str] = Counter()
    for client, *numbers, _ in clients:
        for kind, number in zip(kinds, numbers, strict=True):
            calls[f"{'login' if client == 'login' else 'node'} {kind}"] += int(number)
    return calls


def _testbed(*words: str) -> str:
    return subprocess.check_output([_AS_ROOT, "sharedfs", *words], text=True)
