"""Give each machine the caches of an NFS client, between the standard library and the real files.

The model is that of tests/clusters/testbeds/sharedfs.sh, with its default times. It leaves out
`.nfs` files, and descriptors that go stale while they are open. SQLite reaches its files directly.
"""

from __future__ import annotations

import builtins
import contextlib
import errno
import fcntl
import io
import os
import resource
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from stat import S_ISDIR, S_ISLNK, S_ISREG
from types import SimpleNamespace

from campaign.kernel import Kernel

from jobyard.system import mounts

_FILE_LIFE, _FOLDER_LIFE, _LONGEST_LIFE = 3.0, 30.0, 60.0
_FIRST_DESCRIPTOR = 1024  # `select` needs those below
_real = SimpleNamespace(**vars(os))


class _Stale(Exception):
    """The server no longer has a file that the client remembered. The path is walked again."""


@dataclass(eq=False)
class _File:
    """A file or folder on the server. Like an NFS handle, it follows a rename."""

    descriptor: int
    mode: int
    is_shared: bool
    changes: int = 0
    writer: _Client | None = None  # the latest
    names: dict[str, int] = field(default_factory=dict)

    @property
    def path(self) -> str:
        return f"/proc/self/fd/{self.descriptor}"

    def status(self) -> os.stat_result:
        if not (status := os.fstat(self.descriptor)).st_nlink:
            raise _Stale(self)
        if self.is_shared and S_ISDIR(self.mode):  # its real times would not replay
            names = {entry.name: entry.inode() for entry in _real.scandir(self.path)}
            self.changes += names != self.names
            self.names = names
        return status


@dataclass
class _Cached:
    """What one client remembers of a file."""

    status: os.stat_result
    changes: int
    life: float
    until: float
    names: dict[str, _File | None] = field(default_factory=dict)
    is_listed: bool = False


class _Server:
    def __init__(self, root: str) -> None:
        self.root = root
        self.databases: dict[tuple[_File, str], _Client] = {}  # who opened each last
        self._files: dict[tuple[int, int], _File] = {}

    def file(self, path: str, *, follow: bool = False) -> _File:
        status = _real.stat(path, follow_symlinks=follow)
        if (key := (status.st_dev, status.st_ino)) not in self._files:
            low = _real.open(path, os.O_PATH | (0 if follow else os.O_NOFOLLOW))
            descriptor = fcntl.fcntl(low, fcntl.F_DUPFD, _FIRST_DESCRIPTOR)
            _real.close(low)
            is_shared = _real.readlink(f"/proc/self/fd/{descriptor}").startswith(self.root)
            self._files[key] = _File(descriptor, status.st_mode, is_shared)
        return self._files[key]


class _Client:
    def __init__(self, server: _Server, kernel: Kernel) -> None:
        self._server, self._kernel = server, kernel
        self._cache: dict[_File, _Cached] = {}

    def forget(self, file: _File) -> None:
        self._cache.pop(file, None)

    def revalidate(self, file: _File, *, is_own_change: bool = False) -> _Cached:
        """Ask the server. If another client has changed a folder, its names are dropped."""
        status, now, old = file.status(), self._kernel.now, self._cache.get(file)
        life = _FOLDER_LIFE if S_ISDIR(file.mode) else _FILE_LIFE
        new = _Cached(status, file.changes, life, now + life)
        if old and (is_own_change or old.changes == file.changes):
            new.names, new.is_listed = old.names, old.is_listed
        if old and old.changes == file.changes:
            new.life = min(old.life * (2 if old.until <= now else 1), _LONGEST_LIFE)
            new.until = now + new.life
        self._cache[file] = new
        return new

    def attributes(self, file: _File) -> _Cached:
        cached = self._cache.get(file)
        if cached and self._kernel.now < cached.until and file.writer is not self:
            return cached
        return self.revalidate(file)

    def fetch(self, folder: _File, name: str) -> _File | None:
        """Ask the server for a name."""
        folder.status()
        try:
            self.revalidate(file := self._server.file(f"{folder.path}/{name}"))
        except FileNotFoundError:
            file = None
        self._cache[folder].names[name] = file
        return file

    def look_up(self, folder: _File, name: str) -> _File | None:
        if not S_ISDIR(folder.mode):
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
        names = self.attributes(folder).names
        if name in ("", "."):
            return folder
        if name == "..":
            return self._server.file(f"{folder.path}/..")
        is_own_database = self._server.databases.get((folder, name.removesuffix("-wal"))) is self
        if name in names and folder.is_shared and not is_own_database:
            with contextlib.suppress(_Stale):
                if file := names[name]:
                    self.attributes(file)
                return file
        return self.fetch(folder, name)

    def walk(self, path: str, start: _File, *, follow: bool) -> tuple[_File, str, _File | None]:
        """The last folder, the last name, and its file if it seems to have one."""
        folder = self._server.file("/") if path.startswith("/") else start
        *parents, name = path.rstrip("/").split("/")
        for parent in parents:
            folder = _present(self.walk(parent, folder, follow=True)[2])
        file = self.look_up(folder, name)
        if follow and file and S_ISLNK(file.mode):
            return self.walk(_real.readlink("", dir_fd=file.descriptor), folder, follow=True)
        return folder, name, file

    @contextlib.contextmanager
    def changing(self, *places: tuple[_File, str]) -> Iterator[list[str]]:
        """The real paths of names to change. The reply shows whether others had changed any."""
        for folder, _ in places:
            self.revalidate(folder)
        try:
            yield [f"{folder.path}/{name}" for folder, name in places]
        finally:
            for folder, name in places:
                self.revalidate(folder, is_own_change=True)
                self.fetch(folder, name)

    def write(self, file: _File) -> None:
        self.revalidate(file)
        if S_ISREG(file.mode):
            file.changes, file.writer = file.changes + 1, self

    def list(self, folder: _File) -> list[str]:
        """A listing that has to come from the server brings its files' attributes."""
        cached, names = self.revalidate(folder), _real.listdir(folder.path)
        for name in () if cached.is_listed else names:
            self.fetch(folder, name)
        cached.is_listed = True
        return names


def _present(file: _File | None) -> _File:
    if not file:
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
    return file


class Caches:
    def __init__(self, kernel: Kernel, root: str, hosts: tuple[str, ...]) -> None:
        """The `hosts` see `root` through caches. Any other sees it as it is."""
        self._kernel, self._hosts = kernel, hosts
        self._server = _Server(root)
        self._clients: dict[str, _Client] = defaultdict(lambda: _Client(self._server, kernel))
        self._is_bypassed = False

    @contextlib.contextmanager
    def bypassed(self) -> Iterator[None]:
        """For an observer, which must neither be misled by a cache nor refresh one."""
        before, self._is_bypassed = self._is_bypassed, True
        try:
            yield
        finally:
            self._is_bypassed = before

    def install(self) -> None:
        device = os.stat(self._server.root).st_dev
        mounts.has_network_mounts = self._applies
        mounts.is_network = lambda other: other == device and self._applies()
        if not self._hosts:
            return
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        for names, model in (
            ("stat", self._stat),
            ("lstat", lambda call, path, **named: self._stat(call, path, False, **named)),
            ("access", self._access),
            ("readlink", self._readlink),
            ("open", self._open),
            ("listdir", lambda _, path: self._client.list(self._file(path))),
            ("scandir", lambda _, path: _Listing(path, self._client.list(self._file(path)))),
            ("utime chmod truncate", self._set_attributes),
            ("mkdir mkfifo", self._make),
            ("unlink remove rmdir", self._remove),
            ("rename replace", self._rename),
            ("link", self._link),
        ):
            for name in names.split():
                setattr(os, name, self._through(model, getattr(os, name)))
        symlink = self._through(self._make, lambda path, target: _real.symlink(target, path))
        os.symlink = lambda target, path, *_: symlink(path, target)
        builtins.open = io.open = self._through(self._open_file, io.open)
        sqlite3.connect = self._noting_the_writer(sqlite3.connect)

    def _applies(self) -> bool:
        thread = getattr(self._kernel, "thread", None)
        return bool(thread) and not self._is_bypassed and thread.process.host in self._hosts

    @property
    def _client(self) -> _Client:
        return self._clients[self._kernel.process.host]

    def _through(self, model: Callable, call: Callable) -> Callable:
        def cached(path=".", *rest, **named):
            text = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
            is_elsewhere = text.startswith("/") and not text.startswith(self._server.root)
            if not text or is_elsewhere or not self._applies():
                return call(path, *rest, **named)
            for _ in range(1 + text.count("/") + 8):  # each try forgets one stale file
                try:
                    return model(call, text, *rest, **named)
                except _Stale as stale:
                    self._client.forget(*stale.args)
                except OSError as error:
                    raise OSError(error.errno, error.strerror, text) from None
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), text)

        cached.__name__ = call.__name__
        return cached

    def _walk(self, path, follow: bool, dir_fd: int | None = None):
        start = self._server.file(f"/proc/self/fd/{dir_fd}" if dir_fd else ".", follow=True)
        return self._client.walk(os.fspath(path), start, follow=follow)

    def _file(self, path: str, follow: bool = True, dir_fd: int | None = None) -> _File:
        return _present(self._walk(path + "." * path.endswith("/"), follow, dir_fd)[2])

    def _stat(self, _, path, follow_symlinks=True, dir_fd=None):
        return self._client.attributes(self._file(path, follow_symlinks, dir_fd)).status

    def _access(self, call, path, mode, follow_symlinks=True):
        with contextlib.suppress(OSError):
            return call(self._file(path, follow_symlinks).path, mode)
        return False

    def _readlink(self, call, path):
        if not S_ISLNK((file := self._file(path, follow=False)).mode):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return call("", dir_fd=file.descriptor)

    def _open(self, call, path, flags, mode=0o777, dir_fd=None):
        client = self._client
        folder, name, file = self._walk(path, not flags & (os.O_NOFOLLOW | os.O_EXCL), dir_fd)
        if flags & os.O_CREAT and (not file or flags & os.O_EXCL):
            with client.changing((folder, name)) as (real,):
                descriptor = call(real, flags, mode)
            client.write(client.look_up(folder, name))
            return descriptor
        (client.write if flags & os.O_ACCMODE else client.revalidate)(file := _present(file))
        return call(file.path, flags if S_ISLNK(file.mode) else flags & ~os.O_NOFOLLOW, mode)

    def _open_file(self, call, path, *rest, opener=None, **named):
        def through_cache(name, flags):
            return self._open(_real.open, name, flags, 0o666)

        return call(path, *rest, opener=opener or through_cache, **named)

    def _set_attributes(self, call, path, *rest, follow_symlinks=True, **named):
        self._client.write(file := self._file(path, follow_symlinks))
        call(file.path, *rest, **named)

    def _make(self, call, path, *rest, **named):
        with self._client.changing(self._walk(path, follow=False)[:2]) as (real,):
            call(real, *rest, **named)

    def _remove(self, call, path, dir_fd=None):
        folder, name, file = self._walk(path, False, dir_fd)
        _present(file)
        with self._client.changing((folder, name)) as (real,):
            call(real)
        self._client.forget(file)

    def _rename(self, call, path, target):
        folder, name, file = self._walk(path, follow=False)
        _present(file)
        with self._client.changing((folder, name), self._walk(target, follow=False)[:2]) as real:
            call(*real)

    def _link(self, call, path, target, follow_symlinks=True):
        self._client.revalidate(file := self._file(path, follow_symlinks))
        folder, name, _ = self._walk(target, follow=False)
        with self._client.changing((folder, name)):
            call(file.path, name, dst_dir_fd=folder.descriptor)

    def _noting_the_writer(self, connect: Callable) -> Callable:
        def noted(address: str, **named):
            folder, name = os.path.split(address.removeprefix("file:").partition("?")[0])
            if self._applies():
                self._server.databases[self._file(folder or "."), name] = self._client
            return connect(address, **named)

        return noted


class _Listing(contextlib.nullcontext):
    """As much of the result of `os.scandir` as is used."""

    def __init__(self, folder: str, names: list[str]) -> None:
        super().__init__(self)
        self._entries = (_Entry(name, os.path.join(folder, name)) for name in names)

    def __iter__(self) -> _Listing:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)


@dataclass
class _Entry:
    name: str
    path: str

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())
