"""See to the files that are left when an attempt has ended. Every step is safe to repeat."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Callable

import msgspec

from jobyard.control.checkpoints import drop_checkpoint
from jobyard.model.accounting import Account, account
from jobyard.model.errors import JobyardError, abridge
from jobyard.model.files import TEMP, is_url, mirrored
from jobyard.model.layout import ASIDE
from jobyard.model.order import Executable, Order
from jobyard.model.outcome import Cause
from jobyard.model.records import FINAL, Attempt, State
from jobyard.schedule.task import Moved
from jobyard.store.lease import without_gate
from jobyard.store.logs import read_log_ends
from jobyard.store.store import Store
from jobyard.system import atomic, fresh
from jobyard.system.files import remove, remove_at_once, rename_beside, write_whole
from jobyard.system.names import lies_behind_link
from jobyard.system.observe import catalogue
from jobyard.worker import outputs


def clean_up_attempt(attempt: Attempt, gated: Callable[[str], str], drops_temporary: bool) -> None:
    """Set a failed attempt's outputs aside, write the job's record and drop its checkpoint.

    The names are gated, because under another controller these files may be a later attempt's.
    """
    order = attempt.order
    fresh.refresh(*order.files, *filter(None, [order.conditions.checkpoint_folder]))
    if attempt.verdict is not State.DONE and attempt.started is not None:
        if order.logs:
            attempt.log_ends = read_log_ends(order.logs)
        for path, mark in zip(order.outputs, order.marks, strict=False):
            if drops_temporary and mark & TEMP and not lies_behind_link(path, order.outputs):
                remove(gated(path))
        if attempt.verdict is State.WAITING or not order.on_exit.keeps_incomplete:
            _set_aside(attempt, gated)
    if order.on_exit.record_file and attempt.verdict in FINAL:
        _write_record(order.on_exit.record_file, account(attempt), gated)
    if order.conditions.checkpoint_folder and attempt.verdict is State.DONE:
        drop_checkpoint(order.conditions.checkpoint_folder, gated)


def delete_temporary(path: str, store: Store, notice: Callable[[str], None]) -> bool:
    """Delete a temporary file, folder or URL. False, with a notice, if that fails."""
    try:
        if is_url(path):
            from jobyard.transfer.urls import remove_url

            store.check_lease()  # a successor may have made it again
            catalogue().forget(path)
            remove_url(path)
        else:
            remove_at_once(store.gated(path))
    except (OSError, JobyardError) as error:
        words = getattr(error, "strerror", None) or getattr(error, "problem", error)
        notice(f"Could not delete the temporary {path}: {words}.")
        return False
    store.check_lease()  # or the gate was shut, and the file is still there
    return True


def record_without_attempt(
    move: Moved, run: int, gated: Callable[[str], str], notice: Callable[[str], None]
) -> None:
    """Write the record of a job that was cancelled or refused while it was waiting or held."""
    if move.state not in (State.FAILED, State.CANCELLED):
        return
    task, record = move.task, move.task.record
    order = Order(0, record.id, record.rule, record.attempts, Executable(), task.resources)
    final = account(Attempt(order, "", run, verdict=move.state))
    final.detail = move.reason
    if record.cause is Cause.MISSED_START:
        final.cause = record.cause
    elif move.state is State.CANCELLED:
        final.cause = Cause.CANCELLED
    try:
        _write_record(record.record_file, final, gated)
    except OSError as error:
        notice(f"Could not write the record of {record.id}: {without_gate(error)}")


def _write_record(path: str, final: Account, gated: Callable[[str], str]) -> None:
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    write_whole(gated(path), msgspec.json.format(msgspec.json.encode(final)) + b"\n")


def _set_aside(attempt: Attempt, gated: Callable[[str], str]) -> None:
    folder = f"{ASIDE}/{attempt.order.token}"
    beside: list[str] = []  # on another file system, with only a link in `folder`
    is_used = os.path.isdir(folder)
    for path in attempt.order.pipes:
        outputs.remove_pipe(gated(path))
    for path in *attempt.order.files, *attempt.order.pipes:  # a file may have replaced a pipe
        if not os.path.lexists(path) or lies_behind_link(path, attempt.order.outputs):
            continue
        if outputs.is_only_logs(path, attempt.order.logs):
            continue
        destination = os.path.join(folder, mirrored(path))
        os.makedirs(os.path.dirname(destination), exist_ok=True)
        remove(gated(destination))
        try:
            atomic.rename(source := gated(path), destination)
            is_used = True
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.EACCES):
                raise
            suffix = rename_beside(source, "failed").removeprefix(source)
            os.symlink(os.path.abspath(path + suffix), destination)
            beside.append(path + suffix)
    for path in attempt.order.logs:  # those that were in an output folder
        if not os.path.lexists(path) and os.path.isfile(moved := f"{folder}/{mirrored(path)}"):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            shutil.copy2(moved, gated(path))
    if places := [folder] * is_used + beside:
        attempt.aside = abridge(places)
