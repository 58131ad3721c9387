"""The objects below one prefix. Every fault of the store is raised as `StorageError`.

A stored file's key ends in its digest, so a listing tells what is there, and no key is ever given
other contents. A folder is one tar archive, which keeps its modes and appears all at once.
"""

from __future__ import annotations

import contextlib
import os
import tarfile
import tempfile
import zlib
from collections.abc import Collection, Iterable, Mapping
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any, Final
from urllib.parse import quote, unquote

from msgspec import structs

from jobyard.backends import ssh_archive
from jobyard.model.files import STATE_FOLDER, FileState
from jobyard.worker import outputs
from jobyard.worker.observe import observe, walk
from jobyard.worker.store_faults import OPTIONS, Lost, StorageError, copy, explained

FILES: Final = "@files"
_FOLDER, _PROGRAM = ".tar", ".x"


class Storage:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._protocol = url.partition("://")[0]
        with explained(self.url):
            import fsspec

            options = OPTIONS.get(self._protocol, {})
            options = {"auto_mkdir": True} if self._protocol == "file" else options
            self._system: Any
            self._system, self._root = fsspec.core.url_to_fs(self.url, **options)

    def check(self) -> None:
        """Lists first, since some servers make a missing bucket when it is written to."""
        self.keys("allocations")
        probe = f"probe-{os.urandom(6).hex()}"
        self.write(probe, b"first")
        try:
            if self.claim(probe, b"second"):
                remedy = "Use a store that honours If-None-Match."
                raise StorageError(f"{self.url} does not have conditional writes", remedy)
        finally:
            self.remove([probe])

    def keys(self, folder: str) -> list[str]:
        """One request for each thousand."""
        with explained(self.url):
            self._system.invalidate_cache()
            found = self._system.find(self._path(folder))  # an empty folder may list itself
        return [
            path[len(self._root) + 1 :] for path in found if path.rstrip("/") != self._path(folder)
        ]

    def read(self, key: str) -> bytes | None:
        with explained(self.url), contextlib.suppress(FileNotFoundError):
            return bytes(self._system.cat_file(self._path(key)))
        return None

    def write(self, key: str, data: bytes) -> None:
        with explained(self.url):
            self._system.pipe_file(self._path(key), data)

    def claim(self, key: str, owner: bytes) -> bool:
        """Whether `owner` is the first to write it. It may be repeated if the answer is lost."""
        try:
            with explained(self.url):
                self._system.pipe_file(self._path(key), owner, mode="create")
        except StorageError:  # each store has its own way of saying that it exists
            if (first := self.read(key)) is None:
                raise
            return first == owner
        return True

    def remove(self, keys: Collection[str]) -> None:
        if keys:
            with explained(self.url), contextlib.suppress(FileNotFoundError):
                self._system.rm(list(map(self._path, keys)))

    def put(self, folders: Mapping[str, str]) -> list[FileState]:
        """Store each path below its folder. A file that cannot be read raises a plain `OSError`."""
        pairs: list[tuple[str, str]] = []
        states = []
        with tempfile.TemporaryDirectory(prefix="packing-", dir=STATE_FOLDER) as packing:
            for path, folder in folders.items():
                if not (state := observe(path)):
                    raise FileNotFoundError(f"{path} does not exist")
                source, kind = path, _PROGRAM if os.stat(path).st_mode & 0o100 else ""
                if os.path.isdir(path):
                    source, kind = f"{packing}/{len(pairs)}", _FOLDER
                    with open(source, "wb") as archive:
                        ssh_archive.pack(archive, Path(), [PurePosixPath(path)])
                elif not os.access(path, os.R_OK) or not os.path.isfile(path):
                    raise PermissionError(f"{path} is not a file that can be read")
                url = f"{self.url}/{folder}/{_quoted(path)}@{_quoted(state.digest)}{kind}"
                pairs.append((f"./{source}", url))
                states.append(structs.replace(state, url=url))
            copy(pairs)
        if changed := [state for state in states if observe(state.path, state) is not state]:
            self.remove([self.key_of(state.url) for state in changed])
            raise OSError(f"{changed[0].path} changed while it was being stored")
        return states

    def get(self, urls: Mapping[str, str]) -> None:
        """Each path gets its name only when all have arrived whole."""
        drafts = {path: _draft_folder(path) for path in urls}
        try:
            copy([(url, f"./{drafts[path]}/object") for path, url in urls.items()])
            whole = {path: _restore(path, url, drafts[path]) for path, url in urls.items()}
            for path, draft in drafts.items():
                ssh_archive.move_into_place(whole[path], Path(path), draft)
        finally:
            for draft in drafts.values():
                outputs.remove_quietly(str(draft))

    def key_of(self, url: str) -> str:
        return url.removeprefix(f"{self.url}/")

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}"


def stored_files(root: str) -> set[str]:
    """The URLs of all files in a prefix."""
    try:
        return {f"{root}/{key}" for key in Storage(root).keys(FILES)}
    except StorageError as error:
        raise error.for_user() from None


def remove_files(urls: Iterable[str]) -> None:
    try:
        for root, some in groupby(sorted(urls), root_of):
            storage = Storage(root)
            storage.remove(list(map(storage.key_of, some)))
    except StorageError as error:
        raise error.for_user() from None


def root_of(url: str) -> str:
    """The prefix that a stored file is in."""
    return url.rpartition(f"/{FILES}/")[0]


def is_folder(url: str) -> bool:
    return url.endswith(_FOLDER)


def path_and_digest(key: str) -> tuple[str, str]:
    path, _, version = key.removeprefix(f"{FILES}/").rpartition("@")
    return unquote(path, errors="surrogateescape"), unquote(version.partition(".")[0])


def round_times(folders: Iterable[str]) -> None:
    """An archive keeps whole seconds, and a large folder's digest goes by its files' times."""
    for folder in folders:
        for path, status in walk(folder):
            with contextlib.suppress(OSError):
                os.utime(path, (int(status.st_atime), int(status.st_mtime)))


def _quoted(text: str) -> str:
    """fsspec gives meanings to `*`, `?`, `[` and `::`."""
    return quote(os.fsencode(text))


def _draft_folder(path: str) -> Path:
    """Always the same, so that a repeat clears what a killed copy left."""
    draft = Path(path).with_name(f"{ssh_archive.STAGING}{zlib.crc32(os.fsencode(path)):08x}")
    outputs.remove(str(draft))
    return draft


def _restore(path: str, url: str, draft: Path) -> Path:
    file, digest = draft / "object", path_and_digest(url)[1]
    if is_folder(url):
        inside = PurePosixPath(ssh_archive.FILES, path)
        try:
            with file.open("rb") as archive:
                ssh_archive.unpack(archive, draft, {inside, PurePosixPath(ssh_archive.WHOLE)})
        except tarfile.TarError as error:
            raise Lost(f"{url} is damaged: {error}") from None
        return draft / inside
    if mtime := digest.partition("@")[2]:  # too large to hash
        os.utime(file, ns=(int(mtime), int(mtime)))
    elif not (found := observe(str(file))) or found.digest != digest:
        raise Lost(f"{url} is damaged")
    if url.endswith(_PROGRAM):
        mode = file.stat().st_mode
        file.chmod(mode | (mode & 0o444) >> 2)
    return file
