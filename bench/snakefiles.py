"""Rows for Snakefiles, against Snakemake itself. Both times include reading and planning."""

from __future__ import annotations

import argparse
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
    require,
    timed,
)

_SNAKEFILE = """\
rule all:
    input: expand("out/{{n}}", n=range({jobs}))

rule make:
    output: "out/{{n}}"
    {body}
"""
_BODIES = {
    "shell": 'shell: "echo {wildcards.n} > {output}"',
    "run:": "run:\n        with open(output[0], 'w') as file: print(wildcards.n, file=file)",
}
_COMMANDS = {
    "jobyard": [JOBYARD, "run", "Snakefile", "-q"],
    "snakemake": [str(Path(JOBYARD).with_name("snakemake")), "--scheduler=greedy", "--quiet=all"],
}


def add_options(parser: argparse.ArgumentParser) -> None:
    add_sizes(
        parser,
        ("--shell-jobs", 2000, "jobs in the snakefile row"),
        ("--run-jobs", 200, "jobs in the snakefile-run row"),
    )


def rows(options: argparse.Namespace) -> dict[str, Row]:
    return {
        "snakefile": _row("shell", options.shell_jobs, 5),
        "snakefile-run": _row("run:", options.run_jobs, 1),
    }


def _row(kind: str, jobs: int, bar: float) -> Row:
    def figures(ours: Sample, theirs: Sample) -> Iterator[Figure]:
        label = f"Snakefile of {jobs:,} `{kind}` jobs: speed against Snakemake"
        detail = f"{ours.wall:.1f} s; Snakemake {theirs.wall:.1f} s"
        yield Figure(label, theirs.wall / ours.wall, "x", bar, None, True, detail)

    return Row([_probe(tool, kind, jobs) for tool in _COMMANDS], figures)


def _probe(tool: str, kind: str, jobs: int) -> Probe:
    def take(scratch: Scratch) -> Sample:
        folder = scratch.folder()
        (folder / "Snakefile").write_text(_SNAKEFILE.format(jobs=jobs, body=_BODIES[kind]))
        sample = timed([*_COMMANDS[tool], f"--cores={CORES}"], folder)
        made = {path.name: path.read_text() for path in (folder / "out").iterdir()}
        require(made == {str(n): f"{n}\n" for n in range(jobs)}, f"{tool} made wrong outputs")
        return sample

    return Probe(f"{tool}: Snakefile of {jobs} {kind} jobs", take)
