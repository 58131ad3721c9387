"""Whole runs on a real Slurm."""

import shlex
import signal
import subprocess

import pytest
from support.project import JOBYARD, until
from support.site_runs import (
    PATIENCE,
    SiteFaults,
    SiteRuns,
    await_calls,
    await_events,
    await_job,
    calls,
    causes,
    gated,
    on,
    own_files,
    ran_once,
    watch,
    wrap,
)

pytestmark = pytest.mark.sharedfs


@pytest.fixture
def site():
    return on("slurm", poll=3)


def slurm(*argv):
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout


def queue(project):
    """The ids of the project's jobs that have not ended."""
    rows = (line.split(" ", 1) for line in slurm("squeue", "-hro", "%i %Z").splitlines())
    return [native_id for native_id, folder in rows if folder == str(project.path)]


class TestRuns(SiteRuns):
    @pytest.fixture(params=[{}, {"python": "none"}], ids=["worker", "sh"])
    def site(self, request):
        return on("slurm", **request.param)


class TestFaults(SiteFaults):
    submit, cancel = "sbatch", "scancel"


def test_like_jobs_cost_few_calls_and_leave_few_files(project):
    project.workflow("""
        wf.rule("one", output="out/{i}", shell="echo {wildcards.i} > {output}")
        wf.target(expand("out/{i}", i=range(40)))
    """)
    watch(project, "sbatch", "squeue", "sacct")
    project.run(*on("slurm"), seconds=PATIENCE)
    assert [project.read(f"out/{i}") for i in range(40)] == [f"{i}\n" for i in range(40)]
    assert calls(project, "sbatch") == 1
    assert calls(project, "squeue") + calls(project, "sacct") <= 5  # at 5, 20, 65, 125 and 185 s
    assert len(own_files(project)) < 15


def test_jobs_get_their_nodes_components_gpus_and_options(project):
    project.write(
        "jobyard.toml",
        """
        [sites.hpc]
        backend = "slurm"
        job_name = "my-{rule}"
        preamble = ["export LOADED=yes"]
        rules.gpu = { partition = "short", account = "other" }
        """,
    )
    project.workflow("""
        wf.job("mpi", output="ranks", shell="srun hostname > {output}", nodes=2, tasks=2)
        wf.job("mixed", output="parts", components=[{"tasks": 2}],
               shell="srun echo first : echo second > {output}")
        wf.job("gpu", output="seen", gpus=2, time="5m", shell='''echo $CUDA_VISIBLE_DEVICES \
            $LOADED $SLURM_JOB_PARTITION $SLURM_JOB_ACCOUNT ${SLURM_JOB_NAME%.*} > {output}''')
    """)
    project.run(*on("hpc"), seconds=PATIENCE)
    ranks = project.lines("ranks")
    assert (len(ranks), len(set(ranks))) == (4, 2)
    assert sorted(project.lines("parts")) == ["first", "second", "second"]
    assert project.read("seen") == "0,1 yes short other my-gpu\n"


def test_why_gives_the_pending_reason_and_a_drain_empties_the_queue(project, site):
    project.workflow("wf.job('later', shell='true')")
    run = project.start(*site, "-o", "extra=--begin=now+1hour")
    native_id = await_job(project, "later")["native_id"]
    until(lambda: f"as {native_id}; BeginTime" in project.jobyard("why", "later").stdout)
    assert queue(project) == [native_id]
    run.signal(signal.SIGTERM)
    run.finish(143)
    assert project.states() == {"later": "waiting"}
    assert not queue(project)


def test_ctrl_c_cancels_the_running_jobs(project, site):
    project.workflow(f"wf.job('only', shell={gated(project, 'only')!r})")
    run = project.start(*site)
    await_events(project, "start only")
    run.signal(signal.SIGINT)
    run.finish(130)
    assert project.states() == {"only": "cancelled"}
    until(lambda: not queue(project))


def test_submit_all_is_steered_and_collected_with_no_controller(project, site):
    project.env["NOTES"] = str(project / "children")
    project.workflow(f"""
        wf.job("good", output="a", shell={gated(project, "good") + "; echo 1 > a"!r})
        wf.job("child", input="a", output="b", shell="echo child >> $NOTES; cp a b")
        wf.job("bad", output="c", shell="touch c; test -e {project / "mended"}", after=["good"])
        wf.job("orphan", input="c", shell="echo orphan >> $NOTES")
        wf.job("held", shell="echo held >> $NOTES", after=["good"])
    """)
    project.run(*site, "--submit-all")
    assert len(queue(project)) == 5
    project.jobyard("hold", "held")
    project.write("good.go")
    until(lambda: not queue(project), PATIENCE)
    states = {"good": "done", "child": "done", "orphan": "waiting", "held": "held"}
    assert states.items() <= project.states().items()
    assert project.lines("children") == ["child"]

    project.write("mended")
    project.jobyard("release", "held")
    project.run(*site, "--retries", "1", seconds=PATIENCE)
    assert sorted(project.lines("children")) == ["child", "held", "orphan"]
    assert ran_once(project, "good")


def test_a_submit_limit_makes_jobs_wait_and_only_the_impossible_are_held(project, site):
    project.workflow("""
        wf.job("refused", shell="true", memory="9T")
        wf.job("pends", shell="true", cores=99)
        for n in range(4):
            wf.job(f"small{n}", shell="true")
    """)
    reply = project.run(*site, "-k", "-o", "qos=two-jobs", expect=1, seconds=PATIENCE)
    assert "QOSMaxSubmitJobPerUserLimit" in reply.text
    jobs = project.jobs()
    for name, words in ("refused", "Memory specification"), ("pends", "PartitionConfig"):
        assert jobs[name]["state"] == "held" and words in jobs.pop(name)["reason"]
    assert {(job["state"], job["attempts"]) for job in jobs.values()} == {("done", 1)}
    assert not queue(project)


def test_a_job_that_slurm_requeues_starts_again_alone_and_clean(project, site):
    command = f"echo {{attempt}} >> out; {gated(project, 'only')}"
    project.workflow(f"wf.job('only', output='out', shell={command!r}, retries=2)")
    watch(project, "squeue")
    run = project.start(*site)
    native_id = await_job(project, "only", state="running")["native_id"]
    await_events(project, "start only")
    await_calls(project, "squeue", 2)  # else the requeue shows only when Slurm starts the copy
    slurm("scontrol", "update", f"JobId={native_id}", "Requeue=1")
    slurm("scontrol", "requeue", native_id)
    await_events(project, "start only", "start only")
    project.write("only.go")
    run.finish()
    assert project.lines("events") == ["start only", "start only", "end only"]
    assert project.read("out") == "2\n"
    assert causes(project) == ["preempted", "success"]
    until(lambda: not queue(project))


def test_a_queued_job_outlives_status_commands_that_say_nothing_and_needs_no_sacct(project, site):
    project.workflow("wf.job('only', shell='exit 3')")
    wrap(project, "squeue", "exit 0")
    wrap(project, "sacct", "exit 127")
    watch(project, "sbatch")
    run = project.start(*site, "-o", "extra=--begin=now+1hour", "-o", "python=none")
    native_id = await_job(project, "only")["native_id"]
    await_calls(project, "squeue", 4)
    watch(project, "squeue")
    slurm("scontrol", "update", f"JobId={native_id}", "StartTime=now")
    assert "exit code 3" in run.finish(1)
    assert calls(project, "sbatch") == 1


def test_a_controller_inside_a_job_passes_on_none_of_its_variables(project, site):
    project.workflow("wf.job('only', shell='env > seen', cores=2, memory='100M')")
    command = shlex.join([*JOBYARD, "run", *site])
    outer = "--array=7", "--mem-per-cpu=300", "--partition=short", f"--chdir={project.path}"
    slurm("sbatch", *outer, "--output=outer", f"--wrap={command}")
    until(lambda: not queue(project), PATIENCE)
    assert project.states() == {"only": "done"}, project.read("outer")
    seen = dict(line.split("=", 1) for line in project.lines("seen") if "=" in line)
    assert seen.keys().isdisjoint({"SLURM_ARRAY_TASK_ID", "SLURM_MEM_PER_CPU"})
    assert (seen["SLURM_JOB_PARTITION"], seen["SLURM_CPUS_PER_TASK"]) == ("main", "2")


def test_sites_and_doctor(project):
    (found,) = project.json("sites", "slurm")["sites"]
    assert [node["name"] for node in found["nodes"]] == ["n1", "n2", "n3"]
    assert min(found["waiting"], found["running"]) >= 0
    checks = project.json("doctor", "--on", "slurm")["checks"]
    assert [one["status"] for one in checks] == ["ok"] * 6


@pytest.fixture
def reboot_afterwards(as_root):
    """A killed slurmctld forgets its last seconds, so it starts jobs and gives out ids again.

    A node that still has a job of that id is drained, which can happen in a later test.
    """
    yield
    as_root("reboot")


@pytest.mark.exclusive
@pytest.mark.usefixtures("reboot_afterwards")
def test_a_run_outlives_a_crash_of_a_node_and_of_slurmctld(project, site, as_root):
    project.write("jobyard.toml", "[sites.slurm.rules.stays]\nextra = ['--nodelist=n1']")
    project.workflow(f"""
        wf.job("moves", shell={gated(project, "moves")!r})
        wf.job("stays", shell={gated(project, "stays")!r})
        wf.job("next", shell="echo ran >> next", after=["stays"])
    """)
    run = project.start(*site, "-o", "extra=--exclude=n1")
    try:
        await_events(project, "start moves", "start stays")
        as_root("lose", await_job(project, "moves", state="running")["node"])
        await_events(project, "start moves", "start moves")
        as_root("crash", "slurmctld")
        project.write("stays.go")
        await_job(project, "stays", state="done")
        until(lambda: "No answer from slurm" in run.text, PATIENCE)
    finally:
        as_root("up")
    project.write("moves.go")
    run.finish(seconds=PATIENCE)
    first, *_, last = causes(project, "moves")  # slurmctld may have forgotten the second start
    assert (first, last) == ("node_lost", "success")
    assert causes(project, "stays") == causes(project, "next") == ["success"]
    assert (project.lines("events").count("end moves"), project.lines("next")) == (1, ["ran"])
