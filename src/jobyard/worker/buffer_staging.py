"""The steps of an attempt whose buffer is on its own node, as its worker follows it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from functools import partial

from msgspec import structs

from jobyard.model.errors import JobyardError
from jobyard.model.layout import ASIDE
from jobyard.model.messages import Ran
from jobyard.model.order import Order
from jobyard.model.outcome import Cause, NodeBuffer, Outcome
from jobyard.model.pool_ledger import BufferPhase
from jobyard.pools.folder import Folder, place_of, root_of
from jobyard.pools.ledger_file import LedgerFile
from jobyard.pools.shared_inputs import drop_own_inputs
from jobyard.pools.staging import SCRATCH_VARIABLES, Note, Staging, Step
from jobyard.system.mailbox import Writer
from jobyard.system.process_id import node_name
from jobyard.worker.staging_steps import StagingSteps, failure_of


def staging_steps(
    order: Order,
    journal: Writer,
    flush: Callable[[], object],
    on_leaving: dict[str, Callable[[], None]],
) -> StagingSteps:
    """Take an attempt through its steps. `on_leaving` gets what the worker is to do at its end."""
    staging = Staging.unpack(order.transfers.buffer)
    if staging.shared:
        on_leaving[staging.pool.path] = partial(drop_own_inputs, staging.pool)
    key = staging.entry.key
    teardown = staging.order(Step.TEARDOWN, -order.token)  # no attempt has that token
    ran = Outcome(Cause.SUCCESS, 0)
    if not staging.repeats:
        staged = yield staging.order(Step.IN, order.token)
        if staged.cause is not Cause.SUCCESS:
            return failure_of(staged, Cause.STAGE_IN, _error(key)), teardown
        Note.take(key)
        folder = Folder(root_of(staging.pool), key)
        paths = dict.fromkeys(SCRATCH_VARIABLES, folder.data)
        order.executable.environment = {**order.executable.environment, **paths}
        ran = yield order
        if staging.shared and ran.cause in (Cause.SUCCESS, Cause.EXIT_CODE):
            checked = yield staging.order(Step.CHECK, order.token)
            if checked.cause is not Cause.SUCCESS:
                return failure_of(checked, Cause.STAGE_IN, _error(key)), teardown
        staging.failed = ran.cause is not Cause.SUCCESS
        excused = ran.cause is Cause.EXIT_CODE and ran.exit_code in staging.success_codes
        staging.delivers = not staging.failed or excused or order.on_exit.contested
        if staging.delivers:
            with contextlib.suppress(OSError):
                folder.mark(precious=True)
            journal.add(Ran(order.token, ran))
            flush()
    elif not Folder(root_of(staging.pool), key).entry():
        if staging.node not in ("", node_name()):
            words = f"its results are on {staging.node}; run it there, or afresh with --force"
            return Outcome(Cause.STAGE_OUT, detail=words), None
        return Outcome(Cause.STAGE_IN, detail="its buffer has gone, so it must run again"), None
    staging.journal, staging.aside = journal.path, f"{ASIDE}/{order.token}"
    copied = yield staging.order(Step.OUT, order.token)
    ran.node_buffer = None if staging.repeats else _booking(staging)
    if copied.cause is not Cause.SUCCESS and staging.delivers:
        failure = failure_of(copied, Cause.STAGE_OUT, _error(key))
        return structs.replace(ran, cause=failure.cause, detail=failure.detail), None
    if (note := Note.take(key)) and note.state is BufferPhase.STAGE_OUT_FAILED:
        ran.detail = "; ".join(filter(None, (ran.detail, str(note))))
    return ran, teardown


def _booking(staging: Staging) -> NodeBuffer | None:
    with contextlib.suppress(OSError, JobyardError):
        ledger = LedgerFile(root_of(staging.pool)).read()
        if entry := ledger.entries.get(staging.entry.key):
            byte_hours = entry.size * (time.time() - entry.since) / 3600
            owner = structs.astuple(entry.owner)
            return NodeBuffer(staging.pool.name, place_of(staging.pool), owner, byte_hours)
    return None


def _error(key: str) -> str:
    note = Note.take(key)
    return note.error if note else ""
