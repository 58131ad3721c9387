"""The shared cache of outputs, in a folder or behind a URL.

    entries/KEY/TIME-RANDOM/0, 1, ...    a copy of each output
                            entry.json   written last, so that an entry appears whole
                            used-TIME    for eviction; a name, as only its owner can touch a file

Each writer has a folder of its own, and no file ever changes, so nothing is locked. Whoever reads
an entry checks every byte.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Final, TypeVar

import msgspec
from msgspec import Struct

from jobyard.model.files import FileState
from jobyard.model.provenance import Origin
from jobyard.system import fresh
from jobyard.system.digests import LARGE
from jobyard.system.observe import is_unchanged, note_digest, reading_threads
from jobyard.system.parallel import in_parallel
from jobyard.transfer.ends import CopyEnd, end_at
from jobyard.transfer.hashed_copy import copy_and_hash
from jobyard.transfer.tree import TreeEntry, within

T = TypeVar("T")

_MANIFEST: Final = "entry.json"
_NAME: Final = re.compile(r"[0-9a-f]{64}/(\d{19})-[0-9a-f]{8}")
_USED: Final = re.compile(r"used-(\d{19})")
_LONGEST_WRITE: Final = 2 * 86400 * 10**9  # nanoseconds


class DamagedEntry(OSError):
    pass


class CachedFile(Struct, array_like=True):
    name: bytes  # within its output
    digest: str = ""  # none for a folder
    is_executable: bool = False


class CachedOutput(Struct):
    digest: str
    size: int
    files: list[CachedFile]  # each folder before what it holds


class CacheEntry(Struct):
    name: str
    origin: Origin
    outputs: list[CachedOutput]


class Cache:
    """Its methods block, and raise `OSError` or the errors of a URL's file system."""

    def __init__(self, location: str) -> None:
        self._top = end_at(location)
        self._entries = self._top / "entries"

    def find(self, key: str) -> list[CacheEntry]:
        """List the whole entries for a key, newest first."""
        return list(filter(None, map(self._read, sorted(self._names(key), reverse=True))))

    def store(self, key: str, outputs: Sequence[FileState], origin: Origin) -> None:
        """Add an entry, unless the outputs have changed, and remove the older ones for its key."""
        name = f"{key}/{time.time_ns():019}-{os.urandom(4).hex()}"
        folder = self._entries / name
        try:
            if self._top.is_local and not fresh.exists(self._top.path):
                os.makedirs(self._top.path, 0o700, exist_ok=True)  # until its owner shares it
            for one in self._entries, self._entries / key, folder:
                self._make_folder(one)
            copies = [self._store_output(one, folder / str(n)) for n, one in enumerate(outputs)]
            if not all(map(is_unchanged, outputs)):
                raise OSError("an output changed while it was being copied")
            manifest = msgspec.json.encode(CacheEntry(name, origin, copies))
            (folder / _MANIFEST).write(TreeEntry(), [manifest])  # a part is no JSON, so no entry
            self._share(folder / _MANIFEST, 0o444)
        except Exception as error:
            self.remove(name)
            # Once its manifest is there, the writer of a newer entry may remove it.
            is_replaced = isinstance(error, FileNotFoundError) and any(
                entry.name > name for entry in self.find(key)
            )
            if not is_replaced:
                raise
        for other in self._names(key):
            if other < name and (self._read(other) or _is_abandoned(other)):
                self.remove(other)

    def fetch(self, name: str, paths: Sequence[str]) -> None:
        """Copy an entry's outputs to paths that are free. A damaged entry is removed."""
        if not (entry := self._read(name)) or len(entry.outputs) != len(paths):
            raise OSError("it is no longer there")
        self._note_use(folder := self._entries / name)
        try:
            for number, (output, path) in enumerate(zip(entry.outputs, paths, strict=True)):
                _fetch_output(output, folder / str(number), CopyEnd(path))
        except DamagedEntry:
            self.remove(name)
            raise

    def evict(self, limit: int) -> None:
        """Remove the entries that were used longest ago, until the rest are within the limit."""
        sizes, used, whole = defaultdict[str, int](int), defaultdict[str, int](int), set()
        for path, file in self._entries.tree(keep_links=True).items():
            if match := _NAME.match(path):
                name, rest = match[0], path[match.end() + 1 :]
                marker = _USED.fullmatch(rest) or match
                sizes[name], used[name] = sizes[name] + file.size, max(used[name], int(marker[1]))
                whole.update([name] * (rest == _MANIFEST))
        total = sum(sizes[name] for name in whole)
        for name in sorted(sizes, key=used.__getitem__):
            if name in whole and total > limit:
                total -= sizes[name] * self.remove(name)
            elif name not in whole and _is_abandoned(name):
                self.remove(name)

    def remove(self, name: str) -> bool:
        """Remove an entry, its manifest first. False if that is not allowed."""
        folder = self._entries / name
        with contextlib.suppress(OSError):
            (folder / _MANIFEST).remove()
            folder.remove()
            with contextlib.suppress(OSError):
                if folder.is_local:
                    os.rmdir(os.path.dirname(folder.path))
            return True
        return False

    def _names(self, key: str) -> list[str]:
        names = (f"{key}/{name}" for name in (self._entries / key).names())
        return list(filter(_NAME.fullmatch, names))

    def _read(self, name: str) -> CacheEntry | None:
        manifest = self._entries / name / _MANIFEST
        if manifest.is_local:
            fresh.refresh(manifest.path)
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError), manifest.open() as file:
            entry = msgspec.json.decode(file.read(), type=CacheEntry)
            return entry if entry.name == name and all(map(_is_sound, entry.outputs)) else None
        return None

    def _store_output(self, output: FileState, copy: CopyEnd) -> CachedOutput:
        original = CopyEnd(output.path)
        tree = original.tree()
        files = {name: CachedFile(os.fsencode(name)) for name in tree}

        def store_file(name: str) -> None:
            files[name].digest = copy_and_hash(original / name, copy / name)
            files[name].is_executable = bool((tree[name].mode or 0) & stat.S_IXUSR)
            self._share(copy / name, 0o444)

        for name in tree:
            if tree[name].is_folder:
                self._make_folder(copy / name)
        _for_each(store_file, [name for name in tree if tree[name].is_file], output.size)
        return CachedOutput(output.contents, output.size, list(files.values()))

    def _note_use(self, folder: CopyEnd) -> None:
        with contextlib.suppress(OSError):  # a cache may be read-only
            earlier = list(filter(_USED.fullmatch, folder.names()))
            (folder / f"used-{time.time_ns():019}").write(TreeEntry(), [b"\n"])
            for name in earlier:
                (folder / name).remove()

    def _make_folder(self, folder: CopyEnd) -> None:
        folder.write(TreeEntry(is_folder=True))
        self._share(folder, 0o7777)

    def _share(self, end: CopyEnd, mask: int) -> None:
        """Open something to those who can use the cache's own folder, whatever the umask."""
        if end.is_local:
            with contextlib.suppress(PermissionError):  # it is another member's
                os.chmod(end.path, os.stat(self._top.path).st_mode & mask)


def _fetch_output(output: CachedOutput, source: CopyEnd, destination: CopyEnd) -> None:
    now = time.time_ns()  # for all of its files, so that no index is older than its data

    def fetch_file(file: CachedFile) -> None:
        name = os.fsdecode(file.name)
        path = within(destination.path, name)
        try:
            is_intact = copy_and_hash(source / name, destination / name) == file.digest
        except FileNotFoundError:
            is_intact = False
        if not is_intact:
            raise DamagedEntry(f"its copy of {path} is damaged or missing")
        if file.is_executable:
            os.chmod(path, (mode := os.stat(path).st_mode) | (mode & 0o444) >> 2)
        os.utime(path, ns=(now, now))
        note_digest(path, file.digest)

    for file in output.files:
        if not file.digest:
            os.makedirs(within(destination.path, os.fsdecode(file.name)), exist_ok=True)
    _for_each(fetch_file, [file for file in output.files if file.digest], output.size)


def _is_abandoned(name: str) -> bool:
    """Whether an entry that is not whole was begun so long ago that its writer must have died."""
    return int(name.partition("/")[2].partition("-")[0]) < time.time_ns() - _LONGEST_WRITE


def _is_sound(output: CachedOutput) -> bool:
    """Whether it has a top, and every other name stays below that."""
    names = [file.name for file in output.files]
    is_below = (name and {b"", b".", b".."}.isdisjoint(name.split(b"/")) for name in names[1:])
    return names[:1] == [b""] and all(is_below) and b"\0" not in b"".join(names)


def _for_each(action: Callable[[T], None], files: Sequence[T], size: int) -> None:
    in_parallel(action, files, reading_threads() - 1 if size >= LARGE else 0)
