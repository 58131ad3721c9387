"""One run's jobs that wait for a shared pool, or are staged in it and have yet to start."""

from __future__ import annotations

import contextlib
import os
import time
from heapq import heappop, heappush
from itertools import count
from typing import Final

from msgspec import Struct

from jobyard.buffers import upkeep
from jobyard.buffers.folder import Folder, root_of
from jobyard.buffers.ledger_file import LedgerFile
from jobyard.buffers.staging import Note, Staging, Step
from jobyard.control.books import Books
from jobyard.control.buffers.mover import Mover
from jobyard.model.job import LOCAL
from jobyard.model.outcome import Cause
from jobyard.model.pool import Pool
from jobyard.model.pool_ledger import Answer, Entry, Ledger, Phase, Reply, persistent_key
from jobyard.model.records import State
from jobyard.schedule import admission
from jobyard.schedule.task import Task

MOST_TRIES: Final = 3  # of a step whose process dies
_RENEW: Final = 3.0  # seconds between fresh estimates, which also show that the run is alive
_LOOK_ASIDE: Final = 0.5


class Want(Struct, eq=False):
    task: Task
    staging: Staging
    urgency: tuple[float, ...] = ()
    state: Phase = Phase.PENDING
    tries: int = 0
    stuck_since: float = 0.0


class PoolQueue:
    def __init__(self, pool: Pool, books: Books, mover: Mover) -> None:
        self.pool = pool
        self.file = LedgerFile(root_of(pool))
        self.wants: dict[str, Want] = {}  # by job
        self._books, self._scheduler, self._mover = books, books.scheduler, mover
        self._heap: list[tuple[tuple[float, ...], int, Want]] = []
        self._admitted: dict[Want, None] = {}  # staging in, or staged
        self._aside: dict[Want, None] = {}  # the end of other jobs will not help these
        self._posted: Want | None = None  # has a place in the pool's own queue
        self._spent: dict[str, Staging] = {}  # to tear down
        self._again: dict[Task, tuple[tuple[float, ...], int]] = {}
        self._arrivals = count()
        self._renewed = self._next_look = 0.0
        self._behind_held = False  # those set aside wait for a held job's release

    @property
    def is_busy(self) -> bool:
        idle = len(self._aside) if self._behind_held else 0
        return bool(self._spent) or len(self.wants) > idle

    def add(self, want: Want) -> None:
        """One that an earlier run began to stage keeps its space."""
        task = want.task
        urgency = -task.priority, -task.rank, next(self._arrivals)
        want.urgency, want.tries = self._again.pop(task, (urgency, 0))
        self.wants[task.job.id] = want
        if want.state is Phase.PENDING:
            self._push(want)
        else:
            self._admitted[want] = None

    def claim(self, want: Want) -> bool:
        """From now on it cannot be revoked. False if it has been."""
        folder = Folder(self.file.root, key := want.staging.entry.key)
        try:  # a teardown in a full pool cannot tell the ledger
            is_ours = os.path.isdir(folder.data) and self.file.move(
                key, Phase.RUNNING, Phase.STAGED_IN
            )
        except OSError:  # the pool may be full, and giving this up makes room
            is_ours = False
        if not is_ours:
            self.drop(want)
            return False
        folder.mark(precious=True)
        want.state = Phase.RUNNING
        del self._admitted[want]
        return True

    def take_back(self, want: Want) -> None:
        """Its attempt never started."""
        Folder(self.file.root, key := want.staging.entry.key).mark(precious=False)
        with contextlib.suppress(OSError):
            self.file.move(key, Phase.STAGED_IN, Phase.RUNNING)
        want.state, self._admitted[want] = Phase.STAGED_IN, None

    def drop(self, want: Want) -> None:
        del self.wants[want.task.job.id]
        self._aside.pop(want, None)
        self._admitted.pop(want, None)
        if want.state is not Phase.PENDING:
            self.discard(want.staging)
        want.state = Phase.COMPLETE

    def discard(self, staging: Staging) -> None:
        self._mover.stop(staging.entry.key)
        self._spent[staging.entry.key] = Staging(staging.pool, staging.entry)

    def hold_all(self, reason: str) -> None:
        for want in [want for want in self.wants.values() if want.state is not Phase.RUNNING]:
            self._hold(want, reason)
        self._posted = None

    def advance(self) -> None:
        """Raises `OSError` if the ledger cannot be used, and may then be repeated."""
        if self._scheduler.halted:
            for want in [want for want in self.wants.values() if want.state is not Phase.RUNNING]:
                self.drop(want)
        if self._admitted:
            self._follow(self.file.read())
        self._admit()
        for key in [key for key in self._spent if not self._mover.is_moving(key)]:
            Note.take(key)
            self._mover.run(Step.TEARDOWN, self._spent.pop(key))
        if self._scheduler.in_flight or not self._mover.is_idle:
            self._behind_held = False  # that may change, so the run must look once more

    def _push(self, want: Want) -> None:
        heappush(self._heap, (want.urgency, next(self._arrivals), want))

    def _follow(self, ledger: Ledger) -> None:
        for want in list(self._admitted):
            task, key = want.task, want.staging.entry.key
            if task.blockers:  # an input is being made again, and may need this very space
                self.drop(want)
            if task.blockers or self._mover.is_moving(key):
                continue
            note = Note.take(key) if want.state is Phase.STAGING_IN else None
            if (entry := ledger.entries.get(key)) and entry.state is Phase.STAGED_IN:
                if want.state is Phase.STAGING_IN:
                    want.state = Phase.STAGED_IN
                    self._explain(task, "it is staged in")
                    self._scheduler.dispatcher.staged(task)
            elif want.state is Phase.STAGED_IN or (entry and entry.state is Phase.TEARDOWN):
                self._explain(task, "its buffer was revoked for a more urgent job")
                self._requeue(want, 0)
            elif want.tries < (1 if note and note.error else MOST_TRIES):
                self._requeue(want, want.tries)  # its process died, or an earlier run's did
            else:
                self._hold(want, f"stage in failed: {note.error if note else 'its process died'}")
                task.record.cause = Cause.STAGE_IN

    def _requeue(self, want: Want, tries: int) -> None:
        """With a new folder, as the old one may take a while to go."""
        self.drop(want)
        self._scheduler.recall(want.task)
        self._again[want.task] = want.urgency, tries

    def _admit(self) -> None:
        now = time.time()
        if self._aside and now >= self._next_look:
            self._next_look, self._behind_held = now + _LOOK_ASIDE, False
            for want in self._aside:
                self._push(want)
            self._aside.clear()
        obstacles: dict[object, Answer] = {}  # thousands of like jobs need one look at the pool
        while head := self._head():
            entry = head.staging.entry
            kind = entry.size, entry.owner, entry.uses, entry.creates, entry.destroys, entry.hurry
            if not (answer := obstacles.get(kind)):
                answer = self._ask(head, now)
                if answer.final and self._will_be_created(head):
                    answer = Answer(Reply.SPACE, "its buffer is yet to be created", stuck=True)
                if answer.final or answer.stuck:
                    obstacles[kind] = answer
                self._posted = None if answer.reply is Reply.START or kind in obstacles else head
            if answer.reply is not Reply.START and not answer.final and not answer.stuck:
                self._explain(head.task, str(answer))
                return
            heappop(self._heap)
            if answer.reply is Reply.START:
                head.state, self._admitted[head] = Phase.STAGING_IN, None
                head.tries += 1
                self._explain(head.task, "it is staging in")
                self._mover.run(Step.IN, head.staging)
            elif answer.final:
                self._hold(head, f"it {answer}")
            else:
                self._set_aside(head, answer, now)
        if self._posted or (self._admitted and now - self._renewed > _RENEW):
            self._estimate(None, now)
            self.file.update(lambda ledger: self._renew(ledger, None))
            self._posted = None

    def _head(self) -> Want | None:
        """The most urgent, if it is near enough to its start to be staged."""
        heap, pool = self._heap, self.pool
        while heap and ((first := heap[0][-1]).state is not Phase.PENDING or first.task.blockers):
            heappop(heap)
            if first.state is Phase.PENDING:
                self.drop(first)
        if (
            not heap
            or sum(one.state is Phase.STAGING_IN for one in self._admitted) >= pool.transfers
        ):
            return None
        urgency, _, head = heap[0]
        return head if sum(one.urgency < urgency for one in self._admitted) < pool.ahead else None

    def _ask(self, head: Want, now: float) -> Answer:
        entry = head.staging.entry
        if head is not self._posted or now - self._renewed > _RENEW:
            self._estimate(head, now)
        revoked: list[Entry] = []

        def change(ledger: Ledger) -> Answer:
            self._renew(ledger, head)
            room, when = self.file.room(self.pool, ledger), self._renewed
            staged = [one for one in ledger.holders() if one.state is Phase.STAGED_IN]
            answer = admission.admit(ledger, self.pool, entry, room, when, upkeep.is_abandoned)
            revoked[:] = [one for one in staged if one.state is Phase.TEARDOWN and not one.name]
            if answer.stuck:
                self._behind_held |= any(
                    one.state is Phase.STAGE_OUT_FAILED and one.project == entry.project
                    for one in ledger.holders()
                )
            return answer

        answer = self.file.update(change)
        for other in revoked:  # a live run sees to its own
            if upkeep.is_abandoned(other):
                self.discard(Staging(self.pool, other))
        return answer

    def _estimate(self, head: Want | None, now: float) -> None:
        scheduler, self._renewed = self._scheduler, now
        wants = sorted([*self._admitted, *([head] if head else [])], key=lambda one: one.urgency)
        here = [want for want in wants if want.task.site == LOCAL]
        running = [task for task in scheduler.selector.holders if task.site == LOCAL]
        starts = admission.expected_starts(
            [want.task for want in here], running, scheduler.capacity.cores, scheduler.tally, now
        )
        known = dict(zip(here, starts, strict=True))
        for place, want in enumerate(wants):  # another site takes them at once, in this order
            entry = want.staging.entry
            entry.expected = known.get(want, now + (place + 1) / 1000)
            entry.turn = min(entry.turn or entry.expected, entry.expected)

    def _renew(self, ledger: Ledger, head: Want | None) -> None:
        if self._posted and self._posted is not head:
            ledger.withdraw(self._posted.staging.entry.key)
        for want in self._admitted:
            own = want.staging.entry
            if entry := ledger.entries.get(own.key):
                entry.expected, entry.seen = own.expected, self._renewed

    def _set_aside(self, want: Want, answer: Answer, now: float) -> None:
        if not want.stuck_since:
            want.stuck_since = now
            if not self._aside and not self._admitted:
                self._books.notice(f"{want.task.job.id} waits: {answer}.")
        if self._admitted or self._scheduler.in_flight:  # the run may yet do what is missing
            want.stuck_since = now
        if now - want.stuck_since > self.pool.other_timeout:
            self._hold(want, str(answer))
        else:
            self._aside[want] = None
            self._explain(want.task, str(answer))

    def _will_be_created(self, want: Want) -> bool:
        """By a job of this run that is ready too."""
        entries = self.file.read().entries
        missing = {name for name in want.staging.entry.uses if persistent_key(name) not in entries}
        others = (one.staging.entry for one in self.wants.values() if one is not want)
        return bool(missing) and any(new.name in missing for one in others for new in one.creates)

    def _hold(self, want: Want, reason: str) -> None:
        self.drop(want)
        self._scheduler.stop(want.task, State.HELD, reason, by_user=False)

    def _explain(self, task: Task, reason: str) -> None:
        if task.record.reason != reason:
            task.record.reason = reason
            self._books.store.jobs[task.record.row] = task.record
