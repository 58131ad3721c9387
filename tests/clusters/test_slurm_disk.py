"""The disk budget on a real Slurm."""

import pytest
from support.disk import pairs, peak
from support.pilot_runs import with_pilots
from support.site_runs import PATIENCE, on


@pytest.mark.parametrize("site", [on("slurm"), with_pilots("slurm")], ids=["direct", "pilots"])
def test_submitted_jobs_keep_to_the_budget(project, site):
    project.workflow(pairs(size=1000))
    project.run(*site, "--disk", 3000, seconds=PATIENCE)
    assert peak(project) <= 3000
