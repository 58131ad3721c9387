"""What a job asks of a pool of fast storage."""

from __future__ import annotations

import re
from typing import Final

from msgspec import Struct

from jobyard.model.errors import JobyardError
from jobyard.model.units import parse_size

_PER_NODE: Final = re.compile(r"(?:/|\sper\s)\s*node\s*$", re.IGNORECASE)
_NAME: Final = re.compile(r"[A-Za-z_][\w.-]{0,99}", re.ASCII)


class BufferTransfer(Struct, array_like=True, frozen=True):
    """A file or a folder to copy.

    The end in the buffer is relative to the job's buffer, or starts with one of its variables:
    `$DW_JOB_STRIPED/in`, `${DW_PERSISTENT_STRIPED_genome}/fasta`. The other is a path or a URL.
    """

    source: str
    destination: str


class Persistent(Struct, frozen=True, omit_defaults=True):
    """A named buffer to make, unless it is there."""

    name: str
    size: int
    shared: bool = False  # other users may read it


class BufferRequest(Struct, frozen=True, omit_defaults=True):
    """The buffers that a job asks for, and what to copy in and out.

    All of a job's buffers are in one pool. None of this is part of its fingerprint.
    """

    size: int = 0  # bytes; with none, its declared inputs and outputs stay where they are
    per_node: int = 0  # more bytes, for each of its nodes
    pool: str = ""  # else where its persistent buffers are, or the default
    stage_in: tuple[BufferTransfer, ...] = ()
    stage_out: tuple[BufferTransfer, ...] = ()  # after a failure too, as far as the sources exist
    save: tuple[str, ...] = ()  # patterns in the buffer, set aside if the job fails
    uses: tuple[str, ...] = ()
    creates: tuple[Persistent, ...] = ()  # before the job runs, as is the destroying
    destroys: tuple[str, ...] = ()
    hurry: bool = False  # destroy them even under other jobs
    account: str = ""  # these three default to the site's options
    partition: str = ""
    qos: str = ""

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the persistent buffers that the job can reach."""
        return tuple(dict.fromkeys((*self.uses, *(one.name for one in self.creates))))


def parse_amount(value: object) -> tuple[int, int]:
    """Read `20G` or `20G/node` as a request's `size` and `per_node`."""
    text, each = _PER_NODE.subn("", value) if isinstance(value, str) else (value, 0)
    if not (size := parse_size(text)):
        raise JobyardError("a buffer's size cannot be zero", "Write it like 20G or 5G/node.")
    return (0, size) if each else (size, 0)


def check_buffer_name(name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise JobyardError(
            f"{name!r} cannot name a buffer",
            "Start with a letter, and use up to 100 letters, digits, dots, dashes and underscores.",
        )
    return name
