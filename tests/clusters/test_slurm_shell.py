import subprocess

import pytest
from support.project import until
from support.shells import works_in_an_allocation


@pytest.mark.sharedfs
def test_a_shell_has_an_allocation_of_the_jobs_size_and_gives_it_back(project):
    script = "echo $SLURM_JOB_ID $SLURM_CPUS_PER_TASK; srun echo step </dev/null"
    job, *rest = works_in_an_allocation(project, ("--on", "slurm"), script).split()
    assert rest == ["2", "step"]
    until(lambda: not subprocess.run(["squeue", "-hj", job], capture_output=True).stdout)
