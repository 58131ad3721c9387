"""`jobyard history`."""

from __future__ import annotations

import csv
import math
import shutil
import sys
import time
from collections.abc import Sequence
from itertools import compress
from typing import Final

import click
from msgspec import Struct, structs

from jobyard.cli import console
from jobyard.cli.common import complete_jobs, folder_option, json_option
from jobyard.control.queries.accounting import Account, RuleAccount, account, summarise
from jobyard.control.queries.choosing import choose
from jobyard.control.queries.view import View
from jobyard.formats.policy_settings import read_moment
from jobyard.model.errors import JobyardError
from jobyard.model.outcome import Cause
from jobyard.model.records import State
from jobyard.model.units import format_duration, format_size, parse_duration

_ROOMY: Final = 120  # columns


@click.command()
@click.argument("names", nargs=-1, metavar="[JOB]...", shell_complete=complete_jobs)
@folder_option
@click.option(
    "--cause",
    "causes",
    multiple=True,
    type=click.Choice([cause.value for cause in Cause], case_sensitive=False),
    metavar="CAUSE",
    help="Only attempts that ended so, such as out_of_memory.",
)
@click.option("--failed", is_flag=True, help="Only attempts that ended without finishing the job.")
@click.option("--node", metavar="NAME", help="Only attempts on this node.")
@click.option("--since", metavar="WHEN", help="Only those since a date, or as long ago as 2h.")
@click.option("--last", is_flag=True, help="Only those of the latest run that ran anything.")
@click.option("--summary", is_flag=True, help="By rule: asked for, used and suggested.")
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.option("--wfformat", is_flag=True, help="Print the jobs that are done as a WfFormat trace.")
def history(
    names: tuple[str, ...],
    causes: tuple[str, ...],
    failed: bool,
    node: str | None,
    since: str | None,
    last: bool,
    summary: bool,
    as_json: bool,
    as_csv: bool,
    wfformat: bool,
) -> None:
    """List past attempts and what they used.

    A JOB is an id, a rule, or a pattern with * and ?.
    """
    if as_json and as_csv:
        raise click.UsageError("--json and --csv do not go together.")
    if wfformat and (as_csv or summary):
        raise click.UsageError("--wfformat goes with neither --csv nor --summary.")
    earliest = _moment(since) if since else 0
    with View.open() as view:
        accounts = [account(attempt) for attempt in view.attempts()]
        results = view.attempts_with_results() if wfformat else []
    latest_run = max((one.run for one in accounts), default=0)
    accounts = [
        one
        for one in (choose(names, accounts, lambda a: (a.job, a.rule)) if names else accounts)
        if (not causes or one.cause in causes)
        and (not failed or (one.cause and one.state is not State.DONE))
        and node in (None, one.node)
        and (one.ended or time.time()) >= earliest
        and (not last or one.run == latest_run)
    ]
    rules = summarise(accounts) if summary else []
    if wfformat:
        from jobyard.control.queries.traces import export

        chosen = {(one.job, one.started) for one in accounts}
        console.print_json(export([r for r in results if (r[1].id, r[0].started) in chosen]))
    elif as_json:
        console.print_json({"rules": rules} if summary else {"attempts": accounts})
    elif as_csv:
        _print_csv(*((RuleAccount, rules) if summary else (Account, accounts)))
    elif not accounts:
        console.say("No attempts match.")
    elif summary:
        _print_summary(rules)
    else:
        _print_attempts(accounts)


def _moment(text: str) -> float:
    try:
        return time.time() - parse_duration(text)
    except JobyardError:
        try:
            return read_moment(text)
        except JobyardError as error:
            remedy = "Write it like 2h, 3d, 2031-05-17 or '2031-05-17 22:00'."
            raise JobyardError(error.problem, remedy, "--since") from None


def _print_csv(kind: type[Struct], rows: Sequence[Struct]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(kind.__struct_fields__)
    for row in rows:
        writer.writerow([_inert(cell) for cell in structs.astuple(row)])


def _inert(cell: object) -> object:
    """A spreadsheet would evaluate text that starts like a formula."""
    risky = isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r"))
    return f"'{cell}" if risky else cell


def _print_attempts(accounts: list[Account]) -> None:
    width, style = _width(), "%Y-%m-%d %H:%M:%S"
    if width < _ROOMY:
        first = min([one.started for one in accounts if one.started], default=time.time())
        style = "%H:%M:%S" if time.localtime(first)[:3] == time.localtime()[:3] else "%m-%d %H:%M"

    def row(one: Account) -> tuple[object, ...]:
        started = time.strftime(style, time.localtime(one.started)) if one.started else ""
        number = {Cause.EXIT_CODE: one.exit_code, Cause.SIGNAL: one.signal}.get(
            one.cause or Cause.SUCCESS
        )
        cause = f"{one.cause or one.state} {number or ''}".rstrip()
        times = map(format_duration, (one.wall, one.cpu, one.wasted))
        return one.job, one.attempt, started, one.node or "", cause, *times, _size(one.peak_memory)

    header = "job", "attempt", "started", "node", "cause", "wall", "cpu", "wasted", "memory"
    spare = "wasted", "cpu", "started", "node", "memory"
    _print_fitted(header, list(map(row, accounts)), " r   rrrr", spare)


def _print_summary(rules: list[RuleAccount]) -> None:
    rows = (
        (
            one.rule,
            f"{one.done:,}/{one.attempts:,}",
            f"{one.used_cores:g}/{one.cores}",
            f"{_size(one.peak_memory)}/{_size(one.memory)}",
            f"{format_duration(one.longest)}/{format_duration(one.time) if one.time else '-'}",
            format_duration(one.committed_core_seconds),
            format_duration(one.wasted_core_seconds),
        )
        for one in rules
    )
    header = "rule", "done", "cores", "memory", "time", "committed", "wasted"
    _print_fitted(header, list(rows), " rrrrrr", ("committed", "done", "wasted"))
    console.say(
        "\nCores, memory and time are used/asked for. Committed and wasted are core time.\n"
    )
    console.print_table(("rule", "suggested"), ((one.rule, one.suggestion) for one in rules))


def _print_fitted(
    header: Sequence[str], rows: Sequence[Sequence[object]], right: str, spare: Sequence[str]
) -> None:
    """Leave out `spare` columns, in that order, until no line wraps. Names are never cut."""
    room, dropped = _width(), []
    if room < math.inf:
        widths = {
            name: max(len(str(row[n])) for row in (header, *rows)) for n, name in enumerate(header)
        }
        for name in spare:
            if sum(widths.values()) + 2 * (len(widths) - 1) > room:
                dropped.append(name)
                del widths[name]
    kept = [name not in dropped for name in header]
    cells = (list(compress(row, kept)) for row in rows)
    console.print_table(list(compress(header, kept)), cells, "".join(compress(right, kept)))
    if dropped:
        console.say(f"No room for {', '.join(dropped)}; --csv has every field.")


def _width() -> float:
    """A pipe has no width, unless COLUMNS gives one."""
    return shutil.get_terminal_size((0, 0)).columns or math.inf


def _size(size: int | None) -> str:
    return format_size(size) if size else "-"
