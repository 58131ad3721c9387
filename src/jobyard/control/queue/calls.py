"""What the controller does for an `Executor`'s calls beyond what it does for any job."""

from __future__ import annotations

import os
import pickle
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Final

from msgspec import Struct, structs

from jobyard.control.queue.call_notes import note_end
from jobyard.model.files import is_inside
from jobyard.model.layout import CALLS
from jobyard.model.order import Executable, Order
from jobyard.model.outcome import Cause
from jobyard.model.policy import Action, Policy
from jobyard.model.queue import CallFile, CallNews, FileKind, NewJob, session_of
from jobyard.model.records import JobRecord, State
from jobyard.schedule.task import Task
from jobyard.store.job_records import JobRecords
from jobyard.system import fresh

_MOST_WAITING: Final = 20_000


class CallDetails(Struct, gc=False):
    """What a queued call has of its own; see `NewJob`."""

    argument: bytes
    attachments: tuple[str, ...]
    files: tuple[CallFile, ...]
    call: str

    @classmethod
    def of(cls, job: NewJob) -> CallDetails:
        return cls(job.argument, _shared(job.attachments), job.files, job.call)

    def complete(
        self, order: Order, executable: Executable, records: Mapping[str, JobRecord], copies: bool
    ) -> None:
        """Put the call in its order, with the values of those that it comes after."""
        argument, files, values = self.argument, [], {}
        for path in self.attachments:
            if (parent := records.get(path.rpartition("/")[2])) and parent.value:
                values[parent.id] = parent.value
            else:
                files.append(path)
        argument += pickle.dumps(values) if values else b""
        order.executable = structs.replace(executable, argument=argument, attachments=tuple(files))
        if copies and self.files:
            paths = (one for one in self.files if one.digest and one.kind is not FileKind.TEXT)
            own = tuple((one.path, one.digest) for one in paths if is_inside(one.path))
            order.transfers = structs.replace(order.transfers, own_files=own)

    def note_end(self, record: JobRecord, executable: Executable) -> None:
        """Tell later runs what has become of its files."""
        if self.files:
            folder = os.path.dirname(executable.values)
            note_end(folder, self.call, record.id, self.files, record.run)


class Backlog:
    """The calls of one rule that the scheduler is not told of yet, which halves their memory."""

    def __init__(self) -> None:
        self.calls: deque[tuple[JobRecord, CallDetails]] = deque()
        self.waiting: set[Task] = set()  # those that it has been told of, and that have not moved

    def take_due(self) -> Iterator[tuple[JobRecord, CallDetails]]:
        while self.calls and len(self.waiting) < _MOST_WAITING:
            yield self.calls.popleft()


def news_of_call(record: JobRecord, state: State, reason: str) -> CallNews:
    has_ended_itself = state is not State.RUNNING and record.cause in (
        Cause.SUCCESS,
        Cause.EXIT_CODE,
    )
    has_value = state is State.DONE or (has_ended_itself and not record.by_user)
    return CallNews(record.id, state, reason, record.value if has_value else None)


def is_hold_wanted(record: JobRecord, policy: Policy) -> bool:
    """Whether someone has asked for a call's hold. Any other fails it, or its script would hang."""
    actions = policy.on_failure, *(clause.action for clause in policy.on_exit)
    return record.by_user or bool(policy.periodic) or Action.HOLD in actions


def is_reusable(record: JobRecord, executable: Executable, parents: Iterable[JobRecord]) -> bool:
    """Whether the value of a call that is done is still there, and may serve a later run."""
    if any(one.state is not State.DONE or one.token > record.token for one in parents):
        return False  # it was made from a value that is being replaced, or has been
    return bool(record.value) or fresh.exists(os.path.join(executable.values, record.id))


def forget_values(records: JobRecords) -> None:
    """Drop the values that no script can ask for again, since their sessions have ended."""
    if kept := [record for record in records.values() if record.value]:
        sessions = set(map(session_of, fresh.listdir(CALLS)))
        for record in kept:
            if session_of(record.id) not in sessions:
                records.change(record, value=b"")


@lru_cache(256)
def _shared(paths: tuple[str, ...]) -> tuple[str, ...]:
    """Give one tuple for many equal ones, as a million queued calls may have."""
    return paths
