"""The files to see to when an attempt has ended. Every step is safe to repeat."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable

import msgspec

from jobyard.control.queries.accounting import Account, account
from jobyard.model.errors import JobyardError
from jobyard.model.files import STREAMED, TEMP, FileState, is_url, mirrored
from jobyard.model.layout import ASIDE
from jobyard.model.messages import Order
from jobyard.model.outcome import Cause
from jobyard.model.records import FINAL, Attempt, State
from jobyard.schedule.task import Moved
from jobyard.store.lease import without_gate
from jobyard.worker import outputs
from jobyard.worker.observe import catalogue, measure, observe


def are_visible(made: tuple[FileState, ...]) -> bool:
    """Whether this machine sees what a job wrote on another."""
    files = (state for state in made if not state.digest.startswith(STREAMED))
    return all(is_url(one.path) or (measure(one.path) or (-1,))[0] == one.size for one in files)


def sent_from_buffer(order: Order) -> list[FileState]:
    """Its outputs that are URLs, as far as their store shows them."""
    found = []
    for url in filter(is_url, order.outputs):
        catalogue().forget(url)
        with contextlib.suppress(JobyardError):
            found.append(observe(url))
    return list(filter(None, found))


def tidy(attempt: Attempt, gated: Callable[[str], str], *, drops_temporary: bool = False) -> None:
    """By gated names, because under another controller these files may be a later attempt's."""
    order = attempt.order
    if attempt.verdict is not State.DONE and attempt.started is not None:
        for path, mark in zip(order.outputs, order.marks, strict=False):
            if drops_temporary and mark & TEMP:
                outputs.remove(gated(path))
        _set_aside(attempt, gated)
    if order.record_file and attempt.verdict in FINAL:
        _write_record(order.record_file, account(attempt), gated)
    if order.checkpoint_folder and attempt.verdict is State.DONE:
        outputs.remove(gated(os.path.dirname(order.checkpoint_folder)))


def record_without_attempt(
    move: Moved, run: int, gated: Callable[[str], str], notice: Callable[[str], None]
) -> None:
    """Write the record of a job that was cancelled or refused while it was waiting or held."""
    if move.state not in (State.FAILED, State.CANCELLED):
        return
    task, record = move.task, move.task.record
    order = Order(0, record.id, record.rule, record.attempts, "", task.resources)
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
    outputs.write_whole(gated(path), msgspec.json.format(msgspec.json.encode(final)) + b"\n")


def _set_aside(attempt: Attempt, gated: Callable[[str], str]) -> None:
    folder = f"{ASIDE}/{attempt.order.token}"
    for path in attempt.order.pipes:
        outputs.remove_pipe(gated(path))
    for path in attempt.order.files:
        if not os.path.lexists(path):
            continue
        destination = os.path.join(folder, mirrored(path))
        os.makedirs(os.path.dirname(destination), exist_ok=True)
        outputs.remove(gated(destination))
        try:
            os.rename(source := gated(path), destination)
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.EACCES):
                raise
            suffix = outputs.rename_beside(source, "failed").removeprefix(source)
            os.symlink(os.path.abspath(path + suffix), destination)
    if os.path.isdir(folder):
        attempt.aside = folder
