"""The contract for moving a job's files, to and from SSH hosts that share none."""

import os

import pytest
from support.site_runs import on
from support.transfers import CopyContract, Route, without_scheduler

CONFIG = os.environ["TESTBED_SSH_CONFIG"]


class TestCopies(CopyContract):
    @pytest.fixture(params=["pool", "login node"])
    def route(self, request, tmp_path):
        options = {"ssh_config": CONFIG}
        if request.param == "pool":
            options |= {"hosts": "tb-plain", "transfer_files": "true", "work_folder": tmp_path}
            return Route(on("ssh", **options))
        options |= {"host": "tb-plain", "shared_files": "false", "remote_folder": tmp_path / "far"}
        return Route(without_scheduler(**options))
