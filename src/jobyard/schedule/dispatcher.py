"""Take ready jobs to their start.

A job passes the disk budget, the staging of its buffer and the gathering of its band, as far as
these apply to it. It then waits in the queue of this machine, of a site, or of a site's pilots.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Final

from jobyard.model.job import LOCAL
from jobyard.model.records import State
from jobyard.model.resources import Resources
from jobyard.schedule import ranking
from jobyard.schedule.bundles import Band, Bundles
from jobyard.schedule.capacity import place_on
from jobyard.schedule.ready import ReadyQueue, withdraw
from jobyard.schedule.stages import combined
from jobyard.schedule.task import Stage, Start, StartTogether, Task

if TYPE_CHECKING:
    from jobyard.schedule.disk_gate import DiskGate
    from jobyard.schedule.scheduler import Scheduler

_AHEAD_SECONDS: Final = 0.2  # of short jobs, that a worker may hold for each core
_AHEAD_JOBS: Final = 64  # for each core


class Dispatcher:
    def __init__(self, scheduler: Scheduler) -> None:
        self.bundles = Bundles({})
        self.gate: DiskGate | None = None  # set before `Scheduler.add`, to mind the disk
        self.sends_ahead = True
        self.stages = False  # someone answers `Stage`
        self._scheduler = scheduler
        self._selector = scheduler.selector
        self._pools = scheduler.pools
        self._unstaged = ReadyQueue({})
        self._after_staging: dict[Task, tuple[int, int]] = {}

    @property
    def has_work(self) -> bool:
        gated = self.gate and self.gate.waiting and not self.gate.stalled
        return bool(self._has_queued() or gated or self.bundles.changed)

    @property
    def has_room_to_give(self) -> bool:
        """Whether the disk budget may let more jobs start at the next `dispatch`."""
        gate = self.gate
        return bool(gate and gate.has_news and gate.waiting and not self._scheduler.halted)

    def enrol(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            rule = task.job.rule
            if (rule.group and not rule.buffer) or task.job in self.bundles.pipelines:
                pool = self._pools.get(task.site)
                shares = task.site != LOCAL and not (pool and pool.rules.only_pilots)
                self.bundles.enrol(task, has_allocations=shares)

    def add_resource(self, name: str, amount: int) -> None:
        """A named resource that was not known when the run began."""
        if name not in self._selector.capacity:
            self._selector.resize(name, amount)
            self._selector.capacity[name] = amount

    def accept(self, task: Task, freed: int, input_size: int) -> None:
        if not self.gate or self.gate.lets_through(task, freed, input_size):
            self._enqueue(task, freed, input_size)

    def staged(self, task: Task) -> None:
        if task.shape and task.shape.queue is self._unstaged:
            withdraw(task)
            self._offer(task, *self._after_staging.pop(task))

    def withdraw(self, task: Task) -> None:
        withdraw(task)
        if task.band:
            self.bundles.note(task, ready=False)

    def dispatch(self) -> None:
        for pool in self._pools.values():
            for task in pool.outcasts():
                task.demand = self._scheduler.capacity.demand(task.site, task.resources)
                self._selector.queue.add(task, 0, 0)
        if self.gate:
            self._admit(self.gate)
        self._start_what_fits(last_resort=True)

    def _enqueue(self, task: Task, freed: int, input_size: int) -> None:
        if task.job.rule.buffer and self.stages:
            self._unstaged.add(task, freed, input_size)
            self._after_staging[task] = freed, input_size
            self._scheduler.instructions.append(Stage(task, input_size))
        else:
            self._offer(task, freed, input_size)

    def _offer(self, task: Task, freed: int, input_size: int) -> None:
        if task.band:
            self.bundles.note(task, ready=True)
            for child in task.children or ():
                self._scheduler.advance(child)
        elif self._pools and (pool := self._pools.get(task.site)) and pool.takes(task):
            task.demand = pool.demand(task.resources, again=bool(task.avoid))
            pool.queue.add(task, freed, input_size)
        else:
            self._selector.queue.add(task, freed, input_size)

    def _admit(self, gate: DiskGate) -> None:
        """The disk's last room goes only to jobs that would otherwise leave cores idle."""
        scheduler = self._scheduler

        def could_start(task: Task) -> bool:
            if task.site != LOCAL:
                return True
            self._start_what_fits(last_resort=False)
            return task.resources.cores <= self._selector.free["cores"]

        def is_idle() -> bool:
            self._start_what_fits(last_resort=True)
            busy = scheduler.in_flight or scheduler.instructions or self._unstaged.waiting
            return not (busy or self._has_queued())

        for task, freed, input_size in gate.admit(scheduler.now, could_start, is_idle):
            task.demand = scheduler.capacity.demand(task.site, task.resources)
            self._enqueue(task, freed, input_size)
        readers = scheduler.dependencies.readers
        if gate.stalled and readers.foresees:  # what unknown jobs need can be made again
            readers.foresees = False
            scheduler.dependencies.sweep(gate.budget.files_held())

    def _start_what_fits(self, *, last_resort: bool) -> None:
        scheduler = self._scheduler
        self._queue_bundles(
            idle=last_resort and not (scheduler.in_flight or scheduler.instructions)
        )
        chosen = self._selector.select(scheduler.now, self._depth)
        for pool in self._pools.values():
            chosen += pool.select(scheduler.now)
        for task in chosen:
            if task.band:
                self._hand_out_bundle(task, task.band)
            else:
                self._hand_out(task)
                scheduler.instructions.append(Start(task))

    def _hand_out(self, task: Task) -> None:
        if task.resources.gpus and (task.site == LOCAL or task.holder is not self._selector):
            assert task.holder
            task.gpus = task.holder.free_gpus(task.resources.gpus)
        self._scheduler.in_flight[task] = None
        self._scheduler.move(task, State.QUEUED)
        task.record.attempts += 1

    def _queue_bundles(self, *, idle: bool) -> None:
        for band in self.bundles.form(last_resort=False):
            self._queue_bundle(band)
        for band in self.bundles.form(last_resort=True) if idle and not self._has_queued() else ():
            self._queue_bundle(band)

    def _queue_bundle(self, band: Band) -> None:
        scheduler = self._scheduler
        lead, resources = band.stages[0][0], _needs_of(band.stages)
        lead.demand = scheduler.capacity.demand(lead.site, resources)
        if excess := self._selector.excess(lead.demand):
            reason = f"with the jobs that start with it, it {scheduler.capacity.shortage(*excess)}"
            scheduler.stop(lead, State.HELD, reason, by_user=False)
        elif (pool := self._pools.get(lead.site)) and pool.rules.only_pilots:
            lead.demand = pool.demand(resources)
            pool.queue.add(lead, 0, 0)
        else:
            self._selector.queue.add(lead, 0, 0)

    def _hand_out_bundle(self, lead: Task, band: Band) -> None:
        """Each holds its own share of a worker. An allocation is held by the job that is last."""
        scheduler = self._scheduler
        stages, holder, whole, needs = band.stages, lead.holder, lead.demand, lead.needs
        assert holder
        scheduler.vacate(lead)
        tasks = [task for stage in stages for task in stage]
        for task in tasks:
            self.bundles.note(task, ready=False)
            task.began, task.needs = scheduler.now, needs * (task is lead)
            if holder is not self._selector:
                self._pools[task.site].seat(task, holder)
            else:
                own = scheduler.capacity.demand(task.site, task.resources)
                task.demand = own if task.site == LOCAL else whole if task is tasks[-1] else ()
                holder.occupy(task)
            self._hand_out(task)
        scheduler.instructions.append(StartTogether(stages, _needs_of(stages)))

    def _has_queued(self) -> bool:
        waiting = self._selector.waiting or any(pool.queue.waiting for pool in self._pools.values())
        return bool(waiting or self._scheduler.sleeping)

    def _depth(self, task: Task) -> int:
        """How many jobs a worker may hold when it is sent this one ahead of its turn."""
        scheduler = self._scheduler
        recent = scheduler.tally.rules[task.record.rule].recent
        if recent is None or max(recent, task.record.seconds or 0) >= ranking.SHORT:
            return 0
        if task.site != LOCAL or task.band or not self.sends_ahead:
            return 0
        if task.resources.gpus or task.resources.named:
            return 0
        elsewhere = sum(map(self._selector.in_use, map(place_on, scheduler.capacity.places)))
        each = min(_AHEAD_JOBS, int(_AHEAD_SECONDS / max(recent, 1e-4)))
        return elsewhere + scheduler.capacity.cores * each


def _needs_of(stages: list[list[Task]]) -> Resources:
    return combined([[task.resources for task in stage] for stage in stages])
