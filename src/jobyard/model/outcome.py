"""How an attempt ended, and what it used."""

from __future__ import annotations

import signal
from enum import StrEnum

from msgspec import Struct

EXPIRED = "its pilot's time was up"  # the detail for a job that was cut off so
SHARED_MEMORY = "its pilot ran out of memory"  # and for one that this may have hit


class Cause(StrEnum):
    SUCCESS = "success"
    EXIT_CODE = "exit_code"
    SIGNAL = "signal"
    OUT_OF_MEMORY = "out_of_memory"
    OUT_OF_TIME = "out_of_time"
    OUT_OF_DISK = "out_of_disk"
    MISSING_OUTPUT = "missing_output"
    STAGE_IN = "stage_in"
    STAGE_OUT = "stage_out"
    NODE_LOST = "node_lost"
    WORKER_CRASHED = "worker_crashed"
    PREEMPTED = "preempted"
    MISSED_START = "missed_start"
    CANCELLED = "cancelled"


RAN_OUT_OF = {Cause.OUT_OF_MEMORY: "memory", Cause.OUT_OF_TIME: "time"}


class NodeBuffer(Struct, frozen=True, array_like=True, gc=False):
    """What an attempt has booked in its node's own pool, whose ledger only that node sees."""

    pool: str
    place: str  # HOST:PATH
    owner: tuple[str, ...]  # see `Owner`
    byte_hours: float


class Outcome(Struct, omit_defaults=True, gc=False):
    cause: Cause
    exit_code: int | None = None
    signal: int | None = None
    core_file: str | None = None
    detail: str = ""
    wall: float = 0.0  # seconds, as are the next three
    user_cpu: float = 0.0
    system_cpu: float = 0.0
    suspended: float = 0.0
    peak_memory: int = 0  # bytes
    saved_after: float = 0.0  # seconds of running, less suspension, up to the last checkpoint
    peak_scratch: int = 0  # bytes in its buffer
    node_buffer: NodeBuffer | None = None

    @property
    def is_broken_pipe(self) -> bool:
        return signal.SIGPIPE in (self.signal, (self.exit_code or 0) - 128)

    def __str__(self) -> str:
        if self.cause is Cause.EXIT_CODE:
            text = f"exit code {self.exit_code}"
        elif self.cause is Cause.SIGNAL:
            text = f"killed by {signal_name(self.signal or 0)}"
        else:
            text = self.cause.replace("_", " ") + " failed" * self.cause.startswith("stage")
        if self.core_file:
            text += f", core file {self.core_file}"
        return f"{text}: {self.detail}" if self.detail else text


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
