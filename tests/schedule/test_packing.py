"""What runs side by side."""

import pytest
from support.endings import GATED
from support.project import until


def in_flight(project):
    return {name for name, state in project.states().items() if state in ("queued", "running")}


@pytest.mark.parametrize(
    ("asks", "flags"),
    [
        ("cores=2", ["-j5"]),
        ("memory='400M'", ["-j9", "--memory=1G"]),
        ("gpus=1", ["-j9", "--resource", "gpus=2"]),
        ("resources={'db': 3}", ["-j9", "--resource", "db=7"]),
    ],
)
def test_each_resource_limits_its_users_and_no_one_else(project, asks, flags):
    project.workflow(f"""
        for name in "abc":
            wf.job(name, shell={GATED!r}, priority=1, {asks})
        wf.job("plain", shell={GATED!r})
    """)
    run = project.start(*flags)
    until(lambda: len(project.lines("started")) >= 3)
    assert in_flight(project) == {"a", "b", "plain"}
    assert "waits for resources" in project.jobyard("why", "c").stdout
    project.write("go")
    run.finish()
    assert sorted(project.lines("started")) == ["a", "b", "c", "plain"]


def test_each_job_sees_only_its_own_gpus(project):
    project.env["CUDA_VISIBLE_DEVICES"] = "4,5,7"
    project.workflow(f"""
        for name, gpus in ("one", 1), ("two", 2), ("none", 0):
            wf.job(name, gpus=gpus, shell="echo $CUDA_VISIBLE_DEVICES > $JOBYARD_JOB; {GATED}")
    """)
    run = project.start("-j3")
    until(lambda: len(project.lines("started")) == 3)
    project.write("go")
    run.finish()
    one, two, none = (project.read(name).strip() for name in ("one", "two", "none"))
    assert (sorted([one, *two.split(",")]), none) == (["4", "5", "7"], "")


def test_a_wide_job_is_not_starved_by_narrow_ones_that_rank_higher(project):
    project.workflow("""
        wf.job("wide", cores=2, time="1m", shell="echo wide >> order")
        for n in range(60):
            wf.job(f"narrow{n}", time="1h", shell="echo narrow >> order")
    """)
    project.run("-j2")
    assert project.lines("order").index("wide") < 30


@pytest.mark.parametrize(
    ("asks", "words"),
    [
        ("cores=3", "needs 3 cores, but the run has 2 cores"),
        ("memory='2G'", "needs 2G of memory, but the run has 1G"),
        ("memory=lambda job: '2G'", "--memory"),
        ("gpus=1", "--resource gpus=N"),
        ("resources={'db': 1}", "--resource db=N"),
    ],
)
def test_a_job_that_can_never_fit_is_refused_before_anything_starts(project, asks, words):
    project.workflow(f"""
        wf.job("first", shell="touch ran")
        wf.job("greedy", shell="true", after="first", {asks})
    """)
    reply = project.run("-j2", "--memory=1G", "--resource", "gpus=0", expect=2)
    assert "greedy" in reply.stderr and "workflow.py:3" in reply.stderr and words in reply.stderr
    assert not (project / "ran").exists()


def test_thread_variables_follow_cores(project):
    project.env["OMP_NUM_THREADS"] = "64"
    project.workflow("""
        import os
        wf.job("shell", cores=3, shell="echo $OMP_NUM_THREADS $MKL_NUM_THREADS {cores} > shell")

        @wf.job("function", output="function")
        def function(job):
            job.output[0].write_text(os.environ["OMP_NUM_THREADS"])
    """)
    project.run("-j4")
    assert (project.read("shell"), project.read("function")) == ("3 3 3\n", "1")
