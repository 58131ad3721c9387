import pytest
from support.faults import Yard


@pytest.fixture
def yard(project):
    return Yard(project)
