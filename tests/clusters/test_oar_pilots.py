"""Pilots on a real OAR."""

import pytest
from support.pilot_runs import PilotRuns, with_pilots


class TestRuns(PilotRuns):
    @pytest.fixture
    def site(self):
        return with_pilots("oar", pilot_cores=2)
