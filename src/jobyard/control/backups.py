"""Keep a job from taking an old output, which was renamed where it lay, for one more input."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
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
from jobyard.system.observe import list_below

_Folder = tuple[str, FolderInput | None]  # an input, and the graph's outputs in it


class Backups:
    def __init__(self, plan: Plan, notice: Callable[[str], None]) -> None:
        self._plan = plan
        self._notice = notice
        self._clear: set[_Folder | Closure] = set()  # many jobs may read the same
        self._makers: set[Job] = set()  # of the outputs in those folders
        self._foreign: set[str] = set()  # backups in folders, of what no job here has made

    def move_out_of_reach(self, job: Job) -> None:
        """Move the backups that a job would read to a hidden folder, or raise `JobyardError`."""
        graph, finder = self._plan.graph, self._plan.inventory.finder
        read: list[_Folder | Closure] = [one for one in finder.look_up(job).watching if one.matches]
        if graph.source_folders:
            filled = graph.folders.get(job, {})
            read += [(one, filled.get(one)) for one in job.inputs if one in graph.source_folders]
        if unseen := [one for one in read if one not in self._clear]:
            self._move_away(job, unseen)
            self._clear.update(unseen)
            folders = (one[1] for one in unseen if not isinstance(one, Closure))
            self._makers.update(*(one.makers for one in folders if one))

    def move_out_of_folders(self, job: Job) -> None:
        """Do the same for a submitted job, whose inputs no graph has looked at."""
        self._move_away(job, [(path, None) for path in job.inputs if os.path.isdir(path)])

    def note_result(self, job: Job) -> None:
        """Look again if this job, which has run, may have left a backup where there was none."""
        if job in self._makers:
            self._clear.clear()
            self._makers.clear()

    def _move_away(self, job: Job, read: Iterable[_Folder | Closure]) -> None:
        if found := sorted({path for one in read for path in self._among(one)}):
            self._check_movable(job, found)
            place = _move(found)
            self._notice(f"Moved {abridge(found)} into {place}, out of the way of {job.id}.")
            self._plan.inventory.look_again()

    def _among(self, read: _Folder | Closure) -> Iterator[str]:
        """Those that a pattern matches, or those of this project's outputs in a folder."""
        if isinstance(read, Closure):
            patterns = (one for one in read.matches if not names_backups(one))
            yield from filter(None, (backup_in(path) for one in patterns for path in glob(one)))
            return
        folder, filled = read
        outputs, ignored = (filled.outputs, filled.ignored) if filled else ((), ())
        below = list_below(folder, follows=True)
        paths = (path.removeprefix("./") for names in below for path in names)
        found = {path for path in paths if (old := original_of(path)) and old not in ignored}
        unknown = {path for path in found - self._foreign if original_of(path) not in outputs}
        self._foreign |= self._foreign_among(unknown)
        yield from found - self._foreign

    def _foreign_among(self, backups: Iterable[str]) -> set[str]:
        """Those whose originals no job of this project makes or has made."""
        producers, results = self._plan.graph.producers, self._plan.assessor.others.afresh()
        names = Names()
        return {
            backup
            for backup in backups
            if not any(
                one in producers or results.of_path(one)
                for one in map(original_of, (backup, names.entry(backup)))
            )
        }

    def _check_movable(self, job: Job, backups: list[str]) -> None:
        """Refuse unless they are of this project's outputs, and no job has one as its input."""
        jobs, names = (job, *self._plan.graph.jobs), Names()
        inputs = {names.entry(backup_in(p)) for j in jobs for p in j.inputs if backup_in(p)}
        reads_all, foreign = "." in map(os.path.relpath, job.inputs), self._foreign_among(backups)
        for backup in backups:
            if reads_all or backup in foreign or names.entry(backup) in inputs:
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
