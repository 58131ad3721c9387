"""Fixtures for the tests that `tests/clusters/run` starts."""

import fcntl
import os
from pathlib import Path

import pytest

from jobyard.testing import Driver

PIPES = os.environ.get("JOBYARD_ROOT_PIPES")

# A plain `pytest` has no testbeds, so these tests are not part of it.
collect_ignore_glob = [] if PIPES else ["test_*.py"]


def pytest_configure(config):
    config.addinivalue_line("markers", "exclusive: disturbs the whole testbed, so it runs alone")


@pytest.fixture(scope="session")
def as_root():
    """Pass words without spaces to `as_root` of systems/SYSTEM.sh: `as_root("crash", "n1")`."""

    def ask(*words):
        with open(Path(PIPES, "lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            Path(PIPES, "request").write_text(" ".join(words) + "\n")
            status, _, output = Path(PIPES, "reply").read_text().partition("\n")
        assert status == "0", f"{' '.join(words)}: {output}"
        return output

    return ask


@pytest.fixture
def driver(make_backend, tmp_path):
    """For the tests of a module that defines `make_backend`."""
    driver = Driver(make_backend, str(tmp_path))
    yield driver
    driver.close()
