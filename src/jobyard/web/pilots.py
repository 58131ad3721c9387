"""The pilots of a run, by the store and their journals. No scheduler is asked."""

from __future__ import annotations

from collections import Counter
from typing import Final

from msgspec import Struct

from jobyard.model.job import LOCAL
from jobyard.model.layout import Spool
from jobyard.model.messages import Entry, Joined
from jobyard.model.records import Allocation
from jobyard.web.snapshot import Snapshot
from jobyard.worker.mailbox import Reader

_MOST: Final = 100
_GREETING: Final = 16384  # bytes at the start of a journal


class Pilot(Struct):
    allocation: Allocation
    joined: Joined | None
    ended: int  # attempts
    running: int
    busy_cores: int

    @property
    def state(self) -> str:
        if self.allocation.closed:
            return "ended"
        if self.allocation.closing or self.allocation.doomed:
            return "leaving"
        return "running" if self.joined else "queued"


def pilots(snapshot: Snapshot) -> tuple[list[Pilot], int]:
    """Those that are out or that the timeline's run had, and how many more there are."""
    ended, running, cores = Counter[str](), Counter[str](), Counter[str]()
    found = [a for a in snapshot.allocations.values() if not a.direct and a.site != LOCAL]
    run = max((one.run for one in snapshot.latest), default=0) if found else 0
    for attempts in snapshot.attempts.values() if found else ():
        for one in attempts:
            if one.outcome:
                ended[one.allocation] += one.run == run
            elif one.started:
                running[one.allocation] += 1
                cores[one.allocation] += one.order.resources.cores
    began = snapshot.run.started if snapshot.run else 0
    found = [a for a in found if not a.closed or ended[a.name] or a.submitted >= began]
    found.sort(key=lambda one: (one.closed, one.submitted, one.index))
    shown = [
        Pilot(one, _greeting(one), ended[one.name], running[one.name], cores[one.name])
        for one in found[:_MOST]
    ]
    return shown, len(found) - len(shown)


def _greeting(allocation: Allocation) -> Joined | None:
    journal: Reader[Entry] = Reader(Spool(allocation.name).journal, Entry)
    return next((entry for entry in journal.read(_GREETING) if type(entry) is Joined), None)
