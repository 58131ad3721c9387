"""What passes between the controller and a worker.

The controller appends to the worker's inbox, and the worker appends to its journal. The two
files together prove what ran and how it ended, so the store can be rebuilt from them.
"""

from __future__ import annotations

from typing import Final

from msgspec import Struct

from jobyard.model.cargo import Cargo
from jobyard.model.files import PIPE, FileState, is_url
from jobyard.model.fingerprint import UNDECIDED, Fingerprint
from jobyard.model.outcome import Outcome
from jobyard.model.policy import Checkpoint
from jobyard.model.resources import Resources

FORMAT: Final = 1


class Parent(Struct, array_like=True, frozen=True, gc=False):
    """An attempt that had not ended when a job that needs it was submitted."""

    job: str
    token: int
    allocation: str  # empty for the job's own


class Order(Struct, omit_defaults=True, gc=False):
    """Everything that is known about an attempt before it starts."""

    token: int  # grows with every attempt in a state folder
    job: str
    rule: str
    number: int
    command: str
    resources: Resources
    reason: str = ""  # why the job was stale
    fingerprint: Fingerprint | None = None  # dropped from the store once the attempt has ended
    outputs: tuple[str, ...] = ()
    marks: tuple[int, ...] = ()
    replaces: tuple[FileState, ...] = ()  # earlier outputs, which may be deleted if unchanged
    gpus: tuple[str, ...] | None = None  # None leaves CUDA_VISIBLE_DEVICES as it is
    function: str = ""  # the file of a serialised function, which runs in place of `command`
    argument: bytes = b""
    enforce_memory: bool = False
    checkpoint: Checkpoint | None = None
    checkpoint_folder: str = ""
    scratch: str = ""
    record_file: str = ""
    contested: bool = False  # the exit policy may not take a success as done
    parents: tuple[Parent, ...] = ()
    needs: float = 0.0  # seconds that a pilot must have left to start it
    attachments: tuple[str, ...] = ()  # files that the command needs, named by their digests
    cargo: Cargo | None = None
    # A script for bash, and its arguments. It starts the job, given one more: a file that holds
    # the command, or the function's argument in base64.
    launcher: tuple[str, ...] = ()
    environment: dict[str, str] = {}
    staging: bytes = b""  # a packed `Staging`, if it has a buffer
    on_node: bool = False  # the worker stages it
    step: str = ""  # of that staging, which runs in place of `command`
    directives: tuple[tuple[str, ...], ...] = ()  # see `Rule.directives`
    urls: str = ""  # the folder in which the worker stages those among its inputs and outputs
    success_codes: frozenset[int] = frozenset()  # given with `urls`
    preload: str = ""  # see `Call`
    stage: int = 0  # in an allocation that is shared; it starts when the earlier ones have ended
    mates: tuple[int, ...] = ()  # the tokens of all that pipes connect it to, with its own
    gist: str = ""  # see `Rule.gist`

    @property
    def awaited(self) -> list[Parent]:
        """The parents that must succeed first. The others run beside it."""
        return [parent for parent in self.parents if parent.token not in self.mates]

    @property
    def inputs(self) -> dict[str, str]:
        """Those that existed when it was ordered, with their digests."""
        digests = self.fingerprint.inputs.items() if self.fingerprint else ()
        return {path: digest for path, digest in digests if digest != UNDECIDED}

    @property
    def files(self) -> tuple[str, ...]:
        """The outputs that last here, which pipes and URLs do not."""
        pipes = self.pipes
        return tuple(path for path in self.outputs if path not in pipes and not is_url(path))

    @property
    def pipes(self) -> list[str]:
        return [path for path, mark in zip(self.outputs, self.marks, strict=False) if mark & PIPE]


class LogSpan(Struct, array_like=True, frozen=True, gc=False):
    file: str  # in the allocation's folder
    offset: int
    length: int


class Offer(Struct, omit_defaults=True):
    """What a pilot has found that it may use."""

    cores: int
    memory: int
    gpus: tuple[str, ...] = ()
    lifetime: float | None = None
    deadline: float | None = None  # by its own clock
    process: str = ""
    slurm_job: str = ""


class PilotSettings(Struct, omit_defaults=True):
    """A pilot's command line. A size of 0 is for it to find out."""

    cores: int = 0
    memory: int = 0
    seconds: float = 0.0
    patience: float = 600.0  # how long it stays with no work
    sandboxed: bool = False
    by_hand: bool = False
    contact: str = ""


class Message(Struct, tag=str.lower, omit_defaults=True, gc=False):
    pass


class Header(Message):
    """Opens both files."""

    format: int


class Terms(Message):
    """How to work from now on."""

    site: str = "local"
    controller: str = ""  # the process to wake; an idle worker leaves once it has gone
    cores: int = 0  # 0 for no limit, as with memory
    memory: int = 0
    halt_on_failure: bool = False
    grace: float = 5.0
    linger: float = 5.0  # how long a job's background processes may outlast its command
    poll: float = 0.5  # seconds between looks at the inbox, and between heartbeats
    direct: bool = False  # the allocation is for one job
    sandbox: bool = False  # the folder is a copy, in which nothing is worth keeping


class Orders(Message):
    orders: list[Order]
    seen: int = 0  # how much of the journal the controller had read
    last: bool = False
    lease: int = 0  # its sender's, if they lapse when another controller takes over


class Stop(Message):
    tokens: list[int]
    at_once: bool = False
    only_waiting: bool = False  # leave alone any that has started


class Close(Message):
    """Give back what has not started, finish the rest and leave."""


class Joined(Message):
    node: str
    offer: Offer | None = None  # from a pilot


class Started(Message):
    token: int
    time: float
    slot: int = 0
    kept: tuple[tuple[str, str], ...] = ()  # files in the way of outputs, and their new names
    job: str = ""  # for when both the store and the inbox have lost its order


class Ran(Message):
    """The command has ended, and its results are still in a buffer."""

    token: int
    outcome: Outcome


class Receipt(Message):
    token: int
    outcome: Outcome
    outputs: tuple[FileState, ...] | None = None  # None unless all were seen after a success
    log: LogSpan | None = None
    vouched: bool = False  # the kernel says that it killed none of the job's processes
    delivered: tuple[FileState, ...] = ()  # the outputs that are URLs


class Returned(Message):
    """These never started, and never will here."""

    tokens: list[int]
    closing: bool = False  # nor will any other


class Left(Message):
    pass


Instruction = Header | Terms | Orders | Stop | Close
Entry = Header | Joined | Started | Ran | Receipt | Returned | Left
