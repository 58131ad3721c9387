"""`jobyard hold`, `release` and `cancel`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

from jobyard.cli import console
from jobyard.cli.common import complete_jobs, folder_option
from jobyard.cli.naming import taking_files
from jobyard.cli.progress import Lines
from jobyard.control import steering
from jobyard.control.requests import Action, Request
from jobyard.model.errors import abridge, count
from jobyard.plan.choosing import choose_records
from jobyard.queries.view import StateView
from jobyard.queries.waits import check_release

F = TypeVar("F", bound=Callable[..., Any])


def _job_options(command: F) -> F:
    for decorate in (
        click.option("--reason", metavar="TEXT", help="Shown by status and why, and in notices."),
        click.option("--all", "every", is_flag=True, help="Every job that it can apply to."),
        folder_option,
        click.argument("names", nargs=-1, metavar="[JOB]...", shell_complete=complete_jobs),
    ):
        command = decorate(command)
    return command


@click.command()
@_job_options
def hold(**given: Any) -> int:
    """Set jobs aside until they are released. A running one is stopped.

    A JOB is an id, a rule, a pattern with * and ?, or an output.
    """
    return _request("hold", **given)


@click.command()
@_job_options
@click.option("--cores", metavar="N", help="From now on, run them with this many cores.")
@click.option("--memory", metavar="SIZE", help="With this much memory.")
@click.option("--gpus", metavar="N", help="With this many GPUs.")
@click.option("--time", metavar="TIME", help="With this time limit.")
def release(**given: Any) -> int:
    """Let held jobs go on, with fresh retries.

    A JOB is an id, a rule, a pattern with * and ?, or an output.
    """
    typed = {name: given.pop(name) for name in ("cores", "memory", "gpus", "time")}
    return _request("release", changes=steering.read_changes(typed), **given)


@click.command()
@_job_options
@click.option("--assume-dead", is_flag=True, help="Do not wait for word from their machine.")
def cancel(**given: Any) -> int:
    """Stop jobs, and take them out of this run.

    A JOB is an id, a rule, a pattern with * and ?, or an output.
    """
    return _request("cancel", **given)


def _request(
    action: Action,
    names: tuple[str, ...],
    every: bool,
    reason: str | None,
    **details: Any,
) -> int:
    if every == bool(names):
        raise click.UsageError(f"Name the jobs to {action}, or give --all.")
    with StateView.open() as view:
        runs = view.runs
        records, running = view.records(), view.open_attempts()
        chosen = (
            [r for r in records if r.planned]
            if every
            else taking_files(view, names, lambda words: choose_records(words, records, running))
        )
    jobs = steering.applicable(action, chosen, view.unjudged)
    if action == "cancel" and every and not view.controller:  # one that runs ends its own job
        from jobyard.control.controller_job import cancel_controller_job

        cancel_controller_job()
    if not jobs:
        others = abridge(f"{record.id} is {record.state}" for record in chosen if names)
        console.say(f"Nothing to {action}{f': {others}' * bool(others)}.")
        return 0
    past, hint = steering.PAST[action], ""
    if action == "release":
        held = map({record.id: record for record in chosen}.__getitem__, jobs)
        hint = check_release(held, details["changes"], runs)
    request = Request(action, jobs, steering.reason_for(action, reason), **details)
    if not steering.deliver(request, view.run, Lines(quiet=True)):
        console.warn("The controller has not answered. The request stays until one takes it.")
        return 1
    console.say(f"{past.capitalize()} {count(len(jobs), 'job')}: {abridge(jobs)}.")
    if hint:
        console.say(hint)
    return 0
