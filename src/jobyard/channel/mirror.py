"""Copy an inbox or a journal by offset, in whole lines. Every write is safe to repeat."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any, Final

import msgspec

from jobyard.channel.connection import CHUNK
from jobyard.channel.protocol import ProtocolError
from jobyard.model.messages import Entry, Instruction, Message
from jobyard.system.mailbox import decoder_for, intact_body

INBOX: Final = decoder_for(Instruction)
JOURNAL: Final = decoder_for(Entry)
_TAIL: Final = 256


def size_of(path: str) -> int:
    try:
        with open(path, "rb", buffering=0) as file:  # NFS may answer `stat` from its cache
            return file.seek(0, os.SEEK_END)
    except FileNotFoundError:
        return 0


def read_span(path: str, offset: int, length: int) -> bytes:
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(length)
    except FileNotFoundError:
        return b""


def tail(path: str, end: int) -> bytes:
    return read_span(path, max(0, end - _TAIL), min(end, _TAIL))


def whole_size(path: str) -> int:
    """The size up to the last newline. A torn line is written again, over its own start."""
    end = size_of(path)
    while end:
        start = max(0, end - 4096)
        if found := read_span(path, start, end - start).rfind(b"\n") + 1:
            return start + found
        end = start
    return 0


def read_lines(path: str, offset: int) -> bytes:
    """Read about a chunk of whole lines."""
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            data = file.read(CHUNK) + file.readline()
    except FileNotFoundError:
        return b""
    return data[: data.rfind(b"\n") + 1]


def write_at(path: str, offset: int, data: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.seek(offset)
        file.write(data)


def parse(data: bytes, decode: Callable[[bytes], Any]) -> Iterator[tuple[bytes, Message | None]]:
    """Yield each line with its message, which is None if the line is damaged."""
    for line in data.split(b"\n")[:-1]:
        try:
            message = decode(body) if (body := intact_body(line)) else None
        except (ValueError, RecursionError, msgspec.DecodeError):
            raise ProtocolError("it sent a line that this version of Jobyard cannot read") from None
        yield line + b"\n", message
