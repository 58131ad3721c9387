"""See shared files as they are now, past the caches of a network file system.

An NFS client remembers for up to a minute that a name was present or missing, and what size and
time a file had. Two things make it ask the server again. Opening a folder drops what it knew of
the names in it, if the folder has changed. Opening a file renews that file's size and time.
On a local disk, none of this is done.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import islice
from stat import S_IFDIR, S_IFLNK, S_IFMT, S_IFREG, S_ISDIR, S_ISREG
from typing import Final, TypeVar

from msgspec import Struct

from jobyard.model.errors import JobyardError
from jobyard.model.files import is_url
from jobyard.system import mounts
from jobyard.system.parallel import in_parallel

T = TypeVar("T")

PATIENCE: Final = 90.0  # seconds to await a late file; NFS's caches last up to 60 by default

_NOT_THERE: Final = frozenset(
    {errno.ENOENT, errno.ENOTDIR, errno.ESTALE, errno.ELOOP, errno.ENAMETOOLONG, errno.EACCES}
)
_OPEN: Final = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY
_THREADS: Final = 16
_CALLS_A_THREAD: Final = 3
_CACHED_CALL: Final = 150e-6  # seconds; threads would only slow down calls that are this quick
_FIRST_CALLS: Final = 2e-3
# One call lists about a hundred names with their stamps, so a listing pays if it wastes no more
# than this many names for each that is wanted. A folder's size hints at how many it has.
_NAMES_A_CALL: Final = 20
_BYTES_A_NAME: Final = 32
_FEWEST_LISTED: Final = 8
_MOST_OPENED: Final = 200  # files that one `prefetch` opens unasked, at two calls each
_MOST_NAMES_BELOW: Final = 10_000  # of a folder, in the search for the folders in it


class Stamp(Struct, gc=False):
    """What Jobyard uses of `os.stat_result`, in a third of the memory."""

    st_mode: int
    st_ino: int
    st_size: int
    st_mtime_ns: int
    st_ctime_ns: int


Status = os.stat_result | Stamp


class _Folder(Struct):
    """A folder whose stale names have been dropped, if it is on a network file system."""

    path: str
    size: int
    asked: int = 0  # how many of its names have been wanted
    names: Mapping[str, os.DirEntry[str]] | None = None  # all of them, once they are known
    list_at: int = _FEWEST_LISTED

    def want(self, number: int) -> None:
        """Note that more names are wanted, and list the folder once that is the cheaper way."""
        self.asked += number
        most = self.asked * _NAMES_A_CALL
        if self.names is None and self.asked >= self.list_at and self.size <= most * _BYTES_A_NAME:
            self.list_at = 4 * self.asked
            with contextlib.suppress(OSError, ValueError), os.scandir(self.path) as entries:
                names = {entry.name: entry for entry in islice(entries, most + 1)}
                self.names = names if len(names) <= most else None

    def lacks(self, name: str) -> bool:
        return self.names is not None and name not in self.names and name not in ("", ".", "..")


class View:
    """The files as they are at some time after the view was made. It opens each folder once."""

    def __init__(self) -> None:
        self._folders: dict[str, _Folder | None] = {}  # None on a local disk
        self._stamps: dict[str, Stamp | None] = {}
        self._listed: dict[str, _Folder] = {}  # for `file_type`, also on a local disk
        self.may_be_stale = mounts.has_network_mounts()

    def refresh(self, paths: Iterable[str]) -> None:
        """Make this machine forget whether these names were present or missing."""
        if self.may_be_stale:
            self._open_folders({_split(path)[0] for path in paths})

    def prefetch(self, paths: Iterable[str], *, opens: bool | None = None) -> None:
        """Get the stamps of many files, from listings or by parallel calls, for `stat` to give.

        Only a call that `opens` each file is sure to see that another machine has just rewritten
        one in place. By default that is done if the files are few.
        """
        if not self.may_be_stale:
            return
        wanted: dict[str, list[str]] = {}
        for path in dict.fromkeys(paths):
            if path not in self._stamps:
                wanted.setdefault(_split(path)[0], []).append(path)
        self._open_folders(wanted)
        shared = [(one, some) for name, some in wanted.items() if (one := self._folders[name])]
        _in_parallel(lambda pair: pair[0].want(len(pair[1])), shared)
        work = [(folder, path) for folder, some in shared for path in some]
        is_thorough = len(work) <= _MOST_OPENED if opens is None else opens
        _in_parallel(lambda pair: self._take_stamp(*pair, opens=is_thorough), work)

    def refresh_contents(self, paths: Collection[str]) -> None:
        """Make other programs see these files, and the names in these folders, as they are."""
        self.prefetch(paths, opens=True)
        for path in paths if self._stamps else ():
            if (stamp := self._stamps.get(path)) and S_ISDIR(stamp.st_mode):
                _open_folders_below(path)

    def is_shared(self, path: str) -> bool:
        """Whether the file is, or would be, on a network file system."""
        return self.may_be_stale and bool(self._folder(_split(path)[0]))

    def exists(self, path: str) -> bool:
        if path in self._stamps:
            return self._stamps[path] is not None
        if self.may_be_stale and (folder := self._folder(_split(path)[0])):
            folder.want(1)
            if folder.lacks(_split(path)[1]):
                return False
        return os.access(path, os.F_OK)

    def file_type(self, path: str) -> int:
        """`S_IFLNK`, `S_IFDIR`, or `S_IFREG` for any other file. 0 if there is none."""
        parent, slash, name = path.rpartition("/")
        folder = self._listed.get(parent := parent or slash) or self._new_listing(parent)
        if folder.names is None:
            folder.want(1)
        try:
            if folder.names and (entry := folder.names.get(name)):
                return S_IFLNK if entry.is_symlink() else S_IFDIR if entry.is_dir() else S_IFREG
            if folder.lacks(name) and self.is_shared(path):  # a local disk may ignore letter case
                return 0
            kind = S_IFMT(os.lstat(path).st_mode)
        except (OSError, ValueError):
            return 0
        return kind if kind in (S_IFLNK, S_IFDIR) else S_IFREG

    def entries(self, folder: str, wanted: int = 0) -> Mapping[str, os.DirEntry[str]] | None:
        """A folder's listing, if enough of its names are wanted, with these, to pay for it."""
        (found := self._listed.get(folder) or self._new_listing(folder)).want(wanted)
        return found.names

    def stat(self, path: str) -> Status:
        """A file's stamp. Raises `OSError`, as `os.stat` does."""
        if path not in self._stamps:
            if not self.may_be_stale or not (folder := self._folder(_split(path)[0])):
                return os.stat(path)
            folder.want(1)
            self._take_stamp(folder, path, opens=folder.names is None)
        if stamp := self._stamps[path]:
            return stamp
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)

    def _new_listing(self, path: str) -> _Folder:
        shared = self._folder(path) if self.may_be_stale else None
        found = self._listed[path] = shared or _Folder(path or ".", 0)
        return found

    def _take_stamp(self, folder: _Folder, path: str, *, opens: bool) -> None:
        """Look at a file, and keep its stamp.

        Raises `JobyardError` if the server fails, since that does not mean that the file is gone.
        """
        stamp = None
        try:
            if not folder.lacks(_split(path)[1]):
                one = self._open_file(path) if opens else os.stat(path)
                stamp = Stamp(
                    one.st_mode, one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns
                )
        except OSError as error:
            if error.errno not in _NOT_THERE:
                remedy = "Try again when its file system answers."
                raise JobyardError(f"cannot look at {path}: {error.strerror}", remedy) from None
        except ValueError:  # no file can have this name
            pass
        self._stamps[path] = stamp

    def _open_file(self, path: str) -> os.stat_result:
        if os.path.islink(path):
            self._folder(_split(os.path.join(_split(path)[0], os.readlink(path)))[0])
        return _renewed(path, os.stat(path))

    def _folder(self, path: str) -> _Folder | None:
        if path not in self._folders:
            self._open_folders([path])
        return self._folders[path]

    def _open_folders(self, paths: Iterable[str]) -> None:
        """Open these and those above them, from the top, since a folder's name may be stale."""
        levels: dict[int, set[str]] = {}
        for path in paths:
            while path not in self._folders:
                is_top = path in ("", "/") or is_url(path + "/")
                levels.setdefault(0 if is_top else path.count("/") + 1, set()).add(path)
                if is_top:
                    break
                path = _split(path)[0]
        for _, level in sorted(levels.items()):
            for path in sorted(level):
                if not self._folders.get(_split(path)[0]):  # threads only slow a local disk down
                    self._open_folder(path)
            _in_parallel(self._open_folder, sorted(p for p in level if p not in self._folders))

    def _open_folder(self, path: str) -> None:
        found, name = None, path or "."
        try:
            if not is_url(path + "/") and mounts.is_network((status := os.stat(name)).st_dev):
                found = _Folder(name, _renewed(name, status).st_size)
        except OSError as error:
            if self._folders.get(_split(path)[0]):
                found = _Folder(name, 0, names={} if error.errno in _NOT_THERE else None)
        except ValueError:
            pass
        self._folders[path] = found


def refresh(*paths: str) -> None:
    """Make this machine forget whether these names were present or missing."""
    View().refresh(paths)


def stat(path: str) -> Status:
    """The stamp that one file has now. Raises `OSError`, as `os.stat` does."""
    return View().stat(path)


def exists(path: str) -> bool:
    return View().exists(path)


def retry(action: Callable[[], T], path: str) -> T:
    """Do something with a file. If its name seems missing or stale, refresh it and try again."""
    try:
        return action()
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE) or not mounts.has_network_mounts():
            raise
    refresh(path)
    return action()


def listdir(folder: str) -> list[str]:
    """The names in a folder now; none if there is no such folder."""
    try:
        names = retry(lambda: os.listdir(folder), folder)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
            raise
        return []
    return [name for name in names if not is_placeholder(name)]


def is_placeholder(name: str) -> bool:
    """Whether this is NFS's name for a deleted file that some process still has open."""
    return name.startswith(".nfs") and bool(re.fullmatch(r"\.nfs[0-9a-fA-F]{16,}", name))


def _split(path: str) -> tuple[str, str]:
    folder, slash, name = path.rpartition("/")
    return folder or slash, name


def _renewed(path: str, status: os.stat_result) -> os.stat_result:
    """Open a file or a folder for its stamp. To open a pipe or a device would disturb it."""
    if not S_ISDIR(status.st_mode) and not S_ISREG(status.st_mode):
        return status
    try:
        descriptor = os.open(path, _OPEN | (os.O_DIRECTORY if S_ISDIR(status.st_mode) else 0))
    except PermissionError:
        return status
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


def _open_folders_below(top: str) -> None:
    folders, left = [top], _MOST_NAMES_BELOW
    while folders and left > 0:
        with contextlib.suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in islice(entries, left):
                left -= 1
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)


def _in_parallel(action: Callable[[T], object], items: Collection[T]) -> None:
    """Make calls side by side, once they prove to wait for a server. No thread outlives this."""
    work, left = iter(items), len(items)
    due = time.monotonic() + _FIRST_CALLS
    for item in work:
        action(item)
        left, due = left - 1, due + _CACHED_CALL
        if time.monotonic() > due:
            break
    in_parallel(action, work, min(_THREADS, left // _CALLS_A_THREAD))
