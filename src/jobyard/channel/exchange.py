"""The switchboard's thread: handshakes and doorbells. It never touches a file."""

from __future__ import annotations

import contextlib
import selectors
import socket
import ssl
import time
from collections import deque
from typing import Final

from jobyard.channel import protocol
from jobyard.channel.bulletin import Bulletin
from jobyard.channel.depot import Depot
from jobyard.channel.listener import make_room
from jobyard.channel.nudge import Nudge
from jobyard.channel.protocol import Breach, Frame, Hello, Lost, Ping, Ring, Welcome
from jobyard.channel.wire import Wire, out_of_turn, tune

MOST_STRANGERS: Final = 128  # connections that have not yet said who they are
HANDSHAKE: Final = 20.0  # seconds
_CROWDED_HANDSHAKE: Final = 3.0  # when others are waiting for a place
_TICK: Final = 0.5


class _Caller:
    def __init__(self, wire: Wire, address: str) -> None:
        self.wire = wire
        self.who = f"A connection from {address}"
        self.heard = time.monotonic()
        self.secure = False
        self.name = ""


class Exchange:
    def __init__(self, server: socket.socket, context: ssl.SSLContext, bulletin: Bulletin) -> None:
        self.bells: dict[str, _Caller] = {}
        self.to_ring: deque[str] = deque()
        self.nudge = Nudge()
        self.is_nudged = False
        self.stopping = False
        self.depot = Depot(bulletin)
        self._server, self._context, self._bulletin = server, context, bulletin
        self._strangers: dict[_Caller, None] = {}  # oldest first
        self._news: list[str] = []
        self._selector = selectors.DefaultSelector()
        self._selector.register(self.nudge.reading, selectors.EVENT_READ)
        self._accepting = False
        self._rest_until = 0.0

    def run(self) -> None:
        next_sweep = 0.0
        try:
            while not self.stopping:
                self._open_or_shut_door()
                self._turn()
                if (now := time.monotonic()) >= next_sweep:
                    next_sweep = now + _TICK
                    self._sweep(now)
        except Exception as error:
            self._bulletin.complain("The channel to the pilots", f"has failed: {error!r}")
        finally:
            self._server.close()
            for caller in [*self._strangers, *self.bells.values()]:
                self._drop(caller)
            self._selector.close()

    def _turn(self) -> None:
        for key, _ in self._selector.select(_TICK):
            if key.fileobj is self._server:
                self._accept()
            elif key.data is None:
                self.nudge.take()
                self.is_nudged = False
            elif key.data.wire.socket.fileno() >= 0:  # not replaced earlier in this turn
                self._attend(key.data)
        if self._news:
            self._bulletin.post("news", *self._news)
            self._news.clear()
        for name in {self.to_ring.popleft() for _ in range(len(self.to_ring))}:
            if caller := self.bells.get(name):
                try:
                    caller.wire.send(Ring())
                except Lost:  # even if it is only far behind: it looks again when it reconnects
                    self._drop(caller)

    def _open_or_shut_door(self) -> None:
        wanted = len(self._strangers) < MOST_STRANGERS and time.monotonic() >= self._rest_until
        if wanted and not self._accepting:
            self._selector.register(self._server, selectors.EVENT_READ)
        elif self._accepting and not wanted:
            self._selector.unregister(self._server)
        self._accepting = wanted

    def _accept(self) -> None:
        while len(self._strangers) < MOST_STRANGERS:
            try:
                accepted, address = self._server.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                self._rest(str(error))
                return
            held = len(self._strangers) + len(self.bells) + len(self.depot)
            if (connection := make_room(accepted, held)) is None:
                self._rest("the limit on open files (ulimit -Hn) is too low")
                return
            with connection, contextlib.suppress(OSError):  # wrapping takes its descriptor away
                connection.setblocking(False)
                tune(connection)
                secured = self._context.wrap_socket(
                    connection, server_side=True, do_handshake_on_connect=False
                )
                caller = _Caller(Wire(secured), address[0])
                self._selector.register(secured, selectors.EVENT_READ, caller)
                self._strangers[caller] = None

    def _rest(self, reason: str) -> None:
        self._rest_until = time.monotonic() + _TICK
        self._bulletin.complain("The controller", f"cannot connect more pilots: {reason}")

    def _attend(self, caller: _Caller) -> None:
        try:
            if not caller.secure:
                self._shake_hands(caller)
                return
            caller.wire.fill()
            while (frame := caller.wire.take()) is not None:
                if caller.name:
                    self._hear(caller, frame)
                elif not self._greet(caller, frame):
                    return
        except Breach as error:
            self._bulletin.complain(caller.who, f"was dropped: {error}")
            if caller.secure:  # not final: a controller of the right version may yet come
                caller.wire.refuse(str(error), final=False)
            self._drop(caller)
        except Lost:
            self._drop(caller)

    def _shake_hands(self, caller: _Caller) -> None:
        events = selectors.EVENT_READ
        try:
            caller.wire.socket.do_handshake()
            caller.secure = True
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLWantWriteError:
            events = selectors.EVENT_WRITE
        except OSError as error:
            if isinstance(error, ssl.SSLError) and error.errno == ssl.SSL_ERROR_SSL:
                raise Breach("it does not hold this run's secret") from None
            raise Lost from None
        self._selector.modify(caller.wire.socket, events, caller)

    def _greet(self, caller: _Caller, hello: Frame) -> bool:
        """False if the connection is no longer this thread's."""
        if not isinstance(hello, Hello):
            raise out_of_turn(hello)
        if hello.version != protocol.VERSION:
            raise Breach(
                f"the pilot speaks version {hello.version[:20]} of the protocol and the "
                f"controller {protocol.VERSION}; use the same version of Jobyard for both"
            )
        if not protocol.ALLOCATION_NAME.fullmatch(hello.name):
            raise Breach(f"{hello.name[:80]!r} is not the name of an allocation")
        if hello.role not in ("bell", "inbox", "journal"):
            raise Breach("it sent a garbled frame")
        del self._strangers[caller]
        caller.who = f"Pilot {hello.name}"
        if hello.trouble:
            self._bulletin.complain(caller.who, f"is trying a copy again: {hello.trouble}")
        if hello.role != "bell":
            self._selector.unregister(caller.wire.socket)
            self.depot.take_over(caller.wire, hello)
            return False
        earlier = self.bells.get(hello.name)
        caller.name, self.bells[hello.name] = hello.name, caller
        if earlier:
            self._drop(earlier)
        caller.wire.send(Welcome())
        self._news.append(caller.name)
        return True

    def _hear(self, caller: _Caller, frame: Frame) -> None:
        caller.heard = time.monotonic()
        if type(frame) is Ring:
            self._news.append(caller.name)
        elif type(frame) is Ping:
            caller.wire.send(frame)
        else:
            raise out_of_turn(frame)

    def _sweep(self, now: float) -> None:
        crowded = len(self._strangers) >= MOST_STRANGERS
        patience = min(HANDSHAKE, _CROWDED_HANDSHAKE) if crowded else HANDSHAKE
        late = [one for one in self._strangers if now - one.heard > patience]
        late += (one for one in self.bells.values() if now - one.heard > protocol.SILENCE)
        for caller in late:
            self._drop(caller)

    def _drop(self, caller: _Caller) -> None:
        self._selector.unregister(caller.wire.socket)
        caller.wire.socket.close()
        self._strangers.pop(caller, None)
        if self.bells.get(caller.name) is caller:
            del self.bells[caller.name]
            self._bulletin.post("dropped", caller.name)
