"""What kind of file each is, other schedulers' directives, and several files at once."""

import sys

import pytest

from jobyard import JobyardError
from jobyard.formats.foreign_directives import refuse_foreign_directives
from jobyard.formats.kinds import Kind, kind_of

WORKFLOW = "from jobyard import Workflow\nwf = Workflow()\n"
SUBMIT = "executable = /bin/echo\narguments = $(word:hi)\noutput = {}.out\nqueue\n"
TIDY = "#!/bin/bash\n#SBATCH --time=5\ncd scratch\nrm -f *.csv\n"


@pytest.mark.parametrize(
    "name, text, kind",
    [
        *((name, TIDY, Kind.SCRIPT) for name in ("a", "a.sub", "a.dag", "a.py", "Snakefile.job")),
        ("commands.txt", "\n#!/bin/sh\nls", Kind.SCRIPT),
        ("a.job", "ls\n #SBATCH -t 5", Kind.SCRIPT),
        ("a.job", "#OAR -l core=1\nls", Kind.SCRIPT),
        ("a.job", "#$ -cwd\nls", Kind.SCRIPT),
        ("a.R", "#!/usr/bin/env Rscript\n", Kind.SCRIPT),
        ("a.py", '"""Train."""\n#SBATCH -t 5\nimport os', Kind.SCRIPT),
        ("a.py", "#!/usr/bin/env python3\nfrom jobyard import read_samples", Kind.SCRIPT),
        ("a", f"#!/bin/bash\npython <<E\n{WORKFLOW}E", Kind.SCRIPT),
        ("a.sub", f"#!/bin/bash\ncondor_submit <<E\n{SUBMIT}E", Kind.SCRIPT),
        ("a.py", f"#!/usr/bin/env python3\n{WORKFLOW}", Kind.WORKFLOW),
        ("a.py", f'{WORKFLOW}text = """\n#SBATCH -t 5\n"""', Kind.WORKFLOW),
        ("pipeline", WORKFLOW, Kind.WORKFLOW),
        ("workflow.py", "from lab import wf", Kind.WORKFLOW),
        ("Snakefile", "#!/usr/bin/env python\nimport jobyard\ninclude: 'a'", Kind.SNAKEFILE),
        ("qc.rules", "rule all:\n    input: 'a'", Kind.SNAKEFILE),
        ("qc.py", "rule all:\n    input: 'a'", Kind.SNAKEFILE),
        ("a.job", SUBMIT, Kind.SUBMIT),
        ("a.job", "universe=docker\ndocker_image=debian\nQueue 2", Kind.SUBMIT),
        ("a.sub", f"#!/bin/bash\n#$(Process)\n{SUBMIT}", Kind.SUBMIT),
        ("a", f"#!/usr/bin/env condor_submit\n{SUBMIT}", Kind.SUBMIT),
        ("a.txt", "Job A a.sub", Kind.DAG),
        ("a.txt", "#PBS buffer\npython -c 'a = 1; import jobyard'", Kind.LIST),
        ("a.py", "import os", Kind.OTHER),
        ("a.R", "rm(x)", Kind.OTHER),
        ("notes.md", "Write this:\n#SBATCH -t 5", Kind.OTHER),
    ],
)
def test_content_comes_before_the_name(name, text, kind):
    assert kind_of(text, name) is kind


@pytest.mark.parametrize("beside", ["", "workflow.py", "Snakefile"])
def test_a_script_is_one_job_whatever_its_name(project, beside):
    if beside:
        project.write(beside, WORKFLOW if beside == "workflow.py" else "rule a:\n    shell: ':'")
    project.write("train.job", TIDY)
    project.write("results.csv")
    project.write("scratch/old.csv")
    project.run("train.job")
    assert (project / "results.csv").exists() and not (project / "scratch/old.csv").exists()


def test_python_with_directives_runs_only_as_a_job(project):
    project.write("train.py", f"#!{sys.executable}\n#SBATCH -t 5\nprint(1, file=open('ran', 'a'))")
    project.run("train.py", "-n")
    project.run("train.py")
    project.jobyard("why", "train")
    assert project.lines("ran") == ["1"]


@pytest.mark.parametrize(
    "start, message",
    [
        ("", "does not import jobyard"),
        ("#SBATCH -t 5\n", "does not name its interpreter"),
        ("\n#!/usr/bin/env python3\n", "not at the very start"),
        (f"#!/usr/bin/env python3\n#SBATCH -t 5\n{WORKFLOW}", "both a workflow and"),
    ],
)
def test_python_of_no_clear_kind_is_not_executed(project, start, message):
    project.write("train.py", start + "open('ran', 'w')\n")
    assert message in project.run("train.py", expect=2).stderr
    assert not (project / "ran").exists()


@pytest.mark.parametrize("name", ["-", "/dev/stdin"])
@pytest.mark.parametrize("text", [TIDY, SUBMIT, WORKFLOW])
def test_only_a_list_can_be_piped_in(project, name, text):
    assert "Save it in a file" in project.run(name, stdin=text, expect=2).stderr


class TestForeignDirectives:
    @pytest.mark.parametrize(
        "text, message",
        [
            ("#PBS -N a\n#PBS -J 1-3", "s:2: Jobyard does not carry out `#PBS -J 1-3`"),
            ("#PBS -N a -t 1-3", "s:1"),
            ("#PBS -v RATE=1", "s:1"),
            ("#PBS -o out.txt", "s:1"),
            ("#PBS -l nodes=12:ppn=8", "s:1"),
            ("#PBS -l select=1:ncpus=2:ngpus=1", "s:1"),
            ("#$ -hold_jid first", "s:1"),
            ("#$ -pe mpi 16", "s:1"),
            ("#$ -S /usr/bin/python", "s:1"),
            ('#BSUB -J "a[1-3]"', "s:1"),
            ("#BSUB -w done(a)", "s:1"),
            ("#COBALT -n 2", "s:1"),
            ("#SBATCH -t 5\n#PBS -J 1-3", "s:2"),  # sbatch would read it
            ("#PBS -N a\ncd $PBS_O_WORKDIR", "s:2: Jobyard does not set PBS_O_WORKDIR"),
            ("#$ -cwd\nfit -j ${NSLOTS}", "s:2: Jobyard does not set NSLOTS"),
            ("#$ -N a\ncd project", "s:2: .* starts in the home folder"),
        ],
    )
    def test_those_that_change_what_runs_are_refused(self, text, message):
        with pytest.raises(JobyardError, match=message):
            refuse_foreign_directives(text, "s")

    @pytest.mark.parametrize(
        "text, is_ignored",
        [
            ("#PBS -N a -m abe  # mail\n#PBS -l nodes=1:ppn=4,walltime=1:00:00\ncd /data", True),
            ("#$ -cwd -V\n#$ -S /bin/bash\n#$ -l h_rt=0:5:0\ncd a; fit ${NSLOTS:-1}", True),
            ('#BSUB -J a\n#BSUB -W 1:00\n#BSUB -R "rusage[mem=4G]"', True),
            ("#SBATCH -a 1-3\n#$ -t 1-3\necho $SGE_TASK_ID", False),
            ("qsub <<'END'\n#PBS -J 1-3\nEND", False),
        ],
    )
    def test_others_are_comments(self, text, is_ignored, capsys):
        refuse_foreign_directives(text, "s")
        assert ("ignoring" in capsys.readouterr().err) == is_ignored

    @pytest.mark.parametrize("line", ["#PBS -J 1-3", "#DISBATCH PREFIX cd work;"])
    def test_nothing_starts(self, project, line):
        project.write("tasks", f"{line}\ntouch made\n")
        assert "tasks:1: Jobyard does not carry out" in project.run("tasks", expect=2).stderr
        assert not (project / "made").exists()


class TestSeveralFiles:
    @pytest.mark.parametrize("text", [SUBMIT, "#!/bin/sh\necho hi > {}.out", "echo hi > {}.out"])
    def test_those_of_one_kind_all_run(self, project, text):
        for name in "ab":
            project.write(f"{name}.job", text.format(name))
        assert "Ran 2 jobs" in project.run("a.job", "b.job", "./a.job").stdout
        assert project.lines("a.out") == project.lines("b.out") == ["hi"]
        assert "Nothing to do" in project.run("b.job").stdout

    @pytest.mark.parametrize(
        "files",
        [
            "a.sub a.sh", "a.sh list", "list a.sh", "list data", "a.sh data", "a.dag b.dag",
            "a.py b.py", "a.py a.sh", "a.py list", "a.py -", "- list", "list old/list",
        ],
    )  # fmt: skip
    def test_others_are_refused(self, project, files):
        texts = {"a.sub": SUBMIT.format("a"), "a.sh": "ls", "data": "1 2", "list": "ls"}
        texts |= {"old/list": "ls", "a.py": WORKFLOW, "b.py": WORKFLOW}
        for name, text in (texts | dict.fromkeys(["a.dag", "b.dag"], "JOB A a.sub")).items():
            project.write(name, text)
        first, second = files.split()
        assert f"{second}: " in project.run(first, second, stdin="ls", expect=2).stderr
