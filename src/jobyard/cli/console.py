"""Write to the terminal. Users' text cannot move the cursor or change colours."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Final

import click
import msgspec

from jobyard.model.errors import count
from jobyard.model.layout import CONTROLLER_LOG
from jobyard.model.printable import printable as printable

STATE_COLOURS: Final = {
    "done": "green",
    "running": "cyan",
    "queued": "cyan",
    "held": "yellow",
    "failed": "red",
    "cancelled": "magenta",
}


def styled(text: str, colour: str | None, *, err: bool = False) -> str:
    stream = sys.stderr if err else sys.stdout
    plain = not colour or os.environ.get("NO_COLOR") or not stream.isatty()
    return text if plain else click.style(text, fg=colour)


def say(text: str = "") -> None:
    sys.stdout.write(printable(text) + "\n")


def warn(text: str) -> None:
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        print(printable(text), file=sys.stderr, flush=True)


def error(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"{styled('error:', 'red', err=True)} {printable(text)}", file=sys.stderr)


def write_to_log() -> None:
    """Send standard output and error to the controller's log from now on."""
    try:
        log = os.open(CONTROLLER_LOG, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    except OSError:
        log = os.open(os.devnull, os.O_WRONLY)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)


def print_json(value: object) -> None:
    sys.stdout.write(msgspec.json.encode(value).decode() + "\n")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], right: str = "") -> None:
    """Print rows in columns. `right` has an `r` for each column that is aligned to the right."""
    cells = [header, *([printable(str(c)).replace("\n", " ") for c in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    template = "  ".join(
        f"{{:{'>' if right[index : index + 1] == 'r' else '<'}{min(width, 60)}}}"
        for index, width in enumerate(widths)
    )
    sys.stdout.write("".join([template.format(*row).rstrip() + "\n" for row in cells]))


def indented(text: str, prefix: str) -> str:
    return prefix + text.replace("\n", "\n" + prefix)


def describe_counts(counts: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{number:,} {state}" for state, number in counts if number)


def nothing_to_do(jobs: int) -> str:
    reason = f"{count(jobs, 'job')} up to date" if jobs else "no target needs a job"
    return f"Nothing to do: {reason}."
