"""`--controller`: a run whose controller lives in batch jobs."""

import os
import subprocess

import pytest
from support.project import until
from support.site_runs import PATIENCE, await_events, causes, gated, ran_once

pytestmark = pytest.mark.sharedfs

CONTROLLER = "--controller", "slurm", "--pilots", "off", "-o", "poll=3"


def controller_jobs(project):
    """The id, state and partition of each that Slurm has."""
    listing = ["squeue", "--me", "-h", "--sort=i", "--format=%Z|%j|%i|%T|%P"]
    rows = (line.split("|") for line in subprocess.check_output(listing, text=True).splitlines())
    return [row[2:] for row in rows if row[0] == str(project.path) and "controller" in row[1]]


def log(project):
    return "\n".join(project.lines(".jobyard/controller.log"))


def await_end(project):
    until(lambda: not controller_jobs(project), PATIENCE, pause=0.5)
    assert not (project / f".jobyard/controller-of-{os.geteuid()}").exists(), log(project)


def test_a_run_outlasts_its_controllers_and_is_still_one_run(project):
    noted = f"echo {{}} >> {project / 'noted'}".format
    project.write(
        "jobyard.toml", f'[hooks]\nstart = "{noted("start")}"\nfailure = "{noted("end")}"'
    )
    project.workflow(f"""
        import os
        wf.job("forced", output="f", shell={noted("forced") + "; touch f"!r})
        wf.job("bad", input="f", output="b", shell={noted("bad") + "; exit 3"!r})
        wf.job("long", output="a", shell={gated(project, "long") + "; echo 1 > a"!r})
        wf.job("here", input="a", output="c", local=True, params={{"word": os.environ["WORD"]}},
               shell="echo {{params.word}} $SLURM_JOB_NAME > c")
    """)
    project.env["WORD"] = "kept"
    short = "-o", "controller_time=10s"
    started = project.run(*CONTROLLER, *short, "-k", "--force", "forced")
    assert "The controller goes on as job" in started.stdout
    until(lambda: "bad" in project.lines("noted"), PATIENCE)
    handovers = log(project).count("hands over")
    until(lambda: log(project).count("hands over") > handovers, PATIENCE)
    project.write("long.go")
    await_end(project)
    assert project.lines("noted") == ["start", "forced", "bad", "end"], log(project)
    assert ran_once(project, "long") and project.read("c").startswith("kept controller.")
    assert project.states()["bad"] == "failed"


def test_a_successor_follows_a_killed_job_and_none_outlives_a_cancellation(project):
    project.workflow(f"wf.job('only', shell={gated(project, 'only')!r})")
    project.run(*CONTROLLER)
    await_events(project, "start only")
    (first, _, partition), (second, state, _) = controller_jobs(project)
    assert (partition, state) == ("long", "PENDING")
    assert "this folder has a controller" in project.run(*CONTROLLER, expect=2).stderr
    subprocess.run(["scancel", first], check=True)
    until(lambda: f"job {second} has started" in log(project), PATIENCE)
    until(lambda: project.json("status")["controller"], PATIENCE, pause=0.5)
    assert project.states() == {"only": "running"}
    project.jobyard("cancel", "--all")
    await_end(project)
    assert project.lines("events") == ["start only"] and causes(project) == ["cancelled"]


def test_a_successor_on_another_node_gets_the_pilots_and_repeats_a_local_job(project):
    project.workflow(f"""
        wf.job("far", output="a", shell={gated(project, "far") + "; echo 1 > a"!r})
        wf.job("here", output="b", local=True, shell={gated(project, "here") + "; hostname > b"!r})
        wf.job("last", input=["a", "b"], output="c", shell="cat a b > c")
    """)
    project.run("--controller", "slurm", "--pilots", "1", "-o", "poll=3")
    await_events(project, "start far", "start here")
    (first, *_), (second, *_) = controller_jobs(project)
    node = project.jobs()["here"]["node"]
    subprocess.run(["scontrol", "update", f"JobId={second}", f"ExcNodeList={node}"], check=True)
    subprocess.run(["scancel", first], check=True)
    await_events(project, "start here", "start here")
    project.write("far.go")
    project.write("here.go")
    await_end(project)
    assert project.lines("c") == ["1", {"n1": "n2", "n2": "n1"}[node]], log(project)
    assert project.lines("events").count("start far") == 1 and "Waiting up to" not in log(project)


def test_a_queued_controller_is_shown_replaced_and_cancelled(project):
    project.workflow("wf.job('only', shell='true')")
    for _ in range(2):
        project.run(*CONTROLLER, "-o", "extra=--hold")
    ((job, _, _),) = controller_jobs(project)
    assert f"job {job} on slurm is to go on" in project.jobyard("status").stdout
    project.jobyard("cancel", "--all")
    assert not controller_jobs(project) and project.states() == {"only": "cancelled"}


def test_a_job_that_a_later_controller_finds_outdated_runs_again(project):
    project.workflow(f"wf.job('only', output='a', shell={gated(project, 'only')!r})")
    project.run(*CONTROLLER, "-o", "controller_time=10s")
    await_events(project, "start only")
    project.workflow("wf.job('only', output='a', shell='echo new > a')")
    await_end(project)
    assert project.states() == {"only": "done"}, log(project)
    assert project.read("a") == "new\n"


def test_the_chain_ends_when_no_controller_can_start(project):
    project.workflow("""
        import os
        assert "SLURM_JOB_ID" not in os.environ, "not here"
        wf.job('only', shell='true')
    """)
    project.run(*CONTROLLER)
    await_end(project)
    assert log(project).count("has failed") == 3 and "gives up" in log(project)


@pytest.mark.parametrize("account", ["tiny", "serial"])
def test_an_account_with_no_room_beside_the_controller_is_refused(project, account):
    project.workflow("wf.job('only', shell='true')")
    refused = project.run(*CONTROLLER, "-o", f"account={account}", expect=2)
    assert "none for the work" in refused.stderr


def test_wait_outlasts_a_controller_that_has_a_serial_account_to_itself(project):
    project.workflow("wf.job('only', shell='true')")
    project.write("jobyard.toml", '[sites.own]\nbackend = "slurm"\naccount = "serial"')
    project.run("--controller", "own", "--on", "slurm", "--pilots", "off")
    project.jobyard("wait", seconds=PATIENCE)
    await_end(project)


def test_wait_ends_when_slurm_has_cancelled_a_handed_over_job(project):
    project.workflow("wf.job('only', shell='true')")
    project.run("--on", "slurm", "--submit-all", "-o", "extra=--begin=now+600")
    subprocess.run(["scancel", project.jobs()["only"]["native_id"]], check=True)
    assert "it has ended on slurm: CANCELLED" in project.jobyard("wait", expect=1).stderr


def test_a_handed_over_job_goes_on_from_its_checkpoint(project):
    saves = "[ -e {checkpoint}/s ] || { touch {checkpoint}/s; exit 85; }; echo 1 > a"
    project.workflow(f"""
        wf.job("saves", output="a", shell={saves!r})
        wf.job("child", input="a", output="b", shell="cp a b")
    """)
    project.run("--on", "slurm", "--submit-all", "-o", "poll=3")
    await_end(project)
    assert project.read("b") == "1\n" and set(project.states().values()) == {"done"}
