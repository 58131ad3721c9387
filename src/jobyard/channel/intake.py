"""The controller's end of a sandboxed pilot's journal: each receipt's files, then its line."""

from __future__ import annotations

import os
from typing import Final

from jobyard.channel import ledger, mirror, trees
from jobyard.channel.bulletin import Bulletin
from jobyard.channel.protocol import Breach, Lines, Log, Output, Ping, Stored, Welcome
from jobyard.channel.wire import Wire, out_of_turn
from jobyard.model.files import kept_notice
from jobyard.model.layout import Spool
from jobyard.model.messages import FORMAT, Header, Left, LogSpan, Message, Order, Receipt, Started
from jobyard.worker import claim, outputs
from jobyard.worker.observe import observe

DISOWNED: Final = "its allocation has been given up, or belongs to another pilot"
_LARGEST_LOG: Final = 1 << 42


class Intake:
    def __init__(self, name: str, owner: str, wire: Wire, bulletin: Bulletin) -> None:
        self._name, self._owner, self._wire, self._bulletin = name, owner, wire, bulletin
        self._spool = spool = Spool(name)
        self._stored = mirror.whole_size(spool.journal)
        self._ledger = ledger.Ledger(spool, self._stored)
        self._staging = f"{spool.stem}.arriving"
        self._has_left = False
        # What has come ahead of the next receipt.
        self._token: int | None = None
        self._allowed: set[str] = set()
        self._drafts: dict[str, str] = {}
        self._log = b""

    def serve(self) -> None:
        wire = self._wire
        outputs.remove(self._staging)
        os.mkdir(self._staging)
        try:
            wire.send(Welcome(self._stored))
            while True:
                match frame := wire.receive():
                    case Output():
                        self._stage(frame)
                    case Log():
                        self._log = frame.data
                    case Lines():
                        self._store(wire.finish_lines(frame))
                    case Ping():
                        if not self._has_left:  # after which its claim may be taken away
                            self._check_owner()
                            os.utime(self._spool.claim)  # the heartbeat, as a worker here gives
                        wire.send(Stored(self._stored))
                    case _:
                        raise out_of_turn(frame)
        finally:
            outputs.remove_quietly(self._staging)

    def _check_owner(self) -> None:
        if claim.owner(self._spool) != self._owner:
            raise Breach(DISOWNED)

    def _order(self, token: int) -> Order:
        if (order := self._ledger.find(token)) is None:
            raise Breach("it spoke of a job that it does not hold")
        return order

    def _stage(self, output: Output) -> None:
        if self._token is None:
            self._token = output.token
            self._allowed = set(ledger.products(self._order(output.token), self._spool))
        if output.token != self._token or output.path not in self._allowed:
            raise Breach(f"it sent {output.path[:200]!r}, which its order does not declare")
        self._allowed.remove(output.path)
        draft = f"{self._staging}/{len(self._allowed)}"
        if problem := trees.receive_tree(self._wire, draft):
            self._bulletin.complain(f"Pilot {self._name}", f"cannot send an output: {problem}")
        elif os.path.exists(draft):
            self._drafts[output.path] = draft

    def _store(self, data: bytes) -> None:
        self._check_owner()
        for _, entry in mirror.parse(data, mirror.JOURNAL):
            self._enter(entry)
        if self._token is not None:
            raise Breach("it sent files without their receipt")
        mirror.write_at(self._spool.journal, self._stored, data)
        self._stored += len(data)
        self._bulletin.post("news", self._name)

    def _enter(self, entry: Message | None) -> None:
        if isinstance(entry, Header) and entry.format > FORMAT:
            raise Breach("its journal is from a newer Jobyard")
        self._has_left |= isinstance(entry, Left)
        if isinstance(entry, Started):
            self._order(entry.token)
        for token in ledger.ended_by(entry):
            order = self._order(token)
            if isinstance(entry, Receipt):
                self._accept(order, entry)
            del self._ledger.open[token]

    def _accept(self, order: Order, receipt: Receipt) -> None:
        if self._token not in (None, order.token):
            raise Breach("it sent files without their receipt")
        if not {state.path for state in (*(receipt.outputs or ()), *receipt.delivered)} <= set(
            order.outputs
        ):
            raise Breach("its receipt names a file that its order does not declare")
        if receipt.log:
            self._keep_log(order.token, receipt.log)
        self._make_room(order)
        for path, draft in self._drafts.items():
            trees.place(draft, path)
        self._token, self._drafts, self._log = None, {}, b""

    def _keep_log(self, token: int, span: LogSpan) -> None:
        path = f"{self._spool.folder}/{span.file}"
        if path not in (self._spool.log, ledger.large_log(self._spool, token)) or not (
            0 <= span.offset <= span.offset + span.length < _LARGEST_LOG
        ):
            raise Breach("its receipt names a log that is not its own")
        if path == self._spool.log:
            mirror.write_at(path, span.offset, self._log[: span.length])

    def _make_room(self, order: Order) -> None:
        """As a worker here would have. An earlier file must not pass for one that was not made."""
        in_the_way = tuple(
            path
            for path in ledger.outputs_of(order)
            if os.path.lexists(path) and not self._came_before(path)
        )
        bare = Order(
            order.token, "", "", 0, "", order.resources, outputs=in_the_way, replaces=order.replaces
        )
        for path, name in outputs.make_room(bare):
            self._bulletin.post("problems", kept_notice(path, name))

    def _came_before(self, path: str) -> bool:
        """A delivery may have been cut short between the rename and the receipt."""
        if path not in self._drafts:
            return False
        new, old = observe(self._drafts[path]), observe(path)
        return new is not None and old is not None and new.digest == old.digest
