"""What the steps of one buffer are told, and what they tell back."""

from __future__ import annotations

import contextlib
import os
from enum import StrEnum
from typing import Any, Final

import msgspec
from msgspec import Struct

from jobyard.model.buffer import Transfer
from jobyard.model.layout import BUFFERS, SCRATCH
from jobyard.model.messages import Order
from jobyard.model.pool import Pool
from jobyard.model.pool_ledger import Entry, Phase
from jobyard.model.resources import Resources
from jobyard.model.tables import Size
from jobyard.model.units import format_size

SCRATCH_VARIABLES: Final = ("JOBYARD_SCRATCH", "DW_JOB_STRIPED", "DW_JOB_PRIVATE")
PERSISTENT_PREFIXES: Final = ("JOBYARD_BUFFER_", "DW_PERSISTENT_STRIPED_")


class Step(StrEnum):
    IN = "stage-in"
    OUT = "stage-out"
    TEARDOWN = "teardown"
    SWEEP = "sweep"


class Staging(Struct, omit_defaults=True):
    """The end of a transfer that is in a buffer is relative to the pool."""

    pool: Pool
    entry: Entry
    stage_in: tuple[Transfer, ...] = ()
    results: tuple[Transfer, ...] = ()  # the declared outputs
    stage_out: tuple[Transfer, ...] = ()
    save: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()  # to make in the job's buffer
    success_codes: frozenset[int] = frozenset()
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
        """Leads to the buffer, where only the node knows its path."""
        return f"{SCRATCH}/{self.entry.key}"

    def order(self, step: Step, token: int) -> Order:
        """A worker runs a step as it runs a job, in a process of its own."""
        return Order(token, "", "", 1, "", Resources(cores=0), staging=self.pack(), step=step)


class Note(Struct, omit_defaults=True):
    """Kept in the state folder, which nodes see too, and which has room when the pool is full."""

    state: Phase
    copied: int = 0
    total: int = 0
    error: str = ""

    def __str__(self) -> str:
        amount = f", {format_size(self.copied)} of {format_size(self.total)}" if self.total else ""
        return self.state.replace("_", " ") + (f": {self.error}" if self.error else amount)

    def leave(self, key: str) -> None:
        with contextlib.suppress(OSError):
            os.makedirs(BUFFERS, exist_ok=True)
            with open(draft := f"{BUFFERS}/{key}.part", "wb") as file:
                file.write(msgspec.json.encode(self))
            os.replace(draft, f"{BUFFERS}/{key}")

    @classmethod
    def read(cls, key: str, project: str = "") -> Note | None:
        path = os.path.join(project, BUFFERS, key)
        with contextlib.suppress(OSError, msgspec.DecodeError), open(path, "rb") as file:
            return msgspec.json.decode(file.read(), type=cls)
        return None

    @classmethod
    def take(cls, key: str) -> Note | None:
        if note := cls.read(key):
            with contextlib.suppress(OSError):
                os.unlink(f"{BUFFERS}/{key}")
        return note


def _plain_number(value: Any) -> float:
    return int(value) if isinstance(value, Size) else float(value)
