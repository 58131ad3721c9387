"""Manage a run's buffers. No job is offered cores until its shared buffer is staged."""

from __future__ import annotations

import contextlib
import os
import time
from hashlib import sha256
from typing import Literal

import msgspec
from msgspec import structs

from jobyard.buffers import buffer_layout
from jobyard.buffers.buffer_layout import BufferPaths
from jobyard.buffers.context import BufferContext
from jobyard.buffers.pool_queue import PoolQueue, QueuedJob
from jobyard.buffers.stage_out import StageOut
from jobyard.buffers.staging_worker import StagingWorker
from jobyard.model.buffer import BufferRequest
from jobyard.model.errors import JobyardError
from jobyard.model.job import LOCAL
from jobyard.model.layout import BUFFERS
from jobyard.model.outcome import Outcome
from jobyard.model.pool import Pool
from jobyard.model.pool_ledger import BufferPhase, Entry, Ledger, Owner, refusal_by
from jobyard.model.records import IN_FLIGHT, Attempt, State
from jobyard.model.resources import Pin, Resources
from jobyard.plan.inventory import Inventory
from jobyard.plan.staleness import FORCED
from jobyard.pools.folder import Folder, root_of
from jobyard.pools.staging import Note, Staging, Step
from jobyard.pools.terms import pools_in_force
from jobyard.schedule.exit_policy import Verdict
from jobyard.schedule.task import Moved, Task
from jobyard.store.state_folder import stored_id
from jobyard.system.process_id import this_process, this_user

_ADOPTED = (BufferPhase.STAGING_IN, BufferPhase.STAGED_IN)
_DELIVERING = (BufferPhase.STAGING_OUT, BufferPhase.STAGE_OUT_FAILED)
_FREEING_INTERVAL = 3.0
_MOST_SHARED = 32  # inputs of one job, as each has an entry in the ledger
_LASTING_ERRORS = (PermissionError, NotADirectoryError, FileNotFoundError, FileExistsError)


class BufferManager:
    def __init__(self, context: BufferContext) -> None:
        self._context, self._scheduler = context, context.scheduler
        self._worker = StagingWorker(context.store.lease_number)
        self._stage_out = StageOut(context, self._worker)
        self._pools: dict[str, Pool] | None = None
        self._queues: dict[str, PoolQueue] = {}
        self._queue_of: dict[str, PoolQueue] = {}  # by job
        self._ready: dict[str, Staging] = {}  # by job, for those that need no admission here
        self._left: dict[str, tuple[PoolQueue, Entry]] = {}  # by job, staged by an earlier run
        self._sites: dict[Task, str] = {}  # of jobs that are here only to repeat a copy
        self._next_sweep: dict[str, float] = {}
        self._next_freeing: dict[str, float] = {}
        self._process = this_process()
        # Neither a new state folder nor a copy of this one may adopt its buffers.
        self._project = f"{stored_id(f'{BUFFERS}/id')} {os.getcwd()}"
        self._trouble: dict[str, float] = {}  # since when a pool's ledger has been failing

    @property
    def is_busy(self) -> bool:
        return not self._worker.is_idle or any(queue.is_busy for queue in self._queues.values())

    def stage(
        self,
        task: Task,
        inventory: Inventory,
        input_size: int,
        site_options: object,
        *,
        shares_files: bool,
    ) -> None:
        """Answer the scheduler's `Stage`, now or once the job's buffer is staged."""
        job, scheduler = task.job, self._scheduler
        if not task.ticket:  # it has been held up since
            return
        if queued := self._queued_job(job.id):
            if queued.state is BufferPhase.STAGED_IN:
                scheduler.staged(task)
            return
        try:
            request = not task.record.undelivered and job.rule.buffer_for(job, input_size)
            if request and not shares_files:
                problem = f"a buffer needs the nodes of '{task.site}' to see this folder"
                raise JobyardError(problem, "Leave it out, or run the job elsewhere.")
            staging = self._staging(task, inventory, request, site_options) if request else None
        except JobyardError as error:
            scheduler.refuse(task, str(error))
            return
        if staging is None:
            scheduler.staged(task)
        elif not staging.pool.node_local:
            self._enqueue(task, staging)
        elif refusal := refusal_by(staging.pool, staging.entry):
            scheduler.stop(task, State.HELD, f"it {refusal}", by_user=False)
        else:
            self._ready[job.id] = staging
            scheduler.staged(task)

    def repeats_copy(self, task: Task, inventory: Inventory) -> bool:
        """Make a job ready just to copy out its last attempt's results. False if they are stale."""
        staging, work = Staging.unpack(task.record.undelivered), _work(task, inventory)
        task.site = self._sites.pop(task, task.site)
        self._ready.pop(task.job.id, None)
        pool, key = staging.pool, staging.entry.key
        stale = staging.entry.work != work or (
            task.reason == FORCED and staging.run < self._context.store.run_number
        )
        if not stale and (user := staging.entry.owner.user) != this_user():
            why = f"its results are still in a buffer of {user}, whose run must copy them out"
            self._scheduler.stop(task, State.HELD, why, by_user=False)
            return True
        root = "" if pool.node_local else root_of(pool)
        if stale or (os.path.isdir(root) and not Folder(root, key).is_precious):
            self._context.records.change(task.record, undelivered=b"")
            if not pool.node_local and staging.entry.owner.user == this_user():
                self._queue(pool).discard(staging)
            return False
        today = self._open_pools().get(pool.name)  # its commands or timeouts may have been mended
        if today and (today.path, today.node_local) == (pool.path, pool.node_local):
            staging.pool = today
        size = inventory.input_size(task.job)
        if task.job.rule.buffer and (request := task.job.rule.buffer_for(task.job, size)):
            anew = buffer_layout.staging_for(task.job, request, pool, staging.entry)
            staging.stage_out = anew.stage_out  # and so may its destinations
        self._ready[task.job.id], resources = staging, Resources()
        if not pool.node_local:
            self._sites[task], task.site = task.site, LOCAL
        elif task.site != LOCAL:
            resources = Resources(time=task.resources.time, pin=Pin(staging.node))
            self._context.records.change(task.record, outgrew=True)  # a pilot may be on any node
        self._scheduler.ready(task, lambda _: resources, 0, 0)
        return True

    def claim(self, task: Task, inventory: Inventory) -> BufferPaths | Literal[False] | None:
        """Take the buffer, if any, of a job that is about to start. False if it has lost it."""
        if staging := self._ready.pop(task.job.id, None):
            if not staging.repeats:
                staging.entry.work = _work(task, inventory)
                staging.shared = _shared_inputs(task, staging, inventory)
            elif staging.entry.work != _work(task, inventory):
                return False
            return buffer_layout.paths_for(task.job, staging)
        if not (queued := self._queued_job(task.job.id)):
            return None
        queue = self._queue_of[task.job.id]
        if queued.staging.entry.work != _work(task, inventory):
            queue.drop(queued)  # an input has changed since it was copied
            return False
        return queue.claim(queued) and buffer_layout.paths_for(task.job, queued.staging)

    def stage_out(
        self,
        attempt: Attempt,
        task: Task,
        outcome: Outcome,
        verdict: Verdict,
        ran: dict[int, Outcome],
    ) -> Verdict | None:
        """Take an attempt's stage-out a step further; see `StageOut.verdict`."""
        if (queued := self._queued_job(task.job.id)) and queued.state is BufferPhase.RUNNING:
            del self._queue_of.pop(task.job.id).jobs[task.job.id]
        return self._stage_out.verdict(attempt, task, outcome, verdict, ran)

    def moved(self, move: Moved) -> None:
        queued = self._queued_job(name := move.task.job.id)
        if not queued or move.state in IN_FLIGHT or move.state is move.previous:
            return
        if move.state is not State.WAITING:
            self._queue_of.pop(name).drop(queued)
        elif queued.state is BufferPhase.RUNNING:
            self._queue_of[name].take_back(queued)

    def collect(self) -> None:
        self._worker.collect()

    def advance(self, *, has_asked_for_all: bool) -> None:
        """Admit, stage and sweep. Once every ready job has asked, unclaimed buffers are freed."""
        if has_asked_for_all:
            self._open_pools()
            for queue, entry in self._left.values():
                queue.discard(Staging(queue.pool, entry))
            self._left.clear()
        for name, queue in self._queues.items():
            now = time.monotonic()
            try:
                if now >= self._next_freeing.get(name, 0):
                    self._next_freeing[name] = now + _FREEING_INTERVAL
                    self._free_unused(queue)
                queue.advance()
                self._trouble.pop(name, None)
            except (OSError, JobyardError) as error:
                self._failed(queue, error, now)
            key = f"sweep-{name}"
            if now >= self._next_sweep.get(name, 0) and not self._worker.has_step(key):
                self._next_sweep[name] = now + queue.pool.sweep_interval
                self._worker.run(Step.SWEEP, Staging(queue.pool, Entry(key, 0, Owner(""))))
            if not self._worker.has_step(key) and (note := Note.take(key)):
                self._context.notice(f"In the pool {name}: {note.error}.")

    def send(self) -> None:
        self._worker.send()

    def close(self) -> None:
        self._worker.close()

    def _queued_job(self, job: str) -> QueuedJob | None:
        return queue.jobs.get(job) if (queue := self._queue_of.get(job)) else None

    def _staging(
        self, task: Task, inventory: Inventory, request: BufferRequest, site_options: object
    ) -> Staging:
        job = task.job
        pool = buffer_layout.pool_for(self._open_pools(), request)
        owner = buffer_layout.owner_for(request, pool, site_options)
        entry = buffer_layout.entry_for(job, request, pool, task.resources, owner)
        entry.project, entry.work = self._project, _work(task, inventory)
        entry.process = "" if pool.node_local else self._process
        left = self._left.get(job.id)
        if left and left[0].pool.name == pool.name and _is_same(left[1], entry):
            entry = self._left.pop(job.id)[1]
        staging = buffer_layout.staging_for(job, request, pool, entry)
        staging.success_codes = task.policy.success_codes
        return staging

    def _enqueue(self, task: Task, staging: Staging) -> None:
        queue = self._queue_of[task.job.id] = self._queue(staging.pool)
        adopted = staging.entry.state in _ADOPTED
        state = BufferPhase.STAGING_IN if adopted else BufferPhase.PENDING
        queue.add(QueuedJob(task, staging, state=state))

    def _open_pools(self) -> dict[str, Pool]:
        if self._pools is None:
            self._pools = pools_in_force(self._context.notice)
            for pool in self._pools.values():
                with contextlib.suppress(JobyardError, OSError):
                    if not pool.node_local and os.path.isdir(root_of(pool)):
                        self._queue(pool)
        return self._pools

    def _queue(self, pool: Pool) -> PoolQueue:
        if (queue := self._queues.get(pool.name)) is None:
            queue = self._queues[pool.name] = PoolQueue(pool, self._context, self._worker)
            with contextlib.suppress(OSError):
                self._adopt(queue)
        return queue

    def _adopt(self, queue: PoolQueue) -> None:
        """Take over what earlier runs in this folder left in the pool."""

        def change(ledger: Ledger) -> list[Entry]:
            here = (one for one in ledger.entries.values() if one.project == self._project)
            ours = [one for one in here if one.owner.user == this_user()]
            for entry in ours:
                entry.process = self._process
                ledger.withdraw(entry.key)
            return [structs.replace(one) for one in ours if one.state is not BufferPhase.PENDING]

        for entry in queue.file.update(change):
            if self._is_in_use(queue, entry):
                continue
            if entry.state in _ADOPTED and entry.job not in self._left:
                self._left[entry.job] = queue, entry
            else:
                queue.discard(Staging(queue.pool, entry))

    def _free_unused(self, queue: PoolQueue) -> None:
        """Free the buffers of attempts that never started, and those whose teardown never did."""
        for entry in queue.file.read().holders():
            is_ours = entry.process == self._process and not entry.name
            if is_ours:
                self._stage_out.report_overrun(queue.pool, entry, entry.used)
            if entry.state is BufferPhase.TEARDOWN_FAILED or self._worker.has_step(entry.key):
                continue
            if is_ours and not self._is_in_use(queue, entry):
                queue.discard(Staging(queue.pool, entry))

    def _is_in_use(self, queue: PoolQueue, entry: Entry) -> bool:
        if entry.state in _DELIVERING and Folder(queue.file.root, entry.key).is_precious:
            return True
        keys = [left[1].key] if (left := self._left.get(entry.job)) else []
        if queued := queue.jobs.get(entry.job):
            keys.append(queued.staging.entry.key)
        if record := self._context.records.get(entry.job):
            attempt = self._context.open_attempts.get(record.token)
            packed = record.undelivered, attempt.order.transfers.buffer if attempt else b""
            keys += (Staging.unpack(data).entry.key for data in packed if data)
        return entry.key in keys

    def _failed(self, queue: PoolQueue, error: Exception, now: float) -> None:
        """Report an unusable ledger, and hold its jobs if that lasts: a full pool may recover."""
        name = queue.pool.name
        problem = f"the ledger of the pool {name} cannot be used: {error}"
        if name not in self._trouble:
            self._context.notice(f"{problem[0].upper()}{problem[1:]}.")
        since = self._trouble.setdefault(name, now)
        passing = isinstance(error, OSError) and not isinstance(error, _LASTING_ERRORS)
        if not passing or now - since > queue.pool.other_timeout:
            queue.hold_all(problem)


def _work(task: Task, inventory: Inventory) -> str:
    """A digest of what a buffer is staged for."""
    made = inventory.fingerprint(task.job)
    parts = made.code, made.params, made.inputs, made.after
    return sha256(msgspec.json.encode([parts, task.job.outputs])).hexdigest()[:20]


def _shared_inputs(task: Task, staging: Staging, inventory: Inventory) -> dict[str, str]:
    """Choose the largest of the inputs that other jobs stage too. Returns their digests."""
    paths = filter(inventory.is_staged_by_several, buffer_layout.shareable(task.job, staging))
    states = sorted(filter(None, map(inventory.state_of, paths)), key=lambda state: -state.size)
    return {state.path: state.digest for state in states[:_MOST_SHARED]}


def _is_same(left: Entry, new: Entry) -> bool:
    fields = "work", "size", "uses", "creates", "destroys"
    return all(getattr(left, name) == getattr(new, name) for name in fields)
