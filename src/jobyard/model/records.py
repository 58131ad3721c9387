"""What the store keeps. A new field needs a default, so that older stores still open."""

from __future__ import annotations

from enum import StrEnum
from typing import Any

from msgspec import Struct

from jobyard.model.files import FileState
from jobyard.model.fingerprint import Fingerprint
from jobyard.model.job import LOCAL
from jobyard.model.messages import LogSpan, Order
from jobyard.model.outcome import Cause, Outcome


class State(StrEnum):
    WAITING = "waiting"  # for other jobs, for resources or for a time
    QUEUED = "queued"  # handed to a worker or a scheduler
    RUNNING = "running"
    HELD = "held"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


IN_FLIGHT = frozenset({State.QUEUED, State.RUNNING})
FINAL = frozenset({State.DONE, State.FAILED, State.CANCELLED})


class Result(Struct, array_like=True, gc=False):
    """The proof that a job's outputs are whole, and of what they were made from."""

    fingerprint: Fingerprint
    outputs: tuple[FileState, ...]
    token: int = 0  # of the attempt; 0 if the outputs were adopted, and so are not ours to delete

    @property
    def version(self) -> str:
        """What a job that comes `after` this one has in its fingerprint."""
        if not self.outputs:
            return str(self.token)
        from hashlib import sha256

        return sha256(" ".join(state.digest for state in self.outputs).encode()).hexdigest()[:32]


class Override(Struct, array_like=True, frozen=True, gc=False):
    """A changed resource. It lapses when the workflow declares something else."""

    amount: float
    declared: float | None = None  # None until the workflow has been consulted


class JobRecord(Struct, omit_defaults=True, gc=False):
    """The counters cover one series of attempts, which ends in done, failed or cancelled."""

    row: int
    id: str
    rule: str
    state: State = State.WAITING
    planned: bool = True  # part of the latest run
    reason: str = ""
    since: float = 0.0  # when it was held
    attempts: int = 0
    failures: int = 0  # retries spent
    token: int = 0  # of the latest attempt
    node: str | None = None  # where it last ran; None if it has never started
    native_id: str | None = None  # of its latest allocation, on a site other than this machine
    cause: Cause | None = None
    exit_status: int | None = 0  # of its latest attempt; -N for a signal, None for neither
    result: Result | None = None
    seconds: float | None = None  # how long the last success took
    parents: tuple[int, ...] = ()  # their rows, so that a reader need not load the workflow
    outgrew: bool = False  # a pilot's time ran out under it, so it gets an allocation of its own
    intent: State | None = None  # where it goes once the attempt in flight has stopped
    by_user: bool = False  # a person asked for the hold or the cancellation
    excused: bool = False  # released, so its start window no longer applies
    not_before: float = 0.0  # the end of its back-off
    overrides: dict[str, Override] | None = None
    serial: int = 0  # see `Event.serial`
    in_series: bool = False
    forgiven: int = 0  # attempts before its last progress or release, which `max_starts` ignores
    withheld: Fingerprint | None = None  # of a success that the scheduler failed to stage out
    undelivered: bytes = b""  # the `Staging` of a buffer that has its results
    record_file: str = ""  # see `Rule.record_path`
    memos: dict[str, bytes] | None = None  # see `Rule.memo`; by what the deciding files held
    # Of a job that makes a folder: its result's `version`, and the token that first gave it.
    same_since: tuple[str, int] | None = None
    turn: int = 0  # its place in a disk budget's way to finish, until it has been given room

    @property
    def next_attempt(self) -> int:
        return self.attempts + 1 if self.in_series else 1


class Attempt(Struct, omit_defaults=True, gc=False):
    order: Order
    allocation: str
    run: int
    started: float | None = None
    node: str | None = None
    slot: int = 0
    outcome: Outcome | None = None  # None while the attempt is open
    verdict: State | None = None  # where the job went next
    log: LogSpan | None = None
    native_id: str | None = None
    aside: str = ""  # the folder that its partial outputs were moved to


class Allocation(Struct, omit_defaults=True):
    """One worker's place: a member of a submission to a site."""

    token: str
    index: int
    site: str
    submitted: float
    native_id: str = ""
    reason: str = ""  # the system's words for why it waits
    closed: bool = False  # it has ended, and all of its attempts are settled
    direct: bool = False  # it is for one job
    staged: bool = False  # its outputs are copied here
    carried: bool = False  # by the back end
    kept: bool = False  # the system has a record of it, which is ours to delete
    by_hand: bool = False  # a person started its worker, so the site's back end knows nothing of it
    closing: bool = False  # a pilot that has been told to leave
    doomed: bool = False  # it is to be cancelled, until the system confirms that
    cause: Cause | None = None  # why, where that is the system's doing

    @property
    def name(self) -> str:
        return f"{self.token}/{self.index}"


class Source(Struct, omit_defaults=True):
    """How to load a workflow again."""

    file: str = ""  # empty if it cannot be, as from an interactive session
    targets: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()  # KEY=VALUE
    config_files: tuple[str, ...] = ()
    script_arguments: tuple[str, ...] | None = None  # for a script that calls `Workflow.run`
    more_files: tuple[str, ...] = ()  # batch scripts after the first
    # For a format whose graph depends on how it is run:
    offer: dict[str, int] = {}  # cores, local_cores, memory and named resources, where given
    remote: bool = False
    tool_options: str = ""  # for the format's own tool


class Run(Struct, omit_defaults=True):
    number: int
    started: float
    source: Source
    capacity: dict[str, Any] = {}
    notify: dict[str, str] = {}  # from the command line, for requests made between runs
    on: str = LOCAL
    sites: dict[str, dict[str, Any]] = {}  # the options of each site that may still have jobs
    site_notes: dict[str, str] = {}  # why a site takes no more
    note: str = ""  # why nothing new starts
    ended: float | None = None
    exit_status: int | None = None
    disk: int | None = None  # its budget
