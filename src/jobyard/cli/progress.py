"""Report a run in plain lines."""

from __future__ import annotations

import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from copy import copy
from typing import Final

from jobyard.cli import console
from jobyard.cli.console import write_to_log
from jobyard.cli.summary import MOST_SHOWN, describe_trouble
from jobyard.control.options import Reporter
from jobyard.model.records import Attempt, JobRecord, State
from jobyard.model.units import format_duration
from jobyard.schedule.scheduler import Scheduler
from jobyard.schedule.task import Moved, Task

NOTABLE: Final = (State.RUNNING, State.QUEUED, State.HELD, State.FAILED, State.CANCELLED)
_SHORTEST_PAUSE: Final = 2.0  # seconds between progress lines; it grows with the run's age
_LONGEST_PAUSE: Final = 300.0


class Lines(Reporter):
    """Prints what goes wrong, and now and then how far the run has got.

    With `verbose`, it also prints a line for each job that starts or ends.
    """

    def __init__(
        self, *, quiet: bool, verbose: bool = False, on_begin: Callable[[], None] | None = None
    ) -> None:
        self.quiet = quiet
        self.began = time.monotonic()
        self._verbose = verbose and not quiet
        self._next_progress = self.began + _SHORTEST_PAUSE
        self._reported: Counter[State] = Counter()
        self._troubles: list[tuple[JobRecord, Attempt]] = []  # yet to be shown in full
        self._troubles_left = MOST_SHOWN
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

    def progress(self, text: str) -> None:
        if not self.quiet:
            self.notice(text)

    def begin(self, scheduler: Scheduler, total: int) -> None:
        self.scheduler = scheduler
        counts = scheduler.counts()
        self._total, self._finished = counts.total(), counts[State.DONE]
        if self._on_begin:
            self._on_begin()
        if self._total and not self.quiet:
            adopted = sum(task.is_own for task in scheduler.in_flight)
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
        if self.scheduler is None:
            if move.reason and (line := self.describe(move)):
                self._early.append(line)
        elif move.state is State.RUNNING:
            if self._verbose:
                self._started[task] = None
        elif move.state is not State.QUEUED:
            self._started.pop(task, None)
            self._finished += move.state is State.DONE
            self._total = max(self._total + (move.previous is State.DONE), self._finished)
            if line := self.describe(move):
                self._lines.append(f"[{self._finished}/{self._total}] {line}")

    def troubled(self, record: JobRecord, attempt: Attempt) -> None:
        if self._troubles_left and self.scheduler:
            self._troubles_left -= 1
            self._troubles.append((copy(record), attempt))

    def describe(self, move: Moved) -> str:
        name = move.task.job.id
        if move.state is State.DONE:
            if not self._verbose:
                return ""
            why = move.reason or "its inputs are unchanged"
            took = format_duration(move.outcome.wall) if move.outcome else why
            return f"done {name} ({took})"
        if move.state is not State.WAITING:
            return f"{move.state} {name}: {move.reason}"
        if self.quiet or not move.reason:
            return ""
        verb = (
            "released" if move.previous is State.HELD else "retrying" if move.outcome else "waiting"
        )
        return f"{verb} {name}: {move.reason}"

    def tick(self) -> None:
        prefix = f"[{self._finished}/{self._total}]"
        self._lines += (f"{prefix} started {task.job.id}" for task in self._started)
        self._started.clear()
        if self.scheduler and not self.quiet and (now := time.monotonic()) >= self._next_progress:
            pause = min(max((now - self.began) / 2, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            self._next_progress = now + pause
            # Not at once, since a run that is about to end shows them in its summary.
            self._lines += (describe_trouble(*trouble) for trouble in self._troubles)
            self._troubles.clear()
            if progress := self.describe_progress(self.scheduler):
                self._lines.append(f"{prefix} {progress}")
        self._flush()

    def describe_progress(self, scheduler: Scheduler) -> str:
        """Say what the jobs are doing, or nothing if that has not changed."""
        before, self._reported = self._reported, scheduler.counts()
        if self._reported == before:
            return ""
        states = console.describe_counts((state, self._reported[state]) for state in NOTABLE)
        return f"{states}{'; ' * bool(states)}{self.elapsed()} so far{outlook(scheduler)}"

    def elapsed(self) -> str:
        return format_duration(round(time.monotonic() - self.began))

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


def outlook(scheduler: Scheduler) -> str:
    """The end of a sentence about progress: the time left, or why the run is ending."""
    if scheduler.halted:
        return f"; finishing up, because {scheduler.halted}"
    left = scheduler.time_left() if scheduler.in_flight else None
    return "" if left is None else f", about {format_duration(max(1, round(left)))} left"


def _works(descriptor: int) -> bool:
    """Whether a descriptor can be written. A terminal that has hung up no longer says it is one."""
    try:
        os.write(descriptor, b"")
    except OSError:
        return False
    return True
