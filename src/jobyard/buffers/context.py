"""What the parts of the buffer manager are given."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from msgspec import Struct

from jobyard.model.records import Attempt
from jobyard.schedule.scheduler import Scheduler
from jobyard.store.job_records import JobRecords
from jobyard.store.store import Store


class BufferContext(Struct, frozen=True):
    scheduler: Scheduler
    store: Store
    records: JobRecords
    open_attempts: Mapping[int, Attempt]  # by token
    notice: Callable[[str], None]
    output_wait: float
