"""What must hold before a job that has an allocation to itself may start."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from itertools import islice

from jobyard.model.files import is_url
from jobyard.model.layout import Spool
from jobyard.model.messages import Entry, Left, Order, Parent, Receipt
from jobyard.model.outcome import Cause
from jobyard.worker.mailbox import Reader
from jobyard.worker.outputs import refresh_folders


def may_start(order: Order, patience: float) -> bool:
    """Waits for files that other nodes wrote. A scheduler's word on a parent is not enough."""
    deadline = time.monotonic() + patience
    parents = [parent for parent in order.parents if parent.allocation]
    submitted_ahead = bool(parents)
    inputs = list(order.fingerprint.inputs if parents and order.fingerprint else order.inputs)
    while True:
        verdicts = {parent: _succeeded(parent) for parent in parents}
        if False in verdicts.values():
            return False
        parents = [parent for parent in parents if not verdicts[parent]]
        inputs = [path for path in inputs if not is_url(path) and not is_visible(path)]
        if not (parents or inputs) or time.monotonic() > deadline:
            # Without parents, a missing input is for the command to complain of.
            return not (parents or (inputs and submitted_ahead))
        time.sleep(0.2)


def share_gpus(orders: list[Order]) -> None:
    """Give the jobs that run side by side in one allocation a part each of the GPUs it has."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    stages: dict[int, Iterator[str]] = {}
    for order in orders if visible and len(orders) > 1 else ():
        free = stages.setdefault(order.stage, iter(visible.split(",")))
        order.gpus = tuple(islice(free, order.resources.gpus))


def _succeeded(parent: Parent) -> bool | None:
    journal = Spool(parent.allocation).journal
    reader: Reader[Entry] = Reader(journal, Entry)
    for entry in reader.read() if is_visible(journal) else ():
        if type(entry) is Receipt and entry.token == parent.token:
            return entry.outcome.cause is Cause.SUCCESS
        if type(entry) is Left:
            return False
    return None


def is_visible(path: str) -> bool:
    if not os.path.exists(path):
        refresh_folders([path])
    return os.path.exists(path)
