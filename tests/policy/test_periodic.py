"""Policies that act on the clock, and deferral."""

import time

from support.endings import GATED, await_event, column, events, outcomes
from support.project import until


def test_time_running_and_starts(project):
    project.workflow("""
        for action in "hold", "remove":
            wf.job(f"{action}_running", shell="sleep 600", periodic={action: {"running": "0.3s"}})
            wf.job(f"{action}_starts", shell="false", retries=9, periodic={action: {"starts": 2}})
    """)
    reply = project.run("-j4", expect=1)
    assert outcomes(project) == {
        "hold_running": ("held", 1),
        "remove_running": ("cancelled", 1),
        "hold_starts": ("held", 2),
        "remove_starts": ("cancelled", 2),
    }
    assert "it was running for 0.3s" in reply.stderr and "it has started 2 times" in reply.stderr


def test_time_idle_and_time_held(project):
    project.workflow(f"""
        wf.job("blocker", shell={GATED!r}, priority=1)
        wf.job("impatient", shell="true",
               periodic={{"hold": {{"idle": "0.2s"}}, "remove": {{"held": "0.2s"}}}})
        wf.job("child", shell="true", after="blocker", periodic={{"remove": {{"idle": "1h"}}}})
    """)
    run = project.start("-j1", "--events=events")
    await_event(project, "impatient", "removed")
    project.write("go")
    run.finish(expect=1)
    assert column(events(project, "impatient")[1:], "kind", "reason") == [
        ("held", "it was idle for 0.2s"),
        ("removed", "it was held for 0.2s"),
    ]
    assert project.states()["child"] == "done"


def test_a_run_waits_for_a_release_that_its_policy_will_make(project):
    project.workflow("""
        wf.job("flaky", shell="[ {attempt} = 2 ]", on_failure="hold",
               periodic={"release": {"held": "0.3s"}})
    """)
    project.run()
    first, second = project.history()
    assert first["state"] == "held" and second["started"] - first["started"] >= 0.3


def test_a_deferred_job_starts_no_earlier_than_its_time(project):
    moment = time.time() + 1.5
    project.workflow(f'wf.job("later", shell="true", not_before={moment}, start_window="1h")')
    project.run()
    assert project.history()[0]["started"] >= moment - 0.001


def test_a_deferred_job_says_why_it_waits_even_after_a_release(project):
    project.workflow('wf.job("later", shell="true", not_before="2099-05-17 22:00")')
    words = "it may not start before 2099-05-17 22:00:00"
    run = project.start("--wait")
    until(lambda: words in project.jobyard("why", "later").stdout)
    project.jobyard("hold", "later")
    project.jobyard("release", "later")
    assert words in project.jobyard("why", "later").stdout
    project.jobyard("cancel", "later")
    run.finish(expect=1)


def test_a_missed_start_is_held_and_is_not_missed_again_after_a_release(project):
    project.workflow("""
        late = {"not_before": "2001-01-01", "start_window": "1h"}
        wf.job("missed", shell="true", **late)
        wf.job("dropped", shell="true", on_exit={"missed_start": "remove"}, **late)
        wf.job("no_window", shell="true", not_before="2001-01-01")
    """)
    reply = project.run("--events=events", expect=1)
    assert "missed start: its window closed at 2001-01-01 01:00:00" in reply.stderr
    assert set(column(project.jobs().values(), "id", "state", "cause")) == {
        ("missed", "held", "missed_start"),
        ("dropped", "cancelled", "missed_start"),
        ("no_window", "done", "success"),
    }
    assert events(project, "missed")[-1]["cause"] == "missed_start"
    project.jobyard("release", "missed")
    project.run("missed")
    assert outcomes(project) == {"missed": ("done", 1)}


def test_a_rule_may_loosen_a_default_limit(project):
    project.write("jobyard.toml", "[policy.periodic]\nhold.starts = 2\nremove.starts = 4\n")
    project.workflow("""
        wf.job("plain", shell="false", retries=9)
        wf.job("patient", shell="false", retries=9, periodic={"hold": {"starts": 7}})
    """)
    project.run(expect=1)
    assert outcomes(project) == {"plain": ("held", 2), "patient": ("cancelled", 4)}
