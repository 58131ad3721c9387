"""Jobyard is upgraded in the middle of a run, while a job runs under the release's worker."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest
from support.hashing import write_sparse
from support.project import until

RELEASE = "3080e3a"
ON_WORKERS = "--on", "workers", "-o", "listen=127.0.0.1"


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The command that runs the release, whose workers inherit its source."""
    try:
        command = ["git", "archive", RELEASE, "src"]
        archive = subprocess.check_output(command, cwd=Path(__file__).parents[2])
    except (OSError, subprocess.CalledProcessError):
        assert not os.environ.get("JOBYARD_TEST_ALL"), f"git cannot find {RELEASE}"
        pytest.skip(f"needs git, and a history that holds {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    python = ["env", "-u", "PYTHONDONTWRITEBYTECODE", f"PYTHONPATH={folder}/src", sys.executable]
    (folder / "src/jobyard/is_the_release.py").touch()
    subprocess.run([*python, "-Pc", "import jobyard.is_the_release"], check=True)
    return [*python, "-P", "-m", "jobyard"]


@pytest.fixture
def start_old(project, release):
    def start(*arguments, **options):
        current, project.command = project.command, release
        started = project.start(*arguments, **options)
        project.command = current
        return started

    ran, go = project / "ran", project / "go"
    project.write("in", "text\n")
    project.workflow(f"""
        wf.job("before", input="in", output="a", shell="echo before >>{ran}; cp in a")
        wf.job("during", input="a", output="b",
               shell="test -e $PYTHONPATH/jobyard/is_the_release.py; echo during >>{ran}; "
                     "until [ -e {go} ]; do sleep 0.02; done; cp a b")
        wf.job("after", input=["in", "b"], output="c", shell="echo after >>{ran}; cat in b >c")
    """)
    return start


def upgrade_and_finish(project, old_run, *options, meanwhile=lambda: None):
    until(lambda: "during" in project.lines("ran"))
    old_run.kill()
    new_run = project.start(*options)
    until(lambda: (project.json("status")["controller"] or {}).get("pid") == new_run.pid)
    project.write("go")
    meanwhile()
    new_run.finish()
    project.run(*options)
    assert project.lines("ran") == ["before", "during", "after"]
    assert project.read("c") == "text\ntext\n"
    assert [attempt["cause"] for attempt in project.history()] == ["success"] * 3


def test_a_local_job_goes_on_under_its_old_worker(project, start_old):
    upgrade_and_finish(project, start_old())


@pytest.mark.parametrize("is_sandboxed", [False, True], ids=["shared", "sandboxed"])
def test_an_old_pilot_ends_its_job_and_leaves(project, start_old, tmp_path, is_sandboxed):
    old_run = start_old(*ON_WORKERS)
    until((contact := project / ".jobyard/contact.json").exists)
    where = ()
    if is_sandboxed:
        (elsewhere := tmp_path / "elsewhere").mkdir()
        where = "-C", elsewhere, "--contact", shutil.copy(contact, elsewhere)
    old_pilot = start_old(*where, "-j", 1, command="worker")

    def replace_it():
        old_pilot.finish()
        project.start("-j", 1, command="worker")

    upgrade_and_finish(project, old_run, *ON_WORKERS, meanwhile=replace_it)


def test_a_function_stays_finished_and_still_runs_as_the_release_stored_it(project, release):
    project.workflow("""
        import random
        from random import gauss
        random.seed(1)
        own = random.Random(2)
        wf.job("draw")(lambda job: print(gauss(0, 1), own.random()))
    """)
    current, project.command = project.command, release
    project.run()
    project.command = current
    assert "Nothing to do" in project.run().text
    (stored,) = (project / ".jobyard/functions").iterdir()
    call = f"from jobyard.worker.call import run_call; run_call('{stored}', {pickle.dumps(None)})"
    drawn = subprocess.check_output([sys.executable, "-c", call], text=True).split()
    assert drawn == [str(Random(1).gauss(0, 1)), str(Random(2).random())]


def test_a_submit_files_jobs_stay_finished_and_their_image_counts_from_then_on(project, release):
    text = (
        "shell = echo $$(Machine:here) >> runs\ncheckpoint_exit_code = 85\nstream_output = true\n"
        "when_to_transfer_output = ON_EXIT_OR_EVICT\nshould_transfer_files = NO\nqueue\n"
        "container_image = docker://a\ncron_hour = 3\nqueue\n"
    )
    project.write("job.sub", text)
    current, project.command = project.command, release
    project.run("job.sub")
    project.command = current
    assert "Nothing to do" in project.run("job.sub").text
    assert project.lines("runs") == ["here", "here"]
    project.write(
        "job.sub", "container_image = docker://b\n" + text.replace("a\ncron_hour = 3", "c")
    )
    planned = project.json("run", "job.sub", "-n")["jobs"]
    reasons = {job["id"]: job["reason"] for job in planned}
    assert "container was added" in reasons["job[0]"] and "container changed" in reasons["job[1]"]


HUGE = 129 << 20  # the release knew such a file by its size and time


def run_release(project, release, *arguments, **options):
    current, project.command = project.command, release
    project.run(*arguments, **options)
    project.command = current


def test_files_keep_their_digests_until_their_contents_change(project, release):
    write_sparse(project / "reads", HUGE)
    project.write("small", "text")
    project.workflow(f"""
        def job(name, needs, output, command, **more):
            shell = f"echo {{name}} >>ran; {{command}}"
            return wf.job(name, input=needs, output=output, shell=shell, **more)
        job("align", ["reads", "small"], "bam", "truncate -s {HUGE} bam")
        job("split", "bam", directory("parts"), "mkdir parts; cp bam small parts")
        job("draft", "small", temp("draft"), "cp small draft")
        job("left", ["draft", "parts"], "left", "cp draft left")
        job("right", "draft", "right", "cp draft right")
        job("last", [], "last", "echo >last", after="right")
    """)
    run_release(project, release, *(targets := ("left", "last")))
    (project / "ran").unlink()
    assert "Nothing to do" in project.run(*targets).text
    original = project.path.rename(project.path.with_name("original"))
    subprocess.run(["cp", "-r", original, project.path], check=True)
    assert "Nothing to do" in project.run(*targets).text
    project.run(*targets, "--force", "align", "--force", "right")
    assert sorted(project.lines("ran")) == ["align", "draft", "right"]

    (project / "ran").unlink()
    before = (project / "reads").stat()
    write_sparse(project / "reads", HUGE, "more")
    os.utime(project / "reads", ns=(before.st_atime_ns, before.st_mtime_ns))
    project.run(*targets)
    assert project.lines("ran") == ["align"]


def test_a_job_resumes_from_the_checkpoint_that_it_left_under_the_release(project, release):
    write_sparse(project / "reads", HUGE)
    project.workflow("""
        wf.job("prepare", input="reads", output="data", shell="head -c 4 reads >data")
        wf.job("fit", input=["data", "reads"], output="model", checkpoint=True,
               shell="test -e go || echo saved >{checkpoint}/state; test -e go; "
                     "cp {checkpoint}/state model")
    """)
    run_release(project, release, expect=1)
    project.write("go")
    project.run()
    assert project.read("model") == "saved\n"


def test_a_result_that_was_made_in_an_image_file_stays_finished(project, release):
    project.write("tools.sif", "image")
    project.workflow('wf.job("only", output="out", container="tools.sif", shell="touch out")')
    project.write("out")
    run_release(project, release, "--touch")
    assert not project.json("run", "-n")["jobs"]
    project.write("tools.sif", "other")
    assert "container changed" in project.jobyard("why", "only").stdout


def test_links_and_folders_that_hold_outputs_rerun_nothing(project, release):
    project.write("run1/a", "1")
    project.write("data/own", "2")
    (project / "data/batch").symlink_to("../run1")
    (project / "latest").symlink_to("results")
    project.workflow("""
        def step(name, source, output, command="echo x > {output}", **more):
            wf.job(name, input=source, output=output, shell=f"echo {name} >>ran; {command}", **more)
        step("scratch", [], temp("results/scratch"))
        step("table", "results/scratch", "results/table")
        step("linked", "data", directory("linked"), "mkdir linked; ln -s ../run1 linked")
        step("by_link", ["latest/table", "linked"], "by_link")
        step("summary", "results", "results/summary")
    """)
    current, project.command = project.command, release
    project.run("results/table")
    project.run()
    project.run()  # the summary has found itself in its folder
    project.command, before = current, project.lines("ran")
    for _ in range(2):
        assert project.run().text.startswith("Nothing to do")
    project.write("run1/a", "3")
    project.write("results/notes")
    project.run()
    assert {"linked", "summary"} <= set(project.lines("ran")[len(before) :])


def test_scripts_and_programs_are_taken_as_they_are_and_count_from_then_on(project, release):
    project.write("a.py", "import b")
    project.write("b.py")
    project.workflow("wf.job('a', output='out', shell='python3 -B a.py > out')")
    run_release(project, release)
    project.write("b.py", "X = 1")
    assert "Nothing to do" in project.run().text
    project.write("b.py", "X = 22")
    assert [job["reason"] for job in project.json("run", "-n")["jobs"]] == ["b.py changed"]


def test_what_the_release_adopted_or_mixed_is_not_asked_about(project, release):
    for name in "a.fq", "b.fq", "notes":
        project.write(name)
    project.workflow("""
        wf.job("notes", output="notes", shell="touch notes")
        wf.rule("align", input="{s}.fq", output="{s}.bam", params={"k": wf.config["k"]},
                shell="echo {params.k} > {output}")
        wf.rule("joint", input=["a.bam", "b.bam"], output="joint", shell="cat {input} > joint")
    """)
    current, project.command = project.command, release
    project.run("--set=k=19")
    (project / "a.fq").unlink()
    project.run("--set=k=15")
    project.command = current
    for _ in range(2):
        assert "Nothing to do" in project.run("--set=k=15").text
    assert "cannot be made without a.fq" in project.run("--set=k=11", expect=2).text
