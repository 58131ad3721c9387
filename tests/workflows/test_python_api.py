"""`Workflow.run`, from a script and from other Python code."""

import subprocess
import sys

import pytest

from jobyard import JobyardError, RunFailed, Workflow

SCRIPT = """
    import sys

    @wf.rule("greet", output="{name}.txt")
    def greet(job):
        job.output[0].write_text(str(10 // len(job.wildcards.name.strip("_"))))

    wf.target("default.txt")

    if __name__ == "__main__":
        wf.run(sys.argv[1:], cores=1)
        print("went on")
"""


def python(project, *arguments):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=project.path,
        env=project.env,
        capture_output=True,
        text=True,
    )


@pytest.fixture
def wf(project, monkeypatch):
    monkeypatch.chdir(project.path)
    monkeypatch.setenv("XDG_CONFIG_HOME", project.env["XDG_CONFIG_HOME"])
    return Workflow()


def test_a_script_shares_its_state_with_the_command_line(project):
    project.workflow(SCRIPT, "flow.py")
    done = python(project, "flow.py", "ab.txt")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "went on")
    assert project.read("ab.txt") == "5"
    why = project.jobyard("why", "ab.txt")
    assert "up to date" in why.stdout
    assert "went on" not in why.text
    assert "Nothing to do" in project.run("flow.py", "ab.txt").stdout


def test_a_failure_ends_a_script_with_the_status_of_the_run(project):
    project.workflow(SCRIPT, "flow.py")
    done = python(project, "flow.py", "_.txt")
    assert done.returncode == 1
    assert "FAILED greet[name=_]" in done.stderr
    assert "went on" not in done.stdout


def test_from_a_function(wf, project):
    word = "hello"

    @wf.job("write", output="out")
    def write(job):
        job.output[0].write_text(word)

    assert wf.run(dry_run=True).counts == {"waiting": 1, "done": 0}
    assert wf.run().counts == {"done": 1}
    assert project.read("out") == "hello"
    assert wf.run(dry_run=True).counts == {"waiting": 0, "done": 1}
    assert "cannot be loaded again" in project.jobyard("why", "write", expect=2).stderr


def test_a_second_run_sees_what_a_function_now_uses(wf, project):
    words = ["one"]
    wf.job("write", output="out")(lambda job: job.output[0].write_text(" ".join(words)))
    wf.run()
    words.append("two")
    wf.run()
    assert project.read("out") == "one two"


def test_failures_raise_unless_unchecked(wf):
    wf.job("bad", shell="exit 1")
    with pytest.raises(RunFailed) as failure:
        wf.run()
    assert failure.value.result == wf.run(check=False)
    assert failure.value.result.counts == {"failed": 1}
    with pytest.raises(JobyardError, match="no rule makes it"):
        wf.run("nothing.txt", check=False)
