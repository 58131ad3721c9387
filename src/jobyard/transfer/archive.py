"""Carry files as a tar stream: over SSH, by a batch system, and as a folder in an object store.

The far end of a stream may have no Python, so each direction is here twice: in Python and in sh.
"""

from __future__ import annotations

import os
import shutil
import tarfile
import tempfile
from collections.abc import Collection, Iterable
from functools import partial
from pathlib import PurePosixPath
from typing import IO, Final

from jobyard.model.files import STATE_FOLDER, folders_above, is_inside
from jobyard.system.files import Gate, remove_quietly
from jobyard.transfer.manifest import Manifest, outermost
from jobyard.transfer.rename import DRAFT_PREFIX, put_all_in_place
from jobyard.transfer.tree import TreeEntry, list_tree, within, write_entry

FILES: Final = "files"  # the folder in which `pack` puts the paths
WHOLE: Final = "whole"  # its last member: tar takes a stream that is cut between two for complete
_END_OF_ARCHIVE: Final = bytes(1024)
_BLOCK: Final = 1 << 15

# `pack ./PATH...` writes those that exist to its output, and fails unless all of them are whole.
# Only their words tell a link that is left out from a fault. One of find's makes tar fail, on a
# name that cannot exist. BusyBox's tar takes no list, so it follows a loop as far as it can.
PACK: Final = rf"""
has_faults() {{ grep -v -e 'system loop' -e 'levels of symbolic' "$@" >&2; }}
pack() {{
    for path do shift; [ ! -e "$path" ] || set -- "$@" "$path"; done
    if {{ command -v find && tar -cf - --null -T /dev/null; }} >/dev/null 2>&1; then
        {{
            [ $# = 0 ] || LC_ALL=C find -L "$@" -name {STATE_FOLDER} -prune -o \
                \( -type f -o -type d \) -print0 2>&1 >&3 |
                {{ ! has_faults || printf '/dev/null/x\0'; }} >&3
        }} 3>&1 | tar -chf - --no-recursion --null -T -
    else
        ! LC_ALL=C tar -chf - "$@" 2>&1 >&3 | has_faults -e 'No such file' -e 'previous errors'
    fi 3>&1
}}
"""
# With the arguments `FOLDER ./PATH...`, this puts what `pack` has written to its input in place.
UNPACK: Final = f"""
mkdir -p -- "$1" && CDPATH= cd -- "$1" && shift && drafts=$(mktemp -d {DRAFT_PREFIX}XXXXXX) || exit
trap 'rm -rf "$drafts"' EXIT
trap 'exit 1' HUP PIPE TERM
tar -xpf - -C "$drafts" && [ -e "$drafts/{WHOLE}" ] || exit
for path do
    whole=$drafts/{FILES}/$path
    [ -d "${{path%/*}}" ] || mkdir -p "${{path%/*}}" || exit
    if [ -d "$path" ] || {{ [ -d "$whole" ] && [ -e "$path" -o -h "$path" ]; }}; then
        mv "$path" "$(mktemp -d "$drafts/XXXXXX")/replaced" || exit
    fi
    mv -f "$whole" "$path" || exit
done
"""


def as_arguments(paths: Iterable[str]) -> list[str]:
    """Spell paths for `PACK` and `UNPACK`, so that none is taken for an option or comes twice."""
    paths = [str(PurePosixPath(path)) for path in paths]
    for path in paths:
        if not is_inside(path):
            raise ValueError(f"'{path}' is not a path inside the folder")
    return [f"./{path}" for path in outermost(paths)]


def pack(stream: IO[bytes], folder: str, paths: Iterable[str]) -> None:
    """Write these paths of a folder to a stream. Each must exist."""
    with tarfile.open(fileobj=stream, mode="w|", bufsize=_BLOCK, dereference=True) as archive:
        for path in paths:
            top = os.path.join(folder, path)
            if not (tree := list_tree(top)):
                raise FileNotFoundError(f"{path} is neither a file nor a folder")
            for name in tree:
                packed = str(PurePosixPath(FILES, path, name))
                archive.add(within(top, name), packed, recursive=False, filter=_for_any_owner)
        archive.addfile(tarfile.TarInfo(WHOLE))


def unpack(stream: IO[bytes], drafts: str, asked: Collection[str]) -> None:
    """Write a stream's files and folders to `drafts`, and nothing else that it may hold.

    Raises `tarfile.TarError` if it is damaged, or holds a path that was not asked for.
    """
    allowed = {str(PurePosixPath(path)) for path in asked}

    def draft_of(name: str) -> str:
        path = str(PurePosixPath(name))
        if not is_inside(path) or allowed.isdisjoint((path, *folders_above(path))):
            raise tarfile.ExtractError(f"it sent {name!r}, which was not asked for")
        return f"{drafts}/{path}"

    folders = []
    with tarfile.open(fileobj=stream, mode="r|", bufsize=_BLOCK) as archive:
        for member in archive:
            if os.path.lexists(path := draft_of(member.name)):
                continue  # it has come with its folder
            os.makedirs(os.path.dirname(path), exist_ok=True)
            entry = TreeEntry(member.isdir(), member.size, member.mode, int(member.mtime * 1e9))
            if member.isdir():
                write_entry(path, entry)
                folders.append((path, member.mtime))
            elif member.islnk():
                shutil.copy2(draft_of(member.linkname), path)
            elif member.isfile() and (content := archive.extractfile(member)):
                write_entry(path, entry, iter(partial(content.read, _BLOCK), b""))
    for path, mtime in folders:  # last, because filling a folder changes its time
        os.utime(path, (mtime, mtime))


def unpack_results(manifest: Manifest, gate: Gate) -> None:
    """Put in place what a back end has carried home. Does nothing until all of it has come."""
    spool, paths = manifest.spool, manifest.results_and_journal
    if not os.path.exists(spool.result) or os.path.exists(spool.journal):
        return
    with open(spool.result, "rb") as archive:
        archive.seek(max(0, archive.seek(0, os.SEEK_END) - len(_END_OF_ARCHIVE)))
        if archive.read() != _END_OF_ARCHIVE:
            return
        archive.seek(0)
        with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=spool.folder) as drafts:
            try:
                unpack(archive, drafts, paths)
            except tarfile.TarError:
                return
            if not os.path.exists(f"{drafts}/{spool.journal}"):
                return
            put_all_in_place(drafts, ".", paths, gate)
    remove_quietly(spool.result)


def _for_any_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    # A folder that its owner cannot write could be neither renamed nor replaced.
    member.mode = member.mode & 0o777 | (0o700 if member.isdir() else 0)
    return member
