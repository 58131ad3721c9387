"""Watch from outside, and stop the simulation at the step that breaks a promise."""

from __future__ import annotations

import fcntl
import json
import os
import re
from collections.abc import Callable
from typing import NoReturn

from campaign.caches import Caches
from campaign.kernel import Kernel, Process
from campaign.workflows import EVENTS, is_whole

from jobyard.formats.builder import blueprint_of
from jobyard.model.layout import LEASES
from jobyard.model.messages import Entry, Instruction, Orders, Receipt, Started
from jobyard.model.order import Order
from jobyard.model.outcome import Cause
from jobyard.plan.resolve import resolve
from jobyard.queries.explain import Explainer
from jobyard.queries.view import StateView
from jobyard.system.claim import latest_lease
from jobyard.system.mailbox import Reader
from jobyard.system.process_id import ProcessId

_MOST_POLLS = 12  # by one controller, in ten seconds


class Promises:
    def __init__(self, kernel: Kernel, caches: Caches, broken: Callable[[str], NoReturn]) -> None:
        self.broken = broken
        self.orders: dict[int, Order] = {}  # that have started
        self.remakes_temporary = False  # a deleted file may rightly be needed again
        self._kernel, self._caches = kernel, caches
        self._processes: dict[str, list[Process]] = {}  # of each job's latest attempt
        self._succeeded: set[int] = set()
        self._latest: dict[str, Order] = {}
        self._remakes: dict[int, Order] = {}
        self._hidden: dict[int, str | None] = {}  # by token
        self._readers: dict[str, Reader] = {}
        self._polls: dict[Process, list[float]] = {}
        self._ousted: set[Process] = set()
        fcntl.flock = fcntl.lockf = lambda *_: broken("promise 6: a file lock was taken")

    def started(self, order: Order, process: Process) -> None:
        job, previous = order.job, self._latest.get(order.job)
        if any(one.alive for one in self._processes.get(job, ())):
            self.broken(f"promise 3: two attempts of {job} run at once")
        if order.token in self.orders:
            self.broken(f"promise 2: one attempt of {job} was started twice")
        if previous and self._has_receipt(previous) and not self._is_needed_again(order):
            if hidden := self._hidden.get(order.token):
                self.broken(f"promise 2: {job} runs again, because a cache hid {hidden}")
            self.broken(f"promise 2: {job} has a receipt, and runs again ({order.reason})")
        if not order.reason:
            self.broken(f"promise 5: {job} runs for no reason")
        self.orders[order.token] = self._latest[job] = order
        self._processes[job] = [process]

    def forked(self, order: Order, process: Process) -> None:
        self._processes[order.job].append(process)

    def read(self, order: Order, path: str) -> str:
        """Read an input as its job does."""
        size, text = seen = _size_of(path), text_of(path)
        with self._caches.bypassed():
            if seen != (_size_of(path), text_of(path)):
                self.broken(f"promise 4: a cache showed {order.job} {path} as {size}, {text!r}")
        if text is None or not is_whole(text):
            self.broken(f"promise 4: {order.job} read {path} as {text!r}")
        return text

    def resumed(self, order: Order, saved: str, work: str) -> None:
        if saved != work:
            self.broken(f"promise 4: {order.job} resumed from the checkpoint of other inputs")

    def appended(self, path: str) -> None:
        kind = {".journal": Entry, ".inbox": Instruction}.get(os.path.splitext(path)[1])
        with self._caches.bypassed():
            lines = self._readers.setdefault(path, Reader(path, kind)).read() if kind else ()
        for line in lines:
            if type(line) is Orders:
                self._remakes |= {o.token: o for o in line.orders if self._is_needed_again(o)}
                self._hidden |= {o.token: self._output_overlooked(o) for o in line.orders}
            elif type(line) is Receipt and line.outcome.cause is Cause.SUCCESS:
                self._succeeded.add(line.token)
            elif type(line) is Started and line.token in self._remakes:  # if only to fail at once
                self._latest.pop(self._remakes[line.token].job, None)

    def forget(self, chosen: Callable[[Order], bool]) -> None:
        """These have become stale."""
        self._latest = {
            job: order
            for job, order in self._latest.items()
            if job.startswith("make-") or not chosen(order)
        }

    def committed(self) -> None:
        """One that froze in a commit may finish it, into a file that is no longer the store."""
        writer = self._kernel.process
        with self._caches.bypassed():
            holder = ProcessId.parse(text_of(f"{LEASES}/{latest_lease()}") or "")
        if not holder or holder.pid != writer.pid:
            if writer in self._ousted:
                self.broken("promise 1: a controller that has lost the lease goes on writing")
            self._ousted.add(writer)

    def polled(self) -> None:
        now, times = self._kernel.now, self._polls.setdefault(self._kernel.process, [])
        times.append(now)
        if len(times) > _MOST_POLLS and now - times[-_MOST_POLLS - 1] < 10:
            self.broken(f"promise 6: over {_MOST_POLLS} polls in ten seconds")

    def ask_why(self, workflow) -> None:
        with StateView.open() as view:
            plan = view.plan(resolve(blueprint_of(workflow), ()))
            for answer in Explainer(view, plan).explain_all(plan.graph.jobs):
                if not answer.reason or (answer.will_run and not answer.wait):
                    self.broken(f"promise 5: `why` has no answer: {answer}")

    def finished(self, expected: dict[str, str]) -> None:
        for path, text in expected.items():
            if path.startswith("file/") and text_of(path) != text:
                self.broken(f"promise 1: in the end {path} holds {text_of(path)!r}, not {text!r}")
            if path.startswith(("temp/", "pipe/")) and os.path.lexists(path):
                self.broken(f"promise 6: in the end the temporary {path} is still there")

        if (stream := text_of(EVENTS)) is not None:
            self._check_notices(list(map(json.loads, stream.splitlines())), expected)

    def _check_notices(self, events: list[dict], expected: dict[str, str]) -> None:
        """A repeated copy ends its job under a later token than the command's."""
        done = [(one["job"], int(one["id"][:-5])) for one in events if one["kind"] == "done"]
        for job, order in self._latest.items():
            is_owed = order.outputs[0] in expected and self._has_receipt(order)
            if is_owed and not any(name == job and token >= order.token for name, token in done):
                self.broken(f"promise 1: no notice says that {job} is done")

    def _is_needed_again(self, order: Order) -> bool:
        """For its deleted output, or because it goes with such a job."""
        pattern = "which was deleted|pipe|handed out with"
        return self.remakes_temporary and bool(re.search(pattern, order.reason))

    def _output_overlooked(self, order: Order) -> str | None:
        """One that is there, although the job is ordered for want of it."""
        missed = re.fullmatch(r"output (\S+) is missing", order.reason)
        with self._caches.bypassed():
            return missed[1] if missed and os.path.exists(missed[1]) else None

    def _has_receipt(self, order: Order) -> bool:
        """The jobs of a pipeline succeed as one."""
        return self._succeeded.issuperset(order.peers.mates or [order.token])


def _size_of(path: str) -> int | None:
    return os.path.getsize(path) if os.path.exists(path) else None


def text_of(path: str) -> str | None:
    try:
        with open(path) as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return None
