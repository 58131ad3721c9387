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


@pytest.mark.parametrize(
    ("shares", "devices"),
    [
        ([0.25] * 9, ["4"] * 4 + ["7"] * 4),
        ([1 / 3] * 7, ["4"] * 3 + ["7"] * 3),
        ([0.6] * 3, ["4", "7"]),  # 0.8 is left, but on no one device
        ([0.5, 0.25, 1, 0.25, 0.25], ["4", "4", "7", "4"]),
    ],
)
def test_jobs_share_a_gpu_as_far_as_it_has_room(project, shares, devices):
    project.env["CUDA_VISIBLE_DEVICES"] = "4,7"
    project.workflow(f"""
        for n, share in enumerate({shares}):
            shell = "echo $CUDA_VISIBLE_DEVICES > $JOBYARD_JOB; {GATED}"
            wf.job(f"j{{n}}", gpus=share, priority=-n, shell=shell)
    """)
    run = project.start("-j12")
    until(lambda: len(project.lines("started")) >= len(devices))
    assert len(in_flight(project)) == len(devices)
    assert [project.read(f"j{n}").strip() for n in range(len(devices))] == devices
    assert "of a GPU" in project.jobyard("why", f"j{len(devices)}").stdout
    project.write("go")
    run.finish()
    assert project.history("j0")[0]["gpus"] == shares[0]


@pytest.mark.parametrize("gpus", ["1.5", "1e-9", "-0.5", "float('nan')", "'half'"])
def test_only_one_gpu_can_be_divided(project, gpus):
    project.workflow(f"wf.job('a', shell='true', gpus={gpus})")
    assert "a fraction of one GPU" in project.run("-n", expect=2).stderr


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
