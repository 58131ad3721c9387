import pytest
from support.endings import column, outcomes
from support.project import until


def test_on_exit_chooses_by_code_cause_and_predicate(project):
    project.workflow("""
        for action in "done", "retry", "hold", "remove", "fail":
            wf.job(action, shell="exit 3", retries=2, on_exit={(3, 4): action})
        wf.job("unmatched", shell="exit 5", retries=1, on_exit={3: "done"})
        wf.job("cause", shell="kill $$", on_exit={"signal": "hold"})
        wf.job("first", shell="exit 3", on_exit={"exit_code": "remove", 3: "hold"})
        wf.job("predicate", shell="true", on_exit={lambda end: end.attempt < 3: "retry"})
        wf.job("unbounded", shell="exit 3", max_starts=4, on_exit={3: "retry"})
        wf.job("broken", shell="true", on_exit={lambda end: end.nonsense: "fail"})
    """)
    reply = project.run("-k", expect=1)
    assert outcomes(project) == {
        "done": ("done", 1),
        "retry": ("failed", 3),
        "hold": ("held", 1),
        "remove": ("cancelled", 1),
        "fail": ("failed", 1),
        "unmatched": ("failed", 2),
        "cause": ("held", 1),
        "first": ("cancelled", 1),
        "predicate": ("done", 3),
        "unbounded": ("failed", 4),
        "broken": ("held", 1),
    }
    assert "predicate raised AttributeError" in reply.stderr


def test_success_codes_stop_codes_and_on_failure(project):
    project.workflow("""
        wf.job("accepted", output="out", shell="touch out; exit 1", success_codes=[1])
        wf.job("reader", input="out", shell="true")
        wf.job("empty_handed", output="never", shell="exit 1", success_codes=[1])
        wf.job("stopped", shell="exit {attempt}", retries=9, stop_codes=[2])
        wf.job("held", shell="false", retries=1, on_failure="hold")
        wf.job("removed", shell="false", on_failure="remove")
        wf.job("third_time", shell="[ {attempt} = 3 ]", retries=2)
    """)
    project.run("-k", "--output-wait=0", expect=1)
    assert outcomes(project) == {
        "accepted": ("done", 1),
        "reader": ("done", 1),
        "empty_handed": ("failed", 1),
        "stopped": ("failed", 2),
        "held": ("held", 2),
        "removed": ("cancelled", 1),
        "third_time": ("done", 3),
    }


def test_a_retry_waits_out_its_back_off_while_others_go_on(project):
    project.workflow("""
        wf.job("flaky", shell="[ {attempt} = 3 ]", retries=2, backoff="0.3s", priority=1)
        wf.job("other", shell="true")
    """)
    project.run("-j1")
    first, other, second, third = project.history()
    assert other["job"] == "other"
    assert second["started"] - first["started"] >= 0.3
    assert third["started"] - second["started"] >= 0.6


def test_a_back_off_and_the_spent_retries_outlive_the_controller(project):
    project.workflow('wf.job("flaky", shell="false", retries=1, backoff="1h", on_failure="hold")')
    first = project.start()
    until(lambda: "retry 1 of 1 in 1h" in first.text)
    first.kill()
    second = project.start()
    until(lambda: "to run" in second.text)
    until(lambda: "retry 1 of 1 in 1h" in project.jobyard("why", "flaky").stdout)
    assert outcomes(project) == {"flaky": ("waiting", 1)}
    project.jobyard("cancel", "flaky")
    second.finish(expect=1)


def test_a_rule_beats_flags_which_beat_the_workflow_which_beats_the_settings_file(project):
    def attempts(workflow, *flags):
        project.workflow(f"""
            wf = Workflow({workflow})
            wf.job("plain", shell="false")
            wf.job("own", shell="false", retries=0, on_failure="fail")
        """)
        project.write("workflow.py", project.read("workflow.py").replace("; wf = Workflow()", ""))
        project.run("-k", *flags, expect=1)
        found = outcomes(project)
        assert found["own"] == ("failed", 1)
        return found["plain"]

    project.write("jobyard.toml", "[policy]\nretries = 1\non_failure = 'remove'\n")
    assert attempts("") == ("cancelled", 2)
    assert attempts("retries=2") == ("cancelled", 3)
    assert attempts("retries=2", "--retries=0", "--on-failure=hold") == ("held", 1)


def test_a_rules_clauses_come_before_the_default_ones(project):
    project.write("jobyard.toml", "[policy]\non_exit = { 3 = 'hold', 4 = 'hold' }\n")
    project.workflow("""
        wf.job("three", shell="exit 3", on_exit={3: "done"})
        wf.job("four", shell="exit 4", on_exit={3: "done"})
    """)
    project.run(expect=1)
    assert project.states() == {"three": "done", "four": "held"}


def test_a_job_that_ends_with_no_controller_is_judged_by_its_policy(project):
    project.workflow("""
        wf.job("late", success_codes=[3], output="out",
               shell="echo > started; until [ -e go ]; do sleep 0.05; done; touch out; exit 3")
    """)
    run = project.start()
    until(lambda: project.lines("started"))
    run.kill()
    project.write("go")
    until(lambda: not project.processes())
    project.run()
    assert column(project.history(), "state", "exit_code") == [("done", 3)]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("on_exit={'out_of_memroy': 'hold'}", "out_of_memory"),
        ("on_exit={'missing_output': 'done'}", "cannot be done"),
        ("periodic={'release': {'idle': '1h'}}", "measure for release"),
        ("not_before='soon'", "not a date"),
    ],
)
def test_a_bad_policy_is_refused_with_its_place(project, setting, words):
    project.workflow(f'wf.job("job", shell="true", {setting})')
    reply = project.run(expect=2)
    assert "workflow.py:2" in reply.stderr and words in reply.stderr
