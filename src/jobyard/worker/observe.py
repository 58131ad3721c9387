"""Look at files. Contents are read only when the stamp has changed."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Iterator
from functools import cache
from hashlib import sha256
from stat import S_ISDIR, S_ISREG
from typing import TYPE_CHECKING, Final, TypeVar

from jobyard.model.files import STATE_FOLDER, FileState, is_url

if TYPE_CHECKING:
    from jobyard.worker.catalogue import Catalogue

T = TypeVar("T")

LARGEST_HASHED: Final = 128 << 20  # above this, size and modification time stand for the contents
_EMPTY: Final = sha256().hexdigest()[:32]


def observe(path: str, known: FileState | None = None) -> FileState | None:
    """`known` itself if its stamp still holds, and None if there is no such file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return _observe_url(path, known) if is_url(path) else None
    if S_ISDIR(status.st_mode):
        return _observe_folder(path, status.st_ino, known)
    size, mtime, ctime = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    if known and known.ctime == ctime and known.mtime == mtime and known.size == size:
        return known
    digest = _digest(path, status, size <= LARGEST_HASHED)
    return FileState(path, digest, size, mtime, ctime, status.st_ino)


def measure(path: str) -> tuple[int, int] | None:
    """Size and modification time, without reading any contents."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        found = _observe_url(path, None) if is_url(path) else None
        return (found.size, found.mtime) if found else None
    if S_ISDIR(status.st_mode):
        return _totals(list(walk(path)))
    return status.st_size, status.st_mtime_ns


def exists(path: str) -> bool:
    return os.access(path, os.F_OK) or (is_url(path) and bool(_observe_url(path, None)))


@cache
def catalogue() -> Catalogue:
    """What this process has learnt of URLs, which stands until `forget_urls`."""
    from jobyard.worker.catalogue import Catalogue

    return Catalogue()


def forget_urls() -> None:
    catalogue.cache_clear()


def ask_catalogue(question: Callable[[Catalogue], T]) -> T:
    """A store that fails raises `JobyardError`: its silence does not mean that a file is gone."""
    from jobyard.worker.store_faults import StorageError

    try:
        return question(catalogue())
    except StorageError as error:
        raise error.for_user() from None


def is_unchanged(known: FileState) -> bool:
    found = observe(known.path, known)
    return found is not None and found.digest == known.digest


def walk(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    """Every file below a folder, in a fixed order. Links to folders are not followed."""
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if name != STATE_FOLDER)
        for name in sorted(files):
            path = os.path.join(parent, name)
            try:
                yield path, os.stat(path)
            except OSError:
                continue


def _observe_url(url: str, known: FileState | None) -> FileState | None:
    found = ask_catalogue(lambda catalogue: catalogue.state(url))
    return known if found and known and found.digest == known.digest else found


def _digest(path: str, status: os.stat_result, read: bool) -> str:
    if not status.st_size or not S_ISREG(status.st_mode):
        return _EMPTY
    if read:
        try:
            descriptor, hasher = os.open(path, os.O_RDONLY), sha256()
            try:
                while chunk := os.read(descriptor, min(status.st_size + 1, 1 << 20)):
                    hasher.update(chunk)
            finally:
                os.close(descriptor)
            return hasher.hexdigest()[:32]
        except OSError:
            pass  # the job may be able to read what we cannot
    return f"{status.st_size}@{status.st_mtime_ns}"


def _totals(files: list[tuple[str, os.stat_result]]) -> tuple[int, int]:
    size = sum(status.st_size for _, status in files)
    return size, max((status.st_mtime_ns for _, status in files), default=0)


def _observe_folder(folder: str, inode: int, known: FileState | None) -> FileState:
    files = list(walk(folder))
    size, mtime = _totals(files)
    stamp = zlib.crc32(ascii([(path, status.st_ctime_ns) for path, status in files]).encode())
    if known and (known.size, known.mtime, known.ctime) == (size, mtime, stamp):
        return known
    hasher = sha256()
    for path, status in files:
        digest = _digest(path, status, size <= LARGEST_HASHED)
        hasher.update(os.fsencode(f"{path[len(folder) :]}\0{digest}\0"))
    return FileState(folder, hasher.hexdigest()[:32], size, mtime, stamp, inode)
