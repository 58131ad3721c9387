"""Find out whether the files that an attempt was to read have changed under it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from glob import glob
from typing import Final

from jobyard.model.errors import JobyardError, abridge
from jobyard.model.files import FileState, is_url
from jobyard.model.order import Order
from jobyard.model.records import Attempt, State
from jobyard.model.references import is_pattern
from jobyard.schedule.exit_policy import Verdict, has_starts_left
from jobyard.schedule.task import Task
from jobyard.system.fresh import View
from jobyard.system.observe import catalogue, observe

_TICK: Final = 0.02  # seconds by which the time of a file may lag behind the clock


class SourceCheck:
    """Decides what becomes of a job whose files have changed under it.

    Nothing tells who has written a file. So a job starts again if one changes under it, and is
    held if the same one then changes under it again, as happens where it writes the file itself.

    A file that its command only names is taken to be the job's own work instead, as is one that
    appears under it. Those are `unsaved`, and count for no job from then on.
    """

    def __init__(self) -> None:
        self.unsaved: list[tuple[str, bool]] = []  # each with whether it was there before
        self._jobs_write: set[str] = set()
        self._latest: dict[tuple[str, int], FileState] = {}  # so that each change is read once
        self._written: dict[str, dict[str, int]] = {}  # by job and path: the first attempt it hit

    def note_new_files(self, attempt: Attempt, view: View) -> None:
        """Find the named files that an attempt has made, however it has ended."""
        known = self._jobs_write.union(
            [one.path for one in attempt.order.sources], attempt.order.named
        )
        names = attempt.order.may_write if attempt.started else ()
        for path in (p for name in names for p in (glob(name) if is_pattern(name) else [name])):
            with contextlib.suppress(OSError, ValueError, JobyardError):
                if path not in known and view.stat(path).st_ctime_ns >= _began(attempt):
                    self._jobs_write.add(path)
                    self.unsaved.append((path, False))

    def judge(
        self, task: Task, attempt: Attempt, sources: Sequence[FileState], view: View
    ) -> Verdict | None:
        """Where a job goes instead of being done, or None if its result is of these `sources`."""
        order, changed, twice = attempt.order, [], []
        began = _began(attempt)
        for old in sources:
            if (is_named := old.path in order.may_write) and old.path in self._jobs_write:
                continue
            new = self._look(old, view)
            differs = new.digest != old.digest
            if new.mtime != old.mtime and new.mtime >= began:
                first = self._written.setdefault(order.job, {}).setdefault(old.path, order.token)
                if first == order.token:
                    differs = True  # it may have held something else in between
                elif is_named:
                    self._jobs_write.add(old.path)
                    self.unsaved.append((old.path, True))
                    continue
                elif differs:
                    twice.append(old.path)
            if differs:
                changed.append(old.path)
        if not changed:
            self._written.pop(order.job, None)
            return None
        if intent := task.record.intent:
            return Verdict(intent, task.record.reason)
        if twice or not has_starts_left(task):
            return Verdict(
                State.HELD,
                f"{abridge(twice or changed)} changed under it again. If the job writes that "
                "itself, keep its result with `jobyard run --touch`",
            )
        return Verdict(State.WAITING, f"{abridge(changed)} changed while it was queued or ran")

    def replaced_programs(self, order: Order, view: View) -> list[str]:
        """Name the installed programs and packages that are no longer as the order has them."""
        return [
            name
            for name, old in order.programs.items()
            if self._look(old, view).digest != old.digest or not view.exists(old.path)
        ]

    def changed(self, sources: Sequence[FileState]) -> list[FileState]:
        """The new states of those that `judge` has found with another stamp."""
        return list(filter(None, (self._latest.get((old.path, old.ctime)) for old in sources)))

    def _look(self, old: FileState, view: View) -> FileState:
        """The file as it is now. One that has gone cannot have shown the job anything else."""
        if is_url(old.path):
            catalogue().forget(old.path)
        with contextlib.suppress(JobyardError):  # the next plan meets the same error
            if new := observe(old.path, self._latest.get(key := (old.path, old.ctime), old), view):
                if new is not old:
                    self._latest[key] = new
                return new
        return old


def _began(attempt: Attempt) -> float:
    """The earliest time, in nanoseconds, that a file written by this attempt may have."""
    return ((attempt.started or 0.0) - _TICK) * 1e9
