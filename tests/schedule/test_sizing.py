"""Memory and time for jobs that declare none: the real scheduler, on a virtual clock."""

import pytest

from jobyard.model.job import Job, Rule
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.policy import Policy
from jobyard.model.records import JobRecord, State
from jobyard.model.resources import Bounds, Resources
from jobyard.model.units import MIB
from jobyard.plan.graph import Graph
from jobyard.schedule.capacity import Capacity
from jobyard.schedule.scheduler import Scheduler
from jobyard.schedule.simulation import Simulation, VirtualDisk
from jobyard.schedule.task import Task

SLURM = Bounds(500 * MIB, 600, 64_000 * MIB, 86400)


class Centre:
    """Enforces what a job asks for, or else its defaults. `told` is what it says of those."""

    def __init__(self, told=SLURM):
        self.told, self.records = told, {}

    def run(self, needs, *, places=1, declared=Resources(), **policy):  # noqa: B008
        """`needs` has, by job, its input's size, its megabytes and its seconds."""
        self.asked, rule = [], Rule("rule")
        jobs = [Job(name, rule, (name,)) for name in needs]
        scheduler = Scheduler(Capacity(places={"site": places}), keep_going=True)
        scheduler.sizing.sites["site"] = lambda *_: self.told
        scheduler.sizing.remember(self.records.values())
        tasks = []
        for job in jobs:
            record = self.records.setdefault(job.id, JobRecord(0, job.id, rule.name))
            tasks.append(Task(job, record, Policy(**policy), "site", resources=declared))

        def attempt(task):
            asked, (_, megabytes, seconds) = task.resources, needs[task.job.id]
            self.asked.append((task.job.id, asked.memory // MIB, asked.time))
            memory, time = asked.memory or SLURM.default_memory, asked.time or SLURM.default_time
            if megabytes * MIB > memory:
                return Outcome(Cause.OUT_OF_MEMORY, wall=1, peak_memory=memory)
            cause = Cause.OUT_OF_TIME if seconds > time else Cause.SUCCESS
            return Outcome(cause, wall=min(seconds, time), peak_memory=megabytes * MIB)

        scheduler.add(graph := Graph(jobs, {}, set()), tasks, {})
        sizes = {name: size for name, (size, _, _) in needs.items()}
        Simulation(scheduler, VirtualDisk(graph, sizes), attempt).run()
        return {task.record.state for task in tasks}

    @property
    def memory(self):
        return [memory for _, memory, _ in self.asked]


def like(number, megabytes, seconds=10, prefix="j"):
    return {f"{prefix}{n}": (100, megabytes, seconds) for n in range(number)}


def test_jobs_within_the_default_ask_for_nothing():
    centre = Centre()
    assert centre.run(like(20, 100)) == {State.DONE}
    assert {one[1:] for one in centre.asked} == {(0, None)}


@pytest.mark.parametrize("told", [SLURM, Bounds()])
def test_only_the_first_jobs_run_out_and_they_spend_no_retry(told):
    centre = Centre(told)
    assert centre.run(like(40, 3000, 2000), places=2) == {State.DONE}
    assert len(centre.asked) <= 40 + 12
    assert not any(record.failures for record in centre.records.values())
    _, memory, time = centre.asked[-1]
    assert 3000 < memory < 4000 and 2000 < time < 4000


def test_a_site_that_hides_its_default_is_asked_for_nothing_until_a_job_runs_out():
    (centre := Centre(Bounds())).run(like(10, 450, 590))
    assert {one[1:] for one in centre.asked} == {(0, None)}


def test_a_later_run_starts_from_the_measurements_and_follows_input_size():
    def needs(sizes):
        return {f"j{size}": (size, 200 + size, 10) for size in sizes}

    (centre := Centre()).run(needs(range(1000, 5000, 500)))
    centre.run(needs([20_000, 1100, 10]))
    large, small, tiny = centre.memory
    assert 20_200 < large < 30_000 and 1300 < small < 2000 and tiny == 0


def test_input_size_is_ignored_where_it_predicts_nothing():
    (centre := Centre()).run({f"j{n}": (n * 100, 900 + 50 * (n % 3), 10) for n in range(1, 13)})
    centre.run({"huge": (10**9, 1000, 10)})
    assert 1000 < centre.memory[0] < 1500


def test_one_giant_does_not_size_the_rest_but_is_itself_remembered():
    needs = like(50, 100) | {"giant": (100, 9000, 10)}
    (centre := Centre()).run(needs)
    centre.run(needs)
    assert [name for name, memory, _ in centre.asked if memory] == ["giant"]
    assert len(centre.asked) == len(needs)


def test_a_declared_amount_is_never_lowered():
    (centre := Centre()).run(like(10, 700), declared=Resources(memory=8000 * MIB, time=7200))
    assert {one[1:] for one in centre.asked} == {(8000, 7200)}


@pytest.mark.parametrize(("policy", "most"), [({}, 64_000), ({"max_memory": 1500 * MIB}, 1500)])
def test_raising_ends_at_the_cap(policy, most):
    centre = Centre()
    assert centre.run(like(1, 10**6), **policy) == {State.FAILED}
    assert centre.memory[-1] == most and centre.memory == sorted(set(centre.memory))


def test_estimates_fall_once_jobs_need_less():
    (centre := Centre()).run(like(5, 5000))
    for _ in range(2):
        centre.run(like(5, 100))
    assert set(centre.memory) == {0}
