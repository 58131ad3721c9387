"""A job is over when its last writer is, under either kind of worker."""

import pytest
from support.faults import is_running
from support.project import until
from support.site_runs import on

QUICK = "--output-wait", "0.25s"
WAIT = "until [ -e go ]; do sleep 0.05; done"


@pytest.fixture(params=["worker", "sh"])
def where(request):
    """The options of a run under that worker."""
    if request.param == "worker":
        return QUICK
    request.getfixturevalue("queue")
    return (*QUICK, *on("fake", python="none"))


def pause(where):
    """Over two of that worker's looks, and far from the twelve after which it gives up."""
    return 1 if where is QUICK else 2.5


def define(project, command, more=""):
    project.write("job.sh", command)
    project.workflow(f"""
        wf.job("make", output="out", shell="bash job.sh", {more})
        wf.job("read", input="out", output="copy", shell="cp out copy")
    """)


@pytest.mark.parametrize("launcher", ["", "timeout 100", "setsid", "setsid env -i"])
def test_a_slow_filter_is_awaited(project, where, launcher):
    define(project, f"seq 3 > >({launcher} sh -c 'head -c 2; sleep {pause(where)}; cat' >out)")
    project.run(*where)
    assert project.lines("copy") == ["1", "2", "3"]


def test_a_writer_into_a_folder_is_awaited_after_an_accepted_exit_code(project, where):
    project.workflow(f"""
        wf.job("make", output=directory("out"), success_codes=[3],
               shell="mkdir out; (sleep {pause(where)}; echo whole) >out/file & exit 3")
    """)
    project.run(*where)
    assert project.read("out/file") == "whole\n"


def test_a_writer_that_opens_its_output_again_and_again_is_awaited(project, where):
    define(project, "(for n in $(seq 50); do echo $n >>out; sleep 0.05; done) &")
    project.run(*where[2:], "--output-wait", "1s")
    assert len(project.lines("copy")) == 50


@pytest.mark.parametrize("daemon", ["sleep 600", "setsid sleep 600", "sleep 600 <out"])
def test_a_daemon_does_not_hang_a_job(project, where, daemon):
    define(project, f"echo whole >out; {daemon} &")
    project.run(*where)
    assert project.read("copy") == "whole\n"


def test_a_daemon_that_holds_an_output_fails_its_job(project, where):
    define(project, "{ echo part; setsid sleep 600 & echo $! >pid; } >out")
    assert "had" in (text := project.run(*where, expect=1).text) and "and did nothing" in text
    assert project.jobs()["make"]["cause"] == "missing_output"
    until(lambda: not is_running(int(project.read("pid"))))


def test_a_filter_that_has_yet_to_open_its_output_is_awaited_and_status_says_so(project):
    define(project, f"seq 3 > >({WAIT}; cat >out)")
    run = project.start("--output-wait", "1s")
    until(lambda: "still writing" in str(project.json("status")))
    project.write("go")
    run.finish()
    assert project.lines("copy") == ["1", "2", "3"] and not project.jobs()["make"]["reason"]


def test_a_writer_that_is_killed_fails_its_job(project):
    define(project, f"(echo part; {WAIT}; kill -9 $BASHPID) >out &")
    run = project.start("--output-wait", "1s")
    until(lambda: "still writing" in str(project.json("status")))
    project.write("go")
    assert "had out open, and was killed" in run.finish(1)


def test_a_writer_that_never_ends_meets_the_time_limit(project):
    more = 'time="1s", on_exit={"out_of_time": "fail"}'
    define(project, "while :; do echo more; sleep 0.05; done >out &", more)
    project.run(*QUICK, expect=1)
    assert project.jobs()["make"]["cause"] == "out_of_time"


def test_a_writer_into_a_buffer_is_awaited(project, tmp_path):
    (pool := tmp_path / "pool").mkdir()
    project.write("jobyard.toml", f'[pools.fast]\npath = "{pool}"\ncapacity = "100M"\n')
    project.workflow("""
        wf.job("make", output="out", scratch="1M",
               shell="(sleep 1; echo whole) >{output} &")
    """)
    project.run(*QUICK)
    assert project.read("out") == "whole\n"


def test_a_writer_that_a_function_has_started_is_awaited(project):
    project.workflow("""
        @wf.rule("make", output="out")
        def make(job):
            import subprocess
            command = ["sh", "-c", "sleep 1; echo whole"]
            subprocess.Popen(command, stdout=open("out", "w"), start_new_session=True)
        wf.target("out")
    """)
    project.run(*QUICK)
    assert project.read("out") == "whole\n"
