"""Members of a group take turns in a folder, and each one's jobs run under their own account."""

import subprocess
import sys

import pytest
from support.project import until
from support.users import as_user, shared_project

ANN, BOB = 64101, 64102
JOBS = """
    import os
    def job(name, **more):
        wait = f"rm -f {name}.began; touch {name}.began; "
        wait += f"while test -e {name}.shut; do sleep 0.05; done"
        wf.job(name, output=name, shell=wait + "; id -u > {output}", **more)
    for name in wf.config["jobs"].split("+"):
        job(name, env={"TOKEN": os.environ["GIVEN"]})
"""


@pytest.fixture
def project():
    with shared_project() as project:
        project.env["GIVEN"] = "not-a-real-token"
        project.workflow(JOBS)
        yield project


def maker(project, name):
    return int(project.read(name))


def test_members_take_turns_whatever_their_umasks_and_keep_their_secrets(project):
    ann, bob = as_user(project, ANN, "022"), as_user(project, BOB, "027")
    ann.run("--set", "jobs=a")
    assert "1 up to date" in bob.run("--set", "jobs=a+b").text
    assert (maker(project, "a"), maker(project, "b")) == (ANN, BOB)
    ann.run("--set", "jobs=a+b", "--force", "b")
    assert maker(project, "b") == ANN and not list(project.path.glob("*.kept-*"))
    search = [*bob.prefix, "grep", "-rls", "not-a-real-token", ".jobyard"]
    found = subprocess.run(search, cwd=project.path, capture_output=True, text=True).stdout.split()
    assert not found  # Ann ran last, so the copy is hers
    search[: len(bob.prefix)] = ann.prefix
    assert subprocess.run(search, cwd=project.path, capture_output=True).stdout


def test_the_calls_of_an_executor_are_closed_to_colleagues(project):
    ann, bob = as_user(project, ANN), as_user(project, BOB)
    project.write(
        "sweep.py",
        "import jobyard, os\n"
        "with jobyard.Executor(max_workers=1, cache=True) as pool:\n"
        "    pool.submit(str.strip, os.environ['GIVEN'] * 10_000).result()\n",
    )
    here = {"cwd": project.path, "env": ann.env, "capture_output": True}
    subprocess.run([*ann.prefix, sys.executable, "sweep.py"], check=True, **here)
    ann.run("--set", "jobs=a")
    search = "grep", "-rls", "not-a-real-token", ".jobyard/calls"
    assert subprocess.run([*ann.prefix, *search], **here).stdout
    assert not subprocess.run([*bob.prefix, *search], **here).stdout


def test_a_colleagues_outputs_can_be_made_again(project):
    project.workflow("""
        wf.job("file", output="deep/er/file", shell="id -u > {output}")
        wf.job("folder", output=directory("folder"), shell="mkdir folder; id -u > folder/file")
    """)
    as_user(project, ANN, "022").run()
    as_user(project, BOB, "022").run("--force", "file", "--force", "folder")
    assert maker(project, "deep/er/file") == maker(project, "folder/file") == BOB
    assert [int(one.read_text()) for one in project.path.glob("folder.kept-*/file")] == [ANN]


def test_a_colleague_cannot_steer_or_adopt_jobs_but_takes_their_results(project):
    ann, bob = as_user(project, ANN), as_user(project, BOB)
    project.write("a.shut")
    run = ann.start("--set", "jobs=a")
    until((project / "a.began").exists)
    assert f"is {ANN}'s" in bob.jobyard("cancel", "--all", expect=2).text
    run.kill()
    assert f"{ANN} still has jobs under way" in bob.jobyard("hold", "a", expect=2).text
    assert not list((project / ".jobyard/requests").iterdir())
    (project / "a.shut").unlink()
    until(lambda: not project.processes())
    bob.run("--set", "jobs=a+b")
    assert (maker(project, "a"), maker(project, "b")) == (ANN, BOB)


def test_a_colleagues_run_and_submission_wait_for_a_turn_and_run_as_theirs(project):
    ann, bob = as_user(project, ANN, "022"), as_user(project, BOB, "022")
    project.write("a.shut")
    first = ann.start("--set", "jobs=a")
    until((project / "a.began").exists)
    assert "stays queued" in bob.jobyard("submit", "--", "id -u > part; mv part submitted").stderr
    until(lambda: f"waits for {ANN}" in bob.jobyard("status", "--everywhere").stdout)
    second = bob.start("--set", "jobs=a+b")
    until(lambda: f"{ANN} has a run in this folder" in second.text)
    first.kill()
    until(lambda: f"{ANN} still has jobs under way" in second.text)
    assert not (project / "b.began").exists() and not (project / "submitted").exists()
    (project / "a.shut").unlink()
    second.finish()
    until((project / "submitted").exists)
    assert [maker(project, name) for name in ("a", "b", "submitted")] == [ANN, BOB, BOB]


def test_jobs_that_are_gone_for_good_can_be_given_up_by_a_colleague(project):
    ann, bob = as_user(project, ANN), as_user(project, BOB)
    project.write("a.shut")
    run = ann.start("--set", "jobs=a")
    until((project / "a.began").exists)
    run.kill()
    until(lambda: not project.kill_processes())
    (project / "a.shut").unlink()
    bob.jobyard("cancel", "--all", "--assume-dead")
    bob.run("--set", "jobs=a")
    assert maker(project, "a") == BOB


def test_a_colleagues_workers_get_no_orders(project):
    """One has served its user's killed run and is idle. The other has yet to join any."""
    ann, bob = as_user(project, ANN), as_user(project, BOB)
    site = "--on", "workers", "-o", "listen=127.0.0.1"
    project.write("a.shut")
    run = ann.start("--set", "jobs=a", *site)
    until(lambda: "Waiting for workers" in run.text)
    served = ann.start("-j", 1, command="worker")
    until((project / "a.began").exists)
    run.kill()
    (project / "a.shut").unlink()
    until(lambda: project.states() == {"a": "done"})
    waiting = ann.start("-j", 1, command="worker")
    run = bob.start("--set", "jobs=a+b", *site)
    until(lambda: f"workers that {ANN} started" in run.text and "Waiting for workers" in run.text)
    bob.start("-j", 1, command="worker")
    run.finish()
    assert (maker(project, "a"), maker(project, "b")) == (ANN, BOB)
    assert served.process.poll() is None and waiting.process.poll() is None
    ann.run("--set", "jobs=a+b+c", *site)
    assert maker(project, "c") == ANN


def test_a_closed_state_folder_says_who_can_open_it(project):
    as_user(project, ANN, "077").run("--set", "jobs=a")
    reply = as_user(project, BOB).run("--set", "jobs=b", expect=2)
    assert f"It belongs to {ANN}" in reply.text
