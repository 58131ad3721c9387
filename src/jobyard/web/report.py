"""The page as one file, which carries what the dashboard would ask its server for."""

from __future__ import annotations

import gzip
from base64 import b64encode
from heapq import nlargest
from itertools import islice, zip_longest
from typing import Final

import msgspec

from jobyard.model.errors import JobyardError
from jobyard.model.records import JobRecord
from jobyard.queries.troubles import each_kind_first
from jobyard.web.pages import Pages
from jobyard.web.provenance import makings
from jobyard.web.snapshot import Snapshot
from jobyard.web.sweeps import latest_matrix, open_sweep

MOST_DETAILS: Final = 2000  # jobs that come with their attempts and logs
_DETAIL_BYTES: Final = 12 << 20
_PLAIN_BYTES: Final = 1 << 20  # more data than this is compressed
_MOST_IN_FULL: Final = 40  # jobs in trouble, or of a small run, whose output is carried whole


def report(working: str) -> str:
    snapshot = Snapshot()
    if (
        not snapshot.main_run
        and not snapshot.jobs
        and not (latest_matrix(working) or open_sweep(working))
    ):
        raise JobyardError("nothing has run in this folder", "Start with `jobyard run`.")
    pages = Pages(snapshot, working, live=False)
    details, room = {}, _DETAIL_BYTES
    in_full = {job.id for job in each_kind_first(pages.table.jobs, _MOST_IN_FULL)}
    is_large = len(snapshot.jobs) > _MOST_IN_FULL
    jobs = _by_interest(pages)
    traced = makings(islice(dict.fromkeys(job.id for job in jobs), MOST_DETAILS))
    for job in jobs:
        if job.id not in details:
            details[job.id] = html = pages.job(
                job, traced.get(job.id), is_one_of_many=is_large and job.id not in in_full
            )
            room -= len(html)
            if room < 0 or len(details) == MOST_DETAILS:
                break
    rows = list(map(pages.table.row, pages.table.jobs))
    data = msgspec.json.encode({"rows": rows, "details": list(details.items())})
    if len(data) > _PLAIN_BYTES:
        data = msgspec.json.encode(b64encode(gzip.compress(data, 6)).decode())
    return pages.whole(json=data.decode().replace("<", "\\u003c"))


def _by_interest(pages: Pages) -> list[JobRecord]:
    """Order the jobs for their details: failures, critical, long and large ones take turns."""
    jobs = pages.snapshot.jobs
    troubled = each_kind_first(jobs.values(), MOST_DETAILS)
    steps = sorted(pages.timeline.path, key=lambda step: -step.seconds)
    critical = [jobs.get(step.bar.job) for step in steps]
    longest = sorted(jobs.values(), key=lambda job: -(pages.snapshot.seconds(job) or 0))
    largest = nlargest(100, jobs.values(), key=pages.snapshot.peak_memory)
    turns = zip_longest(troubled, critical, longest, largest, pages.table.jobs)
    return [job for turn in islice(turns, MOST_DETAILS) for job in turn if job]
