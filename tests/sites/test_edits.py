"""What a job really ran, where its node works on copies."""

from support.edits import edits_never_reach_the_record
from support.site_runs import on


def test_edits_in_mid_run_on_a_site_that_shares_no_files(project, queue, tmp_path):
    edits_never_reach_the_record(project, *on("fake", storage=f"file://{tmp_path}/bucket"))
