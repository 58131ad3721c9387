import os

import pytest
from support.site_runs import SiteRuns


@pytest.fixture(
    params=[
        [
            "--on",
            "ssh",
            "-o",
            f"ssh_config={os.environ['TESTBED_SSH_CONFIG']}",
            "-o",
            "hosts=tb-plain",
        ],
        [
            "--on",
            "ssh",
            "-o",
            f"ssh_config={os.environ['TESTBED_SSH_CONFIG']}",
            "-o",
            "hosts=tb-isolated",
        ],
    ]
)
def site(request):
    return request.param


class TestRuns(SiteRuns):
    pass
