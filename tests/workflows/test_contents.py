"""Content decides at any size, each file is hashed once, and nothing waits for that needlessly."""

import os
import shutil
import signal
import subprocess

import pytest
from support.hashing import LARGE, Hashing, write_sparse
from support.project import until

PIPELINE = f"""
    wf.job("align", input="reads", output="bam",
           shell="echo align >>ran; head -c 2 reads >bam; truncate -s {LARGE} bam")
    wf.job("split", input="bam", output=directory("parts"),
           shell="echo split >>ran; mkdir parts; cp bam parts/one; echo >parts/two")
    wf.job("count", input=["parts", "reads"], output="count", shell="echo count >>ran; echo >count")
"""
ALL = ["align", "split", "count"]


@pytest.fixture
def hashing(project):
    return Hashing(project)


@pytest.fixture
def built(project, hashing):
    write_sparse(project / "reads")
    project.workflow(PIPELINE)
    project.run()
    return project


def mtime(project, name):
    return (project / name).stat().st_mtime_ns


def test_each_file_is_hashed_once_and_a_run_with_nothing_to_do_reads_none(built, hashing):
    assert hashing.take() == ["bam", "count", "one", "reads", "two"]
    assert "Nothing to do" in built.run().text
    assert hashing.take(with_programs=True) == []


def test_a_copy_reruns_nothing_and_its_dry_run_spares_the_run_the_large_files(built, hashing):
    original = built.path.rename(built.path.with_name("original"))
    shutil.copytree(original, built.path, copy_function=shutil.copy)
    hashing.take()
    assert not built.json("run", "-n")["jobs"]
    assert hashing.take() == ["bam", "count", "one", "reads", "two"]
    assert "Nothing to do" in built.run().text
    assert hashing.take() == ["count"]


@pytest.mark.parametrize("size", [LARGE, 129 << 20])
def test_a_change_under_the_same_size_and_time_is_seen_and_a_touch_is_not(project, size):
    write_sparse(reads := project / "reads", size)
    project.workflow(PIPELINE)
    project.run()
    reads.touch()
    assert "Nothing to do" in project.run().text
    before = reads.stat()
    write_sparse(reads, size, "more")
    os.utime(reads, ns=(before.st_atime_ns, before.st_mtime_ns))
    project.run()
    assert project.lines("ran") == ALL * 2


def test_a_link_an_edited_output_and_an_image_are_not_read_again(project, hashing):
    write_sparse(project / "reads")
    write_sparse(project / "tools.sif")
    project.workflow(f"""
        wf.job("link", input="reads", output="alias", shell="ln -s reads alias")
        wf.job("make", output=protected("made"), shell="truncate -s {LARGE} made")
        wf.rule("unwanted", output="{{x}}.never", container="tools.sif", shell="true")
    """)
    project.run("alias", "made")
    assert [name for name in hashing.take() if name != "tools.sif"] == ["made", "reads"]
    (project / "made").chmod(0o644)
    write_sparse(project / "made")
    project.run("alias", "made")
    hashing.take()
    project.run("alias", "made")
    assert hashing.take() == []


def test_other_jobs_go_on_while_a_source_is_hashed_and_its_progress_shows(project, hashing):
    write_sparse(project / "reads")
    project.workflow(PIPELINE + '    wf.job("other", output="other", shell="touch other")')
    hashing.hold("reads")
    run = project.start("-v", "count", "other")
    until(lambda: "done other" in run.text and "Hashing 1 file: 0% of 9M" in run.text)
    assert project.lines("ran") == []
    hashing.release("reads")
    run.finish()
    assert project.lines("ran") == ALL


def test_other_jobs_go_on_while_a_source_with_a_new_stamp_is_hashed_again(project, hashing):
    write_sparse(project / "reads")
    project.workflow("""
        wait = "until [ -e {} ]; do sleep 0.02; done; ".format
        wf.job("mode", input="reads", output="a", shell=f"touch a; {wait('go')}chmod 400 reads")
        wf.job("other", output="b", shell=wait("more") + "touch b")
    """)
    run = project.start("-v", "-j", 2, "a", "b")
    until((project / "a").exists)
    hashing.take()
    hashing.hold("reads")
    project.write("go")
    hashing.await_start("reads")
    project.write("more")
    until(lambda: "done other" in run.text)
    hashing.release("reads")
    run.finish()
    assert len(project.history()) == 2 and hashing.take() == ["reads"]


def test_an_interrupt_does_not_wait_for_the_hashing_of_a_source(project, hashing):
    write_sparse(project / "reads")
    project.workflow(PIPELINE)
    hashing.hold("reads")
    run = project.start()
    until(lambda: "Hashing" in run.text)
    run.signal(signal.SIGINT)
    run.finish(130)


def test_jobs_that_a_pipe_connects_wait_together_for_a_source(project):
    write_sparse(project / "reads")
    project.workflow("""
        from jobyard import pipe
        wf.job("head", output=pipe("stream"), shell="echo head >stream")
        wf.job("tail", input=["stream", "reads"], output="out", shell="cat stream >out")
    """)
    project.run("-j", 2)
    assert project.read("out") == "head\n"


@pytest.fixture
def hashing_bam(project, hashing):
    """A run on one core, whose worker is in the middle of hashing the first job's output."""
    project.write("reads", "text")
    other = '    wf.job("other", output="other", shell="touch other", priority=-1)'
    project.workflow(PIPELINE + other)
    hashing.hold("bam")
    run = project.start("-v", "-j", 1, "count", "other")
    hashing.await_start("bam")
    return run


def test_a_worker_goes_on_with_other_jobs_while_it_hashes(project, hashing, hashing_bam):
    until(lambda: project.states()["other"] == "done")
    assert "being hashed" in project.jobs()["align"]["reason"]
    hashing.release("bam")
    hashing_bam.finish()
    assert project.lines("ran") == ALL and "bam" in (names := hashing.take())
    assert names.count("bam") == 1


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "evicted"])
def test_a_job_outlasts_the_end_of_the_worker_that_hashes_it(project, hashing, hashing_bam, number):
    (worker,) = project.workers()
    worker.send_signal(number)
    until(lambda: "Hashing" in hashing_bam.text and "done other" in hashing_bam.text)
    hashing.release("bam")
    hashing_bam.finish()
    project.run("--force", "align", "count")  # its digest is of its contents after all
    assert project.lines("ran") == [*ALL, "align"]


@pytest.mark.parametrize("is_cut", [False, True], ids=["whole", "cut"])
def test_a_power_cut_while_hashing_costs_only_a_cut_file(project, hashing, hashing_bam, is_cut):
    hashing_bam.kill()
    project.kill_processes()
    until(lambda: not project.processes())
    if is_cut:
        os.truncate(project / "bam", 1)
    else:
        assert project.states()["align"] == "done"  # and `status` does not wait for the hashing
    hashing.release("bam")
    project.run("--output-wait", 0, "--retries", 1, "count")
    assert project.lines("ran") == ["align"] * is_cut + ALL
    assert (project / "parts/one").stat().st_size == LARGE


def test_an_output_that_is_rebuilt_the_same_keeps_its_time(built, hashing):
    before = mtime(built, "bam")
    write_sparse(built / "reads", text="tent")
    hashing.take()
    built.run()
    assert built.lines("ran") == [*ALL, "align", "count"] and mtime(built, "bam") == before
    assert hashing.take() == ["bam", "count", "reads"]
    assert "Nothing to do" in built.run().text and hashing.take() == []


def test_the_old_time_outlasts_a_failed_attempt(built):
    before = mtime(built, "bam")
    built.workflow(PIPELINE.replace("echo align", "test -e go; echo align"))
    built.run(expect=1)
    built.write("go")
    built.run()
    assert built.lines("ran") == [*ALL, "align"] and mtime(built, "bam") == before


def test_an_index_a_flag_and_what_a_link_leads_to_keep_no_old_time(project):
    project.write("ref.fa", "ACGT")
    project.write("raw", "text")
    project.workflow("""
        wf.job("index", input="ref.fa", output=["ref.fa.fai", "flag", "soft", "hard"],
               shell="wc -c <ref.fa >ref.fa.fai; touch flag; ln -s raw soft; ln raw hard")
    """)
    project.run()
    project.write("ref.fa", "ACGA")
    subprocess.run(["touch", "raw"], cwd=project.path, check=True)
    raw = mtime(project, "raw")
    project.run()
    assert min(mtime(project, "ref.fa.fai"), mtime(project, "flag")) > mtime(project, "ref.fa")
    assert mtime(project, "raw") == raw
