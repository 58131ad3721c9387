"""Buffers of jobs that have an allocation each, when the controller or its store is lost."""

import pytest
from support.pools import COPY, Pool
from support.project import until
from support.site_runs import wrap


@pytest.mark.parametrize("failures", [1, 2])
def test_results_that_wait_in_a_buffer_outlive_the_store(project, site, failures):
    pool = Pool(project, commands={"start_stage_out": f"test -e mended; {COPY}"})
    project.workflow('wf.job("a", output="out", scratch="1M", shell="echo a >>ran; >{output}")')
    for _ in range(failures):
        project.jobyard("release", "a", expect=None)
        assert "stage out failed" in project.run(*site, expect=1).text
    for path in project.path.glob(".jobyard/state.db*"):
        path.unlink()
    project.run(*site, expect=None)
    project.write("mended")
    project.jobyard("release", "a", expect=None)
    project.run(*site)
    assert (project / "out").exists() and project.lines("ran") == ["a"]
    until(pool.is_empty)


def test_the_buffer_of_a_job_that_was_never_submitted_makes_room_for_its_next(project, site):
    pool = Pool(project, capacity="1M")
    project.workflow('wf.job("a", output="out", scratch="1M", shell=">{output}")')
    wrap(project, "fake-submit", 'if mkdir "$here/tried"; then sleep 60; else real "$@"; fi')
    run = project.start(*site)
    until((project / "tried").exists)
    run.kill()
    assert pool.states() == {"a": "running"}
    project.run(*site, seconds=60)
    until(pool.is_empty)


def test_a_lost_store_reruns_no_job_whose_staged_file_was_deleted(project, queue):
    """The copies of such receipts, which list the outputs, are older than the pilot's folder."""
    Pool(project)
    project.workflow("""
        wf.rule("a", output="a", scratch="1M", local=True, shell=">{output}")
        wf.rule("b", input="a", output=temp("b"), scratch="1M", on_exit={9: "hold"},
                shell="echo b >>ran; >{output}")
        wf.job("c", input="b", output="c", shell=">{output}")
    """)
    for _ in range(2):
        project.run("--on", "fake", "--pilots", 1, "--output-wait", "1s")
        (project / ".jobyard/state.db").unlink()
    assert project.lines("ran") == ["b"]
