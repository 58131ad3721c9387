"""Prepare a job's `ExtraFiles` for the way to its node, and put away those that come back."""

from __future__ import annotations

import os

from msgspec import structs

from jobyard.model.extra_files import ExtraFiles, arrival
from jobyard.system.files import Gate, no_gate, remove_quietly
from jobyard.transfer.rename import put_in_place
from jobyard.transfer.tree import list_tree, within


def gather_extra_files(files: ExtraFiles) -> ExtraFiles:
    """Link the files from outside the project's folder into it, so that they can be sent.

    What is missing is left out, for the job to report.
    """
    needs = tuple(filter(os.path.exists, files.needs))
    for path in needs:
        if (link := arrival(files.folder, path)) != path:
            os.makedirs(os.path.dirname(link), exist_ok=True)
            os.symlink(os.path.realpath(path), link)
    return structs.replace(files, needs=needs)


def distribute_extra_files(files: ExtraFiles, gate: Gate = no_gate) -> None:
    """Move what has come back to its places. After a failure the rest stays, for another try."""
    for number, place in enumerate(files.places):
        for name, entry in list_tree(arrived := f"{files.folder}/{number}").items():
            final = within(place, name)
            if entry.is_folder:
                os.makedirs(final, exist_ok=True)
            elif os.path.isdir(final):
                raise IsADirectoryError(f"{final} is a folder")
            elif os.path.isfile(final) or not os.path.exists(final):  # and not /dev/null
                put_in_place(within(arrived, name), final, gate)
    remove_quietly(files.folder)
    remove_quietly(f"{files.folder}.in")
