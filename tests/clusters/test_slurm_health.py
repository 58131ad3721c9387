"""Node health in ordinary runs, with n1 failing every job at once."""

import signal
import subprocess

import pytest
from support.project import until

BROKEN = """
wf.rule("work", output="out/{n}", retries=1, shell='''
    echo "$JOBYARD_NODE {wildcards.n}" >>starts
    [ "$JOBYARD_NODE" != n1 ] || [ -e mended ] || exit 7
    touch {output}''')
wf.target(expand("out/{n}", n=range(int(wf.config["jobs"]))))
"""


def nodes(project):
    return {one["node"]: one for one in project.json("nodes")["nodes"]}


def starts(project):
    return [line.split()[0] for line in project.lines("starts")]


@pytest.mark.exclusive
@pytest.mark.parametrize("pilots", ["off", "auto"])
def test_a_node_that_fails_everything_is_shunned_and_every_job_finishes(project, pilots):
    # With four cores a job, the queue is long enough to show where the later ones go.
    project.workflow(BROKEN.replace("retries", "cores=4, retries"))
    site = "--on", "slurm", "--pilots", pilots, "-o", "poll=2"
    reply = project.run(*site, "--set", "jobs=200", seconds=230)
    assert "Keeping work off n1" in reply.text
    assert len(list((project / "out").iterdir())) == 200

    ((name, bad),) = nodes(project).items()
    assert (name, bad["standing"], len(bad["evidence"])) == ("n1", "suspect", 3)
    assert "exit code 7; it then succeeded on n" in project.jobyard("nodes").stdout
    there = [one for one in project.history() if one["node"] == "n1"]
    assert 3 <= len(there) < 50
    assert max(one["started"] for one in there) < bad["since"]


@pytest.mark.exclusive  # only an idle Slurm is sure to choose n1 first
def test_standing_outlives_a_workflow_and_a_probe_readmits_the_mended_node(project):
    project.workflow(BROKEN)
    site = "--on", "slurm", "--pilots", "off", "-o", "poll=2", "-o", "partition=short"
    # As the only node that may run them, n1 is used whatever fails there.
    project.run(*site, "--set", "jobs=4", "-o", "extra=--nodelist=n1", "-k", expect=1)
    assert starts(project) == ["n1"] * 8 and not nodes(project)

    project.run(*site, "--set", "jobs=4")
    assert nodes(project)["n1"]["standing"] == "suspect"

    # A probe that fails costs its job nothing, and lengthens the pause.
    (project / "starts").unlink()
    project.workflow(BROKEN.replace("retries=1", "retries=0"))
    project.run(*site, "--set", "jobs=7", "-o", "probe_after=0.01s")
    assert "n1" in starts(project) and starts(project).count("n2") == 3
    assert nodes(project)["n1"]["evidence"][-1]["finding"] == "failed_probe"

    project.write("mended")
    reply = project.run(*site, "--set", "jobs=9", "-o", "probe_after=0.01s")
    assert "Sending work to n1 again" in reply.text and not nodes(project)


def test_a_job_that_fails_everywhere_blames_no_node_and_a_persons_exclusion_stands(project):
    project.workflow("""
        wf.job("bad", shell='echo "$JOBYARD_NODE" >>starts; exit 3', retries=3)
        for n in range(3):
            wf.job(f"good{n}", shell="true")
    """)
    site = "--on", "slurm", "--pilots", "off", "-o", "poll=2"
    project.run(*site, "-k", expect=1)
    assert sorted(starts(project)[:3]) == ["n1", "n2", "n3"] and len(starts(project)) == 4
    assert not nodes(project)

    (project / "starts").unlink()
    assert "lists no node 'm9'" in project.jobyard("nodes", "exclude", "n1,n2", "m9").stderr
    project.run(*site, "--retries", "0", expect=1)
    assert set(starts(project)) == {"n3"}
    project.jobyard("nodes", "exclude", "n3")
    assert "every node that could run it is excluded" in project.run(*site, expect=1).text


def test_jobs_that_wait_keep_their_place_when_a_node_is_excluded(project):
    project.workflow("for n in range(2): wf.job(f'j{n}', shell='true')")
    run = project.start("--on", "slurm", "--pilots", "off", "-o", "extra=--begin=now+600")
    until(lambda: (project / ".jobyard/state.db").exists())
    ids = until(lambda: {job["native_id"] for job in project.jobs().values()} - {None})
    project.jobyard("nodes", "exclude", "n2", "--on", "slurm")
    show = ["scontrol", "show", "job", ids.pop().partition("_")[0]]
    until(lambda: b"ExcNodeList=n2" in subprocess.check_output(show), pause=0.5)
    run.signal(signal.SIGINT)
    run.finish(130)
