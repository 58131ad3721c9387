"""A first day at a strict computing centre. testbeds/strict.sh lists its partitions and limits."""

import shlex
import shutil
import subprocess
import sys

import pytest
from support.examples import EXAMPLES, real_data, require_tools, variants
from support.pilot_runs import (
    PilotRuns,
    assert_each_ran_once,
    journals,
    offers,
    short_jobs,
    with_pilots,
)
from support.project import JOBYARD, until
from support.site_runs import PATIENCE, calls, causes, gated, watch, wrap

from jobyard.backends.slurm import SlurmBackend, SlurmOptions
from jobyard.backends.transport import LocalTransport
from jobyard.model.partition import bounds
from jobyard.model.resources import Bounds, Resources
from jobyard.model.units import MIB

pytestmark = pytest.mark.sharedfs

DAY = 86400
SAY_PARTITION = "echo $SLURM_JOB_PARTITION > {output}"


@pytest.fixture
def site():
    return with_pilots("slurm")


class TestPilots(PilotRuns):
    pass


def test_the_partitions_and_limits_are_read():
    options = SlurmOptions(account="lab")
    partitions = SlurmBackend(options, LocalTransport()).partitions(options)
    assert [one.name for one in partitions] == ["short", "long", "gpu", "scavenger", "whole"]
    assert {one.most_jobs for one in partitions} == {10}
    assert bounds(partitions, Resources(2)) == Bounds(1024 * MIB, 600, 65536 * MIB, 14 * DAY)
    assert bounds(partitions, Resources(gpus=1)) == Bounds(
        512 * MIB, 30 * DAY, 32768 * MIB, 30 * DAY
    )


def test_without_an_account_the_run_says_which_to_give_and_holds_nothing(project, site):
    project.workflow("wf.job('only', shell='true')")
    del project.env["SBATCH_ACCOUNT"]
    reply = project.run(*site, "-o", "account=", expect=2, seconds=PATIENCE)
    assert "no jobs under the account 'unfunded'" in reply.stderr
    assert "You have lab, large, serial, tiny" in reply.stderr
    doctor = project.jobyard("doctor", "--on", "slurm", "-o", "account=", expect=1)
    assert "Give -o account=NAME" in doctor.text
    project.run(*site, seconds=PATIENCE)


def test_a_submission_under_a_barred_account_is_held(project):
    project.jobyard("submit", "--on", "slurm", "-o", "account=unfunded", "true")
    assert "no jobs under the account 'unfunded'" in project.jobyard("wait", expect=1).text
    assert project.states() == {"true-1": "held"}


def test_a_job_goes_to_a_partition_that_holds_it_but_never_to_a_costly_one_unasked(project, site):
    project.workflow(f"""
        wf.job("brief", output="brief", shell={SAY_PARTITION!r})
        wf.job("slow", output="slow", time="2d", shell={SAY_PARTITION!r})
        wf.job("big", output="big", memory="40G", time="2d", shell={SAY_PARTITION!r})
        wf.job("train", output="train", gpus=1, shell={SAY_PARTITION!r})
        wf.job("endless", time="20d", shell="true")
    """)
    said = project.run(*site, "-k", expect=1, seconds=PATIENCE).stderr
    went = [project.read(name).strip() for name in ("brief", "slow", "big", "train")]
    assert went == ["short", "long", "whole", "gpu"]
    assert "cannot hold slow (1 core, 2d), so it goes to 'long'." in said
    assert "'whole', where a job pays for whole nodes" in said and "hold brief" not in said
    assert project.states()["endless"] == "held" and "To use gpu, scavenger, which" in said


@pytest.mark.parametrize("way", ["option", "variable"])
def test_a_partition_that_the_user_named_is_never_replaced(project, site, way):
    project.workflow("wf.job('slow', time='2d', shell='true')")
    flags = ["-o", "partition=short"] if way == "option" else []
    project.env |= {} if flags else {"SBATCH_PARTITION": "short"}
    project.run(*site, *flags, expect=1, seconds=PATIENCE)
    assert "time limit is invalid" in project.jobs()["slow"]["reason"]


def test_arrays_fit_the_submit_limit_and_the_wait_is_said(project, site):
    project.workflow("for n in range(5): wf.job(f'j{n}', shell='true')")
    watch(project, "sbatch")
    said = project.run(*site, "--pilots", "off", "-o", "account=tiny", seconds=PATIENCE).stderr
    assert "takes no more jobs for now: AssocMaxSubmitJobLimit" in said
    assert "--array=0-1 " in project.lines("sbatch.calls")[0] and calls(project, "sbatch") < 20


@pytest.mark.timeout(900)
def test_the_variants_example_needs_only_the_account(project, site):
    require_tools("bwa", "samtools", "bcftools")
    data = shutil.copytree(real_data("chr21"), project.path.parent / "reads")
    project.run(EXAMPLES / "variants/workflow.py", "--set", f"data={data}", *site, seconds=600)
    assert len(variants(project.lines("calls.vcf"))) > 10
    assert {one["cause"] for one in project.history()} == {"success"}


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("number", [300, pytest.param(10_000, marks=pytest.mark.soak)])
def test_short_jobs_need_only_the_account(project, site, number):
    short_jobs(project, number)
    watch(project, "sbatch")
    project.run(*site, "-o", "account=lab", seconds=1500)
    assert_each_ran_once(project, number)
    assert all("--time=20 " in call for call in project.lines("sbatch.calls"))
    assert 1 <= len(journals(project)) <= 16


@pytest.mark.exclusive
def test_pilots_keep_within_the_submit_limit_and_outwait_the_users_other_jobs(project, site):
    short_jobs(project, 40)
    argv = ["sbatch", "--parsable", "--account=tiny", "--array=0-1", "--hold", "--wrap=true"]
    others = subprocess.check_output(argv, text=True).strip()
    run = project.start(*site, "-o", "account=tiny", "-o", "poll=2")
    until(lambda: "takes no more jobs for now: AssocMaxSubmitJobLimit" in run.text, PATIENCE)
    subprocess.run(["scancel", others], check=True)
    assert "may have 2 jobs on slurm, so the run keeps to 1 pilot" in run.finish(seconds=PATIENCE)
    assert len(journals(project)) == 1


def test_a_wait_in_the_queue_at_a_limit_is_said(project, site):
    project.workflow(f"for n in 'ab': wf.job(n, shell={gated(project, 'both')!r})")
    run = project.start(*site, "--pilots", "off", "-o", "account=serial", "-o", "poll=1")
    until(lambda: "Jobs wait at a limit of slurm: AssocMaxJobsLimit" in run.text, PATIENCE)
    project.write("both.go")
    assert run.finish(seconds=PATIENCE).count("wait at a limit") == 1


def test_a_pilot_uses_all_of_a_whole_node_and_a_rule_has_pilots_of_its_own(project, site):
    project.write("jobyard.toml", '[sites.slurm.rules.wide]\npartition = "whole"')
    project.workflow(f"""
        wf.rule("wide", output="wide/{{i}}", shell={SAY_PARTITION!r})
        wf.rule("plain", output="plain/{{i}}", shell={SAY_PARTITION!r})
        wf.target(expand("{{rule}}/{{i}}", rule=["wide", "plain"], i=range(12)))
    """)
    project.run(*site, seconds=PATIENCE)
    for rule, partition in ("wide", "whole"), ("plain", "short"):
        assert {project.read(f"{rule}/{i}") for i in range(12)} == {f"{partition}\n"}
    (whole,) = (offer for offer in offers(project) if offer["cores"] > 8)
    assert whole["cores"] == 32 and whole["memory"] > 0.85 * 65536 * MIB


def test_a_job_gets_its_declared_time_however_quick_it_was(project, site):
    project.workflow("""
        for name, time in ("day", "24h"), ("hour", "1h"), ("quarter", "15m"):
            wf.job(name, input="reads", output=name, time=time,
                   shell="expr $SLURM_JOB_END_TIME - $(date +%s) > {output}")
    """)
    for reads in "tiny", "the full data":
        project.write("reads", reads)
        project.run(*site, seconds=PATIENCE)
    assert DAY - 120 < int(project.read("day")) <= DAY
    assert int(project.read("hour")) > 3600 and int(project.read("quarter")) > 900  # in pilots


def test_a_job_goes_by_itself_if_the_site_cuts_its_pilots_time(project, site):
    project.workflow("wf.job('only', time='8m', shell='true')")
    wrap(project, "sbatch", 'real $(echo "$*" | sed s/time=20/time=5/)')
    project.run(*site, seconds=PATIENCE)
    assert calls(project, "sbatch") == 2 and "--time=8 " in project.lines("sbatch.calls")[1]


def test_a_job_that_states_no_memory_gets_the_default_after_one_that_states_little(project, site):
    project.workflow(f"""
        wf.job("small", output="small", memory="50M", shell="touch {{output}}")
        wf.job("plain", input="small", output="plain",
               shell={fill(450) + "; echo $SLURM_MEM_PER_NODE > {output}"!r})
    """)
    project.run(*site, seconds=PATIENCE)
    assert project.read("plain") == "512\n" and causes(project, "plain") == ["success"]


def test_jobs_see_their_own_cores_and_gpus_and_call_srun_side_by_side(project, site):
    project.write(
        "step.sh",
        "echo $SLURM_CPUS_PER_TASK $SLURM_CPUS_ON_NODE $CUDA_VISIBLE_DEVICES > seen$1\n"
        f"cd {project / ''}; touch here$1; until [ $(ls here? | wc -l) = 3 ]; do sleep 0.2; done",
    )
    project.workflow("""
        for n in range(3):  # none can end until all have started
            wf.job(f"j{n}", cores=2, gpus=1, time="2m",
                   shell=f"echo $SLURM_CPUS_ON_NODE > outside{n}; srun sh step.sh {n}")
    """)
    project.run(*site, "-o", "pilot_gpus=4", "--pilots", 1, seconds=PATIENCE)
    seen = {project.read(f"seen{n}") for n in range(3)}
    assert len(seen) == 3 and seen < {f"2 2 {gpu}\n" for gpu in range(4)}
    assert {project.read(f"outside{n}") for n in range(3)} == {"2\n"}


def fill(megabytes, then=""):
    return shlex.join([sys.executable, "-c", f"import os; b = b'x' * ({megabytes} << 20); {then}"])


def test_a_neighbours_memory_fails_no_job_and_a_hidden_kill_is_no_success(project, site):
    # The kernel kills the largest process, which is the honest job's. That job hides it.
    full, seen = project / "full", project / "seen"
    wait = "until [ -e {} ]; do sleep 0.2; done".format
    hold = f"os.system({f'touch {full}; {wait(seen)}'!r})"
    honest = f"{fill(580, hold)} && echo whole > honest; touch honest {seen}"
    greedy = f"{wait(full)}; {fill(450)}; {wait(seen)}"
    project.workflow(f"""
        wf.job("first", cores=2, memory="700M", shell="true")
        wf.job("honest", output="honest", memory="640M", shell={honest!r}, after=["first"])
        wf.job("greedy", memory="60M", max_memory="1G", shell={greedy!r}, after=["first"])
    """)
    project.run(*site, seconds=PATIENCE)
    assert project.read("honest") == "whole\n"
    assert causes(project, "honest") == ["preempted", "success"]
    assert causes(project, "greedy")[:2] == ["preempted", "out_of_memory"]


def test_workers_in_an_allocation_repeat_suspects_one_at_a_time(project):
    # Each holds its memory until one has been killed, and the two do not fit together.
    hold = "os.system('until [ -e killed ]; do sleep 0.2; done')"
    body = f"{fill(300, hold)} || (touch killed; exit 137)"
    project.workflow(f"for name in 'ab': wf.job(name, memory='100M', shell={body!r})")
    command = shlex.join([*JOBYARD, "run", *with_pilots("allocation")])
    argv = ["sbatch", "--wait", "-c2", "--mem=600M", "--output=batch.log", "--wrap", command]
    subprocess.run(argv, cwd=project.path, env=project.env, timeout=PATIENCE)
    assert set(project.states().values()) == {"done"}, project.read("batch.log")
    assert set(causes(project)) == {"preempted", "success"}
