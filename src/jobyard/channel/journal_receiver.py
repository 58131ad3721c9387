"""Receive a sandboxed pilot's journal: each receipt's files, then its line."""

from __future__ import annotations

import contextlib
import os
from itertools import filterfalse
from typing import Final

from jobyard.channel import mirror, open_orders, trees
from jobyard.channel.connection import FrameConnection, out_of_turn
from jobyard.channel.events import ChannelEvents
from jobyard.channel.protocol import LineChunk, Log, Output, Ping, ProtocolError, Stored, Welcome
from jobyard.model.files import kept_notice
from jobyard.model.layout import Spool
from jobyard.model.messages import (
    FORMAT,
    Header,
    Left,
    LogSpan,
    Message,
    Receipt,
    Returned,
    Started,
)
from jobyard.model.order import Order
from jobyard.system import claim
from jobyard.system.files import Gate, remove, remove_quietly
from jobyard.system.observe import measure, observe
from jobyard.transfer.manifest import Manifest, outermost
from jobyard.transfer.rename import put_in_place
from jobyard.worker import outputs

NOT_THE_OWNER: Final = "its allocation has been given up, or belongs to another pilot"
_NOT_ITS_JOB: Final = "it spoke of a job that it does not hold"
_LARGEST_LOG: Final = 1 << 42


class JournalReceiver:
    def __init__(
        self, name: str, owner: str, connection: FrameConnection, events: ChannelEvents, gate: Gate
    ) -> None:
        self._gate = gate
        self._name, self._owner, self._connection, self._events = name, owner, connection, events
        self._spool = spool = Spool(name)
        self._stored = mirror.whole_size(spool.journal)
        self._orders = open_orders.OpenOrders(spool, self._stored)
        self._staging = f"{spool.stem}.arriving"
        self._has_left = False
        # What has come ahead of the next receipt.
        self._token: int | None = None
        self._allowed: set[str] = set()
        self._drafts: dict[str, str] = {}
        self._log = b""

    def serve(self) -> None:
        connection = self._connection
        remove(self._staging)
        with contextlib.suppress(FileExistsError):  # from a call that NFS repeated
            os.mkdir(self._staging)
        try:
            connection.send(Welcome(self._stored))
            while True:
                match frame := connection.receive():
                    case Output():
                        self._receive_output(frame)
                    case Log():
                        self._log = frame.data
                    case LineChunk():
                        self._store(connection.finish_lines(frame))
                    case Ping():
                        if not self._has_left:  # after which its claim may be taken away
                            self._check_owner()
                            os.utime(self._spool.claim)  # the heartbeat, as a worker here gives
                        connection.send(Stored(self._stored))
                    case _:
                        raise out_of_turn(frame)
        finally:
            remove_quietly(self._staging)

    def _check_owner(self) -> None:
        if claim.owner(self._spool) != self._owner:
            raise ProtocolError(NOT_THE_OWNER)

    def _order(self, token: int) -> Order:
        if (order := self._orders.find(token)) is None:
            raise ProtocolError(_NOT_ITS_JOB)
        return order

    def _receive_output(self, output: Output) -> None:
        if self._token is None:
            self._token = output.token
            self._allowed = set(Manifest(self._spool, [self._order(output.token)]).results)
        if output.token != self._token or output.path not in self._allowed:
            raise ProtocolError(f"it sent {output.path[:200]!r}, which its order does not declare")
        self._allowed.remove(output.path)
        draft = f"{self._staging}/{len(self._allowed)}"
        if problem := trees.receive_tree(self._connection, draft):
            self._events.report_problem(f"Pilot {self._name}", f"cannot send an output: {problem}")
        elif os.path.exists(draft):
            self._drafts[output.path] = draft

    def _store(self, data: bytes) -> None:
        self._check_owner()
        for _, entry in mirror.parse(data, mirror.JOURNAL):
            self._apply_entry(entry)
        if self._token is not None:
            raise ProtocolError("it sent files without their receipt")
        mirror.write_at(self._spool.journal, self._stored, data)
        self._stored += len(data)
        self._events.post("news", self._name)

    def _apply_entry(self, entry: Message | None) -> None:
        if isinstance(entry, Header) and entry.format > FORMAT:
            raise ProtocolError("its journal is from a newer Jobyard")
        self._has_left |= isinstance(entry, Left)
        if isinstance(entry, Started):
            self._order(entry.token)
        if isinstance(entry, Returned) and not all(map(self._orders.may_return, entry.tokens)):
            raise ProtocolError(_NOT_ITS_JOB)
        if isinstance(entry, Receipt):
            self._place_results(self._order(entry.token), entry)
        self._orders.close(entry)

    def _place_results(self, order: Order, receipt: Receipt) -> None:
        if self._token not in (None, order.token):
            raise ProtocolError("it sent files without their receipt")
        named = {state.path for state in (*(receipt.outputs or ()), *receipt.delivered)}
        if not named.issubset(order.outputs):
            raise ProtocolError("its receipt names a file that its order does not declare")
        if receipt.log:
            self._keep_log(order.token, receipt.log)
        self._make_room(order)
        for path, draft in self._drafts.items():
            put_in_place(draft, path, self._gate)
        self._token, self._drafts, self._log = None, {}, b""

    def _keep_log(self, token: int, span: LogSpan) -> None:
        path = f"{self._spool.folder}/{span.file}"
        if path not in (self._spool.log, self._spool.large_log(token)) or not (
            0 <= span.offset <= span.offset + span.length < _LARGEST_LOG
        ):
            raise ProtocolError("its receipt names a log that is not its own")
        if path == self._spool.log:
            mirror.write_at(path, span.offset, self._log[: span.length])

    def _make_room(self, order: Order) -> None:
        """Clear away earlier outputs, so that none passes for one that the job did not make."""
        paths = outermost(Manifest(self._spool, [order]).outputs)
        in_the_way = filterfalse(self._came_before, filter(os.path.lexists, paths))
        for path, name in outputs.clear_outputs(in_the_way, order.replaces, self._gate, order.logs):
            self._events.post("problems", kept_notice(path, name))

    def _came_before(self, path: str) -> bool:
        """Whether this output is in place already, from a delivery that was cut short."""
        if path not in self._drafts or _size(self._drafts[path]) != _size(path):
            return False
        new, old = observe(self._drafts[path]), observe(path)
        return new is not None and old is not None and new.digest == old.digest


def _size(path: str) -> int | None:
    return measured[0] if (measured := measure(path)) else None
