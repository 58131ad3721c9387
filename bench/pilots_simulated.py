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
from jobyard.channel.client import connect
from jobyard.channel.contact import CONTACT
from jobyard.model import messages
from jobyard.model.layout import JOINING, Spool
from jobyard.model.order import Order
from jobyard.model.outcome import Cause, Outcome
from jobyard.system.claim import claim
from jobyard.system.mailbox import Reader, Writer
from jobyard.system.process_id import ProcessId
from jobyard.worker import outputs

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
        self.connection, _ = connect(CONTACT, protocol.Hello(protocol.VERSION, name))
        self._pinged = time.monotonic()

    def ping_if_due(self) -> None:
        if time.monotonic() - self._pinged >= protocol.PING_INTERVAL:
            self._pinged = time.monotonic()
            self.connection.send(protocol.Ping())

    def answer(self) -> None:
        frames = [self.connection.receive()]
        while self.connection.socket.pending():
            frames.append(self.connection.receive())
        if protocol.Wakeup() not in frames:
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
            self.connection.send(protocol.Wakeup())

    def _run(self, order: Order) -> None:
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
    pilots: list[Pilot] = []
    for number in range(1, count + 1):
        pilots.append(Pilot(f"{number:017x}/0"))
        for pilot in pilots:  # connecting them all can take longer than a pilot may be silent
            pilot.ping_if_due()
    selector = selectors.DefaultSelector()
    os.makedirs(JOINING, exist_ok=True)
    for pilot in pilots:  # only now, so that the whole run has all of them
        selector.register(pilot.connection.socket, selectors.EVENT_READ, pilot)
        open(f"{JOINING}/{pilot.spool.token}", "w").close()
    next_look = 0.0
    while keys := selector.get_map():
        if time.monotonic() >= next_look:
            next_look = time.monotonic() + 1
            for key in keys.values():
                key.data.ping_if_due()
        for key, _ in selector.select(1):
            key.data.answer()
            if key.data.has_left:
                selector.unregister(key.fileobj)
    print(min(pilot.first_order for pilot in pilots))


if __name__ == "__main__":
    main(int(sys.argv[1]))
