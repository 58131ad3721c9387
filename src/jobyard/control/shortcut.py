"""Remember that a large graph was up to date, so that the next run need not load its records.

This decides nothing by itself. It keeps the planner's verdict with a digest of all that the
planner went by, and holds only while those things, and the store, are untouched.
"""

from __future__ import annotations

import contextlib
import os
import time
from hashlib import sha256
from itertools import chain
from stat import S_ISDIR
from typing import Final

import msgspec

from jobyard import __version__
from jobyard.model import layout
from jobyard.model.files import is_url
from jobyard.model.job import Job
from jobyard.model.records import Source
from jobyard.plan.graph import Graph
from jobyard.plan.inventory import SETTLING_NS
from jobyard.store.lease import Lease
from jobyard.store.store import sealed_stamp

SMALLEST_GRAPH: Final = 1000  # jobs; below this the records load in no time
_CHUNK: Final = 1000
_ABSENT: Final = (-1, 0, 0)
_FOLDER: Final = (-2, 0, 0)


def evidence(graph: Graph, source: Source) -> str:
    """Nothing if stamps cannot speak for the files: for folders, URLs and for a brand-new source.
    Nor do they speak for a graph that grows."""
    if graph.resolver:
        return ""
    encode, settled = msgspec.msgpack.encode, time.time_ns() - SETTLING_NS
    digest = sha256(encode([__version__, source, sorted(graph.temporary)]))
    sources: dict[str, None] = {}
    for start in range(0, len(graph.jobs), _CHUNK):
        jobs = graph.jobs[start : start + _CHUNK]
        facts = [
            (j.id, j.rule.recipe(j), j.inputs, j.outputs, j.after and _ids(j.after)) for j in jobs
        ]
        stamps = [_stamp(path) for job in jobs for path in job.outputs or job.rule.traces]
        software = {j.id: j.rule.software.described for j in jobs if j.rule.software}
        if _FOLDER in stamps or any(job.rule.defers for job in jobs):
            return ""
        digest.update(encode([facts, stamps, software]))
        inputs = chain.from_iterable([job.inputs for job in jobs])
        sources.update(dict.fromkeys([path for path in inputs if path not in graph.producers]))
    stamps = list(map(_stamp, sources))
    if any(stamp is _FOLDER or stamp[2] > settled for stamp in stamps):
        return ""
    digest.update(encode(stamps))
    return digest.hexdigest()


def remember(digest: str) -> None:
    """The digest must have been taken before the planner looked, and the store be closed."""
    if seal := sealed_stamp():
        with contextlib.suppress(OSError), open(layout.UP_TO_DATE, "w") as file:
            file.write(f"{seal}\n{digest}")


def holds(graph: Graph, source: Source) -> bool:
    try:
        with open(layout.UP_TO_DATE, errors="replace") as file:
            seal, _, digest = file.read().partition("\n")
    except OSError:
        return False
    untouched = digest and seal == sealed_stamp() and not Lease.holder()
    return bool(untouched) and digest == evidence(graph, source)


def _ids(jobs: tuple[Job, ...]) -> list[str]:
    return [job.id for job in jobs]


def _stamp(path: str) -> tuple[int, int, int]:
    try:
        status = os.stat(path)
    except OSError:
        return _FOLDER if is_url(path) else _ABSENT
    if S_ISDIR(status.st_mode):
        return _FOLDER
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
