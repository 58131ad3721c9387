"""Holding and cancelling Slurm's jobs while no controller is running."""

import subprocess

from support.pages import Dashboard
from support.project import until
from support.site_runs import PATIENCE, await_events, await_job, gated, on


def in_queue(*jobs):
    listed = subprocess.check_output(["squeue", "-hr", "-o%i"], text=True).split()
    return [job["native_id"] in listed for job in jobs]


def test_hold_and_cancel_reach_slurm_with_no_controller(project):
    site, names = on("slurm", poll=2), ("held", "cancelled")
    project.workflow("".join(f"wf.job({n!r}, shell={gated(project, n)!r})\n" for n in names))
    run = project.start(*site)
    await_events(project, "start held", "start cancelled")
    jobs = [await_job(project, name, state="running") for name in names]
    run.kill()

    web = Dashboard(project)
    assert "never calls a scheduler" in web.steer("hold", "held")[1]
    assert "being stopped" in web.get("/job", id="held") and in_queue(*jobs) == [True, True]
    project.jobyard("cancel", "cancelled")
    project.jobyard("hold", "held")
    until(lambda: not any(in_queue(*jobs)), PATIENCE)
    assert project.states() == {"held": "held", "cancelled": "cancelled"}

    assert "`jobyard run` starts them" in web.steer("release", "held")[1]
    for name in names:
        project.write(f"{name}.go")
    project.run(*site, seconds=PATIENCE)
    assert sorted(project.lines("events")) == sorted(
        f"{event} {name}" for name in names for event in ("start", "start", "end")
    )
