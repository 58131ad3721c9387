"""Find the name that a job gives to a file which another reaches through a link or `..`."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from itertools import chain, islice
from stat import S_IFLNK, S_IFREG

from jobyard.model.files import folders_above
from jobyard.model.job import Job
from jobyard.plan import faults
from jobyard.system.names import Names, join, split


class Aliases:
    """Finds the other names under which jobs know a file.

    Jobs keep the names that the workflow gave them, in their commands and in their records.
    """

    def __init__(self, hints: Mapping[str, str], is_output: Callable[[str], bool]) -> None:
        self.files = Names()
        self._hints = hints
        self._is_output = is_output
        self._written: dict[str, dict[str, None]] = {}  # by real folder, its names in outputs
        self._has_absolute = False  # some outputs are named by an absolute path
        self._others: dict[str, list[str]] = {}  # of folders
        self._real: dict[str, str] = {}  # inputs that are links, by where they end
        self._listings: dict[str, Mapping[str, os.DirEntry[str]]] = {}  # where there are no others
        self._output_folders: set[str] = set()  # of the graph, with all above them
        self._detours: list[str] = []  # where those of them end that are links or `..`
        self._entries: dict[str, tuple[str, Job]] = {}  # outputs, by their real names
        self._noted = self._checked = 0  # how many paths have been considered for these two

    def look_again(self) -> None:
        """Forget what was seen of links, since jobs may have made more."""
        self.files, self._others, self._listings = Names(), {}, {}

    def add_folders(self, folders: Collection[str]) -> None:
        """Note folders that outputs are said to lie in."""
        self._has_absolute |= any(folder.startswith("/") for folder in folders)
        for folder in self.files.detours({*folders, *chain(*map(folders_above, folders))}):
            real = self.files.real_folder(folder)
            if not _is_made(folder, self._is_output):
                self._written.setdefault(real, {})[folder] = None
        self._others, self._listings = {}, {}

    def is_mere_file(self, path: str) -> bool:
        """Whether it is there, is no link or folder, and has no other name that a job may use."""
        folder, slash, name = path.rpartition("/")
        if (entries := self._listings.get(folder)) and name in entries:
            return entries[name].is_file(follow_symlinks=False)
        if self._hints or self.others_for_folder(folder or slash or "."):
            return False
        if entries := self.files.view.entries(folder or slash):
            self._listings[folder] = entries
        return self.files.view.file_type(path) == S_IFREG

    def others(self, path: str) -> list[str]:
        """The other names under which a job might make this file, nearest first."""
        found = [self._hints[path]] if path in self._hints else []
        folder, name = split(path)
        if name != "..":
            found += [join(one, name) for one in self.others_for_folder(folder)]
        if name == ".." or self.files.view.file_type(path) == S_IFLNK:
            found += (further := self.files.further(path))
            if further:
                self._real[further[-1]] = path
                folder, name = split(further[-1])
                found += [join(one, name) for one in self.others_for_folder(folder)]
        return [one for one in dict.fromkeys(found) if one != path]

    def others_for_folder(self, folder: str) -> list[str]:
        if (found := self._others.get(folder)) is None:
            found = self.files.further_for_folder(folder).copy()
            real = found[-1] if found else folder
            if self._written:
                for above in real, *folders_above(real), "/" if real.startswith("/") else ".":
                    rest = real if above == "." else real[len(above) :].lstrip("/")
                    names = self._written.get(above, ())
                    found += [join(one, rest) if above != real else one for one in names]
            found = self._others[folder] = [
                one for one in found if one != folder and (self._has_absolute or one[0] != "/")
            ]
        return found

    def check_outputs(self, known: Mapping[str, Job | None]) -> dict[str, str]:
        """Refuse two outputs that are one file. Returns the sources that are outputs after all.

        Such a source was missed because the link to it lies below a wildcard.
        """
        files = self.files
        self._note_detours(known)
        if not self._may_meet():
            return {}
        read: dict[str, list[str]] = {}
        for folder in {split(path)[0] for path, job in known.items() if not job}:
            read.setdefault(files.real_folder(folder), []).append(folder)
        hints = {}
        unchecked, self._checked = islice(known.items(), self._checked, None), len(known)
        for path, job in unchecked:
            if not job or path not in job.outputs:
                continue
            folder, name = split(path)
            real = files.real_folder(folder)
            if real != folder and _is_made(folder, lambda one: _is_output(one, known)):
                continue
            entry = join(real, name)
            if (other := self._entries.setdefault(entry, (path, job)))[0] != path:
                raise faults.one_file(other, (path, job))
            for source in *(join(one, name) for one in read.get(real, ())), self._real.get(entry):
                if source and known.get(source, job) is None:
                    hints[source] = path
        return hints

    def _note_detours(self, known: Mapping[str, Job | None]) -> None:
        new, self._noted = islice(known.items(), self._noted, None), len(known)
        level, found = {path.rpartition("/")[0] for path, job in new if job}, set[str]()
        while level := level - found - self._output_folders:
            found |= level
            level = {folder.rpartition("/")[0] for folder in level}
        self._output_folders |= found
        self._detours += map(self.files.real_folder, self.files.detours(found - {""}))

    def _may_meet(self) -> bool:
        """Whether any link on the way to an output leads where other outputs or sources are."""
        files, ends = self.files, set(self._detours)
        if not self._output_folders.isdisjoint(end.rpartition("/")[0] for end in self._real):
            return True
        if not ends:
            return False
        if (
            len(ends) < len(self._detours)
            or "." in ends
            or not ends.isdisjoint(self._output_folders)
        ):
            return True
        others = *map(files.real_folder, self._others), *self._real, files.absolute(".")
        above = {folder for one in (*ends, *others) for folder in folders_above(one)}
        return "/" in ends or not ends.isdisjoint(above.union(others))


def _is_made(folder: str, is_output: Callable[[str], bool]) -> bool:
    """Whether a job makes this folder, or one above it.

    A link that a job makes is its output, and is not followed: the next one may differ.
    """
    return any(map(is_output, (folder, *folders_above(folder))))


def _is_output(path: str, known: Mapping[str, Job | None]) -> bool:
    return (job := known.get(path)) is not None and path in job.outputs
