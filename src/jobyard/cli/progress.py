"""Report a run in plain lines."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from jobyard.cli import console
from jobyard.control.options import Reporter
from jobyard.model.layout import CONTROLLER_LOG
from jobyard.model.records import State
from jobyard.model.units import format_duration
from jobyard.schedule.scheduler import Scheduler
from jobyard.schedule.task import Moved, Task


class Lines(Reporter):
    def __init__(self, *, quiet: bool, on_begin: Callable[[], None] | None = None) -> None:
        self.quiet = quiet
        self.scheduler: Scheduler | None = None
        self._on_begin = on_begin
        self._lines: list[str] = []
        self._early: list[str] = []  # holds and waits that were decided with the plan
        self._started: dict[Task, None] = {}
        self._finished = 0
        self._total = 0

    def notice(self, text: str) -> None:
        self._flush()
        console.warn(text)

    def begin(self, scheduler: Scheduler, total: int) -> None:
        self.scheduler = scheduler
        counts = scheduler.tally.counts()
        self._total, self._finished = counts.total(), counts[State.DONE]
        if self._on_begin:
            self._on_begin()
        if self._total and not self.quiet:
            adopted = sum(not task.stray for task in scheduler.in_flight)
            opening = console.describe_counts(
                [
                    ("to run", self._total - counts[State.HELD]),
                    ("held", counts[State.HELD]),
                    ("up to date", total - self._total),
                    ("adopted from the last run", adopted),
                ]
            )
            self._lines.append(f"{opening}.")
        self._lines += (f"[{self._finished}/{self._total}] {line}" for line in self._early)
        self._flush()

    def grew(self, tasks: int) -> None:
        self._total += tasks if self.scheduler else 0  # else `begin` has yet to count

    def moved(self, move: Moved) -> None:
        task = move.task
        if task.stray:
            return
        if self.scheduler is None:
            if move.reason and (line := self.describe(move)):
                self._early.append(line)
        elif move.state is State.RUNNING:
            self._started[task] = None
        elif move.state is not State.QUEUED:
            self._started.pop(task, None)
            self._finished += move.state is State.DONE
            self._total = max(self._total + (move.previous is State.DONE), self._finished)
            if line := self.describe(move):
                self._lines.append(f"[{self._finished}/{self._total}] {line}")

    def describe(self, move: Moved) -> str:
        name = move.task.job.id
        if move.state is State.DONE:
            why = move.reason or "its inputs are unchanged"
            took = format_duration(move.outcome.wall) if move.outcome else why
            return "" if self.quiet else f"done {name} ({took})"
        if move.state is not State.WAITING:
            return f"{move.state} {name}: {move.reason}"
        if self.quiet or not move.reason:
            return ""
        verb = (
            "released" if move.previous is State.HELD else "retrying" if move.outcome else "waiting"
        )
        return f"{verb} {name}: {move.reason}"

    def tick(self) -> None:
        if not self.quiet:
            prefix = f"[{self._finished}/{self._total}] started"
            self._lines += (f"{prefix} {task.job.id}" for task in self._started)
        self._started.clear()
        self._flush()

    def hang_up(self) -> None:
        if sys.stdout.isatty() or not _works(1):
            write_to_log()

    def pause(self) -> None:
        self._flush()

    def close(self) -> None:
        self.pause()

    def write(self, text: str) -> None:
        console.say(text)
        sys.stdout.flush()

    def _flush(self) -> None:
        if self._lines:
            text, self._lines = "\n".join(self._lines), []
            try:
                self.write(text)
            except OSError:  # whoever was reading has gone; the jobs must not suffer for it
                write_to_log()


def write_to_log() -> None:
    """Go on without a terminal."""
    try:
        log = os.open(CONTROLLER_LOG, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    except OSError:
        log = os.open(os.devnull, os.O_WRONLY)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)


def _works(descriptor: int) -> bool:
    """A terminal that has hung up no longer even says that it is one."""
    try:
        os.write(descriptor, b"")
    except OSError:
        return False
    return True
