"""The controller's end of one connection, on asyncio's TLS streams."""

from __future__ import annotations

import asyncio
import asyncio.sslproto
import io
import socket
import ssl
import time
from collections.abc import Coroutine
from typing import TypeVar

from jobyard.channel.connection import (
    CHUNK,
    HEADER,
    SMALL_FRAME,
    FrameConnection,
    body_size,
    pack,
    set_tcp_options,
    unpack,
)
from jobyard.channel.protocol import ConnectionLost, Frame, ProtocolError

T = TypeVar("T")

# Each connection keeps a buffer of this size. The usual 256 KiB is 262 MB for 1,000 pilots.
asyncio.sslproto.SSLProtocol.max_size = 1 << 16


class Peer(FrameConnection):
    """A connected client. The loop uses `read` and `write`; other threads `receive` and `send`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.last_heard = time.monotonic()
        self.served = asyncio.Event()  # set once nothing more is done on its behalf
        self._reader, self._writer = reader, writer
        self._unread = io.BytesIO()  # so that a thread need not ask the loop for each frame
        self._loop = asyncio.get_running_loop()

    @classmethod
    async def handshake(cls, accepted: socket.socket, context: ssl.SSLContext) -> Peer:
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(CHUNK)
        try:
            set_tcp_options(accepted)
            transport, stream = await loop.connect_accepted_socket(
                lambda: asyncio.StreamReaderProtocol(reader), accepted, ssl=context
            )
        except OSError as error:
            if isinstance(error, ssl.SSLError) and error.errno == ssl.SSL_ERROR_SSL:
                raise ProtocolError("it does not hold this run's secret") from None
            raise ConnectionLost(str(error)) from None
        return cls(reader, asyncio.StreamWriter(transport, stream, reader, loop))

    async def read(self) -> Frame:
        """Wait for a small frame."""
        try:
            size = body_size(await self._reader.readexactly(HEADER), SMALL_FRAME)
            body = await self._reader.readexactly(size)
        except (OSError, asyncio.IncompleteReadError) as error:
            raise ConnectionLost(str(error)) from None
        self.last_heard = time.monotonic()
        return unpack(body)

    def write(self, frame: Frame) -> None:
        """Send a small frame without waiting. A client that has stopped reading is dropped."""
        if self._writer.is_closing() or self._writer.transport.get_write_buffer_size():
            self.close()
        else:
            self._writer.write(pack(frame))

    def close(self) -> None:
        self._writer.transport.abort()

    def disconnect(self) -> None:
        self._loop.call_soon_threadsafe(self.close)

    def _send_bytes(self, data: bytes) -> None:
        async def send() -> None:
            self._writer.write(data)
            await self._writer.drain()

        self._wait_for(send())

    def _receive_bytes(self, most: int) -> bytes:
        if data := self._unread.read(most):
            return data
        self._unread = io.BytesIO(self._wait_for(self._reader.read(CHUNK)))
        return self._unread.read(most)

    def _wait_for(self, work: Coroutine[None, None, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()
