"""The local end of a copy over SSH: files to and from a tar stream."""

from __future__ import annotations

import os
import shutil
import tarfile
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import IO

FILES = "files"  # the folder of a packed archive that holds the paths
WHOLE = "whole"  # its last member: tar takes a stream that is cut between members for complete
STAGING = ".jobyard-part."
_BLOCK = 1 << 15


def outermost(paths: Iterable[str]) -> list[PurePosixPath]:
    """The paths that no other one contains. Raises `ValueError` for one that leaves its folder."""
    unique = dict.fromkeys(map(PurePosixPath, paths))
    for path in unique:
        if path.is_absolute() or not path.parts or ".." in path.parts:
            raise ValueError(f"'{path}' is not a path inside the folder")
    return [path for path in unique if not any(parent in unique for parent in path.parents)]


def pack(stream: IO[bytes], folder: Path, paths: Iterable[PurePosixPath]) -> None:
    with tarfile.open(fileobj=stream, mode="w|", bufsize=_BLOCK, dereference=True) as archive:
        for path in paths:
            archive.add(folder / path, f"{FILES}/{path}", filter=_for_any_owner)
        archive.addfile(tarfile.TarInfo(WHOLE))


def _for_any_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mode = _mode(member)
    return member


def _mode(member: tarfile.TarInfo) -> int:
    """A folder that its owner cannot write could be neither renamed nor replaced."""
    return member.mode & 0o777 | (0o700 if member.isdir() else 0)


def unpack(stream: IO[bytes], staging: Path, asked: Collection[PurePosixPath]) -> None:
    """Make only plain files and folders, only under the asked paths. Raises `tarfile.TarError`."""

    def place(name: str) -> Path:
        path = PurePosixPath(name)
        if ".." in path.parts or not any(each in asked for each in (path, *path.parents)):
            raise tarfile.ExtractError(f"it sent {name!r}, which was not asked for")
        return staging / path

    folders = []
    with tarfile.open(fileobj=stream, mode="r|", bufsize=_BLOCK) as archive:
        for member in archive:
            target = place(member.name)
            target.parent.mkdir(parents=True, exist_ok=True)
            if member.isdir():
                target.mkdir(exist_ok=True)
                folders.append((target, member))
                continue
            if member.islnk():
                shutil.copyfile(place(member.linkname), target)
            elif member.isfile() and (content := archive.extractfile(member)):
                with target.open("wb") as file:
                    shutil.copyfileobj(content, file)
            else:
                raise tarfile.ExtractError(f"{member.name!r} is not a plain file or a folder")
            _restore(target, member)
    for target, member in folders:  # last, because filling a folder changes its time
        _restore(target, member)


def _restore(path: Path, member: tarfile.TarInfo) -> None:
    path.chmod(_mode(member))
    os.utime(path, (member.mtime, member.mtime))


def move_into_place(whole: Path, final: Path, staging: Path) -> None:
    final.parent.mkdir(parents=True, exist_ok=True)
    if os.path.lexists(final) and (final.is_dir() or whole.is_dir()):  # rename replaces only files
        final.rename(Path(tempfile.mkdtemp(dir=staging), "replaced"))
    whole.rename(final)
