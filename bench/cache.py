"""How long a hit in the shared cache takes, against copying the same file with `cp`."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench.harness import JOBYARD, Figure, Probe, Row, Sample, Scratch, add_sizes, require, timed

# A virtual machine hands freed memory back within seconds, and it then costs twice as much to fill.
# Without a pause, `cp` would reuse the last copy's memory in time, and a slower start would not.
_SETTLING = 5  # seconds
_WORKFLOW = """
from jobyard import Workflow
wf = Workflow()
wf.job("index", output="out", shell="echo >>ran; head -c {size} /dev/urandom >out", cache=True)
"""


def add_options(parser: argparse.ArgumentParser) -> None:
    add_sizes(parser, ("--cached", 4096, "MiB in the cache row's output"))


def rows(options: argparse.Namespace) -> dict[str, Row]:
    size = options.cached << 20

    def figures(hit: Sample, tiny: Sample, peer: Sample) -> Iterator[Figure]:
        label = f"A cache hit of {size / 1e9:.2g} GB against cp"
        detail = f"{hit.wall:.3g} s and {peer.wall:.3g} s"
        yield Figure(f"{label}: whole command", hit.wall / peer.wall, "x", 1.5, detail=detail)
        net, detail = (hit.wall - tiny.wall) / peer.wall, f"{tiny.wall:.3g} s for one byte"
        yield Figure(f"{label}: net of start-up", net, "x", 1.5, detail=detail)

    probes = [
        Probe("a cache hit", partial(_hit, size)),
        Probe("a cache hit of one byte", partial(_hit, 1)),
        Probe("cp", partial(_copy, size)),
    ]
    return {"cache": Row(probes, figures)}


def _hit(size: int, scratch: Scratch) -> Sample:
    cache, folder = _filled(size, scratch), scratch.folder()
    sample = _run(size, folder, cache)
    require(not (folder / "ran").exists(), "the job ran again")
    return _checked(sample, folder / "out", size)


def _copy(size: int, scratch: Scratch) -> Sample:
    (stored,), folder = _filled(size, scratch).glob("entries/*/*/0"), scratch.folder()
    return _checked(timed(["cp", str(stored), "out"], folder), folder / "out", size)


def _checked(sample: Sample, copy: Path, size: int) -> Sample:
    require(copy.stat().st_size == size, "the copy has another size")
    copy.unlink()  # or the next run would wait for it to reach the disk
    time.sleep(min(size / 2e8, _SETTLING))
    return sample


def _filled(size: int, scratch: Scratch) -> Path:
    if ("cache", size) not in scratch.kept:
        cache = scratch.kept["cache", size] = scratch.folder()
        _run(size, folder := scratch.folder(), cache)
        (folder / "out").unlink()
        os.sync()
    return scratch.kept["cache", size]


def _run(size: int, folder: Path, cache: Path) -> Sample:
    (folder / "workflow.py").write_text(_WORKFLOW.format(size=size))
    return timed([JOBYARD, "run", "-q", "--cache", str(cache)], folder)
