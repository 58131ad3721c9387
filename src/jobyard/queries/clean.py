"""Find what Jobyard made that can go. It never lists anything else."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice

from jobyard.model import layout
from jobyard.model.files import folders_above, is_url
from jobyard.model.fingerprint import is_stand_in, real_names
from jobyard.model.layout import Spool
from jobyard.model.records import AllocationRecord, JobRecord
from jobyard.system.files import is_protected
from jobyard.system.names import lies_behind_link
from jobyard.system.observe import is_unchanged


def leftovers() -> list[str]:
    """The partial outputs of failed attempts. Those that only links lead to come first."""
    folders = sorted(glob.glob(f"{layout.ASIDE}/*"))
    return [*(path for folder in folders for path in _left_in_place(folder)), *folders]


def _left_in_place(aside: str) -> Iterator[str]:
    """Yield the outputs that were renamed where they lay, since they could not be moved there."""
    for folder, inner, files in os.walk(aside):
        for name in *inner, *files:
            target = os.readlink(link) if os.path.islink(link := f"{folder}/{name}") else ""
            if match := re.fullmatch(rf"/.*/{re.escape(name)}(\.failed-[\d-]{{15,}})", target):
                # The project may have been moved or copied since.
                places = os.path.relpath(link, aside) + match[1], target
                yield from islice(filter(os.path.lexists, places), 1)


def checkpoints() -> list[str]:
    return sorted(glob.glob(f"{layout.CHECKPOINTS}/*") + glob.glob(f"{layout.SCRATCH}/*"))


def logs_of(allocations: Iterable[AllocationRecord]) -> list[str]:
    """List the logs of the allocations that have ended.

    Receipts stay: they are what a damaged store is rebuilt from.
    """
    stems = [glob.escape(Spool(one.name).stem) for one in allocations if one.closed]
    return [
        path for stem in stems for kind in ("*log", "slot*") for path in glob.glob(f"{stem}.{kind}")
    ]


def stored_outputs_of(records: Iterable[JobRecord]) -> dict[str, int]:
    """The URLs and sizes of the outputs that are still in a site's storage."""
    states = (state for record in records if record.result for state in record.result.outputs)
    if not (sizes := {state.url: state.size for state in states if state.url}):
        return {}
    from jobyard.transfer.storage import root_of, stored_files

    listed = {url for root in set(map(root_of, sizes)) for url in stored_files(root)}
    return {url: size for url, size in sizes.items() if url in listed}


def urls_of(records: Iterable[JobRecord]) -> list[str]:
    states = (state for record in records if record.result for state in record.result.outputs)
    return sorted(state.path for state in states if is_url(state.path))


def behind_stand_ins(records: Iterable[JobRecord]) -> list[str]:
    return sorted(
        name
        for result in filter(None, (record.result for record in records))
        for state in result.outputs
        if is_stand_in(state.path)
        for name in real_names(state.path, result.fingerprint.conditions)
    )


def outputs_of(records: Iterable[JobRecord]) -> tuple[list[str], list[str]]:
    """Outputs that are as their jobs made them; and the adopted, edited or protected rest."""
    ours: list[str] = []
    spared: list[str] = []
    for record in records:
        states = record.result.outputs if record.result else ()
        paths = {state.path for state in states}
        for state in (one for one in states if not is_stand_in(one.path)):
            if os.path.lexists(state.path) and not lies_behind_link(state.path, paths):
                made = record.result and record.result.token and is_unchanged(state)
                (ours if made and not is_protected(state.path) else spared).append(state.path)
    left = set(spared) - set(ours)
    holders = {folder for path in left for folder in folders_above(path)} & set(ours)
    return sorted(set(ours) - holders), sorted(left | holders)
