"""The state machine of a run. Its public methods are the events; `take` has the instructions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from heapq import heappop, heappush
from random import Random
from typing import TYPE_CHECKING, Final

from jobyard.model.job import LOCAL, Job
from jobyard.model.outcome import EXPIRED, Cause, Outcome
from jobyard.model.policy import Action, Policy
from jobyard.model.records import FINAL, IN_FLIGHT, JobRecord, State
from jobyard.model.resources import Resources
from jobyard.plan.graph import Graph
from jobyard.schedule import exit_policy, overrides, periodic, ranking
from jobyard.schedule.bundles import Band, Bundles
from jobyard.schedule.capacity import Capacity, place_on
from jobyard.schedule.exit_policy import STATE_AFTER, Verdict
from jobyard.schedule.pilots import PilotPool
from jobyard.schedule.ready import ReadyQueue, withdraw
from jobyard.schedule.selection import Selector
from jobyard.schedule.stages import combined
from jobyard.schedule.tally import Tally
from jobyard.schedule.task import (
    LEGAL_MOVES,
    Check,
    Discard,
    Grew,
    Instruction,
    Moved,
    Stage,
    Start,
    StartTogether,
    Stop,
    Task,
)
from jobyard.schedule.temporary import Readers

if TYPE_CHECKING:
    from jobyard.schedule.disk_gate import DiskGate

_AHEAD_SECONDS: Final = 0.2  # of short jobs, that a worker may hold for each core
_AHEAD_JOBS: Final = 64  # for each core
_DEFERRED: Final = "it may not start before"


class Scheduler:
    def __init__(
        self, capacity: Capacity, *, keep_going: bool = False, serial: int = 0, seed: int = 0
    ) -> None:
        self.now = 0.0
        self.tasks: dict[str, Task] = {}
        self.capacity = capacity
        self.selector = Selector(capacity.amounts())
        self.selector.gpus = capacity.gpus
        self.pools: dict[str, PilotPool] = {}  # by site
        self.tally = Tally()
        self.readers = Readers(Graph([], {}, set()))
        self.bundles = Bundles({})
        self.gate: DiskGate | None = None  # set before `add`, for a run that minds the disk
        self.sends_ahead = True
        self.stages = False  # someone answers `Stage`
        self._unstaged = ReadyQueue({})
        self._after_staging: dict[Task, tuple[int, int]] = {}
        self.halted = ""  # why nothing new starts
        self.in_flight: dict[Task, None] = {}
        self._keep_going = keep_going
        self._serial = serial
        self._random = Random(seed)
        self._instructions: list[Instruction] = []
        self._timers: list[tuple[float, int, Task]] = []
        self._timers_set = 0
        self._sleeping: set[Task] = set()  # those that a timer will set going

    def take(self) -> list[Instruction]:
        instructions, self._instructions = self._instructions, []
        return instructions

    @property
    def is_busy(self) -> bool:
        """Whether anything more will happen without a person's help."""
        if self._instructions or any(not task.stray for task in self.in_flight):
            return True
        gated = self.gate and self.gate.waiting and not self.gate.stalled
        return not self.halted and bool(self._has_queued() or gated or self.bundles.changed)

    @property
    def has_room_to_give(self) -> bool:
        """Whether the disk budget may let more jobs start at the next `dispatch`."""
        return bool(self.gate and self.gate.has_news and self.gate.waiting and not self.halted)

    @property
    def next_timer(self) -> float:
        return self._timers[0][0] if self._timers else math.inf

    def time_left(self) -> float | None:
        running = sum(task.resources.cores for task in self.in_flight if task.site != LOCAL)
        return self.tally.time_left(self.in_flight, running or self.capacity.cores, self.now)

    def add_pool(self, site: str, pool: PilotPool) -> None:
        self.pools[site], pool.tally = pool, self.tally

    # The graph

    def adopt(self, job: Job, record: JobRecord) -> Task:
        """Know a job that is in no graph, so that it can be ended, held or released."""
        if job.id not in self.tasks:
            self.tasks[job.id] = Task(job, record, Policy(), stray=True)
        return self.tasks[job.id]

    def resume(self, task: Task, site: str, resources: Resources, gpus: Iterable[str]) -> None:
        """An earlier controller had handed this job out."""
        if task.record.state not in IN_FLIGHT:
            self._reopen(task)
            self._move(task, State.QUEUED)
        task.site, task.resources, task.gpus = site, resources, tuple(gpus)
        task.demand = self.capacity.demand(site, resources)
        task.idle_since = self.now if task.record.state is State.QUEUED else None
        self.selector.occupy(task)
        self.in_flight[task] = None

    def add(self, graph: Graph, tasks: Sequence[Task], typical: Mapping[str, float]) -> None:
        """Take on the jobs of `graph` that may have to run, parents first."""
        self.tasks = {task.job.id: task for task in (*self.in_flight, *tasks)}
        self.tally, self.readers = Tally(), Readers(graph)
        for pool in self.pools.values():
            pool.tally = self.tally
        self.bundles = Bundles(graph.pipelines)
        self._enrol(tasks)
        for task in tasks:
            for parent in task.job.awaited:
                if blocker := self.tasks.get(parent.id):
                    self._block(task, blocker)
        ranking.rank(tasks, typical)
        for task in self.tasks.values():
            self.readers.add(task)
        self._open(tasks)
        if self.gate:
            self.gate.open(tasks, self.recall, self.now)

    def grow(
        self, task: Task, jobs: Sequence[Job], tasks: Sequence[Task], typical: Mapping[str, float]
    ) -> None:
        """Answers `Check` for a provisional job: it needs these new `jobs`, parents first.
        `tasks` are those of them that may have to run."""
        self.tasks.update((one.job.id, one) for one in tasks)
        new = set(tasks)
        self._enrol([*tasks, task])
        for one in (*tasks, task):
            for parent in one.job.awaited:
                blocker = self.tasks.get(parent.id)
                if blocker and (blocker in new or self.is_unfinished(parent)):
                    self._block(one, blocker)
        ranking.rank(tasks, typical)
        self._instructions.append(Grew(len(tasks)))
        self._discard(self.readers.grow(task, jobs, tasks))
        if self.gate:
            self.gate.grow(tasks)
        self._open(tasks)
        task.checking = False
        self._advance(task)

    def is_unfinished(self, job: Job) -> bool:
        task = self.tasks.get(job.id)
        return task is not None and task.record.state is not State.DONE

    def _enrol(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            rule = task.job.rule
            if (rule.group and not rule.buffer) or task.job in self.bundles.pipelines:
                pool = self.pools.get(task.site)
                shares = task.site != LOCAL and not (pool and pool.rules.only_pilots)
                self.bundles.enrol(task, has_allocations=shares)

    def _open(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            task.stray = False
            self.tally.add(task)
            if task.record.state in FINAL:
                self._reopen(task)
            self._advance(task)

    def unblock(self, task: Task, blockers: Iterable[Task]) -> None:
        """Let a job start although these, of its parents, will not be done."""
        for blocker in blockers:
            if blocker.children and task in blocker.children:
                blocker.children.remove(task)
                task.blockers -= 1
        self._advance(task)

    def redo(self, task: Task, ancestors: Sequence[Task]) -> None:
        """These run again before `task` does, whatever became of them."""
        for one in ancestors:
            if self.tasks.get(one.job.id) is not one:
                self.tasks[one.job.id] = one
                self.tally.add(one)
        blocked = {one: set(one.children or ()) for one in ancestors}
        for one in (*ancestors, task):
            for parent in one.job.awaited:
                if (blocker := self.tasks.get(parent.id)) in blocked and one not in blocked[
                    blocker
                ]:
                    self._block(one, blocker)
        for one in ancestors:
            self._reopen(one)

    def offer(self, name: str, amount: int) -> None:
        """A named resource that was not known when the run began."""
        if name not in self.selector.capacity:
            self.selector.resize(name, amount)
            self.selector.capacity[name] = amount

    def concede(self, task: Task) -> None:
        """The plan found this job up to date, whatever its record says."""
        self._reopen(task)
        self._move(task, State.DONE)

    def sweep(self, paths: Iterable[str]) -> None:
        """Discard those of these temporary files that an earlier run left behind."""
        self._discard([path for path in paths if self.readers.is_spent(path)])

    def discarded(self, path: str) -> None:
        """A `Discard` has been carried out, or declined."""
        if self.gate:
            self.gate.deleted(path)

    # Answers to `Check`

    def wants_answer(self, task: Task) -> bool:
        """An earlier answer, or a person, may have held the job up since it was asked about."""
        task.checking = task.record.state is State.WAITING and not task.blockers
        if task.band and task.checking:
            task.checking = task.band.lets_check(task)
        return task.checking

    def skip(self, task: Task) -> None:
        task.checking = False
        self._move(task, State.DONE)

    def refuse(self, task: Task, reason: str) -> None:
        task.checking = False
        self._move(task, State.FAILED, reason)

    def need(self, task: Task, producers: Iterable[Task]) -> None:
        """These finished jobs must run again first, because their temporary outputs are gone."""
        task.checking = False
        for new in producers:
            if known := self.tasks.get(new.job.id):
                known.reason, new = new.reason, known
                if new.record.state is not State.DONE:
                    self._block(task, new)
                    continue
            else:
                self.tasks[new.job.id] = new
                self.tally.add(new)
                self._enrol([new])
            new.priority, new.rank = task.priority, task.rank
            self._revive(new)
        if task.band:
            self._advance(task)

    def ready(
        self, task: Task, declared: Callable[[int], Resources], freed: int, input_size: int
    ) -> None:
        """`declared` gives the workflow's resources for an attempt of that number."""
        record = task.record
        task.declared = resources = declared(record.next_attempt)
        if record.overrides:
            task.declared = declared(1)
            resources = overrides.applied(record, task.declared, resources)
        task.checking, task.resources = False, resources
        task.demand = self.capacity.demand(task.site, resources)
        if excess := self.selector.excess(task.demand):
            self.stop(task, State.HELD, f"it {self.capacity.shortage(*excess)}", by_user=False)
            return
        start = max(record.not_before, task.policy.not_before or 0)
        if start > self.now:
            if start > record.not_before:  # a back-off has said why already
                self._explain(task, f"{_DEFERRED} {periodic.moment(start)}")
            self._sleeping.add(task)
            self._set_timer(task, start)
            return
        if record.reason and record.reason.startswith(_DEFERRED):
            self._explain(task, "")
        task.idle_since = task.idle_since or self.now
        if not self.gate or self.gate.lets_through(task, freed, input_size):
            self._enqueue(task, freed, input_size)
        self._review(task)

    def staged(self, task: Task) -> None:
        if task.shape and task.shape.queue is self._unstaged:
            withdraw(task)
            self._offer(task, *self._after_staging.pop(task))

    def _enqueue(self, task: Task, freed: int, input_size: int) -> None:
        if task.job.rule.buffer and self.stages:
            self._unstaged.add(task, freed, input_size)
            self._after_staging[task] = freed, input_size
            self._instructions.append(Stage(task, input_size))
        else:
            self._offer(task, freed, input_size)

    def _offer(self, task: Task, freed: int, input_size: int) -> None:
        if task.band:
            self.bundles.note(task, ready=True)
            for child in task.children or ():
                self._advance(child)
        elif self.pools and (pool := self.pools.get(task.site)) and pool.takes(task):
            task.demand = pool.demand(task.resources, again=bool(task.avoid))
            pool.queue.add(task, freed, input_size)
        else:
            self.selector.queue.add(task, freed, input_size)

    def recall(self, task: Task) -> None:
        """A job that was ready is to be checked again."""
        self._withdraw(task)
        self._advance(task)

    # Attempts

    def dispatch(self) -> None:
        if self.halted:
            return
        for pool in self.pools.values():
            for task in pool.outcasts():
                task.demand = self.capacity.demand(task.site, task.resources)
                self.selector.queue.add(task, 0, 0)
        if self.gate:
            self._admit(self.gate)
        self._start_what_fits(last_resort=True)

    def _start_what_fits(self, *, last_resort: bool) -> None:
        self._queue_bundles(idle=last_resort and not (self.in_flight or self._instructions))
        chosen = self.selector.select(self.now, self._depth)
        for pool in self.pools.values():
            chosen += pool.select(self.now)
        for task in chosen:
            if task.band:
                self._hand_out_bundle(task, task.band)
            else:
                self._hand_out(task)
                self._instructions.append(Start(task))

    def _hand_out(self, task: Task) -> None:
        if task.resources.gpus and (task.site == LOCAL or task.holder is not self.selector):
            assert task.holder
            task.gpus = task.holder.free_gpus(task.resources.gpus)
        self.in_flight[task] = None
        self._move(task, State.QUEUED)
        task.record.attempts += 1

    def _queue_bundles(self, *, idle: bool) -> None:
        for band in self.bundles.form(last_resort=False):
            self._queue_bundle(band)
        for band in self.bundles.form(last_resort=True) if idle and not self._has_queued() else ():
            self._queue_bundle(band)

    def _queue_bundle(self, band: Band) -> None:
        lead, resources = band.stages[0][0], _needs_of(band.stages)
        lead.demand = self.capacity.demand(lead.site, resources)
        if excess := self.selector.excess(lead.demand):
            reason = f"with the jobs that start with it, it {self.capacity.shortage(*excess)}"
            self.stop(lead, State.HELD, reason, by_user=False)
        elif (pool := self.pools.get(lead.site)) and pool.rules.only_pilots:
            lead.demand = pool.demand(resources)
            pool.queue.add(lead, 0, 0)
        else:
            self.selector.queue.add(lead, 0, 0)

    def _hand_out_bundle(self, lead: Task, band: Band) -> None:
        """Each holds its own share of a worker. An allocation is held by the job that is last."""
        stages, holder, whole, needs = band.stages, lead.holder, lead.demand, lead.needs
        assert holder
        self.vacate(lead)
        tasks = [task for stage in stages for task in stage]
        for task in tasks:
            self.bundles.note(task, ready=False)
            task.began, task.needs = self.now, needs * (task is lead)
            if holder is not self.selector:
                self.pools[task.site].seat(task, holder)
            else:
                own = self.capacity.demand(task.site, task.resources)
                task.demand = own if task.site == LOCAL else whole if task is tasks[-1] else ()
                holder.occupy(task)
            self._hand_out(task)
        self._instructions.append(StartTogether(stages, _needs_of(stages)))

    def _admit(self, gate: DiskGate) -> None:
        """The disk's last room goes only to jobs that would otherwise leave cores idle."""

        def could_start(task: Task) -> bool:
            if task.site != LOCAL:
                return True
            self._start_what_fits(last_resort=False)
            return task.resources.cores <= self.selector.free["cores"]

        def is_idle() -> bool:
            self._start_what_fits(last_resort=True)
            busy = self.in_flight or self._instructions or self._unstaged.waiting
            return not (busy or self._has_queued())

        for task, freed, input_size in gate.admit(self.now, could_start, is_idle):
            task.demand = self.capacity.demand(task.site, task.resources)
            self._enqueue(task, freed, input_size)
        if gate.stalled and self.readers.foresees:  # what unknown jobs need can be made again
            self.readers.foresees = False
            self.sweep(gate.budget.files_held())

    def _has_queued(self) -> bool:
        waiting = self.selector.waiting or any(pool.queue.waiting for pool in self.pools.values())
        return bool(waiting or self._sleeping)

    def started(self, task: Task, time: float, node: str) -> None:
        record = task.record
        task.began, task.idle_since = min(time, self.now), None
        record.node, record.result, record.excused = node, None, True
        if record.state is State.QUEUED:
            self._move(task, State.RUNNING, record.reason if record.intent else "")

    def returned(self, task: Task) -> None:
        """The attempt never started, and does not count."""
        record = task.record
        record.attempts -= 1
        self.vacate(task)
        self._move(task, record.intent or State.WAITING, record.reason if record.intent else "")

    def vacate(self, task: Task) -> None:
        """Its processes are gone, though its ending may take longer."""
        self.selector.vacate(task)
        if task.holder:
            task.holder.vacate(task)
        task.holder, task.gpus, task.needs = None, (), 0.0

    def judge(self, task: Task, outcome: Outcome) -> Verdict:
        """Changes nothing: a verdict of done still needs the outputs to be there."""
        record = task.record
        most_memory = self.capacity.memory if task.site == LOCAL else None
        verdict = exit_policy.decide(task, outcome, most_memory, self._random.random)
        if verdict.state is State.DONE:
            return verdict
        if record.intent:
            return Verdict(record.intent, record.reason)
        if verdict.state in (State.WAITING, State.HELD) and (hit := periodic.too_many_starts(task)):
            return Verdict(STATE_AFTER[hit[0]], f"{outcome}; {hit[1]}")
        return verdict

    def end(self, task: Task, outcome: Outcome, verdict: Verdict) -> None:
        record = task.record
        self.vacate(task)
        record.cause = outcome.cause
        record.exit_status = -outcome.signal if outcome.signal else outcome.exit_code
        record.outgrew = verdict.state is not State.DONE and (
            record.outgrew or outcome.detail == EXPIRED
        )
        record.by_user &= record.intent is verdict.state
        record.failures += verdict.spends_retry
        if verdict.state is State.WAITING and exit_policy.made_progress(task, outcome):
            record.forgiven = record.attempts
        record.not_before = self.now + verdict.delay if verdict.delay else 0.0
        task.idle_since = None
        if verdict.raised:
            overrides.remember(record, *verdict.raised)
        if verdict.state is State.DONE:
            record.seconds = round(outcome.wall - outcome.suspended, 3)
            if not task.stray:
                self.tally.rules[record.rule].observe(record.seconds)
        self._move(task, verdict.state, verdict.reason, outcome)

    # People and policies

    def stop(self, task: Task, state: State, reason: str, *, by_user: bool) -> bool:
        """Hold or cancel a job. False if it has ended, is held, or is being stopped already."""
        record = task.record
        if record.state in FINAL or record.state is state:
            return False
        overrules = by_user and state is State.CANCELLED
        if record.intent not in (None, State.WAITING) and not overrules:
            return False
        record.by_user = by_user
        if record.state in IN_FLIGHT:
            record.intent, record.reason = state, reason
            self._instructions.append(Stop(task))
        else:
            self._move(task, state, reason)
        return True

    def release(
        self, task: Task, reason: str, changes: Mapping[str, float], *, by_user: bool
    ) -> bool:
        """A job that is still being stopped for its hold starts again once it has stopped."""
        record = task.record
        if State.HELD not in (record.state, record.intent):
            return False
        for name, amount in changes.items():
            overrides.remember(record, name, amount)
        record.failures, record.not_before, record.by_user = 0, 0.0, by_user
        if by_user:
            record.forgiven = record.attempts
        if record.cause is Cause.MISSED_START:
            record.excused, record.cause = True, None
        if record.intent:
            record.intent, record.reason = State.WAITING, reason
            self._instructions.append(Stop(task))
        else:
            self._move(task, State.WAITING, reason)
        return True

    def refund(self, task: Task, reason: str) -> None:
        """A failure has turned out not to be the job's own."""
        record = task.record
        if record.state is State.FAILED and not self.halted and not task.stray:
            self._move(task, State.WAITING, reason)
        elif record.state is State.HELD and not record.by_user:
            self.release(task, reason, {}, by_user=False)
        elif record.in_series:
            record.failures = max(0, record.failures - 1)

    def halt(self, reason: str) -> None:
        self.halted = self.halted or reason

    def tick(self, now: float) -> None:
        self.now = now
        while self._timers and self._timers[0][0] <= now:
            due, _, task = heappop(self._timers)
            if task.due == due:
                task.due = None
                self._sleeping.discard(task)
                self._advance(task)

    # The one place where a job's state changes

    def _move(
        self, task: Task, state: State, reason: str = "", outcome: Outcome | None = None
    ) -> None:
        record = task.record
        previous = record.state
        assert state in LEGAL_MOVES[previous], f"{record.id}: {previous} to {state}"
        opened = not record.in_series and state is not State.DONE and state is not State.WAITING
        if opened:
            record.serial = self._serial = self._serial + 1
            record.attempts = record.failures = record.forgiven = 0
            record.cause, record.in_series = None, True
        self._instructions.append(
            Moved(task, previous, state, reason, outcome, opened, record.in_series)
        )
        record.state, record.reason = state, reason
        if not task.stray:
            counts = self.tally.rules[record.rule].counts
            counts[previous] -= 1
            counts[state] += 1
        if state not in IN_FLIGHT:
            self._leave(task, state)
        self._advance(task)

    def _explain(self, task: Task, reason: str) -> None:
        """Change why a job waits, which is no event."""
        state, task.record.reason = task.record.state, reason
        self._instructions.append(Moved(task, state, state, reason, None, False, False))

    def _leave(self, task: Task, state: State) -> None:
        """Keep the queues in step with a job that is no longer waiting its turn or in flight."""
        record = task.record
        self.in_flight.pop(task, None)
        self._withdraw(task)
        self._sleeping.discard(task)
        record.intent, task.due = None, None
        if state is not State.WAITING:
            task.idle_since = None
        if state is State.HELD:
            record.since = self.now
        elif state in FINAL:
            record.in_series, record.excused, record.not_before = False, False, 0.0
        if task.delays:
            self._give_way(task)
        if self.gate:
            self.gate.settle(task)
        if state is State.DONE:
            self._discard(self.readers.finish(task))
            children, task.children = task.children or (), None
            for child in children:
                child.blockers -= not _are_banded(child, task)
                self._advance(child)
        elif state is State.FAILED and not self._keep_going and not task.stray:
            self.halt(f"{record.id} failed")

    def _discard(self, paths: list[str]) -> None:
        self._instructions += map(Discard, paths)
        if self.gate:
            self.gate.expect_deletion(paths)

    def _advance(self, task: Task) -> None:
        if task.stray:
            return
        idle = task.record.state is State.WAITING and not task.blockers and not task.ticket
        if task.band:
            idle = idle and task.band.lets_check(task)
        if idle and not task.checking and task not in self._sleeping:
            task.checking = True
            self._instructions.append(Check(task))
        else:
            self._review(task)

    def _review(self, task: Task) -> None:
        """Apply the periodic policy, or set a timer for when it applies."""
        if not task.policy.periodic and task.policy.start_window is None:
            return
        deadline = None if task.record.intent else periodic.next_deadline(task)
        if deadline is None:
            return
        demand = self.capacity.demand(task.site, task.resources)  # its own may be a pilot's
        if deadline.action is Action.RELEASE and self.selector.excess(demand):
            return  # it would only be held again
        if deadline.time > self.now:
            self._set_timer(task, deadline.time)
            if deadline.is_awaited:
                self._sleeping.add(task)
        elif deadline.action is Action.RELEASE:
            self.release(task, deadline.reason, {}, by_user=False)
        else:
            self.stop(task, STATE_AFTER[deadline.action], deadline.reason, by_user=False)
            task.record.cause = deadline.cause or task.record.cause

    def _set_timer(self, task: Task, due: float) -> None:
        if task.due is None or due < task.due:
            task.due = due
            self._timers_set += 1
            heappush(self._timers, (due, self._timers_set, task))

    def _reopen(self, task: Task) -> None:
        if task.record.state is not State.WAITING:
            task.record.by_user = False
            self._move(task, State.WAITING)

    def _revive(self, producer: Task) -> None:
        """Its outputs must not be rewritten under a reader, nor read while they are."""
        for reader in self.readers.of(producer.job):
            if reader in self.in_flight:
                reader.delays += (producer,)
                producer.blockers += 1
            else:
                self._block(reader, producer)
                self._withdraw(reader)
                reader.idle_since = None
        for parent in producer.job.parents:  # one may be being made again too
            if (known := self.tasks.get(parent.id)) and known.record.state is not State.DONE:
                self._block(producer, known)
        self.readers.add(producer)
        self._reopen(producer)

    def _give_way(self, reader: Task) -> None:
        """Its attempt is over. The producers that waited for that go before any other."""
        producers, reader.delays, reader.idle_since = reader.delays, (), None
        for producer in producers:
            if reader.record.state is not State.DONE:
                self._block(reader, producer)
            producer.blockers -= 1
            self._advance(producer)

    def _withdraw(self, task: Task) -> None:
        withdraw(task)
        if task.band:
            self.bundles.note(task, ready=False)

    @staticmethod
    def _block(task: Task, blocker: Task) -> None:
        task.blockers += not _are_banded(task, blocker)
        if blocker.children is None:
            blocker.children = []
        blocker.children.append(task)

    def _depth(self, task: Task) -> int:
        """How many jobs a worker may hold when it is sent this one ahead of its turn."""
        recent = self.tally.rules[task.record.rule].recent
        if recent is None or max(recent, task.record.seconds or 0) >= ranking.SHORT:
            return 0
        if task.site != LOCAL or task.band or not self.sends_ahead:
            return 0
        if task.resources.gpus or task.resources.named:
            return 0
        elsewhere = sum(map(self.selector.in_use, map(place_on, self.capacity.places)))
        each = min(_AHEAD_JOBS, int(_AHEAD_SECONDS / max(recent, 1e-4)))
        return elsewhere + self.capacity.cores * each


def _are_banded(task: Task, parent: Task) -> bool:
    """If so, it may be handed out before its parent is done."""
    return task.band is not None and task.band is parent.band and not task.job.provisional


def _needs_of(stages: list[list[Task]]) -> Resources:
    return combined([[task.resources for task in stage] for stage in stages])
