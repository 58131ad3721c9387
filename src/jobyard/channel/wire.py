"""Frames on a TLS socket: four bytes of length, then MessagePack."""

from __future__ import annotations

import contextlib
import socket
import ssl
from typing import Final, TypeVar

import msgspec

from jobyard.channel.protocol import AnyFrame, Breach, Frame, Lines, Lost, Refused

F = TypeVar("F", bound=Frame)

CHUNK: Final = 1 << 18
SMALL_FRAME: Final = 1 << 12  # the bound on greetings and doorbells
LARGE_FRAME: Final = 1 << 21
_LONGEST_LINE: Final = 1 << 28
_RECORD: Final = 1 << 14  # a whole TLS record, so that none is left half read, unseen by `poll`
_encode = msgspec.msgpack.encode
_decode = msgspec.msgpack.Decoder(AnyFrame).decode


def pack(frame: Frame) -> bytes:
    body = _encode(frame)
    return len(body).to_bytes(4) + body


def tune(connection: socket.socket) -> None:
    """Send at once, notice a dead host, and keep firewalls from forgetting an idle connection."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in ("TCP_KEEPIDLE", 60), ("TCP_KEEPINTVL", 15), ("TCP_KEEPCNT", 8):
        if option := getattr(socket, name, None):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)


class Wire:
    """Raises `Lost` and `Breach`, so that an `OSError` is always about a file."""

    def __init__(self, connection: ssl.SSLSocket) -> None:
        self.socket = connection
        self.limit = SMALL_FRAME
        self._buffer = bytearray()

    def send(self, *frames: Frame) -> None:
        try:
            self.socket.sendall(b"".join(map(pack, frames)))
        except OSError as error:
            raise Lost(str(error)) from None

    def fill(self) -> None:
        """Read once. On a non-blocking socket, perhaps nothing."""
        try:
            data = self.socket.recv(_RECORD)
        except ssl.SSLWantReadError:
            return
        except OSError as error:
            raise Lost(str(error)) from None
        if not data:
            raise Lost("the other side closed the connection")
        self._buffer += data

    def take(self) -> Frame | None:
        """The next frame, if all of it has been read."""
        buffer = self._buffer
        if len(buffer) < 4:
            return None
        if (size := int.from_bytes(buffer[:4])) > self.limit:
            raise Breach(f"it sent a frame of more than {self.limit:,} bytes")
        if len(buffer) < 4 + size:
            return None
        try:
            frame: Frame = _decode(buffer[4 : 4 + size])
        except (ValueError, RecursionError, msgspec.DecodeError):
            raise Breach("it sent a garbled frame") from None
        del buffer[: 4 + size]
        return frame

    def receive(self) -> Frame:
        while (frame := self.take()) is None:
            self.fill()
        if type(frame) is Refused:
            raise Breach(frame.reason) if frame.final else Lost(frame.reason)
        return frame

    def expect(self, kind: type[F]) -> F:
        if not isinstance(frame := self.receive(), kind):
            raise out_of_turn(frame)
        return frame

    def send_lines(self, data: bytes) -> None:
        for start in range(0, len(data) or 1, CHUNK):
            self.send(Lines(data[start : start + CHUNK], more=start + CHUNK < len(data)))

    def finish_lines(self, piece: Lines) -> bytes:
        data = bytearray(piece.data)
        while piece.more:
            piece = self.expect(Lines)
            data += piece.data
            if len(data) > _LONGEST_LINE:
                raise Breach("it sent an endless line")
        if data and not data.endswith(b"\n"):
            raise Breach("it sent part of a line")
        return bytes(data)

    def refuse(self, reason: str, *, final: bool = True) -> None:
        with contextlib.suppress(Lost):
            self.send(Refused(reason[:500], final))

    def hang_up(self) -> None:
        """From any thread: make the one that uses this wire raise `Lost`."""
        with contextlib.suppress(OSError):
            # Not `SSLSocket.shutdown`, after which the other thread would send in the clear.
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)


def out_of_turn(frame: Frame) -> Breach:
    return Breach(f"it sent '{type(frame).__name__}' out of turn")
