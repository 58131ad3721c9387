"""One run's jobs that wait for a shared pool, or are staged in it and have yet to start."""

from __future__ import annotations

import contextlib
import os
import time
from heapq import heappop, heappush
from itertools import count
from typing import Final

from msgspec import Struct

from jobyard.buffers.context import BufferContext
from jobyard.buffers.staging_worker import StagingWorker
from jobyard.model.job import LOCAL
from jobyard.model.outcome import Cause
from jobyard.model.pool import Pool
from jobyard.model.pool_ledger import (
    Answer,
    BufferPhase,
    Entry,
    Ledger,
    SpaceAnswer,
    persistent_key,
)
from jobyard.model.records import State
from jobyard.pools import upkeep
from jobyard.pools.folder import Folder, root_of
from jobyard.pools.ledger_file import LedgerFile
from jobyard.pools.staging import Note, Staging, Step
from jobyard.pools.terms import under_its_terms
from jobyard.schedule import admission
from jobyard.schedule.task import Task

MOST_TRIES: Final = 3  # of a step whose process dies
_RENEW: Final = 3.0  # seconds between fresh estimates, which also show that the run is alive
_LOOK_ASIDE: Final = 0.5  # seconds between new tries of the jobs that are set aside


class QueuedJob(Struct, eq=False):
    """A job and its buffer, from the request for space until the job's stage-out."""

    task: Task
    staging: Staging
    urgency: tuple[float, ...] = ()
    state: BufferPhase = BufferPhase.PENDING
    tries: int = 0
    stuck_since: float = 0.0


class PoolQueue:
    def __init__(self, pool: Pool, context: BufferContext, worker: StagingWorker) -> None:
        self.pool = pool
        self.file = LedgerFile(root_of(pool))
        self.jobs: dict[str, QueuedJob] = {}  # by id
        self._context, self._scheduler, self._worker = context, context.scheduler, worker
        self._heap: list[tuple[tuple[float, ...], int, QueuedJob]] = []
        self._admitted: dict[QueuedJob, None] = {}  # staging in, or staged
        self._aside: dict[QueuedJob, None] = {}  # the end of other jobs will not help these
        self._in_ledger: QueuedJob | None = None  # has a place in the pool's own queue
        self._spent: dict[str, Staging] = {}  # to tear down
        self._again: dict[Task, tuple[tuple[float, ...], int]] = {}
        self._arrivals = count()
        self._renewed = self._next_look = 0.0
        self._behind_held = False  # those set aside wait for a held job's release

    @property
    def is_busy(self) -> bool:
        idle = len(self._aside) if self._behind_held else 0
        return bool(self._spent) or len(self.jobs) > idle

    def add(self, queued: QueuedJob) -> None:
        """Queue a job for space. One that an earlier run began to stage keeps the space it has."""
        task = queued.task
        urgency = -task.priority, -task.rank, next(self._arrivals)
        queued.urgency, queued.tries = self._again.pop(task, (urgency, 0))
        self.jobs[task.job.id] = queued
        if queued.state is BufferPhase.PENDING:
            self._push(queued)
        else:
            self._admitted[queued] = None

    def claim(self, queued: QueuedJob) -> bool:
        """Mark a buffer as running, after which it cannot be revoked. False if it has been."""
        folder = Folder(self.file.root, key := queued.staging.entry.key)
        try:  # a teardown in a full pool cannot tell the ledger
            is_ours = os.path.isdir(folder.data) and self.file.move(
                key, BufferPhase.RUNNING, BufferPhase.STAGED_IN
            )
        except OSError:  # the pool may be full, and giving this up makes room
            is_ours = False
        if not is_ours:
            self.drop(queued)
            return False
        folder.mark(precious=True)
        queued.state = BufferPhase.RUNNING
        del self._admitted[queued]
        return True

    def take_back(self, queued: QueuedJob) -> None:
        """Mark a buffer as staged again, because its attempt never started."""
        Folder(self.file.root, key := queued.staging.entry.key).mark(precious=False)
        with contextlib.suppress(OSError):
            self.file.move(key, BufferPhase.STAGED_IN, BufferPhase.RUNNING)
        queued.state, self._admitted[queued] = BufferPhase.STAGED_IN, None

    def drop(self, queued: QueuedJob) -> None:
        del self.jobs[queued.task.job.id]
        self._aside.pop(queued, None)
        self._admitted.pop(queued, None)
        if queued.state is not BufferPhase.PENDING:
            self.discard(queued.staging)
        queued.state = BufferPhase.COMPLETE

    def discard(self, staging: Staging) -> None:
        self._worker.stop(staging.entry.key)
        self._spent[staging.entry.key] = Staging(staging.pool, staging.entry)

    def hold_all(self, reason: str) -> None:
        for queued in self._unstarted():
            self._hold(queued, reason)
        self._in_ledger = None

    def advance(self) -> None:
        """Follow stage-ins, admit jobs and start teardowns. Repeat it after an `OSError`."""
        if self._scheduler.halted:
            for queued in self._unstarted():
                self.drop(queued)
        if self._admitted:
            self._follow(self.file.read())
        self._admit()
        for key in [key for key in self._spent if not self._worker.has_step(key)]:
            Note.take(key)
            self._worker.run(Step.TEARDOWN, self._spent.pop(key))
        if self._scheduler.in_flight or not self._worker.is_idle:
            self._behind_held = False  # that may change, so the run must look once more

    def _unstarted(self) -> list[QueuedJob]:
        return [one for one in self.jobs.values() if one.state is not BufferPhase.RUNNING]

    def _push(self, queued: QueuedJob) -> None:
        heappush(self._heap, (queued.urgency, next(self._arrivals), queued))

    def _follow(self, ledger: Ledger) -> None:
        for queued in list(self._admitted):
            task, key = queued.task, queued.staging.entry.key
            if task.blockers:  # an input is being made again, and may need this very space
                self.drop(queued)
            if task.blockers or self._worker.has_step(key):
                continue
            note = Note.take(key) if queued.state is BufferPhase.STAGING_IN else None
            booked = entry.state if (entry := ledger.entries.get(key)) else None
            if booked is BufferPhase.STAGED_IN:
                if queued.state is BufferPhase.STAGING_IN:
                    queued.state = BufferPhase.STAGED_IN
                    self._explain(task, "it is staged in")
                    self._scheduler.staged(task)
            elif queued.state is BufferPhase.STAGED_IN or booked is BufferPhase.TEARDOWN:
                self._explain(task, "its buffer was revoked for a more urgent job")
                self._requeue(queued, 0)
            elif queued.tries < (1 if note and note.error else MOST_TRIES):
                self._requeue(queued, queued.tries)  # its process died, or an earlier run's did
            else:
                self._hold(queued, f"stage in failed: {note.error if note else 'its process died'}")
                self._context.records.change(task.record, cause=Cause.STAGE_IN)

    def _requeue(self, queued: QueuedJob, tries: int) -> None:
        """Queue a job again, with a new folder, as the old one may take a while to go."""
        self.drop(queued)
        self._scheduler.recall(queued.task)
        self._again[queued.task] = queued.urgency, tries

    def _admit(self) -> None:
        now = time.time()
        if self._aside and now >= self._next_look:
            self._next_look, self._behind_held = now + _LOOK_ASIDE, False
            for queued in self._aside:
                self._push(queued)
            self._aside.clear()
        obstacles: dict[object, Answer] = {}  # thousands of like jobs need one look at the pool
        while head := self._head():
            entry = head.staging.entry
            kind = entry.size, entry.owner, entry.uses, entry.creates, entry.destroys, entry.hurry
            if not (answer := obstacles.get(kind)):
                answer = self._ask(head, now)
                if answer.final and self._will_be_created(head):
                    why = "its buffer is yet to be created"
                    answer = Answer(SpaceAnswer.SPACE, why, stuck=True)
                if answer.final or answer.stuck:
                    obstacles[kind] = answer
                is_settled = answer.reply is SpaceAnswer.START or kind in obstacles
                self._in_ledger = None if is_settled else head
            if answer.reply is not SpaceAnswer.START and not answer.final and not answer.stuck:
                self._explain(head.task, str(answer))
                return
            heappop(self._heap)
            if answer.reply is SpaceAnswer.START:
                head.state, self._admitted[head] = BufferPhase.STAGING_IN, None
                head.tries += 1
                self._explain(head.task, "it is staging in")
                self._worker.run(Step.IN, head.staging)
            elif answer.final:
                self._hold(head, f"it {answer}")
            else:
                self._set_aside(head, answer, now)
        if self._in_ledger or (self._admitted and now - self._renewed > _RENEW):
            self._estimate(None, now)
            self.file.update(lambda ledger: self._renew(ledger, None))
            self._in_ledger = None

    def _head(self) -> QueuedJob | None:
        """Find the most urgent job that waits, if it is near enough to its start to be staged."""
        heap, pool = self._heap, self.pool
        while heap and (
            (first := heap[0][-1]).state is not BufferPhase.PENDING or first.task.blockers
        ):
            heappop(heap)
            if first.state is BufferPhase.PENDING:
                self.drop(first)
        copying = sum(one.state is BufferPhase.STAGING_IN for one in self._admitted)
        if not heap or copying >= pool.transfers:
            return None
        urgency, _, head = heap[0]
        return head if sum(one.urgency < urgency for one in self._admitted) < pool.ahead else None

    def _ask(self, head: QueuedJob, now: float) -> Answer:
        entry = head.staging.entry
        if head is not self._in_ledger or now - self._renewed > _RENEW:
            self._estimate(head, now)
        revoked: list[Entry] = []

        def change(ledger: Ledger) -> Answer:
            self._renew(ledger, head)
            pool = under_its_terms(self.pool, ledger)
            room, when = self.file.room(pool, ledger), self._renewed
            staged = [one for one in ledger.holders() if one.state is BufferPhase.STAGED_IN]
            answer = admission.admit(ledger, pool, entry, room, when, upkeep.is_abandoned)
            revoked[:] = [
                one for one in staged if one.state is BufferPhase.TEARDOWN and not one.name
            ]
            if answer.stuck:
                self._behind_held |= any(
                    one.state is BufferPhase.STAGE_OUT_FAILED and one.project == entry.project
                    for one in ledger.holders()
                )
            return answer

        answer = self.file.update(change)
        for other in revoked:  # a live run sees to its own
            if upkeep.is_abandoned(other):
                self.discard(Staging(self.pool, other))
        return answer

    def _estimate(self, head: QueuedJob | None, now: float) -> None:
        scheduler, self._renewed = self._scheduler, now
        jobs = sorted([*self._admitted, *([head] if head else [])], key=lambda one: one.urgency)
        here = [queued for queued in jobs if queued.task.site == LOCAL]
        tasks, running = [queued.task for queued in here], scheduler.running_on(LOCAL)
        cores = scheduler.capacity.cores
        starts = admission.expected_starts(tasks, running, cores, scheduler.tally, now)
        known = dict(zip(here, starts, strict=True))
        for place, queued in enumerate(jobs):  # another site takes them at once, in this order
            entry = queued.staging.entry
            entry.expected = known.get(queued, now + (place + 1) / 1000)
            entry.turn = min(entry.turn or entry.expected, entry.expected)

    def _renew(self, ledger: Ledger, head: QueuedJob | None) -> None:
        if self._in_ledger and self._in_ledger is not head:
            ledger.withdraw(self._in_ledger.staging.entry.key)
        for queued in self._admitted:
            own = queued.staging.entry
            if entry := ledger.entries.get(own.key):
                entry.expected, entry.seen = own.expected, self._renewed

    def _set_aside(self, queued: QueuedJob, answer: Answer, now: float) -> None:
        if not queued.stuck_since:
            queued.stuck_since = now
            if not self._aside and not self._admitted:
                self._context.notice(f"{queued.task.job.id} waits: {answer}.")
        if self._admitted or self._scheduler.in_flight:  # the run may yet do what is missing
            queued.stuck_since = now
        if now - queued.stuck_since > self.pool.other_timeout:
            self._hold(queued, str(answer))
        else:
            self._aside[queued] = None
            self._explain(queued.task, str(answer))

    def _will_be_created(self, queued: QueuedJob) -> bool:
        """Whether another ready job of this run creates a persistent buffer that this one lacks."""
        entries, used = self.file.read().entries, queued.staging.entry.uses
        missing = {name for name in used if persistent_key(name) not in entries}
        others = (one.staging.entry for one in self.jobs.values() if one is not queued)
        return bool(missing) and any(new.name in missing for one in others for new in one.creates)

    def _hold(self, queued: QueuedJob, reason: str) -> None:
        self.drop(queued)
        self._scheduler.stop(queued.task, State.HELD, reason, by_user=False)

    def _explain(self, task: Task, reason: str) -> None:
        if task.record.reason != reason:
            self._context.records.change(task.record, reason=reason)
