"""Slurm, driven from a laptop through its login node."""

import os

import pytest
from support.project import until
from support.site_runs import (
    PATIENCE,
    SiteRuns,
    await_calls,
    await_events,
    await_job,
    gated,
    on,
    ran_once,
    wrap,
)

REMOTE = f"{os.environ['TESTBED_DIR']}/remote"


def through(host, backend="slurm", **options):
    config = os.environ["TESTBED_SSH_CONFIG"]
    return on(backend, host=host, ssh_config=config, remote_folder=REMOTE, poll=5, **options)


class TestRuns(SiteRuns):
    @pytest.fixture(params=["tb-jumped", "tb-noisy", "tb-isolated"])
    def site(self, request):
        return through(request.param)


def test_results_come_home_after_a_dropped_link_and_a_killed_controller(project):
    project.write("source", "data\n")
    project.workflow(f"""
        wf.job("first", input="source", output="a",
               shell={gated(project, "first") + "; pwd > a; cat source >> a"!r})
        wf.job("second", input="a", output=directory("b"),
               shell={gated(project, "second") + "; mkdir -p b; cp a b; echo copied"!r})
    """)
    wrap(project, "ssh", '[ ! -e "$here/offline" ] || exit 255; real "$@"')
    run = project.start(*through("tb-isolated"))
    await_job(project, "first", state="running")
    project.write("offline")
    until(lambda: "No answer from slurm" in run.text)
    project.write("first.go")
    await_events(project, "end first")
    (project / "offline").unlink()
    await_events(project, "start second")
    run.kill()
    project.write("second.go")
    project.run(*through("tb-isolated"), seconds=PATIENCE)
    folder, text = project.lines("b/a")
    assert folder.startswith(REMOTE) and text == "data"
    assert ran_once(project, "first", "second")
    assert project.jobyard("logs", "second").stdout == "copied\n"


def test_a_heartbeat_from_afar_outweighs_a_scheduler_that_lists_nothing(project):
    project.workflow(f"wf.job('only', shell={gated(project, 'only')!r})")
    commands = {
        "submit": "sbatch --parsable -o /dev/null -J {name} {script}",
        "status": f"echo >> {project.path}/status.calls",
        "cancel": "scancel {ids}",
    }
    run = project.start(*through("tb-noisy", "cluster", shared_files="false", **commands))
    await_events(project, "start only")
    await_calls(project, "status", 4)
    project.write("only.go")
    run.finish()
    assert ran_once(project, "only")
