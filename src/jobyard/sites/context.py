"""What a site is given, and the events that it reports."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from jobyard.model import messages
from jobyard.model.errors import JobyardError
from jobyard.model.outcome import Cause, Outcome
from jobyard.schedule.scheduler import Scheduler
from jobyard.schedule.task import Task
from jobyard.sites.allocations import Allocation, Allocations
from jobyard.store.store import Store


class AttemptEvents(Protocol):
    """Where a site reports. Control's `AttemptTracker` says what each event does."""

    def identified(self, allocation: Allocation, native_id: str) -> None: ...

    def read_journal(self, allocation: Allocation) -> None: ...

    def apply_entry(self, allocation: Allocation, entry: messages.Entry) -> None: ...

    def report_damage(self, allocation: Allocation) -> None: ...

    def give_back(self, token: int) -> None: ...

    def refused(self, allocation: Allocation, reason: str) -> None: ...

    def overruled(self, allocation: Allocation, cause: Cause, words: str) -> None: ...

    def not_staged_out(self, allocation: Allocation, words: str) -> None: ...

    def ended(
        self, allocation: Allocation, outcome: Outcome, *, blame_unstarted: bool = False
    ) -> None: ...

    def has_receipt(self, token: int) -> bool: ...

    def tasks_of(self, allocation: Allocation) -> list[Task]: ...


class SiteContext(Struct, frozen=True):
    events: AttemptEvents
    allocations: Allocations
    scheduler: Scheduler
    store: Store
    worker_settings: messages.WorkerSettings
    notice: Callable[[str], None]
    wake: Callable[[], None]  # the event loop, from any thread
    # Of these outputs, those that stay in the site's storage, and whether each is a folder.
    staying: Callable[[tuple[str, ...]], dict[str, bool]]
    # The site can start none of these jobs. Raises the error if one is of the controller's own run.
    give_up: Callable[[list[Task], JobyardError], None]
