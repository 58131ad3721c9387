"""Say what jobs wait for, from the store alone. `why`, `status` and the pages share the words."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Mapping
from typing import Final, Protocol

from jobyard.model.errors import JobyardError, abridge, count
from jobyard.model.job import LOCAL
from jobyard.model.records import (
    IN_FLIGHT,
    AllocationKind,
    AllocationRecord,
    Attempt,
    JobRecord,
    State,
)
from jobyard.model.resources import Resources, describe_amount
from jobyard.model.units import format_duration, format_size
from jobyard.queries.runs import Runs
from jobyard.schedule.capacity import Capacity, place_on
from jobyard.schedule.ready import Demand
from jobyard.schedule.shares import cores_of

TROUBLE: Final = (State.FAILED, State.HELD, State.CANCELLED)
_NO_CONTROLLER: Final = "a controller, which `jobyard wait` starts"


class Waits:
    """Describes the waits of any number of jobs, after one look at what is under way."""

    def __init__(
        self,
        runs: Runs,
        under_way: Iterable[Attempt],
        allocations: Mapping[str, AllocationRecord],
        unjudged: Container[str],
    ) -> None:
        self._runs = runs
        self._allocations = allocations
        self._unjudged = unjudged
        self._open = {attempt.order.job: attempt for attempt in under_way}
        self._used: dict[str, float] = defaultdict(int)
        holders = defaultdict(list)
        self._pilots: dict[str, list[AllocationRecord]] = defaultdict(list)  # by site
        for one in allocations.values():
            if not one.closed and one.site != LOCAL:
                self._used[place_on(one.site)] += one.kind is not AllocationKind.BY_HAND
                if one.kind is not AllocationKind.JOB:
                    self._pilots[one.site].append(one)
        for job, attempt in self._open.items():
            site = allocations[attempt.allocation].site if attempt.allocation in allocations else ""
            for name, amount in self._demand(site or LOCAL, attempt.order.resources, attempt.run):
                self._used[name] += 0 if name == place_on(site) else amount
                holders[name].append(job)
        self._holders = {name: abridge(jobs) for name, jobs in holders.items()}
        self._busy = {attempt.allocation for attempt in self._open.values() if attempt.started}

    def _demand(self, site: str, resources: Resources, wanted_by: int) -> Demand:
        """What a job takes, with its run's share of the cores where several have one."""
        demand, run = Capacity.demand(site, resources), self._runs.of(wanted_by)
        if site == LOCAL and run and cores_of(run.share) in self._runs.state.capacity:
            return *demand, (cores_of(run.share), resources.cores)
        return demand

    def describe(self, record: JobRecord, blockers: list[str]) -> str:
        """Say what is happening to a job that is not done. `blockers` are the jobs it awaits."""
        if record.state in IN_FLIGHT and record.id in self._open:
            return self.flight(record, ended=False)
        return self.obstacle(record, blockers) or "; ".join(
            filter(None, (record.reason, self.lack(record)))
        )

    def flight(self, record: JobRecord, *, ended: bool) -> str:
        attempt = self._open[record.id]
        allocation = self._allocations.get(attempt.allocation)
        if ended:
            text = f"attempt {record.attempts} has ended on {attempt.node}"
        elif attempt.started:
            elapsed = format_duration(max(0, time.time() - attempt.started))
            text = f"attempt {record.attempts} has been running on {attempt.node} for {elapsed}"
        elif not allocation or allocation.kind is not AllocationKind.JOB:
            text = "it is next in line at its worker"
        else:
            text = f"it is queued on {allocation.site} as {allocation.native_id or 'a new job'}"
        stopping = f"it is being stopped ({record.reason})" if record.intent else record.reason
        if attempt.order.transfers.buffer:
            from jobyard.buffers.pool_admin import describe_progress

            stopping = describe_progress(attempt.order.transfers.buffer) or stopping
        asks = "" if attempt.started or ended else f"it needs {attempt.order.resources}"
        delay = allocation.reason if allocation else ""
        return "; ".join(filter(None, (text, stopping, delay, asks)))

    def obstacle(self, record: JobRecord | None, blockers: list[str]) -> str:
        """Say what keeps a job from being ready. Nothing if it lacks only resources or its turn."""
        run = self._runs.of(record.run) if record else None
        if record and record.state is State.HELD:
            return f"it is held ({record.reason}); `jobyard release` lets it go"
        if record and record.state in TROUBLE:
            ended = "failed" if record.state is State.FAILED else "was cancelled"
            if run and run.is_durable:
                return f"it {ended} ({record.reason}), and runs only if it is submitted again"
            text = f"it {ended} ({record.reason}); the next run starts it again"
            return text + ", unless its policy says otherwise" * (record.id in self._unjudged)
        if blockers:
            return f"it waits for {abridge(blockers, 5)}"
        if not record or not record.planned or not run or not self._runs.is_going(run):
            is_queued = run and run.is_durable
            return f"it waits for {_NO_CONTROLLER if is_queued else '`jobyard run`'}"
        if record.state is State.DONE:
            return "it waits for the next `jobyard run`"
        if run.note:
            return f"nothing new starts, because {run.note}"
        if record.not_before > time.time() or record.reason.startswith("it may not start"):
            return record.reason
        return ""

    def lack(self, record: JobRecord, disk_used: int | None = None) -> str:
        """Say what a ready job asks for, what is free, and which jobs are ahead of it."""
        run, state, site = self._runs.of(record.run), self._runs.state, record.site
        demand = self._demand(site, record.asks, record.run)
        free = {name: max(0, state.capacity.get(name, 0) - self._used[name]) for name, _ in demand}
        short = [name for name, amount in demand if amount > free[name]]
        line = [job for job in state.line.get(site, ()) if job not in self._open]
        before = line[: line.index(record.id)] if record.id in line else line
        if note := state.site_notes.get(site):
            cause = note
        elif short:
            cause = "it waits for resources"
        elif run and run.disk is not None and record.turn:
            taken = (
                "" if disk_used is None else f"temporary files take {format_size(disk_used)} of "
            )
            budget = f"the budget of {format_size(run.disk)}"
            cause = f"it waits for disk space ({taken or 'within '}{budget})"
        elif site != LOCAL:
            cause = f"it waits for a pilot or a place on {site}{self._describe_pilots(site)}"
        else:
            cause = "it waits its turn" if before else "it has yet to start"
        amounts = (_describe_free(name, left, state.capacity) for name, left in free.items())
        owner = "the runs have" if len(self._runs.live) > 1 else "the run has"
        text = f"{cause}: it needs {record.asks}, and {owner} {', '.join(amounts)} free"
        ahead = []
        if holders := next(filter(None, map(self._holders.get, short or free)), ""):
            ahead.append(f"{holders} (under way)")
        if before:
            ahead.append(f"{abridge(before)} ({'' if record.id in line else 'first '}in line)")
        return f"{text}; ahead of it: {', then '.join(ahead)}" if ahead else text

    def _describe_pilots(self, site: str) -> str:
        if not (pilots := self._pilots[site]):
            return ""
        busy = sum(one.name in self._busy for one in pilots)
        reasons = abridge(dict.fromkeys(one.reason for one in pilots if one.reason))
        return f" ({count(len(pilots), 'pilot')}, {busy} at work{f'; {reasons}' * bool(reasons)})"


def _describe_free(name: str, free: float, capacity: Mapping[str, int]) -> str:
    whole = capacity.get(name, 0)
    if name.startswith((place_on(""), "cores of ")):
        return f"{free:g} of {whole} {name}"
    left = format_size(int(free)) if name == "memory" else f"{free:g}"
    return f"{left} of {describe_amount(name, whole)}"


class Linked(Protocol):
    row: int
    state: State
    parents: tuple[int, ...]


def blocked_rows(jobs: Collection[Linked], by: Container[State]) -> set[int]:
    """The waiting jobs that need, through any others, a job in one of these states."""
    stack = [job.row for job in jobs if job.state in by]
    children = defaultdict(list)
    for job in jobs if stack else ():
        for parent in job.parents if job.state is State.WAITING else ():
            children[parent].append(job.row)
    blocked: set[int] = set()
    while stack:
        rows = children.pop(stack.pop(), ())
        blocked.update(rows)
        stack += rows
    return blocked


def only_holds_remain(counts: Counter[State], jobs: Iterable[Linked]) -> bool:
    """Whether no job can start, in this run or the next, until one is released."""
    may_start = (*IN_FLIGHT, State.FAILED, State.CANCELLED)
    if not counts[State.HELD] or any(counts[state] for state in may_start):
        return False
    return len(blocked_rows(list(jobs), [State.HELD])) == counts[State.WAITING]


def next_step(counts: Counter[State], jobs: Iterable[Linked], runs: Runs) -> str:
    """Say what it takes for the unfinished jobs to go on, if that takes a person."""
    is_queued = any(run.is_durable for run in runs.live)
    if only_holds_remain(counts, jobs):
        text = "Only held jobs remain" + ", and those that need them" * bool(counts[State.WAITING])
        then = "" if runs.is_served or is_queued else ", then `jobyard run`"
        return f"{text}. To go on: `jobyard release`{then}."
    if runs.has_controller:
        return ""
    if is_queued:
        return f"The submitted jobs wait for {_NO_CONTROLLER}."
    if any(counts[state] for state in IN_FLIGHT):
        return "No controller is running; `jobyard run` adopts the jobs that are under way."
    return "No controller is running. To go on: `jobyard run`." if counts[State.WAITING] else ""


def check_release(records: Iterable[JobRecord], changes: Mapping[str, float], runs: Runs) -> str:
    """Refuse to release jobs that would only be held again. Else say what they still wait for."""
    hint = ""
    for record in records:
        run = runs.of(record.run)
        is_going = runs.is_going(run)
        if not is_going and run and run.is_durable:  # the release starts a controller
            continue
        capacity = runs.state.capacity if is_going else run.capacity if run else {}
        asks = dict(Capacity.demand(record.site, record.asks))
        if record.site == LOCAL:
            asks |= {name: int(one.amount) for name, one in (record.overrides or {}).items()}
            asks |= {name: int(amount) for name, amount in changes.items()}
        for name, amount in asks.items():
            if amount > (most := capacity.get(name, amount)):
                needs = f"{record.id} needs {describe_amount(name, amount)}"
                has = describe_amount(name, most)
                if not is_going:
                    return f"{needs}; the last run had {has}, so give the next more."
                raise JobyardError(
                    f"nothing was released: {needs}, but the run has {has}",
                    "Release it with less, or leave it for a run that has more.",
                )
        if not is_going:
            hint = "No controller is running for them; `jobyard run` starts them."
    return hint
