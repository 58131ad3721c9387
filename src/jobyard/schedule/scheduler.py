"""The state machine of a run. Events are calls, and `take` has the instructions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from heapq import heappop, heappush
from random import Random
from typing import Final

from jobyard.model.job import LOCAL, Job
from jobyard.model.outcome import EXPIRED, Cause, Outcome
from jobyard.model.policy import Action, Policy
from jobyard.model.records import FINAL, IN_FLIGHT, JobRecord, State
from jobyard.model.resources import Resources
from jobyard.plan.graph import Graph
from jobyard.schedule import exit_policy, overrides, periodic, ranking
from jobyard.schedule.bundles import Bundles
from jobyard.schedule.capacity import Capacity
from jobyard.schedule.dependencies import Dependencies
from jobyard.schedule.dispatcher import Dispatcher
from jobyard.schedule.exit_policy import STATE_AFTER, Verdict
from jobyard.schedule.pilots import PilotPool
from jobyard.schedule.selection import Selector
from jobyard.schedule.tally import Tally
from jobyard.schedule.task import LEGAL_MOVES, Check, Instruction, Moved, Stop, Task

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
        self.dependencies = Dependencies(self, Graph([], {}, set()))
        self.dispatcher = Dispatcher(self)
        self.halted = ""  # why nothing new starts
        self.in_flight: dict[Task, None] = {}
        self._keep_going = keep_going
        self._serial = serial
        self._random = Random(seed)
        self.instructions: list[Instruction] = []
        self._timers: list[tuple[float, int, Task]] = []
        self._timers_set = 0
        self.sleeping: set[Task] = set()  # those that a timer will set going

    def take(self) -> list[Instruction]:
        instructions, self.instructions = self.instructions, []
        return instructions

    @property
    def is_busy(self) -> bool:
        """Whether anything more will happen without a person's help."""
        if self.instructions or any(not task.stray for task in self.in_flight):
            return True
        return not self.halted and self.dispatcher.has_work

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
            self.reopen(task)
            self.move(task, State.QUEUED)
        task.site, task.resources, task.gpus = site, resources, tuple(gpus)
        task.demand = self.capacity.demand(site, resources)
        task.idle_since = self.now if task.record.state is State.QUEUED else None
        self.selector.occupy(task)
        self.in_flight[task] = None

    def add(self, graph: Graph, tasks: Sequence[Task], typical: Mapping[str, float]) -> None:
        """Take on the jobs of `graph` that may have to run, parents first."""
        self.tasks = {task.job.id: task for task in (*self.in_flight, *tasks)}
        self.tally, self.dependencies = Tally(), Dependencies(self, graph)
        for pool in self.pools.values():
            pool.tally = self.tally
        self.dispatcher.bundles = Bundles(graph.pipelines)
        self.dispatcher.enrol(tasks)
        self.dependencies.link(tasks)
        ranking.rank(tasks, typical)
        self.open(tasks)
        if gate := self.dispatcher.gate:
            gate.open(tasks, self.recall, self.now)

    def open(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            task.stray = False
            self.tally.add(task)
            if task.record.state in FINAL:
                self.reopen(task)
            self.advance(task)

    def concede(self, task: Task, reason: str = "") -> None:
        """The plan found this job up to date, whatever its record says."""
        self.reopen(task)
        self.move(task, State.DONE, reason)

    def discarded(self, path: str) -> None:
        """A `Discard` has been carried out, or declined."""
        if gate := self.dispatcher.gate:
            gate.deleted(path)

    # Answers to `Check`

    def wants_answer(self, task: Task) -> bool:
        """An earlier answer, or a person, may have held the job up since it was asked about."""
        task.checking = task.record.state is State.WAITING and not task.blockers
        if task.band and task.checking:
            task.checking = task.band.lets_check(task)
        return task.checking

    def skip(self, task: Task) -> None:
        task.checking = False
        self.move(task, State.DONE)

    def refuse(self, task: Task, reason: str) -> None:
        task.checking = False
        self.move(task, State.FAILED, reason)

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
            self.sleeping.add(task)
            self._set_timer(task, start)
            return
        if record.reason and record.reason.startswith(_DEFERRED):
            self._explain(task, "")
        task.idle_since = task.idle_since or self.now
        self.dispatcher.accept(task, freed, input_size)
        self._review(task)

    def recall(self, task: Task) -> None:
        """A job that was ready is to be checked again."""
        self.dispatcher.withdraw(task)
        self.advance(task)

    # Attempts

    def dispatch(self) -> None:
        if not self.halted:
            self.dispatcher.dispatch()

    def started(self, task: Task, time: float, node: str) -> None:
        record = task.record
        task.began, task.idle_since = min(time, self.now), None
        record.node, record.result, record.excused = node, None, True
        if record.state is State.QUEUED:
            self.move(task, State.RUNNING, record.reason if record.intent else "")

    def returned(self, task: Task) -> None:
        """The attempt never started, and does not count."""
        record = task.record
        record.attempts -= 1
        self.vacate(task)
        self.move(task, record.intent or State.WAITING, record.reason if record.intent else "")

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
        self.move(task, verdict.state, verdict.reason, outcome)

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
            self.instructions.append(Stop(task))
        else:
            self.move(task, state, reason)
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
            self.instructions.append(Stop(task))
        else:
            self.move(task, State.WAITING, reason)
        return True

    def refund(self, task: Task, reason: str) -> None:
        """A failure has turned out not to be the job's own."""
        record = task.record
        if record.state is State.FAILED and not self.halted and not task.stray:
            self.move(task, State.WAITING, reason)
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
                self.sleeping.discard(task)
                self.advance(task)

    # The one place where a job's state changes. Only this class and its two parts call these.

    def move(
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
        self.instructions.append(
            Moved(task, previous, state, reason, outcome, opened, record.in_series)
        )
        record.state, record.reason = state, reason
        if not task.stray:
            counts = self.tally.rules[record.rule].counts
            counts[previous] -= 1
            counts[state] += 1
        if state not in IN_FLIGHT:
            self._leave(task, state)
        self.advance(task)

    def _explain(self, task: Task, reason: str) -> None:
        """Change why a job waits, which is no event."""
        state, task.record.reason = task.record.state, reason
        self.instructions.append(Moved(task, state, state, reason, None, False, False))

    def _leave(self, task: Task, state: State) -> None:
        """Keep the queues in step with a job that is no longer waiting its turn or in flight."""
        record = task.record
        self.in_flight.pop(task, None)
        self.dispatcher.withdraw(task)
        self.sleeping.discard(task)
        record.intent, task.due = None, None
        if state is not State.WAITING:
            task.idle_since = None
        if state is State.HELD:
            record.since = self.now
        elif state in FINAL:
            record.in_series, record.excused, record.not_before = False, False, 0.0
        if task.delays:
            self.dependencies.give_way(task)
        if gate := self.dispatcher.gate:
            gate.settle(task)
        if state is State.DONE:
            self.dependencies.finish(task)
        elif state is State.FAILED and not self._keep_going and not task.stray:
            self.halt(f"{record.id} failed")

    def advance(self, task: Task) -> None:
        if task.stray:
            return
        idle = task.record.state is State.WAITING and not task.blockers and not task.ticket
        if task.band:
            idle = idle and task.band.lets_check(task)
        if idle and not task.checking and task not in self.sleeping:
            task.checking = True
            self.instructions.append(Check(task))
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
                self.sleeping.add(task)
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

    def reopen(self, task: Task) -> None:
        if task.record.state is not State.WAITING:
            task.record.by_user = False
            self.move(task, State.WAITING)
