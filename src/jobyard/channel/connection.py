"""Send and receive frames: four bytes of length, then MessagePack."""

from __future__ import annotations

import contextlib
import socket
import ssl
from abc import ABC, abstractmethod
from typing import Final, TypeVar

import msgspec

from jobyard.channel.protocol import (
    AnyFrame,
    ConnectionLost,
    Frame,
    LineChunk,
    ProtocolError,
    Rejection,
)

F = TypeVar("F", bound=Frame)

HEADER: Final = 4  # bytes
CHUNK: Final = 1 << 18
SMALL_FRAME: Final = 1 << 12  # the bound on greetings and wake-ups
_LARGE_FRAME: Final = 1 << 21
_LONGEST_LINE: Final = 1 << 28
_encode = msgspec.msgpack.encode
_decode = msgspec.msgpack.Decoder(AnyFrame).decode


def pack(frame: Frame) -> bytes:
    body = _encode(frame)
    return len(body).to_bytes(HEADER) + body


def body_size(header: bytes, limit: int) -> int:
    if (size := int.from_bytes(header)) > limit:
        raise ProtocolError(f"it sent a frame of more than {limit:,} bytes")
    return size


def unpack(body: bytes) -> Frame:
    try:
        frame: Frame = _decode(body)
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise ProtocolError("it sent a garbled frame") from None
    return frame


def set_tcp_options(connection: socket.socket) -> None:
    """Send at once, notice a dead host, and keep firewalls from forgetting an idle connection."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in ("TCP_KEEPIDLE", 60), ("TCP_KEEPINTVL", 15), ("TCP_KEEPCNT", 8):
        if option := getattr(socket, name, None):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)


class FrameConnection(ABC):
    """Sends and receives frames, and blocks while it does.

    It raises `ConnectionLost` and `ProtocolError`, so that an `OSError` is always about a file.
    """

    @abstractmethod
    def _send_bytes(self, data: bytes) -> None: ...

    @abstractmethod
    def _receive_bytes(self, most: int) -> bytes: ...

    @abstractmethod
    def disconnect(self) -> None:
        """End the connection, from any thread. The one that uses it gets `ConnectionLost`."""

    def send(self, *frames: Frame) -> None:
        try:
            self._send_bytes(b"".join(map(pack, frames)))
        except OSError as error:
            raise ConnectionLost(str(error)) from None

    def receive(self) -> Frame:
        frame = unpack(self._read(body_size(self._read(HEADER), _LARGE_FRAME)))
        if type(frame) is Rejection:
            raise ProtocolError(frame.reason) if frame.final else ConnectionLost(frame.reason)
        return frame

    def expect(self, kind: type[F]) -> F:
        if not isinstance(frame := self.receive(), kind):
            raise out_of_turn(frame)
        return frame

    def send_lines(self, data: bytes) -> None:
        for start in range(0, len(data) or 1, CHUNK):
            self.send(LineChunk(data[start : start + CHUNK], more=start + CHUNK < len(data)))

    def finish_lines(self, piece: LineChunk) -> bytes:
        """Receive the rest of the lines that start with this chunk."""
        data = bytearray(piece.data)
        while piece.more:
            piece = self.expect(LineChunk)
            data += piece.data
            if len(data) > _LONGEST_LINE:
                raise ProtocolError("it sent an endless line")
        if data and not data.endswith(b"\n"):
            raise ProtocolError("it sent part of a line")
        return bytes(data)

    def _read(self, size: int) -> bytes:
        pieces = []
        try:
            while size:
                if not (piece := self._receive_bytes(size)):
                    raise ConnectionLost("the other side closed the connection")
                pieces.append(piece)
                size -= len(piece)
        except OSError as error:
            raise ConnectionLost(str(error)) from None
        return b"".join(pieces)


class SocketConnection(FrameConnection):
    """The pilot's end of a connection. It does without asyncio, which is slow to import."""

    def __init__(self, secured: ssl.SSLSocket) -> None:
        self.socket = secured

    def _send_bytes(self, data: bytes) -> None:
        self.socket.sendall(data)

    def _receive_bytes(self, most: int) -> bytes:
        return self.socket.recv(most)

    def disconnect(self) -> None:
        with contextlib.suppress(OSError):
            # Not `SSLSocket.shutdown`, after which the other thread would send in the clear.
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)


def out_of_turn(frame: Frame) -> ProtocolError:
    return ProtocolError(f"it sent '{type(frame).__name__}' out of turn")
