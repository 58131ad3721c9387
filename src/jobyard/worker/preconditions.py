"""What must hold on a node before a job may start there."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from itertools import chain, islice

from msgspec.structs import replace

from jobyard.model.errors import JobyardError
from jobyard.model.files import is_url
from jobyard.model.fingerprint import UNDECIDED
from jobyard.model.layout import ALLOCATIONS, Spool
from jobyard.model.messages import Entry, Left, Receipt
from jobyard.model.order import Order, Parent
from jobyard.model.outcome import Cause
from jobyard.system import fresh
from jobyard.system.mailbox import Reader


class Preconditions:
    """Shows a node the files that other machines have written, and holds jobs back until then."""

    def __init__(self) -> None:
        self._seen: dict[str, str] = {}  # the digests of the inputs that have been refreshed
        self._deadlines: dict[int, float] = {}  # by token, for the jobs that are held back

    def prepare(self, orders: list[Order], now: float, patience: float) -> None:
        """Refresh the files of a batch of jobs, and note which of the jobs must wait."""
        view, folders = fresh.View(), []
        inputs: dict[str, str] = {}
        for order in orders if view.may_be_stale else ():
            inputs |= {one.path: one.digest for one in order.sources} | order.needed
            folders += _working_folders(order)
        view.refresh(chain(inputs, chain.from_iterable(map(_names, orders))))
        new = {path: digest for path, digest in inputs.items() if self._seen.get(path) != digest}
        with contextlib.suppress(JobyardError):  # the job will meet the same error, and show it
            view.refresh_contents([*new, *folders])
        late = {path for path in new if view.is_shared(path) and not view.exists(path)}
        self._seen |= {p: d for p, d in new.items() if d != UNDECIDED and p not in late}
        for order in orders:
            if _parents_elsewhere(order) or (late and not late.isdisjoint(_awaited_inputs(order))):
                is_cached = bool(late) or view.is_shared(ALLOCATIONS)
                self._deadlines[order.token] = now + max(patience, fresh.PATIENCE * is_cached)

    def may_start(self, order: Order, now: float) -> bool | None:
        """Whether a job's parents have succeeded and its inputs are here.

        None if it is too early to say. A scheduler's word on a parent is not enough.
        """
        if (deadline := self._deadlines.get(order.token)) is None:
            return True
        verdicts = [_has_succeeded(parent) for parent in _parents_elsewhere(order)]
        view, inputs = fresh.View(), _awaited_inputs(order)
        with contextlib.suppress(JobyardError):
            view.refresh_contents(inputs)
        is_ready = all(verdicts) and all(map(view.exists, inputs))
        if not is_ready and False not in verdicts and now < deadline:
            return None
        del self._deadlines[order.token]
        return is_ready or not verdicts  # without parents, it is for the command to complain


def share_gpus(orders: list[Order]) -> None:
    """Give the jobs that run side by side in one allocation a part each of the GPUs it has."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    stages: dict[int, Iterator[str]] = {}
    for order in orders if visible and len(orders) > 1 else ():
        free = stages.setdefault(order.peers.stage, iter(visible.split(",")))
        gpus = tuple(islice(free, order.resources.gpus))
        order.conditions = replace(order.conditions, gpus=gpus)


def _names(order: Order) -> Iterator[str]:
    """The files other than inputs that the worker looks for."""
    return filter(None, (*order.outputs, *order.executable.attachments, order.executable.function))


def _working_folders(order: Order) -> list[str]:
    """The job's checkpoint and shared buffers, which jobs on other nodes may have filled."""
    buffers = (
        order.executable.environment.values()
        if order.transfers.buffer and not order.transfers.on_node
        else ()
    )
    saved = [order.conditions.checkpoint_folder] if order.conditions.checkpoint_folder else []
    return saved + [path for path in buffers if path.startswith("/")]


def _parents_elsewhere(order: Order) -> list[Parent]:
    """The attempts in other allocations that had not ended when the job was submitted."""
    return [parent for parent in order.peers.parents if parent.allocation]


def _awaited_inputs(order: Order) -> list[str]:
    if order.transfers.buffer:  # the job reads the copies in its buffer
        return []
    inputs = order.needed if _parents_elsewhere(order) else order.inputs
    return [path for path in inputs if not is_url(path)]


def _has_succeeded(parent: Parent) -> bool | None:
    journal = Spool(parent.allocation).journal
    fresh.refresh(journal)
    reader: Reader[Entry] = Reader(journal, Entry)
    for entry in reader.read():
        if type(entry) is Receipt and entry.token == parent.token:
            return entry.outcome.cause is Cause.SUCCESS
        if type(entry) is Left:
            return False
    return None
