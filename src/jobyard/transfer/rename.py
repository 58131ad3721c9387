"""Rename a finished copy (a draft) to its final name, so that no one sees a part of it."""

from __future__ import annotations

import errno
import os
from collections.abc import Collection, Iterable
from hashlib import sha256
from typing import Final

from jobyard.model.files import folders_above
from jobyard.system import fresh
from jobyard.system.files import Gate, no_gate, remove, remove_quietly
from jobyard.transfer.manifest import outermost

DRAFT_PREFIX: Final = ".jobyard-part."


def draft_beside(final: str, owner: str = "") -> str:
    """Name a draft. The name never changes, so that a repeat clears what a killed copy left."""
    folder, name = os.path.split(final)
    label = sha256(os.fsencode(f"{owner}/{name}")).hexdigest()[:20]
    return os.path.join(folder, DRAFT_PREFIX + label)


def put_in_place(draft: str, final: str, gate: Gate = no_gate) -> None:
    """Rename a draft, and replace whatever has that name. It may be on another file system."""
    os.makedirs(os.path.dirname(final) or ".", exist_ok=True)
    try:
        _replace(draft, final, gate)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        import shutil

        remove(beside := draft_beside(final, "other file system"))
        try:
            (shutil.copytree if os.path.isdir(draft) else shutil.copy2)(draft, beside)
            _replace(beside, final, gate)
        finally:
            remove_quietly(beside)
        remove(draft)


def put_all_in_place(
    drafts: str, folder: str, paths: Iterable[str], gate: Gate = no_gate
) -> list[str]:
    """Move those of the paths that are in `drafts` to `folder`, in their order, and return them."""
    arrived = [path for path in paths if os.path.exists(f"{drafts}/{path}")]
    for path in outermost(arrived):
        put_in_place(f"{drafts}/{path}", os.path.join(folder, path), gate)
    return arrived


def add_in_place(draft: str, final: str) -> None:
    """Rename a draft that lies beside its place. A folder is added to one that is there."""
    try:
        _rename(draft, final)
    except OSError:
        if not (_is_real_folder(draft) and os.path.isdir(final)):
            raise
        for name in os.listdir(draft):
            add_in_place(f"{draft}/{name}", f"{final}/{name}")
        os.rmdir(draft)


def update_in_place(draft: str, final: str, spared: Collection[str]) -> None:
    """Make `final` match a draft, file by file, as jobs may be using it.

    If there is no draft, `final` is deleted. The `spared` paths within it are left as they are.
    """
    holders = {folder for path in spared for folder in folders_above(path)}
    waiting = [(draft, final)]
    while waiting:
        draft, final = waiting.pop()
        if final in spared:
            continue
        is_folder = os.path.isdir(draft)
        if (is_folder or final in holders) and _is_real_folder(final):
            os.chmod(final, os.stat(final).st_mode | 0o700)
            names = {*os.listdir(final), *(os.listdir(draft) if is_folder else ())}
            waiting += ((f"{draft}/{name}", f"{final}/{name}") for name in names)
        elif os.path.exists(draft):
            put_in_place(draft, final)
        elif os.path.lexists(final):
            remove(final)


def _replace(draft: str, final: str, gate: Gate) -> None:
    if os.path.lexists(final) and (os.path.isdir(final) or os.path.isdir(draft)):
        remove(replaced := draft_beside(draft, "replaced"))
        _rename(gate(final), replaced)  # a rename replaces only files
        _rename(draft, gate(final))
        remove_quietly(replaced)
    else:
        _rename(draft, gate(final))


def _rename(source: str, destination: str) -> None:
    """Rename, even if NFS repeats the call and then reports that the source is missing.

    Another copy may really have deleted a draft, so the proof is its inode under the new name.
    """
    before = os.lstat(source)
    try:
        os.rename(source, destination)
    except FileNotFoundError:
        fresh.refresh(destination)
        if not os.path.samestat(before, os.lstat(destination)):
            raise


def _is_real_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
