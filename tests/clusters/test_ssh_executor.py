"""`Executor` on a real SSH host that is sent all its files."""

import os

import pytest
from support.scripts import ExecutorRuns


class TestRuns(ExecutorRuns):
    @pytest.fixture(
        params=[{"pilots": "off"}, {"pilots": 1}, {"pilots": "off", "python": "none"}],
        ids=["worker", "pilot", "without Jobyard"],
    )
    def options(self, request, tmp_path):
        host = {"hosts": "tb-plain", "ssh_config": os.environ["TESTBED_SSH_CONFIG"]}
        copies = {"work_folder": str(tmp_path / "pool"), "transfer_files": True}
        return {
            "on": "ssh",
            "site_options": {"listen": "127.0.0.1"} | host | copies | request.param,
        }
