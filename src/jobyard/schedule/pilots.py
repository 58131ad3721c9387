"""Feed a site's pilots with short jobs."""

from __future__ import annotations

import math
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Final

from msgspec import Struct

from jobyard.model.messages import Offer
from jobyard.model.resources import Resources
from jobyard.schedule.ready import ReadyQueue, withdraw
from jobyard.schedule.selection import Selector
from jobyard.schedule.tally import Tally
from jobyard.schedule.task import Demand, Task

CORES: Final = "pilot cores"
MEMORY: Final = "pilot memory"
GPUS: Final = "pilot gpus"
_TIME: Final = "pilot time"  # never runs out; it only keeps jobs of unlike times in separate heaps
_AGAIN: Final = "pilot retry"  # likewise for retries, which some pilots may not take
_OWN: Final = frozenset({CORES, MEMORY, GPUS, _TIME, _AGAIN})  # all else is a named resource
_ENDLESS: Final = 1 << 62
LONGEST_SHORT_JOB: Final = 1800.0
_MARGIN: Final = 1.5  # on a remembered time
_WORTH_SENDING_AHEAD: Final = 2.0  # seconds; beside a longer job, a round trip costs nothing
_AHEAD_SECONDS: Final = 0.5
_AHEAD_JOBS: Final = 64  # for each core


class PilotRules(Struct, frozen=True):
    most: int
    cores: int
    time: float
    idle: float
    memory: int = 0  # 0: as much as the jobs ask for
    gpus: int = 0
    node: Resources | None = None  # the largest
    direct_rules: Collection[str] = ()  # those with site options of their own
    only_pilots: bool = False  # the site takes no submissions


class Pilot(Selector):
    """Until it joins it has the size that was asked for, and takes no jobs."""

    def __init__(self, name: str, queue: ReadyQueue, size: Resources, now: float) -> None:
        capacity = {CORES: size.cores, MEMORY: size.memory, GPUS: size.gpus, _TIME: _ENDLESS}
        super().__init__({**capacity, _AGAIN: _ENDLESS}, queue)
        self.name = name
        self.node = ""
        self.asked_at: float | None = None  # unless another controller or a person started it
        self.by_hand = False
        self.joined = False
        self.closing = False
        self.jammed = False  # none of its cores will be free soon
        self.lifetime = size.time or math.inf
        self.deadline = math.inf
        self.last_used = now
        self.recalled: set[Task] = set()

    def holds(self, demand: Demand) -> bool:
        return all(amount <= self.capacity[name] for name, amount in demand if name in _OWN)


def copies(demand: Demand, room: Mapping[str, int]) -> int:
    """How many such jobs fit in this much of a pilot."""
    return max(0, min(room[name] // amount for name, amount in demand if name in _OWN))


@lru_cache(maxsize=1024)
def _demand(resources: Resources, by_time: bool) -> Demand:
    seconds = math.ceil(resources.time or 0) if by_time else 0
    amounts = resources.cores, resources.memory, resources.gpus, seconds
    own = zip((CORES, MEMORY, GPUS, _TIME), amounts, strict=True)
    return *(part for part in own if part[1]), *resources.named


class PilotPool:
    def __init__(self, rules: PilotRules, main: Selector) -> None:
        self.rules = rules
        self.queue = ReadyQueue({CORES: rules.cores, _TIME: _ENDLESS, _AGAIN: _ENDLESS})
        self.pilots: dict[str, Pilot] = {}
        self.is_open = True  # false once it is known that no pilot can run here
        self.finds_gpus = True  # false once a pilot has found fewer than were asked for
        self.longest: dict[str, float] = {}  # by rule, how long a job is known to have run
        self.shunned: frozenset[str] = frozenset()  # nodes whose pilots get no jobs
        self.proven: Container[str] | None = None  # if set, only these nodes get jobs ahead
        self.spurned: Task | None = None  # it is wanted for a submission of its own
        self.tally = Tally()
        self._main = main
        self._cores = 0

    def demand(self, resources: Resources, *, again: bool = False) -> Demand:
        # Where no fresh pilot can be had, a job that is too long must not hold up shorter ones.
        demand = _demand(resources, self.rules.only_pilots)
        return (*demand, (_AGAIN, 1)) if again else demand

    def shun(self, nodes: Iterable[str]) -> None:
        before, self.shunned = self.shunned, frozenset(nodes)
        self.queue.version += before != self.shunned

    def expect(self, name: str, size: Resources, now: float) -> None:
        pilot = self.pilots[name] = Pilot(name, self.queue, size, now)
        pilot.asked_at = now

    def inherit(self, name: str, now: float) -> None:
        """An earlier controller asked for it, so its size is a guess."""
        size = Resources(self.rules.cores, self.rules.memory, time=self.rules.time)
        self.pilots[name] = Pilot(name, self.queue, size, now)

    def join(self, name: str, offer: Offer, held: Collection[Task], now: float) -> Pilot:
        """`held` are the jobs that an earlier controller gave it, oldest first."""
        gpus, deadline = offer.gpus, offer.deadline or math.inf
        lifetime, expected = offer.lifetime or math.inf, self.pilots.get(name)
        if expected and expected.asked_at is not None:
            gpus = gpus[: expected.capacity[GPUS]]  # any others that it sees are not ours
            deadline = max(deadline, expected.asked_at + lifetime)  # its clock may be behind
            if len(gpus) < expected.capacity[GPUS]:
                self.finds_gpus = False
        size = Resources(offer.cores, offer.memory, len(gpus), offer.lifetime)
        pilot = self.pilots[name] = Pilot(name, self.queue, size, now)
        pilot.joined, pilot.gpus, pilot.by_hand = True, gpus, expected is None
        pilot.closing = bool(expected and expected.closing)
        pilot.deadline = min(deadline, now + lifetime)  # or ahead
        self._cores += offer.cores
        for task in held:
            if task in self._main.holders:
                self._main.vacate(task)
                task.began = task.began or now
                self.seat(task, pilot)
        return pilot

    def seat(self, task: Task, pilot: Selector) -> None:
        task.demand = self.demand(task.resources)
        pilot.occupy(task)
        self._claim_named(task, pilot)

    def leave(self, name: str) -> None:
        if (pilot := self.pilots.pop(name, None)) and pilot.joined:
            self._cores -= pilot.capacity[CORES]
            self.queue.version += 1  # a retry may have been waiting for it

    def takes(self, task: Task) -> bool:
        rules, asked = self.rules, task.resources
        if rules.only_pilots:
            return True
        odd = asked.nodes > 1 or asked.tasks > 1 or asked.components or asked.cores > rules.cores
        if asked.pin or task is self.spurned or (task.avoid and not self._has_other_node(task)):
            return False
        if (
            not self.is_open
            or odd
            or task.record.outgrew
            or task.job.rule.name in rules.direct_rules
        ):
            return False
        if 0 < rules.memory < asked.memory or 0 < rules.gpus < asked.gpus:
            return False
        if asked.gpus and not self.finds_gpus:
            return False
        if rules.node and (0 < rules.node.memory < asked.memory or rules.node.gpus < asked.gpus):
            return False
        seconds = self.expected(task) or self.longest.get(task.record.rule, 0.0)
        return seconds <= min(LONGEST_SHORT_JOB, rules.time / 2)

    def expected(self, task: Task) -> float | None:
        """Its own last time; else what its rule's jobs take; else what it declares."""
        if task.record.seconds is None and not task.job.rule.resources_vary:
            rule = self.tally.rules.get(task.record.rule)
            if rule and rule.runs:
                return max(rule.seconds / rule.runs, 1e-3)
        return task.estimate

    def time_needed(self, task: Task, lifetime: float) -> float:
        """What a pilot must have left to start it. A fresh one of the site's own always has."""
        limit = task.resources.time
        if limit and limit <= lifetime / 2:
            return limit
        if (seconds := self.expected(task)) is None:
            return min(LONGEST_SHORT_JOB, lifetime / 4)
        needed = seconds * _MARGIN
        return needed if self.rules.only_pilots else min(needed, lifetime / 2)

    def suits(self, pilot: Pilot, task: Task, now: float) -> bool:
        if pilot.closing or pilot.node in self.shunned or not pilot.holds(task.demand):
            return False
        if pilot.node in task.avoid and self._has_other_node(task):
            return False
        return pilot.deadline - now >= self.time_needed(task, pilot.lifetime)

    def _has_other_node(self, task: Task) -> bool:
        demand = self.demand(task.resources)
        return any(
            pilot.joined and not pilot.closing and pilot.holds(demand)
            for pilot in self.pilots.values()
            if pilot.node not in task.avoid and pilot.node not in self.shunned
        )

    def startable(self, task: Task, count: int) -> int:
        """How many of `count` such jobs the run's named resources would allow now."""
        free = self._main.free
        shares = (free.get(name, 0) // amount for name, amount in task.resources.named if amount)
        return max(0, min([count, *shares]))

    def outcasts(self) -> Iterator[Task]:
        """Withdraw the jobs that have turned out not to belong here."""
        for shape in list(self.queue.shapes.values()):
            while shape.count and not self.takes(task := shape.first()[-1]):
                withdraw(task)
                yield task

    def select(self, now: float) -> Iterator[Task]:
        """Every free core gets a job before any pilot is sent more than it can start."""
        if not self.queue.waiting:
            return
        hungry = [
            pilot
            for pilot in self.pilots.values()
            if (pilot.freed or pilot.free[CORES] > 0) and pilot.joined and not pilot.closing
        ]
        named = {name for key in self.queue.shapes for name, _ in key} - _OWN
        fed = []
        for pilot in hungry:
            if pilot.has_news or named:
                fed.append(pilot)
                yield from self._feed(pilot, named, now, ahead=False)
        for pilot in fed:
            is_proven = self.proven is None or pilot.node in self.proven
            if pilot.free[CORES] <= 0 and not pilot.jammed and is_proven:
                yield from self._feed(pilot, named, now, ahead=True)

    def _feed(self, pilot: Pilot, named: set[str], now: float, *, ahead: bool) -> Iterator[Task]:
        for name in named:
            pilot.free[name] = self._main.free.get(name, 0)
        pilot.freed = True
        verdicts: dict[tuple[object, ...], bool] = {}

        def allows(task: Task) -> bool:
            record = task.record
            alike = record.rule, task.resources, task.estimate, record.seconds, record.outgrew
            if task.avoid or (verdict := verdicts.get(alike)) is None:
                # Cores are not kept for a job that waits for a named resource, perhaps for days.
                wanted = self.takes(task) and (not named or self.startable(task, 1) > 0)
                verdict = wanted and self.suits(pilot, task, now)
                if not task.avoid:
                    verdicts[alike] = verdict
            return verdict

        # No pilot gets more than its share of what is left, which keeps the run's tail short.
        share = self.queue.waiting * pilot.capacity[CORES] // (2 * self._cores)
        depth = partial(self._depth, pilot.capacity[CORES], share if ahead else 0)
        for task in pilot.select(now, depth, allows):
            self._claim_named(task, pilot)
            if pilot.deadline < math.inf:
                task.needs = self.time_needed(task, pilot.lifetime)
            pilot.recalled.discard(task)
            pilot.last_used = now
            yield task

    def _claim_named(self, task: Task, pilot: Selector) -> None:
        if task.resources.named:
            self._main.occupy(task)
            task.holder = pilot

    def _depth(self, cores: int, share: int, task: Task) -> int:
        recent = self.tally.rules[task.record.rule].recent
        if recent is None or not share or task.band or task.resources.gpus or task.resources.named:
            return 0
        if max(recent, task.record.seconds or 0) >= _WORTH_SENDING_AHEAD:
            return 0
        each = min(_AHEAD_JOBS, math.ceil(_AHEAD_SECONDS / max(recent, 1e-4)))
        return cores + min(cores * each, share)
