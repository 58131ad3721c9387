"""Pilots on a real Slurm."""

import shlex
import subprocess

import pytest
from support.pilot_runs import (
    PilotRuns,
    assert_each_ran_once,
    journals,
    offers,
    short_jobs,
    with_pilots,
)
from support.project import JOBYARD, until
from support.site_runs import PATIENCE, await_events, await_job, calls, causes, gated, watch

pytestmark = pytest.mark.sharedfs


@pytest.fixture
def site():
    return with_pilots("slurm", pilot_cores=2)


class TestRuns(PilotRuns):
    pass


def test_the_same_pilots_serve_four_controllers_and_every_body_runs_once(project, site):
    short_jobs(project, 600, pause=0.02)
    watch(project, "sbatch")
    arguments = *site, "--pilots", 2
    run = project.start(*arguments)
    for reached in 100, 250, 400:
        until(lambda: len(project.lines("bodies")) >= reached, PATIENCE)  # noqa: B023
        run.kill()
        run = project.start(*arguments)
    run.finish(seconds=PATIENCE)
    assert_each_ran_once(project, 600)
    assert calls(project, "sbatch") == 1 and len(journals(project)) <= 2


def test_a_pilot_that_slurm_suspends_and_resumes_overlaps_nothing(project, site, as_root):
    project.workflow(f"wf.job('only', shell={gated(project, 'only')!r})")
    watch(project, "squeue")
    run = project.start(*site, "-o", "poll=1")
    await_events(project, "start only")
    native_id = await_job(project, "only", state="running")["native_id"]
    as_root("job", "suspend", native_id)
    asked = calls(project, "squeue")
    until(lambda: calls(project, "squeue") >= asked + 6, PATIENCE)
    as_root("job", "resume", native_id)
    project.write("only.go")
    run.finish(seconds=PATIENCE)
    assert project.lines("events") == ["start only", "end only"]


def test_a_run_inside_an_allocation_uses_all_of_its_nodes(project):
    project.workflow("""
        for n in range(4):  # none can end until all have started
            wait = "until [ $(ls here? | wc -l) = 4 ]; do sleep 0.3; done"
            wf.job(f"j{n}", shell=f"touch here{n}; {wait}")
    """)
    command = shlex.join([*JOBYARD, "run", *with_pilots("allocation")])
    size = "--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=2", "--time=10"
    argv = ["sbatch", "--wait", *size, "--output=batch.log", "--wrap", command]
    done = subprocess.run(argv, cwd=project.path, env=project.env, timeout=PATIENCE)
    assert done.returncode == 0, project.read("batch.log")
    assert len({job["node"] for job in project.jobs().values()}) == 2
    assert [offer["cores"] for offer in offers(project)] == [2, 2]
    config = subprocess.check_output(["scontrol", "show", "config"], env=project.env, text=True)
    cluster = config.partition("ClusterName")[2].split()[1]
    assert all(offer["slurm_job"].endswith(f"@{cluster}") for offer in offers(project))
    assert all(300 < offer["lifetime"] < 600 for offer in offers(project))


@pytest.mark.exclusive
def test_a_crashed_node_costs_only_its_unfinished_job_and_no_retry(project, site, as_root):
    project.workflow(f"""
        wf.job("done", shell="echo ran >> done")
        wf.job("lost", shell={gated(project, "lost")!r}, after=["done"])
    """)
    run = project.start(*site, "-o", "poll=3")
    await_events(project, "start lost")
    as_root("lose", await_job(project, "lost", state="running")["node"])
    as_root("up")
    await_events(project, "start lost", "start lost")
    project.write("lost.go")
    run.finish(seconds=PATIENCE)
    assert causes(project, "lost") == ["node_lost", "success"]
    assert (project.lines("done"), project.lines("events").count("end lost")) == (["ran"], 1)
