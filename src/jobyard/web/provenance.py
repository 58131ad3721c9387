"""The provenance of a job's outputs, for its panel."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import Final

from msgspec import Struct

from jobyard.queries.methods import Section, headline, sections
from jobyard.queries.provenance import Tracer
from jobyard.queries.view import StateView

_MOST_STEPS: Final = 3000  # for one job
_MOST_IN_ALL: Final = 15_000  # for a report; the jobs after that only name the command


class Making(Struct):
    headline: str
    sections: list[Section]
    is_complete: bool


def makings(jobs: Iterable[str]) -> dict[str, Making]:
    """Trace these jobs in one reading of the store, for as long as that stays quick."""
    found, room = {}, _MOST_IN_ALL
    with StateView.open() as view:
        tracer = Tracer(view.store)
        for job in jobs:
            if room > 0 and (traced := tracer.trace_job(job, _MOST_STEPS)):
                room -= len(traced.steps) + len(traced.sources)
                parts = sections(traced, tracer.text)
                found[job] = Making(headline(traced), parts, traced.complete)
    return found


@lru_cache(maxsize=32)
def making(job: str, token: int, run: int) -> Making | None:
    """Trace one job, once for each attempt and run: an open panel asks again and again."""
    return makings([job]).get(job)
