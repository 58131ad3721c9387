"""Large outputs are hashed once, by their worker if it can, and hold up nothing else."""

import pytest
from support.hashing import LARGE, Hashing, write_sparse
from support.project import until
from support.site_runs import on

WORKFLOW = f"""
    wf.job("align", input="reads", output="bam", shell="echo align >>ran; truncate -s {LARGE} bam")
    wf.job("index", input="bam", output="bai", shell="echo index >>ran; echo >bai")
    wf.job("first", output="first", shell="until [ -e go ]; do sleep 0.02; done; touch first")
    wf.job("second", input="first", output="second", shell="touch second")
"""


@pytest.mark.parametrize("options", [{}, {"python": "none"}], ids=["worker", "sh"])
def test_the_run_goes_on_while_an_output_is_hashed(project, queue, options):
    hashing, site = Hashing(project), (*on("fake", **options), "bai", "second")
    write_sparse(project / "reads")
    project.workflow(WORKFLOW)
    hashing.hold("bam")
    run = project.start("-v", *site)
    hashing.await_start("bam")
    project.write("go")
    until(lambda: "done second" in run.text)
    assert project.lines("ran") == ["align"]
    hashing.release("bam")
    run.finish()
    assert hashing.take() == ["bai", "bam", "reads"]
    before = (project / "bam").stat().st_mtime_ns
    project.run(*site, "--force", "align")
    assert project.lines("ran") == ["align", "index", "align"]
    assert (project / "bam").stat().st_mtime_ns == before


def test_submit_all_hands_over_the_readers_of_a_large_source(project, site):
    write_sparse(project / "reads")
    project.workflow(WORKFLOW)
    project.run(*site, "bai", "--submit-all")
    until(lambda: project.states() == {"align": "done", "index": "done"})
    project.run(*site, "bai")
    assert project.lines("ran") == ["align", "index"]


def test_large_files_that_go_through_storage_are_known_by_their_contents(project, queue, tmp_path):
    site = on("fake", storage=f"file://{tmp_path}/bucket")
    write_sparse(project / "reads")
    project.workflow("""wf.job("copy", input="reads", output="bam", shell="cp reads bam")""")
    hashing = Hashing(project)
    project.run(*site)
    assert hashing.take().count("bam") == 1  # on the node; each download is checked as `object`
    for name in "reads", "bam":
        (project / name).touch()
    assert "Nothing to do" in project.run(*site).text
