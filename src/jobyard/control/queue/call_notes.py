"""Keep notes of a session's calls, from which a later run finds the jobs that still serve.

Whether a call reads or writes a file that it is given shows only when it ends. So the script notes
each job with its files' states, and the controller notes it again with those that have changed.
The calls add what they open, where Python sees it. Each process appends to a file of its own
in the session's folder.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from stat import S_ISREG
from typing import Final

import msgspec
from msgspec import Struct, structs

from jobyard.model.queue import NO_FILE, CallFile, FileKind
from jobyard.system import fresh
from jobyard.system.claim import open_fresh
from jobyard.system.observe import measure
from jobyard.worker.invocation import OPENED

_NOTES: Final = "notes-"
UNREAD: Final = (1, 0)  # the stamp of a folder or a device whose contents do not count


class CallNote(Struct, array_like=True, gc=False):
    call: str  # the digest of all but its files' contents
    job: str
    files: Sequence[CallFile]
    run: int = 0  # the one in which it ended; 0 until then
    time: float = msgspec.field(default_factory=time.time)

    def write(self, folder: str) -> None:
        path = f"{folder}/{_NOTES}{_writer(os.getpid())}"
        with contextlib.suppress(FileNotFoundError), open(path, "ab", 0) as file:  # it has ended
            file.write(msgspec.json.encode(self) + b"\n")


def note_end(folder: str, call: str, job: str, files: Sequence[CallFile], run: int) -> None:
    """Note which of a call's files have changed since it was submitted."""
    view, ended = fresh.View(), []
    for file in files:
        now = stamp_of(file.path, file.kind, view)
        ended.append(file if now == file.stamp else structs.replace(file, left=now))
    CallNote(call, job, ended, run).write(folder)


def stamp_of(path: str, kind: FileKind, view: fresh.View) -> tuple[int, int]:
    """Give a file's size and time. Only an argument's `Path` stands for all that is in a folder."""
    try:
        status = view.stat(path)
    except (OSError, ValueError):
        return NO_FILE
    if S_ISREG(status.st_mode):
        return status.st_size, status.st_mtime_ns
    return (measure(path, view) or NO_FILE) if kind is FileKind.PATH else UNREAD


class EarlierCalls:
    """The notes that earlier runs have left in one folder."""

    def __init__(self, folder: str, *, is_cache: bool) -> None:
        self._is_cache = is_cache
        self.by_call: defaultdict[str, dict[str, CallNote]] = defaultdict(dict)  # and by job
        self._outputs: set[str] = set()  # the roles of the files that calls surely write
        self._changes: defaultdict[str, set[tuple[int, int]]] = defaultdict(set)  # by role
        self._left: set[tuple[int, str, tuple[int, int]]] = set()  # run, path and stamp
        self._opened = {line.decode().strip() for line in _lines(folder, OPENED)}
        notes = map(msgspec.json.Decoder(CallNote).decode, _lines(folder, _NOTES))
        for note in sorted(notes, key=lambda note: (note.run, note.time)):
            self.by_call[note.call][note.job] = note
            for file in note.files:
                if file.left is not None:
                    self._take_change(note, file, file.left)

    def find(self, call: str, files: Sequence[CallFile]) -> str:
        """Give the latest job of this call that serves with the files as they are now, if any."""
        now = {file.role: file for file in files}
        for note in reversed(self.by_call.get(call, {}).values()):
            if all(old.role in now and self._holds(note, old, now[old.role]) for old in note.files):
                return note.job
        return ""

    def _take_change(self, note: CallNote, file: CallFile, left: tuple[int, int]) -> None:
        """Learn from a change. One alone, to a file that had contents, may be a person's edit."""
        self._left.add((note.run, file.path, left))
        self._changes[file.role].add(left)
        # What is likely to be an input must change in two runs of the same call.
        alike = self._changes[file.role if self._may_be_output(file) else file.role + note.call]
        alike.add(left)
        if not file.stamp[0] or len(alike) > 1:
            self._outputs.add(file.role)

    def _may_be_output(self, file: CallFile) -> bool:
        """Whether a change to a file with contents is more likely a call's than a person's."""
        return file.kind is FileKind.TEXT and f"r:{file.role}" not in self._opened

    def _holds(self, note: CallNote, old: CallFile, now: CallFile) -> bool:
        """Whether what has become of one of a job's files leaves that job good."""
        if old.left and old.left != NO_FILE:
            if now.stamp == NO_FILE or (old.left[0] and not now.stamp[0]):
                return False  # its output has gone
            is_own = old.kind is FileKind.TEXT or (note.run, now.path, now.stamp) in self._left
            if self._is_cache and not is_own:
                return False  # or has been replaced
        if old.role in self._outputs or f"w:{old.role}" in self._opened:
            return True
        if self._may_be_output(old) and now.stamp in self._changes.get(old.role, ()):
            return True
        if not note.run and (self._may_be_output(old) or not old.stamp[0]):
            return True  # it may be writing there
        return old.left is None and old.digest == now.digest


def _lines(folder: str, prefix: str) -> Iterator[bytes]:
    """Give the whole lines of the files whose names start so."""
    for name in fresh.listdir(folder):
        if name.startswith(prefix):
            with contextlib.suppress(FileNotFoundError), open_fresh(f"{folder}/{name}") as file:
                yield from (line for line in file if line.endswith(b"\n") and b"\0" not in line)


@cache
def _writer(_process: int) -> str:
    return os.urandom(6).hex()
