import os

from support.shells import works_in_an_allocation


def site(host):
    config = os.environ["TESTBED_SSH_CONFIG"]
    return "--on", "ssh", "-o", f"ssh_config={config}", "-o", f"hosts={host}"


def test_a_shell_is_on_a_host_that_sees_the_folder(project):
    assert "tb-plain" in works_in_an_allocation(project, site("tb-plain"), "echo $JOBYARD_NODE")
    reply = project.jobyard("shell", "out", *site("tb-isolated"), expect=2)
    assert "do not see this folder" in reply.text
