"""One client's site does not harm the others, and `wait` needs no controller."""

import os
import signal

import pytest
from support.project import until
from support.site_runs import PATIENCE, await_events, await_job, gated

PLUGIN = """
import os
from jobyard.backends.base import Barred, Unavailable
from jobyard.backends.cluster import ClusterBackend

class Odd(ClusterBackend):
    def check(self):
        if os.path.exists("down"):
            raise Unavailable("it is down")

    def submit(self, submission):
        if os.path.exists("barred"):
            raise Barred("you have no funds", "Get some.")
        if os.path.exists("broken"):
            raise ValueError("a slip")
        return super().submit(submission)
"""


@pytest.fixture
def odd(project, queue):
    """Give the site `fake` a back end that fails while the project has certain files."""
    (queue / "odd.py").write_text(PLUGIN)
    (info := queue / "odd-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: odd\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[jobyard.backends]\nodd = odd:Odd\n")
    project.env["PYTHONPATH"] = str(queue)
    project.write("jobyard.toml", project.read("jobyard.toml").replace('"cluster"', '"odd"'))


@pytest.mark.parametrize(
    ("fault", "pilots", "words"),
    [("barred", "auto", "no funds"), ("barred", "off", "no funds"), ("broken", "off", "a slip")],
)
def test_a_site_that_cannot_submit_stops_only_its_own(project, odd, fault, pilots, words):
    project.workflow(f"wf.job('healthy', shell={gated(project, 'healthy')!r})")
    project.write("other.py", project.read("workflow.py").replace("healthy", "other"))
    project.write(fault)
    run, site = project.start(), ("--on", "fake", "-o", f"pilots={pilots}")
    await_events(project, "start healthy")
    project.jobyard("submit", "--name", "bad", *site, "true")
    assert words in project.jobyard("wait", "bad-1", expect=1).text
    assert words in project.run("other.py", *site, expect=2).stderr
    assert project.states()["bad-1"] == "held" and project.states()["other"] != "held"
    project.write("healthy.go")
    run.finish()
    (project / fault).unlink()
    project.jobyard("release", "bad-1")
    project.jobyard("wait", "bad-1")


def test_a_silent_site_holds_up_only_the_jobs_that_it_has(project, odd, queue):
    project.workflow("wf.job('here', shell='true')")
    (queue / "paused").touch()
    project.jobyard("submit", "--name", "far", "--on", "fake", "-o", "pilots=off", "true")
    await_job(project, "far-1")
    project.write("down")
    os.kill(project.json("status")["controller"]["pid"], signal.SIGKILL)
    until(lambda: not project.json("status")["controller"], PATIENCE)
    assert "left alone" in project.run().stderr
    project.jobyard("wait", project.jobyard("submit", "true").stdout.strip())
    (project / "down").unlink()
    (queue / "paused").unlink()
    project.jobyard("wait", "far-1")
    until(lambda: not project.json("status")["controller"], PATIENCE)


@pytest.mark.parametrize("verdict", ["cancelled", "forgotten"])
def test_wait_ends_when_a_handed_over_job_has_left_no_receipt(project, queue, site, verdict):
    project.workflow("wf.job('lost', shell='true'), wf.job('good', shell='true', memory='1G')")
    (queue / "paused").touch()
    project.run(*site, "--submit-all")
    (queue / f"{project.jobs()['lost']['native_id']}.verdict").write_text(verdict)
    waiting = project.start(command="wait")
    (queue / "paused").unlink()
    assert "No result: lost (it has ended on fake" in waiting.finish(expect=1)
    assert project.states()["good"] == "done"
