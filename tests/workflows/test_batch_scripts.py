"""Scripts that were written for sbatch and oarsub."""

import os
import shutil
import sys

import pytest
from support.project import until

from jobyard import JobyardError
from jobyard.channel.contact import CONTACT
from jobyard.formats.batch.rule import ScriptRule
from jobyard.model.resources import Resources

G = 1 << 30


@pytest.fixture
def rule(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(*lines):
        (tmp_path / "job.sh").write_text("\n".join(["#!/bin/sh", *lines, "true"]))
        return ScriptRule("job.sh")

    return read


@pytest.mark.parametrize(
    "text, resources",
    [
        ("#SBATCH -c4 --mem 2GB -t 90  # a remark", Resources(4, 2 * G, time=5400)),
        ("#SBATCH --mem-per-cpu=1024 -n 2 --cpus-per-t=3", Resources(6, 6 * G, tasks=2)),
        ("#SBATCH --time=1-2\n\n#SBATCH --gres=gpu:a100:2", Resources(gpus=2, time=93600)),
        ("#SBATCH -t 1:30 -N2 -n8 -G 2", Resources(4, gpus=1, time=90, nodes=2, tasks=4)),
        (
            "#SBATCH -c 2\n#SBATCH -c 3 -t 0 --gres=gpu\n##SBATCH -c 9\n:\n#SBATCH -c 9",
            Resources(3, gpus=1),
        ),
        ("#SBATCH -c 2\n#SBATCH hetjob\n#SBATCH -c 3", Resources(2, components=(Resources(3),))),
        ("#OAR -l /nodes=2/cpu=2/core=3,walltime=1:30", Resources(6, time=5400, nodes=2)),
        (
            "#OAR -l walltime=2\n:\n#OAR -l \"{a='x/y'}/host=1/gpu=2\"",
            Resources(2, gpus=2, time=7200),
        ),
        ("#OAR -l core=2+nodes=1/core=3", Resources(2, components=(Resources(3),))),
    ],
)
def test_resources(rule, text, resources):
    assert rule(text).resources == resources


@pytest.mark.parametrize(
    "line, message",
    [
        ("#SBATCH --mem=lots", "--mem: 'lots' is not a size"),
        ("#SBATCH --time=2h", "'2h' is not a time limit"),
        ("#SBATCH -c", "--cpus-per-task needs a value"),
        ("#SBATCH --mem = 4G", "'4G' is not an option"),
        ("#SBATCH -J 'open", "left open"),
        ("#SBATCH -a 5-1", "'5-1' is not a range"),
        ("#SBATCH -a 1-9:0", "is not a range"),
        ("#SBATCH -a 0-999999999", "cannot have 1,000,000,000 tasks"),
        ("#SBATCH -a 1-2\n#SBATCH hetjob", "cannot be an array"),
        ("#SBATCH --export=a;b=1", "is not a variable's name"),
        ("#SBATCH --test-only", "cannot carry out --test-only"),
        ("#SBATCH --wrap=true", "cannot carry out --wrap"),
        ("#SBATCH -M other", "cannot carry out --clusters"),
        ("#SBATCH --export-file=f", "cannot carry out --export-file"),
        ("#SBATCH -d singleton", "cannot carry out --dependency"),
        ("#SBATCH --signal=USR1@x", "is not a signal"),
        ("#OAR -I", "cannot carry out --interactive"),
        ("#OAR -r '2030-01-01 00:00:00'", "cannot carry out --reservation"),
        ("#OAR --signal 999", "is not a signal"),
        ("#OAR -l nodes", "is not a request"),
        ("#OAR --array 0", "cannot have 0 tasks"),
    ],
)
def test_a_bad_directive_is_refused_with_its_line(rule, line, message):
    with pytest.raises(JobyardError, match=f"job.sh:2: .*{message}"):
        rule(line)


def test_other_options_reach_their_own_scheduler_and_are_named_once_elsewhere(rule, capsys):
    site = {"partition": "long", "account": "lab", "component_extra": ()}
    assert rule("#SBATCH -A lab -c 2").fit_site("slurm", site) is None  # so pilots may take it
    script = rule("#SBATCH -p short -A lab --exclusive -w n1", "#SBATCH -n 64 --mem-per-cpu=1G")
    assert script.fit_site("slurm", site) == {
        "partition": "short",
        "component_extra": [["--exclusive", "--nodelist=n1", "--ntasks=64", "--mem-per-cpu=1G"]],
    }
    assert not capsys.readouterr().err
    assert script.fit_site("oar", {}) is None
    (warning,) = capsys.readouterr().err.splitlines()
    assert "job.sh:2: ignoring --partition, --account, --exclusive, --nodelist here" in warning


def test_a_script_has_a_temporary_folder_and_is_told_its_account(project):
    text = """#!/bin/bash
#SBATCH --account=lab --partition=short,long
echo "$TMPDIR $SLURM_JOB_ACCOUNT $SLURM_JOB_PARTITION" > told
"""
    project.env.pop("TMPDIR", None)
    for account in "lab", "other":
        project.write("job.sh", text.replace("=lab", f"={account}"))
        project.run("job.sh")
        assert project.read("told") == f"/tmp {account} short\n"
    assert "It is read by job." in project.jobyard("why", "job.sh").stdout
    assert "Did you mean 'job'?" in project.jobyard("logs", "job.sh", expect=2).text


def test_an_array_runs_within_its_limit_and_only_changes_rerun(project):
    text = """#!/bin/bash
#SBATCH --job-name="it's $x" --array=1-5:2,8%1 --mem=10M
#SBATCH -o logs/%x-%3a.out -e logs/%A_%a.err --export=ALL,WORD=$(no)
mkdir busy || exit 9
false
echo "$SLURM_ARRAY_TASK_ID $SLURM_CPUS_PER_TASK $WORD$UNSET"; echo "oh $SLURM_ARRAY_JOB_ID" >&2
echo "$SLURM_JOB_ID" >> ids; sleep 0.1; rmdir busy
test "$SLURM_ARRAY_TASK_ID" != 8 -o -e mended
"""
    (project / "job.sh").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert "oh " in project.run("job.sh", "-j", 4, "-k", expect=1).text
    assert project.states() == {f"job[task={n}]": "done" for n in (1, 3, 5)} | {
        "job[task=8]": "failed"
    }
    assert project.read("logs/it's $x-003.out") == "3 1 $(no)\n"
    (errors,) = (project / "logs").glob("*_5.err")
    assert errors.read_text() == f"oh {errors.name[:-6]}\n"
    assert len(set(project.lines("ids"))) == 4
    project.write("mended")
    project.write("job.sh", text.replace("10M", "20M\n# a remark").replace(",8%", ",8-9%"))
    project.run("job.sh")
    assert len(project.lines("ids")) == 6
    project.write("job.sh", text + "true\n")
    assert "its code changed" in project.jobyard("why", "job[task=1]").stdout


def test_several_scripts_each_with_its_interpreter_and_dialect(project):
    project.workflow('wf.job("other", shell="false")')
    project.write("a.slurm", f"#!{sys.executable} -I\n#SBATCH -D sub -o %u\nprint(__name__)\n")
    project.write("sub/rows", "# none\n'a b' c\n\nd\n")
    project.write(
        "sub/b.sh",
        "#OAR -n sweep -l core=2 -O %jobname%.out --array-param-file sub/rows\n"
        'echo "$OAR_ARRAY_INDEX:$1:$(wc -l <"$OAR_NODEFILE")"\n',
    )
    project.write(
        "c.sbatch",
        "#!/bin/sh\n#SBATCH -n 1\n#SBATCH hetjob\n#SBATCH -n 1\n"
        "srun -n 2 -c 1 sh -c 'echo rank $SLURM_PROCID'\n",
    )
    said = project.run("a.slurm", "sub/b.sh", "c.sbatch", "-j", 2).stderr
    assert "c.sbatch: here it runs on one node, with the sum: 2 cores" in said
    assert project.read("sub/" + os.popen("id -un").read().strip()) == "__main__\n"
    assert sorted(project.lines("sweep.out")) == ["1:a b:2", "2:d:2"]
    assert sorted(project.jobyard("logs", "c").stdout.splitlines()) == ["rank 0", "rank 1"]
    assert "arguments go after --" in project.run("a.slurm", "c", expect=2).stderr
    assert "sub/b[task=2]" in project.jobyard("graph").stdout


def test_output_files_come_back_from_a_node_that_shares_no_files(project, tmp_path):
    project.write(
        "job.sh", "#SBATCH -a 1-2 -D sub -o logs/%a.out\npwd; exit $((SLURM_ARRAY_TASK_ID - 1))"
    )
    run = project.start("job.sh", "-k", "--on", "workers", "-o", "listen=127.0.0.1")
    until((project / CONTACT).exists)
    (far := tmp_path / "far").mkdir()
    shutil.copy(project / CONTACT, far)
    worker = project.start("-C", far, "--contact", "contact.json", command="worker")
    run.finish(1)
    worker.finish()
    for task in 1, 2:
        assert project.read(f"sub/logs/{task}.out").startswith(str(far))


def test_reports_show_the_script_and_not_its_wrapper(project):
    project.write("my job.sh", "#!/bin/sh\n#SBATCH -a 7\nfalse\n")
    shown = "SLURM_ARRAY_TASK_ID=7 /bin/sh 'my job.sh'"
    assert project.json("run", "-n", "my job.sh")["jobs"][0]["command"] == shown
    assert f"command: {shown}\n" in project.run("my job.sh", expect=1).text


def test_a_script_gets_the_warning_that_it_asks_for_and_its_programs_do_not(project, rule):
    header = "#!/bin/bash\n#SBATCH --requeue -t 10 --signal=B:SIGUSR1@599 -o out\n"
    project.write("job.sh", header + "trap 'kill $! && echo warned' USR1; sleep 99 & wait || :\n")
    assert "warning" not in project.run("job.sh").text and project.read("out") == "warned\n"
    with pytest.raises(JobyardError, match="'USR3' is not a signal"):
        rule("#SBATCH -t 10 --signal=B:USR3")


@pytest.mark.parametrize(
    "line, backend, remedy",
    [
        ("#SBATCH --container-image=ubuntu", "slurm", "--on slurm"),
        ("#SBATCH -d afterok:7", "slurm", "--on slurm"),
        ("#SBATCH --begin=now+1hour", "slurm", "--on slurm"),
        ("#SBATCH --aray=1-3", "slurm", "Did you mean --array"),
        ("#OAR -a 7", "oar", "--on oar"),
        ("#OAR -t deploy", "oar", "--on oar"),
    ],
)
def test_what_only_its_scheduler_can_do_is_passed_to_that_and_refused_elsewhere(
    rule, line, backend, remedy
):
    assert rule(line).fit_site(backend, {"component_extra": (), "extra": (), "types": ()})
    with pytest.raises(JobyardError, match=f"(?s)job.sh:2: .*{remedy}"):
        rule(line).fit_site("local", {})


@pytest.mark.parametrize("directive", ["#SBATCH -H", "#OAR --hold"])
def test_a_held_script_waits_for_its_release(project, directive):
    project.write("job.sh", f"#!/bin/sh\n{directive}\necho ran >>ran\n")
    project.run("job.sh", expect=1)
    assert project.states() == {"job": "held"} and not project.lines("ran")
    project.jobyard("release", "job")
    project.run("job.sh")
    assert "Nothing to do" in project.run("job.sh").stdout and project.lines("ran") == ["ran"]


def test_a_program_of_any_name_is_one_job_and_is_not_run_to_plan_it(project):
    project.write("train.py", f"#!{sys.executable}\n#SBATCH -t 5\nopen('ran', 'a').write('1')\n")
    project.write("tidy", "#!/bin/sh\nmkdir sub\ncd sub\ntouch here\n")
    project.run("train.py", "tidy", "-n")
    assert not (project / "ran").exists()
    project.run("train.py", "tidy")
    assert project.states() == {"train": "done", "tidy": "done"}
    assert project.read("ran") == "1" and (project / "sub/here").exists()
