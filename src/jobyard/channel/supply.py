"""The controller's end of a sandboxed pilot's inbox: its lines, and the files that they name."""

from __future__ import annotations

from jobyard.channel import ledger, mirror, trees
from jobyard.channel.bulletin import Bulletin
from jobyard.channel.protocol import Breach, Pull, Want, Welcome
from jobyard.channel.wire import Wire, out_of_turn
from jobyard.model.layout import Spool


class Supply:
    def __init__(self, name: str, wire: Wire, bulletin: Bulletin) -> None:
        self._name, self._wire, self._bulletin = name, wire, bulletin
        self._inbox = Spool(name).inbox
        self._delivered = 0
        self._offered: dict[int, dict[str, str]] = {}  # what the lines sent last have named

    def is_behind(self) -> bool:
        return self._delivered < mirror.whole_size(self._inbox)

    def serve(self) -> None:
        self._wire.send(Welcome())
        while True:
            match frame := self._wire.receive():
                case Pull():
                    self._send_lines(frame)
                case Want():
                    self._send_files(frame)
                case _:
                    raise out_of_turn(frame)

    def _send_lines(self, pull: Pull) -> None:
        within = 0 <= pull.offset <= mirror.size_of(self._inbox)
        if not within or mirror.tail(self._inbox, pull.offset) != pull.tail:
            raise Breach("its inbox is not a copy of the controller's")
        self._delivered = pull.offset
        data = mirror.read_lines(self._inbox, pull.offset)
        self._offered = {order.token: ledger.needs(order) for order in ledger.orders_in(data)}
        self._wire.send_lines(data)

    def _send_files(self, want: Want) -> None:
        for path in want.paths:
            if path not in self._offered.get(want.token, ()):
                raise Breach(f"it asked for {path[:200]!r}, which its order does not name")
            if problem := trees.send_tree(self._wire, path):
                self._bulletin.complain(f"Pilot {self._name}", f"lacks an input: {problem}")
