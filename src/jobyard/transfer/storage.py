"""Keep a project's files below one prefix of an object store: a site's `storage`.

Every fault of the store is raised as `StorageError`. A stored file's key ends in its digest, so a
listing tells what is there, and no key is ever given other contents. A folder is one tar archive,
which keeps its modes and appears all at once.
"""

from __future__ import annotations

import contextlib
import os
import tarfile
import tempfile
from collections.abc import Collection, Iterable, Mapping
from itertools import groupby
from typing import Final
from urllib.parse import quote, unquote

from msgspec import structs

from jobyard.model.files import STATE_FOLDER, FileState
from jobyard.system.digests import hash_file
from jobyard.system.files import Gate, no_gate, remove, remove_quietly
from jobyard.system.former_digests import former_digest, is_former
from jobyard.system.observe import note_digest, observe
from jobyard.system.urls import StorageError, delete, explained, open_store
from jobyard.transfer import archive
from jobyard.transfer.manifest import outermost
from jobyard.transfer.rename import draft_beside, put_in_place
from jobyard.transfer.urls import ObjectLost, copy_once

FILES: Final = "@files"
_FOLDER, _PROGRAM = ".tar", ".x"


class Storage:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        with explained(self.url):
            self._system, self._root = open_store(self.url)

    def check(self) -> None:
        """Raise unless the store can be read, written and emptied, and refuses a second claim."""
        self.keys("allocations")  # first, as some servers make a missing bucket on a write
        probe = f"probe-{os.urandom(6).hex()}"
        self.write(probe, b"first")
        try:
            if self.claim(probe, b"second"):
                remedy = "Use a store that honours If-None-Match."
                raise StorageError(f"{self.url} does not have conditional writes", remedy)
        finally:
            self.remove([probe])

    def keys(self, folder: str) -> list[str]:
        """List the keys in a folder, with one request for each thousand."""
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
        """Write a key unless it exists, and return whether it is `owner`'s. Safe to repeat."""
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
                delete(self._system, list(map(self._path, keys)))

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
                    with open(source, "wb") as stream:
                        archive.pack(stream, ".", [path])
                elif not os.access(path, os.R_OK) or not os.path.isfile(path):
                    raise PermissionError(f"{path} is not a file that can be read")
                url = f"{self.url}/{folder}/{_quoted(path)}@{_quoted(state.digest)}{kind}"
                pairs.append((f"./{source}", url))
                states.append(structs.replace(state, url=url))
            copy_once(pairs)
        if changed := [state for state in states if observe(state.path, state) is not state]:
            self.remove([self.key_of(state.url) for state in changed])
            raise OSError(f"{changed[0].path} changed while it was being stored")
        return states

    def get(self, urls: Mapping[str, str], gate: Gate = no_gate) -> None:
        """Fetch each path from its URL. They get their names only when all have arrived whole."""
        drafts = {path: draft_beside(path) for path in outermost(urls)}
        try:
            for draft in drafts.values():
                remove(draft)
            copy_once([(urls[path], f"./{draft}/object") for path, draft in drafts.items()])
            whole = {path: _restore(path, urls[path], draft) for path, draft in drafts.items()}
            for path, draft in whole.items():
                put_in_place(draft, path, gate)
                if not is_former(digest := path_and_digest(urls[path])[1]):
                    note_digest(path, digest)
        finally:
            for draft in drafts.values():
                remove_quietly(draft)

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


def _quoted(text: str) -> str:
    """Quote a part of a key, as fsspec gives meanings to `*`, `?`, `[` and `::`."""
    return quote(os.fsencode(text))


def _restore(path: str, url: str, draft: str) -> str:
    """Verify the object that was fetched into `draft`, and return the file or folder it holds."""
    file, digest = f"{draft}/object", path_and_digest(url)[1]
    if is_folder(url):
        try:
            with open(file, "rb") as stream:
                archive.unpack(stream, draft, [f"{archive.FILES}/{path}", archive.WHOLE])
        except tarfile.TarError as error:
            raise ObjectLost(f"{url} is damaged: {error}") from None
        if not os.path.exists(f"{draft}/{archive.WHOLE}"):
            raise ObjectLost(f"{url} is damaged: its end is missing")
        return f"{draft}/{archive.FILES}/{path}"
    if mtime := digest.partition("@")[2]:  # a former digest, of size and time
        os.utime(file, ns=(int(mtime), int(mtime)))
    size = os.path.getsize(file)
    if digest != (former_digest(file) if is_former(digest) else hash_file(file, size)):
        raise ObjectLost(f"{url} is damaged")
    if url.endswith(_PROGRAM):
        mode = os.stat(file).st_mode
        os.chmod(file, mode | (mode & 0o444) >> 2)
    return file
