"""The files to see to when an attempt has ended. Every step is safe to repeat."""

from __future__ import annotations

import errno
import os

import msgspec

from jobyard.control.accounting import account
from jobyard.model.files import FileState
from jobyard.model.layout import ASIDE
from jobyard.model.records import FINAL, Attempt, State
from jobyard.worker import outputs
from jobyard.worker.observe import measure


def are_visible(made: tuple[FileState, ...]) -> bool:
    """Whether this machine sees what a job wrote on another."""
    return all((measure(state.path) or (-1,))[0] == state.size for state in made)


def tidy(attempt: Attempt) -> None:
    order = attempt.order
    if attempt.verdict is not State.DONE and attempt.started is not None:
        _set_aside(attempt)
    if order.record_file and attempt.verdict in FINAL:
        os.makedirs(os.path.dirname(order.record_file) or ".", exist_ok=True)
        with open(draft := f"{order.record_file}.{order.token}.part", "wb") as file:
            file.write(msgspec.json.format(msgspec.json.encode(account(attempt))) + b"\n")
        os.replace(draft, order.record_file)
    if order.checkpoint_folder and attempt.verdict is State.DONE:
        outputs.remove(os.path.dirname(order.checkpoint_folder))


def _set_aside(attempt: Attempt) -> None:
    folder = f"{ASIDE}/{attempt.order.token}"
    for path in attempt.order.outputs:
        if not os.path.lexists(path):
            continue
        inside = [part if part != ".." else "__" for part in path.split("/") if part]
        destination = os.path.join(folder, *inside)
        os.makedirs(os.path.dirname(destination), exist_ok=True)
        outputs.remove(destination)
        try:
            os.rename(path, destination)
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.EACCES):
                raise
            os.symlink(os.path.abspath(outputs.rename_beside(path, "failed")), destination)
    if os.path.isdir(folder):
        attempt.aside = folder
