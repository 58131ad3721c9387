"""`jobyard wait` and `jobyard serve`."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from typing import Final

import click

from jobyard.cli import console
from jobyard.cli.common import complete_jobs, folder_option
from jobyard.cli.progress import Lines
from jobyard.cli.summary import print_troubled
from jobyard.control.queue.client import HEARTBEAT, start_controller
from jobyard.model.errors import JobyardError, abridge, count
from jobyard.model.layout import CONTROLLER_LOG, QUEUE
from jobyard.model.records import FINAL, IN_FLIGHT, JobRecord, Run, RunKind, State
from jobyard.plan.choosing import choose_records
from jobyard.queries.view import JobLinks, JobStatus, StateView
from jobyard.queries.waits import blocked_rows
from jobyard.store.logs import tail_of_file
from jobyard.store.queue_files import ClientFiles, client_numbers
from jobyard.system.claim import heartbeat, read_owner
from jobyard.system.files import write_whole

_QUICKEST: Final = 0.1  # seconds between looks
_SLOWEST: Final = 5.0
_WAITED: Final = f"{QUEUE}/waited"  # the latest run that `wait` has reported, then unfinished ones
_TROUBLE: Final = (State.FAILED, State.HELD)


@click.command()
@click.argument("names", nargs=-1, metavar="[JOB]...", shell_complete=complete_jobs)
@folder_option
@click.option("-q", "--quiet", is_flag=True, help="Print only what goes wrong.")
def wait(names: tuple[str, ...], quiet: bool) -> int:
    """Wait for jobs to end, and exit with 0 only if all are done.

    A JOB is an id, a rule, a pattern with * and ?, or an output. With none, wait for all.
    """
    from jobyard.queries.unattended import Lookout

    began, controller, lookout = time.time(), None, Lookout()
    while True:
        asked = time.time()
        clients = {number for number in client_numbers() if ClientFiles(number).is_ours()}
        # One that has come and gone has done all that can be done without a person.
        is_served = not clients or (controller is not None and controller.poll() == 0)
        is_expected = lookout.expects_controller()  # before the view, as its job may end meanwhile
        with StateView.open() as view:
            unread = clients - {run.client for run in view.runs.all.values()}
            is_stuck = is_served and not view.controller and not any(map(_is_there, unread))
            if is_stuck or not unread or _are_submitted(names, view):
                jobs = _chosen(view, names)
                is_out = any(job.state in IN_FLIGHT for job in jobs)
                if is_expected:
                    is_out |= any(j.state is State.WAITING or j.id in view.unjudged for j in jobs)
                elif is_out and is_stuck:
                    is_out = not _are_stranded(jobs, lookout.stranded(view))
                may_grow = not names and any(r.kind is not RunKind.SUBMIT for r in view.runs.live)
                if not is_out and (is_stuck or not (may_grow or _may_start(jobs, view))):
                    failed = [] if names else _failed_runs(view, began)
                    if not names:
                        _note_reported(jobs, view)
                    return _report(jobs, failed, view, quiet=quiet)
        if controller and view.controller and view.controller.pid != controller.pid:
            controller = None
        elif controller and controller.poll():
            if controller.returncode > 0:
                raise JobyardError(f"the controller has failed:\n{tail_of_file(CONTROLLER_LOG)}")
            controller = None  # it was killed
        if not view.controller and not is_served:
            controller = controller or start_controller()
        now = time.time()
        time.sleep(max(_QUICKEST, min(5 * (now - asked), 60), min(_SLOWEST, (now - began) / 20)))


def _is_there(client: int) -> bool:
    """Whether a client that no controller serves still lives, and so will get one."""
    return time.time() - heartbeat(ClientFiles(client).requests) < 3 * HEARTBEAT


def _are_stranded(jobs: list[JobRecord], reasons: dict[str, str]) -> bool:
    """Whether all of these that are out have a reason to wait no longer. If so, say it."""
    out = [job.id for job in jobs if job.state in IN_FLIGHT]
    if are_all := all(name in reasons for name in out):
        named = abridge(f"{name} ({reasons[name]})" for name in out)
        console.warn(f"No result: {named}. `jobyard run` with the same site goes on from here.")
    return are_all


def _are_submitted(names: tuple[str, ...], view: StateView) -> bool:
    """Whether these all name submitted jobs, to which no later client can add."""
    runs = {run.number for run in view.runs.all.values() if run.kind is RunKind.SUBMIT}
    jobs = view.store.read("jobs", JobStatus) if names and runs else ()
    known = {name for job in jobs if job.run in runs for name in (job.id, job.rule)}
    return bool(names) and known.issuperset(names)


def _chosen(view: StateView, names: tuple[str, ...]) -> list[JobRecord]:
    records = view.records()
    if names:
        return choose_records(names, records, view.open_attempts())
    runs, note = view.runs.all, read_owner(_WAITED).split()
    last, *unfinished = [int(word) for word in note if word.isdecimal()] or [0]
    last = last if last < max(runs, default=0) else 0
    reported = {number for number, run in runs.items() if number <= last and run.is_durable}
    reported.difference_update(unfinished)
    return [
        one for one in records if one.planned and not (one.run in reported and one.state in FINAL)
    ]


def _note_reported(jobs: list[JobRecord], view: StateView) -> None:
    """Have the next `wait` leave out the submissions so far, except those that may yet fail."""
    unfinished = {job.run for job in jobs if job.state not in FINAL}
    numbers = max(view.runs.all, default=0), *unfinished
    with contextlib.suppress(OSError):
        write_whole(_WAITED, " ".join(map(str, numbers)).encode())


def _may_start(jobs: list[JobRecord], view: StateView) -> bool:
    """Whether any of these is waiting, and can start without a person's help."""
    if not (waiting := [job for job in jobs if job.state is State.WAITING]):
        return False
    live, runs = {run.number for run in view.runs.live}, view.runs
    if not (going := [job for job in waiting if (run := runs.of(job.run)) and run.number in live]):
        return False
    if not all(job.parents and (run := runs.of(job.run)) and run.is_durable for job in going):
        return True
    links = list(view.store.read("jobs", JobLinks))
    return not blocked_rows(links, [State.HELD]).issuperset(job.row for job in going)


def _failed_runs(view: StateView, since: float) -> list[Run]:
    """Find the workflows that failed, among the latest runs that overlap or have come `since`.

    Their jobs may not show it: a later run may have their ids, or a hook may have failed.
    """
    latest: list[Run] = []
    busy_until = 0.0
    for run in view.runs.all.values():
        if busy_until < run.started < since:
            latest = []
        busy_until = max(busy_until, run.ended or run.started)
        if run.is_workflow:
            latest = [one for one in latest if not one.source.is_like(run.source)]
            latest += [run] * bool(run.exit_status)
    return latest


def _report(jobs: list[JobRecord], failed: list[Run], view: StateView, *, quiet: bool) -> int:
    counts = Counter(job.state for job in jobs)
    if counts[State.DONE] == len(jobs) and not failed:
        if not quiet:
            console.say(f"{count(len(jobs), 'job')} done.")
        return 0
    print_troubled([(job, view.last_attempt(job)) for job in jobs if job.state in _TROUBLE])
    for state in State.CANCELLED, State.WAITING:
        if left := [
            f"{job.id} ({job.reason})" if job.reason else job.id
            for job in jobs
            if job.state is state
        ]:
            console.warn(f"{state.capitalize()}: {abridge(left)}.")
    for run in failed:
        console.warn(f"Run {run.number} (`{run.command}`) has exited with {run.exit_status}.")
    tally = console.describe_counts((state, counts[state]) for state in reversed(State))
    console.warn(f"{count(len(jobs), 'job')}: {tally}.")
    return 1


@click.command()
@folder_option
def serve() -> None:
    """Run what is queued in this folder. Clients start this by themselves."""
    from jobyard.control.queue.background import serve as serve_queue

    serve_queue(Lines(quiet=True))
