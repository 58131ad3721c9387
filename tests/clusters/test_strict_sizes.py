"""Measured memory, shared GPUs and the cache, on a Slurm that enforces 512M a core."""

import shutil
import sys

import pytest
from support.site_runs import PATIENCE, causes, on

pytestmark = pytest.mark.sharedfs


def test_a_job_that_outgrows_the_default_is_repeated_and_later_ones_fit_at_once(project):
    project.workflow(f"""
        hog = '''{sys.executable} -c "x = b'x' * (600 << 20)"; touch {{output}}'''
        wf.rule("hog", output="{{n}}.out", shell=hog)
    """)
    project.run("first.out", *on("slurm"), seconds=PATIENCE)
    assert causes(project, "first.out") == ["out_of_memory", "success"]
    assert "twice the 5" in project.jobyard("why", "first.out").stdout
    project.run("second.out", "--on", "slurm", seconds=PATIENCE)
    assert causes(project, "second.out") == ["success"]
    assert 600 << 20 < project.history("second.out")[0]["memory"] <= 1024 << 20


def test_four_jobs_share_a_pilots_gpu(project):
    project.workflow(f"""
        wf.rule("infer", output="{{n}}.out", gpus=0.25, shell='''
            echo $SLURM_JOB_ID $CUDA_VISIBLE_DEVICES > {{output}}
            touch {project / "seen"}.{{wildcards.n}}
            until [ $(ls {project / "seen"}.* | wc -l) = 4 ]; do sleep 0.2; done''')
    """)
    targets = [f"{n}.out" for n in range(4)]
    project.run(*targets, "--on", "slurm", "-o", "partition=gpu", seconds=PATIENCE)
    (place,) = {project.read(name) for name in targets}
    assert len(place.split()) == 2 and "," not in place


def test_the_cache_takes_a_nodes_result_through_the_network_file_system(project):
    project.workflow("""
        wf.job("a", output=directory("a"), shell="mkdir a; echo $SLURM_JOB_ID > a/id", cache=True)
    """)
    flags = *on("slurm"), "--cache", "cache"
    project.run(*flags, seconds=PATIENCE)
    made = project.read("a/id")
    shutil.rmtree(project.path / "a")
    assert "from the cache" in project.run(*flags, seconds=PATIENCE).text
    assert project.read("a/id") == made
