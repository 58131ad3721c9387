"""What passes between a client and the controller.

A client appends to its file of requests, and the controller to the client's file of news. A new
controller reads all requests again, so taking one twice must do no harm.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any, Final

from msgspec import Raw, Struct, field

from jobyard.model.files import FileState
from jobyard.model.messages import Header, Message
from jobyard.model.order import Executable, Order
from jobyard.model.outcome import Outcome
from jobyard.model.records import Attempt, JobRecord, Result, Run, RunKind, State
from jobyard.model.resources import Resources

# From every client


class ClientHello(Message):
    """A client's first request. With the kind `CONTROLLER`, it asks for the lease."""

    kind: RunKind
    process: str
    command: str  # as people are to see it
    python: str = ""  # the installation that its functions need
    environment: list[bytes] = field(default_factory=list)  # NAME=VALUE
    umask: int = 0o022
    # What it may use of the controller's machine.
    cores: int = 0
    memory: int = 0
    gpus: tuple[str, ...] = ()
    named: dict[str, int] = field(default_factory=dict)
    needs_this_machine: bool = False  # its jobs are local ones
    lent_cores: int = 0  # those of the job that it is part of, which waits for its jobs


class QueuedRule(Message):
    """What some of a client's jobs have in common. It comes before them."""

    name: str
    site: str
    site_options: dict[str, Any] = field(default_factory=dict)
    policy: dict[str, Any] = field(default_factory=dict)  # as users write it
    pickled_policy: bytes = b""  # a whole `Policy`, in place of that; it may hold functions
    resources: Resources = Resources()
    priority: int = 0
    command: str = ""  # with placeholders
    wildcards: tuple[str, ...] = ()
    executable: Executable | None = None  # in place of a command
    marks: tuple[int, ...] = ()
    key: str = ""  # by which its jobs know it, where several rules may have its name


class Bye(Message):
    """The client reads no more news. Its durable jobs go on."""


# From `submit` and `Executor`, whose jobs are durable: they need no client to be there


NO_FILE: Final = (0, 0)  # the stamp of a missing file


class FileKind(IntEnum):
    """How a call names a file."""

    PATH = 0  # a `Path` among its arguments
    NAMED = 1  # a `Path` that its function names
    TEXT = 2  # a `str` among its arguments


class CallFile(Struct, array_like=True, gc=False):
    """A file that a call names, as it was when the call was submitted."""

    path: str
    kind: FileKind
    role: str  # the same in all calls of one function that have this path in this place
    stamp: tuple[int, int]  # size and time
    digest: str  # empty if it has no contents that count
    left: tuple[int, int] | None = None  # its stamp when the call ended, if that was another


class NewJob(Struct, omit_defaults=True, gc=False):
    id: str
    rule: str
    wildcards: tuple[str, ...] = ()
    argument: bytes = b""  # for its rule's function
    after: tuple[str, ...] = ()  # ids of jobs, or names of rules
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    # Of a call:
    attachments: tuple[str, ...] = ()  # its stored parts, and the value files of those it is after
    files: tuple[CallFile, ...] = ()
    call: str = ""  # see `CallNote`; only if it has files


def session_of(name: str) -> str:
    """Give the tag that a call's id has in common with its session's folder."""
    return name.rpartition("-")[2][:6]


class AddJobs(Message):
    """Run these, unless they are done. They are accepted or refused as one."""

    jobs: list[NewJob]
    serial: int = 0  # for the `QueueAnswer`; 0 asks for none


class CancelJobs(Message):
    """Cancel these, unless another client wants them."""

    ids: list[str]
    only_waiting: bool = False


class StoppedJob(Message):
    """A person has held or cancelled a job. The controller keeps these beside the requests."""

    id: str
    state: State
    reason: str
    last_client: int  # a later one asks for the job anew


# From a run that has joined. It plans its own graph, and writes an order for each attempt.


class DeclaredJob(Struct, array_like=True, gc=False):
    id: str
    rule: str  # its `key`
    outputs: tuple[str, ...]
    sources: tuple[str, ...]  # the inputs that its own graph does not make
    definition: str  # see `definition_of`


class DeclaredJobs(Message):
    """These are in the run's graph. It waits for the answer before it looks at their files."""

    jobs: list[DeclaredJob]
    serial: int


class SeenJobs(Message):
    """The run has looked at these jobs' files. It asks which have had an attempt since."""

    tokens: dict[str, int]  # by id: that of the last attempt that it knew of
    serial: int


class JobFinding(Struct, omit_defaults=True, gc=False):
    """What the run's plan has found of a job. It is void if an attempt has begun since `token`."""

    id: str
    token: int
    state: State  # waiting, done with no attempt, or failed because it cannot start
    reason: str = ""
    result: Result | None = None
    forced: str = ""
    requested: tuple[str, ...] = ()
    memos: dict[str, bytes] | None = None
    parents: tuple[str, ...] = ()


class ReadyJob(Struct, gc=False):
    """The order for a job's next attempt. It is void if another has begun since `token`."""

    token: int
    order: Order
    declared: Resources
    priority: int
    rank: float
    input_size: int


class RunProgress(Message):
    findings: list[JobFinding] = field(default_factory=list)
    ready: list[ReadyJob] = field(default_factory=list)
    # Temporary files, to the job and token that made each.
    spent: dict[str, tuple[str, int]] = field(default_factory=dict)
    # For the store's tables that any run may add to.
    rows: dict[str, dict[str, Raw]] = field(default_factory=dict)
    run: Run | None = None


class Halt(Message):
    """Start no more of the run's jobs. With `cancels`, stop those that no other run wants."""

    cancels: bool = False
    at_once: bool = False


# News


class ClientWelcome(Message):
    run: int
    may_adopt: bool = True  # see `Assessor`
    obstacle: str = ""  # why this controller cannot serve the client, which waits for the next


class JobNews(Message):
    """A job has moved. `id` is the client's for it, which the record's may differ from."""

    id: str
    state: State
    reason: str
    record: JobRecord
    outcome: Outcome | None = None
    setback: Attempt | None = None  # the attempt, unless it succeeded


class CallNews(Message):
    """A call has started, is held, or has ended."""

    id: str
    state: State
    reason: str = ""
    value: bytes | None = None  # as in `Receipt`; None if it has neither returned nor raised


class QueueAnswer(Message):
    serial: int
    problem: str = ""
    remedy: str = ""
    jobs: list[JobNews] = field(default_factory=list)  # the declared ones that the store knows
    begun: list[str] = field(default_factory=list)  # see `SeenJobs`


class FileNews(Message):
    """What the ends of attempts have shown about files."""

    written: list[str]  # by jobs that do not declare them
    changed: list[FileState]


class SiteFailed(Message):
    """The run's site can start none of its jobs, so the run is to stop with this error."""

    problem: str
    remedy: str


class Halted(Message):
    awaited: list[str]  # the jobs that are still out


ClientRequest = (
    Header
    | ClientHello
    | QueuedRule
    | Bye
    | AddJobs
    | CancelJobs
    | DeclaredJobs
    | SeenJobs
    | RunProgress
    | Halt
)
News = Header | ClientWelcome | JobNews | CallNews | QueueAnswer | FileNews | SiteFailed | Halted
