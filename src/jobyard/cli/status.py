"""`jobyard status`."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from functools import partial
from typing import Final

import click

from jobyard.cli import console
from jobyard.cli.common import complete_jobs, folder_option, json_option
from jobyard.cli.naming import taking_files
from jobyard.model.errors import count
from jobyard.model.layout import CONTROLLER_JOBS
from jobyard.model.records import IN_FLIGHT, State
from jobyard.plan.choosing import choose
from jobyard.queries.runs import RunStatus
from jobyard.queries.troubles import each_kind_first
from jobyard.queries.view import JobLinks, JobStatus, StateView
from jobyard.queries.waits import next_step
from jobyard.system import fresh

_MOST_RULES: Final = 40
_MOST_JOBS: Final = 20
_NOTABLE: Final = (State.FAILED, State.HELD, State.RUNNING, State.QUEUED, State.CANCELLED)


@click.command()
@click.argument("names", nargs=-1, metavar="[JOB]...", shell_complete=complete_jobs)
@folder_option
@click.option("-a", "--all", "every", is_flag=True, help="List every job.")
@click.option("--everywhere", is_flag=True, help="List your active projects, in any folder.")
@json_option
def status(names: tuple[str, ...], every: bool, everywhere: bool, as_json: bool) -> None:
    """Show the jobs of the latest run, and of all that are going on.

    A JOB is an id, a rule, a pattern with * and ?, or an output.
    """
    if everywhere:
        if names or every:
            raise click.UsageError("--everywhere lists projects. For the jobs of one, use -C DIR.")
        _print_projects(as_json)
        return
    with StateView.open() as view:
        jobs = view.statuses()
        if names:
            pick = partial(choose, jobs=jobs, names=lambda job: (job.id, job.rule))
            jobs = taking_files(view, names, pick)
        runs = view.runs
        tally = Counter([job.state for job in jobs])
        links = view.planned(JobLinks) if tally[State.HELD] and not names and not as_json else []
    for text in view.notices:
        console.warn(text)
    counts = dict.fromkeys(State, 0) | tally
    if as_json:
        controller = view.controller and {"host": view.controller.host, "pid": view.controller.pid}
        live = runs.statuses((job.run, job.state) for job in jobs)
        owners = {n: run.number if (run := runs.of(n)) else 0 for n in {job.run for job in jobs}}
        for job in jobs:
            job.run = owners[job.run]
        console.print_json({"counts": counts, "controller": controller, "runs": live, "jobs": jobs})
    elif not view.run and not jobs:
        console.say("Nothing has run in this folder. Start with `jobyard run`.")
    else:
        if any(run.client for run in runs.live) and not names:
            _print_runs(runs.statuses((job.run, job.state) for job in jobs))
        _print_rules(jobs, counts)
        _print_jobs(jobs, everything=every or bool(names))
        states = console.describe_counts(reversed(counts.items()))
        words = [count(len(jobs), "job") + f": {states}" * bool(states) + "."]
        if holder := view.controller:
            words.append(f"The controller is process {holder.pid} on {holder.host}.")
        if not holder and (queued := _queued_controller()):
            words.append(f"No controller is running; {queued} is to go on with the run.")
        elif not names or not tally[State.HELD]:
            words.append(next_step(tally, links, runs))
        console.say(" ".join(words).strip())


def _queued_controller() -> str:
    """Name the batch job in which a controller is to start, if there is one."""
    if not fresh.exists(f"{CONTROLLER_JOBS}{os.geteuid()}"):
        return ""
    from jobyard.sites.controller_job import ControllerJob

    job = ControllerJob.read()
    return f"job {job.next_ticket.native_id} on {job.site}" if job and job.next_ticket else ""


def _print_projects(as_json: bool) -> None:
    from jobyard.queries.projects import project_statuses

    projects = project_statuses()
    if as_json:
        console.print_json({"projects": projects})
    elif not projects:
        console.say("You have no active project.")
    else:
        rows = (
            [
                one.folder,
                "process {pid} on {host}".format(**one.controller) if one.controller else "none",
                one.problem or console.describe_counts(reversed(one.counts.items())),
            ]
            for one in projects
        )
        console.print_table(["project", "controller", "jobs"], rows)


def _print_runs(runs: list[RunStatus]) -> None:
    rows = (
        [run.number, console.describe_counts(reversed(run.counts.items())), run.command]
        for run in runs[:_MOST_JOBS]
    )
    console.print_table(["run", "jobs", "command"], rows, "r")
    more = len(runs) - _MOST_JOBS
    console.say(f"... and {more:,} more; --json lists every run.\n" if more > 0 else "")


def _print_rules(jobs: list[JobStatus], counts: dict[State, int]) -> None:
    by_rule: dict[str, Counter[State]] = defaultdict(Counter)
    for (rule, state), number in Counter([(job.rule, job.state) for job in jobs]).items():
        by_rule[rule][state] = number
    if 0 < len(by_rule) <= _MOST_RULES:
        states = [state for state, number in counts.items() if number]
        rows = (
            [rule, *(f"{n[s]:,}" if n[s] else "" for s in states)] for rule, n in by_rule.items()
        )
        console.print_table(["rule", *states], rows, " " + "r" * len(states))
        console.say()


def _print_jobs(jobs: list[JobStatus], *, everything: bool) -> None:
    shown = jobs
    if not everything:
        jobs = [job for job in jobs if job.state in _NOTABLE]
        shown = each_kind_first(jobs, _MOST_JOBS) + [job for job in jobs if job.state in IN_FLIGHT]
        shown = sorted(shown, key=lambda job: _NOTABLE.index(job.state))[:_MOST_JOBS]
    if shown:
        columns = ["job", "state", "attempts", "node", "reason"]
        rows = [[j.id, j.state, j.attempts, j.node or "", j.reason] for j in shown]
        if any(job.native_id for job in shown):
            columns.insert(-1, "native id")
            for row, job in zip(rows, shown, strict=True):
                row.insert(-1, job.native_id or "")
        console.print_table(columns, rows, "  r")
        more = len(jobs) - len(shown)
        console.say(f"... and {more:,} more; --all lists every job.\n" if more else "")
