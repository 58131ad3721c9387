"""Dependencies that are given by name, with `after`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Final

from jobyard.model.errors import JobyardError
from jobyard.model.job import NOTHING, Job, Rule
from jobyard.plan.faults import chain_of

MOST_LINKS: Final = 10_000_000


def link_prerequisites(jobs: list[Job], stand_ins: Mapping[str, list[Job]] = NOTHING) -> list[Job]:
    """Make jobs wait for those that their `after` names.

    Returns the jobs in a valid order. `stand_ins` are for rules that have no jobs yet.
    """
    named: dict[str, list[Job]] = defaultdict(list, stand_ins)
    for job in jobs:
        named[job.id].append(job)
        if job.wildcards:
            named[job.rule.name].append(job)
    links = 0
    for job in jobs:
        if job.rule.after:
            job.after = tuple({p: None for name in job.rule.after for p in named.get(name, ())})
            job.parents = tuple(dict.fromkeys(job.parents + job.after))
            if (links := links + len(job.after)) > MOST_LINKS:
                raise JobyardError(
                    f"`after` makes over {MOST_LINKS:,} dependencies",
                    "Put one job between the two rules: after the first, and before the second.",
                    job.rule.place_of(job),
                )
    return _ordered(jobs)


def can_wait_for_growth(jobs: list[Job], name: str) -> bool:
    """Whether no provisional job is, or needs, one that comes after `name`. Parents are first."""
    behind: set[Job] = set()
    for job in jobs:
        if name in job.rule.after or not behind.isdisjoint(job.parents):
            behind.add(job)
    return not any(job.provisional for job in behind)


def found_too_late(follower: Rule, rule: Rule) -> JobyardError:
    return JobyardError(
        f"'{follower.name}' comes after '{rule.name}', whose jobs are only found during the run",
        "Give it their outputs as its input, or put it after the job that gathers them.",
        follower.place,
    )


def _ordered(jobs: list[Job]) -> list[Job]:
    sorter: TopologicalSorter[Job] = TopologicalSorter()
    for job in jobs:
        sorter.add(job)  # first, so that ties keep the workflow's order
    for job in jobs:
        sorter.add(job, *job.parents)
    try:
        return list(sorter.static_order())
    except CycleError as error:
        cycle: list[Job] = error.args[1][::-1]
        culprit = next(job for job in cycle if job.after)
        raise JobyardError(
            f"the jobs form a cycle: {chain_of(cycle)}",
            "Remove one of these from `after`.",
            culprit.rule.place_of(culprit),
        ) from None
