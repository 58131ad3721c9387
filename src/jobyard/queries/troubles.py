"""Group the jobs that are in trouble by what went wrong."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, zip_longest
from typing import TypeVar

from jobyard.model.records import JobRecord
from jobyard.queries.view import JobStatus
from jobyard.queries.waits import TROUBLE

_Job = TypeVar("_Job", bound=JobStatus | JobRecord)


def kind_of_trouble(job: JobStatus | JobRecord) -> str:
    """What jobs that went wrong alike have in common, such as "exit code 2"."""
    if job.state not in TROUBLE:
        return ""
    return re.split("[:;,] ", job.reason, maxsplit=1)[0] or (job.cause or "").replace("_", " ")


def troubles(jobs: Iterable[_Job]) -> list[list[_Job]]:
    """Group the failed, held and cancelled jobs by rule and kind, with the worst first."""
    groups = defaultdict(list)
    for job in jobs:
        if job.state in TROUBLE:
            groups[job.state, job.rule, kind_of_trouble(job)].append(job)
    return sorted(groups.values(), key=lambda group: (TROUBLE.index(group[0].state), -len(group)))


def each_kind_first(jobs: Iterable[_Job], most: int) -> list[_Job]:
    """Pick jobs in trouble from the groups in turn, so that a rare kind is not crowded out."""
    turns = zip_longest(*(group[:most] for group in troubles(jobs)[:most]))
    return [job for job in chain.from_iterable(turns) if job][:most]
