from support.shells import works_in_an_allocation


def test_a_shell_is_in_an_allocation(project):
    site = "--on", "htcondor", "-o", "transfer_files=false"
    assert "slot" in works_in_an_allocation(project, site, "echo $_CONDOR_SLOT")
