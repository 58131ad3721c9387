"""Append-only files of checksummed lines, each with one writer.

A line is `CHECKSUM JSON`. The checksum is that of POSIX `cksum`, so plain `sh` can write one.
A zero byte voids what comes before it in its line.
"""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import msgspec

from jobyard.model.errors import JobyardError
from jobyard.model.messages import FORMAT, Header, Message

T = TypeVar("T")

_MIRROR = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_encode = msgspec.json.Encoder().encode
_decoders: dict[object, msgspec.json.Decoder[Any]] = {}


def cksum(data: bytes) -> int:
    """zlib has the same polynomial with the bits in the other order."""
    length = len(data).to_bytes((len(data).bit_length() + 7) // 8, "little")
    mirrored = zlib.crc32((data + length).translate(_MIRROR), 0xFFFFFFFF)
    return int.from_bytes(mirrored.to_bytes(4, "little").translate(_MIRROR))


def frame(message: Message) -> bytes:
    body = _encode(message)
    return b"%d %s\n" % (cksum(body), body)


class Writer:
    def __init__(self, path: str) -> None:
        self.path = path
        self.size = 0
        self._unwritten = bytearray()
        self._opened = False

    def add(self, *messages: Message) -> None:
        for message in messages:
            self._unwritten += frame(message)

    def flush(self) -> None:
        """After an `OSError`, calling again goes on where the write stopped."""
        if not self._unwritten:
            return
        # Closing after each write is what shows it to other hosts on NFS.
        descriptor = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
        try:
            size = os.lseek(descriptor, 0, os.SEEK_END)
            if not self._opened:
                self.size, self._opened = size, True
                if not size:
                    self._unwritten[:0] = frame(Header(FORMAT))
                elif os.pread(descriptor, 1, size - 1) != b"\n":
                    self._unwritten[:0] = b"\0"  # a torn line must never come to count
            elif size < self.size:  # cut or deleted; zeros keep the reader's place
                os.ftruncate(descriptor, self.size)
            while self._unwritten:
                written = os.write(descriptor, self._unwritten)
                self.size += written
                del self._unwritten[:written]
        finally:
            os.close(descriptor)


class Reader(Generic[T]):
    def __init__(self, path: str, kind: object) -> None:
        self.path = path
        self.offset = 0
        self.damage: list[int] = []  # offsets of lines that failed their checksum
        self.torn = False  # the file ends in the middle of a line
        if kind not in _decoders:
            _decoders[kind] = msgspec.json.Decoder(kind)
        self._decode = _decoders[kind].decode

    def read(self, most: int = -1) -> list[T]:
        """The whole lines that have arrived since the last call, within `most` bytes."""
        try:
            with open(self.path, "rb", buffering=0) as file:
                file.seek(self.offset)
                *lines, rest = file.read(most).split(b"\n")
        except FileNotFoundError:
            return []
        self.torn = bool(rest)
        return list(self._intact(lines))

    def read_tail(self) -> list[T]:
        """The last megabyte or so. Its first line may be cut, and is then passed over."""
        with contextlib.suppress(OSError):
            self.offset = max(0, os.path.getsize(self.path) - (1 << 20))
        return self.read()

    def _intact(self, lines: list[bytes]) -> Iterable[T]:
        for line in lines:
            _, zeroed, rest = line.rpartition(b"\0")
            checksum, _, body = rest.partition(b" ")
            try:
                message = self._decode(body) if checksum == b"%d" % cksum(body) else None
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                message = None
            if line and (message is None or zeroed):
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
