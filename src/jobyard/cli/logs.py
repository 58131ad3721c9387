"""`jobyard logs`."""

from __future__ import annotations

import codecs
import sys
import time
from collections.abc import Sequence
from functools import partial
from typing import Final

import click
import msgspec

from jobyard.cli import console
from jobyard.cli.common import complete_jobs, folder_option, json_option
from jobyard.cli.naming import taking_files
from jobyard.model.errors import JobyardError, abridge
from jobyard.model.records import IN_FLIGHT, Attempt, JobRecord, State
from jobyard.plan.choosing import choose_records
from jobyard.queries.attempts import attempts_of, choose_attempts
from jobyard.queries.view import StateView
from jobyard.store.logs import is_deleted, log_ends, read_log

_FOLLOW_INTERVAL: Final = 0.25


@click.command()
@click.argument("names", nargs=-1, metavar="[JOB]...", shell_complete=complete_jobs)
@folder_option
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the jobs have ended.")
@click.option("--attempt", "number", type=click.IntRange(1), metavar="N", help="Not the latest.")
@json_option
def logs(names: tuple[str, ...], follow: bool, number: int | None, as_json: bool) -> None:
    """Print what jobs wrote to standard output and error, and the ends of their log files.

    A JOB is an id, a rule, a pattern or an output. With none, all jobs of the latest run.
    """
    if follow and (as_json or number):
        raise click.UsageError("--follow goes with neither --json nor --attempt.")
    printer = _Printer()
    while True:
        began = time.monotonic()
        with StateView.open() as view:
            jobs, found = taking_files(view, names, partial(_choose, view))
            attempts = [latest for own in found if (latest := _latest(own, number))]
            if as_json:
                _print_json(attempts, is_latest=not number)
                return
            for attempt in attempts:
                printer.print(view, attempt, headed=len(found) > 1)
        coming = IN_FLIGHT | {State.WAITING} if view.controller else IN_FLIGHT
        if not follow or not any(job.state in coming for job in jobs):
            break
        time.sleep(max(_FOLLOW_INTERVAL, 4 * (time.monotonic() - began)))
    if number and not attempts:
        raise JobyardError(f"there is no attempt {number}", "`jobyard history` lists them.")
    for attempt in attempts:
        printer.print_log_ends(attempt, is_latest=not number)
    if deleted := [attempt.order.job for attempt in attempts if is_deleted(attempt)]:
        console.warn(f"The output of {abridge(deleted)} was deleted, as by `jobyard clean --logs`.")
    elif not printer.last:
        console.warn("There is no output." if attempts else "No attempt has started yet.")


def _choose(view: StateView, names: Sequence[str]) -> tuple[list[JobRecord], list[list[Attempt]]]:
    """The jobs that the names stand for, and the attempts of each for its present outputs."""
    records = view.records()
    try:
        jobs = (
            choose_records(names, records, view.open_attempts())
            if names
            else [record for record in records if record.planned]
        )
    except JobyardError:  # an output of another configuration, or of a job that failed
        by_outputs: dict[object, list[Attempt]] = {}
        for attempt in choose_attempts(names, records, list(view.attempts())):
            by_outputs.setdefault(attempt.order.outputs or attempt.order.job, []).append(attempt)
        return [], list(by_outputs.values())
    found = attempts_of(jobs, list(view.attempts(jobs[0] if len(jobs) == 1 else None)))
    for job in jobs:
        if (result := job.result) and job.state is State.DONE:
            own = found[job.id]
            found[job.id] = [one for one in own if result.is_of(one.order.outputs)] or own
    return jobs, list(found.values())


def _latest(attempts: list[Attempt], number: int | None) -> Attempt | None:
    for attempt in reversed(attempts):
        if number in (None, attempt.order.number) and (attempt.started or attempt.outcome):
            return attempt
    return None


def _print_json(attempts: list[Attempt], *, is_latest: bool) -> None:
    """Print one JSON document, a piece at a time, since a log may not fit in memory."""
    write, encode = sys.stdout.buffer.write, msgspec.json.encode
    write(b'{"logs":[')
    for index, attempt in enumerate(attempts):
        facts = {
            "job": attempt.order.job,
            "attempt": attempt.order.number,
            "node": attempt.node,
            "native_id": attempt.native_id,
            "deleted": is_deleted(attempt),
            "log_ends": log_ends(attempt, is_latest=is_latest),
            "output": "",
        }
        write(b"," * bool(index) + encode(facts).removesuffix(b'"}'))
        for text in codecs.iterdecode(read_log(attempt), "utf-8", "replace"):
            write(encode(text)[1:-1])
        write(b'"}')
    write(b"]}\n")


def _title(attempt: Attempt) -> str:
    title = f"{attempt.order.job}, attempt {attempt.order.number}"
    title += f" on {attempt.node}" if attempt.node else ""
    return f"==> {title} as {attempt.native_id} <==" if attempt.native_id else f"==> {title} <=="


class _Printer:
    def __init__(self) -> None:
        self.last = 0  # the attempt whose output was printed last
        self._printed: dict[int, int] = {}
        self._ends_line = True

    def print_log_ends(self, attempt: Attempt, *, is_latest: bool) -> None:
        for path, end in log_ends(attempt, is_latest=is_latest).items():
            console.say("\n" * (not self._ends_line) + f"==> end of {path} <==\n{end}")
            self.last, self._ends_line = attempt.order.token, True

    def print(self, view: StateView, attempt: Attempt, *, headed: bool) -> None:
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
