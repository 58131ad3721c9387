"""The cluster and drmaa back ends against a real Grid Engine."""

import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from jobyard.backends.base import Busy, Phase, Refused, Ticket, Unavailable
from jobyard.backends.cluster import ClusterBackend
from jobyard.backends.cluster_options import ClusterOptions
from jobyard.backends.drmaa import DrmaaBackend, DrmaaOptions
from jobyard.backends.transport import LocalTransport
from jobyard.model.errors import JobyardError
from jobyard.model.resources import Resources
from jobyard.model.units import MIB
from jobyard.testing import OVER, BackendConformance, eventually

PRESET = ClusterOptions(preset="gridengine")
SYNCHRONOUS = ClusterOptions(
    synchronous=True,
    submit="qsub -sync y -j y -o /dev/null {flags} -N {name} {script}",
    cancel="qdel {name}",
)
SITES = {
    "preset": lambda: ClusterBackend(PRESET, LocalTransport()),
    "synchronous": lambda: ClusterBackend(SYNCHRONOUS, LocalTransport()),
    "drmaa": lambda: DrmaaBackend(DrmaaOptions(), LocalTransport()),
}


def on(*sites):
    return pytest.mark.parametrize("make_backend", [SITES[site] for site in sites], ids=sites)


def engine(*argv):
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout


@pytest.fixture(autouse=True)
def _as_a_user_has_it(monkeypatch):
    monkeypatch.delenv("GLIBC_TUNABLES")


class GridEngineConformance(BackendConformance):
    @pytest.fixture
    def make_backend(self):
        return SITES[self.site]

    @pytest.fixture
    def work_folder(self, tmp_path):
        return str(tmp_path)


class TestPreset(GridEngineConformance):
    site = "preset"
    remembers_ended = lists_nodes = False


class TestSynchronous(GridEngineConformance):
    site = "synchronous"
    names_nodes = lists_nodes = False


class TestDrmaa(GridEngineConformance):
    site = "drmaa"
    remembers_ended = names_nodes = lists_nodes = False

    @pytest.mark.skip(reason="DRMAA 1.0 cannot read a job's name")
    def test_leaves_alone_a_job_that_has_our_id_and_another_token(self):
        raise NotImplementedError


@on("preset", "drmaa")
def test_grid_engine_gets_the_whole_request(driver, monkeypatch):
    monkeypatch.setenv("FROM_THE_USER", "kept")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    (ticket,) = driver.submit(
        f'#$ -h\necho "$FROM_THE_USER ${{SLURM_JOB_ID-unset}} $NOTE"; {driver.gated()}',
        resources=Resources(cores=2, memory=1000 * MIB, time=300),
        options=replace(driver.backend.options, extra=("-v", "NOTE=two $words; `id`")),
    )
    output = eventually(lambda: driver.output(ticket), lambda: "output")
    assert output == "kept unset two $words; `id`\n"
    shown = engine("qstat", "-j", ticket.native_id)
    assert "h_vmem=500M" in shown
    assert "h_rt=300" in shown
    assert re.search(r"smp range: 2\b", shown)


@on("preset", "drmaa")
@pytest.mark.parametrize(
    ("resources", "words"),
    [(Resources(cores=999), "no suitable queues"), (Resources(gpus=1), "unknown resource")],
)
def test_a_refusal_has_grid_engines_words(driver, resources, words):
    with pytest.raises(Refused, match=words):
        driver.submit("true", 2, resources=resources)


@on("preset", "drmaa")
def test_a_job_is_over_after_its_time_limit(driver):
    (ticket,) = driver.submit("echo begun; sleep 600", resources=Resources(time=2))
    driver.wait([ticket], *OVER)
    assert driver.output(ticket) == "begun\n"


@on("preset", "drmaa")
def test_the_exit_codes_that_grid_engine_acts_on_do_not_reach_it(driver):
    tickets = driver.submit("echo ran; exit $((99 + JOBYARD_INDEX))", 2)
    driver.wait(tickets, *OVER)
    assert [driver.output(ticket) for ticket in tickets] == ["ran\n"] * 2
    assert not re.search(rf"\.{tickets[0].token}", engine("qstat", "-xml"))


@on("preset")
def test_a_job_in_the_error_state_is_held(driver):
    tickets = driver.submit("true", options=replace(PRESET, extra=("-wd", "/no/such/folder")))
    assert driver.wait(tickets, Phase.HELD)[0].reason == "Eqw"


@on("preset")
def test_a_submission_that_failed_after_queueing_is_found_by_name_and_by_the_find_command(driver):
    flaky = replace(PRESET, submit=f"{PRESET.completed().submit} >/dev/null; exit 1")
    submission = driver.submission(driver.gated(), 2, options=flaky)
    with pytest.raises(Unavailable):
        driver.backend.submit(submission)
    found = driver.backend.find(submission.token, time.time(), submission.spool)
    tickets = [Ticket(submission.token, n, found[n], 0, submission.spool) for n in range(2)]
    driver.open_gate()
    driver.wait(tickets, Phase.ABSENT)
    assert driver.find(tickets[0]) == {}

    find = "qacct -j '*.{token}' | awk '/^jobnumber/ {id = $2} /^taskid/ {print id \".\" $2}'"
    finder = ClusterBackend(replace(PRESET, find=find), LocalTransport())
    assert finder.find(submission.token, 0, submission.spool) == found


@on("synchronous")
def test_a_refused_synchronous_job_is_held_with_the_commands_words(driver):
    tickets = driver.submit("true", options=replace(SYNCHRONOUS, extra=("-q", "nowhere")))
    assert "unknown queue" in driver.wait(tickets, Phase.HELD)[0].reason
    driver.backend.cancel(tickets)
    assert driver.report(tickets[0]).phase is Phase.ENDED


@on("synchronous")
def test_a_job_whose_waiter_died_is_running_until_it_ends(driver):
    (ticket,) = driver.submit(driver.gated())
    driver.wait([ticket], Phase.RUNNING)
    os.killpg(int(ticket.native_id.partition(":")[2]), signal.SIGKILL)
    eventually(lambda: "is gone" in driver.report(ticket).reason, lambda: "the loss to show")
    assert driver.report(ticket).phase is Phase.RUNNING
    driver.open_gate()
    driver.wait([ticket], Phase.ENDED)


@on("drmaa")
def test_find_releases_a_job_that_was_recorded_and_left_held(driver):
    submission = driver.submission("echo ran")
    script = driver.backend.write_script(submission)
    native_id = engine(
        "qsub", "-terse", "-h", "-N", "held", "-j", "y", "-o", "/dev/null", script
    ).strip()
    Path(submission.spool, f"{submission.token}.ids").write_text(f'["{native_id}"]')
    ticket = Ticket(submission.token, 0, native_id, time.time(), submission.spool)
    assert driver.report(ticket).phase is Phase.HELD
    assert driver.find(ticket) == {0: native_id}
    driver.wait([ticket], *OVER)
    assert driver.output(ticket) == "ran\n"


def test_a_missing_drmaa_library_is_named():
    backend = DrmaaBackend(DrmaaOptions(library="/no/libdrmaa.so"), LocalTransport())
    with pytest.raises(JobyardError, match=r"(?s)/no/libdrmaa\.so.*DRMAA_LIBRARY_PATH"):
        backend.check()


@pytest.mark.exclusive
@on("preset", "drmaa")
def test_a_submit_limit_is_busy(driver, as_root):
    driver.submit(driver.gated())
    as_root("limit", "1")
    try:
        with pytest.raises(Busy, match="jobs are allowed"):
            driver.submit("true")
    finally:
        as_root("limit", "0")


@pytest.mark.exclusive
@on("preset", "drmaa")
def test_a_crashed_qmaster_is_no_answer_and_the_job_goes_on(driver, as_root):
    tickets = driver.submit(driver.gated())
    driver.wait(tickets, Phase.RUNNING)
    as_root("crash", "qmaster")
    try:
        with pytest.raises(Unavailable):
            driver.backend.poll(tickets)
        with pytest.raises(Unavailable):
            driver.submit("true")
    finally:
        as_root("up")
    assert driver.report(tickets[0]).phase is Phase.RUNNING
