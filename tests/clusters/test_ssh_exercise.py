import os

import pytest
from support.project import until
from support.sweeps import Sweeps, standings, sweep, troubles


def on(hosts):
    config = os.environ["TESTBED_SSH_CONFIG"]
    return "--on", "ssh", "-o", f"ssh_config={config}", "-o", f"hosts={hosts}"


class TestSweeps(Sweeps):
    faulty, resources = ("tb-noisy", "tb-noisy"), ("tb-plain", "tb-noisy", "tb-jumped")

    @pytest.fixture
    def site(self):
        return on(",".join(self.resources))

    def test_a_host_that_is_down_is_unreached(self, project):
        self.check_drained(project, on("tb-plain,tb-absent"), "tb-absent")


def test_a_host_without_our_files_is_shown_and_not_blamed(project):
    tests = "shared,transfer"
    report = sweep(project, tests, *on("tb-plain,tb-isolated"), expect=1)
    assert troubles(report) == {("tb-isolated", "shared"): "fail"} and not standings(project)
    alone = sweep(project, tests, *on("tb-isolated"))
    assert [cell["test"] for cell in alone["results"]] == ["transfer"]


def test_a_full_host_does_not_keep_the_others_waiting(project, tmp_path):
    pool = f"work_folder={tmp_path}/pool"
    hosts = "[{name='tb-plain', cores=1}, {name='tb-jumped', cores=1}]"
    project.workflow("wf.job('hog', shell='touch began; until [ -e go ]; do sleep 0.1; done')")
    hog = project.start(*on("tb-jumped"), "-o", pool, "--pilots", "off")
    until((project / "began").exists)
    run = project.start("software", *on(hosts), "-o", pool, command="exercise")
    until(lambda: "done software[resource=tb-plain" in run.text)
    assert "done software[resource=tb-jumped" not in run.text
    project.write("go")
    hog.finish()
    run.finish()
