"""Remember that a large graph was up to date, so that the next run need not load its records.

This decides nothing by itself. It keeps the planner's verdict with a digest of all that the
planner went by, and holds only while those things, and the store, are untouched.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from hashlib import sha256
from itertools import chain
from stat import S_ISDIR
from typing import Final

import msgspec

from jobyard.model import layout
from jobyard.model.files import is_url
from jobyard.model.job import Job
from jobyard.model.records import Source
from jobyard.model.version import VERSION
from jobyard.plan.graph import Graph
from jobyard.plan.inventory import SETTLING_NS, view_of
from jobyard.plan.references.probe import Evidence
from jobyard.store.lease import Lease
from jobyard.store.store import sealed_stamp
from jobyard.system.fresh import Status

SMALLEST_GRAPH: Final = 1000  # jobs; below this the records load in no time
_CHUNK: Final = 1000
_ABSENT: Final = (-1, 0, 0)
_FOLDER: Final = (-2, 0, 0)


def evidence(graph: Graph, source: Source) -> str:
    """Make a digest of a graph's commands and file stamps.

    Nothing if stamps cannot speak for the files: for folders, URLs and for a brand-new source.
    Nor do they speak for a graph that grows.
    """
    if graph.resolver:
        return ""
    encode, settled = msgspec.msgpack.encode, time.time_ns() - SETTLING_NS
    digest = sha256(encode([VERSION, source, sorted(graph.temporary)]))
    digest.update(encode([graph.aliases, graph.asked_for, _ids(graph.default_jobs)]))
    sources: dict[str, None] = {}
    view = view_of(graph.jobs, graph.producers)
    stamp_of = partial(_stamp, view.stat if view else os.stat)
    for start in range(0, len(graph.jobs), _CHUNK):
        jobs = graph.jobs[start : start + _CHUNK]
        facts = [
            (
                j.id,
                j.rule.recipe(j),
                j.rule.conditions(j),
                j.inputs,
                j.outputs,
                j.after and _ids(j.after),
            )
            for j in jobs
        ]
        stamps = [stamp_of(path) for job in jobs for path in job.outputs or job.rule.traces]
        software = {j.id: j.rule.software.described for j in jobs if j.rule.software}
        if _FOLDER in stamps or any(job.rule.defers for job in jobs):
            return ""
        digest.update(encode([facts, stamps, software]))
        inputs = chain.from_iterable([job.inputs for job in jobs])
        sources.update(dict.fromkeys([path for path in inputs if path not in graph.producers]))
    stamps = list(map(stamp_of, sources))
    if any(stamp is _FOLDER or stamp[2] > settled for stamp in stamps):
        return ""
    digest.update(encode(stamps))
    return digest.hexdigest()


def with_references(digest: str, seen: Evidence) -> str:
    """Add what the planner went by in finding the jobs' own files and programs.

    The digest must have been taken before the planner looked.
    """
    if seen.latest_change > time.time_ns() - SETTLING_NS:
        return ""
    try:
        return f"{digest}\n{msgspec.json.encode(seen).decode()}"
    except UnicodeError:  # a variable need not be text
        return ""


def remember(evidence: str) -> None:
    """Keep what `with_references` gave. The store must be closed."""
    if seal := sealed_stamp():
        with contextlib.suppress(OSError), open(layout.UP_TO_DATE, "w", encoding="utf-8") as file:
            file.write(f"{seal}\n{evidence}")


def holds(graph: Graph, source: Source) -> bool:
    try:
        with open(layout.UP_TO_DATE, encoding="utf-8") as file:
            seal, digest, text = file.read().split("\n")
        seen = msgspec.json.decode(text, type=Evidence)
    except (OSError, ValueError):
        return False
    untouched = digest and seal == sealed_stamp() and not Lease.holder()
    return bool(untouched) and seen.holds() and digest == evidence(graph, source)


def _ids(jobs: Sequence[Job]) -> list[str]:
    return [job.id for job in jobs]


def _stamp(stat: Callable[[str], Status], path: str) -> tuple[int, int, int]:
    try:
        status = stat(path)
    except OSError:
        return _FOLDER if is_url(path) else _ABSENT
    if S_ISDIR(status.st_mode):
        return _FOLDER
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
