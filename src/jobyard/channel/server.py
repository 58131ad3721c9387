"""Run the controller's end of the channel: an event loop, on a thread that touches no file."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Final, get_args

from jobyard.channel import contact, protocol
from jobyard.channel.connection import out_of_turn
from jobyard.channel.events import ChannelEvents
from jobyard.channel.listener import listen_on, move_to_high_descriptor
from jobyard.channel.peer import Peer
from jobyard.channel.protocol import (
    ConnectionLost,
    Frame,
    Hello,
    Ping,
    ProtocolError,
    Rejection,
    Wakeup,
    Welcome,
)
from jobyard.channel.secret import make_secret, tls_context
from jobyard.channel.transfer_server import TransferServer
from jobyard.model.errors import JobyardError
from jobyard.system.files import Gate, no_gate
from jobyard.system.process_id import is_this_user, this_user

MOST_HANDSHAKES: Final = 128  # connections that have not yet said who they are
HANDSHAKE: Final = 20.0  # seconds, as are the rest
_CROWDED_HANDSHAKE: Final = 3.0  # when others are waiting for a place
_TICK: Final = 0.5
_FLUSH: Final = 2.0


class ChannelServer:
    """Listens for pilots, passes wake-ups both ways, and reports to `events`.

    It raises `OSError` or `JobyardError` if it cannot listen.
    """

    def __init__(
        self, events: ChannelEvents, listen: str = "", port: int = 0, gate: Gate = no_gate
    ) -> None:
        self._events, self._transfers = events, TransferServer(events, gate)
        self._handshakes: dict[asyncio.Task[None], float] = {}  # how long each has taken
        self._clients: set[asyncio.Task[None]] = set()  # one for each connection
        self._has_place = asyncio.Event()
        self._peers: dict[tuple[str, str], Peer] = {}  # by allocation and role
        self._to_wake: deque[str] = deque()
        self._is_waking = False
        listener, self._context = _open(listen, port)
        self._loop = asyncio.SelectorEventLoop()
        self._main = self._loop.create_task(self._accept_all(listener))
        self._thread = threading.Thread(target=self._run, name="channel", daemon=True)
        self._thread.start()

    def is_connected(self, name: str) -> bool:
        return (name, "bell") in self._peers

    def wake(self, name: str) -> None:
        """Tell a pilot that its inbox has grown. One that is away looks when it connects."""
        if self.is_connected(name):
            self._to_wake.append(name)
            if not self._is_waking:  # one system call for a whole batch
                self._is_waking = True
                self._call_in_loop(self._send_wakeups)

    def close(self) -> None:
        """Stop, after a moment for pilots to get what they were told. The contact file stays."""
        deadline = time.monotonic() + _FLUSH
        while self._transfers.is_behind() and time.monotonic() < deadline:
            time.sleep(0.01)
        self._call_in_loop(self._main.cancel)
        self._thread.join(_FLUSH)

    def _call_in_loop(self, function: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has failed, and has said so
            self._loop.call_soon_threadsafe(function)

    def _run(self) -> None:
        with contextlib.closing(self._loop), contextlib.suppress(asyncio.CancelledError):
            try:
                self._loop.run_until_complete(self._main)
            except Exception as error:
                self._events.report_problem("The channel to the pilots", f"has failed: {error!r}")

    async def _accept_all(self, listener: socket.socket) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._drop_silent_clients())
            with listener:
                while True:
                    while len(self._handshakes) >= MOST_HANDSHAKES:
                        self._has_place.clear()
                        await self._has_place.wait()
                    if client := await self._accept(listener):
                        self._clients.add(task := tasks.create_task(self._serve(*client)))
                        task.add_done_callback(self._clients.remove)
                        self._handshakes[task] = 0.0

    async def _accept(self, listener: socket.socket) -> tuple[socket.socket, str] | None:
        try:
            accepted, address = await self._loop.sock_accept(listener)
            if moved := move_to_high_descriptor(accepted, len(self._clients)):
                return moved, address[0]
            reason = "the limit on open files (ulimit -Hn) is too low"
        except ConnectionError:
            return None
        except OSError as error:
            reason = str(error)
        self._events.report_problem("The controller", f"cannot connect more pilots: {reason}")
        await asyncio.sleep(_TICK)
        return None

    async def _drop_silent_clients(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            now, is_crowded = time.monotonic(), len(self._handshakes) >= MOST_HANDSHAKES
            patience = min(HANDSHAKE, _CROWDED_HANDSHAKE) if is_crowded else HANDSHAKE
            for task in self._handshakes:
                # Not by the clock: a busy controller slows this loop, which is no client's fault.
                self._handshakes[task] += _TICK
                if self._handshakes[task] > patience:
                    task.cancel()
            for (_, role), peer in self._peers.items():
                if role == "bell" and now - peer.last_heard > protocol.SILENCE:
                    peer.close()

    async def _serve(self, accepted: socket.socket, address: str) -> None:
        """Take one connection from its handshake to its end."""
        who, peer, is_final = f"A connection from {address}", None, False
        try:
            try:
                peer = await Peer.handshake(accepted, self._context)
                hello = _checked_hello(await peer.read())
            finally:
                self._handshakes.pop(asyncio.current_task())  # type: ignore[arg-type]
                self._has_place.set()
            # Any earlier rejection is not final: a controller of the right version may yet come.
            who, is_final = f"Pilot {hello.name}", hello.role != "bell"
            if hello.trouble:
                self._events.report_problem(who, f"is trying a copy again: {hello.trouble}")
            await self._serve_pilot(peer, hello)
        except ConnectionLost:
            pass
        except ProtocolError as error:
            self._events.report_problem(who, f"was dropped: {error}")
            if peer:
                peer.write(Rejection(str(error)[:500], is_final))
        except Exception as error:
            self._events.report_problem(who, f"will try a copy again, which failed here: {error}")
        finally:
            if peer:
                peer.close()

    async def _serve_pilot(self, peer: Peer, hello: Hello) -> None:
        """Serve a connection, in place of any earlier one with the same name and role."""
        key, is_for_wakeups = (hello.name, hello.role), hello.role == "bell"
        if not is_for_wakeups:
            await _in_thread(peer, lambda: self._transfers.admit(hello))
        earlier, self._peers[key] = self._peers.get(key), peer
        try:
            if earlier:
                earlier.close()
            if is_for_wakeups:
                await self._receive_wakeups(peer, hello.name)
            else:
                if earlier:
                    await earlier.served.wait()  # its thread may still be writing
                await _in_thread(peer, lambda: self._transfers.serve(peer, hello))
        finally:
            peer.served.set()
            if self._peers.get(key) is peer:
                del self._peers[key]
                if is_for_wakeups:
                    self._events.post("dropped", hello.name)

    async def _receive_wakeups(self, peer: Peer, name: str) -> None:
        peer.write(Welcome())
        self._events.post("news", name)
        while True:
            match frame := await peer.read():
                case Wakeup():
                    self._events.post("news", name)
                case Ping():
                    peer.write(frame)
                case _:
                    raise out_of_turn(frame)

    def _send_wakeups(self) -> None:
        self._is_waking = False
        for name in {self._to_wake.popleft() for _ in range(len(self._to_wake))}:
            if peer := self._peers.get((name, "bell")):
                peer.write(Wakeup())


def _open(listen: str, port: int) -> tuple[socket.socket, ssl.SSLContext]:
    """Listen, and write the contact file. An earlier one gives the secret, and a port to try."""
    if not 0 <= port <= 0xFFFF:
        raise JobyardError(f"{port} is not a port", "Give a number up to 65535.")
    try:
        earlier = contact.read()
        if not is_this_user(earlier.user):  # whose pilots must not get in
            raise JobyardError("the secret is another user's")
        secret, ports = earlier.secret, [earlier.port & 0xFFFF, 0]
        context = tls_context(secret, server=True)
    except JobyardError:
        secret, ports = make_secret(), [0]
        context = tls_context(secret, server=True)
    listener, addresses = listen_on(listen, [port] if port else ports)
    try:
        contact.write(contact.Contact(addresses, listener.getsockname()[1], secret, this_user()))
    except BaseException:
        listener.close()
        raise
    return listener, context


def _checked_hello(hello: Frame) -> Hello:
    if not isinstance(hello, Hello):
        raise out_of_turn(hello)
    if hello.version != protocol.VERSION:
        raise ProtocolError(
            f"the pilot speaks version {hello.version[:20]} of the protocol and the "
            f"controller {protocol.VERSION}; use the same version of Jobyard for both"
        )
    if not protocol.ALLOCATION_NAME.fullmatch(hello.name):
        raise ProtocolError(f"{hello.name[:80]!r} is not the name of an allocation")
    if hello.role not in get_args(protocol.Role):
        raise ProtocolError("it sent a garbled frame")
    return hello


async def _in_thread(peer: Peer, work: Callable[[], None]) -> None:
    """Do blocking work for a peer. If cancelled, disconnect it and wait for the work to end.

    The thread is a daemon, unlike `asyncio.to_thread`'s: a hung disk must not hold up our exit.
    """
    result: Future[None] = Future()

    def run() -> None:
        try:
            work()
        except Exception as error:
            result.set_exception(error)
        else:
            result.set_result(None)

    threading.Thread(target=run, daemon=True).start()
    finished = asyncio.wrap_future(result)
    try:
        await asyncio.shield(finished)
    except asyncio.CancelledError:
        peer.close()
        await asyncio.gather(finished, return_exceptions=True)
        raise
