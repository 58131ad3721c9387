"""The controller is disposable, and a job with a receipt never runs again."""

import random
import time

import pytest
from support.faults import WHOLE, seeds
from support.project import until

KILLS = 18  # for each seed

MIXED = """
import os, time
numbers = range(int(wf.config["chains"]))

wf.rule("make", output=temp("tmp/{n}"), shell=
    "echo start make{wildcards.n} >> ledger; (echo first; sleep 0.02; echo second) > {output}")

@wf.rule("copy", input="tmp/{n}", output="out/copy{n}")
def copy(job):
    with open("ledger", "a") as ledger:
        ledger.write(f"start copy{job.wildcards.n}\\n")
    with open(job.output[0], "w", buffering=1) as output:
        for line in job.input[0].read_text().splitlines(True):
            output.write(line)
            time.sleep(0.005)

wf.rule("short", input="out/copy{n}", output="out/short{n}_{k}", shell=
    "echo start short{wildcards.n}_{wildcards.k} >> ledger; cat {input} > {output}")

job("long", priority=1)
job("late", "long")
wf.target(expand("out/short{n}_{k}", n=numbers, k=range(12)))
"""


def test_a_job_that_ended_meanwhile_is_accepted_and_a_running_one_adopted(project, yard):
    yard.workflow("job('ends'); job('runs'); job('last', 'ends', 'runs')")
    yard.start("-j", 2, running=["ends", "runs"]).kill()
    yard.open("ends")
    yard.await_state(ends="done", runs="running", last="waiting")

    second = project.start("-j", 2)
    until(lambda: "1 adopted" in second.text)
    yard.open("runs")
    second.finish()

    assert yard.starts == {"ends": 1, "runs": 1, "last": 1}
    assert yard.are_whole("ends", "runs", "last")
    assert [one["cause"] for one in project.history()] == ["success"] * 3
    yard.await_quiet()


def test_an_adopted_job_keeps_its_core(project, yard):
    yard.workflow("job('old', priority=1); job('new')")
    yard.start("-j", 1, running=["old"]).kill()
    second = project.start("-j", 1)
    until(lambda: "adopted" in second.text)
    assert project.states() == {"old": "running", "new": "waiting"}
    yard.open("old")
    second.finish()
    assert project.lines("ledger") == ["start old", "end old", "start new", "end new"]


def test_a_failure_with_no_controller_spends_one_retry(project, yard):
    yard.workflow("job('a', retries=1, backoff=0)")
    project.write("fail/a")
    yard.start(running=["a"]).kill()
    yard.open("a")
    yard.await_quiet()
    assert "exit code 3" in project.run(expect=1).text
    assert yard.starts == {"a": 2}
    assert not (project / "out/a").exists()


def test_a_job_that_failed_with_no_controller_starts_again_in_the_next_run(project, yard):
    yard.workflow("job('a')")
    project.write("fail/a")
    yard.start(running=["a"]).kill()
    yard.open("a")
    yard.await_quiet()
    assert "the next run starts it again" in project.jobyard("why", "a").stdout
    (project / "fail/a").unlink()
    assert "exit code 3, before this run began; it starts again" in project.run().text
    assert yard.starts == {"a": 2} and project.states() == {"a": "done"}


@seeds(1, 2, 3)
def test_killed_at_random_instants_every_body_runs_once(project, yard, seed):
    chance, chains = random.Random(seed), 40
    arguments = "-j", 3, "--set", f"chains={chains}"
    yard.workflow(MIXED)
    yard.shut("long")  # so that no run ends before it is killed

    for _ in range(KILLS):
        leases, begun = set(yard.state.glob("lease/[0-9]*")), yard.starts.total()
        run = project.start(*arguments)
        moment = chance.choice(["start-up", "recovery", "recovery", "dispatch", "work", "work"])
        if moment == "recovery":  # and planning, which follows
            until(lambda: set(yard.state.glob("lease/[0-9]*")) - leases, pause=0.001)  # noqa: B023
        elif moment == "dispatch":
            until(lambda: "to run" in run.text, pause=0.001)  # noqa: B023
        elif moment == "work":
            goal = min(begun + chance.randrange(1, 40), chains * 14 + 1)
            until(lambda: run.process.poll() or yard.starts.total() >= goal)  # noqa: B023
        time.sleep(chance.uniform(0, 0.3 if moment == "start-up" else 0.04))
        assert run.process.poll() is None, run.text
        run.kill()
        assert "Traceback" not in run.text and "restored" not in run.text, run.text

    yard.open("long")
    project.run(*arguments)

    assert len(yard.starts) == chains * 14 + 2
    assert {name: n for name, n in yard.starts.items() if n != 1} == {}
    made = {path.name: path.read_text() for path in (project / "out").iterdir()}
    assert made == {name: WHOLE for name in yard.starts if not name.startswith("make")}
    assert not list((project / "tmp").iterdir())
    assert "Nothing to do" in project.run(*arguments).text
    yard.await_quiet()


class TestChangedBeforeTheRerun:
    """The old job is still running when the next controller plans."""

    @pytest.fixture(autouse=True)
    def crash(self, project, yard):
        project.write("source", "1")
        yard.workflow(
            """
            wf.rule('a', input='source', output='out/a', shell='sh job.sh a')
            job('b', 'a')
            """
        )
        yard.start("-j", 2, running=["a"]).kill()
        [self.old] = project.workers()[0].children()

    def rerun_replaces_it(self, project, yard, reason):
        second = yard.start("-j", 2, running=["a"])
        assert not self.old.is_running()
        yard.open("a")
        assert reason in second.finish()
        assert project.lines("ledger") == ["start a", "start a", "end a", "start b", "end b"]
        assert yard.are_whole("a", "b")

    def test_a_changed_command_stops_it_first(self, project, yard):
        project.write("workflow.py", project.read("workflow.py").replace(".sh a'", ".sh a new'"))
        self.rerun_replaces_it(project, yard, "its code changed")

    def test_a_changed_input_stops_it_first(self, project, yard):
        project.write("source", "2")
        self.rerun_replaces_it(project, yard, "input source changed")

    def test_a_renamed_rule_adopts_it(self, project, yard):
        project.write("workflow.py", project.read("workflow.py").replace("rule('a'", "rule('z'"))
        second = project.start()
        until(lambda: "1 adopted" in second.text)
        yard.open("a")
        second.finish()
        assert yard.starts == {"a": 1, "b": 1} and project.states() == {"z": "done", "b": "done"}

    def test_a_renamed_and_changed_rule_never_runs_beside_it(self, project, yard):
        text = project.read("workflow.py").replace("rule('a'", "rule('z'")
        project.write("workflow.py", text.replace(".sh a'", ".sh a new'"))
        self.rerun_replaces_it(project, yard, "another job now makes its outputs")

    def test_a_renamed_rule_inherits_its_receipt(self, project, yard):
        yard.open("a")
        yard.await_quiet()
        project.write("workflow.py", project.read("workflow.py").replace("rule('a'", "rule('z'"))
        project.run()
        assert yard.starts == {"a": 1, "b": 1}

    def test_more_memory_lets_it_go_on(self, project, yard):
        text = project.read("workflow.py").replace("rule('a',", "rule('a', memory='10M',")
        project.write("workflow.py", text)
        second = project.start("-j", 2)
        until(lambda: "adopted" in second.text)
        yard.open("a")
        second.finish()
        assert yard.starts == {"a": 1, "b": 1}

    def test_other_targets_leave_it_running(self, project, yard):
        project.write("workflow.py", project.read("workflow.py") + "job('other')\n")
        project.run("-j", 2, "other")
        assert project.states()["a"] == "running"
        yard.open("a")
        project.run("-j", 2)
        assert yard.starts == {"a": 1, "b": 1, "other": 1}

    def test_a_broken_workflow_leaves_it_running(self, project, yard):
        good = project.read("workflow.py")
        project.write("workflow.py", good.replace(".sh a'", ".sh a new', cores=99"))
        assert "can never start" in project.run("-j", 2, expect=2).text
        project.write("workflow.py", good)
        yard.open("a")
        project.run()
        assert yard.starts == {"a": 1, "b": 1}

    def test_its_partial_output_never_becomes_a_source(self, project, yard):
        yard.workflow("wf.job('b', input='out/a', output='out/b', shell='cp out/a out/b')")
        reply = project.run("-j", 2, expect=None)
        assert reply.status in (1, 2) and "out/a" in reply.text
        assert not (project / "out/b").exists()
