"""See an attempt's results out of its buffer, before the attempt is allowed to end."""

from __future__ import annotations

import os
from collections import Counter

from msgspec import structs

from jobyard.buffers.folder import Folder, root_of
from jobyard.buffers.ledger_file import LedgerFile
from jobyard.buffers.staging import Note, Staging, Step
from jobyard.control.books import Books
from jobyard.control.buffers.mover import Mover
from jobyard.control.buffers.pool_queue import MOST_TRIES
from jobyard.model.layout import ASIDE, Spool
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import Attempt, State
from jobyard.schedule.exit_policy import Verdict
from jobyard.schedule.task import Task


class StageOut:
    def __init__(self, books: Books, mover: Mover) -> None:
        self._books = books
        self._mover = mover
        self._stagings: dict[int, Staging] = {}  # by token
        self._tries: Counter[int] = Counter()
        self._stopped: set[int] = set()

    def verdict(
        self, attempt: Attempt, task: Task, outcome: Outcome, verdict: Verdict
    ) -> Verdict | None:
        """None while it takes. Results that stay in the buffer change `outcome` to say so."""
        token = attempt.order.token
        if (staging := self._stagings.get(token)) is None:
            staging = self._stagings[token] = Staging.unpack(attempt.order.staging)
        if staging.repeats and outcome.cause is Cause.SUCCESS:
            verdict = Verdict(State.DONE)  # the exit policy has had its say
        never_began = staging.repeats and verdict.state is not State.DONE
        if staging.pool.node_local or never_began or token in self._books.ran:
            settled: Verdict | None = self._as_reported(attempt, staging, task, outcome, verdict)
        else:
            settled = self._from_shared(attempt, staging, task, outcome, verdict)
        if settled:
            del self._stagings[token]
            self._tries.pop(token, None)
            if settled.state is State.DONE:
                task.record.undelivered = b""
        return settled

    def _as_reported(
        self, attempt: Attempt, staging: Staging, task: Task, outcome: Outcome, verdict: Verdict
    ) -> Verdict:
        """The worker, or an earlier controller, has done all that could be done."""
        ran = self._books.ran.get(attempt.order.token)
        Note.take(staging.entry.key)
        if staging.repeats:
            has_gone = outcome.cause is Cause.STAGE_IN
            task.record.undelivered = b"" if has_gone else attempt.order.staging
        elif ran and outcome.cause not in (ran.cause, Cause.OUT_OF_MEMORY, Cause.MISSING_OUTPUT):
            if (earned := self._books.scheduler.judge(task, ran)).state is not State.DONE:
                return earned
            staging.node = attempt.node or ""
            self._keep(staging, task)
        return verdict

    def _from_shared(
        self, attempt: Attempt, staging: Staging, task: Task, outcome: Outcome, verdict: Verdict
    ) -> Verdict | None:
        token, key, record = attempt.order.token, staging.entry.key, task.record
        done, root = verdict.state is State.DONE, root_of(staging.pool)
        if self._mover.is_moving(key):
            if done and record.intent and token not in self._stopped:
                self._stopped.add(token)
                self._mover.stop(key)
            return None
        note = Note.take(key)
        error = note.error if note else ""
        if not os.path.isdir(LedgerFile(root).folder):
            error = f"the pool {root} is not there"
        elif not Folder(root, key).is_precious:
            if error:
                self._books.notice(f"{task.job.id}: {note}.")
            return verdict
        elif self._tries[token] < (1 if error else MOST_TRIES) and not (done and record.intent):
            self._order(attempt, staging, done)
            if not record.intent:
                record.reason = "it is staging out"
                self._books.store.jobs[record.row] = record
            return None
        if not done:
            self._mover.run(Step.TEARDOWN, staging)
            return verdict
        self._keep(staging, task)
        self._books.ran[token] = structs.replace(outcome)
        outcome.cause, outcome.detail = Cause.STAGE_OUT, error or "it was cut off"
        return self._books.scheduler.judge(task, outcome)

    def _order(self, attempt: Attempt, staging: Staging, done: bool) -> None:
        self._tries[attempt.order.token] += 1
        if not staging.repeats:
            staging.failed, staging.delivers = not done, done
        staging.journal = Spool(attempt.allocation).journal
        staging.aside = f"{ASIDE}/{attempt.order.token}"
        elsewhere = attempt.node != os.uname().nodename
        staging.patience = self._books.settlement.output_wait if elsewhere else 0.0
        self._mover.run(Step.OUT, staging)

    def _keep(self, staging: Staging, task: Task) -> None:
        staging.repeats = staging.delivers = True
        staging.failed, staging.run = False, self._books.run
        task.record.undelivered = staging.pack()
