"""Decide which pilots to ask for, which to let go, and which jobs to take back."""

from __future__ import annotations

import math
from itertools import islice
from typing import Final

from msgspec import Struct

from jobyard.model.records import State
from jobyard.model.resources import Resources
from jobyard.schedule.pilots import CORES, MEMORY, Pilot, PilotPool, copies
from jobyard.schedule.ready import Shape
from jobyard.schedule.task import Task

_FIRST_WAVE: Final = 4  # pilots; after that, each wave may double those that are running
_HORIZON: Final = 30.0  # seconds of ready work for each place, before another is worth having
_WAVE_GAP: Final = 3.0  # seconds for which a shortage must last, where some pilot can serve
_UNWANTED: Final = 10.0  # seconds for which a queued pilot has had no work in sight
_ROUNDING: Final = 1.25  # the most by which a job's memory exceeds its shape's


class Advice(Struct):
    request: list[tuple[Resources, int]]
    dismiss: list[Pilot]
    recall: list[tuple[Pilot, list[Task]]]


class _Backlog(Struct):
    """The jobs of one shape that lack only a pilot."""

    shape: Shape
    first: Task
    count: int


class Sizer:
    def __init__(self, pool: PilotPool) -> None:
        self._pool = pool
        self._short_since: float | None = None
        self._free_soon: dict[Pilot, dict[str, int]] = {}

    def advise(self, now: float, *, more_to_come: bool) -> Advice:
        """`more_to_come` is whether any job of the run has yet to be handed out."""
        pilots = [pilot for pilot in self._pool.pilots.values() if not pilot.closing]
        self._free_soon = {pilot: self._observe(pilot, now) for pilot in pilots}
        backlogs = self._backlogs()
        recall = self._recalls(pilots, now)
        more_to_come |= any(pilot.recalled for pilot in pilots)
        dismiss = self._dismissals(pilots, backlogs, now, more_to_come=more_to_come)
        return Advice(self._requests(backlogs, now), dismiss, recall)

    def _observe(self, pilot: Pilot, now: float) -> dict[str, int]:
        """Note how its jobs are doing. Returns what the lasting ones leave of it."""
        pool, room = self._pool, dict(pilot.capacity)
        for task in islice(pilot.holders, pilot.capacity[CORES]):  # any others wait behind these
            age, rule = now - task.began, task.record.rule
            if task.record.state is State.RUNNING:
                pool.longest[rule] = max(pool.longest.get(rule, 0.0), age)
            if max(age, (pool.expected(task) or 0.0) - age) > _HORIZON:
                for name, amount in task.demand:
                    room[name] = room.get(name, 0) - amount
        pilot.jammed = room[CORES] <= 0
        pilot.recalled = {task for task in pilot.recalled if task in pilot.holders}
        return room

    def _backlogs(self) -> list[_Backlog]:
        """The widest come first, because their pilots fit the rest."""
        pool, backlogs = self._pool, []
        for shape in sorted(pool.queue.shapes.values(), key=lambda shape: -shape.width):
            first = shape.first()[-1]
            if pool.takes(first) and (count := pool.startable(first, shape.count)):
                backlogs.append(_Backlog(shape, first, count))
        return backlogs

    # Taking jobs back

    def _recalls(self, pilots: list[Pilot], now: float) -> list[tuple[Pilot, list[Task]]]:
        """Jobs that were sent ahead, and wait behind lasting ones or while a core is free."""
        pool, recalls = self._pool, []
        free = [pilot for pilot in pilots if pilot.joined and pilot.free[CORES] > 0]
        for pilot in pilots:
            surplus = -pilot.free[CORES]
            if surplus <= 0 or pilot.recalled or not (pilot.jammed or free):
                continue
            last = islice(reversed(pilot.holders), surplus if pilot.jammed else (surplus + 1) // 2)
            tasks = [task for task in last if task.record.state is State.QUEUED]
            takers = (
                copies(task.demand, other.free) and pool.suits(other, task, now)
                for task in tasks[:1]
                for other in free
            )
            if tasks and (pilot.jammed or any(takers)):
                pilot.recalled.update(tasks)
                recalls.append((pilot, tasks))
        return recalls

    # Letting pilots go

    def _dismissals(
        self, pilots: list[Pilot], backlogs: list[_Backlog], now: float, *, more_to_come: bool
    ) -> list[Pilot]:
        pool, dismissed = self._pool, []
        crowded = bool(backlogs) and self._vacancies() <= 0
        for pilot in pilots:
            if pilot.holders:
                pilot.last_used = now
            elif any(pool.suits(pilot, backlog.first, now) for backlog in backlogs):
                pilot.last_used, pilot.freed = now, True  # a job's expected time may have fallen
            elif not pool.rules.only_pilots:  # such a site could not have it back
                spent = any(pilot.holds(backlog.first.demand) for backlog in backlogs)
                in_the_way = (spent or crowded) and not pilot.by_hand
                patience = pool.rules.idle if pilot.joined else _UNWANTED
                if in_the_way or not more_to_come or now - pilot.last_used >= patience:
                    pilot.closing = True
                    dismissed.append(pilot)
        return dismissed

    def _vacancies(self) -> int:
        """The cap is on what the site is asked for."""
        return self._pool.rules.most - sum(not p.by_hand for p in self._pool.pilots.values())

    # Asking for more

    def _requests(self, backlogs: list[_Backlog], now: float) -> list[tuple[Resources, int]]:
        pool = self._pool
        if pool.rules.only_pilots:
            return []
        pilots = list(pool.pilots.values())
        joined = sum(pilot.joined for pilot in pilots)
        vacancies, wave = self._vacancies(), max(_FIRST_WAVE, joined) - (len(pilots) - joined)
        since = now if self._short_since is None else self._short_since
        requests, is_short = [], False
        for backlog in backlogs:
            usable = [pilot for pilot in pilots if pool.suits(pilot, backlog.first, now)]
            size, places = self._size_for(backlog)
            wanted = math.ceil(self._missing_places(backlog, usable, places) / places)
            is_short |= wanted > 0
            if usable and now - since < _WAVE_GAP:
                continue
            # Jobs that no pilot can serve get one even if the wave is full.
            if (number := min(wanted, vacancies, wave if usable else max(wave, 1))) > 0:
                requests.append((size, number))
                pilots += [Pilot("", pool.queue, size, now)] * number
                vacancies, wave = vacancies - number, wave - number
        self._short_since = since if is_short and not requests else None
        return requests

    def _missing_places(self, backlog: _Backlog, usable: list[Pilot], places: int) -> int:
        """No more than would be used at once, and no more than the work is worth."""
        pool, task = self._pool, backlog.first
        seconds = pool.expected(task)
        work = backlog.count * (seconds or pool.longest.get(task.record.rule, 0.0))
        worthwhile = max(math.ceil(work / _HORIZON), _FIRST_WAVE * places if seconds is None else 1)
        free_now = sum(copies(task.demand, pilot.free) for pilot in usable)
        free_soon = sum(copies(task.demand, self._free_soon.get(p, p.capacity)) for p in usable)
        return min(backlog.count - free_now, worthwhile - free_soon)

    def _size_for(self, backlog: _Backlog) -> tuple[Resources, int]:
        """Room for as many such jobs as are ready, and how many that is."""
        rules, asked = self._pool.rules, backlog.first.resources
        node = rules.node or Resources()
        memory = asked.memory
        if backlog.first.job.rule.resources_vary:
            memory = math.ceil(dict(backlog.shape.key).get(MEMORY, 0) * _ROUNDING)
        limits = [backlog.count, rules.cores // asked.cores]
        if memory and (most_memory := rules.memory or node.memory // 2):
            limits.append(most_memory // memory)
        if asked.gpus:
            limits.append(min(rules.gpus, node.gpus or rules.gpus) // asked.gpus)
        places = max(1, min(limits))
        total = rules.memory or places * memory
        total = min(total, node.memory or total)
        return Resources(places * asked.cores, total, places * asked.gpus, rules.time), places
