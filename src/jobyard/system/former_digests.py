"""Carry over the digests that release 3080e3a stored.

They are in its records and receipts, and went into the names of checkpoints, buffers and stored
files. So none is rewritten: a file keeps its former digest for as long as its contents are the
same, and `FileState.hash` has their BLAKE3.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Container
from typing import Final

from msgspec import structs

from jobyard.model.files import STATE_FOLDER, FileState
from jobyard.system.fresh import is_placeholder

_LARGEST_READ: Final = 128 << 20  # above this, it went by size and modification time


def is_former(digest: str) -> bool:
    return len(digest) < 64 and bool(re.fullmatch(r"[0-9a-f]{32}|\d+@-?\d+", digest))


def carried_over(
    found: FileState, known: FileState | None, stored: Container[str] = ()
) -> FileState:
    """Give `found` its former digest, if it holds what `known` did or has one that is `stored`."""
    former = "" if found.is_unread else _former_if_same(found, known, stored)
    if former in ("", found.digest):
        return found
    return structs.replace(found, digest=former, hash=found.contents)


def _former_if_same(found: FileState, known: FileState | None, stored: Container[str]) -> str:
    own = ""
    if known and is_former(known.contents):  # it has yet to be hashed
        if known.stamp == found.stamp:
            return known.digest
        # A folder's size left out its linked subfolders.
        own = known.digest if known.size == found.size or os.path.isdir(found.path) else ""
    elif known and known.contents == found.contents:
        return known.digest
    elif known and (found.size > _LARGEST_READ or _has_linked_folders(found.path)):
        return ""  # what did not read them must not vouch for contents that have changed
    with contextlib.suppress(OSError):
        if (own or stored) and ((digest := former_digest(found.path)) == own or digest in stored):
            return digest
    return ""


def former_digest(path: str) -> str:
    """Work out a file's or a folder's digest as that release did. Raises `OSError`."""
    from hashlib import sha256

    if not os.path.isdir(path):
        return _of_file(path, os.path.getsize(path) <= _LARGEST_READ)
    members: list[str] = []
    for parent, folders, files in os.walk(path):
        folders[:] = sorted(name for name in folders if name != STATE_FOLDER)
        members += [os.path.join(parent, n) for n in sorted(files) if not is_placeholder(n)]
    members = list(filter(os.path.exists, members))
    reads = sum(map(os.path.getsize, members)) <= _LARGEST_READ
    listing = "".join(f"{one[len(path) :]}\0{_of_file(one, reads)}\0" for one in members)
    return sha256(os.fsencode(listing)).hexdigest()[:32]


def _has_linked_folders(path: str) -> bool:
    below = (os.path.join(parent, name) for parent, names, _ in os.walk(path) for name in names)
    return any(map(os.path.islink, below))


def _of_file(path: str, reads: bool) -> str:
    from hashlib import file_digest, sha256

    status = os.stat(path)
    if not status.st_size or not os.path.isfile(path):
        return sha256().hexdigest()[:32]
    if reads:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file_digest(file, "sha256").hexdigest()[:32]
    return f"{status.st_size}@{status.st_mtime_ns}"
