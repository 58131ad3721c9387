"""Rows for a Slurm that runs nothing else.

`make bench-slurm` starts one with 24 CPUs and Slurm's default scheduling parameters. On two real
cores, starting Python for each job still shows, and more so with `batch_sched_delay=0`.
"""

from __future__ import annotations

import argparse
import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from bench.harness import JOBYARD, Figure, Probe, Row, Sample, Scratch, add_sizes, require, timed
from bench.workloads import Workload, write

_COMMANDS = "sbatch", "squeue", "sacct", "scancel", "scontrol", "sinfo"
# `sbatch --wait` would do, but it notices the end up to half a minute late.
_BY_HAND = """
sbatch --array=0-$(($1 - 1)) --output=/dev/null --wrap='touch out/$SLURM_ARRAY_TASK_ID' || exit
until [ "$(ls out | wc -l)" = "$1" ]; do sleep 0.25; done
"""


def add_options(parser: argparse.ArgumentParser) -> None:
    add_sizes(
        parser,
        ("--like", 1_000, "jobs in the array row, and in the hand-written array"),
        ("--short", 10_000, "jobs in the pilots row"),
    )


def rows(options: argparse.Namespace) -> dict[str, Row]:
    like, short = Workload(options.like), Workload(options.short)
    return {"array": _array(like), "pilots": _pilots(short, like)}


def _array(work: Workload) -> Row:
    runs: list[list[str]] = []

    def figures(ours: Sample, by_hand: Sample) -> Iterator[Figure]:
        label = f"Slurm, {work.jobs:,} like jobs"
        calls = max(len(_submissions(calls)) for calls in runs)
        yield Figure(f"{label}: `sbatch` calls", calls, "calls", 5, detail="the most in a run")
        detail = f"{ours.wall:.3g} s against {by_hand.wall:.3g} s"
        ratio = ours.wall / by_hand.wall
        yield Figure(f"{label}: time against a hand-written array", ratio, "x", 1.3, detail=detail)

    return Row([_on_slurm(work, ["--pilots", "off"], runs), _by_hand(work)], figures)


def _pilots(work: Workload, array: Workload) -> Row:
    runs: list[list[str]] = []

    def figures(ours: Sample, by_hand: Sample, local: Sample) -> Iterator[Figure]:
        label, most = f"Slurm, {work.jobs:,} short jobs", "the most in a run"
        allocations = max(sum(map(_size, _submissions(calls))) for calls in runs)
        yield Figure(f"{label}: allocations", allocations, "jobs", 10, detail=most)
        yield Figure(f"{label}: scheduler calls", max(map(len, runs)), "calls", 20, detail=most)
        rate = work.jobs / ours.wall
        for rival, theirs, bar in (
            ("a hand-written array", array.jobs / by_hand.wall, 10),
            ("a local run", work.jobs / local.wall, 0.5),
        ):
            detail = f"{rate:,.0f}/s against {theirs:,.1f}/s"
            name = f"{label}: rate against {rival}"
            yield Figure(name, rate / theirs, "x", bar, None, True, detail)

    return Row([_on_slurm(work, [], runs), _by_hand(array), _local(work)], figures)


def _submissions(calls: list[str]) -> list[str]:
    return [call for call in calls if call.startswith("sbatch ")]


def _size(submission: str) -> int:
    array = re.search(r"--array=0-(\d+)", submission)
    return int(array[1]) + 1 if array else 1


def _on_slurm(work: Workload, flags: list[str], runs: list[list[str]]) -> Probe:
    """Each run adds its calls of Slurm's commands to `runs`."""

    def take(scratch: Scratch) -> Sample:
        folder = scratch.folder()
        write("jobyard", work, folder)
        sample = _timed([JOBYARD, "run", "-q", "--on", "slurm", *flags], work, folder)
        runs.append((folder / "calls").read_text().splitlines())
        return sample

    return Probe(" ".join(["jobyard --on slurm", *flags]) + f", {work}", take)


def _by_hand(work: Workload) -> Probe:
    def take(scratch: Scratch) -> Sample:
        folder = scratch.folder()
        (folder / "out").mkdir()
        return _timed(["timeout", "1h", "sh", "-c", _BY_HAND, "sh", str(work.jobs)], work, folder)

    return Probe(f"sbatch --array, {work}", take)


def _local(work: Workload) -> Probe:
    def take(scratch: Scratch) -> Sample:
        folder = scratch.folder()
        return _timed([*write("jobyard", work, folder), "-q"], work, folder)

    return Probe(f"jobyard beside Slurm, {work}", take)


def _timed(argv: list[str], work: Workload, folder: Path) -> Sample:
    """From an empty queue, with each call of Slurm's commands noted in `folder/calls`."""
    (folder / "bin").mkdir()
    for name in _COMMANDS:
        real = shutil.which(name) or ""
        require(real, f"{name} is not installed")
        note = f'echo "{name} $*" >>{shlex.quote(str(folder / "calls"))}'
        (folder / "bin" / name).write_text(f'#!/bin/sh\n{note}\nexec {shlex.quote(real)} "$@"\n')
        (folder / "bin" / name).chmod(0o755)
    await_empty_queue()
    sample = timed(argv, folder, environment() | {"PATH": f"{folder}/bin:{os.environ['PATH']}"})
    work.check_made(folder)
    return sample


def await_empty_queue() -> None:
    deadline = time.monotonic() + 120
    while subprocess.check_output(["squeue", "--noheader"]):
        require(time.monotonic() < deadline, "Slurm has other jobs")
        time.sleep(0.5)


def environment() -> dict[str, str]:
    """The variables that Slurm's commands need."""
    return {name: os.environ[name] for name in ("PATH", "SLURM_CONF") if name in os.environ}
