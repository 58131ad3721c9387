import pytest
from support.site_runs import SiteFaults, SiteRuns, on


@pytest.fixture
def site():
    return on("oar", poll=5)


class TestRuns(SiteRuns, SiteFaults):
    submit, cancel = "oarsub", "oardel"
