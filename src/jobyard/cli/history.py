"""`jobyard history`."""

from __future__ import annotations

import csv
import math
import shutil
import sys
import time
from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Final

import click
from msgspec import Struct, structs

from jobyard.cli import console
from jobyard.cli.common import complete_jobs, folder_option, json_option
from jobyard.cli.naming import taking_files
from jobyard.config.policy import read_moment
from jobyard.model.accounting import Account, RuleAccount, account, summarise
from jobyard.model.errors import JobyardError
from jobyard.model.outcome import Cause
from jobyard.model.records import JobRecord, State
from jobyard.model.units import format_duration, format_size, parse_duration
from jobyard.queries.attempts import choose_attempts
from jobyard.queries.view import StateView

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
@click.option("--sort", type=click.Choice(["memory", "time"]), help="The most of this first.")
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
    sort: str | None,
    summary: bool,
    as_json: bool,
    as_csv: bool,
    wfformat: bool,
) -> None:
    """List past attempts and what they used.

    A JOB is an id, a rule, an output, or a pattern with * and ?.
    """
    if as_json and as_csv:
        raise click.UsageError("--json and --csv do not go together.")
    if wfformat and (as_csv or summary):
        raise click.UsageError("--wfformat goes with neither --csv nor --summary.")
    earliest = _moment(since) if since else 0
    with StateView.open() as view:
        attempts = list(view.attempts())
        latest_run = max((one.run for one in attempts), default=0)
        if names:
            records = list(view.store.read("jobs", JobRecord))
            pick = partial(choose_attempts, records=records, attempts=attempts)
            attempts = taking_files(view, names, pick)
        results = view.attempts_with_results() if wfformat else []
    accounts = [
        one
        for one in map(account, attempts)
        if (not causes or one.cause in causes)
        and (not failed or (one.cause and one.state is not State.DONE))
        and node in (None, one.node)
        and (one.ended or time.time()) >= earliest
        and (not last or one.run == latest_run)
    ]
    if sort:
        accounts.sort(key=lambda one: -(one.peak_memory if sort == "memory" else one.wall))
    rules = summarise(accounts) if summary else []
    if wfformat:
        from jobyard.queries.traces import export

        chosen = {(one.job, one.started) for one in accounts}
        console.print_json(export([r for r in results if (r[0].order.job, r[0].started) in chosen]))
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
    """Escape text that starts like a formula, which a spreadsheet would evaluate."""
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
    extremes = [(one.rule, one.peak_memory_job or "-", one.longest_job) for one in rules]
    if extremes := [row for row, one in zip(extremes, rules, strict=True) if one.attempts > 1]:
        console.print_table(("rule", "most memory", "longest"), extremes)
        console.say()
    console.print_table(("rule", "suggested"), ((one.rule, one.suggestion) for one in rules))


def _print_fitted(
    header: Sequence[str], rows: Sequence[Sequence[object]], right: str, spare: Sequence[str]
) -> None:
    """Print a table, dropping `spare` columns in turn until no line wraps. No name is cut."""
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
    """The width to fit a table into. A pipe has none, unless COLUMNS gives one."""
    return shutil.get_terminal_size((0, 0)).columns or math.inf


def _size(size: int | None) -> str:
    return format_size(size) if size else "-"
