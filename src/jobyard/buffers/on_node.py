"""The course of an attempt whose buffer is on its own node, as its worker follows it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator

from msgspec import structs

from jobyard.buffers.folder import Folder, root_of
from jobyard.buffers.staging import SCRATCH_VARIABLES, Note, Staging, Step
from jobyard.model.layout import ASIDE
from jobyard.model.messages import Order, Ran
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.pool_ledger import Phase
from jobyard.worker.identity import node_name
from jobyard.worker.mailbox import Writer

# Gives each process to start, and is sent its outcome. Then the attempt's, and any teardown.
Course = Generator[Order, Outcome, tuple[Outcome, Order | None]]

_BY_ITSELF = (Cause.EXIT_CODE, Cause.SIGNAL)


def course(order: Order, journal: Writer, flush: Callable[[], object]) -> Course:
    staging = Staging.unpack(order.staging)
    key = staging.entry.key
    teardown = staging.order(Step.TEARDOWN, -order.token)  # no attempt has that token
    ran = Outcome(Cause.SUCCESS, 0)
    if not staging.repeats:
        staged = yield staging.order(Step.IN, order.token)
        if staged.cause is not Cause.SUCCESS:
            return _failure(staged, Cause.STAGE_IN, key), teardown
        Note.take(key)
        folder = Folder(root_of(staging.pool), key)
        paths = dict.fromkeys(SCRATCH_VARIABLES, folder.data)
        ran = yield structs.replace(order, environment={**order.environment, **paths})
        staging.failed = ran.cause is not Cause.SUCCESS
        excused = ran.cause is Cause.EXIT_CODE and ran.exit_code in staging.success_codes
        staging.delivers = not staging.failed or excused or order.contested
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
    if copied.cause is not Cause.SUCCESS and staging.delivers:
        failure = _failure(copied, Cause.STAGE_OUT, key)
        return structs.replace(ran, cause=failure.cause, detail=failure.detail), None
    if (note := Note.take(key)) and note.state is Phase.STAGE_OUT_FAILED:
        ran.detail = "; ".join(filter(None, (ran.detail, str(note))))
    return ran, teardown


def _failure(step: Outcome, cause: Cause, key: str) -> Outcome:
    """A step that the worker stopped keeps the worker's reason."""
    note = Note.take(key)
    if step.cause not in _BY_ITSELF:
        return step
    return Outcome(cause, detail=note.error if note and note.error else str(step), wall=step.wall)
