"""The row for a graph that grows during the run, against the same graph given at the start."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

from bench.harness import (
    CORES,
    JOBYARD,
    Figure,
    Probe,
    Row,
    Sample,
    Scratch,
    add_sizes,
    require,
    timed,
)

_WORKFLOW = """
from jobyard import Workflow, expand

wf = Workflow()

def pieces(wildcards):
    return expand("out/{{point}}/{{n}}", point=wildcards.point, n={found})

wf.rule("split", output="list/{{point}}", decides=True, shell="seq {width} >{{output}}")
wf.rule("piece", input="list/{{point}}", output="out/{{point}}/{{n}}", shell="touch {{output}}")
wf.rule("gather", input=pieces, output="all/{{point}}", shell="touch {{output}}")
wf.target(expand("all/{{point}}", point=range({points})))
"""
_WIDTH = 98  # with its split and its gather, a point is 100 jobs
_GROWING = 'wf.outputs_of("split", point=wildcards.point)[0].read_text().split()'
_STATIC = f"range(1, {_WIDTH + 1})"


def add_options(parser: argparse.ArgumentParser) -> None:
    add_sizes(parser, ("--points", 1000, "points of 100 jobs in the growth row"))


def rows(options: argparse.Namespace) -> dict[str, Row]:
    points = options.points

    def figures(growing: Sample, static: Sample) -> Iterator[Figure]:
        label = f"Growing at {points:,} points: controller CPU against the static twin"
        detail = f"{growing.cpu:.3g} s against {static.cpu:.3g} s"
        yield Figure(label, growing.cpu / static.cpu, "x", 2, detail=detail)

    return {
        "growth": Row([_run("growing", _GROWING, points), _run("static", _STATIC, points)], figures)
    }


def _run(name: str, found: str, points: int) -> Probe:
    def take(scratch: Scratch) -> Sample:
        folder = scratch.folder()
        text = _WORKFLOW.format(found=found, width=_WIDTH, points=points)
        (folder / "workflow.py").write_text(text)
        sample = timed([JOBYARD, "run", "-q", f"-j{CORES}"], folder)
        made = sum(1 for _ in folder.glob("out/*/*")) + sum(1 for _ in folder.glob("all/*"))
        require(made == points * (_WIDTH + 1), f"the {name} graph made {made:,} files")
        return sample

    return Probe(f"jobyard, {name} graph of {points:,} points", take)
