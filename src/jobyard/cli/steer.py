"""`jobyard hold`, `release` and `cancel`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import click

from jobyard.cli import console
from jobyard.cli.common import complete_jobs, folder_option
from jobyard.cli.progress import Lines
from jobyard.control.choosing import choose_records
from jobyard.control.requests import Request
from jobyard.control.steering import deliver
from jobyard.control.view import View
from jobyard.formats.resource_settings import read_resources
from jobyard.formats.text import check_name
from jobyard.model.errors import JobyardError, abridge, count
from jobyard.model.records import IN_FLIGHT, State

F = TypeVar("F", bound=Callable[..., Any])
_PAST = {"hold": "held", "release": "released", "cancel": "cancelled"}
_APPLIES_TO = {
    "hold": IN_FLIGHT | {State.WAITING},
    "release": frozenset({State.HELD}),
    "cancel": IN_FLIGHT | {State.WAITING, State.HELD},
}


def _choosing(command: F) -> F:
    for decorate in (
        click.option("--reason", metavar="TEXT", help="Shown by status and why, and in notices."),
        click.option("--all", "every", is_flag=True, help="Every job that it can apply to."),
        folder_option,
        click.argument("names", nargs=-1, metavar="[JOB]...", shell_complete=complete_jobs),
    ):
        command = decorate(command)
    return command


@click.command()
@_choosing
def hold(**given: Any) -> int:
    """Set jobs aside until they are released. A running one is stopped.

    A JOB is an id, a rule, a pattern with * and ?, or an output.
    """
    return _request("hold", **given)


@click.command()
@_choosing
@click.option("--cores", metavar="N", help="From now on, run them with this many cores.")
@click.option("--memory", metavar="SIZE", help="With this much memory.")
@click.option("--gpus", metavar="N", help="With this many GPUs.")
@click.option("--time", metavar="TIME", help="With this time limit.")
def release(**given: Any) -> int:
    """Let held jobs go on, with fresh retries.

    A JOB is an id, a rule, a pattern with * and ?, or an output.
    """
    typed = {name: given.pop(name) for name in ("cores", "memory", "gpus", "time")}
    resources = read_resources(typed)
    changes = {name: getattr(resources, name) for name, text in typed.items() if text is not None}
    return _request("release", changes=changes, **given)


@click.command()
@_choosing
@click.option("--assume-dead", is_flag=True, help="Do not wait for word from their machine.")
def cancel(**given: Any) -> int:
    """Stop jobs, and take them out of this run.

    A JOB is an id, a rule, a pattern with * and ?, or an output.
    """
    return _request("cancel", **given)


def _request(
    action: Literal["hold", "release", "cancel"],
    names: tuple[str, ...],
    every: bool,
    reason: str | None,
    **details: Any,
) -> int:
    if every == bool(names):
        raise click.UsageError(f"Name the jobs to {action}, or give --all.")
    with View.open() as view:
        records = view.records()
        chosen = (
            [r for r in records if r.planned]
            if every
            else choose_records(names, records, view.open_attempts())
        )
    # A job that is being stopped counts as being where it is going.
    states = {r.id: (State.RUNNING if r.id in view.unjudged else r.state, r.intent) for r in chosen}
    jobs = [job for job, both in states.items() if not _APPLIES_TO[action].isdisjoint(both)]
    if not jobs:
        others = abridge(f"{record.id} is {record.state}" for record in chosen if names)
        console.say(f"Nothing to {action}{f': {others}' * bool(others)}.")
        return 0
    past = _PAST[action]
    request = Request(action, jobs, check_name(reason or f"{past} by the user"), **details)
    try:
        taken = deliver(request, view.run, Lines(quiet=True))
    except PermissionError as error:
        raise JobyardError(f"cannot write {error.filename}", "Only the run's owner can.") from None
    if not taken:
        console.warn("The controller has not answered. The request stays until one takes it.")
        return 1
    console.say(f"{past.capitalize()} {count(len(jobs), 'job')}: {abridge(jobs)}.")
    if action == "release" and not view.controller:
        console.say("No controller is running; `jobyard run` starts them.")
    return 0
