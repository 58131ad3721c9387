"""Decide which pilots to ask for, which to let go, and which jobs to take back."""

from __future__ import annotations

import math
from typing import Final

from msgspec import Struct

from jobyard.model.records import State
from jobyard.model.resources import Resources
from jobyard.schedule.pilots import CORES, GPUS, MEMORY, Pilot, PilotPool
from jobyard.schedule.ready import Shape
from jobyard.schedule.task import Task

_FIRST_WAVE: Final = 4  # pilots; after that, each wave may double those that are running
_HORIZON: Final = 30.0  # seconds of ready work for each place, before another is worth having
_WAVE_GAP: Final = 3.0
_UNWANTED: Final = 10.0  # seconds for which a queued pilot has had no work in sight


class Advice(Struct):
    request: list[tuple[Resources, int]] = []
    dismiss: list[Pilot] = []
    recall: list[tuple[Pilot, list[Task]]] = []


class Sizer:
    def __init__(self, pool: PilotPool) -> None:
        self._pool = pool
        self._short_since: float | None = None

    def advise(self, now: float, *, more_to_come: bool) -> Advice:
        """`more_to_come` is whether any job of the run has yet to be handed out."""
        pool, advice = self._pool, Advice()
        heads = [(shape, shape.first()[-1]) for shape in pool.queue.shapes.values()]
        open_pilots = [pilot for pilot in pool.pilots.values() if not pilot.closing]
        idle = []
        for pilot in open_pilots:
            if pilot.holders:
                pilot.last_used = now
                self._note_oldest(next(iter(pilot.holders)), now)
            elif any(pool.suits(pilot, task, now) for _, task in heads):
                pilot.last_used = now
            else:
                idle.append(pilot)
        if not heads:
            advice.recall = self._rebalance(open_pilots, now)
        more_to_come |= bool(advice.recall) or any(
            p.recalled & p.holders.keys() for p in open_pilots
        )
        crowded = bool(heads) and len(pool.pilots) >= pool.rules.most
        for pilot in () if pool.rules.only_pilots else idle:  # those could not be had back
            patience = pool.rules.idle if pilot.joined else _UNWANTED
            spent = any(pilot.holds(task.demand) for _, task in heads)  # only its time is wrong
            if spent or crowded or not more_to_come or now - pilot.last_used >= patience:
                pilot.closing = True
                advice.dismiss.append(pilot)
        if pool.is_open:
            advice.request = self._requests(heads, now)
        return advice

    def _note_oldest(self, task: Task, now: float) -> None:
        if task.record.state is State.RUNNING:
            longest = self._pool.longest
            longest[task.record.rule] = max(longest.get(task.record.rule, 0.0), now - task.began)

    def _requests(self, heads: list[tuple[Shape, Task]], now: float) -> list[tuple[Resources, int]]:
        pool = self._pool
        joined = sum(pilot.joined for pilot in pool.pilots.values())
        queued = len(pool.pilots) - joined
        room = min(pool.rules.most - len(pool.pilots), max(_FIRST_WAVE, joined) - queued)
        coming: list[Pilot] = []
        requests, short = [], False
        for shape, task in sorted(heads, key=lambda head: -head[0].width):  # wide ones fit the rest
            usable = [p for p in (*pool.pilots.values(), *coming) if pool.suits(p, task, now)]
            size, places = self._size_for(shape, task)
            missing = self._missing_places(shape, task, usable, places)
            short |= missing > 0
            patient = usable and now - (self._short_since or now) < _WAVE_GAP
            allowed = (
                room
                if usable
                else max(room, min(1, pool.rules.most - len(pool.pilots) - len(coming)))
            )
            if missing > 0 and allowed > 0 and not patient:
                number = min(allowed, math.ceil(missing / places))
                requests.append((size, number))
                coming += [Pilot("", pool.queue, size, now)] * number
                room -= number
        self._short_since = (self._short_since or now) if short and not requests else None
        return requests

    def _missing_places(self, shape: Shape, task: Task, usable: list[Pilot], places: int) -> int:
        pool = self._pool
        seconds = pool.expected(task)
        known = seconds or pool.longest.get(task.record.rule, 0.0)
        worthwhile = math.ceil(shape.count * known / _HORIZON)
        worthwhile = max(worthwhile, _FIRST_WAVE * places if seconds is None else 1)
        have = sum(_copies(pilot, task) for pilot in usable)
        busy = sum(min(len(pilot.holders), _copies(pilot, task)) for pilot in usable)
        return min(shape.count + busy, worthwhile) - have

    def _size_for(self, shape: Shape, task: Task) -> tuple[Resources, int]:
        """Room for as many such jobs as are ready, and how many that is."""
        rules, asked = self._pool.rules, task.resources
        memory = math.ceil(dict(shape.key).get(MEMORY, 0) * 1.25)  # the largest of its shape
        memory = memory if task.job.rule.resources_vary else asked.memory
        limits = [shape.count, rules.cores // asked.cores]
        if memory and (most := rules.memory or (rules.node.memory // 2 if rules.node else 0)):
            limits.append(most // memory)
        if asked.gpus:
            limits.append(rules.gpus // asked.gpus)
        places = max(1, min(limits))
        total = rules.memory or places * memory
        if rules.node and rules.node.memory:
            total = min(total, rules.node.memory)
        return Resources(places * asked.cores, total, places * asked.gpus, rules.time), places

    def _rebalance(self, pilots: list[Pilot], now: float) -> list[tuple[Pilot, list[Task]]]:
        """With nothing left to hand out, take back jobs that wait while a core is free."""
        free = [pilot for pilot in pilots if pilot.joined and pilot.free[CORES] > 0]
        recalls = []
        for pilot in pilots if free else ():
            pilot.recalled &= pilot.holders.keys()
            if pilot.free[CORES] < 0 and not pilot.recalled:
                last = list(pilot.holders)[math.floor(pilot.free[CORES] / 2) :]
                tasks = [task for task in last if task.record.state is State.QUEUED]
                if tasks and any(
                    _has_room(other, tasks[0]) and self._pool.suits(other, tasks[0], now)
                    for other in free
                ):
                    pilot.recalled.update(tasks)
                    recalls.append((pilot, tasks))
        return recalls


def _copies(pilot: Pilot, task: Task) -> int:
    return min(
        pilot.capacity[name] // n for name, n in task.demand if name in (CORES, MEMORY, GPUS)
    )


def _has_room(pilot: Pilot, task: Task) -> bool:
    return all(amount <= pilot.free.get(name, amount) for name, amount in task.demand)
