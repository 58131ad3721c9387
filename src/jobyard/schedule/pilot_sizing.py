"""Decide which pilots to ask for, which to let go, and which jobs to take back."""

from __future__ import annotations

import math
from itertools import islice
from typing import Final

from msgspec import Struct, structs

from jobyard.model.records import State
from jobyard.model.resources import Resources
from jobyard.model.units import MIB
from jobyard.schedule.pilots import CORES, GPUS, MEMORY, Pilot, PilotPool, PilotRules, copies
from jobyard.schedule.ready import Shape
from jobyard.schedule.task import Task

_FIRST_WAVE: Final = 4  # pilots; after that, each wave may double those that are running
_HORIZON: Final = 30.0  # seconds of ready work for each place, before another is worth having
_WAVE_GAP: Final = 3.0  # seconds for which a shortage must last, where some pilot can serve
_UNWANTED: Final = 10.0  # seconds for which a queued pilot has had no work in sight
_ROUNDING: Final = 1.25  # the most by which a job's memory exceeds its shape's
_OF_A_NODE: Final = 0.9  # the share of its memory that surely is not the system's own
HEADROOM: Final = 256 * MIB  # for the worker, and for jobs that overshoot a little


class PilotRequest(Struct):
    first: Task  # of the jobs that they are for
    rules: PilotRules
    size: Resources  # that those jobs are to share
    number: int
    is_at_limit: bool  # more are wanted than the rules allow

    def with_headroom(self) -> Resources:
        """Give what to ask the site for, adding no headroom that would cost a core or a node."""
        size, node = self.size, self.rules.node or Resources()
        if not size.memory or self.rules.memory:
            return size
        caps = int(node.memory * _OF_A_NODE), self.rules.partition.most_core_memory * size.cores
        memory = min(filter(None, (size.memory + HEADROOM, *caps)))
        return structs.replace(size, memory=max(size.memory, memory))


class Advice(Struct):
    request: list[PilotRequest]
    dismiss: list[Pilot]
    recall: list[tuple[Pilot, list[Task]]]


class _Backlog(Struct):
    """The jobs of one shape that lack only a pilot."""

    shape: Shape
    first: Task
    rules: PilotRules
    count: int


class PilotSizer:
    def __init__(self, pool: PilotPool) -> None:
        self._pool = pool
        self._short_since: float | None = None
        self._free_soon: dict[Pilot, dict[str, float]] = {}

    def advise(self, now: float, *, more_to_come: bool) -> Advice:
        """Decide what to change. `more_to_come` is whether any job has yet to be handed out."""
        pilots = [pilot for pilot in self._pool.pilots.values() if not pilot.closing]
        self._free_soon = {pilot: self._observe(pilot, now) for pilot in pilots}
        backlogs = self._backlogs()
        recall = self._recalls(pilots, now)
        more_to_come |= any(pilot.recalled for pilot in pilots)
        dismiss = self._dismissals(pilots, backlogs, now, more_to_come=more_to_come)
        return Advice(self._requests(backlogs, now), dismiss, recall)

    def _observe(self, pilot: Pilot, now: float) -> dict[str, float]:
        """Note how a pilot's jobs are doing. Returns the room that its long jobs leave."""
        pool, room = self._pool, dict[str, float](pilot.capacity)
        for task in islice(pilot.holders, pilot.capacity[CORES]):  # any others wait behind these
            age, rule = now - task.began, task.record.rule
            if task.record.state is State.RUNNING:
                pool.longest[rule] = max(pool.longest.get(rule, 0.0), age)
            if max(age, (pool.expected(task) or 0.0) - age) > _HORIZON:
                for name, amount in task.demand:
                    room[name] = room.get(name, 0) - amount
        pilot.is_saturated = room[CORES] <= 0
        pilot.recalled = {task for task in pilot.recalled if task in pilot.holders}
        return room

    def _backlogs(self) -> list[_Backlog]:
        """List the waiting work by shape. The widest come first, as their pilots fit the rest."""
        pool, backlogs = self._pool, []
        for shape in sorted(pool.queue.shapes.values(), key=lambda shape: -shape.width):
            first = shape.first_task()
            if pool.takes(first) and (count := pool.startable(first, shape.count)):
                backlogs.append(_Backlog(shape, first, pool.rules_of(first), count))
        return backlogs

    # Taking jobs back

    def _recalls(self, pilots: list[Pilot], now: float) -> list[tuple[Pilot, list[Task]]]:
        """Choose jobs sent ahead to take back: those behind long ones, or while a core is free."""
        pool, recalls = self._pool, []
        free = [pilot for pilot in pilots if pilot.joined and pilot.free[CORES] > 0]
        for pilot in pilots:
            surplus = -int(pilot.free[CORES])
            if surplus <= 0 or pilot.recalled or not (pilot.is_saturated or free):
                continue
            number = surplus if pilot.is_saturated else (surplus + 1) // 2
            last = islice(reversed(pilot.holders), number)
            tasks = [task for task in last if task.record.state is State.QUEUED]
            takers = (
                copies(task.demand, other.free) and pool.suits(other, task, now)
                for task in tasks[:1]
                for other in free
            )
            if tasks and (pilot.is_saturated or any(takers)):
                pilot.recalled.update(tasks)
                recalls.append((pilot, tasks))
        return recalls

    # Letting pilots go

    def _dismissals(
        self, pilots: list[Pilot], backlogs: list[_Backlog], now: float, *, more_to_come: bool
    ) -> list[Pilot]:
        pool, dismissed = self._pool, []
        pilots_now = list(pool.pilots.values())
        crowded = any(self._vacancies(backlog.rules, pilots_now) <= 0 for backlog in backlogs)
        for pilot in pilots:
            if pilot.holders:
                pilot.last_used = now
            elif any(pool.suits(pilot, backlog.first, now) for backlog in backlogs):
                pilot.last_used, pilot.freed = now, True  # a job's expected time may have fallen
            elif not pool.rules.only_pilots:  # such a site could not have it back
                spent = any(pool.serves(pilot, one.first, one.first.demand) for one in backlogs)
                in_the_way = (spent or crowded) and not pilot.by_hand
                patience = pool.rules.idle if pilot.joined else _UNWANTED
                if in_the_way or not more_to_come or now - pilot.last_used >= patience:
                    pilot.closing = True
                    dismissed.append(pilot)
        return dismissed

    def _vacancies(self, rules: PilotRules, pilots: list[Pilot]) -> int:
        """Count how many more pilots the site may be asked for. Those started by hand are free."""
        kinds = [pilot.kind for pilot in pilots if not pilot.by_hand]
        return min(self._pool.most - len(kinds), rules.most - kinds.count(rules.kind))

    # Asking for more

    def _requests(self, backlogs: list[_Backlog], now: float) -> list[PilotRequest]:
        pool = self._pool
        if pool.rules.only_pilots:
            return []
        pilots = list(pool.pilots.values())
        joined = sum(pilot.joined for pilot in pilots)
        wave = max(_FIRST_WAVE, joined) - (len(pilots) - joined)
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
            if (wanted := min(wanted, wave if usable else max(wave, 1))) > 0:
                number = max(0, min(wanted, self._vacancies(backlog.rules, pilots)))
                requests.append(
                    PilotRequest(backlog.first, backlog.rules, size, number, number < wanted)
                )
                pilots += [pool.planned(size, now, backlog.rules.kind)] * number
                wave -= number
        self._short_since = since if is_short and not any(r.number for r in requests) else None
        return requests

    def _missing_places(self, backlog: _Backlog, usable: list[Pilot], places: int) -> int:
        """Count the places to add: no more than can be used at once, or the work is worth."""
        pool, task = self._pool, backlog.first
        seconds = pool.expected(task)
        work = backlog.count * (seconds or pool.longest.get(task.record.rule, 0.0))
        worthwhile = max(math.ceil(work / _HORIZON), _FIRST_WAVE * places if seconds is None else 1)
        free_now = sum(copies(task.demand, pilot.free) for pilot in usable)
        free_soon = sum(copies(task.demand, self._free_soon.get(p, p.capacity)) for p in usable)
        return min(backlog.count - free_now, worthwhile - free_soon)

    def _size_for(self, backlog: _Backlog) -> tuple[Resources, int]:
        """Size a pilot for as many such jobs as are ready, and say how many it holds."""
        rules, asked = backlog.rules, backlog.first.resources
        node = rules.node or Resources()
        memory = rules.memory_for(asked)
        if rules.partition.has_whole_nodes and rules.node:
            size = _whole_node(rules, node, asked)
            room = {CORES: size.cores, MEMORY: size.memory, GPUS: size.gpus}
            return size, max(
                1, copies(tuple(p for p in backlog.first.demand if p[0] in room), room)
            )
        if asked.memory and backlog.first.job.rule.resources_vary:
            memory = math.ceil(dict(backlog.shape.key).get(MEMORY, 0) * _ROUNDING)
        limits = [backlog.count, rules.cores // asked.cores]
        if memory and (most_memory := rules.memory or node.memory // (2 if asked.memory else 1)):
            limits.append(most_memory // memory)
        sharers = int(1 / asked.gpu_load) if asked.gpu_share else 1  # of each device
        if asked.gpus:
            devices = min(rules.gpus, node.gpus or rules.gpus)
            limits.append(max(1, devices // asked.gpus) * sharers)
        places = max(1, min(limits))
        total = rules.memory or places * memory
        total = min(total, node.memory or total)
        gpus = math.ceil(places / sharers) * asked.gpus
        return Resources(places * asked.cores, total, gpus, rules.time), places


def _whole_node(rules: PilotRules, node: Resources, asked: Resources) -> Resources:
    """Size a pilot where all of a node is paid for, however little is asked."""
    usual = rules.partition.core_memory * rules.cores
    most = int(node.memory * _OF_A_NODE * rules.cores / node.cores) - HEADROOM
    memory = min(node.memory, max(usual, most, rules.memory_for(asked)))
    gpus = min(node.gpus, rules.gpus or node.gpus) if asked.gpus else 0
    return Resources(rules.cores, rules.memory or memory, gpus, rules.time)
