"""Feed a site's pilots with short jobs."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Final

from msgspec import Struct

from jobyard.model.messages import Offer
from jobyard.model.partition import Partition
from jobyard.model.resources import Resources
from jobyard.schedule.ready import Demand, ReadyQueue, withdraw
from jobyard.schedule.selection import Selector
from jobyard.schedule.task import ResourceHolder, Task

CORES: Final = "pilot cores"
MEMORY: Final = "pilot memory"
GPUS: Final = "pilot gpus"
_TIME: Final = "pilot time"  # never runs out; it only keeps jobs of unlike times in separate heaps
_AGAIN: Final = "pilot retry"  # likewise for retries, which some pilots may not take
_OWN: Final = frozenset({CORES, MEMORY, GPUS, _TIME, _AGAIN})  # all else is a named resource
_KIND: Final = "pilot kind "  # with a kind's name and an amount of 0, it keeps heaps apart too
_ENDLESS: Final = 1 << 62
LONGEST_SHORT_JOB: Final = 1800.0
_MARGIN: Final = 1.5  # on a remembered time
_WORTH_SENDING_AHEAD: Final = 2.0  # seconds; beside a longer job, a round trip costs nothing
_AHEAD_SECONDS: Final = 0.5
_AHEAD_JOBS: Final = 64  # for each core


class PilotRules(Struct, eq=False):
    """The limits on a kind of pilots. They are lowered to what the site turns out to allow."""

    most: int
    cores: int
    time: float
    idle: float
    memory: int = 0  # 0: as much as the jobs ask for
    gpus: int = 0
    node: Resources | None = None  # that they must fit
    only_pilots: bool = False  # the site takes no submissions
    kind: str = ""
    partition: Partition = Partition()
    is_plain: bool = True  # its jobs have no site options of their own
    is_open: bool = True  # false once it is known that no such pilot can run
    shortest_life: float = math.inf  # of one that turned out too short for `longest_limit`
    fewest_jobs: int = 0  # that a rule must have for such pilots to be worth it

    @property
    def longest_limit(self) -> float:
        """The most time that a job may declare, so that a pilot has a while to start such jobs."""
        seconds = min(self.time, self.shortest_life)
        return max(seconds * 0.75, seconds - LONGEST_SHORT_JOB)

    def memory_for(self, resources: Resources) -> int:
        """Give what a job states, or else what it would get by itself; 0 if that is unknown."""
        return resources.memory or self.partition.default_memory(resources)


class Pilot(Selector):
    """One pilot's resources. Until it joins it has the size asked for, and takes no jobs."""

    gpu_resource = GPUS

    def __init__(self, name: str, queue: ReadyQueue, size: Resources, now: float) -> None:
        capacity = {CORES: size.cores, MEMORY: size.memory, GPUS: size.gpus, _TIME: _ENDLESS}
        super().__init__({**capacity, _AGAIN: _ENDLESS}, queue)
        self.name = name
        self.node = ""
        self.kind = ""
        self.is_tight = False  # its memory is only what some jobs have stated
        self.asked_at: float | None = None  # unless another controller or a person started it
        self.by_hand = False
        self.joined = False
        self.closing = False
        self.is_saturated = False  # none of its cores will be free soon
        self.lifetime = size.time or math.inf
        self.deadline = math.inf
        self.last_used = now
        self.recalled: set[Task] = set()

    def holds(self, demand: Demand) -> bool:
        return all(amount <= self.capacity[name] for name, amount in demand if name in _OWN)


def copies(demand: Demand, room: Mapping[str, float]) -> int:
    """How many such jobs fit in this much of a pilot."""
    return max(0, int(min(room[name] // amount for name, amount in demand if name in _OWN)))


@lru_cache(maxsize=1024)
def _demand(resources: Resources, rules: PilotRules) -> Demand:
    # A job that is too long for the pilots at hand must not hold up shorter ones.
    seconds = math.ceil(resources.time or 0)
    amounts = resources.cores, rules.memory_for(resources), resources.gpu_load, seconds
    own = zip((CORES, MEMORY, GPUS, _TIME), amounts, strict=True)
    return *(part for part in own if part[1]), (_KIND + rules.kind, 0), *resources.named


class PilotPool:
    def __init__(self, rules: PilotRules, main: Selector) -> None:
        self.rules = rules  # of the usual kind
        self.rules_for: Callable[[str, Resources], PilotRules | None] = lambda *_: self.rules
        self.most = rules.most  # of all kinds together
        self.queue = ReadyQueue({CORES: rules.cores, _TIME: _ENDLESS, _AGAIN: _ENDLESS})
        self.pilots: dict[str, Pilot] = {}
        self.is_open = True  # false once it is known that no pilot can run here
        self.finds_gpus = True  # false once a pilot has found fewer than were asked for
        self.longest: dict[str, float] = {}  # by rule, how long a job is known to have run
        self.avoided: frozenset[str] = frozenset()  # nodes whose pilots get no jobs
        self.proven: Container[str] | None = None  # if set, only these nodes get jobs ahead
        self.probe_job: Task | None = None  # it is to be submitted by itself
        self._main = main
        self._cores = 0

    def rules_of(self, task: Task) -> PilotRules:
        """Give the rules of the pilots for a job that the pool takes."""
        return self.rules_for(task.record.rule, task.resources) or self.rules

    def demand(self, task: Task, resources: Resources, *, again: bool = False) -> Demand:
        demand = _demand(resources, self.rules_of(task))
        return (*demand, (_AGAIN, 1)) if again else demand

    def avoid(self, nodes: Iterable[str]) -> None:
        before, self.avoided = self.avoided, frozenset(nodes)
        self.queue.version += before != self.avoided

    def expect(self, name: str, size: Resources, now: float, kind: str = "") -> None:
        self.pilots[name] = pilot = self.planned(size, now, kind)
        pilot.name, pilot.asked_at = name, now

    def inherit(self, name: str, size: Resources | None, now: float, kind: str) -> None:
        """Expect a pilot that an earlier controller asked for. With no `size`, guess it."""
        size = size or Resources(self.rules.cores, self.rules.memory, time=self.rules.time)
        self.expect(name, size, now, kind)
        self.pilots[name].asked_at = None

    def planned(self, size: Resources, now: float, kind: str) -> Pilot:
        pilot = Pilot("", self.queue, size, now)
        pilot.kind, pilot.is_tight = kind, bool(size.memory and not self.rules.memory)
        return pilot

    def join(self, name: str, offer: Offer, held: Collection[Task], now: float) -> Pilot:
        """Let a pilot take jobs. `held` are those from an earlier controller, oldest first."""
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
        if expected:
            pilot.closing, pilot.kind = expected.closing, expected.kind
            pilot.is_tight = expected.is_tight
        pilot.deadline = min(deadline, now + lifetime)  # or ahead
        self._cores += offer.cores
        for task in held:
            if task in self._main.holders:
                self._main.vacate(task)
                task.began = task.began or now
                self.assign(task, pilot)
        return pilot

    def assign(self, task: Task, pilot: ResourceHolder) -> None:
        task.demand = self.demand(task, task.resources)
        pilot.occupy(task)
        self._claim_named(task, pilot)

    def leave(self, name: str) -> None:
        if (pilot := self.pilots.pop(name, None)) and pilot.joined:
            self._cores -= pilot.capacity[CORES]
            self.queue.version += 1  # a retry may have been waiting for it

    def takes(self, task: Task) -> bool:
        asked = task.resources
        if self.rules.only_pilots:
            return True
        if not self.is_open or asked.nodes > 1 or asked.tasks > 1 or asked.components:
            return False
        if asked.pin or task.record.outgrew or task is self.probe_job:
            return False
        rules = self.rules_for(task.record.rule, asked)
        if not rules or not rules.is_open or (task.avoid and not self._has_other_node(task)):
            return False
        memory = rules.memory_for(asked)
        if asked.cores > rules.cores or 0 < rules.memory < memory or 0 < rules.gpus < asked.gpus:
            return False
        if (asked.gpus and not self.finds_gpus) or (asked.time or 0) > rules.longest_limit:
            return False
        if rules.fewest_jobs and task.tally and sum(task.tally.counts.values()) < rules.fewest_jobs:
            return False
        if rules.node and (0 < rules.node.memory < memory or rules.node.gpus < asked.gpus):
            return False
        seconds = self.expected(task) or self.longest.get(task.record.rule, 0.0)
        # Only a pilot can share a GPU, so it is worth having for a long job too.
        return seconds <= min(math.inf if asked.gpu_share else LONGEST_SHORT_JOB, rules.time / 2)

    def expected(self, task: Task) -> float | None:
        """Estimate a job's seconds: its last time, else its rule's mean, else what it declares."""
        if task.record.seconds is None and not task.job.rule.resources_vary:
            rule = task.tally
            if rule and rule.runs:
                return max(rule.seconds / rule.runs, 1e-3)
        return task.estimate

    def time_needed(self, task: Task, lifetime: float) -> float:
        """Give the seconds that a pilot must have left for a job. A new one of ours always has."""
        limit = task.resources.time
        if limit and (limit <= lifetime / 2 or not self.rules.only_pilots):
            return limit
        if (seconds := self.expected(task)) is None:
            return min(LONGEST_SHORT_JOB, lifetime / 4)
        needed = seconds * _MARGIN
        return needed if self.rules.only_pilots else min(needed, lifetime / 2)

    def serves(self, pilot: Pilot, task: Task, demand: Demand) -> bool:
        """Whether a pilot is of the kind and the size for a job."""
        rules = self.rules_of(task)
        is_its_kind = rules.is_plain if pilot.by_hand else rules.kind == pilot.kind
        may_starve = pilot.is_tight and not rules.memory_for(task.resources)
        return (is_its_kind or rules.only_pilots) and not may_starve and pilot.holds(demand)

    def suits(self, pilot: Pilot, task: Task, now: float) -> bool:
        if pilot.closing or pilot.node in self.avoided or not self.serves(pilot, task, task.demand):
            return False
        if pilot.node in task.avoid and self._has_other_node(task):
            return False
        return pilot.deadline - now >= self.time_needed(task, pilot.lifetime)

    def _has_other_node(self, task: Task) -> bool:
        demand = self.demand(task, task.resources)
        return any(
            pilot.joined and not pilot.closing and self.serves(pilot, task, demand)
            for pilot in self.pilots.values()
            if pilot.node not in task.avoid and pilot.node not in self.avoided
        )

    def startable(self, task: Task, count: int) -> int:
        """How many of `count` such jobs the run's named resources would allow now."""
        free = self._main.free
        shares = (
            int(free.get(name, 0)) // amount for name, amount in task.resources.named if amount
        )
        return max(0, min([count, *shares]))

    def withdraw_unsuited(self) -> Iterator[Task]:
        """Withdraw the jobs that have turned out not to belong here."""
        for shape in list(self.queue.shapes.values()):
            while shape.count and not self.takes(task := shape.first_task()):
                withdraw(task)
                yield task

    def select(self, now: float) -> Iterator[Task]:
        """Hand jobs to pilots. Every free core gets one before any pilot is sent jobs ahead."""
        if not self.queue.waiting:
            return
        with_room = [
            pilot
            for pilot in self.pilots.values()
            if (pilot.freed or pilot.free[CORES] > 0) and pilot.joined and not pilot.closing
        ]
        named = {name for key in self.queue.shapes for name, amount in key if amount} - _OWN
        fed = []
        for pilot in with_room:
            if pilot.has_news or named:
                fed.append(pilot)
                yield from self._feed(pilot, named, now, ahead=False)
        for pilot in fed:
            is_proven = self.proven is None or pilot.node in self.proven
            if pilot.free[CORES] <= 0 and not pilot.is_saturated and is_proven:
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

    def _claim_named(self, task: Task, pilot: ResourceHolder) -> None:
        if task.resources.named:
            self._main.occupy(task)
            task.holder = pilot

    def _depth(self, cores: int, share: int, task: Task) -> int:
        recent = task.tally.recent if task.tally else None
        if recent is None or not share or task.group or task.resources.gpus or task.resources.named:
            return 0
        if max(recent, task.record.seconds or 0) >= _WORTH_SENDING_AHEAD:
            return 0
        each = min(_AHEAD_JOBS, math.ceil(_AHEAD_SECONDS / max(recent, 1e-4)))
        return cores + min(cores * each, share)
