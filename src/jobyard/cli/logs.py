"""`jobyard logs`."""

from __future__ import annotations

import sys
import time
from typing import Final

import click

from jobyard.cli import console
from jobyard.cli.common import complete_jobs, folder_option, json_option
from jobyard.control.queries.choosing import choose_records
from jobyard.control.queries.logs import read_log
from jobyard.control.queries.view import View
from jobyard.model.errors import JobyardError
from jobyard.model.records import IN_FLIGHT, Attempt, JobRecord, State

_FOLLOW_INTERVAL: Final = 0.25


@click.command()
@click.argument("names", nargs=-1, metavar="[JOB]...", shell_complete=complete_jobs)
@folder_option
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the jobs have ended.")
@click.option("--attempt", "number", type=click.IntRange(1), metavar="N", help="Not the latest.")
@json_option
def logs(names: tuple[str, ...], follow: bool, number: int | None, as_json: bool) -> None:
    """Print what jobs wrote to standard output and error.

    A JOB is an id, a rule, a pattern or an output. With none, all jobs of the latest run.
    """
    if follow and (as_json or number):
        raise click.UsageError("--follow goes with neither --json nor --attempt.")
    printer = _Printer()
    while True:
        began = time.monotonic()
        with View.open() as view:
            records = view.records()
            jobs = (
                choose_records(names, records, view.open_attempts())
                if names
                else [record for record in records if record.planned]
            )
            attempts = _attempts(view, jobs, number)
            if as_json:
                console.print_json({"logs": [_as_json(attempt) for attempt in attempts]})
                return
            for attempt in attempts:
                printer.print(view, attempt, headed=len(jobs) > 1)
        coming = IN_FLIGHT | {State.WAITING} if view.controller else IN_FLIGHT
        if not follow or not any(job.state in coming for job in jobs):
            break
        time.sleep(max(_FOLLOW_INTERVAL, 4 * (time.monotonic() - began)))
    if number and not attempts:
        raise JobyardError(f"there is no attempt {number}", "`jobyard history` lists them.")
    if not printer.last:
        console.warn("There is no output." if attempts else "No attempt has started yet.")


def _attempts(view: View, jobs: list[JobRecord], number: int | None) -> list[Attempt]:
    latest = {
        attempt.order.job: attempt
        for attempt in view.attempts(jobs[0].id if len(jobs) == 1 else None)
        if number in (None, attempt.order.number) and (attempt.started or attempt.outcome)
    }
    return [latest[job.id] for job in jobs if job.id in latest]


def _as_json(attempt: Attempt) -> dict[str, object]:
    text = b"".join(read_log(attempt)).decode(errors="replace")
    return {
        "job": attempt.order.job,
        "attempt": attempt.order.number,
        "node": attempt.node,
        "native_id": attempt.native_id,
        "output": text,
    }


def _title(attempt: Attempt) -> str:
    title = f"{attempt.order.job}, attempt {attempt.order.number}"
    title += f" on {attempt.node}" if attempt.node else ""
    return f"==> {title} as {attempt.native_id} <==" if attempt.native_id else f"==> {title} <=="


class _Printer:
    def __init__(self) -> None:
        self.last = 0  # the attempt whose output was printed last
        self._printed: dict[int, int] = {}
        self._ends_line = True

    def print(self, view: View, attempt: Attempt, *, headed: bool) -> None:
        token = attempt.order.token
        for chunk in read_log(attempt, self._printed.get(token, 0)):
            if not attempt.outcome and view.has_ended(attempt):
                return  # its slot may hold another job's output by now
            if self.last != token and (headed or self.last):
                console.say("\n" * (not self._ends_line) + _title(attempt))
                sys.stdout.flush()
            elif not self.last and attempt.native_id:  # standard output stays the job's own
                console.warn(_title(attempt))
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
            self.last, self._ends_line = token, chunk.endswith(b"\n")
            self._printed[token] = self._printed.get(token, 0) + len(chunk)
