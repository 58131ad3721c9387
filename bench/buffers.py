"""Staging through a pool, against the same slow copies made inside each job."""

from __future__ import annotations

import argparse
import json
from functools import partial

from bench.harness import CORES, JOBYARD, Figure, Probe, Row, Sample, Scratch, require, timed

# Slow storage is stood in for by a pause before each copy, and the computing by a pause too.
_WORKFLOW = """\
from jobyard import Workflow, expand
wf = Workflow()
wf.rule("work", input="in/{{n}}", output="out/{{n}}", {settings})
wf.target(expand("out/{{n}}", n=range({jobs})))
"""
_POOL = """\
[pools.fast]
path = "pool"
capacity = "1G"
commands = {{ start_stage_in = {copy}, start_stage_out = {copy} }}
"""


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--staged", type=int, default=24, metavar="N", help="jobs that stage (default: 24)")
    add("--compute", type=float, default=1, metavar="S", help="seconds for each (default: 1)")


def rows(options: argparse.Namespace) -> dict[str, Row]:
    def figures(staged: Sample, inside: Sample) -> list[Figure]:
        label = f"{options.staged} jobs staged through a pool, against copying inside each"
        detail = f"{staged.wall:.1f} s and {inside.wall:.1f} s"
        return [Figure(label, staged.wall / inside.wall, "x", 0.65, detail=detail)]

    take = partial(_take, options.staged, options.compute)
    probes = Probe("staged", partial(take, True)), Probe("copied inside", partial(take, False))
    return {"buffers": Row(probes, figures)}


def _take(jobs: int, seconds: float, staged: bool, scratch: Scratch) -> Sample:
    """The two copies of a job together take as long as its computing."""
    folder, copy = scratch.folder(), f"sleep {seconds / 2}; cp"
    work = f"sleep {seconds}; tr a b"
    if staged:
        settings = f'scratch="1M", shell="{work} < {{input}} > {{output}}"'
        command = json.dumps(f'{copy} "$JOBYARD_SOURCE" "$JOBYARD_DESTINATION"')
        (folder / "jobyard.toml").write_text(_POOL.format(copy=command))
    else:
        here, made = "{scratch}/in", "{scratch}/out"
        settings = (
            f'shell="{copy} {{input}} {here}; {work} < {here} > {made}; {copy} {made} {{output}}"'
        )
    (folder / "workflow.py").write_text(_WORKFLOW.format(settings=settings, jobs=jobs))
    (folder / "in").mkdir()
    for number in range(jobs):
        (folder / f"in/{number}").write_text(f"a{number}")
    sample = timed([JOBYARD, "run", "-q", "-j", str(CORES)], folder)
    for number in range(jobs):
        require((folder / f"out/{number}").read_text() == f"b{number}", f"out/{number} is wrong")
    return sample
