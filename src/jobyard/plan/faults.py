"""What can be wrong with a graph, in words."""

from __future__ import annotations

import os
from collections.abc import Sequence

from jobyard.model.errors import JobyardError, closest
from jobyard.model.files import STATE_FOLDER
from jobyard.model.job import Job


class DeadEnd:
    """Why a file cannot be made. It becomes an error only if no other way is found."""

    def __init__(self, path: str, problem: str = "", remedy: str = "") -> None:
        self.path = path
        self.problem = problem
        self.remedy = remedy
        self.needed_by: Job | None = None

    def error(self, place: str) -> JobyardError:
        job = self.needed_by
        place = job.rule.place_of(job) if job else place
        if self.problem:
            return JobyardError(self.problem, self.remedy, place)
        role = (
            f"{job.id} needs the input '{self.path}', which" if job else f"the target '{self.path}'"
        )
        return JobyardError(
            f"{role} does not exist, and no rule makes it",
            _neighbour(self.path) or "Create the file, correct its name, or add a rule for it.",
            place,
        )


def cycle(path: str, jobs: Sequence[Job]) -> DeadEnd:
    return DeadEnd(
        path,
        f"the jobs form a cycle through '{path}': {chain_of([*jobs, jobs[0]])}",
        "A job cannot depend on its own output. Give one of the files another name.",
    )


def chain_of(jobs: Sequence[Job]) -> str:
    steps = [job.id for job in jobs]
    return " needs ".join(steps if len(steps) <= 9 else [*steps[:4], "...", *steps[-4:]])


def endless(job: Job, paths: Sequence[str]) -> DeadEnd:
    dead_end = DeadEnd(
        "",
        f"rule '{job.rule.name}' recurses without end: {' needs '.join(paths[:3])} needs ...",
        "Its input matches an output pattern again. Supply the first file, constrain the "
        "wildcard, as in {name,[^.]+}, or write outputs to another folder.",
    )
    dead_end.needed_by = job
    return dead_end


def check_output(path: str, job: Job, *, is_source: bool) -> None:
    place = job.rule.place_of(job)
    if is_source:
        raise JobyardError(
            f"{job.id} would overwrite '{path}', which another job reads as a source",
            "Give the output another name, or constrain the rule's wildcards.",
            place,
        )
    if path.partition("/")[0] == STATE_FOLDER:
        raise JobyardError(f"the output '{path}' is in Jobyard's own folder", "Move it.", place)


def two_producers(path: str, first: Job, second: Job) -> JobyardError:
    return JobyardError(
        f"two jobs make '{path}': {first.id} ({first.rule.place_of(first)}) and {second.id}",
        "Give each job outputs of its own.",
        second.rule.place_of(second),
    )


def one_file(first: tuple[str, Job], second: tuple[str, Job]) -> JobyardError:
    (name, job), (other_name, other) = first, second
    return JobyardError(
        f"two outputs are one file: '{name}' of {job.id} and '{other_name}' of {other.id}",
        "A link or `..` leads from one to the other. Give each a file of its own, or write the "
        "name in one way.",
        other.rule.place_of(other),
    )


def ambiguous(path: str, first: Job, second: Job) -> JobyardError:
    return JobyardError(
        f"the rules are ambiguous: '{path}' can be made by {first.id} ({first.rule.place}) "
        f"and by {second.id}",
        r"Constrain a wildcard so that only one matches, as in {name,\d+}, or rename an output.",
        second.rule.place,
    )


def _neighbour(path: str) -> str:
    if "*" in path or "%." in path:
        return "Paths are literal. Use {wildcards}, or list files with glob_wildcards() or glob()."
    folder, name = os.path.split(path)
    try:
        names = os.listdir(folder or ".")
    except (OSError, ValueError):
        return ""
    match = closest(name, names[:2000], 0.8)
    if match == name:
        return "It is a link to nothing. Mend the link."
    return f"Did you mean '{os.path.join(folder, match)}'?" if match else ""
