"""The contract for moving a job's files, when HTCondor carries them."""

import pytest
from support.site_runs import on
from support.transfers import Route, TransferContract


class TestCarried(TransferContract):
    @pytest.fixture
    def route(self):
        return Route(on("htcondor", poll=5))
