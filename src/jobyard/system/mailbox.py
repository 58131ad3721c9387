"""Append-only files of checksummed lines, each with one writer.

A line is `CHECKSUM JSON`. The checksum is that of POSIX `cksum`, so plain `sh` can write one.
A zero byte voids what comes before it in its line. Other zeros are a hole: NFS shows one where a
later part of a write has reached the server before an earlier part, and a power cut may leave one.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, Final, Generic, TypeVar

import msgspec

from jobyard.model.errors import JobyardError
from jobyard.model.messages import FORMAT, Header, Message
from jobyard.model.migration import migrate_orders
from jobyard.system import fresh
from jobyard.system.stalls import STALL

T = TypeVar("T")

HOLE_PATIENCE: Final = 60.0  # seconds for which a hole may yet be filled
_SETTLED: Final = 600.0  # a file that is this old has no write under way, whatever the clocks' skew

_MIRROR = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_VOID: Final = b" \0"  # one zero that starts no line, and so is no hole
_HOLE: Final = re.compile(rb"^\0|\0\0", re.MULTILINE)
_encode = msgspec.json.Encoder().encode


def cksum(data: bytes) -> int:
    """zlib has the same polynomial with the bits in the other order."""
    length = len(data).to_bytes((len(data).bit_length() + 7) // 8, "little")
    mirrored = zlib.crc32((data + length).translate(_MIRROR), 0xFFFFFFFF)
    return int.from_bytes(mirrored.to_bytes(4, "little").translate(_MIRROR))


@cache
def decoder_for(kind: object) -> Callable[[bytes], Any]:
    """What reads the body of a line, of today's format or an older one."""
    decode = msgspec.json.Decoder(kind).decode

    def decode_any(body: bytes) -> Any:
        try:
            return decode(body)
        except msgspec.ValidationError:
            return decode(migrate_orders(body))

    return decode_any


def frame(message: Message) -> bytes:
    body = _encode(message)
    return b"%d %s\n" % (cksum(body), body)


def intact_body(line: bytes) -> bytes:
    """The JSON in a line, which is given without its newline. Empty if its checksum is wrong."""
    checksum, _, body = line.rpartition(b"\0")[2].partition(b" ")
    return body if checksum == b"%d" % cksum(body) else b""


def has_hole(lines: bytes) -> bool:
    return bool(_HOLE.search(lines))


def before_receipts(journal: str) -> str:
    """The whole lines of a journal that may be shown before any output has come home."""
    start = journal.partition('"type":"receipt"')[0]
    return start[: start.rfind("\n") + 1]


class Writer:
    def __init__(self, path: str, *, keep_open: bool = False) -> None:
        """Prepare to append to a file.

        To `keep_open` saves two calls to a file server for each flush.
        """
        self.path = path
        self.size = 0  # of what is known to be written
        self._unwritten = bytearray()
        self._keeps_open = keep_open and sys.platform == "linux"
        self._descriptor: int | None = None
        self._opened = self._failed = False

    def add(self, *messages: Message) -> None:
        for message in messages:
            self._unwritten += frame(message)

    def flush(self) -> None:
        """Write what was added. After an `OSError`, calling again writes it to the same place.

        NFS sends the bytes, and reports a full disk, only when the file is closed. Any part of
        them may have arrived by then, and may have been read.
        """
        if not self._unwritten:
            return
        descriptor = self._open()
        try:
            self._failed, written = True, 0
            while written < len(self._unwritten):
                written += os.write(descriptor, self._unwritten[written:])
            if self._keeps_open:
                os.close(os.dup(descriptor))  # Linux flushes at every close, not only the last
                self._descriptor = descriptor
        finally:
            if self._descriptor is None:
                os.close(descriptor)
        self._failed = False
        self.size += written
        self._unwritten.clear()

    def _open(self) -> int:
        """A descriptor at the place where the unwritten bytes belong."""
        kept, self._descriptor = self._descriptor, None
        if kept is not None:
            with contextlib.suppress(OSError):
                status = os.stat(self.path)
                if status.st_size == self.size and os.path.samestat(status, os.fstat(kept)):
                    return kept
            with contextlib.suppress(OSError):
                os.close(kept)
        flags = os.O_RDWR | os.O_CREAT | (0 if self._failed else os.O_APPEND)
        descriptor = fresh.retry(lambda: os.open(self.path, flags, 0o666), self.path)
        try:
            self._find_place(descriptor)
        except OSError:
            os.close(descriptor)
            raise
        return descriptor

    def _find_place(self, descriptor: int) -> None:
        size = os.lseek(descriptor, 0, os.SEEK_END)
        if not self._opened:
            if not size:
                self._unwritten[:0] = frame(Header(FORMAT))
            elif os.pread(descriptor, 1, size - 1) != b"\n":
                self._unwritten[:0] = _VOID  # a torn line must never come to count
            self.size, self._opened = size, True
        elif size < self.size:  # cut or deleted; a void line keeps the reader's place
            self._unwritten[:0] = _VOID.rjust(self.size - size)
            self.size = size
        elif self._failed:
            os.lseek(descriptor, self.size, os.SEEK_SET)
        else:
            self.size = size


class _Hole(msgspec.Struct):
    offset: int
    seen: float
    waited: float = 0.0


class Reader(Generic[T]):
    def __init__(self, path: str, kind: object) -> None:
        self.path = path
        self.offset = 0
        self.damage: list[int] = []  # offsets of lines that failed their checksum
        self.torn = False  # what has been read ends in the middle of a line
        self.is_blocked = False  # there is more, which cannot be read yet
        self._hole: _Hole | None = None
        self._lasting = 0  # holes before this offset have been waited for
        self._decode = decoder_for(kind)

    def read(self, most: int = -1) -> list[T]:
        """The whole lines that have arrived since the last call, within `most` bytes.

        It stops before a hole, until that has been filled or has proved to be damage.
        """
        self.is_blocked = False
        try:
            data = fresh.retry(lambda: self._read_bytes(most), self.path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
            self.is_blocked = error.errno == errno.ESTALE and self._waits_at(self.offset, 0)
            return []
        *lines, rest = data.split(b"\n")
        self.torn = bool(rest) or self.is_blocked
        return list(self._intact(lines))

    def read_patiently(self) -> list[T]:
        """As `read`, but wait at holes."""
        messages = self.read()
        while self.is_blocked:
            time.sleep(0.2)
            messages += self.read()
        return messages

    def read_tail(self) -> list[T]:
        """The last megabyte or so. Its first line may be cut, and is then passed over."""
        with contextlib.suppress(OSError):
            self.offset = max(0, os.path.getsize(self.path) - (1 << 20))
        return self.read()

    def _read_bytes(self, most: int) -> bytes:
        with open(self.path, "rb", buffering=0) as file:
            file.seek(self.offset)
            data = file.read(most)
            hole = b"\0" in data and _HOLE.search(data, max(0, self._lasting - self.offset))
            if not hole or time.time() - os.fstat(file.fileno()).st_mtime > _SETTLED:
                return data
            if sys.platform == "linux":  # or the zeros could be read from memory for ever
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self.is_blocked = self._waits_at(self.offset + hole.start(), self.offset + len(data))
        return data[: hole.start()] if self.is_blocked else data

    def _waits_at(self, offset: int, end: int) -> bool:
        """Whether to go on waiting here. Time in which the server stalled does not count."""
        now = time.monotonic()
        if self._hole is None or self._hole.offset != offset:
            self._hole = _Hole(offset, now)
        self._hole.waited += min(now - self._hole.seen, STALL)
        self._hole.seen = now
        if self._hole.waited < HOLE_PATIENCE:
            return True
        self._lasting = max(self._lasting, end)
        return False

    def _intact(self, lines: list[bytes]) -> Iterable[T]:
        for line in lines:
            try:
                message = self._decode(body) if (body := intact_body(line)) else None
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                message = None
            if line and (message is None or b"\0" in line):
                self.damage.append(self.offset)
            self.offset += len(line) + 1
            if message is not None:
                if type(message) is Header and message.format > FORMAT:
                    raise JobyardError(
                        f"this file has format {message.format}, from a newer Jobyard",
                        "Upgrade Jobyard to go on with this folder.",
                        self.path,
                    )
                yield message
