"""One job on a dictated clock: what would take too long, or a cluster, to show end to end."""

from itertools import pairwise

import pytest

from jobyard.config.policy import read_policy
from jobyard.model.job import LOCAL, Job, Rule
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.policy import Policy
from jobyard.model.records import JobRecord, State
from jobyard.model.resources import Resources
from jobyard.plan.graph import Graph
from jobyard.schedule.capacity import Capacity
from jobyard.schedule.scheduler import Scheduler
from jobyard.schedule.task import Check, Task

NOON = 1_000_000.0
GIB = 1 << 30
PLAIN = Resources()


class Life:
    def __init__(self, resources=PLAIN, *, adopted=False, **policy):
        self.scheduler = Scheduler(Capacity(1, 10 * GIB))
        self.scheduler.tick(NOON)
        self.resources, self.record = resources, JobRecord(1, "job", "job")
        self.task = Task(Job("job", Rule("job")), self.record, Policy())
        if adopted:
            self.task = self.scheduler.adopt(self.task.job, self.record)
            self.scheduler.resume(self.task, LOCAL, resources, ())
        self.task.policy = Policy(**read_policy(policy))
        self.scheduler.add(Graph([self.task.job], {}, set()), [self.task], {})
        self.wait(0)

    def wait(self, seconds):
        self.scheduler.tick(self.scheduler.now + seconds)
        while instructions := self.scheduler.take():
            if any(type(instruction) is Check for instruction in instructions):
                self.scheduler.ready(self.task, lambda _: self.resources, 0, 0)
        self.scheduler.dispatch()
        return self.record.state

    def start(self):
        self.scheduler.started(self.task, self.scheduler.now, "node")

    def end(self, cause, code=None, **facts):
        outcome = Outcome(Cause(cause), code, **facts)
        self.scheduler.end(self.task, outcome, self.scheduler.judge(self.task, outcome))
        return self.wait(0)

    def attempt(self, *ending, **facts):
        self.start()
        return self.end(*ending, **facts)

    def stop(self, state):
        return self.scheduler.stop(self.task, state, "by hand", by_user=True)

    def release(self):
        assert self.scheduler.release(self.task, "by hand", {}, by_user=True)
        return self.wait(0)


def test_back_off_doubles_with_jitter_and_stays_below_its_limit():
    job, pauses = Life(retries=8, backoff=10, max_backoff=120), []
    for _ in range(8):
        assert job.attempt("exit_code", 1) is State.WAITING
        pauses.append(job.record.not_before - job.scheduler.now)
        assert job.wait(pauses[-1] - 0.5) is State.WAITING
        assert job.wait(1) is State.QUEUED
    for pause, least in zip(pauses, [10, 20, 40, 80, 80, 80, 80, 80], strict=True):
        assert least <= pause <= least * 1.5
    assert all(one != other for one, other in pairwise(pauses))


def test_a_back_off_ends_with_the_cancellation_of_its_job():
    job = Life(retries=1, backoff="1h")
    job.attempt("exit_code", 1)
    job.stop(State.CANCELLED)
    assert job.record.not_before == 0


@pytest.mark.parametrize("cause", ["node_lost", "preempted"])
def test_a_displaced_job_spends_no_retry_up_to_its_most_starts(cause):
    job = Life(retries=1, max_starts=4)
    assert [job.attempt(cause), job.attempt(cause)] == [State.QUEUED] * 2
    assert job.attempt("exit_code", 1) is State.QUEUED
    assert job.attempt(cause) is State.HELD


def test_memory_is_raised_no_further_than_the_machine_has():
    job, given = Life(Resources(memory=4 * GIB, time=60)), []
    while job.attempt("out_of_memory") is State.QUEUED:
        given.append((job.task.resources.memory / GIB, job.task.resources.time))
    assert given == [(8, 60), (10, 60)]
    assert job.record.state is State.HELD


def test_running_out_of_what_was_never_asked_for_is_a_plain_failure():
    assert Life().attempt("out_of_memory") is State.FAILED


def test_a_checkpoint_that_is_saved_on_the_last_signal_raises_no_limit():
    job = Life(Resources(time=60), checkpoint=True)
    assert job.attempt("out_of_time", 85) is State.QUEUED
    assert job.task.resources.time == 60


def test_no_predicate_makes_a_success_of_an_attempt_that_was_stopped_or_never_began():
    job = Life(on_exit={lambda _: True: "done"})
    assert job.end("node_lost") is State.QUEUED
    job.stop(State.HELD)
    assert job.attempt("cancelled") is State.HELD


def test_a_policy_stops_releasing_a_job_that_always_fails():
    job = Life(on_failure="hold", max_starts=3, periodic={"release": {"held": "1m"}})
    for after_a_minute in State.QUEUED, State.QUEUED, State.HELD:
        assert job.attempt("exit_code", 1) is State.HELD
        assert job.wait(60) is after_a_minute
    assert not job.scheduler.is_busy


def test_a_policy_releases_its_own_holds_but_not_a_persons():
    job = Life(on_failure="hold", periodic={"release": {"held": "1m"}})
    job.stop(State.HELD)
    job.attempt("cancelled")
    assert job.wait(600) is State.HELD
    job.release()
    assert job.attempt("exit_code", 1) is State.HELD
    assert job.wait(60) is State.QUEUED


def test_a_hold_does_not_undo_a_cancellation_that_is_under_way():
    job = Life()
    assert job.stop(State.CANCELLED) and not job.stop(State.HELD)
    assert job.attempt("cancelled") is State.CANCELLED


@pytest.mark.parametrize("adopted", [False, True])
def test_time_in_a_queue_counts_as_idle(adopted):
    job = Life(adopted=adopted, periodic={"hold": {"idle": "4h"}})
    job.wait(4 * 3600 - 1)
    assert job.record.intent is None
    job.wait(1)
    job.scheduler.returned(job.task)
    assert (job.record.state, job.record.reason) == (State.HELD, "it was idle for 4h")


def test_a_job_that_is_still_queued_when_its_window_closes_has_missed_it_once():
    job = Life(not_before=NOON + 100, start_window=10)
    assert [job.wait(99), job.wait(1), job.wait(10)] == ["waiting", "queued", "queued"]
    job.scheduler.returned(job.task)
    assert (job.record.state, job.record.cause) == (State.HELD, Cause.MISSED_START)
    assert job.release() is State.QUEUED
    job.wait(1000)
    assert job.record.intent is None


def test_the_window_binds_only_the_first_start():
    job = Life(not_before=NOON, start_window=10, retries=1)
    job.start()
    job.wait(1000)
    assert job.end("exit_code", 1) is State.QUEUED
    assert job.record.intent is None


def test_starts_are_counted_from_the_last_checkpoint_or_release():
    job = Life(checkpoint=True, max_starts=2)
    for _ in range(5):
        job.attempt("exit_code", 85)
    assert job.attempt("preempted") is State.QUEUED
    assert job.attempt("preempted", saved_after=3600) is State.QUEUED
    assert [job.attempt("preempted"), job.attempt("preempted")] == [State.QUEUED, State.HELD]
    job.release()
    assert job.attempt("preempted") is State.QUEUED


def test_a_hold_and_a_release_with_no_delay_let_time_pass():
    job = Life(periodic={"hold": {"idle": 0}, "release": {"held": 0}})
    assert job.wait(1) is State.HELD
