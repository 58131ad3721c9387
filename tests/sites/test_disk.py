"""The disk budget on a batch site."""

import pytest
from support.disk import pairs, peak
from support.pilot_runs import with_pilots
from support.site_runs import on


@pytest.mark.parametrize("site", [on("fake"), with_pilots("fake")], ids=["direct", "pilots"])
def test_submitted_jobs_keep_to_the_budget(project, queue, site):
    project.workflow(pairs(size=1000))
    project.run(*site, "--disk", "1G", "--submit-all", expect=2)
    project.run(*site, "--disk", 3000)
    assert peak(project) <= 3000


def test_a_group_that_does_not_fit_goes_in_parts(project, site):
    project.workflow(pairs(size=1000).replace("shell=", "group='all', shell="))
    project.run(*site, "--disk", 3000)
    assert peak(project) <= 3000 and len(project.lines("fake-submit.calls")) == 2
