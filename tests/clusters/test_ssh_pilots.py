"""Pilots on a real SSH host."""

import os

import pytest
from support.pilot_runs import PilotRuns, with_pilots


class TestRuns(PilotRuns):
    @pytest.fixture(params=["false", "true"], ids=["shared", "sandboxed"])
    def site(self, request, tmp_path):
        return with_pilots(
            "ssh",
            hosts="tb-plain",
            ssh_config=os.environ["TESTBED_SSH_CONFIG"],
            work_folder=tmp_path / "pool",
            transfer_files=request.param,
        )
