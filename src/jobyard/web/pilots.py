"""The pilots of a run, by the store and their journals. No scheduler is asked."""

from __future__ import annotations

from collections import Counter
from typing import Final

from msgspec import Struct

from jobyard.model.job import LOCAL
from jobyard.model.layout import Spool
from jobyard.model.messages import Entry, Joined
from jobyard.model.records import AllocationKind, AllocationRecord
from jobyard.system.mailbox import Reader
from jobyard.web.snapshot import Snapshot

_MOST: Final = 100
_JOURNAL_START: Final = 16384  # bytes at the start of a journal


class PilotRow(Struct):
    allocation: AllocationRecord
    joined: Joined | None
    ended: int  # attempts
    running: int
    busy_cores: int

    @property
    def state(self) -> str:
        if self.allocation.closed:
            return "ended"
        if self.allocation.closing or self.allocation.cancelling:
            return "leaving"
        return "running" if self.joined else "queued"


def pilots(snapshot: Snapshot) -> tuple[list[PilotRow], int]:
    """The rows for the pilots that are open or that the run used, and how many are not shown."""
    ended, running, cores = Counter[str](), Counter[str](), Counter[str]()
    everywhere = (
        one for one in snapshot.allocations.values() if one.kind is not AllocationKind.JOB
    )
    found = [one for one in everywhere if one.site != LOCAL]
    run = max((one.run for one in snapshot.latest), default=0) if found else 0
    for attempts in snapshot.attempts.values() if found else ():
        for one in attempts:
            if one.outcome:
                ended[one.allocation] += one.run == run
            elif one.started:
                running[one.allocation] += 1
                cores[one.allocation] += one.order.resources.cores
    began = snapshot.main_run.started if snapshot.main_run else 0
    found = [a for a in found if not a.closed or ended[a.name] or a.submitted >= began]
    found.sort(key=lambda one: (one.closed, one.submitted, one.index))
    shown = [
        PilotRow(one, _joined_entry(one), ended[one.name], running[one.name], cores[one.name])
        for one in found[:_MOST]
    ]
    return shown, len(found) - len(shown)


def _joined_entry(allocation: AllocationRecord) -> Joined | None:
    journal: Reader[Entry] = Reader(Spool(allocation.name).journal, Entry)
    return next((entry for entry in journal.read(_JOURNAL_START) if type(entry) is Joined), None)
