import pytest
from support.site_runs import SiteRuns, on

SITES = {
    "drmaa": on("drmaa"),
    "preset": on("cluster", preset="gridengine"),
    "synchronous": on(
        "cluster",
        synchronous="true",
        submit="qsub -sync y -j y -o /dev/null -N {name} {flags} {script}",
        cancel="qdel {name}",
    ),
}


class TestRuns(SiteRuns):
    @pytest.fixture(params=SITES)
    def site(self, request):
        return SITES[request.param]
