import os
from pathlib import Path

import pytest
from msgspec.structs import replace

from jobyard.backends.base import Busy, Phase, Refused, Unavailable
from jobyard.backends.ssh import SshBackend, SshOptions
from jobyard.backends.ssh_transport import SshTransport
from jobyard.backends.transport import LocalTransport
from jobyard.model.errors import JobyardError
from jobyard.model.outcome import Cause
from jobyard.model.resources import Resources
from jobyard.model.tables import Table, read_table
from jobyard.testing import BackendConformance, BackendDriver, eventually, new_token

CONFIG = os.environ["TESTBED_SSH_CONFIG"]
NOISY = {"name": "tb-noisy", "cores": 3, "memory": "1G", "gpus": 2}


def pool(*hosts, transport=LocalTransport, **settings):
    table = {"hosts": hosts, "ssh_config": CONFIG, "work_folder": f"~/{new_token()}", **settings}
    options = read_table(Table(table), SshOptions)
    return lambda: SshBackend(options, transport())


@pytest.fixture(autouse=True)
def work_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where sharing is detected
    return str(tmp_path)


@pytest.fixture
def make_backend():
    return pool(NOISY)


class Conformance(BackendConformance):
    @pytest.fixture
    def work_folder(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        return str(tmp_path)


class TestSharedFiles(Conformance):
    @pytest.fixture
    def make_backend(self):
        return pool(NOISY, "tb-jumped")


class TestCarriedFiles(Conformance):
    @pytest.fixture
    def make_backend(self):
        return pool({"name": "tb-isolated", "cores": 4})


def lines_of(driver, ticket, count):
    def probe():
        lines = driver.output(ticket).splitlines()
        return lines if len(lines) >= count else None

    return eventually(probe, lambda: f"{count} lines of output")


def on_host(*argv, host="tb-noisy"):
    ssh = SshTransport(host, CONFIG)
    try:
        return ssh.run(argv).stdout
    finally:
        ssh.close()


def alive(pids):
    states = on_host("ps", "-o", "stat=", "-p", ",".join(pids)).split()
    return sum(not state.startswith("Z") for state in states)


def test_detects_whether_files_are_shared():
    for hosts, carries in ("tb-plain,tb-noisy", False), ("tb-plain,tb-isolated", True):
        backend = pool(hosts)()
        assert backend.carries_files is carries
        backend.close()
    assert os.listdir() == []


@pytest.mark.parametrize(
    "each", [Resources(cores=2), Resources(memory=600 << 20), Resources(gpus=2)], ids=str
)
def test_a_host_is_not_overbooked_even_after_a_restart(driver, each):
    first = driver.submit(driver.gated(), resources=each)
    driver.restart()
    with pytest.raises(Busy, match="tb-noisy is full"):
        driver.submit("true", resources=each)
    driver.open_gate()
    driver.wait(first, Phase.ENDED)
    assert driver.submit("true", resources=each)


def test_another_controller_that_takes_the_room_meanwhile_is_noticed(driver, make_backend):
    class Overtaken(LocalTransport):
        def write(self, path, text, **keywords):
            if path.endswith(".host"):  # the host has been chosen
                driver.submit(driver.gated(), resources=Resources(cores=2))
            super().write(path, text, **keywords)

    slow = SshBackend(driver.backend.options, Overtaken())
    with pytest.raises(Busy):
        slow.submit(driver.submission("true", resources=Resources(cores=2)))
    assert slow.survey().running == 1
    slow.close()


def test_refuses_what_no_host_could_run(driver):
    with pytest.raises(Refused, match="tb-noisy has only 3 cores"):
        driver.submit("true", resources=Resources(cores=4))


def test_each_job_sees_only_its_own_gpus(driver):
    script = f'echo "[$CUDA_VISIBLE_DEVICES]"; {driver.gated()}'
    tickets = [driver.submit(script, resources=Resources(gpus=n))[0] for n in (1, 0, 1)]
    assert [lines_of(driver, ticket, 1) for ticket in tickets] == [["[0]"], ["[]"], ["[1]"]]


def test_cancel_ends_the_whole_tree_with_term_and_then_kill(driver):
    (ticket,) = driver.submit(
        """(setsid sleep 600 & echo $!)
        (env -i sh -c 'trap "" TERM; echo $$; exec sleep 600' &)
        trap 'echo TERM' TERM; echo $$; while :; do sleep 1; done 2>/dev/null"""
    )
    pids = lines_of(driver, ticket, 3)
    driver.backend.cancel([ticket])
    assert lines_of(driver, ticket, 4)[3] == "TERM"
    assert (alive(pids), driver.report(ticket).phase) == (2, Phase.RUNNING)
    driver.backend.cancel([ticket])
    assert driver.wait([ticket], Phase.ENDED)[0].cause is Cause.CANCELLED
    assert alive(pids) == 0


def test_what_a_job_leaves_running_ends_with_it(driver):
    (ticket,) = driver.submit("env -i sleep 600 & echo $!")
    assert driver.wait([ticket], Phase.ENDED)[0].cause is None
    assert alive(lines_of(driver, ticket, 1)) == 0


def test_time_limit(driver):
    tickets = driver.submit("sleep 600", resources=Resources(time=1))
    assert driver.wait(tickets, Phase.ENDED)[0].cause is Cause.OUT_OF_TIME


def test_a_job_that_ends_in_time_leaves_no_timer(driver):
    tickets = driver.submit("true", resources=Resources(time=4321))
    assert driver.wait(tickets, Phase.ENDED)[0].cause is None
    assert "sleep 4321" not in on_host("ps", "-eo", "args")


def test_a_job_that_vanishes_with_its_host_is_lost_and_frees_its_room(driver):
    tickets = driver.submit("kill -9 $PPID $$", resources=Resources(cores=3))
    assert driver.wait(tickets, Phase.ENDED)[0].cause is Cause.NODE_LOST
    assert driver.submit("true", resources=Resources(cores=3))


def test_an_unreachable_host_is_unknown_and_the_others_go_on(driver, tmp_path):
    (ticket,) = driver.submit(driver.gated())
    config = tmp_path / "config"
    config.write_text(f"Host tb-noisy\n ProxyCommand false\nHost *\n Include {CONFIG}\n")
    options = replace(driver.backend.options, ssh_config=str(config))
    alone = SshBackend(options, LocalTransport())
    with pytest.raises(JobyardError, match="cannot log in to tb-noisy"):
        alone.check()

    options = replace(options, hosts=(*options.hosts, "tb-plain"))
    cut_off = BackendDriver(lambda: SshBackend(options, LocalTransport()), driver.folder)
    (other,) = cut_off.submit("true")
    assert cut_off.backend.poll([ticket, other]).keys() == {other}
    assert [node.usable for node in cut_off.backend.survey().nodes] == [False, True]
    with pytest.raises(Unavailable):
        cut_off.find(ticket)
    with pytest.raises(Busy):  # the host that is down may be large enough
        cut_off.submit("true", resources=Resources(gpus=1))
    cut_off.close()
    assert driver.report(ticket).phase is Phase.RUNNING


@pytest.mark.parametrize(
    "make_backend",
    [
        pool("tb-isolated"),
        pool("tb-isolated", transport=lambda: SshTransport("tb-jumped", CONFIG)),
    ],
    ids=["from-here", "from-a-login-node"],
)
def test_the_sandbox_stays_until_the_result_is_back(driver):
    (ticket,) = driver.submit("pwd >result-0")
    spool = Path(ticket.spool)
    spool.chmod(0o500)
    eventually(lambda: "fetching" in driver.report(ticket).reason, lambda: "a failed fetch")
    spool.chmod(0o700)
    driver.wait([ticket], Phase.ENDED)
    sandbox = Path((spool / "result-0").read_text().strip())
    left = on_host("ls", str(sandbox.parent.parent), host="tb-isolated").split()
    assert "ended" in left
    assert ticket.token not in left
    driver.backend.transport.close()
