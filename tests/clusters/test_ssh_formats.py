"""HTCondor's files on a host that shares no files with us."""

import os

import pytest
from support.htcondor_cases import assert_as_here
from support.site_runs import on


@pytest.mark.parametrize("name", ["named_outputs", "diamond", "one_fails"])
def test_undeclared_files_travel_both_ways(project, name):
    site = on("ssh", ssh_config=os.environ["TESTBED_SSH_CONFIG"], hosts="tb-isolated")
    assert_as_here(name, project, *site)
