"""Rows for runs on this machine. Jobyard runs with its defaults, so every guarantee is on."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from bench.harness import (
    CORES,
    JOBYARD,
    Figure,
    Probe,
    Row,
    Sample,
    Scratch,
    add_sizes,
    median,
    require,
    timed,
    timed_with_memory,
)
from bench.workloads import BUILT_IN, NINJA_WITH_BASH, SHELL, TOUCH, Workload, stamps, write

_QUIET = {"jobyard": "-q", "ninja": "--quiet", NINJA_WITH_BASH: "--quiet"}
_SHORT_REPEATS = 7  # a command of milliseconds is noisy, and cheap to repeat


def add_options(parser: argparse.ArgumentParser) -> None:
    add_sizes(
        parser,
        ("--flat", 10_000, "jobs in the touch, shell, bash and echo rows"),
        ("--small", 1_000, "the smaller graph of the cpu row"),
        ("--large", 100_000, "jobs in the dry, second, cpu, status, why and report rows"),
        ("--traced", 200_000, "jobs in the provenance row"),
        ("--huge", 1_000_000, "jobs in the huge row"),
        parse=_size,
    )


def rows(options: argparse.Namespace) -> dict[str, Row]:
    small, large, huge = (
        Workload(size, chained=True) for size in (options.small, options.large, options.huge)
    )
    return {
        "touch": _rate(Workload(options.flat, command=TOUCH), "`touch` jobs", 0.8, 1.2),
        "shell": _rate(Workload(options.flat, command=SHELL), "`touch` jobs in a shell", 0.5, 0.9),
        "bash": _rate(
            Workload(options.flat, command=SHELL),
            "`touch` jobs in a shell",
            0.8,
            1,
            NINJA_WITH_BASH,
        ),
        "echo": _rate(Workload(options.flat, command=BUILT_IN), "`echo` jobs in a shell", 0.5, 0.9),
        "dry": _dry(large),
        "second": _second(large),
        "huge": _huge(large, huge),
        "cpu": _cpu(small, large),
        "version": _against_python("`jobyard --version`", _version(), 12),
        "status": _against_python(f"`status`, {large.jobs:,} jobs", _status(large), 40),
        "submit": _against_python("`submit` to a running controller", _submit(), 10, 5),
        "why": _why(large),
        "report": _report(large),
        "provenance": _provenance(Workload(options.traced, chained=True)),
    }


def _size(text: str) -> int:
    if int(text) < 6:
        raise argparse.ArgumentTypeError("give 6 or more")
    return int(text)


def _rate(work: Workload, noun: str, bar: float, goal: float, peer: str = "ninja") -> Row:
    def figures(ours: Sample, ninja: Sample) -> Iterator[Figure]:
        detail = f"{work.jobs / ours.wall:,.0f}/s; ninja {work.jobs / ninja.wall:,.0f}/s"
        label = f"{work.jobs:,} {noun}: rate against {peer}"
        yield Figure(label, ninja.wall / ours.wall, "x", bar, goal, True, detail)

    return Row([_run("jobyard", work), _run(peer, work)], figures)


def _dry(work: Workload) -> Row:
    def figures(ours: Sample, make: Sample) -> Iterator[Figure]:
        label = f"Dry run, {work.jobs:,} jobs"
        yield _time_ratio(f"{label}: time against `make -n`", ours, make, 4, 1)
        yield Figure(
            f"{label}: memory", ours.memory, "MB", 400, detail=f"make {make.memory:.0f} MB"
        )

    return Row([_dry_run("jobyard", work), _dry_run("make", work)], figures)


def _second(work: Workload) -> Row:
    def figures(second: Sample, dry: Sample) -> Iterator[Figure]:
        label = f"Second run, {work.jobs:,} jobs: time against the dry run"
        yield _time_ratio(label, second, dry, 1.5)

    return Row([_second_run(work), _dry_run("jobyard", work)], figures)


def _huge(large: Workload, huge: Workload) -> Row:
    def figures(more: Sample, fewer: Sample) -> Iterator[Figure]:
        label = f"Dry run, {huge.jobs:,} jobs"
        yield _time_ratio(f"{label}: time against {large.jobs:,}", more, fewer, 12)
        yield Figure(f"{label}: memory", more.memory, "MB", 2500, 1000)

    return Row([_dry_run("jobyard", huge), _dry_run("jobyard", large)], figures)


def _cpu(small: Workload, large: Workload) -> Row:
    least = Workload(3, chained=True)  # its cost is that of starting and stopping

    def figures(more: Sample, fewer: Sample, start: Sample) -> Iterator[Figure]:
        label = f"Controller CPU a job, {large.jobs:,} against {small.jobs:,}"
        for name, cpu, jobs in (label, 0, 0), ("The same, net of start-up", start.cpu, least.jobs):
            ours = (more.cpu - cpu) / (large.jobs - jobs) * 1e6
            base = (fewer.cpu - cpu) / (small.jobs - jobs) * 1e6
            ratio = ours / base if min(ours, base) > 0 else float("nan")  # lost in the noise
            yield Figure(name, ratio, "x", 1.5, 1, detail=f"{ours:,.0f} us against {base:,.0f} us")

    return Row([_run("jobyard", work) for work in (large, small, least)], figures)


def _report(work: Workload) -> Row:
    def take(scratch: Scratch) -> Sample:
        folder = _finished(work, scratch)
        sample = timed([JOBYARD, "report"], folder)
        page = (folder / "report.html").read_text()
        require(f"of {work.jobs:,} jobs done" in page, "the report does not count every job")
        return sample

    def figures(report: Sample, dry: Sample) -> Iterator[Figure]:
        yield _time_ratio(f"`report`, {work.jobs:,} jobs: time against the dry run", report, dry, 4)

    return Row([Probe(f"jobyard report, {work}", take), _dry_run("jobyard", work)], figures)


def _why(work: Workload) -> Row:
    def probe(command: str, name: str, expected: str) -> Probe:
        def take(scratch: Scratch) -> Sample:
            return _repeated([JOBYARD, command, name], _finished(work, scratch), expected)

        return Probe(f"jobyard {command} {name}, {work}", take)

    def figures(one: Sample, status: Sample, every: Sample, listed: Sample) -> Iterator[Figure]:
        label = f"`why`, {work.jobs:,} jobs"
        yield _time_ratio(f"{label}: one of them, time against `status`", one, status, 2)
        yield _time_ratio(f"{label}: all of them, time against `status '*'`", every, listed, 2)

    one, every = probe("why", "out/c0", "up to date"), probe("why", "*", "up to date")
    return Row([one, _status(work), every, probe("status", "*", f"{work.jobs:,} done")], figures)


def _provenance(work: Workload) -> Row:
    def take(scratch: Scratch) -> Sample:
        argv = [JOBYARD, "provenance", f"out/c{work.size // 3 - 1}"]
        return _repeated(argv, _finished(work, scratch), "made by 3 jobs")

    def figures(ours: Sample, status: Sample) -> Iterator[Figure]:
        label = f"`provenance` of one file, {work.jobs:,} jobs: time against `status`"
        yield _time_ratio(label, ours, status, 2)

    return Row([Probe(f"jobyard provenance, {work}", take), _status(work)], figures)


def _against_python(label: str, probe: Probe, bar: float, goal: float | None = None) -> Row:
    def python(scratch: Scratch) -> Sample:
        return _repeated([sys.executable, "-c", "pass"], scratch.folder(), "")

    def figures(ours: Sample, bare: Sample) -> Iterator[Figure]:
        yield _time_ratio(f"{label}: time against `python -c pass`", ours, bare, bar, goal)

    return Row([probe, Probe("python -c pass", python)], figures)


def _time_ratio(
    label: str, ours: Sample, other: Sample, bar: float, goal: float | None = None
) -> Figure:
    detail = f"{ours.wall:.3g} s against {other.wall:.3g} s"
    return Figure(label, ours.wall / other.wall, "x", bar, goal, detail=detail)


def _run(tool: str, work: Workload) -> Probe:
    def take(scratch: Scratch) -> Sample:
        folder = scratch.folder()
        sample = timed([*write(tool, work, folder), _QUIET[tool]], folder)
        work.check_made(folder)
        scratch.kept[tool, work] = folder
        return sample

    return Probe(f"{tool}, {work}", take)


def _finished(work: Workload, scratch: Scratch) -> Path:
    if ("jobyard", work) not in scratch.kept:
        _run("jobyard", work).take(scratch)
    return scratch.kept["jobyard", work]


def _dry_run(tool: str, work: Workload) -> Probe:
    def take(scratch: Scratch) -> Sample:
        folder = scratch.folder()
        sample = timed_with_memory([*write(tool, work, folder), "-n"], folder)
        work.check_listed(folder)
        return sample

    return Probe(f"{tool} -n, {work}", take)


def _second_run(work: Workload) -> Probe:
    def take(scratch: Scratch) -> Sample:
        folder = _finished(work, scratch)
        before = stamps(folder)
        sample = timed([JOBYARD, "run", f"-j{CORES}"], folder)
        require(stamps(folder) == before, "the second run changed outputs")
        return sample

    return Probe(f"jobyard again, {work}", take)


def _version() -> Probe:
    def take(scratch: Scratch) -> Sample:
        return _repeated([JOBYARD, "--version"], scratch.folder(), "jobyard ")

    return Probe("jobyard --version", take)


def _submit() -> Probe:
    def take(scratch: Scratch) -> Sample:
        folder = scratch.folder()
        timed([JOBYARD, "submit", "-j1", "sleep", "600"], folder)  # the others stay queued
        try:
            return _repeated([JOBYARD, "submit", "-j1", "true"], folder, "true-")
        finally:
            timed([JOBYARD, "cancel", "--all"], folder)

    return Probe("jobyard submit", take)


def _status(work: Workload) -> Probe:
    def take(scratch: Scratch) -> Sample:
        return _repeated([JOBYARD, "status"], _finished(work, scratch), f"{work.jobs:,} done")

    return Probe(f"jobyard status, {work}", take)


def _repeated(argv: list[str], folder: Path, expected: str) -> Sample:
    sample = median([timed(argv, folder) for _ in range(_SHORT_REPEATS)])
    require(expected in (folder / "log").read_text(), f"{argv[1]} did not print '{expected}'")
    return sample
