"""What Slurm is asked for, when jobs share an allocation."""

import pytest
from support.site_runs import PATIENCE, on

pytestmark = pytest.mark.sharedfs


def test_a_group_sums_parallel_members_and_times_along_a_chain(project):
    project.workflow("""
        ASKED = "squeue -hj $SLURM_JOB_ID -o '%C %m %l' >{output}"
        wf.rule("a", output="a/{n}", group="g", memory="100M", time="2m", shell=ASKED)
        wf.rule("b", input=["a/1", "a/2"], output="b", group="g", memory="150M", time="3m",
                shell=ASKED)
    """)
    project.run("--on", "slurm", "-o", "poll=3", seconds=PATIENCE)  # pilots are left on
    assert project.read("a/1") == project.read("b") == "2 200M 5:00\n"


def test_a_pipeline_that_fits_no_node_is_refused_with_the_sum(project):
    project.workflow("""
        wf.rule("w", output=pipe("s"), cores=600, shell="true")
        wf.job("r", input="s", cores=400, shell="true")
    """)
    text = project.run(*on("slurm"), expect=2).text
    assert "600 for w + 400 for r = 1000 cores, but the largest node of slurm has" in text
