"""A worker on this machine that runs the steps of shared buffers, and outlives the controller."""

from __future__ import annotations

import contextlib
import glob
import os
import time
from typing import Final

from jobyard.backends.base import Phase, Refused, Ticket
from jobyard.backends.local import LocalBackend, LocalOptions, worker_submission
from jobyard.backends.transport import LocalTransport
from jobyard.model import messages
from jobyard.model.layout import ALLOCATIONS
from jobyard.model.order import Order
from jobyard.model.resources import Resources
from jobyard.pools.staging import Staging, Step
from jobyard.system import claim
from jobyard.system.files import remove_quietly
from jobyard.system.process_id import this_process
from jobyard.worker.client import WorkerClient

_PREFIX: Final = "mover-"
_MOST_STEPS: Final = 32  # at once
_SILENCE: Final = 600.0  # after which the worker of a run on another machine is given up


class _Worker(WorkerClient):
    """One worker process. Its index is no number, so the store takes it for no allocation."""

    def __init__(self, token: str) -> None:
        super().__init__(f"{token}/steps")
        self.process = ""
        self.steps: dict[int, str] = {}  # the keys of the buffers, by token

    @property
    def native_id(self) -> str:
        return self.process


class StagingWorker:
    """Runs buffers' steps, one at a time for each. Results are read from the pool, not receipts."""

    def __init__(self, lease: int) -> None:
        self._lease = lease
        self._backend = LocalBackend(LocalOptions(), LocalTransport())
        self._busy: dict[str, tuple[_Worker, int]] = {}
        self._own: _Worker | None = None
        self._workers: list[_Worker] = []
        self._token = 0
        for folder in glob.glob(f"{ALLOCATIONS}/{_PREFIX}*"):
            self._adopt(_Worker(os.path.basename(folder)))
        self.collect()  # recovery must not take their finished steps for running ones

    @property
    def is_idle(self) -> bool:
        return not self._busy

    def has_step(self, key: str) -> bool:
        return key in self._busy

    def run(self, step: Step, staging: Staging) -> None:
        if self._own is None:
            self._workers.append(own := _Worker(_PREFIX + os.urandom(6).hex()))
            own.inbox.add(
                messages.WorkerSettings(controller=this_process(), cores=_MOST_STEPS, linger=0)
            )
            self._own = own
        self._token += 1
        order = staging.order(step, self._token)
        order.rule, order.resources = staging.entry.key, Resources()
        self._own.inbox.add(messages.Orders([order], lease=self._lease))
        self._note(self._own, order)

    def stop(self, key: str) -> None:
        if key in self._busy:
            worker, token = self._busy[key]
            worker.inbox.add(messages.Stop([token]))

    def send(self) -> None:
        for worker in self._workers:
            if worker is self._own or worker.steps:  # an idle one's folder may be gone for good
                worker.send()
            if worker is self._own and not worker.process:
                self._launch(worker)

    def collect(self) -> None:
        for worker in list(self._workers):
            ended = self._has_ended(worker)
            for entry in worker.journal.read():
                if type(entry) is messages.Receipt:
                    self._forget(worker, [entry.token])
                elif type(entry) is messages.Returned:
                    self._forget(worker, entry.tokens)
            if ended:
                self._forget(worker, list(worker.steps))
                self._workers.remove(worker)
                self._own = None if worker is self._own else self._own
                remove_quietly(worker.spool.folder)

    def close(self) -> None:
        """Dismiss the idle workers, by deleting their folders."""
        for worker in self._workers:
            if not worker.steps:
                remove_quietly(worker.spool.folder)
                worker.wake()

    def _adopt(self, worker: _Worker) -> None:
        if claim.fence(worker.name):
            remove_quietly(worker.spool.folder)
            return
        worker.process = claim.owner(worker.spool) or "unknown"
        for message in worker.sent().read_patiently():
            for order in message.orders if type(message) is messages.Orders else ():
                self._note(worker, order)
        self._workers.append(worker)

    def _note(self, worker: _Worker, order: Order) -> None:
        worker.steps[order.token] = order.rule
        self._busy[order.rule] = worker, order.token

    def _forget(self, worker: _Worker, tokens: list[int]) -> None:
        for token in tokens:
            if (key := worker.steps.pop(token, None)) and self._busy.get(key) == (worker, token):
                del self._busy[key]

    def _launch(self, worker: _Worker) -> None:
        try:
            (worker.process,) = self._backend.submit(worker_submission(worker.name))
        except Refused as error:  # as when the disk is full, which the next commit may not find
            raise OSError(str(error)) from None

    def _has_ended(self, worker: _Worker) -> bool:
        """Whether the worker has ended, with every process that it started."""
        if not worker.process:
            return False
        if worker.process == "unknown":  # it was found while its claim was still empty
            worker.process = claim.owner(worker.spool) or worker.process
        ticket = Ticket(worker.spool.token, 0, worker.process, 0.0, worker.spool.folder)
        if report := self._backend.poll([ticket]).get(ticket):
            return report.phase is Phase.ENDED
        with contextlib.suppress(OSError):
            return time.time() - os.path.getmtime(worker.spool.claim) > _SILENCE
        return True
