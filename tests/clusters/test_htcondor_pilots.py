"""Pilots on a real HTCondor."""

import pytest
from support.pilot_runs import PilotRuns, with_pilots


class TestRuns(PilotRuns):
    @pytest.fixture
    def site(self):
        return with_pilots("htcondor", pilot_cores=2)
