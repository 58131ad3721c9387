"""Measure Jobyard on two cores, as medians of interleaved runs whose outputs are checked.

The table goes to standard output and each sample to standard error. The exit status is 1 if a
run failed or its outputs were wrong. A missed bar shows in the table only.
"""

from __future__ import annotations

import argparse
import os
import platform
import re
import sys
import tempfile
from pathlib import Path

from bench import (
    buffers,
    cache,
    calls,
    growth,
    hashing,
    local,
    pilots,
    sharedfs,
    sizes,
    slurm,
    snakefiles,
    sweep,
    traces,
)
from bench.harness import CORES, BenchError, Figure, Row, Sample, Scratch, median

# Each has `add_options(parser)` and `rows(options)`. Only the first one's rows run by default.
SUITES = [
    local,
    growth,
    slurm,
    sharedfs,
    pilots,
    traces,
    sizes,
    snakefiles,
    buffers,
    sweep,
    hashing,
    calls,
    cache,
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    rows_option = add("--rows", nargs="+", metavar="ROW")
    add("--rounds", type=int, default=3, metavar="N", help="samples of each run (default: 3)")
    add("--folder", metavar="DIR", help="where to run (default: the temporary folder)")
    for suite in SUITES:
        suite.add_options(parser)
    defaults = parser.parse_args([])
    rows_option.choices = [name for suite in SUITES for name in suite.rows(defaults)]
    rows_option.default = list(SUITES[0].rows(defaults))
    rows_option.help = f"any of: {', '.join(rows_option.choices)}"
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    known = {name: row for suite in SUITES for name, row in suite.rows(options).items()}

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    load = os.getloadavg()[0]
    try:
        with tempfile.TemporaryDirectory(prefix="jobyard-bench-", dir=options.folder) as root:
            scratch = Scratch(Path(root).resolve())
            figures = measure([known[name] for name in options.rows], options.rounds, scratch)
    except (BenchError, OSError) as error:
        sys.exit(f"bench: {error}")
    print(table(figures))
    print(f"\nMedians of {options.rounds}; {machine()}; load {load:.1f} at the start.")


def measure(rows: list[Row], rounds: int, scratch: Scratch) -> list[Figure]:
    probes = list({probe.name: probe for row in rows for probe in row.probes}.values())
    samples: dict[str, list[Sample]] = {probe.name: [] for probe in probes}
    for number in range(1, rounds + 1):
        for probe in probes:
            samples[probe.name].append(sample := probe.take(scratch))
            print(f"[{number}/{rounds}] {sample.wall:8.3f} s  {probe.name}", file=sys.stderr)
        probes.reverse()  # so that no tool always runs in another's wake
    return [
        figure
        for row in rows
        for figure in row.figures(*(median(samples[probe.name]) for probe in row.probes))
    ]


def table(figures: list[Figure]) -> str:
    def cells(one: Figure) -> list[str]:
        sign = ">=" if one.higher_is_better else "<="
        limits = ["" if n is None else f"{sign} {n:,g} {one.unit}" for n in (one.bar, one.goal)]
        is_fine = one.unit == "x" or (one.value < 20 and one.value % 1)
        value = f"{one.value:,.{2 if is_fine else 0}f} {one.unit}"
        return [one.label, value, *limits, one.verdict, one.detail]

    lines = [["Measure", "Result", "Bar", "Goal", "Verdict", "Medians"], *map(cells, figures)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def machine() -> str:
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    processor = model[1] if model else platform.machine()
    return (
        f"{len(os.sched_getaffinity(0))} cores of {processor}; Python {platform.python_version()}"
    )


if __name__ == "__main__":
    main()
