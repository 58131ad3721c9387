"""Take ready jobs to their start.

A job passes the disk budget, the staging of its buffer and the gathering of its group, as far as
these apply to it. It then waits in the queue of this machine, of a site, or of a site's pilots.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Final

from jobyard.model.job import LOCAL
from jobyard.model.records import State
from jobyard.model.resources import Resources
from jobyard.plan.graph import Graph
from jobyard.schedule import ranking
from jobyard.schedule.bundles import Bundles
from jobyard.schedule.capacity import place_on
from jobyard.schedule.core import SchedulerCore
from jobyard.schedule.ready import ReadyQueue, withdraw
from jobyard.schedule.stages import combined
from jobyard.schedule.task import JobGroup, Stage, Start, StartTogether, Task

if TYPE_CHECKING:
    from jobyard.schedule.disk_queue import DiskQueue

_AHEAD_SECONDS: Final = 0.2  # of short jobs, that a worker may hold for each core
_AHEAD_JOBS: Final = 64  # for each core


class Dispatcher:
    def __init__(self, scheduler: SchedulerCore) -> None:
        self.bundles = Bundles(Graph([], {}, set()))
        self.disk_queue: DiskQueue | None = None  # set before `Scheduler.add`, to mind the disk
        self.sends_ahead = True
        self.stages = False  # someone answers `Stage`
        self._scheduler = scheduler
        self._selector = scheduler.selector
        self._pools = scheduler.pools
        self._unstaged = ReadyQueue({})
        self._after_staging: dict[Task, tuple[int, int]] = {}

    @property
    def has_work(self) -> bool:
        awaits_disk = self.disk_queue and self.disk_queue.waiting and not self.disk_queue.stalled
        return bool(self._has_queued() or awaits_disk or self.bundles.changed)

    @property
    def has_work_for_clients(self) -> bool:
        is_queued = any(queue.for_clients for queue in self._queues())
        return is_queued or any(task.client for task in self._scheduler.sleeping)

    @property
    def has_room_to_give(self) -> bool:
        """Whether the disk budget may let more jobs start at the next `Scheduler.dispatch`."""
        queue = self.disk_queue
        return bool(queue and queue.has_news and queue.waiting and not self._scheduler.halted)

    def enrol(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            rule = task.job.rule
            if (
                rule.group and not rule.buffer and not task.uses_cache
            ) or task.job in self.bundles.pipelines:
                pool = self._pools.get(task.site)
                shares = task.site != LOCAL and not (pool and pool.rules.only_pilots)
                self.bundles.enrol(task, has_allocations=shares)

    def add_resource(self, name: str, amount: int) -> None:
        """Add a named resource that was not known when the run began."""
        if name not in self._selector.capacity:
            self._selector.set_capacity(name, amount)

    def accept(self, task: Task, freed: int, input_size: int) -> None:
        if (
            task.client
            or not self.disk_queue
            or self.disk_queue.lets_through(task, freed, input_size)
        ):
            self._enqueue(task, freed, input_size)

    def staged(self, task: Task) -> None:
        if task.shape and task.shape.queue is self._unstaged:
            withdraw(task)
            self._offer(task, *self._after_staging.pop(task))

    def withdraw(self, task: Task) -> None:
        withdraw(task)
        if task.group:
            self.bundles.note(task, ready=False)

    def fill_queues(self) -> None:
        """Queue the jobs that no pilot can take any more, and those that the disk has room for."""
        for pool in self._pools.values():
            for task in pool.withdraw_unsuited():
                task.demand = self._scheduler.demand(task, task.resources)
                self._selector.queue.add(task, 0, 0)
        if self.disk_queue and not self._scheduler.halted:
            self._admit(self.disk_queue)

    def start_jobs(self) -> None:
        self._start_what_fits(last_resort=True)

    def _enqueue(self, task: Task, freed: int, input_size: int) -> None:
        if task.job.rule.buffer and self.stages and not task.cache_hit:
            self._unstaged.add(task, freed, input_size)
            self._after_staging[task] = freed, input_size
            self._scheduler.instructions.append(Stage(task, input_size))
        else:
            self._offer(task, freed, input_size)

    def _offer(self, task: Task, freed: int, input_size: int) -> None:
        if self._scheduler.halted and not task.client:
            return
        if task.group:
            self.bundles.note(task, ready=True)
            for child in task.children or ():
                self._scheduler.advance(child)
        elif self._pools and (pool := self._pools.get(task.site)) and pool.takes(task):
            task.demand = pool.demand(task, task.resources, again=bool(task.avoid))
            pool.queue.add(task, freed, input_size)
        else:
            self._selector.queue.add(task, freed, input_size)

    def _admit(self, disk_queue: DiskQueue) -> None:
        """Queue the jobs that the disk budget books.

        Its last room goes only to jobs that would otherwise leave cores idle.
        """
        scheduler = self._scheduler

        def could_start(task: Task) -> bool:
            if task.site != LOCAL:
                return True
            self._start_what_fits(last_resort=False)
            return task.resources.cores <= self._selector.free["cores"]

        def is_idle() -> bool:
            self._start_what_fits(last_resort=True)
            busy = self._has_jobs_out() or self._unstaged.waiting
            return not (busy or self._has_queued())

        for task, freed, input_size in disk_queue.admit(scheduler.now, could_start, is_idle):
            task.demand = scheduler.demand(task, task.resources)
            self._enqueue(task, freed, input_size)

    def _start_what_fits(self, *, last_resort: bool) -> None:
        scheduler = self._scheduler
        if not scheduler.halted:
            self._queue_bundles(idle=last_resort and not self._has_jobs_out())
        chosen = self._selector.select(scheduler.now, self._depth)
        for pool in self._pools.values():
            chosen += pool.select(scheduler.now)
        for task in chosen:
            if task.group:
                self._hand_out_bundle(task, task.group)
            else:
                self._hand_out(task)
                scheduler.instructions.append(Start(task))

    def _hand_out(self, task: Task) -> None:
        self._scheduler.in_flight[task] = None
        self._scheduler.move(task, State.QUEUED)
        task.record.attempts += 1

    def _queue_bundles(self, *, idle: bool) -> None:
        for group in self.bundles.form(last_resort=False):
            self._queue_bundle(group)
        for group in self.bundles.form(last_resort=True) if idle and not self._has_queued() else ():
            self._queue_bundle(group)

    def _queue_bundle(self, group: JobGroup) -> None:
        scheduler = self._scheduler
        lead, resources = group.stages[0][0], _needs_of(group.stages)
        lead.demand = scheduler.demand(lead, resources)
        if excess := self._selector.excess(lead.demand):
            reason = f"with the jobs that start with it, it {scheduler.capacity.shortage(*excess)}"
            scheduler.stop(lead, State.HELD, reason, by_user=False)
        elif (pool := self._pools.get(lead.site)) and pool.rules.only_pilots:
            lead.demand = pool.demand(lead, resources)
            pool.queue.add(lead, 0, 0)
        else:
            self._selector.queue.add(lead, 0, 0)

    def _hand_out_bundle(self, lead: Task, group: JobGroup) -> None:
        """Start a group's jobs together.

        Each holds its own share of a worker. An allocation is held by the job that is last.
        """
        scheduler = self._scheduler
        stages, holder, whole, needs = group.stages, lead.holder, lead.demand, lead.needs
        assert holder
        scheduler.vacate(lead)
        tasks = [task for stage in stages for task in stage]
        for task in tasks:
            self.bundles.note(task, ready=False)
            task.began, task.needs = scheduler.now, needs * (task is lead)
            if holder is not self._selector:
                self._pools[task.site].assign(task, holder)
            else:
                own = scheduler.demand(task, task.resources)
                task.demand = own if task.site == LOCAL else whole if task is tasks[-1] else ()
                holder.occupy(task)
            if task.resources.gpus and (task.site == LOCAL or holder is not self._selector):
                task.gpus = holder.free_gpus(task.resources.gpu_load)
            self._hand_out(task)
        scheduler.instructions.append(StartTogether(stages, _needs_of(stages)))

    def _has_queued(self) -> bool:
        """Whether a job of the controller's own run waits for its turn, or for a time."""
        is_queued = any(queue.waiting > queue.for_clients for queue in self._queues())
        return is_queued or any(not task.client for task in self._scheduler.sleeping)

    def _has_jobs_out(self) -> bool:
        scheduler = self._scheduler
        return bool(scheduler.instructions) or any(not task.client for task in scheduler.in_flight)

    def _queues(self) -> list[ReadyQueue]:
        return [self._selector.queue, *(pool.queue for pool in self._pools.values())]

    def _depth(self, task: Task) -> int:
        """How many jobs a worker may hold when it is sent this one ahead of its turn."""
        scheduler = self._scheduler
        recent = task.tally.recent if task.tally else None
        if recent is None or max(recent, task.record.seconds or 0) >= ranking.SHORT:
            return 0
        if task.site != LOCAL or task.group or not self.sends_ahead:
            return 0
        if task.resources.gpus or task.resources.named or self._selector.shares:
            return 0
        elsewhere = sum(map(self._selector.in_use, map(place_on, scheduler.capacity.places)))
        each = min(_AHEAD_JOBS, int(_AHEAD_SECONDS / max(recent, 1e-4)))
        return elsewhere + scheduler.capacity.cores * each


def _needs_of(stages: list[list[Task]]) -> Resources:
    return combined([[task.resources for task in stage] for stage in stages])
