import os

import pytest
from support.site_runs import SiteRuns, on


class TestRuns(SiteRuns):
    @pytest.fixture(params=["tb-plain,tb-noisy,tb-jumped", "tb-isolated"])
    def site(self, request):
        return on("ssh", ssh_config=os.environ["TESTBED_SSH_CONFIG"], hosts=request.param)
