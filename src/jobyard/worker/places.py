"""The two kinds of end that a copy can have: a path here, and an fsspec URL."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import stat
from collections.abc import Iterator, Mapping
from typing import IO, Any, Final, NamedTuple

from jobyard.worker import outputs

_URL: Final = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")


class Listing(NamedTuple):
    """Names are relative, and the empty one is the thing itself."""

    files: dict[str, int]  # with their sizes
    folders: list[str]
    links: dict[str, str]  # those that do not lead to a file, with their targets

    def members(self) -> dict[str, Listing]:
        names = *self.files, *self.folders, *self.links
        tops = sorted({name.partition("/")[0] for name in names if name})
        members = {top: Listing({}, [], {}) for top in tops}
        for name in filter(None, names):
            top, _, rest = name.partition("/")
            if name in self.files:
                members[top].files[rest] = self.files[name]
            elif name in self.links:
                members[top].links[rest] = self.links[name]
            else:
                members[top].folders.append(rest)
        return members


def place_of(text: str, options: Mapping[str, Mapping[str, Any]] | None = None) -> Place:
    if not (match := _URL.match(text)) or match[1] == "file":
        return Place(text.removeprefix("file://").rstrip("/") or "/")
    try:
        import fsspec
    except ImportError:
        raise ImportError("URLs need fsspec: pip install fsspec") from None
    system, path = fsspec.core.url_to_fs(text, **(options or {}).get(match[1], {}))
    return _Remote(path.rstrip("/"), system)


class Place:
    is_local = True
    is_object = False  # in an object store

    def __init__(self, path: str) -> None:
        self.path = path

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> Place:
        return self._at(posixpath.join(self.path, name)) if name else self

    @property
    def parent(self) -> Place:
        return self._at(posixpath.dirname(self.path))

    def _at(self, path: str) -> Place:
        return Place(path)

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    def size(self) -> int:
        return os.path.getsize(self.path)

    def listing(self, fleeting: str = "") -> Listing:
        """A link to a file counts as that file, which may not outlive the copy. So does one to a
        folder within `fleeting`. A link to any other folder still leads there from the copy."""
        found, names, followed = Listing({}, [], {}), [""], set[str]()
        for name in names:
            path = (self / name).path
            if name and os.path.islink(path) and (link := self._link(name, fleeting, followed)):
                found.links[name] = link
            elif stat.S_ISDIR((status := os.stat(path)).st_mode):
                found.folders.append(name)
                names += (posixpath.join(name, member) for member in os.listdir(path))
            elif stat.S_ISREG(status.st_mode):
                found.files[name] = status.st_size
            else:
                raise OSError(f"{path} is neither a file nor a folder")
        return found

    def _link(self, name: str, fleeting: str, followed: set[str]) -> str:
        """The target for the copy of a link, or nothing if it is to be followed."""
        if not os.path.isdir(path := (self / name).path):
            return "" if os.path.isfile(path) else os.readlink(path)
        real, top = os.path.realpath(path), os.path.realpath(self.path)
        if _is_within(real, top):
            return os.path.relpath(real, os.path.dirname(f"{top}/{name}"))
        if fleeting and real not in followed and _is_within(real, os.path.realpath(fleeting)):
            followed.add(real)
            return ""
        return target if os.path.isabs(target := os.readlink(path)) else real

    def reader(self) -> IO[bytes]:
        return open(self.path, "rb", buffering=0)

    @contextlib.contextmanager
    def writer(self, like: Place) -> Iterator[IO[bytes]]:
        """On the disk when this ends: the original may be deleted next."""
        with open(self.path, "xb") as file:
            yield file
            file.flush()
            if like.is_local:
                status = os.stat(like.path)
                with contextlib.suppress(PermissionError):  # some file systems have no modes
                    os.chmod(self.path, status.st_mode & 0o777 | stat.S_IRUSR)
                    os.utime(self.path, ns=(status.st_atime_ns, status.st_mtime_ns))
            os.fsync(file.fileno())

    def make_folder(self) -> None:
        os.makedirs(self.path or ".", exist_ok=True)

    def link_to(self, target: str) -> None:
        os.symlink(target, self.path)

    def rename(self, to: Place) -> None:
        """A folder is added to one that has appeared there meanwhile."""
        try:
            os.replace(self.path, to.path)
        except OSError:
            if os.path.islink(self.path) or not (self.is_folder() and to.is_folder()):
                raise
            for name in os.listdir(self.path):
                (self / name).rename(to / name)
            os.rmdir(self.path)

    def remove(self) -> None:
        outputs.remove(self.path)


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


class _Remote(Place):
    is_local = False

    def __init__(self, path: str, system: Any) -> None:
        super().__init__(path)
        self._system = system
        self.is_object = system.async_impl and not system.root_marker

    def __str__(self) -> str:
        return str(self._system.unstrip_protocol(self.path))

    def _at(self, path: str) -> Place:
        return _Remote(path, self._system)

    def exists(self) -> bool:
        self._system.invalidate_cache()
        return bool(self._system.exists(self.path))

    def is_folder(self) -> bool:
        return bool(self._system.isdir(self.path))

    def size(self) -> int:
        return int(self._system.size(self.path))

    def listing(self, fleeting: str = "") -> Listing:
        self._system.invalidate_cache()
        if (info := self._system.info(self.path))["type"] != "directory":
            return Listing({"": self._size_in(info)}, [], {})
        files = {
            path[len(self.path) :].lstrip("/"): self._size_in(info)
            for path, info in self._system.find(self.path, detail=True).items()
            if not path.endswith("/")  # an object that only stands for a folder
        }
        for name in files:
            if {"", ".", ".."} & set(name.split("/")):
                raise OSError(f"it holds {name!r}, which is not a safe name for a file")
        return Listing(files, sorted({"", *map(posixpath.dirname, files)}), {})

    def _size_in(self, info: Mapping[str, Any]) -> int:
        if info.get("size") is None:
            raise OSError("its server does not give its size, so a copy could not be verified")
        return int(info["size"])

    def reader(self) -> IO[bytes]:
        file: IO[bytes] = self._system.open(self.path, "rb")
        return file

    @contextlib.contextmanager
    def writer(self, like: Place) -> Iterator[IO[bytes]]:
        file = self._system.open(self.path, "wb")
        try:
            yield file
            file.close()
        except BaseException:
            if not self.is_object:
                file.close()
                raise
            file.closed = True  # closing would make an object of the part that is written
            with contextlib.suppress(Exception):
                file.discard()
            raise

    def make_folder(self) -> None:
        # An object store has no folders, and would make a misspelt bucket.
        if not self.is_object:
            self._system.makedirs(self.path, exist_ok=True)

    def link_to(self, target: str) -> None:
        raise OSError(f"it holds a link to {target}, which cannot be stored there")

    def rename(self, to: Place) -> None:
        if not self.is_folder():
            self._move_file(to)
            return
        for name in self.listing().files:
            (to / name).parent.make_folder()
            _Remote((self / name).path, self._system)._move_file(to / name)
        self.remove()

    def _move_file(self, to: Place) -> None:
        from fsspec import AbstractFileSystem

        if type(self._system).mv is not AbstractFileSystem.mv:
            self._system.mv(self.path, to.path)
        else:  # that one would take brackets in a name for a pattern
            self._system.cp_file(self.path, to.path)
            self._system.rm_file(self.path)

    def remove(self) -> None:
        if not self.exists():
            return
        if not self.is_folder():
            self._system.rm_file(self.path)
        elif not re.search(r"[*?\[]", self.path):
            self._system.rm(self.path, recursive=True)
        else:  # that would take it for a pattern
            for name in self.listing().files:
                self._system.rm_file((self / name).path)
