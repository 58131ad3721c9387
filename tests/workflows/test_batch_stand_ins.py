"""Signals, requeues, and the stand-ins for Slurm's commands. The corpus has more."""

import os
import shutil

import pytest
from support.project import until

from jobyard.channel.contact import CONTACT

SOON = "#SBATCH -t 10 --signal={}@599\n"  # two seconds after the start


def script(project, text):
    project.write("job.sh", "#!/bin/bash\n" + text)


def test_a_trap_that_requeues_goes_on_from_what_it_saved(project):
    script(
        project,
        SOON.format("B:INT") + 'echo "start ${SLURM_RESTART_COUNT:-0}" >>ran\n'
        "trap 'touch saved; PATH=/usr/bin:/bin scontrol requeue $SLURM_JOB_ID; exit 0' INT\n"
        "[ -e saved ] || { sleep 99 & wait; }\necho end >>ran\n",
    )
    project.run("job.sh")
    assert project.lines("ran") == ["start 0", "start 1", "end"]


def test_a_requeue_at_the_time_limit_keeps_the_limit(project):
    script(
        project,
        "#SBATCH -t 0:03\n[ ! -e saved ] || exit 0\n"
        "trap 'touch saved; scontrol requeue $SLURM_JOB_ID' TERM; sleep 99 & wait\n",
    )
    assert "it asked to start again" in project.run("job.sh").text


def test_a_script_that_saves_under_its_number_keeps_it_over_a_requeue(project):
    script(
        project,
        "mkdir -p saved/$SLURM_JOB_ID; echo >>saved/$SLURM_JOB_ID/steps\n"
        '[ -n "$SLURM_RESTART_COUNT" ] || { scontrol requeue $SLURM_JOB_ID; sleep 99; }\n',
    )
    project.run("job.sh")
    project.run("job.sh", "--force", "job")
    assert [path.read_text() for path in project.path.glob("saved/*/steps")] == ["\n\n"] * 2


def test_endless_requeues_are_held_and_an_exit_code_is_no_requeue(project):
    script(project, "echo >>ran; scontrol requeue $SLURM_JOB_ID\n")
    project.write("code.sh", "echo >>once; exit 113")
    project.write("not.sh", "#SBATCH --no-requeue\n! scontrol requeue $SLURM_JOB_ID")
    project.run("job.sh", "code.sh", "not.sh", "-k", expect=1)
    assert project.states() == {"job": "held", "code": "failed", "not": "done"}
    assert (len(project.lines("ran")), len(project.lines("once"))) == (10, 1)


def test_a_requeue_that_would_lose_the_saved_state_fails(project, tmp_path):
    script(project, "touch saved; scontrol requeue $SLURM_JOB_ID; exit 0\n")
    run = project.start("job.sh", "--on", "workers", "-o", "listen=127.0.0.1")
    until((project / CONTACT).exists)
    (far := tmp_path / "far").mkdir()
    shutil.copy(project / CONTACT, far)
    worker = project.start("-C", far, "--contact", "contact.json", command="worker")
    assert "would be gone" in run.finish(1)
    worker.finish()


def test_a_signal_without_b_reaches_the_steps_alone(project):
    script(
        project,
        "#SBATCH -n 2\n#SBATCH -t 10 --signal=USR1@596\ntrap 'echo script >>ran' USR1\n"
        "srun bash -c 'trap \"echo task $SLURM_PROCID >>ran; exit\" USR1; sleep 99 & wait' || :\n",
    )
    project.run("job.sh", "-j", 2)
    assert sorted(project.lines("ran")) == ["task 0", "task 1"]


def test_an_idempotent_oar_script_is_warned_and_starts_again(project):
    script(
        project,
        "#OAR -l walltime=0:10 --checkpoint 599 -t idempotent\necho start >>ran\n"
        "trap 'touch saved; kill $!; exit 99' USR2; [ -e saved ] || { sleep 99 & wait; }\n",
    )
    project.run("job.sh")
    assert project.lines("ran") == ["start"] * 2


def test_the_stand_ins_reach_a_helper_in_a_folder_of_any_name(project):
    folder = "a:b 'c' $d=é*"
    project.write(f"{folder}/job.sh", "#!/bin/bash -l\n#SBATCH -N 2\nsh $(echo help)er\n")
    project.write(
        f"{folder}/helper",
        'export input=mine; srun -N1 "$PWD/task" && scontrol show hostnames >>ran\n',
    )
    project.write(f"{folder}/task", '#!/bin/sh\necho "$input" >>ran\n')
    (project / folder / "task").chmod(0o755)
    project.run("-C", folder, "job.sh", "-j", 2)
    host = os.uname().nodename.split(".")[0]
    assert project.lines(f"{folder}/ran") == ["mine", host, host]


@pytest.mark.parametrize(
    "line, message",
    [
        ("srun --task-prolog=x touch no", "--task-prolog needs Slurm"),
        ("srun -Y touch no", "-Y needs Slurm"),
        ("srun -n two touch no", "needs a number"),
        ("srun -n 2 --mpi=pmix touch no", "--mpi=pmix needs Slurm"),
        ("true; srun touch no : touch no", "heterogeneous step"),
        ("scontrol update JobId=$SLURM_JOB_ID TimeLimit=9", "needs an allocation"),
        ("scontrol requeuehold $SLURM_JOB_ID", "with no hold"),
        ("id=$SLURM_JOB_ID; sbatch -d afterok:$id next.sh", "does not know this job's number"),
        ("scancel $SLURM_JOB_ID", "cancelled itself"),
    ],
)
def test_what_a_stand_in_cannot_do_fails_the_job_whatever_the_script_does(project, line, message):
    script(project, f"{line} 2>/dev/null\ntouch no\n")
    assert message in project.run("job.sh", expect=1).text and not (project / "no").exists()


def test_kill_on_bad_exit_ends_the_other_tasks(project):
    script(
        project, "srun -K -n 3 sh -c '[ $SLURM_PROCID != 2 ] || exit 3; sleep 999'; echo $? >ran"
    )
    project.run("job.sh")
    assert project.read("ran") == "137\n"
