"""Several clients of one controller, on a real Slurm and the network file system."""

import pytest
from support.pilot_runs import journals, with_pilots
from support.site_runs import PATIENCE, await_events, await_job, gated, on, ran_once

pytestmark = pytest.mark.sharedfs
PILOTS = with_pilots("slurm", pilot_cores=2, pilots=1)


def test_runs_and_submissions_share_a_pilot_and_keep_their_variables(project):
    project.workflow(
        f"""
        wf.job("first", shell={gated(project, "first")!r})
        wf.job("other", shell="true")  # so that the pilot has a second core
        """,
        "a.py",
    )
    project.workflow("wf.job('b', output='out/b', shell='echo $WHOSE > out/b')", "b.py")
    project.write("c.sh", "#!/bin/bash\n#SBATCH --time=2\necho $WHOSE $SLURM_JOB_ID > out/c\n")
    first = project.start("a.py", *PILOTS)
    await_events(project, "start first")
    project.env["WHOSE"] = "second"
    with project.on_node("n3"):
        project.run("b.py", *PILOTS, seconds=PATIENCE)
    project.run("c.sh", *PILOTS, seconds=PATIENCE)
    project.env["WHOSE"] = "third"
    words = "-i", "out/b", "--output", "out/d", "echo $WHOSE $(cat {input}) > {output}"
    name = project.jobyard("submit", *PILOTS, *words).stdout.strip()
    project.jobyard("wait", name, seconds=PATIENCE)
    project.write("first.go")
    first.finish(seconds=PATIENCE)
    assert project.read("out/d") == "third second\n"
    ids = {name: job["native_id"] for name, job in project.jobs().items()}
    assert ids["first"] == ids["b"] == ids[name] == ids["c"] and len(journals(project)) == 1
    whose, own_id = project.read("out/c").split()
    assert whose == "second" and own_id != ids["c"]  # or it could requeue the pilot


@pytest.mark.parametrize("python", ["", "none"], ids=["worker", "sh"])
def test_submitted_jobs_run_with_no_one_there(project, python):
    site = "--on", "slurm", "-o", "pilots=off", "-o", "poll=2", "-o", f"python={python}"
    first = project.jobyard("submit", *site, gated(project, "first")).stdout.strip()
    project.env["WHOSE"] = "it's mine"
    project.jobyard("submit", *site, "--after", first, "--each", "n=1,2", "echo $WHOSE > {n}")
    await_events(project, "start first")
    project.write("first.go")
    assert project.jobyard("wait", seconds=PATIENCE).stdout == "3 jobs done.\n"
    assert project.read("1") == project.read("2") == "it's mine\n"


def test_a_second_configuration_is_handed_over_beside_the_first(project):
    project.workflow(f"""
        wf = Workflow(config={{"n": "1"}})
        n = wf.config["n"]
        command = {gated(project, "trainN")!r}.replace("trainN", f"train{{n}}")
        wf.job("train", output=f"{{n}}/model", shell=command + "; touch {{output}}")
        wf.job("plot", input=f"{{n}}/model", output=f"{{n}}/plot", shell="touch {{output}}")
    """)
    site = on("slurm", poll=2)
    project.run(*site, "--submit-all")
    project.run(*site, "--submit-all", "--set", "n=2")
    await_events(project, "start train1", "start train2")
    await_job(project, "train", state="running")
    project.write("train1.go"), project.write("train2.go")
    for n in "12":
        project.run(*site, "--set", f"n={n}", seconds=PATIENCE)
    assert ran_once(project, "train1", "train2") and len(project.history()) == 4
    assert "Nothing to do" in project.run(*site).text
