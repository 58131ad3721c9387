"""Look at the files behind references, and keep account of all that was looked at."""

from __future__ import annotations

import fnmatch
import os
import re
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterable
from stat import S_ISDIR, S_ISREG
from typing import Final

from msgspec import Struct

from jobyard.model.files import FileState
from jobyard.model.fingerprint import variable_digest
from jobyard.model.references import References, Scan
from jobyard.system import fresh
from jobyard.system.fresh import View

Stamp = tuple[int, int, int]

_READING: Final = 2  # raise it whenever a reader changes, so that stored scans are made again
ABSENT: Final = (-1, 0, 0)
_FOLDER: Final = (-2, 0, 0)


class Evidence(Struct):
    """All that a search went by. While it holds, another would find the same."""

    stamps: dict[str, Stamp] = {}  # a folder that was listed has a slash at its end
    variables: dict[str, str] = {}  # to digests, since a value may be a secret
    import_path: list[str] = []

    def holds(self) -> bool:
        view = View()
        view.prefetch([path for path in self.stamps if path[-1] != "/"], opens=True)
        return (
            self.import_path in ([], sys.path)
            and all(_digest(name) == digest for name, digest in self.variables.items())
            and all(_stamp(view, path) == stamp for path, stamp in self.stamps.items())
        )

    @property
    def latest_change(self) -> int:
        return max((stamp[2] for stamp in self.stamps.values()), default=0)


class FileProbe:
    def __init__(
        self,
        state_of: Callable[[str], FileState | None],
        scans: Iterable[Scan],
        save_scan: Callable[[Scan], None],
    ) -> None:
        self.evidence = Evidence()
        self._state_of = state_of
        self._scans = {scan.path: scan for scan in scans}
        self._save_scan = save_scan
        self._view: View | None = None
        self._recent: dict[str, Stamp] = {}
        self._listings: dict[str, tuple[Stamp, list[str]]] = {}

    def look_again(self) -> None:
        self._view = None
        self._recent.clear()

    def stamp(self, path: str) -> Stamp:
        if not (stamp := self._recent.get(path)):
            self._view = self._view or View()
            stamp = self._recent[path] = self.evidence.stamps[path] = _stamp(self._view, path)
        return stamp

    def is_file(self, path: str) -> bool:
        return self.stamp(path)[0] >= 0

    def is_folder(self, path: str) -> bool:
        return self.stamp(path) is _FOLDER

    def file(self, path: str) -> FileState | None:
        return self._state_of(path) if self.is_file(path) else None

    def names_in(self, folder: str) -> list[str]:
        """List a folder, sorted. It is read again only when it has changed."""
        stamp, (known, names) = self.stamp(folder + "/"), self._listings.get(folder, (ABSENT, []))
        if stamp != known:
            try:
                names = sorted(fresh.listdir(folder))
            except OSError:
                names = []
            self._listings[folder] = stamp, names
        return names

    def names_like(self, folder: str, pattern: str) -> list[str]:
        """List the names in a folder that a shell's pattern matches."""
        return names_like(self.names_in(folder), pattern)

    def variable(self, name: str) -> str | None:
        if name not in self.evidence.variables:
            self.evidence.variables[name] = _digest(name)
        return os.environ.get(name)

    def import_path(self) -> list[str]:
        self.evidence.import_path = list(sys.path)
        return self.evidence.import_path

    def scan(self, path: str, version: str, read: Callable[[], tuple[str, References]]) -> Scan:
        """What `read` gives, unless that is stored for this `version` of the file."""
        version = f"{_READING} {version}"
        if (scan := self._scans.get(path)) is None or scan.version != version:
            try:
                scan = self._scans[path] = Scan(path, version, *read())
            except OSError:  # the job may be able to read what we cannot
                return Scan(path, version, "", ())
            self._save_scan(scan)
        return scan


def names_like(names: list[str], pattern: str) -> list[str]:
    """List those of the sorted names that a shell's pattern matches."""
    # Each of many jobs may have a pattern of its own, so the literal ends narrow it down.
    start, *_, end = re.split(r"[][*?]", pattern)
    names = names[bisect_left(names, start) : bisect_left(names, start + chr(sys.maxunicode))]
    names = [name for name in names if name.endswith(end) and (start or name[:1] != ".")]
    return fnmatch.filter(names, pattern) if names else []


def _digest(name: str) -> str:
    return variable_digest(name, os.environ[name]) if name in os.environ else ""


def _stamp(view: View, path: str) -> Stamp:
    is_listed = path.endswith("/")
    try:
        status = view.stat(path[:-1] if is_listed else path)
    except (OSError, ValueError):
        return ABSENT
    if S_ISREG(status.st_mode) or is_listed:
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return _FOLDER if S_ISDIR(status.st_mode) else ABSENT
