"""What a run tells the outside world."""

from __future__ import annotations

from enum import StrEnum

from msgspec import Struct

from jobyard.model.outcome import Outcome


class EventKind(StrEnum):
    RUN_STARTED = "run_started"
    RUN_SUCCEEDED = "run_succeeded"
    RUN_FAILED = "run_failed"
    SUBMITTED = "submitted"  # once for each serial, before any other event of that job
    STARTED = "started"
    DONE = "done"
    FAILED = "failed"
    REQUEUED = "requeued"  # an attempt ended, and the job has not
    HELD = "held"
    RELEASED = "released"
    REMOVED = "removed"


class Audience(Struct, frozen=True, omit_defaults=True, gc=False):
    """Who hears of one job, besides those who hear of the run."""

    log: str = ""  # the path of a user log
    number: tuple[int, int] = (0, 0)  # what that calls the job
    notes: str = ""  # for its first entry
    mail: str = ""
    when: str = ""  # as in [notify]


class Event(Struct, omit_defaults=True, gc=False):
    id: str  # the same however often the event is sent
    kind: EventKind
    time: float
    run: int
    job: str = ""
    rule: str = ""
    serial: int = 0  # numbers a job from its submission to its done, failed or removed
    attempt: int = 0
    node: str = ""
    outcome: Outcome | None = None
    reason: str = ""
    by_user: bool = False  # a person held, released or removed the job
    command: str = ""
    output: str = ""  # the last lines, for an attempt that went wrong
    counts: dict[str, int] = {}  # jobs by state, for the events of a run
    audience: Audience | None = None


class Notice(Struct, gc=False):
    """An event that is owed to one channel. It stays in the outbox until it is delivered."""

    number: int
    channel: str
    event: Event
