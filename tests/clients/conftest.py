import pytest
from support.gates import Gates


@pytest.fixture
def gates(project):
    return Gates(project)
