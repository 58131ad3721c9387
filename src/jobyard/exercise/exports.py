"""A sweep's report, for other programs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from xml.sax.saxutils import escape, quoteattr

from jobyard.exercise.history import SweepReport
from jobyard.exercise.records import Cell, Status
from jobyard.notify.text import one_line

_ELEMENTS = {
    Status.FAIL: "failure",
    Status.TIMEOUT: "failure",
    Status.UNREACHED: "failure",
    Status.ERROR: "error",
}


def junit(report: SweepReport) -> Iterator[str]:
    """The report as JUnit XML: a suite for each resource, with a case for each test."""
    suites: dict[str, list[Cell]] = {}
    for cell in report.results:
        suites.setdefault(cell.resource, []).append(cell)
    when = datetime.fromtimestamp(report.started, UTC).strftime("%Y-%m-%dT%H:%M:%S")
    yield '<?xml version="1.0" encoding="UTF-8"?>'
    yield f"<testsuites {_attributes(name=report.site, **_totals(report.results))}>"
    for resource, cells in suites.items():
        yield f"  <testsuite {_attributes(name=resource, timestamp=when, **_totals(cells))}>"
        for cell in cells:
            seconds = max(sample.seconds or 0 for sample in cell.samples)
            yield f"    <testcase {_attributes(classname=resource, name=cell.test, time=seconds)}>"
            if element := _ELEMENTS.get(cell.status):
                yield f"      <{element} {_attributes(type=cell.status, message=cell.reason)}/>"
            if cell.output:
                text = "\n".join(map(_legal, cell.output.split("\n")))
                yield f"      <system-out>{escape(text)}</system-out>"
            yield "    </testcase>"
        yield "  </testsuite>"
    yield "</testsuites>"


def _totals(cells: list[Cell]) -> dict[str, int]:
    counts = Counter(_ELEMENTS.get(cell.status) for cell in cells)
    return {"tests": len(cells), "failures": counts["failure"], "errors": counts["error"]}


def _attributes(**values: object) -> str:
    return " ".join(f"{name}={quoteattr(_legal(str(value)))}" for name, value in values.items())


def _legal(text: str) -> str:
    """Make one line of text, without the characters that XML cannot hold."""
    return one_line(text, 10_000).replace("\ufffe", "").replace("\uffff", "")


def prometheus(report: SweepReport) -> Iterator[str]:
    def gauge(
        name: str, text: str, series: Iterable[tuple[dict[str, str], float]]
    ) -> Iterator[str]:
        yield f"# HELP jobyard_exercise_{name} {text}"
        yield f"# TYPE jobyard_exercise_{name} gauge"
        for labels, value in series:
            pairs = (
                f'{key}="{_label(word)}"' for key, word in ({"site": report.site} | labels).items()
            )
            yield f"jobyard_exercise_{name}{{{','.join(pairs)}}} {value}"

    cells = [({"resource": cell.resource, "test": cell.test}, cell) for cell in report.results]
    yield from gauge(
        "passed",
        "Whether the resource passed the test.",
        ((labels, int(cell.status is Status.PASS)) for labels, cell in cells),
    )
    yield from gauge(
        "status",
        "1 for the status that the resource has in the test.",
        ((labels | {"status": cell.status}, 1) for labels, cell in cells),
    )
    yield from gauge(
        "duration_seconds",
        "How long the test ran on a node.",
        (
            (labels | {"node": sample.node}, sample.seconds)
            for labels, cell in cells
            for sample in cell.samples
            if sample.seconds is not None
        ),
    )
    yield from gauge(
        "pass_ratio",
        "The share of recent sweeps in which the resource passed the test.",
        (
            ({"resource": rate.resource, "test": rate.test}, round(rate.passed / rate.sweeps, 4))
            for rate in report.pass_rates
            if rate.sweeps
        ),
    )
    yield from gauge("end_timestamp_seconds", "When the sweep ended.", [({}, round(report.ended))])


def _label(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
