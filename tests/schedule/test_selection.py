"""The selector alone, where time can be dictated."""

from jobyard.model.job import Job, Rule
from jobyard.model.policy import Policy
from jobyard.model.records import JobRecord
from jobyard.schedule.selection import Selector
from jobyard.schedule.task import Task


def offer(selector, name, estimate=None, rank=0, priority=0, **demand):
    task = Task(Job(name, Rule(name)), JobRecord(0, name, name), Policy())
    task.demand, task.estimate = tuple(demand.items()), estimate
    task.rank, task.priority = rank, priority
    selector.queue.add(task, 0, 0)
    return task


def select(selector, now=0, depth=0):
    return [task.job.id for task in selector.select(now, lambda _: depth)]


def with_a_blocked_wide_job(estimate):
    selector = Selector({"cores": 2})
    offer(selector, "running", estimate, cores=1)
    assert select(selector) == ["running"]
    offer(selector, "wide", rank=9, cores=2)
    return selector


def test_a_short_job_fills_the_gap_before_a_wide_one():
    selector = with_a_blocked_wide_job(estimate=100)
    offer(selector, "short", 50, cores=1)
    assert select(selector, now=40) == ["short"]


def test_no_job_fills_a_gap_that_it_may_outlast():
    for running, other in (100, 70), (100, None), (None, 1):
        selector = with_a_blocked_wide_job(running)
        offer(selector, "other", other, cores=1)
        assert select(selector, now=40) == []


def test_a_job_that_waits_for_a_named_resource_leaves_the_cores_to_others():
    selector = Selector({"cores": 2, "db": 1})
    offer(selector, "first", rank=3, cores=1, db=1)
    offer(selector, "second", rank=2, cores=1, db=1)
    offer(selector, "plain", rank=1, cores=1)
    assert select(selector) == ["first", "plain"]


def test_an_endless_supply_of_better_narrow_jobs_does_not_starve_a_wide_one():
    selector = Selector({"cores": 4})
    wide = offer(selector, "wide", rank=1, cores=4)
    for _ in range(100):
        for _ in range(4):
            offer(selector, "narrow", rank=5, cores=1)
        if wide in selector.select(0, lambda _: 0):
            break
        selector.vacate(next(iter(selector.holders)))
    assert list(selector.holders) == [wide]


def test_jobs_are_sent_ahead_but_not_the_last_ones():
    selector = Selector({"cores": 1})
    for _ in range(40):
        offer(selector, "short", cores=1)
    assert len(select(selector, depth=10)) == 10
    for task in list(selector.holders):
        selector.vacate(task)
    select(selector, depth=100)
    assert selector.waiting == 16


def test_no_job_is_sent_ahead_of_a_better_one_that_is_about_to_be_ready():
    selector = Selector({"cores": 1})
    offer(selector, "parent", rank=9, cores=1).unlocks = 0, 8.0
    for _ in range(40):
        offer(selector, "short", rank=1, cores=1)
    assert select(selector, depth=10) == ["parent"]
