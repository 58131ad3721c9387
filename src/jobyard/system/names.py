"""Follow links and `..`, to find the other names of a file. Each folder is resolved once."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Collection, Container, Iterator
from stat import S_IFDIR, S_IFLNK
from typing import Final

from jobyard.model.files import STATE_FOLDER, folders_above, is_url
from jobyard.system.fresh import View

_MOST_LINKS: Final = 40  # in one chain, as in Linux


class Names:
    """Resolves links and `..` in paths.

    Names inside the project's folder are relative, and that folder is `.`. Others are absolute.

    No file need exist: a link to nothing is followed too.
    """

    def __init__(self) -> None:
        self.view = View()
        self._here = os.getcwd()
        self._folders: dict[str, list[str]] = {".": [], "/": ["."] if self._here == "/" else []}

    def further(self, path: str, links: int = 0) -> list[str]:
        """What a name becomes as one link after another is followed. The last is the real one."""
        if path in self._folders:
            return self._folders[path]
        if links > _MOST_LINKS or is_url(path):
            return []
        folder, name = split(path)
        above = self.further_for_folder(folder, links)
        real = above[-1] if above else folder
        if name == "..":
            return [split(self._here if real == "." else real)[0]]
        found = [join(one, name) for one in above]
        if (last := join(real, name)) == self._here:
            found.append(".")
        elif self.view.file_type(last) == S_IFLNK:
            with contextlib.suppress(OSError):
                target = _tidy(join(real, os.readlink(last)))
                found += [] if ".." in target.split("/") else [target]
                found += self.further(target, links + 1)
        return found

    def further_for_folder(self, folder: str, links: int = 0) -> list[str]:
        """As `further`, and remembered."""
        if folder not in self._folders:
            above, _, name = folder.rpartition("/")
            is_simple = name != ".." and folder != self._here and self._folders.get(above) == []
            if is_simple and self.view.file_type(folder) != S_IFLNK:
                return self._folders.setdefault(folder, [])
            unknown = [folder]
            while (above := split(unknown[-1])[0]) not in self._folders:
                unknown.append(above)
            for one in reversed(unknown):
                self._folders[one] = [] if is_url(one + "/") else self.further(one, links)
        return self._folders[folder]

    def real(self, path: str) -> str:
        further = self.further(path)
        return further[-1] if further else path

    def real_folder(self, folder: str) -> str:
        further = self.further_for_folder(folder)
        return further[-1] if further else folder

    def entry(self, path: str) -> str:
        """The real name of a file that may itself be a link, as an output may."""
        folder, name = split(path)
        return join(further[-1], name) if (further := self.further_for_folder(folder)) else path

    def absolute(self, path: str) -> str:
        return self._here if path == "." else join(self._here, path)

    def detours(self, folders: Collection[str]) -> list[str]:
        """Those of these folders whose last part is a link or `..`."""
        by_parent = defaultdict(list)
        for folder in folders:
            by_parent[folder.rpartition("/")[0]].append(folder)
        found = []
        for parent, some in by_parent.items():
            if (dots := join(parent or ".", "..")) in folders:
                found.append(dots)
            if parent and not self.view.exists(parent):
                continue
            entries = self.view.entries(parent, len(some)) if parent else None
            if entries is None or any(map(os.DirEntry.is_symlink, entries.values())):
                found += [one for one in some if self.view.file_type(one) == S_IFLNK]
        return found

    def links_in(self, folder: str) -> Iterator[str]:
        """The links at any depth in a folder, and in the folders that they lead to."""
        stack = [folder]
        while stack:
            with contextlib.suppress(OSError), os.scandir(parent := stack.pop()) as entries:
                for entry in entries:
                    if entry.is_symlink():
                        yield (path := join(parent, entry.name))
                        if os.path.isdir(path) and not leads_back(path):
                            stack.append(path)
                    elif entry.is_dir() and entry.name != STATE_FOLDER:
                        stack.append(join(parent, entry.name))

    def is_folder(self, path: str) -> bool:
        return self.view.file_type(self.real(path)) == S_IFDIR


def leads_back(link: str) -> bool:
    """Whether this is a link to a folder that holds it or the project, which no walk enters."""
    if not os.path.islink(link):
        return False
    target = os.path.join(os.path.realpath(link), "")
    return any(
        os.path.join(os.path.realpath(folder), "").startswith(target)
        for folder in (".", *folders_above(link))
    )


def lies_behind_link(path: str, outputs: Container[str]) -> bool:
    """Whether an output lies behind a link that its job made, and so is someone else's file."""
    return any(folder in outputs and os.path.islink(folder) for folder in folders_above(path))


def split(path: str) -> tuple[str, str]:
    folder, slash, name = path.rpartition("/")
    return folder or slash or ".", name


def join(folder: str, name: str) -> str:
    if folder == "." or name.startswith("/"):
        return name
    return f"/{name}" if folder == "/" else f"{folder}/{name}"


def _tidy(path: str) -> str:
    parts = "/".join(part for part in path.split("/") if part not in ("", "."))
    return f"/{parts}" if path.startswith("/") else parts or "."
