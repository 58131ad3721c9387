"""Keep a job from taking an old output, which was renamed where it lay, for one more input."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path

from jobyard.control.planning import Plan
from jobyard.model.errors import JobyardError, abridge
from jobyard.model.files import folders_above
from jobyard.model.job import Job
from jobyard.model.references import is_pattern
from jobyard.system import atomic
from jobyard.system.files import backup_in, name_beside, original_of
from jobyard.system.names import Names, join, split


def move_out_of_reach(job: Job, plan: Plan, notice: Callable[[str], None]) -> None:
    """Move the backups that a job would read to a new folder, beside the one that it reads.

    Raises `JobyardError` where that cannot be done.
    """
    found: dict[str, set[str]] = {}
    for folder, backup in _backups_read_by(job, plan):
        found.setdefault(folder, set()).add(backup)
    for folder in sorted(found):  # the outermost first
        if backups := sorted(filter(os.path.lexists, found[folder])):
            place = _move(backups, folder)
            notice(f"Moved {abridge(backups)} into {place}, out of the way of {job.id}.")
    if found:
        plan.inventory.look_again()


def _backups_read_by(job: Job, plan: Plan) -> Iterator[tuple[str, str]]:
    """Each with the folder that is an input, or with the one in which a pattern starts."""
    finder = plan.inventory.finder
    for folder, contents in plan.graph.folders.get(job, {}).items():
        parents = {split(name)[0] for name in contents.outputs}
        inner = {one for parent in parents for one in (parent, *folders_above(parent))}
        inner -= {folder, *folders_above(folder)}
        for one in folder, *inner:
            for path in (join(one, name) for name in finder.probe.names_in(one)):
                if (original := original_of(path)) in contents.outputs or original in inner:
                    yield folder, path
    for closure in finder.look_up(job).watching:
        for pattern, matches in closure.matches.items():
            if ".kept-" not in pattern and ".failed-" not in pattern:  # or they are what it wants
                start = "/".join(takewhile(lambda part: not is_pattern(part), pattern.split("/")))
                yield from ((start or ".", one) for one in map(backup_in, matches) if one)


def _move(backups: list[str], folder: str) -> str:
    problem = f"it would read an old output that was kept, {abridge(backups)}"
    remedy = "Delete that, or move it away."
    real = Names().real(folder)
    if Path.cwd().is_relative_to(os.path.abspath(real)):  # what is beside it is not the project's
        raise JobyardError(problem, remedy)
    place = name_beside(real, "kept")
    try:
        for backup in backups:
            destination = join(place, backup.removeprefix(folder + "/"))
            os.makedirs(split(destination)[0], exist_ok=True)
            with contextlib.suppress(FileNotFoundError):  # another run has moved it
                atomic.rename(backup, destination)
    except OSError as error:
        problem += f", which cannot be moved ({error.strerror})"
        raise JobyardError(problem, remedy) from None
    return place
