"""What the store keeps. A new field needs a default, so that older stores still open."""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum
from typing import Any

from msgspec import Struct

from jobyard.model.files import FileState
from jobyard.model.fingerprint import Fingerprint, real_names
from jobyard.model.messages import LogSpan
from jobyard.model.order import Order
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.provenance import Origin, WorkflowVersion
from jobyard.model.resources import Resources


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


class Result(Struct, array_like=True, omit_defaults=True, gc=False):
    """The proof that a job's outputs are whole, and of what they were made from."""

    fingerprint: Fingerprint
    outputs: tuple[FileState, ...]
    token: int = 0  # of the attempt; 0 if the outputs were adopted, and so are not ours to delete
    kept: tuple[str, ...] = ()  # the cases in which the user said to keep it; see `Questions`
    cleaned: tuple[str, ...] = ()  # outputs that `jobyard clean` has deleted

    def is_of(self, paths: Sequence[str]) -> bool:
        """Whether these are its outputs, in any order."""
        outputs = self.outputs
        if len(paths) == 1:
            return len(outputs) == 1 and outputs[0].path == paths[0]
        return {state.path for state in outputs} == set(paths)

    @property
    def real_outputs(self) -> list[str]:
        """The paths of its outputs as the user knows them, with no stand-in."""
        conditions = self.fingerprint.conditions
        return [name for state in self.outputs for name in real_names(state.path, conditions)]

    @property
    def version(self) -> str:
        """What a job that comes `after` this one has in its fingerprint."""
        if not self.outputs:
            return str(self.token)
        from hashlib import sha256

        return sha256(" ".join(state.version for state in self.outputs).encode()).hexdigest()[:32]


class OtherResult(Struct, gc=False):
    """A result that was made under another job's id, or by this job with other outputs."""

    job: str
    result: Result
    key: str = ""  # the output that it is stored under, once its job's record holds another
    same_since: tuple[str, int] | None = None  # see `JobRecord`


class Override(Struct, array_like=True, frozen=True, gc=False):
    """A changed resource. It lapses when the workflow declares something else."""

    amount: float
    declared: float | None = None  # None until the workflow has been consulted
    by_user: bool = False


class Measurement(Struct, array_like=True, omit_defaults=True, gc=False):
    """What a job has been measured to need. An amount of 0 is not known."""

    input_size: int | None
    memory: int
    time: int  # seconds
    ran_out: dict[str, int] = {}  # by resource, the amount at which it was last ended

    def lacks(self, name: str) -> bool:
        """Whether it is only known to need more than it has run out of."""
        return name in self.ran_out and self.ran_out[name] >= getattr(self, name)


class JobRecord(Struct, omit_defaults=True, gc=False):
    """What is stored about a job.

    The counters cover one series of attempts, which ends in done, failed or cancelled.
    """

    row: int
    id: str
    rule: str
    state: State = State.WAITING
    planned: bool = True  # part of the latest run, or of one that went on beside it
    run: int = 0  # the latest that has wanted it through the queue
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
    value: bytes = b""  # of its latest attempt; see `Receipt`
    forced: str = ""  # why the user has it run, until it has started
    previous: tuple[FileState, ...] = ()  # the outputs of its last result, until it has another
    requested: tuple[str, ...] = ()  # see `Graph.requested`; they stay in later runs too
    seconds: float | None = None  # how long the last success took
    usage: Measurement | None = None
    parents: tuple[int, ...] = ()  # their rows, so that a reader need not load the workflow
    common_parents: tuple[int, ...] = ()  # of a sweep's first job: those that all its jobs have
    # Its outputs, until it ends, if it is submitted, has an alias or is awaited by a submitted job.
    due_outputs: tuple[str, ...] = ()
    outgrew: bool = False  # a pilot ran out of time or memory, so it gets its own allocation
    intent: State | None = None  # where it goes once the attempt in flight has stopped
    by_user: bool = False  # a person asked for the hold or the cancellation
    excused: bool = False  # released, so its start window no longer applies
    not_before: float = 0.0  # the end of its back-off
    overrides: dict[str, Override] | None = None
    serial: int = 0  # see `Event.serial`
    in_series: bool = False
    forgiven: int = 0  # attempts before its last progress or release, which `max_starts` ignores
    withheld: Fingerprint | None = None  # of a success that the scheduler failed to stage out
    failed_as: Fingerprint | None = None  # of its latest attempt, if that failed with no outputs
    checkpoint: tuple[str, Fingerprint] | None = None  # its latest folder, and the work it is for
    undelivered: bytes = b""  # the `Staging` of a buffer that has its results
    record_file: str = ""  # see `Rule.record_path`
    memos: dict[str, bytes] | None = None  # see `Rule.memo`; by what the deciding files held
    # Of a job that makes a folder: its result's `version`, and the token that first gave it.
    same_since: tuple[str, int] | None = None
    turn: int = 0  # its place in a disk budget's way to finish, until it has been given room
    asks: Resources = Resources()  # for its next attempt, so that a reader can say what it lacks
    site: str = "local"  # of its next attempt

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
    log_ends: dict[str, str] | None = None  # the last lines of `Order.logs`, if it did not succeed
    origin: Origin | None = None  # if its outputs came from a cache


class AllocationKind(StrEnum):
    PILOT = "pilot"  # it takes job after job, as the worker on the controller's machine does
    JOB = "job"  # it was submitted for one job, or for a group that shares it
    BY_HAND = "by_hand"  # a pilot that a person started, so the site's back end does not know it


class FileAccess(StrEnum):
    """How an allocation's jobs get at their files."""

    SHARED = "shared"  # they see the project's folder
    COPIED = "copied"  # Jobyard copies files there and back
    CARRIED = "carried"  # the site's scheduler does


class AllocationRecord(Struct, omit_defaults=True):
    """One worker's place: a member of a submission to a site."""

    token: str
    index: int
    site: str
    submitted: float
    kind: AllocationKind = AllocationKind.PILOT
    files: FileAccess = FileAccess.SHARED
    native_id: str = ""
    reason: str = ""  # the scheduler's words for why it waits
    closing: bool = False  # a pilot that takes no more jobs
    cancelling: bool = False  # until the scheduler confirms that it has ended
    cause: Cause | None = None  # why it is being cancelled, where that is the scheduler's doing
    closed: bool = False  # it has ended, and all of its attempts are complete
    kept: bool = False  # the scheduler has a record of it, which is ours to delete
    pilot_kind: str = ""  # see `PilotKinds`
    size: Resources | None = None  # that a pilot was asked to have for its jobs
    user: str = ""  # under whose account it runs
    variables: str = ""  # a digest of those that a pilot was submitted with
    is_large: bool = False  # its folder has been found too large to pack

    @property
    def name(self) -> str:
        return f"{self.token}/{self.index}"


class Source(Struct, omit_defaults=True):
    """How to load a workflow again."""

    file: str = ""  # empty if it cannot be, as from an interactive session
    targets: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()  # KEY=VALUE
    config_files: tuple[str, ...] = ()
    set_resources: tuple[str, ...] = ()  # RULE:KEY=VALUE
    script_arguments: tuple[str, ...] | None = None  # for a script that calls `Workflow.run`
    more_files: tuple[str, ...] = ()  # batch scripts after the first
    # For a format whose graph depends on how it is run:
    offer: dict[str, int] = {}  # cores, local_cores, memory and named resources, where given
    remote: bool = False
    has_site: bool = False  # the user has named one, if only this machine
    tool_options: str = ""  # for the format's own tool
    # For batch scripts:
    arguments: tuple[str, ...] = ()
    sbatch_options: tuple[str, ...] = ()

    def is_like(self, other: Source) -> bool:
        """Whether it is the same workflow and configuration, whatever is asked of them."""
        names = "file", "more_files", "settings", "config_files", "script_arguments", "arguments"
        return all(getattr(self, name) == getattr(other, name) for name in names)


class RunKind(StrEnum):
    CONTROLLER = "controller"  # a workflow, run by the process that holds the lease
    JOINED = "joined"  # a workflow, run by a client of that process
    SUBMIT = "submit"
    EXECUTOR = "executor"


class Run(Struct, omit_defaults=True):
    number: int
    started: float
    source: Source
    capacity: dict[str, Any] = {}
    notify: dict[str, str] = {}  # from the command line, for requests made between runs
    on: str = "local"
    sites: dict[str, dict[str, Any]] = {}  # the options of each site that may still have jobs
    note: str = ""  # why nothing new starts
    ended: float | None = None
    exit_status: int | None = None
    disk: int | None = None  # its budget
    user: str = ""
    definition: WorkflowVersion | None = None
    kind: RunKind = RunKind.CONTROLLER
    client: int = 0  # its number in the queue
    command: str = ""
    process: str = ""

    @property
    def is_workflow(self) -> bool:
        """Whether it has planned a workflow. One that was refused when it joined has not."""
        return self.kind is RunKind.CONTROLLER or bool(self.capacity)

    @property
    def is_durable(self) -> bool:
        """Whether its jobs are plain data in the queue, which go on without it."""
        return self.kind in (RunKind.SUBMIT, RunKind.EXECUTOR)

    @property
    def share(self) -> str:
        """The name under which its cores are counted. All submitted jobs count as one client's."""
        if self.kind is RunKind.CONTROLLER:
            return ""
        return "submitted jobs" if self.kind is RunKind.SUBMIT else f"run {self.number}"


class ControllerState(Struct, omit_defaults=True):
    """What the latest controller knows of why ready jobs wait, for `why` and the pages."""

    process: str = ""
    capacity: dict[str, Any] = {}  # of all runs together, and each one's share of the cores
    line: dict[str, list[str]] = {}  # by site, the first jobs that lack only resources
    site_notes: dict[str, str] = {}  # why a site takes no more
