"""The page as one file, which carries what the dashboard would ask its server for."""

from __future__ import annotations

import gzip
from base64 import b64encode
from itertools import chain, islice, zip_longest
from typing import Final

import msgspec

from jobyard.model.errors import JobyardError
from jobyard.model.records import JobRecord
from jobyard.web.pages import Pages
from jobyard.web.progress import troubles
from jobyard.web.snapshot import Snapshot
from jobyard.web.sweeps import latest_matrix

MOST_DETAILS: Final = 2000  # jobs that come with their attempts and logs
_DETAIL_BYTES: Final = 12 << 20
_PLAIN_BYTES: Final = 1 << 20  # more data than this is compressed
_LOG_LINES: Final = 40
_LOG_BYTES: Final = 4096


def report(working: str) -> str:
    snapshot = Snapshot()
    if not snapshot.run and not snapshot.jobs and not latest_matrix(working):
        raise JobyardError("nothing has run in this folder", "Start with `jobyard run`.")
    pages = Pages(snapshot, working, live=False)
    details, room = {}, _DETAIL_BYTES
    for job in _by_interest(pages):
        if job.id not in details:
            details[job.id] = html = pages.job(job, _LOG_LINES, _LOG_BYTES)
            room -= len(html)
            if room < 0 or len(details) == MOST_DETAILS:
                break
    rows = list(map(pages.table.row, pages.table.jobs))
    data = msgspec.json.encode({"rows": rows, "details": list(details.items())})
    if len(data) > _PLAIN_BYTES:
        data = msgspec.json.encode(b64encode(gzip.compress(data, 6)).decode())
    return pages.whole(json=data.decode().replace("<", "\\u003c"))


def _by_interest(pages: Pages) -> list[JobRecord]:
    """Each kind of trouble, the critical path and the longest jobs take turns."""
    jobs = pages.snapshot.jobs
    troubled = chain.from_iterable(zip_longest(*troubles(jobs.values())[:100]))
    steps = sorted(pages.timeline.path, key=lambda step: -step.seconds)
    critical = [jobs.get(step.bar.job) for step in steps]
    longest = sorted(jobs.values(), key=lambda job: -(pages.snapshot.seconds(job) or 0))
    turns = zip_longest(filter(None, troubled), critical, longest, pages.table.jobs)
    return [job for turn in islice(turns, MOST_DETAILS) for job in turn if job]
