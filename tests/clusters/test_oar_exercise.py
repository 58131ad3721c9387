import pytest
from support.sweeps import Sweeps

NODES = "127.0.0.11", "127.0.0.12"


@pytest.fixture
def site():
    return "--on", "oar", "-o", "poll=3"


class TestSweeps(Sweeps):
    faulty, resources = (NODES[1], NODES[1]), NODES

    @pytest.mark.exclusive
    def test_a_drained_node_is_unreached(self, project, site, as_root):
        as_root("drain", NODES[0], "on")
        try:
            self.check_drained(project, site, NODES[0])
        finally:
            as_root("drain", NODES[0], "off")


def test_a_retry_goes_to_another_node(project, site):
    project.workflow("""
        wf.job("moves", retries=1, shell='echo $JOBYARD_NODE >>nodes; [ $JOBYARD_ATTEMPT = 2 ]')
    """)
    project.run(*site, "--pilots", "off", "-o", "properties=core > 0")
    assert sorted(project.lines("nodes")) == list(NODES)
