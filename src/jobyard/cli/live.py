"""Report a run on a terminal, with a display that stays at the bottom."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from itertools import islice
from typing import Final

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from jobyard.cli import console
from jobyard.cli.console import write_to_log
from jobyard.cli.progress import NOTABLE, Lines, outlook
from jobyard.model.records import State
from jobyard.model.units import format_duration
from jobyard.schedule.scheduler import Scheduler

_REDRAW: Final = 0.2  # seconds
_MOST_RULES: Final = 8
_MOST_JOBS: Final = 5


class Display(Lines):
    def __init__(self, *, verbose: bool, on_begin: Callable[[], None] | None) -> None:
        super().__init__(quiet=False, verbose=verbose, on_begin=on_begin)
        self._live: Live | None = None
        self._next_draw = self.began + _REDRAW  # so that a quick run does not flash
        self._has_terminal = True

    def describe_progress(self, scheduler: Scheduler) -> str:
        return "" if self._has_terminal else super().describe_progress(scheduler)

    def tick(self) -> None:
        super().tick()
        if self._has_terminal and self.scheduler and time.monotonic() >= self._next_draw:
            self._next_draw = time.monotonic() + _REDRAW
            try:
                self._draw(self.scheduler)
            except OSError:
                self.hang_up()

    def notice(self, text: str) -> None:
        if self._live:
            with contextlib.suppress(OSError):
                self.write(text)
        else:
            super().notice(text)

    def write(self, text: str) -> None:
        if self._live:
            self._live.console.print(Text(console.printable(text)), soft_wrap=True)
        else:
            super().write(text)

    def hang_up(self) -> None:
        self._has_terminal = False
        self.pause()
        write_to_log()

    def pause(self) -> None:
        super().pause()
        live, self._live = self._live, None
        if live:
            with contextlib.suppress(OSError):
                live.stop()

    def _draw(self, scheduler: Scheduler) -> None:
        if not scheduler.tally.rules:
            return
        if self._live is None:
            self._live = Live(
                console=Console(),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
            self._live.console.show_cursor(True)  # or `kill -9` would leave it hidden
        picture = Group(_rules(scheduler), *_jobs(scheduler), self._totals(scheduler))
        self._live.update(picture, refresh=True)

    def _totals(self, scheduler: Scheduler) -> Text:
        counts = scheduler.counts()
        text = f"{counts[State.DONE]:,} of {counts.total():,} done in {self.elapsed()}"
        text += outlook(scheduler)
        return Text(console.printable(text), style="bold", no_wrap=True, overflow="ellipsis")


def _rules(scheduler: Scheduler) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(max_width=30, overflow="fold")
    table.add_column()
    table.add_column(justify="right", no_wrap=True)
    table.add_column(no_wrap=True)
    rules = scheduler.tally.rules
    if len(rules) <= _MOST_RULES:
        rows = [(name, rule.counts) for name, rule in rules.items()]
    else:
        rows = [("all jobs", dict.fromkeys(State, 0) | scheduler.counts())]
    for name, counts in rows:
        done, total = counts[State.DONE], sum(counts.values())
        notes = [
            Text(f"{counts[state]:,} {state}", console.STATE_COLOURS[state])
            for state in NOTABLE
            if counts[state]
        ]
        bar = ProgressBar(total, done, width=24, complete_style="cyan", finished_style="green")
        table.add_row(
            Text(console.printable(name)), bar, f"{done:,}/{total:,}", Text(", ").join(notes)
        )
    return table


def _jobs(scheduler: Scheduler) -> list[Text]:
    running = (
        task for task in scheduler.in_flight if task.is_own and task.record.state is State.RUNNING
    )
    return [
        Text(
            f"  {format_duration(round(scheduler.now - task.began)):>6}  "
            + console.printable(task.job.id),
            "dim",
            overflow="fold",  # ids often differ only at their ends
        )
        for task in islice(running, _MOST_JOBS)
    ]
