"""Find what Jobyard made that can go. It never lists anything else."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable

from jobyard.model import layout
from jobyard.model.files import is_url
from jobyard.model.layout import Spool
from jobyard.model.records import Allocation, JobRecord
from jobyard.worker import outputs
from jobyard.worker.observe import is_unchanged


def leftovers() -> list[str]:
    """The partial outputs of failed attempts."""
    return sorted(glob.glob(f"{layout.ASIDE}/*"))


def checkpoints() -> list[str]:
    return sorted(glob.glob(f"{layout.CHECKPOINTS}/*") + glob.glob(f"{layout.SCRATCH}/*"))


def logs_of(allocations: Iterable[Allocation]) -> list[str]:
    """Receipts stay: they are what a damaged store is rebuilt from."""
    stems = [glob.escape(Spool(one.name).stem) for one in allocations if one.closed]
    return [
        path for stem in stems for kind in ("*log", "slot*") for path in glob.glob(f"{stem}.{kind}")
    ]


def stored_outputs_of(records: Iterable[JobRecord]) -> dict[str, int]:
    """The URLs and sizes of those that are still in a site's storage."""
    states = (state for record in records if record.result for state in record.result.outputs)
    if not (sizes := {state.url: state.size for state in states if state.url}):
        return {}
    from jobyard.storage.objects import root_of, stored_files

    listed = {url for root in set(map(root_of, sizes)) for url in stored_files(root)}
    return {url: size for url, size in sizes.items() if url in listed}


def urls_of(records: Iterable[JobRecord]) -> list[str]:
    states = (state for record in records if record.result for state in record.result.outputs)
    return sorted(state.path for state in states if is_url(state.path))


def outputs_of(records: Iterable[JobRecord]) -> tuple[list[str], list[str]]:
    """Outputs that are as their jobs made them; and the adopted, edited or protected rest."""
    ours: list[str] = []
    spared: list[str] = []
    for record in records:
        for state in record.result.outputs if record.result else ():
            if os.path.lexists(state.path):
                made = record.result and record.result.token and is_unchanged(state)
                (ours if made and not outputs.is_protected(state.path) else spared).append(
                    state.path
                )
    return sorted(set(ours)), sorted(set(spared) - set(ours))
