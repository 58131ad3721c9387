"""`jobyard shell`."""

import contextlib
import os
import pty
import shutil
import subprocess

import pytest
from support.project import JOBYARD, until
from support.snakefiles import forked

FAILING = """
wf.rule("fit", input="data", output="out/{s}", cores=2, env={"MODE": "it's {raw}"},
        shell="test {wildcards.s} = a -o -e mended; echo $MODE $JOBYARD_CORES >{output}")
wf.target("out/a", "out/b")
"""


def inside(project, job, script, **options):
    return project.jobyard("shell", job, "--", "sh", "-c", script, **options)


def test_a_failed_job_can_be_tried_by_hand_in_its_own_variables(project):
    project.write("data")
    project.workflow(FAILING)
    assert "stands for 2 jobs" in inside(project, "fit", "true", expect=2).text
    project.run("-k", "-j2", expect=1)
    reply = inside(project, "fit", 'echo "$JOBYARD_JOB $MODE $OMP_NUM_THREADS"; exit 7', expect=7)
    assert reply.text == "fit[s=b] it's {raw} 2\n"
    project.jobyard("shell", "out/b", "--", "run-job", expect=1)
    reply = project.jobyard("shell", "out/b", stdin="touch mended\ncd /\nrun-job\n")
    assert "test b = a" in reply.stderr and project.read("out/b") == "it's {raw} 2\n"
    assert project.states()["fit[s=b]"] == "failed" and len(project.history()) == 2
    assert not os.listdir(project / ".jobyard/shells")


def test_on_a_terminal_the_up_arrow_recalls_the_command_and_ctrl_c_does_not_end_it(project):
    project.workflow('wf.rule("work", output="out", shell="echo $((6 * 7)) >{output}")')
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    words = ["setsid", "--ctty", "--wait", *JOBYARD, "shell", "out"]
    shell, seen = subprocess.Popen(words, cwd=project.path, env=project.env, **streams), bytearray()

    def prompts():
        with contextlib.suppress(BlockingIOError):
            seen.extend(os.read(ours, 4096))
        return seen.count(b"(work) project")

    try:
        for number, keys in enumerate([b"\x03", b"\x1b[A\r", b"exit 3\r"], 1):
            until(lambda: prompts() >= number)  # noqa: B023
            os.write(ours, keys)
        assert shell.wait(60) == 3 and project.read("out") == "42\n"
    finally:
        shell.kill()
        os.close(ours)
        os.close(theirs)


@pytest.mark.parametrize("software", ["", ", env={'A': '1'}"])
def test_a_function_runs_with_its_parameters(project, software):
    project.workflow(f"""
        @wf.rule("fit", input="absent", output="deep/out", params={{"k": 5}}{software})
        def fit(job):
            job.output[0].write_text(str(job.params.k))
        wf.rule("first", output="absent", shell="touch absent")
    """)
    assert "Missing inputs: absent" in project.jobyard("shell", "fit", "--", "run-job").text
    assert project.read("deep/out") == "5"


def test_a_batch_script_has_its_folder_and_its_task(project):
    project.write("sub/keep")
    script = "#!/bin/bash\n#SBATCH --array=1-2 --chdir=sub\necho task $SLURM_ARRAY_TASK_ID $1\n"
    project.write("job.sh", script)
    project.run("job.sh", "--", "it's")
    second = list(project.jobs())[1]
    assert inside(project, second, "basename $PWD; run-job").stdout == "sub\ntask 2 it's\n"


def test_a_submit_file_has_its_sandbox_and_its_results_are_left_alone(project):
    project.write("in.txt", "text\n")
    project.write("tool", '#!/bin/sh\necho "$1 $COLOUR"; cat\n')
    (project / "tool").chmod(0o755)
    project.write(
        "job.sub",
        "executable = tool\narguments = one\nenvironment = COLOUR=red\ninput = in.txt\n"
        "output = said\nshould_transfer_files = YES\nqueue\n",
    )
    project.run("job.sub")
    [job] = project.jobs()
    reply = project.jobyard("shell", job, stdin="ls; run-job; touch litter\n")
    assert reply.stdout == "in.txt\ntool\none red\ntext\n"
    assert project.read("said") == "one red\ntext\n" and not (project / "litter").exists()


def test_a_site_that_has_no_shells_is_refused(project):
    project.workflow('wf.rule("work", output="out", shell="touch out")')
    project.write("jobyard.toml", '[sites.grid]\nbackend = "drmaa"\n')
    assert "cannot open a shell" in project.jobyard("shell", "out", "--on", "grid", expect=2).text


def test_a_snakefiles_job_has_its_workdir_and_modules_and_provenance_names_them(project):
    if not shutil.which("modulecmd"):
        pytest.skip("modulecmd is not installed")
    project.write("modules/tool/2", "#%Module\nsetenv TOOL two\n")
    project.write("init.sh", 'module() { eval "$(modulecmd bash "$@")"; }\n')
    project.env |= {"MODULEPATH": str(project / "modules"), "BASH_ENV": str(project / "init.sh")}
    project.write(
        "Snakefile",
        """
workdir: "sub"
rule work:
    input: "plain"
    output: "out"
    params: k=config["k"]
    envmodules: "tool/2"
    shell: "echo {params.k} $TOOL '{{x}}' >{output}"
rule plain:
    output: "plain"
    shell: "touch {output}"
""",
    )

    def jobyard(*words):
        reply = forked("jobyard", str(project.path), *words, env=project.env)
        assert reply.status == 0, reply.text
        return reply.stdout

    jobyard("run", "--set", "k=19", "--snakemake=--sdm env-modules")
    said = " ".join(jobyard("provenance", "sub/out").split())
    assert all(part in said for part in ("modules tool/2", "parameters k=19", "config k=19"))
    assert "files Snakefile (" in said and "made by 2 jobs" in said
    script = "basename $PWD; echo $TOOL; run-job"
    assert jobyard("shell", "work", "--set", "k=7", "--", "sh", "-c", script) == "sub\ntwo\n"
    assert project.read("sub/out") == "7 two {x}\n"
