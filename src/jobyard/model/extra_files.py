"""Files that a job reads and writes without declaring them, on a node that shares none with us."""

from __future__ import annotations

import os
import zlib

from msgspec import Struct

from jobyard.model.files import is_inside


class ExtraFiles(Struct, frozen=True):
    """What travels beside a job's inputs and outputs, such as HTCondor's `transfer_input_files`."""

    folder: str  # what the job leaves there as `N` goes to `places[N]`, however the job ends
    needs: tuple[str, ...] = ()  # each is at `arrival(folder, path)`, if it exists
    places: tuple[str, ...] = ()  # a folder adds to one that is there

    def arrivals(self) -> list[str]:
        return [arrival(self.folder, path) for path in self.needs]


def arrival(folder: str, path: str) -> str:
    """Where the job finds a file that it needs.

    Only what is in the project's folder can be sent, so anything else gets a link there.
    """
    if is_inside(path):
        return path
    name = os.path.basename(os.path.abspath(path))
    return f"{folder}.in/{zlib.crc32(path.encode()):x}/{name}"
