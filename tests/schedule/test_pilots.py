"""The real scheduler, pool and sizer, with a batch system and its pilots on a virtual clock."""

import math
from collections import Counter
from dataclasses import dataclass, field
from random import Random

import pytest

from jobyard.config.policy import read_policy
from jobyard.model.job import Job, Rule
from jobyard.model.messages import Offer
from jobyard.model.outcome import EXPIRED, Cause, Outcome
from jobyard.model.policy import Policy
from jobyard.model.records import JobRecord, State
from jobyard.model.resources import Resources
from jobyard.plan.graph import Graph
from jobyard.schedule.capacity import Capacity
from jobyard.schedule.pilot_sizing import PilotSizer
from jobyard.schedule.pilots import Pilot, PilotRules
from jobyard.schedule.scheduler import Scheduler
from jobyard.schedule.task import Check, Start, Task

EPOCH = 1e6
GIB = 1 << 30
DB = (("db", 1),)


@dataclass
class Allocation:
    size: Resources
    arrives: float
    dies: float = math.inf
    expires: float = math.inf
    joined: bool = False
    closing: bool = False
    queue: list = field(default_factory=list)
    running: dict = field(default_factory=dict)  # when each job ends


class World:
    """Plays the fleet, the batch system and the workers, and checks each start."""

    def __init__(self, seed=0, *, delay=5, deaths=0.0, skew=0.0, gpus=None, **rules):
        self.random, self.delay, self.deaths = Random(seed), delay, deaths
        self.skew, self.gpus = skew, gpus  # of the nodes' clocks; that pilots find
        self.scheduler = Scheduler(Capacity(named={"db": 2}, places={"site": 1000}))
        self.now = EPOCH
        self.scheduler.tick(self.now)
        rules = PilotRules(**{"most": 100, "cores": 8, "time": 7200.0, "idle": 60.0, **rules})
        self.pool = self.scheduler.add_pool("site", rules)
        self.sizer = PilotSizer(self.pool)
        self.tasks, self.seconds, self.ended = [], {}, {}
        self.allocations, self.direct = {}, {}
        self.requested, self.submitted, self.deaths_seen = [], [], 0

    def add(self, number, seconds, *, known=True, after=(), priority=None, **resources):
        rule = Rule(f"r{len(self.tasks)}")
        rule.priority, made = priority, []
        for index in range(number):
            job = Job(f"{rule.name}[{index}]", rule, parents=tuple(task.job for task in after))
            record = JobRecord(len(self.tasks), job.id, rule.name)
            record.seconds = seconds if known else None
            task = Task(job, record, Policy(max_starts=99), "site")
            task.resources, self.seconds[task] = Resources(**resources), seconds
            self.tasks.append(task)
            made.append(task)
        return made

    def run(self, patience=1e6):
        self.scheduler.add(Graph([task.job for task in self.tasks], {}, set()), self.tasks, {})
        calm = 0
        while self.scheduler.is_busy and self.now < EPOCH + patience:
            before = len(self.ended), len(self.requested), len(self.scheduler.in_flight)
            self.step()
            same = before == (len(self.ended), len(self.requested), len(self.scheduler.in_flight))
            calm = calm + 1 if same else 0
            self.now = min(self.now + min(0.5 * 1.5 ** min(calm, 20), 600), self.next_event())
        return self

    def next_event(self):
        times = [*self.direct.values()]
        for one in self.allocations.values():
            times += [one.arrives, one.dies, one.expires, *one.running.values()]
        return max(self.now + 0.5, min((t for t in times if t > self.now), default=math.inf))

    def step(self):
        self.scheduler.tick(self.now)
        for task in [task for task, end in self.direct.items() if end <= self.now]:
            del self.direct[task]
            self.end(task)
        for name, allocation in list(self.allocations.items()):
            self.tend(name, allocation)
        self.obey()
        self.scheduler.dispatch()
        self.obey()
        for allocation in self.allocations.values():
            self.start_what_fits(allocation)
        self.steer()

    def obey(self):
        while instructions := self.scheduler.take():
            for one in instructions:
                if type(one) is Check and self.scheduler.wants_answer(task := one.task):
                    self.scheduler.ready(task, lambda _, r=task.resources: r, 0, 0)
                elif type(one) is Start and isinstance((task := one.task).holder, Pilot):
                    allocation = self.allocations[task.holder.name]
                    assert allocation.joined and not allocation.closing
                    assert self.now + task.needs <= allocation.expires
                    assert fits([task], allocation.size)
                    allocation.queue.append(task)
                elif type(one) is Start:
                    self.submitted.append(task)
                    self.start(task, self.direct)

    def steer(self):
        waiting = self.scheduler.tally.counts()[State.WAITING] > 0
        advice = self.sizer.advise(self.now, more_to_come=waiting)
        for pilot in advice.dismiss:
            assert not pilot.holders
            self.allocations[pilot.name].closing = True
        for pilot, tasks in advice.recall:
            self.give_back(self.allocations[pilot.name], tasks)
        for request in advice.request:
            size = request.size
            assert size.cores <= request.rules.cores
            for _ in range(request.number):
                self.requested.append(size)
                arrives = self.now + self.random.uniform(0, self.delay)
                self.allocations[name := str(len(self.requested))] = Allocation(size, arrives)
                self.pool.expect(name, size, self.now, request.rules.kind)
        assert sum(name.isdecimal() for name in self.allocations) <= self.pool.rules.most

    def join(self, name, size):
        one = self.allocations.setdefault(name, Allocation(size, self.now))
        one.joined, one.expires = True, self.now + size.time
        if self.random.random() < self.deaths:
            one.dies = self.now + self.random.uniform(0, 300)
        gpus = tuple(map(str, range(size.gpus if self.gpus is None else self.gpus)))
        offer = Offer(size.cores, size.memory, gpus, size.time, one.expires + self.skew)
        self.pool.join(name, offer, [], self.now)

    def tend(self, name, one):
        if not one.joined and not one.closing and one.arrives <= self.now:
            self.join(name, one.size)
        for task in [task for task, end in one.running.items() if end <= self.now]:
            del one.running[task]
            self.end(task)
        died = one.dies <= self.now
        if died or one.expires <= self.now or (one.closing and not one.running):
            self.deaths_seen += died
            self.give_back(one, list(one.queue))
            lost = Outcome(Cause.NODE_LOST) if died else Outcome(Cause.PREEMPTED, detail=EXPIRED)
            for task in one.running:
                self.scheduler.end(task, lost, self.scheduler.judge(task, lost))
            del self.allocations[name]
            self.pool.leave(name)

    def start_what_fits(self, one):
        while one.queue and fits([*one.running, one.queue[0]], one.size):
            self.start(one.queue.pop(0), one.running)
            loads = Counter()
            for task in one.running:
                assert len(task.gpus) == task.resources.gpus
                loads.update(dict.fromkeys(task.gpus, task.resources.gpu_share or 1))
            assert all(load <= 1 for load in loads.values())

    def start(self, task, running):
        assert task not in self.ended and task.record.state is State.QUEUED
        running[task] = self.now + self.seconds[task]
        self.scheduler.started(task, self.now, "node")
        if task.resources.named:
            assert sum(bool(other.resources.named) for other in self.scheduler.in_flight) <= 2

    def give_back(self, one, tasks):
        for task in tasks:
            one.queue.remove(task)
            self.scheduler.returned(task)

    def end(self, task):
        self.ended[task] = self.now - EPOCH
        outcome = Outcome(Cause.SUCCESS, 0, wall=self.seconds[task])
        self.scheduler.end(task, outcome, self.scheduler.judge(task, outcome))

    def time_for(self, tasks):
        return max(self.ended.get(task, math.inf) for task in tasks)


def fits(tasks, size):
    used = sum((Counter(task.resources.amounts()) for task in tasks), Counter())
    used["gpus"] = sum(task.resources.gpu_load for task in tasks)
    return all(used[name] <= getattr(size, name) for name in ("cores", "memory", "gpus"))


@pytest.mark.parametrize("seed", range(60))
def test_random_runs_finish_within_their_limits_and_ask_for_few_pilots(seed):
    choice = (random := Random(seed)).choice
    world = World(
        seed,
        delay=choice([0, 20, 900]),
        deaths=choice([0, 0, 0.3]),
        most=choice([1, 3, 100]),
        cores=choice([2, 8]),
        time=choice([600.0, 7200.0]),
        gpus=choice([None, None, 4]),
    )
    shapes = [{}, {}, {"cores": 2}, {"cores": 5}, {"memory": GIB}, {"gpus": 1}, {"named": DB}]
    for _ in range(rules := random.randint(1, 5)):
        seconds = choice([0.1, 0.1, 1, 20, 250, 1500, 9000])
        world.add(
            choice([1, 3, 20, 120 if seconds < 30 else 8]),
            seconds,
            known=random.random() < 0.5,
            after=random.sample(world.tasks, min(len(world.tasks), choice([0, 1, 3]))),
            time=choice([None, None, seconds * 2]),
            **choice(shapes),
        )
    world.run()
    assert len(world.ended) == len(world.tasks)
    # A first wave for each rule and one for its tail; then a pilot must be worth its start.
    worth = sum(min(1, s * t.resources.cores / 30) for t, s in world.seconds.items())
    assert len(world.requested) <= 5 * rules + world.deaths_seen + worth
    assert not any(pilot.holders for pilot in world.pool.pilots.values())
    assert world.scheduler.selector.free["db"] == 2


def test_thousands_of_brief_jobs_need_one_wave():
    world = World()
    jobs = world.add(3000, 0.1, known=False)
    assert world.run().time_for(jobs) < 120
    assert len(world.requested) == 4 and not world.submitted


def test_jobs_that_take_turns_at_a_named_resource_get_only_the_places_they_can_use():
    world = World()
    jobs = world.add(100, 60, named=DB)
    assert world.run().time_for(jobs) < 3100
    assert [size.cores for size in world.requested] == [2]


def test_a_job_that_waits_for_a_named_resource_keeps_no_pilot_and_blocks_no_other():
    world = World(most=1, cores=1)
    world.add(2, 50_000, named=DB, priority=2)
    waiting = world.add(1, 1, named=DB, priority=1)
    others = world.add(5, 1)
    assert world.run().time_for(others) < 60 < 50_000 < world.time_for(waiting) < math.inf
    assert len(world.requested) == 2


@pytest.mark.parametrize("known", [True, False])
def test_brief_jobs_do_not_wait_for_a_pilot_that_a_lasting_job_fills(known):
    world = World()
    first = world.add(1, 1, cores=8)
    world.add(1, 1500, known=known, cores=8, after=first, priority=1)
    brief = world.add(5, 1, after=first)
    assert world.run().time_for(brief) < 90


def test_jobs_that_were_sent_ahead_come_back_from_behind_one_that_turns_out_long():
    world = World(cores=1)
    jobs = world.add(100, 0.1)
    world.seconds[jobs.pop(20)] = 3000
    assert world.run().time_for(jobs) < 150
    assert len(world.requested) == 2


def test_gpu_jobs_are_submitted_by_themselves_if_pilots_find_no_gpu():
    world = World(gpus=0)
    jobs = world.add(2, 10, gpus=1)
    assert world.run(3600).submitted == jobs
    assert len(world.requested) <= 2


@pytest.mark.parametrize(("share", "sharers"), [(0.25, 4), (0.4, 2), (0.1, 8)])
def test_a_pilot_has_cores_for_all_the_jobs_that_share_its_gpu(share, sharers):
    world = World(most=1)
    jobs = world.add(8, 2000, gpus=1, gpu_share=share)
    assert world.run().time_for(jobs) < 2100 * 8 / sharers
    assert {(size.cores, size.gpus) for size in world.requested} <= {(sharers, 1), (2, 1)}
    assert not world.submitted


def test_a_pilot_asks_for_no_more_gpus_than_a_node_has():
    world = World()
    world.pool.rules = PilotRules(1, 8, 7200.0, 60.0, gpus=8, node=Resources(8, gpus=2))
    world.add(8, 10, gpus=1)
    assert [size.gpus for size in world.run().requested] == [2]


@pytest.mark.parametrize("skew", [-7200, 7200])
def test_a_nodes_clock_may_be_wrong(skew):
    world = World(skew=skew, most=1, cores=1)
    jobs = world.add(10, 1000)
    assert world.run(20_000).time_for(jobs) < 11_000
    assert len(world.requested) == 2 and not world.submitted


def test_a_periodic_release_applies_to_a_pilots_job():
    world = World(delay=900)
    (job,) = world.add(1, 1)
    job.policy = Policy(**read_policy({"periodic": {"hold": {"idle": 9}, "release": {"held": 1}}}))
    world.run(12)
    assert job.record.state is State.HELD
    world.scheduler.tick(world.now + 1)
    assert job.record.state is State.WAITING


def test_a_pilots_gpu_is_not_taken_for_this_machines():
    world = World(delay=0)
    world.scheduler.selector.gpus = ("0",)
    (job,) = world.add(1, 1000, gpus=1, named=DB)
    world.run(10)
    assert job.gpus == world.scheduler.selector.free_gpus(1) == ("0",)


def test_a_worker_by_hand_does_not_count_against_the_cap():
    world = World(most=1)
    world.join("by hand", Resources(1, time=7200))
    world.add(1, 1500)
    wide = world.add(1, 1, cores=4)
    assert world.run().time_for(wide) < 60


def test_a_job_that_is_too_long_for_every_worker_holds_up_no_other():
    world = World(only_pilots=True)
    world.join("by hand", Resources(1, time=3600))
    (long,) = world.add(1, 9000, known=False, time=9000)
    brief = world.add(5, 1, time=60)
    assert world.run(600).time_for(brief) < 60
    assert long.record.attempts == 0
