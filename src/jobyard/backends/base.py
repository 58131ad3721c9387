"""The interface that every back end implements.

Calls may block; each site's calls are made one at a time, on a thread of its own. A back end
keeps nothing that a restarted controller would need: the tickets carry it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import ClassVar, Generic, TypeVar

from msgspec import Struct, structs

from jobyard.backends.transport import Transport
from jobyard.model.errors import JobyardError
from jobyard.model.outcome import Cause
from jobyard.model.partition import Partition
from jobyard.model.resources import Resources

OptionsT = TypeVar("OptionsT", bound=Struct)


class Unavailable(Exception):
    """The system gave no answer that can be trusted. A submission may still have been queued."""


class Busy(Exception):
    """The system queued nothing because a limit was reached. It may accept the same later."""


class Refused(Exception):
    """The system queued nothing and never will. The text is its own."""


class Barred(Refused):
    """The user may queue nothing with these options. Its arguments: the problem and the remedy."""

    def __str__(self) -> str:
        return ". ".join(self.args)


class Transfer(Struct, frozen=True):
    """Files that the system itself carries for one member, relative to the submission's folder."""

    inputs: tuple[str, ...]  # files or folders, recreated at the same relative paths
    # One file that the script leaves in the folder where it starts. It comes back to the
    # submission's spool, under the same name, before the member is reported as ended.
    result: str


class Submission(Struct, Generic[OptionsT], frozen=True):
    """One or more like allocations, asked for in one call."""

    token: str  # unique, of [a-z0-9], and stored before the call
    name: str  # for people: any text, which the back end makes safe
    script: str  # POSIX sh without a #! line; each member runs it with JOBYARD_INDEX=0, 1, ...
    size: int
    resources: Resources
    options: OptionsT  # the site's, with the rule's overrides
    folder: str  # absolute, where the commands run; the script starts there
    spool: str  # an existing absolute folder for scripts; member N's output goes to N.out in it
    after: tuple[str, ...] = ()  # native ids that must end first, however they end
    transfers: tuple[Transfer, ...] = ()  # one a member, where `carries_files`
    avoid: tuple[str, ...] = ()  # nodes that no member may run on, where `places_jobs`
    directives: tuple[tuple[str, ...], ...] = ()  # for each component; see `Rule.directives`


class Ticket(Struct, frozen=True):
    """Names one member of a submission. Systems reuse ids, so the token is checked too."""

    token: str
    index: int
    native_id: str
    submitted: float  # seconds since the epoch
    spool: str


class Phase(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"  # also while suspended or completing: processes may exist
    HELD = "held"  # the system will not run it unless someone acts; no process exists
    ENDED = "ended"
    ABSENT = "absent"  # the system answered, and knows no such job


class Report(Struct, frozen=True):
    phase: Phase
    node: str = ""
    reason: str = ""  # the system's own words for why it waits, is held or ended
    cause: Cause | None = None  # for ENDED and HELD, where the system knows


class Node(Struct, frozen=True):
    name: str
    state: str  # the system's own word
    usable: bool
    cores: int = 0
    memory: int = 0
    gpus: int = 0
    attributes: tuple[tuple[str, str], ...] = ()  # such as each partition that it is in
    on_request: bool = False  # only a job that asks for it, or for its partition, goes there

    def holds(self, wanted: Resources) -> bool:
        """Whether the node is large enough. A size of 0 is one that the system does not give."""
        too_small = 0 < self.cores < wanted.cores or 0 < self.memory < wanted.memory
        return not too_small and wanted.gpus <= self.gpus


class Survey(Struct, frozen=True):
    """A site as a whole, with all users' jobs. A count that the system cannot give is None."""

    nodes: tuple[Node, ...] = ()
    waiting: int | None = None
    running: int | None = None


class Backend(ABC, Generic[OptionsT]):
    options_type: ClassVar[type[Struct]]
    has_dependencies = False  # it honours `Submission.after`
    takes_submissions = True  # otherwise it has only the workers that join it
    starts_workers = False  # on such a site, the controller runs `jobyard worker` itself
    has_queue = True  # so being `Busy` is unusual, and worth a word to the user
    poll_interval = 60.0  # the default for a site's `poll`
    submit_rate = 2.0  # and for its `submit_rate`
    carries_files = False  # nodes share no files with the submitting host; see `Transfer`
    has_shells = False  # it has a `shell_command`
    keeps_records = False  # the system remembers an allocation until `release`
    opens_spool = False  # it opens a member's output before the script runs; this may be turned off
    limits_time = True  # the system ends a job whose time is up
    reserved_cores = 0  # of each node, that the system's own services may hold for ever
    placement_options: tuple[str, ...] = ()  # they say only where, and at whose cost, jobs run
    tells_grant = False  # a pilot finds its cores and memory in Slurm's variables
    passes_environment = False  # a job inherits the variables of the process that submits it
    needs_storage = False  # the site must have `storage`
    storage = ""  # the site's, set before `check`. Scripts then need no folder and no spool.
    # It honours `Resources.pin` and `Submission.avoid`, and gives each job its node's name in
    # JOBYARD_NODE where that may differ from the host name.
    places_jobs = False
    resource_attribute = ""  # of `Node.attributes`, the one that usually groups the nodes

    def __init__(self, options: OptionsT, transport: Transport) -> None:
        self.options = options
        self.transport = transport

    def check(self) -> None:
        """Raise `JobyardError` if the site cannot work at all, as when its commands are missing."""

    def check_folder(self, folder: str) -> None:
        """Raise `JobyardError` if it is plain that the nodes cannot work in this folder."""

    def check_request(self, resources: Resources, options: OptionsT) -> None:
        """Raise `JobyardError` for a request that cannot be expressed. Asks the system nothing."""
        if resources.nodes > 1 or resources.components:
            raise JobyardError("this site cannot run a job on several nodes", "Use another site.")

    def largest_submission(self) -> int:
        return 1

    @abstractmethod
    def submit(self, submission: Submission[OptionsT]) -> list[str]:
        """Submit, and return each member's native id. Raises `Unavailable`, `Busy` or `Refused`."""

    @abstractmethod
    def poll(self, tickets: Sequence[Ticket]) -> Mapping[Ticket, Report]:
        """Ask about all in one query. A ticket that is left out of the answer is unknown."""

    @abstractmethod
    def cancel(self, tickets: Sequence[Ticket]) -> None:
        """Ask for these to end. It is safe to repeat, and only `poll` confirms it."""

    @abstractmethod
    def find(self, token: str, submitted: float, spool: str) -> Mapping[int, str]:
        """The native ids of a submission whose answer was lost, by index; empty if none shows."""

    @abstractmethod
    def survey(self) -> Survey: ...

    def nodes_for(self, options: OptionsT, attribute: str = "") -> Sequence[Node]:
        """The nodes that these options allow, usable or not, with `attribute` if they have it."""
        return self.survey().nodes

    def partitions(self, options: OptionsT) -> Sequence[Partition]:
        """List where jobs with these options could go, best first. Only the first call blocks."""
        return ()

    def in_partition(self, options: OptionsT, name: str) -> OptionsT:
        """Change options so that they lead to a partition that is not `is_implied`."""
        return options

    def suits_pilots(self, options: OptionsT) -> bool:
        """Whether a rule's own options can be those of a pilot that its jobs share."""
        usual = structs.asdict(self.options)
        own = {key for key, value in structs.asdict(options).items() if value != usual[key]}
        return own.issubset(self.placement_options)

    def is_limit(self, reason: str) -> bool:
        """Whether a queued job with this `Report.reason` waits for more than its turn."""
        return False

    def redirect(self, tickets: Sequence[Ticket], submission: Submission[OptionsT]) -> bool:
        """Give the members that still wait a new `avoid`. False if the system cannot do that."""
        return False

    def shell_command(
        self, ticket: Ticket, node: str, argv: Sequence[str], *, terminal: bool
    ) -> list[str]:
        """The command that runs `argv` in a running allocation, with our standard streams."""
        raise NotImplementedError

    def release(self, tickets: Sequence[Ticket]) -> None:
        """Delete what the system keeps of these, whose results are stored. Some may have no id."""

    def close(self) -> None:
        """Let go of sessions. Jobs go on."""
