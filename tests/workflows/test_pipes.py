"""Jobs that pipes connect, on this machine."""

import signal
import textwrap

import pytest
from support import together
from support.project import until
from support.transfers import without_scheduler

PAIR = """
wf.rule("write", input="a", output=pipe("stream"), shell=logged({write!r}), {options})
wf.rule("read", input=["stream", "b"], output="out", shell=logged({read!r}))
"""


def workflow(project, body):
    """In it, `logged(command)` also notes each attempt in the file `ran`."""
    line = "echo $JOBYARD_JOB $JOBYARD_ATTEMPT >>ran; "
    project.workflow(f"logged = {line!r}.__add__\n" + textwrap.dedent(body))


def pair(project, write="cat a >stream", read="cat stream b >out", options=""):
    project.write("a", "1\n")
    project.write("b", "2\n")
    workflow(project, PAIR.format(write=write, read=read, options=options))


def test_a_pipeline_streams_and_is_retried_as_one(project):
    together.try_them(project, "-j", 2)


def test_a_change_at_either_end_reruns_both(project):
    pair(project)
    project.run("-j", 2)
    for name, reason in ("a", "write: input a changed"), ("b", "write: read reads its pipe"):
        project.write(name, "3\n")
        assert reason in project.run("-n", "-j", 2).text
        project.run("-j", 2)
    assert project.read("out") == "3\n3\n" and len(project.lines("ran")) == 6


def test_a_reader_found_stale_in_mid_run_brings_back_its_whole_pipeline(project):
    project.write("seed", "1\n")
    workflow(
        project,
        """
        wf.rule("late", input="seed", output="late", shell="cp seed late")
        wf.rule("tee", output=pipe(["p", "q"]), shell=logged("echo x | tee p >q"))
        wf.rule("left", input=["p", "late"], output="left", shell=logged("cat p late >left"))
        wf.rule("right", input="q", output="right", shell=logged("cat q >right"))
        """,
    )
    project.run("-j", 3)
    project.write("seed", "2\n")
    project.run("-j", 3)
    assert project.read("left") == "x\n2\n" and len(project.lines("ran")) == 6
    assert "Nothing to do" in project.run("-j", 3).text


@pytest.mark.parametrize(
    ("write", "read", "culprit"),
    [
        ("exit 3", "cat stream >out", "write"),  # its reader waits for an open that never comes
        ("echo 1 >stream; sleep 600", "cat stream >out; exit 3", "read"),
        ("yes >stream", "head -1 stream >out; sleep 0.3; exit 3", "read"),
        ("yes >stream", "touch out", "write"),
    ],
)
def test_when_one_end_fails_both_stop_and_neither_is_done(project, write, read, culprit):
    pair(project, write, read)
    assert "pipefail" not in project.run("-j", 2, "-k", expect=1).text
    other = {"write": "read", "read": "write"}[culprit]
    assert project.states() == {culprit: "failed", other: "waiting"}
    assert f"{culprit} (failed)" in project.jobyard("why", other).text
    assert not (project / "out").exists() and not (project / "stream").exists()


def test_an_expected_broken_pipe_is_a_success(project):
    pair(project, "yes >stream", "head -1 stream >out", "success_codes=[141]")
    project.run("-j", 2)
    assert project.read("out") == "y\n"


def test_a_pipeline_is_adopted_after_a_crash(project):
    pair(project, read="cat stream >out; until [ -e go ]; do sleep 0.05; done")
    run = project.start("-j", 2)
    until(lambda: (project / "out").exists() and project.read("out"))
    run.signal(signal.SIGKILL)
    run.process.wait()
    assert "done" not in project.states().values()
    project.write("go")
    project.run("-j", 2)
    assert sorted(project.lines("ran")) == ["read 1", "write 1"]


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ('job("r", "s", cores=2)', "need 1 for w + 2 for r = 3 cores, but the run has 2 cores"),
        ('job("r", "s"); job("q", "s")', "has several readers: r"),
        ("", "has no reader"),
        ('job("r", "s"); wf.target("s")', "is a target"),
        ('job("m", "f", output="m"); job("r", ["s", "m"])', "also waits for another to end"),
        ('job("r", "s", local=True)', "name different sites"),
    ],
)
def test_what_could_never_run_together_is_refused(project, rules, words):
    project.workflow(f"""
        def job(name, input, **more): wf.job(name, input=input, shell="touch ran", **more)
        wf.rule("w", output=[pipe("s"), "f"], shell="touch ran")
        {rules}
    """)
    assert words in project.run("-j", 2, expect=2).text
    assert not (project / "ran").exists()


@pytest.mark.parametrize("options", ["", "success_codes=[141]"])
@pytest.mark.parametrize("worker", ["python", "sh"])
def test_a_writer_that_replaces_its_pipe_fails(project, worker, options):
    site = without_scheduler(python="none") if worker == "sh" else ("-j", 2)
    write = "until [ -e reading ]; do sleep 0.05; done; sleep 0.2; cp a new; mv new stream"
    pair(project, write, "touch reading; cat stream >out", options)
    assert "stream is a pipe, but a file was put in its place" in project.run(*site, expect=1).text
    assert project.states() == {"write": "failed", "read": "waiting"}
    until(lambda: not project.processes())
    pair(project, read="cat stream >out; rm stream")
    project.run(*site)
    assert project.read("out") == "1\n" and not list(project.path.glob("stream*"))


def test_a_deleted_pipe_leaves_no_reader_waiting(project):
    write = "until [ -e reading ]; do sleep 0.05; done; sleep 0.2; rm stream"
    pair(project, write, "touch reading; cat stream >out || true")
    project.run("-j", 2)
