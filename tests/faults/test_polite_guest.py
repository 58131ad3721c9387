"""No file locks, few files, and readers that never disturb a run."""

import json
import os
import sys

import pytest
from support import without_locks
from support.faults import linux_only
from support.project import until

PROBE = """
import errno, fcntl, sqlite3
for lock in fcntl.flock, fcntl.lockf:
    try:
        lock(open("probe", "w"), fcntl.LOCK_EX)
    except OSError as error:
        print(errno.errorcode[error.errno])
try:
    sqlite3.connect("probe.db").execute("CREATE TABLE t (x)")
except sqlite3.OperationalError:
    print("SQLite fails")
"""


def silent_jobs(project, number):
    project.write("list.txt", "".join(f"true {n}\n" for n in range(number)))


def own_files(project):
    return sum(1 for _ in (project / ".jobyard").rglob("*"))


@linux_only
@pytest.mark.skipif(os.uname().machine not in without_locks.CALLS, reason="unknown system calls")
def test_everything_works_with_file_locks_refused(project, yard):
    project.command = [sys.executable, without_locks.__file__, *project.command]
    project.write("probe.py", PROBE)
    yard.workflow(
        f"""
        wf.job("probe", output="out/probe", shell="{sys.executable} probe.py > {{output}}")
        job("a", "probe"); job("b", "probe"); job("c", "a")
        """
    )
    run = yard.start("-j", 2, running=["a", "b"])
    assert project.lines("out/probe") == ["ENOLCK", "ENOLCK", "SQLite fails"]
    yard.await_state(probe="done", a="running", b="running")
    assert "already running" in project.run("--touch", expect=2).text
    run.kill()
    project.jobyard("cancel", "b")
    yard.open("a", "b")
    project.run("-j", 2)
    assert yard.starts == {"a": 1, "b": 2, "c": 1}
    (yard.state / "state.db").write_bytes(b"garbage" * 1000)
    assert "Nothing to do" in project.run().text


def test_the_number_of_files_does_not_grow_with_the_number_of_jobs(project, tmp_path):
    silent_jobs(project, 10)
    project.run("list.txt", "-q", "-j", 2)
    few = own_files(project)
    (project / ".jobyard").rename(tmp_path / "earlier")
    silent_jobs(project, 3000)
    project.run("list.txt", "-q", "-j", 2)
    assert project.json("status")["counts"]["done"] == 3000
    assert own_files(project) <= few + 1 < 20  # a large graph also leaves a digest


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_a_hundred_thousand_silent_jobs_leave_few_files(project):
    silent_jobs(project, 100_000)
    project.run("list.txt", "-q", seconds=1700)
    assert project.json("status")["counts"]["done"] == 100_000
    assert own_files(project) < 20


def test_readers_see_whole_commits_of_a_busy_run(project, yard):
    """The long commands fill the write-ahead log, so that it starts over under the readers."""
    yard.workflow(
        """
        wf.rule("a", output="a/{n}", shell="touch {output} #" + "x" * 20_000)
        wf.rule("b", input="a/{n}", output="b/{n}", shell="touch {output}")
        wf.target(expand("b/{n}", n=range(1200)))
        """
    )
    run = project.start("-j", 2)
    until(lambda: "to run" in run.text)
    finished = set()
    while len(finished) < 2400:
        reply = project.jobyard("status", "--json")
        assert reply.stderr == ""
        states = {job["id"]: job["state"] for job in json.loads(reply.stdout)["jobs"]}
        assert len(states) == 2400
        done = {name for name, state in states.items() if state == "done"}
        assert finished <= done
        begun = {name for name, state in states.items() if state != "waiting"}
        assert {"a" + name[1:] for name in begun if name[0] == "b"} <= done
        assert run.process.poll() in (None, 0), run.text
        finished = done
    assert "damaged" not in run.finish()
