"""Copy an attempt's results out of its buffer, before the attempt is allowed to end."""

from __future__ import annotations

import os
from collections import Counter

from msgspec import structs

from jobyard.buffers.context import BufferContext
from jobyard.buffers.pool_queue import MOST_TRIES
from jobyard.buffers.staging_worker import StagingWorker
from jobyard.model.layout import ASIDE, Spool
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.pool import Pool
from jobyard.model.pool_ledger import Entry, overrun_words
from jobyard.model.records import Attempt, State
from jobyard.pools.folder import Folder, root_of
from jobyard.pools.ledger_file import LedgerFile
from jobyard.pools.staging import Note, Staging, Step
from jobyard.schedule.exit_policy import Verdict
from jobyard.schedule.task import Task

_MOST_REPORTED = 10


class StageOut:
    def __init__(self, context: BufferContext, worker: StagingWorker) -> None:
        self._context = context
        self._worker = worker
        self._stagings: dict[int, Staging] = {}  # by token
        self._tries: Counter[int] = Counter()
        self._stopped: set[int] = set()
        self._overrun: set[str] = set()  # the keys of the buffers that have been reported

    def verdict(
        self,
        attempt: Attempt,
        task: Task,
        outcome: Outcome,
        verdict: Verdict,
        ran: dict[int, Outcome],
    ) -> Verdict | None:
        """Take the stage-out a step further. Returns the final verdict, or None until it is over.

        If results stay in the buffer, `outcome` is changed to say so, and the command's own is
        kept in `ran`.
        """
        token = attempt.order.token
        if (staging := self._stagings.get(token)) is None:
            staging = self._stagings[token] = Staging.unpack(attempt.order.transfers.buffer)
            self.report_overrun(staging.pool, staging.entry, outcome.peak_scratch)
        if staging.repeats and outcome.cause is Cause.SUCCESS:
            verdict = Verdict(State.DONE)  # the exit policy has had its say
        never_began = staging.repeats and verdict.state is not State.DONE
        if staging.pool.node_local or never_began or token in ran:
            settled: Verdict | None = self._as_reported(
                attempt, staging, task, outcome, verdict, ran.get(token)
            )
        else:
            own = structs.replace(outcome)
            settled = self._from_shared(attempt, staging, task, outcome, verdict)
            if outcome != own:
                ran[token] = own
        if settled:
            del self._stagings[token]
            self._tries.pop(token, None)
            if settled.state is State.DONE:
                self._context.records.change(task.record, undelivered=b"")
        return settled

    def report_overrun(self, pool: Pool, entry: Entry, used: int) -> None:
        """Say that a job has outgrown its buffer, once for each of a run's first few."""
        if used <= entry.size or entry.key in self._overrun or len(self._overrun) > _MOST_REPORTED:
            return
        self._overrun.add(entry.key)
        is_last = len(self._overrun) > _MOST_REPORTED
        self._context.notice(
            f"{entry.job} needs more scratch: {overrun_words(used, entry.size)} in the "
            f"pool {pool.name}.{' `jobyard history --json` has any more.' * is_last}"
        )

    def _as_reported(
        self,
        attempt: Attempt,
        staging: Staging,
        task: Task,
        outcome: Outcome,
        verdict: Verdict,
        ran: Outcome | None,
    ) -> Verdict:
        """Decide the verdict where the job's worker, or an earlier controller, staged out."""
        Note.take(staging.entry.key)
        if staging.repeats:
            has_gone = outcome.cause is Cause.STAGE_IN
            self._context.records.change(
                task.record, undelivered=b"" if has_gone else attempt.order.transfers.buffer
            )
        elif ran and outcome.cause not in (ran.cause, Cause.OUT_OF_MEMORY, Cause.MISSING_OUTPUT):
            if (earned := self._context.scheduler.judge(task, ran)).state is not State.DONE:
                return earned
            staging.node = attempt.node or ""
            self._keep(staging, task)
        return verdict

    def _from_shared(
        self, attempt: Attempt, staging: Staging, task: Task, outcome: Outcome, verdict: Verdict
    ) -> Verdict | None:
        token, key, record = attempt.order.token, staging.entry.key, task.record
        done, root = verdict.state is State.DONE, root_of(staging.pool)
        if self._worker.has_step(key):
            if done and record.intent and token not in self._stopped:
                self._stopped.add(token)
                self._worker.stop(key)
            return None
        note = Note.take(key)
        error = note.error if note else ""
        if not os.path.isdir(LedgerFile(root).folder):
            error = f"the pool {root} is not there"
        elif not Folder(root, key).is_precious:
            if error:
                self._context.notice(f"{task.job.id}: {note}.")
            return verdict
        elif self._tries[token] < (1 if error else MOST_TRIES) and not (done and record.intent):
            self._order(attempt, staging, done)
            if not record.intent:
                self._context.records.change(record, reason="it is staging out")
            return None
        if not done:
            self._worker.run(Step.TEARDOWN, staging)
            return verdict
        self._keep(staging, task)
        outcome.cause, outcome.detail = Cause.STAGE_OUT, error or "it was cut off"
        return self._context.scheduler.judge(task, outcome)

    def _order(self, attempt: Attempt, staging: Staging, done: bool) -> None:
        self._tries[attempt.order.token] += 1
        if not staging.repeats:
            staging.failed, staging.delivers = not done, done
        staging.journal = Spool(attempt.allocation).journal
        staging.aside = f"{ASIDE}/{attempt.order.token}"
        elsewhere = attempt.node != os.uname().nodename
        staging.patience = self._context.output_wait if elsewhere else 0.0
        self._worker.run(Step.OUT, staging)

    def _keep(self, staging: Staging, task: Task) -> None:
        staging.repeats = staging.delivers = True
        staging.failed, staging.run = False, self._context.store.run_number
        self._context.records.change(task.record, undelivered=staging.pack())
