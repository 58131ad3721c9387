import pytest
from support.site_runs import SiteRuns


@pytest.fixture(params=[["--on", "drmaa"], ["--on", "cluster", "-o", "preset=gridengine"]])
def site(request):
    return request.param


class TestRuns(SiteRuns):
    pass
