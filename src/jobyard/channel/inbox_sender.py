"""Send a sandboxed pilot its inbox: the lines, and the files that they name."""

from __future__ import annotations

from jobyard.channel import mirror, open_orders, trees
from jobyard.channel.connection import FrameConnection, out_of_turn
from jobyard.channel.events import ChannelEvents
from jobyard.channel.protocol import FileRequest, ProtocolError, Pull, Welcome
from jobyard.model.layout import Spool
from jobyard.transfer.manifest import Manifest


class InboxSender:
    def __init__(self, name: str, connection: FrameConnection, events: ChannelEvents) -> None:
        self._name, self._connection, self._events = name, connection, events
        self._spool = Spool(name)
        self._delivered = 0
        self._offered: dict[int, dict[str, str]] = {}  # what the lines sent last have named

    def is_behind(self) -> bool:
        return self._delivered < mirror.whole_size(self._spool.inbox)

    def serve(self) -> None:
        self._connection.send(Welcome())
        while True:
            match frame := self._connection.receive():
                case Pull():
                    self._send_lines(frame)
                case FileRequest():
                    self._send_files(frame)
                case _:
                    raise out_of_turn(frame)

    def _send_lines(self, pull: Pull) -> None:
        within = 0 <= pull.offset <= mirror.size_of(self._spool.inbox)
        if not within or mirror.tail(self._spool.inbox, pull.offset) != pull.tail:
            raise ProtocolError("its inbox is not a copy of the controller's")
        self._delivered = pull.offset
        data = mirror.read_lines(self._spool.inbox, pull.offset)
        self._offered = {
            order.token: Manifest(self._spool, [order]).inputs
            for order in open_orders.orders_in(data)
        }
        self._connection.send_lines(data)

    def _send_files(self, request: FileRequest) -> None:
        for path in request.paths:
            if path not in self._offered.get(request.token, ()):
                raise ProtocolError(f"it asked for {path[:200]!r}, which its order does not name")
            if problem := trees.send_tree(self._connection, path):
                self._events.report_problem(f"Pilot {self._name}", f"lacks an input: {problem}")
