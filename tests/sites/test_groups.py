"""Jobs that share an allocation, on a scheduler that behaves."""

import signal

from support.project import until
from support.site_runs import await_calls, await_events, calls, gated, on, ran_once, wrap


def test_a_chain_goes_on_without_a_controller_and_one_member_can_be_cancelled(project, site):
    project.workflow("""
        def job(name, shell, **more):
            wf.job(name, output=name, group="g", shell=shell + "; touch {output}", **more)
        job("a", "touch began; until [ -e go ]; do sleep 0.05; done")
        job("b", "true", input="a")
        job("slow", "touch waiting; sleep 600", input="b")
        job("kept", "until [ -e end ]; do sleep 0.05; done", input="b")
    """)
    run = project.start(*site)
    until((project / "began").exists)
    run.signal(signal.SIGKILL)
    project.write("go")
    until((project / "waiting").exists)
    run = project.start(*site)
    until(lambda: "adopted" in run.text)
    project.jobyard("cancel", "slow")
    until(lambda: project.states()["slow"] == "cancelled")
    project.write("end")
    run.finish(expect=1)
    assert project.states() == {"a": "done", "b": "done", "slow": "cancelled", "kept": "done"}
    assert calls(project, "fake-submit") == 1


def test_each_name_is_an_allocation_and_a_group_that_must_be_left_goes_in_parts(project, queue):
    project.workflow("""
        wf.rule("a", output="a/{s}", group="of {s}", shell="touch {output}")
        wf.rule("b", input="a/{s}", output="b/{s}", group="of {s}", shell="touch {output}")
        wf.rule("outside", input="b/1", output="outside", local=True, shell="touch {output}")
        wf.rule("c", input="outside", output="c", group="of 1", shell="touch {output}")
        wf.target("b/2", "c")
    """)
    project.run(*on("fake"))
    where = {name: job["native_id"] for name, job in project.jobs().items()}
    assert where["a[s=1]"] == where["b[s=1]"] and where["a[s=2]"] == where["b[s=2]"]
    assert len({where["a[s=1]"], where["a[s=2]"], where["c"]}) == 3


def test_one_members_death_and_a_wrong_answer_do_not_end_the_other(project, site):
    project.workflow(f"""
        wf.job("lives", group="g", shell={gated(project, "lives")!r})
        wf.job("dies", group="g", shell="until [ -e die ]; do sleep 0.05; done; kill -9 $$")
    """)
    run = project.start(*site, "-k", "-o", "poll=3")
    await_events(project, "start lives")
    wrap(project, "fake-status", "exit 0")
    project.write("die")
    await_calls(project, "fake-status", 3)
    project.write("lives.go")
    run.finish(expect=1)
    assert ran_once(project, "lives") and calls(project, "fake-submit") == 1


def test_a_pipeline_that_has_run_twice_is_restored_whole_when_the_store_is_lost(project, site):
    project.workflow("""
        wf.job("w", input="source", output=pipe("stream"), shell="cat source > stream")
        wf.job("r", input="stream", output="out", on_exit={1: "retry"}, shell="cat stream > out")
    """)
    for text in "12":
        project.write("source", text)
        project.run(*site)
    for path in project.path.glob(".jobyard/state.db*"):
        path.unlink()
    assert "to run" not in project.run(*site).text and project.read("out") == "2"


def test_a_member_that_only_names_anothers_output_follows_it_there(project, site):
    project.workflow("""
        wf.job("names", output="b", group="g", shell="cat a > b")
        wf.job("makes", input="source", output="a", group="g", shell="sleep 0.2; cp source a")
    """)
    for runs, text in enumerate("123", 1):
        project.write("source", text)
        project.run(*site)
        assert project.read("b") == text and calls(project, "fake-submit") == runs
    assert "Nothing to do" in project.run(*site).text
