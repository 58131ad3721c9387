"""Why attempts end, and the limits that the worker enforces."""

import resource
import signal
from pathlib import Path

import pytest
from support.endings import GATED, column, hog, is_alive
from support.project import until

MIB = 1 << 20


def test_each_ending_has_its_cause(project):
    project.workflow("""
        import os
        wf.job("fine", shell="true")
        wf.job("code", shell="exit 7")
        wf.job("signal", shell="kill -TERM $$")
        wf.job("forgetful", output="never", shell="true")
        wf.job("raises")(lambda job: 1 / 0)
        wf.job("killed")(lambda job: os.kill(os.getpid(), 15))
    """)
    project.run("-k", "--output-wait=0", expect=1)
    endings = set(column(project.history(), "job", "state", "cause", "exit_code", "signal"))
    assert endings == {
        ("fine", "done", "success", 0, None),
        ("code", "failed", "exit_code", 7, None),
        ("signal", "failed", "signal", None, 15),
        ("forgetful", "failed", "missing_output", 0, None),
        ("raises", "failed", "exit_code", 1, None),
        ("killed", "failed", "signal", None, 15),
    }
    assert project.jobs()["forgetful"]["cause"] == "missing_output"


@pytest.mark.parametrize(
    ("crash", "ending"),
    [("kill -SEGV $$", "killed by SIGSEGV"), ("sh -c 'kill -SEGV $$' | cat", "exit code 139")],
)
def test_a_crash_names_its_core_file(project, crash, ending):
    pattern = Path("/proc/sys/kernel/core_pattern")
    allowed = resource.getrlimit(resource.RLIMIT_CORE)[1]
    if not allowed or not pattern.exists() or not pattern.read_text().startswith("core"):
        pytest.skip("this machine writes no core files beside a process")
    project.workflow(f"""
        wf.job("crash", shell="ulimit -c hard; {crash}")
        wf.job("later", shell="exit 139")
    """)
    reply = project.run("crash", expect=1)
    project.run("later", expect=1)
    core, stale = column(project.history(), "core_file")
    assert Path(core).parent == project.path and Path(core).is_file() and stale is None
    assert f"{ending}, core file {core}" in reply.stderr


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGKILL, "node_lost"), (signal.SIGTERM, "preempted")]
)
def test_a_job_whose_worker_goes_starts_again_without_a_retry(project, number, cause):
    project.workflow(f'wf.job("long", shell={GATED!r})')
    run = project.start()
    until(lambda: project.lines("started"))
    project.workers()[0].send_signal(number)
    until(lambda: len(project.lines("started")) == 2)
    project.write("go")
    run.finish()
    assert column(project.history(), "cause") == [cause, "success"]


def test_the_time_limit_ends_the_whole_tree(project):
    project.write("stubborn.sh", "trap '' TERM; echo $$ >> pids; exec sleep 600")
    project.workflow("""
        wf.job("slow", time="2s", on_exit={"out_of_time": "fail"},
               shell="setsid bash stubborn.sh & (bash stubborn.sh &); sleep 600")
    """)
    reply = project.run("--grace=0.2", expect=1)
    assert "out of time: its limit is 2s" in reply.stderr
    assert [is_alive(pid) for pid in project.lines("pids")] == [False, False]


def test_a_job_that_exits_0_when_its_time_is_up_has_not_succeeded(project):
    project.workflow("""
        wf.job("slow", output="out", time="1s", max_time="1s",
               shell="trap 'exit 0' TERM; touch out; sleep 600 & wait")
    """)
    project.run(expect=1)
    assert column(project.history(), "cause", "state") == [("out_of_time", "held")]
    assert not (project / "out").exists()


def test_the_memory_limit_is_on_the_sum_of_the_tree(project):
    one = hog(50, 600)
    project.workflow(f"""
        wf.job("many", memory="100M", on_exit={{"out_of_memory": "fail"}},
               shell={f"{one} & setsid {one} & {one}"!r})
    """)
    project.run("--enforce-memory", expect=1)
    [attempt] = project.history()
    assert attempt["cause"] == "out_of_memory" and attempt["peak_memory"] > 100 * MIB
    until(lambda: not project.processes())


def test_memory_is_enforced_only_on_request(project):
    project.workflow(f'wf.job("hog", memory="20M", shell={hog(80, 0.3)!r})')
    project.run()
    [attempt] = project.history()
    assert attempt["cause"] == "success" and attempt["peak_memory"] > 80 * MIB


def test_out_of_memory_raises_only_memory_and_that_is_remembered(project):
    """The parent would exit 0 whatever became of its child."""

    def run(memory):
        project.workflow(f"""
            wf.job("hog", output="out", memory="{memory}", time="10m", enforce_memory=True,
                   shell={hog(120, 0.3) + " || true; echo {memory_mb} > out"!r})
        """)
        project.run("--force", "hog")
        return column(project.history("--last"), "cause", "memory", "time")

    assert run("100M") == [("out_of_memory", 100 * MIB, 600), ("success", 200 * MIB, 600)]
    assert project.read("out") == "200\n"
    assert run("100M") == [("success", 200 * MIB, 600)]
    assert run("300M") == [("success", 300 * MIB, 600)]


def test_each_resource_is_raised_to_its_cap_and_then_the_job_is_held(project):
    project.workflow(f"""
        wf.job("slow", shell="sleep 600", time="0.1s", memory="50M")
        wf.job("hog", shell={hog(120, 600)!r}, memory="40M", max_memory="60M", enforce_memory=True)
    """)
    reply = project.run("-j2", expect=1)
    assert "its time is at the cap" in reply.stderr and "its memory is at the cap" in reply.stderr
    assert column(project.history("slow"), "time", "memory", "state") == [
        (0.1, 50 * MIB, "waiting"),
        (0.2, 50 * MIB, "waiting"),
        (0.4, 50 * MIB, "held"),
    ]
    assert column(project.history("hog"), "memory") == [40 * MIB, 60 * MIB]
