"""Time commands, and describe rows of results. Linux only."""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

CORES = 2
JOBYARD = str(Path(sys.executable).with_name("jobyard"))


class BenchError(Exception):
    pass


def require(condition: object, problem: str) -> None:
    if not condition:
        raise BenchError(problem)


@dataclass(frozen=True)
class Sample:
    wall: float  # seconds
    cpu: float = 0.0  # seconds, of the process and its threads but not its children
    memory: float = 0.0  # peak resident MB, of a million bytes
    calls: float = 0.0  # to a file server


def median(samples: Iterable[Sample]) -> Sample:
    return Sample(*map(statistics.median, zip(*map(astuple, samples), strict=True)))


class Scratch:
    """Nothing is deleted until the end, so that no run pays for clearing up after another."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.kept: dict[object, Path] = {}  # folders that several probes share

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._root))


@dataclass(frozen=True)
class Probe:
    """One thing to time. Rows whose probes have the same name share the samples."""

    name: str
    take: Callable[[Scratch], Sample]


@dataclass(frozen=True)
class Figure:
    label: str
    value: float
    unit: str
    bar: float | None = None
    goal: float | None = None
    higher_is_better: bool = False
    detail: str = ""

    def meets(self, limit: float) -> bool:
        return self.value >= limit if self.higher_is_better else self.value <= limit

    @property
    def verdict(self) -> str:
        if self.bar is None:
            return ""
        if self.goal is not None and self.meets(self.goal):
            return "meets the goal"
        return "meets the bar" if self.meets(self.bar) else "MISSES THE BAR"


@dataclass(frozen=True)
class Row:
    probes: Sequence[Probe]
    figures: Callable[..., Iterable[Figure]]  # is given the median of each probe, in order


def timed(argv: Sequence[str], folder: Path, env: dict[str, str] | None = None) -> Sample:
    """Run a command to its end, with all that it prints in `folder/log`."""
    require(shutil.which(argv[0]), f"{argv[0]} is not installed")
    # The same for every tool, and with no user's settings in it.
    env = {"PATH": "/usr/bin:/bin", "HOME": str(folder), "LC_ALL": "C"} | (env or {})
    argv = [shutil.which(argv[0]), *argv[1:]]
    with open(folder / "log", "wb") as log:
        start = time.perf_counter()
        with subprocess.Popen(
            argv, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        ) as process:
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
            wall = time.perf_counter() - start
            # The CPU clock of the process, not yet reaped; `wait4` would add its children.
            cpu = time.clock_gettime(~process.pid << 3 | 2)
    if process.returncode:
        ending = (folder / "log").read_text(errors="replace")[-1500:]
        raise BenchError(f"{shlex.join(argv)} exited with {process.returncode}:\n{ending}")
    return Sample(wall, cpu)


def timed_with_memory(argv: Sequence[str], folder: Path) -> Sample:
    """Through GNU time, because a child of this process would inherit its peak."""
    wall = timed(["time", "-f%M", "-omemory", *argv], folder).wall
    return Sample(wall, memory=int((folder / "memory").read_text()) * 1024 / 1e6)


def add_sizes(
    parser: argparse.ArgumentParser, *sizes: tuple[str, int, str], parse: Callable[[str], int] = int
) -> None:
    """Add an option for each size, given as its flag, its default and its meaning."""
    for flag, default, meaning in sizes:
        text = f"{meaning} (default: {default:,})"
        parser.add_argument(flag, type=parse, default=default, metavar="N", help=text)
