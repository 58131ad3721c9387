"""The two kinds of end that a `Copy` can have: a path on this machine, and an fsspec URL."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterable, Mapping
from typing import IO, Any, Final

from jobyard.model.files import folders_above, is_url
from jobyard.model.units import MIB
from jobyard.system import fresh
from jobyard.system.files import remove
from jobyard.system.urls import delete, is_object_store, open_store
from jobyard.transfer.rename import add_in_place
from jobyard.transfer.tree import Tree, TreeEntry, list_tree, within, write_entry

_PART: Final = 16 * MIB  # several are in memory at once, within the job's limit
_MOST_PARTS: Final = 10_000  # of an object in S3


def end_at(place: str, *, retries: bool = False) -> CopyEnd:
    """The end for a path or a URL. See `open_store` for `retries`."""
    if not is_url(place) or place.startswith("file://"):
        return CopyEnd(place.removeprefix("file://").rstrip("/") or "/")
    system, path = open_store(place, retries=retries)
    return UrlEnd(path.rstrip("/"), system)


class CopyEnd:
    """A path on this machine."""

    is_local = True
    is_object = False  # in an object store

    def __init__(self, path: str) -> None:
        self.path = path

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> CopyEnd:
        return self.at(within(self.path, name))

    def at(self, path: str) -> CopyEnd:
        """Another path on the same file system."""
        return CopyEnd(path)

    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    def size(self) -> int:
        return os.path.getsize(self.path)

    def stamp(self) -> str:
        """Give a text that changes when the file or link does. Empty for a folder, or nothing."""
        fresh.refresh(self.path)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if not stat.S_ISDIR((status := os.lstat(self.path)).st_mode):
                return f"{status.st_size} {status.st_mtime_ns}"
        return ""

    def names(self) -> list[str]:
        """List a folder as it is now. One that is missing has nothing."""
        fresh.refresh(self.path)
        return fresh.listdir(self.path)

    def tree(self, *, keep_links: bool = False, temporary: str = "") -> Tree:
        """List what is there, as `list_tree` does, but raise if that is nothing."""
        if tree := list_tree(self.path, keep_links=keep_links, temporary=temporary):
            return tree
        os.stat(self.path)
        raise OSError(f"{self.path} is neither a file nor a folder")

    def open(self) -> IO[bytes]:
        return open(self.path, "rb", buffering=0)

    def write(self, entry: TreeEntry, chunks: Iterable[bytes] = ()) -> None:
        """Make a file, a folder or a link. A file is on the disk when this returns."""
        write_entry(self.path or ".", entry, chunks, durable=True)

    def rename(self, to: CopyEnd) -> None:
        """Give it the name `to`. A folder is merged into one that is there."""
        add_in_place(self.path, to.path)

    def remove(self) -> None:
        remove(self.path)


class UrlEnd(CopyEnd):
    """A path in one of fsspec's file systems, which hold no links, modes or times."""

    is_local = False

    def __init__(self, path: str, system: Any) -> None:
        super().__init__(path)
        self._system = system
        self.is_object = is_object_store(system)

    def __str__(self) -> str:
        return str(self._system.unstrip_protocol(self.path))

    def at(self, path: str) -> UrlEnd:
        return UrlEnd(path, self._system)

    def is_folder(self) -> bool:
        return bool(self._system.isdir(self.path))

    def size(self) -> int:
        return int(self._system.size(self.path))

    def stamp(self) -> str:
        self._system.invalidate_cache()
        return str(self._system.ukey(self.path)) if self._system.isfile(self.path) else ""

    def names(self) -> list[str]:
        self._system.invalidate_cache()
        with contextlib.suppress(FileNotFoundError):
            return [os.path.basename(one.rstrip("/")) for one in self._system.ls(self.path, False)]
        return []

    def tree(self, *, keep_links: bool = False, temporary: str = "") -> Tree:
        self._system.invalidate_cache()
        if (info := self._system.info(self.path))["type"] != "directory":
            return {"": _file_entry(info)}
        files = {
            path[len(self.path) :].lstrip("/"): _file_entry(info)
            for path, info in self._system.find(self.path, detail=True).items()
            if not path.endswith("/")  # an object that only stands for a folder
        }
        for name in files:
            if {"", ".", ".."} & set(name.split("/")):
                raise OSError(f"it holds {name!r}, which is not a safe name for a file")
        folders = {"", *(folder for name in files for folder in folders_above(name))}
        if clashes := folders.intersection(files):
            raise OSError(f"it holds both a file and a folder named {min(clashes)!r}")
        return dict.fromkeys(sorted(folders), TreeEntry(is_folder=True)) | files

    def open(self) -> IO[bytes]:
        file: IO[bytes] = self._system.open(self.path, "rb", **self._part_size(0))
        return file

    def write(self, entry: TreeEntry, chunks: Iterable[bytes] = ()) -> None:
        if not entry.is_folder:
            self._write_file(chunks, entry.size)
        elif not self.is_object:  # that has no folders, and would make a misspelt bucket
            self._system.makedirs(self.path, exist_ok=True)

    def rename(self, to: CopyEnd) -> None:
        for name, entry in self.tree().items():
            if entry.is_folder:
                (to / name).write(entry)
            else:
                self._move_file(within(self.path, name), within(to.path, name))
        self.remove()

    def remove(self) -> None:
        self._system.invalidate_cache()
        if not self._system.exists(self.path):
            return
        if self.is_folder() and not re.search(r"[*?\[]", self.path):
            delete(self._system, [self.path], recursive=True)
            return
        for name, entry in self.tree().items():  # `rm` would take such a name for a pattern
            if entry.is_file:
                self._system.rm_file(within(self.path, name))

    def _part_size(self, size: int) -> dict[str, int]:
        """The keyword for `open` that lets an object of this size fit in the parts allowed."""
        return {"block_size": _PART * (1 + size // (_PART * _MOST_PARTS))} if self.is_object else {}

    def _write_file(self, chunks: Iterable[bytes], size: int) -> None:
        file = self._system.open(self.path, "wb", **self._part_size(size))
        try:
            for chunk in chunks:
                file.write(chunk)
            file.close()
        except BaseException:
            if not self.is_object:
                file.close()
                raise
            file.closed = True  # closing would make an object of the part that is written
            with contextlib.suppress(Exception):
                file.discard()
            raise

    def _move_file(self, old: str, new: str) -> None:
        from fsspec import AbstractFileSystem

        if type(self._system).mv is not AbstractFileSystem.mv:
            self._system.mv(old, new)
        else:  # that one would take brackets in a name for a pattern
            self._system.cp_file(old, new)
            self._system.rm_file(old)


def _file_entry(info: Mapping[str, Any]) -> TreeEntry:
    if info.get("size") is None:
        raise OSError("its server does not give its size, so a copy could not be verified")
    return TreeEntry(size=int(info["size"]))
