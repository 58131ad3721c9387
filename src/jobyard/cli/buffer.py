"""`jobyard buffer`."""

from __future__ import annotations

import contextlib
import os
import sys
from collections import Counter
from collections.abc import Iterator

import click

from jobyard.buffers import pool_admin
from jobyard.buffers.pool_admin import BufferReport, PoolReport
from jobyard.cli import console
from jobyard.cli.common import folder_option, json_option
from jobyard.config.pools import choose_pool, read_pools
from jobyard.model.buffer import Persistent, check_buffer_name, parse_amount
from jobyard.model.errors import JobyardError, count, suggest
from jobyard.model.outcome import NodeBuffer
from jobyard.model.pool import Pool
from jobyard.model.pool_ledger import Owner
from jobyard.model.records import Attempt
from jobyard.model.units import format_size
from jobyard.pools import upkeep
from jobyard.pools.site_commands import FAILURES, message_of, run_command, time_limit
from jobyard.schedule.periodic import moment

pool_option = click.option("--pool", metavar="NAME", help="Only this pool.")


@click.group(short_help="Manage pools of fast storage, and the buffers in them.")
@folder_option
def buffer() -> None:
    """Manage the pools that jobyard.toml defines, and the buffers in them."""


@buffer.command()
@click.argument("name")
@click.option("--size", "--capacity", required=True, metavar="SIZE", help="The space to reserve.")
@click.option("--pool", metavar="NAME", help="Where; by default, the default pool.")
@click.option("--from", "sources", multiple=True, metavar="PATH|URL", help="Fill it with this.")
@click.option("--shared", is_flag=True, help="Let other users read it.")
@click.option("--account", default="", metavar="NAME", help="Charge it to this account.")
@folder_option
def create(
    name: str, size: str, pool: str | None, sources: tuple[str, ...], shared: bool, account: str
) -> None:
    """Make a persistent buffer, which jobs use by its name."""
    new = Persistent(check_buffer_name(name), sum(parse_amount(size)), shared)
    chosen = choose_pool(read_pools(), pool)
    with _failing_as(f"cannot create {name}"):
        pool_admin.create(chosen, new, account, list(sources), _show_progress)
    _, made = _find(name, chosen.name)
    console.say(f"Created {name} ({format_size(made.size)}) at {made.path}")


@buffer.command()
@click.argument("name")
@pool_option
@click.option("--hurry", is_flag=True, help="Even if it is in use, or holds results.")
@folder_option
def destroy(name: str, pool: str | None, hurry: bool) -> None:
    """Delete a persistent buffer, or the buffer of a job."""
    chosen, found = _find(name, pool)
    with _failing_as(f"cannot destroy {name}"):
        pool_admin.destroy(chosen, os.path.basename(os.path.dirname(found.path)), hurry=hurry)
    console.say(f"Destroyed {name}, which frees {format_size(found.size)} in {chosen.name}.")


@buffer.command("list")
@pool_option
@folder_option
@json_option
def list_(pool: str | None, as_json: bool) -> None:
    """Show each pool's space, and every buffer."""
    reports = [pool_admin.report_on(one) for one in _chosen(pool)]
    buffers = [one for report in reports for one in report.buffers]
    if as_json:
        console.print_json({"pools": reports, "buffers": buffers})
        return
    _print_pools(reports)
    if buffers:
        console.say()
        rows = (
            [b.name, b.pool, _state(b), format_size(b.size), _written(b), b.user, b.job]
            for b in buffers
        )
        header = ["buffer", "pool", "state", "size", "written", "user", "job"]
        console.print_table(header, rows, "   rr")


@buffer.command()
@click.argument("name", metavar="NAME|JOB")
@pool_option
@folder_option
@json_option
def show(name: str, pool: str | None, as_json: bool) -> None:
    """Show one buffer."""
    _, found = _find(name, pool)
    if as_json:
        console.print_json(found)
        return
    shown = {"size": format_size(found.size), "state": _state(found), "copied": "", "to_copy": ""}
    shown |= {"since": moment(found.since) if found.since else ""}
    shown |= {"used_by": ", ".join(found.used_by), "written": _written(found)}
    for field in found.__struct_fields__:
        if value := shown.get(field, getattr(found, field)):
            console.say(f"{field.replace('_', ' ') + ':':11}{value}")


@buffer.command()
@click.option("--by", type=click.Choice(Owner.__struct_fields__, False), help="Only these totals.")
@pool_option
@folder_option
@json_option
def usage(by: str | None, pool: str | None, as_json: bool) -> None:
    """Show byte-hours by user, account, partition and QOS."""
    columns = [by] if by else list(Owner.__struct_fields__)
    totals: Counter[tuple[str, ...]] = Counter()
    chosen = _chosen(pool)
    on_nodes = _bookings_on_nodes() if any(one.node_local for one in chosen) else []
    for one in chosen:
        for owner, hours in pool_admin.byte_hours(one, on_nodes).items():
            totals[one.name, *(getattr(owner, column) for column in columns)] += hours  # type: ignore[assignment]
    header, rows = ["pool", *columns, "byte_hours"], sorted(totals.items())
    if as_json:
        console.print_json(
            {"usage": [dict(zip(header, (*key, n), strict=True)) for key, n in rows]}
        )
    else:
        cells = ([*key, format_size(hours)] for key, hours in rows)
        console.print_table([*header[:-1], "byte-hours"], cells, " " * len(header[:-1]) + "r")


@buffer.command()
@pool_option
@folder_option
@json_option
def status(pool: str | None, as_json: bool) -> None:
    """Show each pool's space, and what its status command prints."""
    chosen, printed = _chosen(pool), {}
    for one in chosen:
        with _failing_as(f"the pool {one.name}"), time_limit(one, "other_timeout"):
            printed[one.name] = run_command(one, "status")
    reports = [pool_admin.report_on(one) for one in chosen]
    if as_json:
        console.print_json({"pools": reports, "status": printed})
        return
    _print_pools(reports)
    for name in filter(printed.get, printed):
        console.say(f"\n{name}:\n{console.indented(printed[name].rstrip(), '  ')}")


@buffer.command()
@pool_option
@click.option("-n", "--dry-run", is_flag=True, help="List what would be freed.")
@folder_option
@json_option
def gc(pool: str | None, dry_run: bool, as_json: bool) -> int:
    """Free the buffers that runs which have gone left behind.

    Only what Jobyard made is freed, and nothing that may be the only copy of a result.
    """
    found = {one.name: upkeep.sweep(one, dry_run=dry_run) for one in _chosen(pool)}
    freed = [(name, one) for name in found for one in found[name].freed]
    kept = [(name, *pair) for name in found for pair in found[name].kept]
    foreign = [path for one in found.values() for path in one.foreign]
    problems = [text for one in found.values() for text in one.problems]
    if as_json:
        console.print_json(
            {
                "freed": [{"pool": n, "name": e.name or e.key, "size": e.size} for n, e in freed],
                "kept": [{"pool": n, "name": e.name or e.key, "reason": r} for n, e, r in kept],
                "foreign": foreign,
                "errors": problems,
            }
        )
        return int(bool(problems))
    for _, entry, reason in kept:
        console.say(f"Kept {entry.key} of {entry.title}: {reason}.")
    for path in foreign:
        console.say(f"Kept {path}: Jobyard did not make it.")
    for text in problems:
        console.error(text)
    size = format_size(sum(entry.size for _, entry in freed))
    console.say(f"{'Would free' if dry_run else 'Freed'} {count(len(freed), 'buffer')} ({size}).")
    return int(bool(problems))


def _bookings_on_nodes() -> list[NodeBuffer]:
    from jobyard.queries.view import StateView

    with StateView.open() as view:
        attempts = view.store.read("attempts", Attempt, "WHERE instr(record, ?)", b'"node_buffer"')
        return [a.outcome.node_buffer for a in attempts if a.outcome and a.outcome.node_buffer]


def _chosen(name: str | None) -> list[Pool]:
    defined = read_pools()
    return [choose_pool(defined, name)] if name or not defined else list(defined.values())


def _find(name: str, pool: str | None) -> tuple[Pool, BufferReport]:
    """Find a buffer by its name, or by its job in this folder."""
    every = [(one, report) for one in _chosen(pool) for report in pool_admin.report_on(one).buffers]
    found = [pair for pair in every if pair[1].name == name] or [
        pair for pair in every if (pair[1].job, pair[1].folder) == (name, os.getcwd())
    ]
    if not found:
        names = [report.name for _, report in every]
        remedy = suggest(name, names) if names else "There are none."
        raise JobyardError(f"there is no buffer '{name}'", remedy)
    if len({one.name for one, _ in found}) > 1:
        raise JobyardError(f"several pools have a buffer '{name}'", "Choose one with --pool.")
    return found[-1]


def _print_pools(reports: list[PoolReport]) -> None:
    rows = (
        [
            one.name + " (default)" * one.default,
            *map(
                format_size, (one.total, one.booked, one.written, one.used, one.unusable, one.free)
            ),
            (one.error or one.path) + " (node-local)" * one.node_local,
        ]
        for one in reports
    )
    header = ["pool", "total", "booked", "written", "used", "unusable", "free", "path"]
    console.print_table(header, rows, " rrrrrr")
    for one in filter(lambda report: report.set_by, reports):
        console.say(f"The capacity and limits of {one.name} are set by {one.set_by}.")


def _written(found: BufferReport) -> str:
    if found.written is None:
        return "?"
    return format_size(found.written) + " (overrun)" * (found.written > found.size)


def _state(found: BufferReport) -> str:
    share = f" {(found.copied or 0) / found.to_copy:.0%}" if found.to_copy else ""
    return found.state.replace("_", " ") + share


def _show_progress(copied: int, total: int) -> None:
    if total and sys.stderr.isatty():
        text = f"{format_size(copied)} of {format_size(total)}" if copied < total else ""
        print(f"\r{text:24}\r", end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _failing_as(what: str) -> Iterator[None]:
    try:
        yield
    except JobyardError as error:
        if error.remedy:
            raise
        raise JobyardError(f"{what}: {error.problem}") from None
    except FAILURES as error:
        raise JobyardError(f"{what}: {message_of(error)}") from None
