"""`python pilots_simulated.py N`, in a run's folder: pilots that end each job at once.

They share the folder and speak the real protocol. In place of a command they create its outputs,
which fails if a job comes twice. At the end this prints when the first order came.
"""

from __future__ import annotations

import os
import resource
import selectors
import sys
import time

from jobyard.channel import protocol
from jobyard.channel.contact import CONTACT
from jobyard.channel.dialer import dial
from jobyard.model import messages
from jobyard.model.layout import JOINING, Spool
from jobyard.model.outcome import Cause, Outcome
from jobyard.worker import outputs
from jobyard.worker.claim import claim
from jobyard.worker.identity import ProcessId
from jobyard.worker.mailbox import Reader, Writer

_SUCCESS = Outcome(Cause.SUCCESS, 0, wall=0.001)


class Pilot:
    def __init__(self, name: str) -> None:
        self.spool = spool = Spool(name)
        self.first_order = float("inf")
        self.has_left = False
        self._inbox: Reader[messages.Instruction] = Reader(spool.inbox, messages.Instruction)
        self._journal = Writer(spool.journal)
        process = str(ProcessId.of(os.getpid()))
        os.makedirs(spool.folder)
        claim(spool, process)
        self._journal.add(messages.Joined("simulated", messages.Offer(1, 1 << 30, process=process)))
        self._journal.flush()
        self.wire, _ = dial(CONTACT, protocol.Hello(protocol.VERSION, name))
        self.wire.socket.setblocking(False)

    def answer(self) -> None:
        self.wire.fill()
        if protocol.Ring() not in list(iter(self.wire.take, None)):
            return
        size = self._journal.size
        for message in self._inbox.read():
            if isinstance(message, messages.Orders):
                self.first_order = min(self.first_order, time.monotonic())
                for order in message.orders:
                    self._run(order)
            elif isinstance(message, messages.Close):
                self._journal.add(messages.Left())
                self.has_left = True
                break
        self._journal.flush()
        if self._journal.size != size:
            self.wire.send(protocol.Ring())

    def _run(self, order: messages.Order) -> None:
        for path in order.outputs:
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
        self._journal.add(
            messages.Started(order.token, round(time.time(), 3), job=order.job),
            messages.Receipt(order.token, _SUCCESS, outputs.collect(order)),
        )


def main(count: int) -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    while not os.path.exists(CONTACT):
        time.sleep(0.02)
    pilots = [Pilot(f"{number:017x}/0") for number in range(1, count + 1)]
    selector = selectors.DefaultSelector()
    os.makedirs(JOINING, exist_ok=True)
    for pilot in pilots:  # only now, so that the whole run has all of them
        selector.register(pilot.wire.socket, selectors.EVENT_READ, pilot)
        open(f"{JOINING}/{pilot.spool.token}", "w").close()
    next_ping = 0.0
    while keys := selector.get_map():
        if time.monotonic() >= next_ping:
            next_ping = time.monotonic() + protocol.PING_INTERVAL
            for key in keys.values():
                key.data.wire.send(protocol.Ping())
        for key, _ in selector.select(1):
            key.data.answer()
            if key.data.has_left:
                selector.unregister(key.fileobj)
    print(min(pilot.first_order for pilot in pilots))


if __name__ == "__main__":
    main(int(sys.argv[1]))
