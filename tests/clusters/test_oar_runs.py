import pytest
from support.site_runs import SiteRuns


@pytest.fixture(params=[["--on", "oar"]])
def site(request):
    return request.param


class TestRuns(SiteRuns):
    pass
