"""What a job really ran, on a real Slurm whose nodes cache what they have read."""

import pytest
from support.edits import edits_never_reach_the_record
from support.site_runs import on


@pytest.mark.sharedfs
def test_edits_in_mid_run(project):
    edits_never_reach_the_record(project, *on("slurm", poll=3))
