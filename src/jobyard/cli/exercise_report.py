"""Print a sweep's report, and what a sweep would use."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Final

from jobyard.backends.base import Node
from jobyard.cli import console
from jobyard.exercise import exports
from jobyard.exercise.history import SweepReport
from jobyard.exercise.records import Status
from jobyard.model.errors import abridge
from jobyard.model.units import format_duration

_MOST_LINES: Final = 50  # in a section; the other formats have all
_OUTPUT_LINES: Final = 3


def show(report: SweepReport, form: str) -> int:
    """Print the report in this format, and return the exit status."""
    if form == "json":
        console.print_json(report)
    elif form == "table":
        _print_matrix(report)
        _print_findings(report)
    else:
        lines = exports.junit(report) if form == "junit" else exports.prometheus(report)
        sys.stdout.flush()
        sys.stdout.buffer.writelines(f"{line}\n".encode() for line in lines)
    return int(any(cell.status is not Status.PASS for cell in report.results))


def show_resources(resources: Mapping[str, list[Node]], *, as_json: bool) -> None:
    if as_json:
        listed = [{"resource": name, "nodes": nodes} for name, nodes in resources.items()]
        console.print_json({"resources": listed})
    else:
        rows = ((name, len(n), sum(node.usable for node in n)) for name, n in resources.items())
        console.print_table(("resource", "nodes", "usable"), rows, " rr")


def show_tests(tests: Mapping[str, str], *, as_json: bool) -> None:
    if as_json:
        console.print_json({"tests": [{"test": n, "folder": f or None} for n, f in tests.items()]})
    else:
        console.print_table(("test", "folder"), ((n, f or "built in") for n, f in tests.items()))


def _print_matrix(report: SweepReport) -> None:
    tests = list(dict.fromkeys(cell.test for cell in report.results))
    rows: dict[str, dict[str, str]] = {}
    for cell in report.results:
        alike = sum(sample.status is cell.status for sample in cell.samples)
        share = f" {alike}/{len(cell.samples)}" if len(cell.samples) > 1 else ""
        rows.setdefault(cell.resource, {})[cell.test] = f"{cell.status}{share}"
    table = ((name, *(row.get(test, "-") for test in tests)) for name, row in rows.items())
    if rows:
        console.print_table(("resource", *tests), table)


def _print_findings(report: SweepReport) -> None:
    _section("Did not pass", _troubles(report))
    _section(
        f"Changed since {report.previous}",
        [
            f"{c.resource}, {c.test}: {c.before or 'new'} -> {c.after or 'gone'}"
            for c in report.changes
        ],
    )
    _section(
        "Far slower than their peers",
        [
            f"{s.node}, {s.test}: {format_duration(s.seconds)} against {format_duration(s.typical)}"
            for s in report.slow
        ],
    )
    if len(report.history) > 1:
        rates = sorted(
            (r for r in report.pass_rates if r.passed < r.sweeps), key=lambda r: r.passed
        )
        trend = " ".join(
            f"{100 * s.passed // s.total}%" if s.total else "-" for s in report.history
        )
        _section(
            f"Pass rates, over the last {len(report.history)} sweeps",
            [
                f"all: {trend}",
                *(f"{r.resource}, {r.test}: {r.passed} of {r.sweeps}" for r in rates),
            ],
        )
    console.say()
    if report.skipped:
        console.say(f"Not tested, since a person has excluded them: {abridge(report.skipped, 10)}.")
    counts = Counter(cell.status for cell in report.results)
    described = console.describe_counts((status, counts[status]) for status in Status)
    sweep = f"Sweep {report.sweep} of {report.site}" + ", so far" * (not report.finished)
    console.say(f"{sweep}: {described or 'no test applied'}.")


def _troubles(report: SweepReport) -> list[str]:
    """Describe the samples that did not pass, with one line for all that failed alike."""
    alike: dict[tuple[str, Status, str, str], list[str]] = {}
    for cell in report.results:
        for sample in cell.samples:
            if sample.status is not Status.PASS:
                lines = [line for line in sample.output.splitlines() if line not in sample.reason]
                shown = "".join(f"\n    | {line}" for line in lines[-_OUTPUT_LINES:])
                place = sample.node + f" ({cell.resource})" * (sample.node != cell.resource)
                alike.setdefault((cell.test, sample.status, sample.reason, shown), []).append(place)
    merged: dict[tuple[str, Status, str, str], list[str]] = {}
    for (test, *trouble), places in alike.items():
        merged.setdefault((abridge(places, 5), *trouble), []).append(test)  # type: ignore[arg-type]
    return [
        f"{places}, {', '.join(tests)}: {status}: {reason}{shown}"
        for (places, status, reason, shown), tests in merged.items()
    ]


def _section(title: str, lines: Sequence[str]) -> None:
    if lines:
        console.say(f"\n{title}:")
    for line in lines[:_MOST_LINES]:
        console.say(f"  {line}")
    if len(lines) > _MOST_LINES:
        console.say(f"  and {len(lines) - _MOST_LINES:,} more, which --last --json lists")
