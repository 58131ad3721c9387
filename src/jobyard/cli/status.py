"""`jobyard status`."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Final

import click

from jobyard.cli import console
from jobyard.cli.common import complete_jobs, folder_option, json_option
from jobyard.control.queries.choosing import choose
from jobyard.control.queries.view import JobStatus, View
from jobyard.model.errors import count
from jobyard.model.records import IN_FLIGHT, State

_MOST_RULES: Final = 40
_MOST_JOBS: Final = 20
_NOTABLE: Final = (State.FAILED, State.HELD, State.RUNNING, State.QUEUED, State.CANCELLED)


@click.command()
@click.argument("names", nargs=-1, metavar="[JOB]...", shell_complete=complete_jobs)
@folder_option
@click.option("-a", "--all", "every", is_flag=True, help="List every job.")
@json_option
def status(names: tuple[str, ...], every: bool, as_json: bool) -> None:
    """Show the jobs of the latest run.

    A JOB is an id, a rule, or a pattern with * and ?.
    """
    with View.open() as view:
        jobs = view.statuses()
    for text in view.notices:
        console.warn(text)
    if names:
        jobs = choose(names, jobs, lambda job: (job.id, job.rule))
    counts = dict.fromkeys(State, 0) | Counter([job.state for job in jobs])
    if as_json:
        controller = view.controller and {"host": view.controller.host, "pid": view.controller.pid}
        console.print_json({"counts": counts, "controller": controller, "jobs": jobs})
    elif not view.run and not jobs:
        console.say("Nothing has run in this folder. Start with `jobyard run`.")
    else:
        _print_rules(jobs, counts)
        _print_jobs(jobs, everything=every or bool(names))
        tally = console.describe_counts(reversed(counts.items()))
        total = count(len(jobs), "job") + f": {tally}" * bool(tally)
        console.say(f"{total}. {_controller(view, counts)}".strip())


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
    if not everything:
        jobs = [job for job in jobs if job.state in _NOTABLE]
        jobs.sort(key=lambda job: _NOTABLE.index(job.state))
    shown = jobs if everything else jobs[:_MOST_JOBS]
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


def _controller(view: View, counts: dict[State, int]) -> str:
    if view.controller:
        return f"The controller is process {view.controller.pid} on {view.controller.host}."
    if any(counts[state] for state in IN_FLIGHT):
        return "No controller is running; `jobyard run` adopts the jobs that are under way."
    return "No controller is running; `jobyard run` goes on." if counts[State.WAITING] else ""
