"""Fixtures for the tests that `tests/clusters/run` starts."""

import os
import subprocess
from pathlib import Path

import pytest
from support.project import Project
from support.sharedfs import SharedProject

from jobyard.testing import BackendDriver

AS_ROOT = Path(__file__).with_name("as-root")

# A plain `pytest` has no testbeds, so these tests are not part of it.
collect_ignore_glob = [] if "JOBYARD_ROOT_PIPES" in os.environ else ["test_*.py"]


def pytest_configure(config):
    config.addinivalue_line("markers", "exclusive: disturbs the whole testbed, so it runs alone")
    config.addinivalue_line("markers", "sharedfs: its project is on the network file system")


@pytest.fixture
def project(request, tmp_path):
    if request.node.get_closest_marker("sharedfs"):
        project = SharedProject(tmp_path.name)
    else:
        project = Project(tmp_path.resolve())
    if account := os.environ.get("SLURM_TESTBED_ACCOUNT"):  # all that a user must configure there
        settings = Path(project.env["XDG_CONFIG_HOME"], "jobyard/jobyard.toml")
        settings.parent.mkdir(parents=True)
        settings.write_text(f'[sites.slurm]\naccount = "{account}"\n')
        project.env["SBATCH_ACCOUNT"] = account  # for the tests' own calls
    yield project
    project.close()
    if "SLURM_CONF" in os.environ:
        cancel_slurm_jobs(project)


def cancel_slurm_jobs(project):
    """The pilots of a killed controller would wait for the next one, and fill the nodes."""
    listed = subprocess.run(["squeue", "-h", "--me", "-o%i %Z"], capture_output=True, text=True)
    jobs = (line.split(" ", 1) for line in listed.stdout.splitlines())
    if left := [job for job, folder in jobs if Path(folder).is_relative_to(project.path)]:
        subprocess.run(["scancel", "--quiet", *left])


@pytest.fixture(autouse=True)
def nodes_are_left_in_service(request):
    """Fail the test that takes a node of Slurm out, and not the later one that waits for it."""
    yield
    if "SLURM_CONF" in os.environ and request.node.get_closest_marker("exclusive"):
        out = subprocess.check_output(["sinfo", "--noheader", "--list-reasons"], text=True)
        assert not out, f"nodes were left out of service:\n{out}"


@pytest.fixture(scope="session")
def as_root():
    """Pass words without spaces to `as_root` of systems/SYSTEM.sh: `as_root("crash", "n1")`."""

    def ask(*words):
        done = subprocess.run([AS_ROOT, *words], capture_output=True, text=True)
        assert done.returncode == 0, f"{' '.join(words)}: {done.stdout}{done.stderr}"
        return done.stdout

    return ask


@pytest.fixture
def driver(make_backend, tmp_path):
    """For the tests of a module that defines `make_backend`."""
    driver = BackendDriver(make_backend, str(tmp_path))
    yield driver
    driver.close()
