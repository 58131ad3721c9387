import json
import os
import subprocess

import pytest

from jobyard.backends.base import Phase, Refused, Unavailable
from jobyard.backends.oar import OarBackend, OarOptions
from jobyard.backends.transport import LocalTransport
from jobyard.model.outcome import Cause
from jobyard.model.resources import Resources
from jobyard.model.tables import Size
from jobyard.testing import BackendConformance, eventually

NODES = os.environ["TESTBED_OAR_NODES"].split()


def new_backend():
    return OarBackend(OarOptions(), LocalTransport())


def oar(*argv):
    return subprocess.run(argv, check=True, capture_output=True, text=True, cwd="/").stdout


def record(ticket):
    return json.loads(oar("oarstat", "-fJ", "-j", ticket.native_id))[ticket.native_id]


@pytest.fixture
def make_backend():
    return new_backend


class TestOar(BackendConformance):
    @pytest.fixture
    def make_backend(self):
        return new_backend

    @pytest.fixture
    def work_folder(self, tmp_path):
        return str(tmp_path)


def test_terminated_is_not_success(driver):
    tickets = driver.submit("[ $JOBYARD_INDEX = 0 ] && exit 3; kill -9 $$", 2)
    reports = driver.wait(tickets, Phase.ENDED)
    assert [record(ticket)["state"] for ticket in tickets] == ["Terminated"] * 2
    assert [report.cause for report in reports] == [Cause.EXIT_CODE, Cause.SIGNAL]
    assert reports[0].reason == "exit code 3"


def test_submitting_from_an_awkward_folder_harms_no_node(driver, tmp_path, monkeypatch):
    folder = tmp_path / "l'été\\ !"
    folder.mkdir()
    monkeypatch.chdir(folder)
    tickets = driver.submit("pwd; printenv PATH", folder=str(folder))
    driver.wait(tickets, Phase.ENDED)
    assert driver.output(tickets[0]) == f"{folder}\n{os.environ['PATH']}\n"
    assert [node.state for node in driver.backend.survey().nodes] == ["Alive"] * 2


def test_options_reach_the_job(driver):
    options = OarOptions(
        queue="default",
        project="physics",
        properties=f"network_address = '{NODES[1]}'",
        memory_per_core=Size(1 << 30),
        extra=("--checkpoint=7",),
    )
    resources = Resources(memory=3 << 29, time=3725)
    (ticket,) = driver.submit("true", options=options, resources=resources)
    assert driver.wait([ticket], Phase.ENDED)[0].node == NODES[1]
    job = record(ticket)
    assert (job["project"], job["walltime"], len(job["assigned_resources"])) == ("physics", 3725, 2)
    assert "--checkpoint=7" in job["initial_request"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"resources": Resources(cores=99)}, "not enough resources"),
        ({"options": OarOptions(queue="absent")}, "queue absent does not exist"),
        ({"options": OarOptions(properties="server =")}, "Bad resource request"),
    ],
)
def test_refusals_keep_the_words_of_oar(driver, fields, words):
    with pytest.raises(Refused, match=words):
        driver.submit("true", **fields)


def test_a_job_held_and_deleted_behind_our_back(driver):
    (blocker,) = driver.submit(driver.gated())
    (ticket,) = driver.submit("true", after=(blocker.native_id,))
    oar("oarhold", ticket.native_id)
    driver.wait([ticket], Phase.HELD)
    oar("oardel", ticket.native_id)
    assert driver.wait([ticket], Phase.ENDED)[0].cause is Cause.CANCELLED


@pytest.mark.exclusive
def test_a_job_on_both_nodes_preempts_a_best_effort_one(driver):
    guest = driver.submit("sleep 600", options=OarOptions(best_effort=True))
    driver.wait(guest, Phase.RUNNING)
    owner = driver.submit('sort "$OAR_NODEFILE"', resources=Resources(nodes=2, cores=4))
    assert driver.wait(guest + owner, Phase.ENDED)[0].cause is Cause.PREEMPTED
    assert driver.output(owner[0]).split() == sorted(NODES * 4)


@pytest.mark.exclusive
def test_follows_a_job_that_oar_submits_again_after_a_failed_launch(driver, as_root):
    as_root("spoil-launches")
    try:
        (ticket,) = driver.submit("echo started; sleep 600")
        eventually(
            lambda: not any(node.usable for node in driver.backend.survey().nodes),
            lambda: "both nodes to be suspected",
        )
        assert record(ticket)["state"] == "Error"
        assert driver.report(ticket).phase in (Phase.QUEUED, Phase.RUNNING)
    finally:
        as_root("repair")
    assert eventually(lambda: driver.output(ticket), lambda: "the copy to start") == "started\n"
    assert driver.find(ticket) == {0: ticket.native_id}
    driver.backend.cancel([ticket])
    assert driver.wait([ticket], Phase.ENDED)[0].cause is Cause.CANCELLED


@pytest.mark.exclusive
def test_a_cluster_that_is_down_proves_nothing(driver, as_root):
    (ticket,) = driver.submit("true")
    as_root("down")
    try:
        for call in (driver.report, driver.find):
            with pytest.raises(Unavailable):
                call(ticket)
    finally:
        as_root("up")
