import pytest
from support.site_runs import SiteFaults, SiteRuns, on


@pytest.fixture(params=[{}, {"transfer_files": "false"}], ids=["carried", "shared"])
def site(request):
    return on("htcondor", poll=5, **request.param)


class TestRuns(SiteRuns, SiteFaults):
    submit, cancel = "condor_submit", "condor_rm"


class TestCarriedToABareNode(SiteRuns):
    @pytest.fixture
    def site(self):
        return on("htcondor", python="none")
