"""A run's use of pools: no job is offered cores until its shared buffer is staged."""

from __future__ import annotations

import contextlib
import os
import time
from hashlib import sha256
from typing import TYPE_CHECKING, Literal

import msgspec
from msgspec import structs

from jobyard.buffers.folder import Folder, root_of
from jobyard.buffers.staging import Note, Staging, Step
from jobyard.control.buffers import buffer_layout
from jobyard.control.buffers.buffer_layout import Lodging
from jobyard.control.buffers.mover import Mover
from jobyard.control.buffers.pool_queue import PoolQueue, Want
from jobyard.control.buffers.stage_out import StageOut
from jobyard.control.planning import FORCED, Plan, input_size
from jobyard.formats.pool_settings import read_pools
from jobyard.model.buffer import BufferRequest
from jobyard.model.errors import JobyardError
from jobyard.model.job import LOCAL
from jobyard.model.layout import BUFFERS
from jobyard.model.outcome import Outcome
from jobyard.model.pool import Pool
from jobyard.model.pool_ledger import Entry, Ledger, Owner, Phase, refusal_by
from jobyard.model.records import IN_FLIGHT, Attempt, State
from jobyard.model.resources import Pin, Resources
from jobyard.schedule.exit_policy import Verdict
from jobyard.schedule.task import Moved, Task
from jobyard.worker.identity import ProcessId

if TYPE_CHECKING:
    from jobyard.control.controller import Controller

_ADOPTED = (Phase.STAGING_IN, Phase.STAGED_IN)
_DELIVERING = (Phase.STAGING_OUT, Phase.STAGE_OUT_FAILED)
_TIDY_INTERVAL = 3.0
_LASTING_ERRORS = (PermissionError, NotADirectoryError, FileNotFoundError, FileExistsError)


class Buffering:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._books, self._scheduler = controller.books, controller.scheduler
        self._mover = Mover(controller.store.lease_number)
        self._stage_out = StageOut(self._books, self._mover)
        self._pools: dict[str, Pool] | None = None
        self._queues: dict[str, PoolQueue] = {}
        self._queue_of: dict[str, PoolQueue] = {}  # by job
        self._ready: dict[str, Staging] = {}  # by job, for those that need no admission here
        self._left: dict[str, tuple[PoolQueue, Entry]] = {}  # by job, staged by an earlier run
        self._sites: dict[Task, str] = {}  # of jobs that are here only to repeat a copy
        self._next_sweep: dict[str, float] = {}
        self._next_tidy: dict[str, float] = {}
        self._process = str(ProcessId.of(os.getpid()))
        self._project = _project_id()
        self._trouble: dict[str, float] = {}  # since when a pool's ledger has been failing

    @property
    def is_busy(self) -> bool:
        return not self._mover.is_idle or any(queue.is_busy for queue in self._queues.values())

    def stage(self, task: Task, input_size: int) -> None:
        """The scheduler gets its answer now, or when the buffer is staged."""
        job, scheduler = task.job, self._scheduler
        if not task.ticket:  # it has been held up since
            return
        if want := self._want(job.id):
            if want.state is Phase.STAGED_IN:
                scheduler.dispatcher.staged(task)
            return
        try:
            request = not task.record.undelivered and job.rule.buffer_for(job, input_size)
            staging = self._staging(task, request) if request else None
        except JobyardError as error:
            scheduler.refuse(task, str(error))
            return
        if staging is None:
            scheduler.dispatcher.staged(task)
        elif not staging.pool.node_local:
            self._enqueue(task, staging)
        elif refusal := refusal_by(staging.pool, staging.entry):
            scheduler.stop(task, State.HELD, f"it {refusal}", by_user=False)
        else:
            self._ready[job.id] = staging
            scheduler.dispatcher.staged(task)

    def repeats_copy(self, task: Task) -> bool:
        """An earlier attempt's results are in its buffer. They count, unless they are stale."""
        staging, work = Staging.unpack(task.record.undelivered), self._work(task)
        task.site = self._sites.pop(task, task.site)
        self._ready.pop(task.job.id, None)
        pool, key = staging.pool, staging.entry.key
        stale = staging.entry.work != work or (
            task.reason == FORCED and staging.run < self._books.run
        )
        root = "" if pool.node_local else root_of(pool)
        if stale or (os.path.isdir(root) and not Folder(root, key).is_precious):
            task.record.undelivered = b""
            self._books.store.jobs[task.record.row] = task.record
            if not pool.node_local:
                self._queue(pool).discard(staging)
            return False
        today = self._open_pools().get(pool.name)  # its commands or timeouts may have been mended
        if today and (today.path, today.node_local) == (pool.path, pool.node_local):
            staging.pool = today
        size = input_size(self._plan.inventory, task.job)
        if task.job.rule.buffer and (request := task.job.rule.buffer_for(task.job, size)):
            anew = buffer_layout.staging_for(task.job, request, pool, staging.entry)
            staging.stage_out = anew.stage_out  # and so may its destinations
        self._ready[task.job.id], resources = staging, Resources()
        if not pool.node_local:
            self._sites[task], task.site = task.site, LOCAL
        elif task.site != LOCAL:
            resources = Resources(time=task.resources.time, pin=Pin(staging.node))
            task.record.outgrew = True  # a pilot may be on any node
        self._scheduler.ready(task, lambda _: resources, 0, 0)
        return True

    def claim(self, task: Task) -> Lodging | Literal[False] | None:
        """For a job that is about to start. False if it has lost its buffer."""
        if staging := self._ready.pop(task.job.id, None):
            if not staging.repeats:
                staging.entry.work = self._work(task)
            elif staging.entry.work != self._work(task):
                return False
            return buffer_layout.lodging_for(task.job, staging)
        if not (want := self._want(task.job.id)):
            return None
        queue = self._queue_of[task.job.id]
        if want.staging.entry.work != self._work(task):  # an input has changed since it was copied
            queue.drop(want)
            return False
        return queue.claim(want) and buffer_layout.lodging_for(task.job, want.staging)

    def verdict(
        self, attempt: Attempt, task: Task, outcome: Outcome, verdict: Verdict
    ) -> Verdict | None:
        if (want := self._want(task.job.id)) and want.state is Phase.RUNNING:
            del self._queue_of.pop(task.job.id).wants[task.job.id]
        return self._stage_out.verdict(attempt, task, outcome, verdict)

    def moved(self, move: Moved) -> None:
        name = move.task.job.id
        if move.state in IN_FLIGHT or move.state is move.previous or not (want := self._want(name)):
            return
        if move.state is not State.WAITING:
            self._queue_of.pop(name).drop(want)
        elif want.state is Phase.RUNNING:
            self._queue_of[name].take_back(want)

    def collect(self) -> None:
        self._mover.collect()

    def advance(self) -> None:
        if self._controller.execution and self._controller.dispatches:
            self._open_pools()
            for queue, entry in self._left.values():  # no job that is ready has asked for these
                queue.discard(Staging(queue.pool, entry))
            self._left.clear()
        for name, queue in self._queues.items():
            now = time.monotonic()
            try:
                if now >= self._next_tidy.get(name, 0):
                    self._next_tidy[name] = now + _TIDY_INTERVAL
                    self._tidy(queue)
                queue.advance()
                self._trouble.pop(name, None)
            except (OSError, JobyardError) as error:
                self._failed(queue, error, now)
            if now >= self._next_sweep.get(name, 0) and not self._mover.is_moving(f"sweep-{name}"):
                self._next_sweep[name] = now + queue.pool.sweep_interval
                self._mover.run(
                    Step.SWEEP, Staging(queue.pool, Entry(f"sweep-{name}", 0, Owner("")))
                )
            if not self._mover.is_moving(f"sweep-{name}") and (note := Note.take(f"sweep-{name}")):
                self._books.notice(f"In the pool {name}: {note.error}.")

    def send(self) -> None:
        self._mover.send()

    def close(self) -> None:
        self._mover.close()

    def _want(self, job: str) -> Want | None:
        return queue.wants.get(job) if (queue := self._queue_of.get(job)) else None

    @property
    def _plan(self) -> Plan:
        assert self._controller.execution
        return self._controller.execution.plan

    def _work(self, task: Task) -> str:
        fingerprint = self._plan.inventory.fingerprint(task.job)
        return sha256(msgspec.json.encode([fingerprint, task.job.outputs])).hexdigest()[:20]

    def _staging(self, task: Task, request: BufferRequest) -> Staging:
        job, site = task.job, self._controller.sites[task.site]
        if getattr(getattr(site, "terms", None), "sandbox", False):
            problem = f"a buffer needs the nodes of '{task.site}' to see this folder"
            raise JobyardError(problem, "Leave it out, or run the job elsewhere.")
        pool = buffer_layout.pool_for(self._open_pools(), request)
        owner = buffer_layout.owner_for(job, request, pool, getattr(site, "settings", None))
        entry = buffer_layout.entry_for(job, request, pool, task.resources, owner)
        entry.project, entry.work = self._project, self._work(task)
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
        queue.add(Want(task, staging, state=Phase.STAGING_IN if adopted else Phase.PENDING))

    def _open_pools(self) -> dict[str, Pool]:
        if self._pools is None:
            self._pools = read_pools()
            for pool in self._pools.values():
                with contextlib.suppress(JobyardError, OSError):
                    if not pool.node_local and os.path.isdir(root_of(pool)):
                        self._queue(pool)
        return self._pools

    def _queue(self, pool: Pool) -> PoolQueue:
        if (queue := self._queues.get(pool.name)) is None:
            queue = self._queues[pool.name] = PoolQueue(pool, self._books, self._mover)
            with contextlib.suppress(OSError):
                self._adopt(queue)
        return queue

    def _adopt(self, queue: PoolQueue) -> None:
        """Take over what earlier runs in this folder left in the pool."""

        def change(ledger: Ledger) -> list[Entry]:
            ours = [one for one in ledger.entries.values() if one.project == self._project]
            for entry in ours:
                entry.process = self._process
                ledger.withdraw(entry.key)
            return [structs.replace(one) for one in ours if one.state is not Phase.PENDING]

        for entry in queue.file.update(change):
            if self._is_in_use(queue, entry):
                continue
            if entry.state in _ADOPTED and entry.job not in self._left:
                self._left[entry.job] = queue, entry
            else:
                queue.discard(Staging(queue.pool, entry))

    def _tidy(self, queue: PoolQueue) -> None:
        """Free the buffers of attempts that never started, and those whose teardown did not."""
        for entry in queue.file.read().holders():
            is_ours = entry.process == self._process and not entry.name
            is_seen_to = entry.state is Phase.TEARDOWN_FAILED or self._mover.is_moving(entry.key)
            if is_ours and not is_seen_to and not self._is_in_use(queue, entry):
                queue.discard(Staging(queue.pool, entry))

    def _is_in_use(self, queue: PoolQueue, entry: Entry) -> bool:
        if entry.state in _DELIVERING and Folder(queue.file.root, entry.key).is_precious:
            return True
        keys = [left[1].key] if (left := self._left.get(entry.job)) else []
        if want := queue.wants.get(entry.job):
            keys.append(want.staging.entry.key)
        if record := self._books.records.get(entry.job):
            attempt = self._books.open.get(record.token)
            packed = record.undelivered, attempt.order.staging if attempt else b""
            keys += (Staging.unpack(data).entry.key for data in packed if data)
        return entry.key in keys

    def _failed(self, queue: PoolQueue, error: Exception, now: float) -> None:
        """A pool that is full may soon have room for its ledger again."""
        name = queue.pool.name
        problem = f"the ledger of the pool {name} cannot be used: {error}"
        if name not in self._trouble:
            self._books.notice(f"{problem[0].upper()}{problem[1:]}.")
        since = self._trouble.setdefault(name, now)
        passing = isinstance(error, OSError) and not isinstance(error, _LASTING_ERRORS)
        if not passing or now - since > queue.pool.other_timeout:
            queue.hold_all(problem)


def _is_same(left: Entry, new: Entry) -> bool:
    fields = "work", "size", "uses", "creates", "destroys"
    return all(getattr(left, name) == getattr(new, name) for name in fields)


def _project_id() -> str:
    """A state folder that is made afresh must not take the old one's buffers for its own."""
    path = f"{BUFFERS}/id"
    with contextlib.suppress(FileNotFoundError), open(path) as file:
        if known := file.read():
            return f"{known} {os.getcwd()}"  # a copy of the folder is another project
    os.makedirs(BUFFERS, exist_ok=True)
    with open(path, "w") as file:
        file.write(os.urandom(8).hex())
    return _project_id()
