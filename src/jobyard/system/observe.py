"""Look at files. Contents are read only when the stamp has changed."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from stat import S_ISDIR, S_ISREG
from typing import TYPE_CHECKING, Final, TypeVar

from msgspec import structs

from jobyard.model.errors import JobyardError
from jobyard.model.files import STATE_FOLDER, FileState, folders_above, is_url
from jobyard.system import digests, fresh
from jobyard.system.digests import LARGE, OnRead
from jobyard.system.former_digests import carried_over, is_former
from jobyard.system.fresh import Status, View, is_placeholder
from jobyard.system.names import leads_back
from jobyard.system.parallel import in_parallel

if TYPE_CHECKING:
    from jobyard.system.url_catalogue import Catalogue

T = TypeVar("T")

_LOCAL: Final = "file://"
_OPENING: Final = 16 << 10  # bytes that could be read in the time that it takes to open a file
_MOST_THREADS: Final = 8


def observe(
    path: str,
    known: FileState | None = None,
    view: View | None = None,
    *,
    reads_large: bool = True,
    on_read: OnRead | None = None,
) -> FileState | None:
    """A file's state: `known` itself if its stamp still holds, and None if there is no such file.

    Without a `view`, the file is taken as this machine last saw it. Without `reads_large`, a file
    that would take long comes back `is_unread`, for a `Hasher`.
    """
    try:
        status = view.stat(path) if view else os.stat(path)
        if S_ISDIR(status.st_mode):
            return _observe_folder(path, status.st_ino, known, view, reads_large, on_read)
        if known:
            stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if stamp != (known.size, known.mtime, known.ctime):
                status = fresh.stat(path)  # the stamp that differs may itself be out of date
            elif "@" not in known.digest or known.hash:
                return known
    except (OSError, ValueError):
        return _observe_url(path, known) if is_url(path) else None
    size, mtime, ctime = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    digest = _file_digest(path, status, reads_large, on_read)
    found = FileState(path, digest, size, mtime, ctime, status.st_ino)
    return _successor(found, known) if known else found


def note_digest(path: str, digest: str) -> None:
    """Take a verified copy's digest from its original, so that it is not read again."""
    if (status := os.stat(path)).st_size >= LARGE and S_ISREG(status.st_mode):
        digests.cache_digest(path, _stamp(status), digest)


@cache
def reading_threads() -> int:
    """Two even on one core, so that a huge file does not hold up all others."""
    from jobyard.system import machine

    return max(2, min(machine.cores(), _MOST_THREADS))


def measure(path: str, view: View | None = None) -> tuple[int, int] | None:
    """Size and modification time, without reading any contents."""
    try:
        status = view.stat(path) if view else os.stat(path)
    except (OSError, ValueError):
        found = _observe_url(path, None) if is_url(path) else None
        return (found.size, found.mtime) if found else None
    if S_ISDIR(status.st_mode):
        return _totals(list(walk(path, view, follows=True)))
    return status.st_size, status.st_mtime_ns


def exists(path: str, view: View | None = None) -> bool:
    is_there = view.exists(path) if view else os.access(path, os.F_OK)
    return is_there or (is_url(path) and bool(_observe_url(path, None)))


@cache
def catalogue() -> Catalogue:
    """What this process has learnt of URLs, which stands until `forget_urls`."""
    from jobyard.system.url_catalogue import Catalogue

    return Catalogue()


def forget_urls() -> None:
    catalogue.cache_clear()


def url_state(url: str, known: Catalogue) -> FileState | None:
    """The state of what is behind a URL. Raises `StorageError`."""
    if not url.startswith(_LOCAL):
        return known.state(url)
    found = observe(url.removeprefix(_LOCAL))
    return found and structs.replace(found, path=url)


def urls_below(url: str) -> set[str]:
    """The files and folders in the folder behind a URL, at any depth."""
    if url.startswith(_LOCAL):
        files = [_LOCAL + path for path, _ in walk(url.removeprefix(_LOCAL))]
    else:
        files = _ask_catalogue(lambda catalogue: catalogue.files_below(url))
    folders = (one for file in files for one in folders_above(file) if len(one) > len(url))
    return {*files, *folders}


def _ask_catalogue(question: Callable[[Catalogue], T]) -> T:
    """A store that fails raises `JobyardError`: its silence does not mean that a file is gone."""
    from jobyard.system.urls import StorageError

    try:
        return question(catalogue())
    except StorageError as error:
        raise error.for_user() from None


def is_unchanged(known: FileState) -> bool:
    """Whether a file holds now what it held then."""
    found = observe(known.path, known, view := View(), reads_large=False)
    if found and found.is_unread and found.size == known.size and found.stamp != known.stamp:
        found = observe(known.path, known, view)
    elif found and found.stamp == known.stamp and not is_url(known.path):
        return True
    return found is not None and found.digest == known.digest


def have_stamps(files: Sequence[FileState]) -> bool:
    """Whether these are all plain files that nothing has touched since. It reads none of them."""
    view = View()
    try:
        view.prefetch([one.path for one in files], opens=True)
        return all(
            (now.st_size, now.st_mtime_ns, now.st_ctime_ns) == (one.size, one.mtime, one.ctime)
            for one in files
            for now in [view.stat(one.path)]
        )
    except (OSError, ValueError, JobyardError):
        return False


def walk(
    folder: str, view: View | None = None, *, opens: bool | None = None, follows: bool = False
) -> Iterator[tuple[str, Status]]:
    """Every file that `list_below` finds, with its status."""
    _, paths = list_below(folder, follows=follows)
    if view:
        view.prefetch(paths, opens=opens)
    for path in paths:
        try:
            yield path, view.stat(path) if view else os.stat(path)
        except OSError:
            continue


def list_below(folder: str, *, follows: bool) -> tuple[list[str], list[str]]:
    """List a folder and those below it, and the files in them, in a fixed order.

    With `follows`, those that count as its contents: linked subfolders do, and Python's caches,
    which a mere import writes, do not.
    """
    parents: list[str] = []
    paths: list[str] = []
    for parent, folders, files in os.walk(folder, followlinks=follows):
        folders[:] = sorted(n for n in folders if n != STATE_FOLDER and not is_placeholder(n))
        if follows:
            wanted = (name for name in folders if name != "__pycache__")
            folders[:] = [name for name in wanted if not leads_back(os.path.join(parent, name))]
        parents.append(parent)
        paths += [os.path.join(parent, n) for n in sorted(files) if not is_placeholder(n)]
    return parents, paths


def _observe_url(url: str, known: FileState | None) -> FileState | None:
    found = _ask_catalogue(lambda catalogue: url_state(url, catalogue))
    return known if found and known and found.digest == known.digest else found


def _successor(found: FileState, known: FileState) -> FileState:
    if not found.size:
        found.made_by = known.made_by
    if found.is_unread:
        return known if known.is_unread and found.stamp == known.stamp else found
    return carried_over(found, known) if is_former(known.digest) else found


def _stamp(status: Status) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _file_digest(path: str, status: Status, reads_large: bool, on_read: OnRead | None) -> str:
    if not (size := status.st_size) or not S_ISREG(status.st_mode):
        return digests.EMPTY
    try:
        if size < LARGE:
            return digests.hash_file(path, size, on_read)
        if digest := digests.cached_digest(path, _stamp(status)):
            return digest
        if reads_large:
            digests.await_next_tick(status.st_ctime_ns)
            digest = digests.hash_file(path, size, on_read)
            digests.cache_digest(path, _stamp(status), digest)  # a later change has another stamp
            return digest
    except OSError:
        pass  # the job may be able to read what we cannot
    return f"{size}@{status.st_mtime_ns}"


def _totals(files: list[tuple[str, Status]]) -> tuple[int, int]:
    size = sum(status.st_size for _, status in files)
    return size, max((status.st_mtime_ns for _, status in files), default=0)


def _folder_stamp(files: list[tuple[str, Status]]) -> tuple[int, int, int]:
    changed = [(path, status.st_ctime_ns) for path, status in files]
    return *_totals(files), zlib.crc32(ascii(changed).encode())


def _observe_folder(
    folder: str,
    inode: int,
    known: FileState | None,
    view: View | None,
    reads_large: bool,
    on_read: OnRead | None,
) -> FileState:
    files = list(walk(folder, view, follows=True))
    stamp = _folder_stamp(files)
    if known and known.stamp == stamp and not is_former(known.contents):
        return known
    if known and (view := View()).is_shared(folder + "/"):  # as for a file
        stamp = _folder_stamp(files := list(walk(folder, view, opens=True, follows=True)))
    digest_of = partial(_folder_digest, folder, files, on_read)
    if stamp[0] + len(files) * _OPENING < LARGE:
        digest = digest_of(1)
    elif not (digest := digests.cached_digest(folder, stamp)) and reads_large:
        digests.await_next_tick(max(status.st_ctime_ns for _, status in files))
        digests.cache_digest(folder, stamp, digest := digest_of(reading_threads()))
    found = FileState(folder, digest or f"{stamp[0]}@{stamp[1]}", *stamp, inode)
    return _successor(found, known) if known else found


def _folder_digest(
    folder: str, files: list[tuple[str, Status]], on_read: OnRead | None, threads: int
) -> str:
    found: dict[str, str] = {}

    def read(file: tuple[str, Status]) -> None:
        found[file[0]] = _file_digest(*file, True, on_read)

    in_parallel(read, files, threads - 1)
    return digests.hash_listing(folder, found)
