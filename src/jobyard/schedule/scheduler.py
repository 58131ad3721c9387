"""The state machine of a run. Events are calls, and `take` returns the instructions."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from heapq import heappop, heappush
from random import Random
from typing import Final

from jobyard.model.job import LOCAL, Job
from jobyard.model.outcome import EXPIRED, RAN_OUT_OF, SHARED_MEMORY, Cause, Outcome
from jobyard.model.policy import Action, Policy
from jobyard.model.records import FINAL, IN_FLIGHT, JobRecord, State
from jobyard.model.resources import Resources
from jobyard.plan.graph import Graph
from jobyard.schedule import exit_policy, overrides, periodic, ranking
from jobyard.schedule.bundles import Bundles
from jobyard.schedule.capacity import Capacity, place_on
from jobyard.schedule.dependencies import Dependencies
from jobyard.schedule.disk_queue import DiskQueue
from jobyard.schedule.dispatcher import Dispatcher
from jobyard.schedule.exit_policy import STATE_AFTER, Verdict
from jobyard.schedule.pilots import PilotPool, PilotRules
from jobyard.schedule.ready import Demand, withdraw
from jobyard.schedule.selection import Selector
from jobyard.schedule.shares import Shares
from jobyard.schedule.sizing import Sizing
from jobyard.schedule.tally import Tally
from jobyard.schedule.task import LEGAL_MOVES, Check, Instruction, Moved, StopAttempt, Task

_UNSUCCESSFUL: Final = (State.FAILED, State.CANCELLED)
_DEFERRED: Final = "it may not start before"
_LINE: Final = 8


class Scheduler:
    def __init__(
        self,
        capacity: Capacity,
        *,
        keep_going: bool = False,
        serial: int = 0,
        seed: int = 0,
        has_buffers: bool = False,
    ) -> None:
        self.now = 0.0
        self.tasks: dict[str, Task] = {}
        self.capacity = capacity
        self.selector = Selector(capacity.amounts())
        self.selector.gpus = capacity.gpus
        self.pools: dict[str, PilotPool] = {}  # by site
        self.tally = Tally()  # of the controller's own run
        self.clients_tally = Tally()
        self.shares = Shares(capacity, self.selector)
        self.sizing = Sizing(capacity)
        self.dispatcher = Dispatcher(self)
        self.dispatcher.stages = has_buffers
        self.dependencies = Dependencies(self, self.dispatcher, Graph([], {}, set()))
        self.halted = ""  # why nothing new of the controller's own run starts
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
        """Whether more will happen in the controller's own run without a person's help."""
        if self.instructions or any(task.is_own for task in self.in_flight):
            return True
        return not self.halted and self.dispatcher.has_work

    @property
    def has_work_for_clients(self) -> bool:
        return any(task.client for task in self.in_flight) or self.dispatcher.has_work_for_clients

    @property
    def next_timer(self) -> float:
        return self._timers[0][0] if self._timers else math.inf

    def time_left(self) -> float | None:
        running = sum(task.resources.cores for task in self.in_flight if task.site != LOCAL)
        return self.tally.time_left(self.in_flight, running or self.capacity.cores, self.now)

    def counts(self) -> Counter[State]:
        """How many of the jobs that may have to run are in each state."""
        return self.tally.counts()

    def has_any(self, state: State) -> bool:
        tallies = self.tally, self.clients_tally
        return any(rule.counts[state] for tally in tallies for rule in tally.rules.values())

    # Resources

    @property
    def has_ready_jobs(self) -> bool:
        """Whether some job lacks only cores here, or a place on a site."""
        return bool(self.selector.waiting)

    @property
    def has_room_to_give(self) -> bool:
        """Whether the disk budget has room that the last dispatch did not know of."""
        return self.dispatcher.has_room_to_give

    def line(self) -> dict[str, list[str]]:
        """For each site, the first few of the jobs that lack only resources."""
        found: dict[str, list[str]] = {}
        for queue in self.selector.queue, *(pool.queue for pool in self.pools.values()):
            for task in queue.first_tasks(_LINE):
                found.setdefault(task.site, []).append(task.job.id)
        return found

    def running_on(self, site: str) -> list[Task]:
        return [task for task in self.selector.holders if task.site == site]

    def add_pool(self, site: str, rules: PilotRules) -> PilotPool:
        pool = self.pools[site] = PilotPool(rules, self.selector)
        return pool

    def add_resource(self, name: str, amount: int) -> None:
        self.dispatcher.add_resource(name, amount)

    def add_site(self, site: str, places: int) -> None:
        self.capacity.places = {site: places, **self.capacity.places}
        self.add_resource(place_on(site), places)

    def add_share(self, client: str, offer: Capacity, machine_cores: int) -> None:
        for task in self.shares.add(client, offer, machine_cores):
            self.recall(task)

    def remove_share(self, client: str) -> None:
        for task in self.shares.remove(client):
            self.recall(task)

    def demand(self, task: Task, resources: Resources) -> Demand:
        demand = self.capacity.demand(task.site, resources)
        return self.shares.limited(task.client, demand) if self.selector.shares else demand

    def limit_places(self, site: str, places: int) -> None:
        """Set how many jobs a site may have at once."""
        self.selector.resize(place_on(site), places)

    # The graph

    def adopt(self, job: Job, record: JobRecord) -> Task:
        """Add an orphan, which is in no graph, so that it can be ended, held or released."""
        if job.id not in self.tasks:
            self.tasks[job.id] = Task(job, record, Policy(), is_orphan=True)
        return self.tasks[job.id]

    def resume(self, task: Task, site: str, resources: Resources, gpus: Iterable[str]) -> None:
        """Put back in flight a job that an earlier controller had handed out."""
        if task.record.state not in IN_FLIGHT:
            self.reopen(task)
            self.move(task, State.QUEUED)
        task.site, task.resources, task.gpus = site, resources, tuple(gpus)
        task.demand = self.demand(task, resources)
        task.idle_since = self.now if task.record.state is State.QUEUED else None
        self.selector.occupy(task)
        self.in_flight[task] = None

    def add(
        self,
        graph: Graph,
        tasks: Sequence[Task],
        typical: Mapping[str, float],
        disk_queue: DiskQueue | None = None,
        *,
        resumes: bool = False,
    ) -> None:
        """Take on the jobs of `graph` that may have to run, parents first.

        In a run that `resumes`, those that have failed or been cancelled stay so.
        """
        ended = [t for t in tasks if t.record.state in _UNSUCCESSFUL] if resumes else []
        self.dispatcher.disk_queue = disk_queue
        of_clients = (task for task in self.tasks.values() if task.client)
        self.tasks = {task.job.id: task for task in (*self.in_flight, *of_clients, *tasks)}
        self.tally, self.dependencies = Tally(), Dependencies(self, self.dispatcher, graph)
        self.dispatcher.bundles = Bundles(graph)
        self.dispatcher.enrol(tasks)
        self.dependencies.link(tasks)
        ranking.rank(tasks, typical)
        self.open(tasks, frozenset(ended))
        if disk_queue:
            disk_queue.open(tasks, self.recall, self.now)
        for task in ended:
            self._explain(task, task.record.reason)
            self._leave(task, task.record.state)

    def open(self, tasks: Sequence[Task], ended: frozenset[Task] = frozenset()) -> None:
        for task in tasks:
            task.is_orphan = False
            self.tally.add(task)
            if task.record.state in FINAL and task not in ended:
                self.reopen(task)
            self.advance(task)

    def serve(self, task: Task) -> Task:
        """Take on a client's job, in place of any other task for it. Returns the task in use."""
        if known := self.tasks.get(task.job.id):
            self.drop(known)
            if known in self.in_flight:
                known.job, known.policy, known.client = task.job, task.policy, task.client
                task = known
        self.tasks[task.job.id], task.is_orphan = task, False
        self.clients_tally.add(task)
        self.advance(task)
        return task

    def drop(self, task: Task) -> None:
        """Start a job no more. An attempt that is out goes on, as an orphan's."""
        self.dispatcher.withdraw(task)
        self.sleeping.discard(task)
        if task.client and task.tally:
            task.tally.counts[task.record.state] -= 1
        task.is_orphan, task.client, task.tally, task.due = True, "", None, None
        if task not in self.in_flight and self.tasks.get(task.job.id) is task:
            del self.tasks[task.job.id]

    def mark_done(self, task: Task, reason: str = "") -> None:
        """Mark a job as done without an attempt, whatever its record says."""
        self.reopen(task)
        self.move(task, State.DONE, reason)

    def discarded(self, path: str) -> None:
        """Take note that a `Discard` has been carried out, or declined."""
        if disk_queue := self.dispatcher.disk_queue:
            disk_queue.deleted(path)

    # Answers to `Check`

    def wants_answer(self, task: Task) -> bool:
        """Whether a `Check` still applies: an earlier answer, or a person, may have held it up."""
        is_waiting = task.record.state is State.WAITING and not task.ticket
        task.checking = is_waiting and not task.blockers and not task.is_orphan
        if task.group and task.checking:
            task.checking = task.group.lets_check(task)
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
        """Queue a job that must run. `declared` gives its resources by attempt number."""
        record = task.record
        task.declared = resources = declared(record.next_attempt)
        if record.overrides and not task.cache_hit:
            task.declared = declared(1)
            resources = overrides.applied(record, task.declared, resources)
        task.input_size = input_size
        resources = self.sized(task, resources)
        task.checking, task.resources = False, resources
        task.demand = self.demand(task, resources)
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

    def sized(self, task: Task, stated: Resources) -> Resources:
        return self.sizing.size(task, stated)

    def staged(self, task: Task) -> None:
        """Answer a `Stage`: the job's buffer is ready."""
        self.dispatcher.staged(task)

    def postpone(self, task: Task, until: float) -> None:
        """Keep a job that is about to be given back from starting again before then."""
        task.record.not_before = until

    def recall(self, task: Task) -> None:
        """Take a ready job out of its queue, to be checked again."""
        self.dispatcher.withdraw(task)
        self.advance(task)

    # Attempts

    def dispatch(self) -> None:
        if not self.halted or self.shares.has_clients:
            self.dispatcher.fill_queues()
            if not self.halted:
                self.dependencies.free_stalled_disk()
            self.dispatcher.start_jobs()

    def hand_over(self, task: Task) -> None:
        """Queue a waiting job on its site now, whether or not its parents are done."""
        resources = task.resources
        if not task.ticket and task.record.overrides:
            resources = overrides.applied(task.record, resources, resources)
        withdraw(task)
        self.resume(task, task.site, resources, ())
        task.record.attempts += 1

    def started(self, task: Task, time: float, node: str) -> None:
        record = task.record
        task.began, task.idle_since = min(time, self.now), None
        if record.result:
            record.previous = record.result.outputs
        record.node, record.result, record.excused = node, None, True
        if record.state is State.QUEUED:
            self.move(task, State.RUNNING, record.reason if record.intent else "")

    def returned(self, task: Task) -> None:
        """Take back a job whose attempt never started, and so does not count."""
        record = task.record
        record.attempts -= 1
        self.vacate(task)
        self.move(task, record.intent or State.WAITING, record.reason if record.intent else "")

    def vacate(self, task: Task) -> None:
        """Free the resources of a job whose processes are gone. Its ending may take longer."""
        self.selector.vacate(task)
        if task.holder:
            task.holder.vacate(task)
        task.holder, task.gpus, task.needs = None, (), 0.0

    def judge(self, task: Task, outcome: Outcome) -> Verdict:
        """Decide where an outcome leads, but change nothing: its outputs may yet be missing."""
        record = task.record
        verdict = exit_policy.decide(task, outcome, self.sizing, self._random.random)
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
            record.outgrew or outcome.detail in (EXPIRED, SHARED_MEMORY)
        )
        task.is_isolated |= outcome.detail == SHARED_MEMORY
        record.by_user &= record.intent is verdict.state
        record.failures += verdict.spends_retry
        if verdict.state is State.WAITING and exit_policy.made_progress(task, outcome):
            record.forgiven = record.attempts
        record.not_before = self.now + verdict.delay if verdict.delay else 0.0
        task.idle_since = None
        has_news = self.sizing.learn(task, outcome, is_done=verdict.state is State.DONE)
        if verdict.raised:
            overrides.remember(record, *verdict.raised)
        if verdict.state is State.DONE and not task.cache_hit:
            record.seconds = round(outcome.wall - outcome.suspended, 3)
            if task.tally:
                task.tally.observe(record.seconds)
        self.move(task, verdict.state, verdict.reason, outcome)
        if has_news and not task.is_orphan:
            self._resize(task, is_urgent=outcome.cause in RAN_OUT_OF)

    def _resize(self, ended: Task, *, is_urgent: bool) -> None:
        """Give the ready jobs of an ended one's rule the latest estimates.

        If that `is_urgent`, those that a site has queued with too little are taken back too.
        """
        rule = ended.record.rule
        if not ended.tally or ended.tally.counts[State.WAITING]:
            queues = self.selector.queue, *(pool.queue for pool in self.pools.values())
            for task in [task for queue in queues for task in queue.tasks()]:
                if task.record.rule == rule and self.sizing.shortfalls(task):
                    self.recall(task)
        for task in list(self.in_flight) if is_urgent else ():
            is_submitted = task.site != LOCAL and task.holder is self.selector
            is_queued = is_submitted and task.record.state is State.QUEUED
            if (
                is_queued
                and task.record.rule == rule
                and any(n > 0 for n in self.sizing.shortfalls(task))
            ):
                self.stop(task, State.WAITING, "jobs like it have needed more", by_user=False)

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
            self.instructions.append(StopAttempt(task))
        else:
            self.move(task, state, reason)
        return True

    def release(
        self, task: Task, reason: str, changes: Mapping[str, float], *, by_user: bool
    ) -> bool:
        """Release a held job. One that is still being stopped starts again once it has stopped."""
        record = task.record
        if State.HELD not in (record.state, record.intent):
            return False
        for name, amount in changes.items():
            overrides.remember(record, name, amount, by_user=by_user)
        record.failures, record.not_before, record.by_user = 0, 0.0, by_user
        if by_user:
            record.forgiven = record.attempts
        if record.cause is Cause.MISSED_START:
            record.excused, record.cause = True, None
        if record.intent:
            record.intent, record.reason = State.WAITING, reason
            self.instructions.append(StopAttempt(task))
        else:
            self.move(task, State.WAITING, reason)
        return True

    def refund(self, task: Task, reason: str) -> None:
        """Undo what a failure has cost a job, as it has turned out not to be the job's own."""
        record = task.record
        if record.state is State.FAILED and not self.halted and task.is_own:
            self.move(task, State.WAITING, reason)
        elif record.state is State.HELD and not record.by_user:
            self.release(task, reason, {}, by_user=False)
        elif record.in_series:
            record.failures = max(0, record.failures - 1)

    def halt(self, reason: str) -> None:
        """Start no more jobs of the controller's own run."""
        if not self.halted:
            self.halted = reason
            for task in self.tasks.values():
                if task.ticket and not task.client:
                    self.dispatcher.withdraw(task)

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
        if task.tally:
            counts = task.tally.counts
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
            record.due_outputs = ()
        if task.delays:
            self.dependencies.release_producers(task)
        if task.client:
            return
        if disk_queue := self.dispatcher.disk_queue:
            disk_queue.settle(task)
        if state is State.DONE:
            self.dependencies.finish(task)
        elif state is State.FAILED and not self._keep_going and not task.is_orphan:
            self.halt(f"{record.id} failed")

    def advance(self, task: Task) -> None:
        if task.is_orphan:
            return
        idle = task.record.state is State.WAITING and not task.blockers and not task.ticket
        if task.group:
            idle = idle and task.group.lets_check(task)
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
