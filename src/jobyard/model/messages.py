"""What passes between the controller and a worker.

The controller appends to the worker's inbox, and the worker appends to its journal. The two
files together prove what ran and how it ended, so the store can be rebuilt from them.
"""

from __future__ import annotations

from typing import Final

from msgspec import Struct

from jobyard.model.files import FileState
from jobyard.model.order import Order
from jobyard.model.outcome import Outcome

FORMAT: Final = 2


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
    headroom: int | None = None  # if set, it offers all that Slurm grants, less this much memory


class Message(Struct, tag=str.lower, omit_defaults=True, gc=False):
    pass


class Header(Message):
    """The first line of an inbox and of a journal."""

    format: int


class WorkerSettings(Message, tag="terms"):
    """How a worker is to work from now on."""

    site: str = "local"
    controller: str = ""  # the process to wake; an idle worker leaves once it has gone
    cores: int = 0  # 0 for no limit, as with memory
    memory: int = 0
    halt_on_failure: bool = False
    grace: float = 5.0
    linger: float = 5.0  # how long a job's processes that write nothing may outlast its command
    poll: float = 0.5  # seconds between looks at the inbox, and between heartbeats
    direct: bool = False  # the allocation is for one job
    sandbox: bool = False  # the folder is a copy, in which nothing is worth keeping
    user: str = ""  # the controller's, for when the store has been lost

    @property
    def is_local(self) -> bool:
        """Whether the worker is the controller's own, on the same machine."""
        return self.site == "local"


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
    missing: bool = False  # its own node did not find every output
    steady: bool = False  # on its own node, the order's sources still had their stamps
    has_unread: bool = False  # some outputs are left for the controller to hash
    value: bytes = b""  # what a call returned or raised, if that is small


class Finishing(Message):
    """The command has ended, but its attempt is not over."""

    token: int
    reason: str
    receipt: Receipt | None = None  # it stands if the worker never writes another


class Returned(Message):
    """These never started, and never will here."""

    tokens: list[int]
    closing: bool = False  # nor will any other


class Crashed(Message):
    """The worker has met an error of its own, and ends. Its jobs' processes may outlive it."""

    error: str


class Left(Message):
    pass


Instruction = Header | WorkerSettings | Orders | Stop | Close
Entry = Header | Joined | Started | Ran | Finishing | Receipt | Returned | Crashed | Left
