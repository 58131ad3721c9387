"""Jobs that share an allocation, on a scheduler that behaves."""

import signal

from support.project import until
from support.site_runs import calls, on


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
