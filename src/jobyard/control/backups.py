"""Keep a job from taking an old output, which was renamed where it lay, for one more input."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from glob import glob

from jobyard.control.planning import Plan
from jobyard.model.errors import JobyardError, abridge
from jobyard.model.files import mirrored
from jobyard.model.job import Job
from jobyard.plan.graph import FolderInput
from jobyard.plan.references.walk import Closure
from jobyard.system import atomic
from jobyard.system.files import backup_in, name_beside, names_backups, original_of
from jobyard.system.names import Names, join, split


class Backups:
    def __init__(self, plan: Plan, notice: Callable[[str], None]) -> None:
        self._plan = plan
        self._notice = notice
        self._clear: set[FolderInput | Closure] = set()  # many jobs may read the same
        self._makers: set[Job] = set()  # of the outputs in those folders

    def move_out_of_reach(self, job: Job) -> None:
        """Move the backups that a job would read to a hidden folder, or raise `JobyardError`."""
        folders, inventory = self._plan.graph.folders.get(job, {}), self._plan.inventory
        patterns = (one for one in inventory.finder.look_up(job).watching if one.matches)
        read: list[FolderInput | Closure] = [*folders.values(), *patterns]
        if not (unseen := [one for one in read if one not in self._clear]):
            return
        if found := sorted({path for one in unseen for path in self._among(one)}):
            self._check_movable(found, reads_all="." in map(os.path.relpath, folders))
            place = _move(found)
            self._notice(f"Moved {abridge(found)} into {place}, out of the way of {job.id}.")
            inventory.look_again()
        self._clear.update(unseen)
        self._makers.update(*(one.makers for one in unseen if isinstance(one, FolderInput)))

    def note_result(self, job: Job) -> None:
        """Look again if this job, which has run, may have left a backup where there was none."""
        if job in self._makers:
            self._clear.clear()
            self._makers.clear()

    def _among(self, read: FolderInput | Closure) -> Iterator[str]:
        """Those that lie beside the outputs in a folder, or that a pattern matches."""
        if isinstance(read, FolderInput):
            names_in = self._plan.inventory.finder.probe.names_in
            for folder in {split(name)[0] for name in read.outputs}:
                paths = (join(folder, name) for name in names_in(folder))
                yield from (path for path in paths if original_of(path) in read.outputs)
        else:
            patterns = (one for one in read.matches if not names_backups(one))
            yield from filter(None, (backup_in(path) for one in patterns for path in glob(one)))

    def _check_movable(self, backups: list[str], *, reads_all: bool) -> None:
        """Refuse unless they are of this project's outputs, and no job has one as its input."""
        graph, others, names = self._plan.graph, self._plan.assessor.others, Names()
        inputs = {names.entry(backup_in(p)) for j in graph.jobs for p in j.inputs if backup_in(p)}
        for backup in backups:
            originals = original_of(backup), original_of(entry := names.entry(backup))
            is_ours = any(one in graph.producers or others.of_path(one) for one in originals)
            if reads_all or not is_ours or entry in inputs:
                raise _refusal(backup)


def _move(backups: list[str]) -> str:
    """Move these to a new folder in the project's, and return its name."""
    place = name_beside("", "kept")
    for backup in backups:
        destination = join(place, mirrored(backup))
        try:
            os.makedirs(split(destination)[0], exist_ok=True)
            with contextlib.suppress(FileNotFoundError):  # it was found under two names
                atomic.rename(backup, destination)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.removedirs(split(destination)[0])
            raise _refusal(backup, f", and that cannot be moved: {error.strerror}") from None
    return place


def _refusal(backup: str, more: str = "") -> JobyardError:
    problem = f"it would read {backup}, an old output that was kept{more}"
    return JobyardError(problem, "Delete that, or move it away.")
