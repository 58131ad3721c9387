import pytest
from support.site_runs import SiteRuns, on


class TestRuns(SiteRuns):
    @pytest.fixture(params=[on("drmaa"), on("cluster", preset="gridengine")], ids=lambda a: a[1])
    def site(self, request):
        return request.param
