"""What the steps of one buffer are given, and the notes in which they report."""

from __future__ import annotations

import contextlib
import os
from enum import StrEnum
from typing import Any, Final

import msgspec
from msgspec import Struct

from jobyard.model.buffer import BufferTransfer
from jobyard.model.layout import BUFFERS, SCRATCH
from jobyard.model.order import Executable, Order, Transfers
from jobyard.model.pool import Pool
from jobyard.model.pool_ledger import BufferPhase, Entry
from jobyard.model.resources import Resources
from jobyard.model.tables import Size
from jobyard.model.units import format_size
from jobyard.system.files import remove_quietly, write_whole

SCRATCH_VARIABLES: Final = ("JOBYARD_SCRATCH", "DW_JOB_STRIPED", "DW_JOB_PRIVATE")
PERSISTENT_PREFIXES: Final = ("JOBYARD_BUFFER_", "DW_PERSISTENT_STRIPED_")


class Step(StrEnum):
    IN = "stage-in"
    CHECK = "input check"
    OUT = "stage-out"
    TEARDOWN = "teardown"
    SWEEP = "sweep"


class Staging(Struct, omit_defaults=True):
    """All that the steps of one buffer need to know. Paths in a buffer are relative to its pool."""

    pool: Pool
    entry: Entry
    stage_in: tuple[BufferTransfer, ...] = ()
    results: tuple[BufferTransfer, ...] = ()  # the declared outputs
    stage_out: tuple[BufferTransfer, ...] = ()
    save: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()  # to make in the job's buffer
    success_codes: frozenset[int] = frozenset()
    shared: dict[str, str] = {}  # the digests of the inputs that other jobs on its node may read
    # The rest is known once the command has ended.
    failed: bool = False
    delivers: bool = False  # its outputs are wanted, and kept if they cannot be copied
    aside: str = ""  # for what is saved
    journal: str = ""  # has its receipt
    patience: float = 0.0  # for outputs that another node wrote
    repeats: bool = False  # an earlier attempt ran the command, so only the copy is left
    node: str = ""  # where that was
    run: int = 0

    @classmethod
    def unpack(cls, data: bytes) -> Staging:
        return msgspec.json.decode(data, type=cls, dec_hook=lambda kind, value: kind(value))

    def pack(self) -> bytes:
        return msgspec.json.encode(self, enc_hook=_plain_number)

    @property
    def link(self) -> str:
        """The link that leads to a buffer whose path only its node knows."""
        return f"{SCRATCH}/{self.entry.key}"

    def order(self, step: Step, token: int) -> Order:
        """Make the order for a step, which a worker runs as it runs a job."""
        executable, transfers = Executable(step=step), Transfers(self.pack())
        return Order(token, "", "", 1, executable, Resources(cores=0), transfers=transfers)


class Note(Struct, omit_defaults=True):
    """A step's progress or error. It is kept in the state folder, as the pool may be full."""

    state: BufferPhase
    copied: int = 0
    total: int = 0
    error: str = ""

    def __str__(self) -> str:
        amount = f", {format_size(self.copied)} of {format_size(self.total)}" if self.total else ""
        return self.state.replace("_", " ") + (f": {self.error}" if self.error else amount)

    def write(self, key: str) -> None:
        with contextlib.suppress(OSError):
            os.makedirs(BUFFERS, exist_ok=True)
            write_whole(f"{BUFFERS}/{key}", msgspec.json.encode(self))

    @classmethod
    def read(cls, key: str, project: str = "") -> Note | None:
        path = os.path.join(project, BUFFERS, key)
        with contextlib.suppress(OSError, msgspec.DecodeError), open(path, "rb") as file:
            return msgspec.json.decode(file.read(), type=cls)
        return None

    @classmethod
    def take(cls, key: str) -> Note | None:
        if note := cls.read(key):
            remove_quietly(f"{BUFFERS}/{key}")
        return note


def _plain_number(value: Any) -> float:
    return int(value) if isinstance(value, Size) else float(value)
