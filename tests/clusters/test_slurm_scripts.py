"""Batch scripts on a real Slurm, and the hand-over of their directives to its Lua plugin."""

import os
import re
import subprocess
from functools import partial

import pytest
from support.project import until
from support.site_runs import PATIENCE, calls, on, watch

NATIVE = on("slurm", poll=2, native_buffers="true")


def slurm(*argv):
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout


def hooks(native_id):
    """Those that the plugin has begun for a job."""
    log = os.path.join(os.path.dirname(os.environ["SLURM_CONF"]), "../log/bb.log")
    with open(log) as file:
        return {row[2]: int(row[0]) for row in map(str.split, file) if row[1] == str(native_id)}


def test_options_pass_through_and_the_rest_share_a_pilot(project):
    project.write(
        "own.sh",
        "#!/bin/bash\n#SBATCH -p short -A other -x n1 -t 2 -n 2 --mem-per-cpu=20 -a 4-5 -o %a-%j\n"
        "echo $SLURM_ARRAY_TASK_ID $SLURM_JOB_PARTITION $SLURM_JOB_ACCOUNT $SLURM_MEM_PER_CPU\n"
        "srun hostname\n",
    )
    project.write(
        "many.sh",
        "#SBATCH -a 1-30 -t 1\necho $SLURM_ARRAY_TASK_ID $SLURM_JOB_ID $SLURM_CPUS_PER_TASK >>ran",
    )
    watch(project, "sbatch")
    said = project.run("own.sh", "many.sh", "--on", "slurm", "--pilots", 1, seconds=PATIENCE).stderr
    assert "ignoring" not in said and calls(project, "sbatch") == 2
    (output,) = project.path.glob("5-*")
    assert output.read_text() == "5 short other 20\nn2\nn2\n" and int(output.name[2:]) < 10**8
    tasks, ids, cores = zip(*map(str.split, project.lines("ran")), strict=True)
    assert (sorted(map(int, tasks)), len(set(ids)), set(cores)) == ([*range(1, 31)], 30, {"1"})


def test_a_job_is_done_only_after_slurms_stage_out(project):
    project.write(
        "job.sh",
        "#SBATCH -a 7\n#BB_LUA pool=fast capacity=%aMiB slow=data_out\n"
        "scontrol show job $SLURM_JOB_ID >shown; touch ended",
    )
    run = project.start("job.sh", *NATIVE)
    until((project / "ended").exists, PATIENCE)
    native_id = project.jobs()["job[task=7]"]["native_id"]
    until(lambda: "data_out" in hooks(native_id), PATIENCE)
    run.kill()
    state = project.states()["job[task=7]"]
    assert state == "running" or "job_teardown" in hooks(native_id)
    project.run("job.sh", *NATIVE, seconds=PATIENCE)
    assert "job_teardown" in hooks(native_id) and len(project.history()) == 1
    assert "capacity=7MiB" in project.read("shown")


def test_a_failed_stage_out_holds_the_job_and_never_reruns_it(project):
    project.write("out.sh", "#BB_LUA pool=fast capacity=1MiB fail=data_out\necho ran >>ran")
    project.write("in.sh", "#BB_LUA pool=fast capacity=1MiB fail=data_in\necho in >>ran")
    project.run("out.sh", "in.sh", *NATIVE, "--retries", 2, "-k", expect=1, seconds=PATIENCE)
    job = project.jobs()["out"]
    try:
        assert project.states() == {"out": "held", "in": "held"} and job["cause"] == "stage_out"
        assert "injected failure" in project.jobyard("why", "in").stdout
        why = project.jobyard("why", "out").stdout
        assert re.search(f"injected failure.*scancel --hurry {job['native_id']}", why)
        assert slurm("squeue", "-hj", job["native_id"], "-o%T") == "STAGE_OUT\n"
        project.run("out.sh", *NATIVE, expect=1)
    finally:
        slurm("scancel", "--hurry", job["native_id"])
    project.jobyard("release", "out")
    project.run("out.sh", *NATIVE)
    assert "Nothing to do" in project.run("out.sh", *NATIVE).stdout
    assert project.lines("ran") == ["ran"]


def test_each_component_keeps_its_options_and_directives(project):
    project.write(
        "job.sh",
        "#!/bin/sh\n#SBATCH -c 2 -p short -t 2\n#BB_LUA pool=fast capacity=1MiB\n"
        "#SBATCH hetjob\n#SBATCH -c 3 -w n3\n#BB_LUA pool=fast capacity=2MiB\n"
        "srun --het-group=1 hostname; scontrol show job $SLURM_JOB_ID\n",
    )
    project.run("job.sh", *NATIVE, seconds=PATIENCE)
    log = project.jobyard("logs", "job").stdout
    assert log.startswith("n3\n")
    assert re.findall(r"Partition=(\w+)", log) == ["short", "main"]
    assert re.findall(r"capacity=(\w+)", log) == ["1MiB", "2MiB"]


@pytest.mark.parametrize("python", ["python3", "none"])
def test_a_step_on_another_node_requeues_and_slurm_sees_how_each_attempt_ended(project, python):
    project.write(
        "job.sh",
        "#!/bin/bash\n#SBATCH -N 2 -o %j.out\necho $SLURM_JOB_ID >>ids\n[ ! -e saved ] || exit 0\n"
        "srun sh -c '[ $SLURM_NODEID = 0 ] || { touch saved; scontrol requeue $SLURM_JOB_ID; }\n"
        "sleep 100 && touch survived'\n",
    )
    project.run("job.sh", *on("slurm", poll=2, python=python), seconds=PATIENCE)
    first, second = ids = project.lines("ids")
    assert all((project / f"{one}.out").exists() for one in ids)
    state = partial(slurm, "squeue", "-htall", "-o%T", "-j")
    until(lambda: (state(first), state(second)) == ("FAILED\n", "COMPLETED\n"), PATIENCE, pause=1)
    assert not (project / "survived").exists()


def test_a_signal_with_no_limit_of_its_own_goes_by_the_partitions(project):
    project.write(
        "job.sh",
        "#!/bin/bash\n#SBATCH -p short --signal=B:USR1@298\n"
        "trap 'touch warned; kill $!; exit 0' USR1; sleep 100 & wait\n",
    )
    project.run("job.sh", *on("slurm", poll=2), seconds=PATIENCE)
    assert (project / "warned").exists()


def test_a_script_that_would_lose_its_state_with_its_number_is_refused(project):
    project.write("job.sh", "srun train saved/$SLURM_JOB_ID\nscontrol requeue $SLURM_JOB_ID\n")
    assert (
        "job.sh:1: after `scontrol requeue`" in project.run("job.sh", *on("slurm"), expect=2).text
    )
