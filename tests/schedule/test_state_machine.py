"""The real scheduler, in a random world that keeps its own books and compares them."""

from collections import Counter
from random import Random

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from jobyard.config.policy import read_policy
from jobyard.model.job import LOCAL, Job, Rule
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.policy import Policy
from jobyard.model.records import IN_FLIGHT, JobRecord, State
from jobyard.model.resources import Resources
from jobyard.plan.graph import Graph
from jobyard.schedule.capacity import Capacity
from jobyard.schedule.scheduler import Scheduler
from jobyard.schedule.task import Check, Discard, Moved, Start, StopAttempt, Task

EPOCH = 1000.0
CAPACITY = Capacity(3, 8, ("0", "1"), {"db": 2}, {"far": 2})
# Written out again, so that a change to the scheduler's own table is noticed.
MOVES = {
    "waiting": "waiting queued held done failed cancelled",
    "queued": "running waiting held failed cancelled",
    "running": "done waiting held failed cancelled",
    "held": "waiting cancelled",
    "done": "waiting",
    "failed": "waiting",
    "cancelled": "waiting",
}
POLICIES = [
    Policy(**read_policy(given))
    for given in (
        {},
        {"retries": 2},
        {"retries": 1, "backoff": 3, "on_failure": "hold"},
        {"success_codes": 1, "stop_codes": 2, "retries": 1, "max_starts": 2},
        {"on_exit": {1: "retry", "signal": "remove", lambda end: end.attempt > 1: "done"}},
        {"on_exit": {lambda end: True: "done"}},
        {"checkpoint": True, "periodic": {"hold": {"starts": 2}}},
        {"periodic": {"hold": {"idle": 4, "running": 4}, "release": {"held": 0}}},
        {"on_failure": "hold", "periodic": {"release": {"held": 2}, "remove": {"starts": 3}}},
        {"periodic": {"remove": {"idle": 9, "running": 9, "held": 9}}},
        {"not_before": EPOCH + 3, "start_window": 2, "retries": 1},
        {"not_before": EPOCH, "start_window": 1, "on_exit": {"missed_start": "fail"}},
        {"not_before": EPOCH - 9, "start_window": 1, "periodic": {"release": {"held": 0}}},
    )
]
SHAPES = [
    Resources(),
    Resources(cores=2, memory=2, time=5),
    Resources(cores=3),
    Resources(memory=5, time=1),
    Resources(gpus=1),
    Resources(gpus=2, memory=1),
    Resources(named=(("db", 1),)),
    Resources(named=(("db", 2),), time=9),
]
ENDINGS = [
    *[(Cause.SUCCESS, 0)] * 6,
    *[(Cause.EXIT_CODE, code) for code in (1, 2, 85)],
    *[(Cause(name), None) for name in ("signal", "out_of_memory", "out_of_time")],
    *[(Cause(name), None) for name in ("missing_output", "node_lost", "preempted")],
]
SETTINGS = settings(
    max_examples=200,
    stateful_step_count=20,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
picks = st.integers(0, 50)


class World(RuleBasedStateMachine):
    """Plays the controller, the workers, the disk and the user."""

    @initialize(random=st.randoms(use_true_random=True))
    def plan(self, random):
        self.random = random
        self.scheduler = Scheduler(CAPACITY, keep_going=random.random() < 0.85)
        self.scheduler.tick(EPOCH)
        self.graph = Graph([], {}, set())
        self.records, self.policies, self.sites = {}, {}, {}
        self.attempts = {}  # those that hold resources
        self.ending = {}  # those that have a receipt, and wait to be settled
        self.ahead = set()  # those that were sent to wait in the worker
        self.stopping = set()
        self.persons = set()  # jobs that a person is stopping, or has held
        self.disk = set()
        # Each world has a bent, since rare situations need several like choices together.
        revives = random.random() < 0.5
        self.temporary, self.finished = (0.9, 0.8) if revives else (0.4, random.choice([0, 0.5]))
        policies = POLICIES[:2] if revives else random.sample(POLICIES, 2)
        for number in range(random.randint(8, 20) if revives else random.randint(1, 8)):
            self.add_job(self.new_rule(f"r{number}", policies), f"j{number}", reads=2)
        if not revives and random.random() < 0.3:  # enough short jobs for some to be sent ahead
            short = self.new_rule("short", policies)
            for number in range(30):
                self.add_job(short, f"s{number}", reads=0)
        self.begin()

    def new_rule(self, name, policies):
        made, choice = Rule(name), self.random.choice
        made.resources = choice(SHAPES[:1] * 4 + SHAPES)
        made.priority = choice([None, None, 0, 1, -1])
        self.policies[made] = choice(policies)
        self.sites[made] = choice([LOCAL] * 5 + ["far"])
        return made

    def add_job(self, its_rule, name, reads):
        graph, random = self.graph, self.random
        known = list(graph.producers)[:12]
        inputs = random.sample(known, min(len(known), random.randint(reads // 2, reads)))
        job = Job(name, its_rule, tuple(inputs), (f"{name}.a", f"{name}.b"))
        job.parents = tuple(dict.fromkeys(graph.producers[path] for path in inputs))
        graph.jobs.append(job)
        graph.producers.update(dict.fromkeys(job.outputs, job))
        graph.temporary.update(path for path in job.outputs if random.random() < self.temporary)
        self.records[name] = JobRecord(len(graph.jobs), name, its_rule.name)

    def begin(self):
        """An earlier run finished some jobs, deleted some files and left some attempts going."""
        scheduler, random, tasks = self.scheduler, self.random, []
        for job in self.graph.jobs:
            record = self.records[job.id]
            if self.parents_are_done(job) and random.random() < self.finished:
                record.state = State.DONE
                kept = self.graph.temporary.__contains__
                self.disk.update(p for p in job.outputs if not kept(p) or random.random() < 0.4)
        self.states = {name: record.state for name, record in self.records.items()}
        for job in self.graph.jobs:
            record, task = self.records[job.id], self.new_task(job)
            if record.state is State.DONE:
                continue
            demand = CAPACITY.demand(task.site, task.resources)
            runnable = self.parents_are_done(job) and self.disk.issuperset(job.inputs)
            if runnable and self.has_room(demand) and random.random() < 0.3:
                taken = {gpu for other in self.attempts for gpu in other.gpus}
                wanted = task.resources.gpus * (task.site == LOCAL)
                gpus = [gpu for gpu in CAPACITY.gpus if gpu not in taken][:wanted]
                policy, site, task = task.policy, task.site, scheduler.adopt(job, record)
                scheduler.resume(task, site, job.rule.resources, gpus)
                record.attempts, self.attempts[task] = 1, None
                if random.random() < 0.7:
                    scheduler.started(task, EPOCH - 1, "node")
                task.policy = policy
            tasks.append(task)
        scheduler.add(self.graph, tasks, {"short": 0.001, "r0": 2.0, "r1": 7.0})
        scheduler.dependencies.sweep(sorted(self.graph.temporary & self.disk))
        self.turn()

    def new_task(self, job):
        policy, site = self.policies[job.rule], self.sites[job.rule]
        return Task(job, self.records[job.id], policy, site, resources=job.rule.resources)

    def parents_are_done(self, job):
        return all(self.records[parent.id].state is State.DONE for parent in job.parents)

    def used(self, tasks):
        return sum((Counter(dict(task.demand)) for task in tasks), Counter())

    def has_room(self, demand):
        used, most = self.used(self.attempts.keys() - self.ahead), CAPACITY.amounts()
        return all(used[name] + amount <= most[name] for name, amount in demand)

    # The controller

    def turn(self):
        self.obey()
        self.scheduler.dispatch()
        self.obey()

    def obey(self):
        handlers = {Moved: self.moved, Check: self.check, Start: self.start, StopAttempt: self.stop}
        spent = []
        for _ in range(200):
            if not (instructions := self.scheduler.take()):
                break
            for instruction in instructions:
                if type(instruction) is Discard:
                    assert not self.readers_of(instruction.path) - self.revived_since(instruction)
                    spent.append(instruction.path)
                else:
                    handlers[type(instruction)](instruction)
        else:
            raise AssertionError("the instructions never end")
        for path in filter(self.scheduler.dependencies.readers.is_spent, spent):
            assert path in self.graph.temporary and not self.readers_of(path)
            if self.records[self.graph.producers[path].id].state is State.DONE:
                self.disk.discard(path)

    def readers_of(self, path):
        readers = (job.id for job in self.graph.jobs if path in job.inputs)
        return {name for name in readers if self.records[name].state is not State.DONE}

    def revived_since(self, _instruction):
        """Their move back from done is still further down the list of instructions."""
        return {name for name, state in self.states.items() if state is State.DONE}

    def moved(self, move):
        record = move.task.record
        assert move.previous is self.states[record.id]
        assert move.state in MOVES[move.previous].split()
        self.states[record.id] = move.state
        if move.state is State.HELD and record.state is State.HELD:
            assert record.by_user == (record.id in self.persons)
        if move.state is State.WAITING and move.previous is State.HELD:
            assert record.id not in self.persons, "a policy released a person's hold"
        if move.state is State.DONE:
            self.persons.discard(record.id)

    def check(self, instruction):
        task, scheduler = instruction.task, self.scheduler
        if not scheduler.wants_answer(task):
            return
        absent = [self.graph.producers[path] for path in task.job.inputs if path not in self.disk]
        if absent:
            scheduler.dependencies.need(task, map(self.new_task, dict.fromkeys(absent)))
        elif (luck := self.random.random()) < 0.01:
            scheduler.refuse(task, "its output is protected")
        elif luck < 0.05 and not task.record.in_series:
            self.disk.update(task.job.outputs)
            scheduler.skip(task)
        else:
            scheduler.ready(task, lambda _: task.job.rule.resources, int(luck * 3), int(luck * 9))

    def start(self, instruction):
        task, job = instruction.task, instruction.task.job
        assert not self.scheduler.halted
        assert task not in self.attempts and task not in self.ending, "it runs twice at once"
        assert self.parents_are_done(job) and self.disk.issuperset(job.inputs)
        for other in (*self.attempts, *self.ending):
            assert job not in other.job.parents, "it rewrites what another job is reading"
        assert self.scheduler.now >= max(task.policy.not_before or 0, task.record.not_before)
        assert len(task.gpus) == task.resources.gpus * (task.site == LOCAL)
        if not self.has_room(task.demand):
            assert task.site == LOCAL and not task.resources.gpus and not task.resources.named
            assert self.scheduler.tally.rules[job.rule.name].recent < 0.05
            self.ahead.add(task)
        self.attempts[task] = None

    def stop(self, instruction):
        assert instruction.task in self.attempts or instruction.task in self.ending
        self.stopping.add(instruction.task)

    # The workers

    def pick(self, tasks, number, *states):
        tasks = [task for task in tasks if not states or task.record.state in states]
        return tasks[number % len(tasks)] if tasks else None

    def begin_attempt(self, task):
        if task.record.state is State.QUEUED:
            self.disk.difference_update(task.job.outputs)
            self.scheduler.started(task, self.scheduler.now, "node")

    def drop(self, task):
        del self.attempts[task]
        self.ahead.discard(task)

    def receive(self, task, cause, code):
        if cause is not Cause.NODE_LOST:
            self.begin_attempt(task)
        self.drop(task)
        wall = 0.001 if task.job.rule.name == "short" else 1.0
        self.ending[task] = Outcome(cause, code, wall=wall)
        self.scheduler.vacate(task)

    def settle(self, task):
        outcome = self.ending.pop(task)
        verdict = self.scheduler.judge(task, outcome)
        if verdict.state is State.DONE:
            assert outcome.cause not in (Cause.CANCELLED, Cause.MISSING_OUTPUT)
            self.disk.update(task.job.outputs)
        self.stopping.discard(task)
        self.scheduler.end(task, outcome, verdict)

    @rule(number=picks)
    def an_attempt_starts(self, number):
        if task := self.pick(self.attempts, number, State.QUEUED):
            self.begin_attempt(task)
            self.turn()

    @rule(number=picks)
    def an_attempt_is_returned(self, number):
        if task := self.pick(self.attempts, number, State.QUEUED):
            self.drop(task)
            self.stopping.discard(task)
            self.scheduler.returned(task)
            self.turn()

    @rule(number=picks, ending=st.sampled_from(ENDINGS), obeys=st.booleans(), late=st.booleans())
    def an_attempt_ends(self, number, ending, obeys, late):
        if task := self.pick(self.attempts, number):
            stopped = obeys and task in self.stopping
            self.receive(task, *((Cause.CANCELLED, None) if stopped else ending))
            if not late:
                self.settle(task)
            self.turn()

    @rule(number=picks)
    def an_attempt_succeeds(self, number):
        self.an_attempt_ends(number, ENDINGS[0], False, False)

    @rule()
    def late_outputs_appear(self):
        for task in list(self.ending):
            self.settle(task)
        self.turn()

    @rule(seconds=st.sampled_from([0.05, 1, 2, 5]))
    def time_passes(self, seconds):
        self.scheduler.tick(self.scheduler.now + seconds)
        self.turn()

    # The user

    @rule(number=picks, state=st.sampled_from([State.HELD] * 3 + [State.CANCELLED]))
    def stop_a_job(self, number, state):
        task = self.pick(self.scheduler.tasks.values(), number, State.WAITING, *IN_FLIGHT)
        if task:
            was_cancelling = task.record.intent is State.CANCELLED
            if self.scheduler.stop(task, state, "by hand", by_user=True):
                self.persons.add(task.job.id)
            assert not was_cancelling or task.record.intent is State.CANCELLED
            self.turn()

    @rule(number=picks)
    def release_a_job(self, number):
        changes = [{}, {}, {}, {}, {"cores": 2}, {"memory": 2}, {"memory": 99}][number % 7]
        tasks = self.scheduler.tasks.values()
        held = [task for task in tasks if State.HELD in (task.record.state, task.record.intent)]
        if task := self.pick(held, number):
            self.persons.discard(task.job.id)
            assert self.scheduler.release(task, "by hand", changes, by_user=True)
            self.turn()

    @rule(random=st.randoms(use_true_random=True))
    def much_happens(self, random):
        """Some faults take a longer story than Hypothesis tells by single steps."""
        choice = random.choice
        steps = [
            self.an_attempt_starts,
            self.an_attempt_is_returned,
            self.an_attempt_succeeds,
            self.release_a_job,
            lambda n: self.an_attempt_ends(n, choice(ENDINGS), n % 3 > 0, n % 5 == 0),
            lambda n: self.stop_a_job(n, State.HELD),
            lambda n: self.time_passes(n / 20),
        ]
        for step in random.choices(steps, [1, 1, 1, 2, 3, 1, 1], k=15):
            step(random.randrange(50))
            self.the_books_agree()
            self.nothing_is_overbooked()

    # What must always hold

    @invariant()
    def the_books_agree(self):
        scheduler, selector = self.scheduler, self.scheduler.selector
        tasks = scheduler.tasks.values()
        assert self.states == {name: record.state for name, record in self.records.items()}
        assert +scheduler.tally.counts() == Counter(task.record.state for task in tasks)
        flying = {task for task in tasks if task.record.state in IN_FLIGHT}
        assert flying == scheduler.in_flight.keys() == {*self.attempts, *self.ending}
        assert selector.holders.keys() == self.attempts.keys()
        used = self.used(self.attempts)
        assert selector.free == {name: n - used[name] for name, n in CAPACITY.amounts().items()}
        ready = [task for task in tasks if task.ticket]
        assert selector.waiting == len(ready)
        assert all(task.record.state is State.WAITING and not task.blockers for task in ready)
        assert all(self.parents_are_done(task.job) for task in ready)
        assert all(task.record.attempts >= 1 for task in flying)

    @invariant()
    def nothing_is_overbooked(self):
        assert self.has_room([(name, 0) for name in CAPACITY.amounts()])
        gpus = [gpu for task in self.attempts for gpu in task.gpus]
        assert len(gpus) == len(set(gpus)) and set(gpus) <= set(CAPACITY.gpus)

    @invariant()
    def an_idle_run_starts_what_is_ready(self):
        assert self.attempts or self.scheduler.halted or not self.scheduler.selector.waiting

    def teardown(self):
        """Once jobs succeed the run ends, and all that is left over has a reason."""
        if not hasattr(self, "states"):
            return
        for _ in range(400):
            if not self.scheduler.is_busy:
                break
            for task in list(self.attempts):
                self.receive(task, Cause.SUCCESS, 0)
            self.late_outputs_appear()
            self.time_passes(1)
            self.the_books_agree()
        assert not self.scheduler.is_busy
        for job in self.graph.jobs:
            state = self.records[job.id].state
            if state is State.WAITING:
                assert self.scheduler.halted or not self.parents_are_done(job), "it is stuck"
            for path in job.outputs if state is State.DONE else ():
                if path not in self.graph.temporary:
                    assert path in self.disk
                elif not self.readers_of(path):
                    assert path not in self.disk


TestWorld = World.TestCase
TestWorld.settings = SETTINGS


@pytest.mark.parametrize("first", [0, pytest.param(1000, marks=pytest.mark.soak)])
def test_many_more_worlds(first):
    """Hypothesis tells many stories in few worlds. Faults of revival need rare graphs."""
    for seed in range(first, first + 1000):
        world, random = World(), Random(seed)
        try:
            world.plan(random)
            for _ in range(3):
                world.much_happens(random)
            world.teardown()
        except Exception as error:
            error.add_note(f"in the world of seed {seed}")
            raise
