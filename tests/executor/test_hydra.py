"""The launcher passes the tests that Hydra has for launchers."""

import pytest
from hydra.test_utils import launcher_common_tests as common
from support.scripts import python

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def in_project(project, monkeypatch):
    """Some of Hydra's tests launch from this process, and others from the current folder."""
    monkeypatch.chdir(project.path)
    for name in "XDG_CONFIG_HOME", "XDG_STATE_HOME":
        monkeypatch.setenv(name, project.env[name])


def test_a_failure_is_the_jobs_and_the_applications(project):
    application = """
import hydra

@hydra.main(version_base=None)
def train(config):
    open(f"tried-{config.rate}", "a").write(str(1 / config.rate))

train()
"""
    project.write("train.py", application)
    launcher = "hydra/launcher=jobyard", "hydra.launcher.retries=1", "+hydra.launcher.backoff=0"
    reply = python(project, "train.py", "--multirun", "+rate=0,2", *launcher, expect=1)
    assert "ZeroDivisionError" in reply.stderr and project.read("tried-2") == "0.5"
    assert sorted(project.states().values()) == ["done", "failed"]
    assert len(project.history()) == 3


@pytest.mark.soak
@pytest.mark.parametrize("launcher_name, overrides", [("jobyard", [])])
class TestLauncher(common.LauncherTestSuite):
    pass


@pytest.mark.soak
@pytest.mark.parametrize(
    "launcher_name, overrides", [("jobyard", ["hydra.sweeper.max_batch_size=2"])]
)
class TestBatches(common.BatchedSweeperTestSuite):
    pass


@pytest.mark.soak
@pytest.mark.parametrize("task_launcher_cfg, extra_flags", [({}, ["-m", "hydra/launcher=jobyard"])])
class TestIntegration(common.IntegrationTestSuite):
    pass
