"""Keep a `stage_out` from replacing files that no stage-out has made."""

from __future__ import annotations

import contextlib
import filecmp
import json
import os
import time
from hashlib import sha256

from jobyard.model.layout import STAGED_OUT
from jobyard.system import fresh
from jobyard.system.files import rename_beside, write_whole
from jobyard.transfer.copying import Copy, as_copy_error
from jobyard.transfer.ends import CopyEnd


class Destination:
    """The files that one entry of a `stage_out` writes, and their stamps from the last time."""

    def __init__(self, source: str, destination: str, job: str, buffer: str) -> None:
        self._files = list(Copy([(source, destination)], temporary=buffer).files())
        # Many jobs may add to one folder at once, so each has its own list.
        key = f"{destination}\0{job * os.path.isdir(source)}"
        self._list = f"{STAGED_OUT}/{sha256(os.fsencode(key)).hexdigest()[:20]}"
        self._stamps: dict[str, str] = {}
        self._ours: list[CopyEnd] = []
        fresh.refresh(self._list)
        with contextlib.suppress(OSError, ValueError), open(self._list, "rb") as file:
            self._stamps = json.load(file)

    def make_room(self) -> list[tuple[str, str]]:
        """Rename the files in the way that are not as they were staged out. Returns the names."""
        kept = []
        for source, end in self._files:
            with as_copy_error(source, end), contextlib.suppress(FileNotFoundError):
                if end.stamp() not in ("", self._stamps.get(str(end))):
                    if _is_same(source, end):
                        continue  # nothing is lost, and it stays the user's
                    kept.append((str(end), _set_aside(end)))
            self._ours.append(end)
        return kept

    def remember(self) -> None:
        """Store the stamps of the copies. If that fails, the next stage-out keeps them."""
        with contextlib.suppress(Exception):  # each remote file system has errors of its own
            self._stamps.update((str(end), end.stamp()) for end in self._ours)
            os.makedirs(STAGED_OUT, exist_ok=True)
            write_whole(self._list, json.dumps(self._stamps).encode())


def _is_same(source: CopyEnd, end: CopyEnd) -> bool:
    if not end.is_local or os.path.islink(end.path) or os.path.islink(source.path):
        return False
    return os.access(end.path, os.R_OK) and filecmp.cmp(source.path, end.path, shallow=False)


def _set_aside(end: CopyEnd) -> str:
    if end.is_local:
        return rename_beside(end.path, "kept")
    end.rename(kept := end.at(f"{end.path}.kept-{time.strftime('%Y%m%d-%H%M%S')}"))
    return str(kept)
