import pytest
from support.site_runs import SiteRuns


@pytest.fixture(params=[["--on", "slurm"], ["--on", "slurm", "-o", "python=none"]])
def site(request):
    return request.param


class TestRuns(SiteRuns):
    pass
