"""An order: everything that is known about an attempt before it starts."""

from __future__ import annotations

from typing import Final

from msgspec import Struct, structs

from jobyard.model.cache import CacheUse
from jobyard.model.extra_files import ExtraFiles
from jobyard.model.files import MADE_BY, PIPE, FileState, is_url
from jobyard.model.fingerprint import UNDECIDED, Fingerprint
from jobyard.model.policy import Checkpoint
from jobyard.model.provenance import without_secret_change
from jobyard.model.resources import Resources

ORDER_LOST: Final = "its order was lost"  # the reason in one that stands in for it


class Executable(Struct, omit_defaults=True, gc=False):
    """What the worker starts: a command, a function, or a step of staging."""

    command: str = ""  # for a function, a description
    gist: str = ""  # see `Rule.gist`
    function: str = ""  # the file of a serialised function
    argument: bytes = b""
    preload: str = ""  # see `Call`, as for the next
    imports: tuple[str, ...] = ()
    values: str = ""  # only a call of an `Executor` has it: the folder of `Order.value_file`
    step: str = ""
    # A script for bash, and its arguments. It starts the job, given one more: a file that holds
    # the command, or the function's argument in base64.
    launcher: tuple[str, ...] = ()
    environment: dict[str, str] = {}
    environment_file: str = ""  # how its client's variables differ from the controller's, for `sh`
    attachments: tuple[str, ...] = ()  # files that it needs, named by their digests
    software: dict[str, str] = {}  # see `Rule.software_names`

    @property
    def shown(self) -> str:
        """The command as people are to see it."""
        return self.gist or self.command


class Conditions(Struct, frozen=True, omit_defaults=True, gc=False):
    """What the worker gives the job, and holds it to."""

    gpus: tuple[str, ...] | None = None  # None leaves CUDA_VISIBLE_DEVICES as it is
    scratch: str = ""
    checkpoint: Checkpoint | None = None
    checkpoint_folder: str = ""
    enforce_memory: bool = False
    needs: float = 0.0  # seconds that a pilot must have left to start it
    default_memory: int = 0  # its share of a pilot, if it states none
    is_isolated: bool = False  # its pilot starts nothing beside it


class ExitHandling(Struct, frozen=True, omit_defaults=True, gc=False):
    """What follows from the way that the job ends."""

    contested: bool = False  # the exit policy may not take a success as done
    success_codes: frozenset[int] = frozenset()
    record_file: str = ""  # see `Rule.record_path`
    fails_allocation: bool = False  # see `Rule.fails_allocation`
    keeps_incomplete: bool = False  # see `Rule.keeps_incomplete`


class Transfers(Struct, frozen=True, omit_defaults=True, gc=False):
    """The copying around the job, other than that of its declared files to and from its node."""

    buffer: bytes = b""  # a packed `Staging`
    on_node: bool = False  # the worker stages that buffer
    urls: str = ""  # the folder in which the worker stages those among its inputs and outputs
    directives: tuple[tuple[str, ...], ...] = ()  # see `Rule.directives`
    extra_files: ExtraFiles | None = None
    own_files: tuple[tuple[str, str], ...] = ()  # the user's code and configuration, with digests


class Parent(Struct, array_like=True, frozen=True, gc=False):
    """An attempt that had not ended when a job that needs it was submitted."""

    job: str  # its id at that time, which another job may take
    token: int
    allocation: str  # empty for the job's own


class Peers(Struct, frozen=True, omit_defaults=True, gc=False):
    """The other attempts that were ordered with this one, and that it follows or runs beside."""

    parents: tuple[Parent, ...] = ()
    stage: int = 0  # in an allocation that is shared; it starts when the earlier ones have ended
    mates: tuple[int, ...] = ()  # the tokens of all that pipes connect it to, with its own

    @property
    def awaited(self) -> list[Parent]:
        """The parents that must succeed first. The others run beside it."""
        return [parent for parent in self.parents if parent.token not in self.mates]


class Order(Struct, omit_defaults=True, gc=False):
    token: int  # grows with every attempt in a state folder
    job: str
    rule: str
    number: int
    executable: Executable
    resources: Resources
    reason: str = ""  # why the job was stale
    fingerprint: Fingerprint | None = None
    outputs: tuple[str, ...] = ()
    marks: tuple[int, ...] = ()
    replaces: tuple[FileState, ...] = ()  # earlier outputs, which may be deleted if unchanged
    conditions: Conditions = Conditions()
    on_exit: ExitHandling = ExitHandling()
    transfers: Transfers = Transfers()
    peers: Peers = Peers()
    sources: tuple[FileState, ...] = ()  # what it reads, which must stay so until it has ended
    restores: bool = False  # it only brings back deleted outputs of a result that is up to date
    previous: tuple[FileState, ...] = ()  # earlier outputs that were adopted, or are gone
    may_write: tuple[str, ...] = ()  # undeclared files that its command names, there or not
    programs: dict[str, FileState] = {}  # see `OwnFiles.installed`
    cache: CacheUse | None = None
    logs: tuple[str, ...] = ()  # see `Rule.logs`
    origins: dict[str, str] = {}  # by resource, where an amount is from that its rule does not give
    requested: tuple[str, ...] = ()  # see `Graph.requested`; for a store that is rebuilt
    named: dict[str, str] = {}  # see `Graph.named`; each output to its digest

    def __post_init__(self) -> None:
        self.reason = without_secret_change(self.reason)  # an old record may have one

    def shrink(self) -> None:
        """Drop what only an open attempt needs, so that the history stays small."""
        self.fingerprint, self.replaces, self.executable.argument = None, (), b""
        self.sources = self.previous = self.may_write = self.executable.imports = ()
        self.cache, self.programs, self.named = None, {}, {}
        if (moved := self.transfers).buffer or moved.extra_files or moved.own_files:
            self.transfers = structs.replace(moved, buffer=b"", extra_files=None, own_files=())

    @property
    def memory(self) -> int:
        """What it takes of its worker's memory."""
        return self.resources.memory or self.conditions.default_memory

    @property
    def needed(self) -> dict[str, str]:
        """Its inputs, and the outputs of others that it names, with their versions."""
        declared = self.fingerprint.inputs if self.fingerprint else {}
        return self.named | declared if self.named else declared

    @property
    def inputs(self) -> dict[str, str]:
        """Those of the `needed` files that existed when it was ordered, with their digests."""
        digests = self.needed.items()
        return {path: one.partition(MADE_BY)[0] for path, one in digests if one != UNDECIDED}

    @property
    def earlier(self) -> tuple[FileState, ...]:
        """The outputs of the job's last result, whether or not they are ours to delete."""
        return self.replaces or self.previous

    @property
    def value_file(self) -> str:
        """Where a call leaves its value, unless its receipt has it."""
        return self.executable.values and f"{self.executable.values}/{self.job}"

    @property
    def files(self) -> tuple[str, ...]:
        """The outputs that last here, which pipes and URLs do not."""
        pipes = self.pipes
        return tuple(path for path in self.outputs if path not in pipes and not is_url(path))

    @property
    def pipes(self) -> list[str]:
        return [path for path, mark in zip(self.outputs, self.marks, strict=False) if mark & PIPE]
