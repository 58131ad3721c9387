"""How fast a run hashes sources that are in memory."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench.harness import JOBYARD, Figure, Probe, Row, Sample, Scratch, add_sizes, require, timed

_SOURCES = [f"source{number}" for number in range(4)]
_WORKFLOW = f"""
from jobyard import Workflow
wf = Workflow()
wf.job("read", input={_SOURCES}, output="out", shell="echo >>ran; touch out")
"""


def add_options(parser: argparse.ArgumentParser) -> None:
    add_sizes(parser, ("--hashed", 512, "MiB in each of the hash row's four files"))


def rows(options: argparse.Namespace) -> dict[str, Row]:
    gigabytes = len(_SOURCES) * (options.hashed << 20) / 1e9

    def figures(touched: Sample, idle: Sample, peer: Sample) -> Iterator[Figure]:
        label, cpu = f"Hashing {gigabytes:.2g} GB", max(touched.cpu - idle.cpu, 1e-3)
        detail = f"{touched.cpu:.3g} s and {idle.cpu:.3g} s of CPU"
        yield Figure(f"{label}: rate a core", gigabytes / cpu, "GB/s", 2, None, True, detail)
        detail = f"{touched.wall:.3g} s and {peer.wall:.3g} s"
        yield Figure(
            f"{label}: whole run against sha256sum", touched.wall / peer.wall, "x", 1, detail=detail
        )

    probes = [
        Probe("a run after touch", partial(_run, options.hashed, touches=True)),
        Probe("a run with nothing to hash", partial(_run, options.hashed, touches=False)),
        Probe("sha256sum", lambda at: timed(["sha256sum", *_SOURCES], _built(options.hashed, at))),
    ]
    return {"hash": Row(probes, figures)}


def _run(mebibytes: int, scratch: Scratch, *, touches: bool) -> Sample:
    folder = _built(mebibytes, scratch)
    for name in _SOURCES if touches else ():
        (folder / name).touch()
    sample = timed([JOBYARD, "run", "-q"], folder)
    require((folder / "ran").read_text() == "\n", "the job ran again")
    return sample


def _built(mebibytes: int, scratch: Scratch) -> Path:
    if "hash" not in scratch.kept:
        folder = scratch.kept["hash"] = scratch.folder()
        for name in _SOURCES:
            with open(folder / name, "wb") as file:
                file.writelines([os.urandom(1 << 20)] * mebibytes)
        (folder / "workflow.py").write_text(_WORKFLOW)
        timed([JOBYARD, "run", "-q"], folder)
    return scratch.kept["hash"]
