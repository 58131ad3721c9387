"""The folders in which this user has work: a file for each, in the user's own state folder."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import msgspec

from jobyard.store.documents import Document, read_document
from jobyard.store.state_folder import user_state_folder
from jobyard.system import fresh
from jobyard.system.digests import hash_bytes
from jobyard.system.files import remove_quietly, write_whole


class ActiveProject(Document, kw_only=True):
    path: bytes
    host: str  # of its latest controller; a home folder may be shared by machines, and it not

    @classmethod
    def here(cls) -> ActiveProject:
        return cls(path=os.getcwdb(), host=os.uname().nodename)

    def add(self) -> None:
        with contextlib.suppress(OSError):  # a run needs no home folder
            os.makedirs(os.path.dirname(self._file), 0o700, exist_ok=True)
            write_whole(self._file, msgspec.json.encode(self))

    def remove(self) -> None:
        remove_quietly(self._file)

    @property
    def _file(self) -> str:
        return f"{user_state_folder('projects')}/{hash_bytes(self.path)[:32]}.json"


def active_projects() -> Iterator[ActiveProject]:
    folder = user_state_folder("projects")
    for name in fresh.listdir(folder):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            if name.endswith(".json"):
                yield read_document(f"{folder}/{name}", ActiveProject)
