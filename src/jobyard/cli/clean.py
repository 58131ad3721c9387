"""`jobyard clean`."""

from __future__ import annotations

import contextlib
import os

import click
from msgspec import structs

from jobyard.cli import console
from jobyard.cli.common import complete_jobs, folder_option
from jobyard.model.errors import JobyardError, abridge, count
from jobyard.model.event import Notice
from jobyard.model.files import STATE_FOLDER
from jobyard.model.records import JobRecord
from jobyard.model.units import format_size
from jobyard.plan.choosing import choose_records
from jobyard.queries import clean as find
from jobyard.queries.view import StateView
from jobyard.store.lease import Lease
from jobyard.store.store import Store
from jobyard.system.files import remove, space_taken


@click.command(short_help="Delete partial outputs, or the outputs of given jobs.")
@click.argument("names", nargs=-1, metavar="[JOB]...", shell_complete=complete_jobs)
@folder_option
@click.option("--outputs", is_flag=True, help="Also the outputs of every job.")
@click.option("--logs", is_flag=True, help="Also the logs of workers that have ended.")
@click.option("--checkpoints", is_flag=True, help="Also the saved state of unfinished jobs.")
@click.option("--notices", is_flag=True, help="Also notices that could not be delivered.")
@click.option("-n", "--dry-run", is_flag=True, help="List what would be deleted.")
def clean(
    names: tuple[str, ...],
    outputs: bool,
    logs: bool,
    checkpoints: bool,
    notices: bool,
    dry_run: bool,
) -> None:
    """Delete the partial outputs of failed attempts; or, given jobs, their outputs.

    Only what Jobyard made is deleted: never an adopted, edited or protected file.
    """
    if not os.path.isdir(STATE_FOLDER):
        console.say("Nothing to delete: nothing has run in this folder.")
        return
    with contextlib.ExitStack() as stack:
        lease = None
        if (names or outputs or checkpoints or notices) and not dry_run:
            lease = Lease.acquire(console.warn)  # a run may need these
            stack.callback(lease.release)
        view = stack.enter_context(StateView.open())
        if lease and (running := view.open_attempts()):
            problem = f"jobs are still running: {abridge(running)}"
            raise JobyardError(problem, "Let them end, or use `jobyard cancel --all`.")
        paths = [] if names else find.leftovers()
        paths += find.logs_of(view.allocations().values()) if logs else []
        paths += find.checkpoints() if checkpoints else []
        stored = {}
        if names or outputs:
            records = view.records()
            records = choose_records(names, records, exact=True) if names else records
            made, spared = find.outputs_of(records)
            paths += made
            stored = find.stored_outputs_of(records)
            if lease:
                _note_cleaned(lease, {*made, *stored})
            if spared:
                console.warn(f"Kept as adopted, edited or protected: {abridge(spared)}.")
            if unseen := find.behind_stand_ins(records):
                console.warn(f"Kept, as updated in place or in storage: {abridge(unseen)}.")
            if urls := find.urls_of(records):
                console.warn(f"Kept, as clean deletes no URL: {abridge(urls)}.")
        if paths or stored:
            _delete(paths, stored, dry_run)
        elif not notices:
            hint = " Outputs go only with --outputs, or when jobs are named."
            console.say("Nothing to delete." + hint * (not names and not outputs))
        if notices and lease:
            console.say(f"Dropped {count(_drop_notices(lease), 'notice')}.")


def _delete(paths: list[str], stored: dict[str, int], dry_run: bool) -> None:
    size = format_size(sum(map(space_taken, paths)) + sum(stored.values()))
    for path in [*paths, *stored] if dry_run else paths:
        console.say(path) if dry_run else remove(path)
    if stored and not dry_run:
        from jobyard.transfer.storage import remove_files

        remove_files(stored)
    items = count(len(paths) + len(stored), "item")
    console.say(f"{'Would delete' if dry_run else 'Deleted'} {items} ({size}).")


def _note_cleaned(lease: Lease, places: set[str]) -> None:
    """Record that these outputs are gone on purpose, so that they are made only when needed."""
    with contextlib.closing(Store.open(lease)) as store:
        for record in list(store.read("jobs", JobRecord)):
            if result := record.result:
                going = [one.path for one in result.outputs if {one.path, one.url} & places]
                if going:
                    cleaned = tuple(dict.fromkeys([*result.cleaned, *going]))
                    record.result = structs.replace(result, cleaned=cleaned)
                    store.save_job(record)
        store.commit()


def _drop_notices(lease: Lease) -> int:
    with contextlib.closing(Store.open(lease)) as store:
        numbers = [notice.number for notice in store.read("outbox", Notice)]
        store.delete_notices(numbers)
        store.commit()
    return len(numbers)
