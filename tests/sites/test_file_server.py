"""Allocations on a file server that stalls, shows holes, loses replies and reports quotas late."""

import shutil
import signal
from pathlib import Path

import psutil
import pytest
from support.faults import Yard, frozen, hole, is_running
from support.project import until
from support.site_runs import await_calls, wrap

from jobyard.backends.transport import LocalTransport
from jobyard.model.layout import Spool
from jobyard.model.messages import Entry, Receipt, Started
from jobyard.model.order import Executable, Order
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.resources import Resources
from jobyard.sites.staging import ReturnedFiles, SshStaging
from jobyard.system.mailbox import Reader, frame
from jobyard.transfer.manifest import Manifest

SHELL_WORKER = "-o", "python=none"
# The heartbeat's calls hang for as long as the file `stalled` exists.
STALLING = """
    import os, time
    from jobyard.store import lease
    from jobyard.system import stalls

    lease.HEARTBEAT, stalls.STALL = 0.05, 0.5

    def utime(*given, real=os.utime):
        while os.path.exists("stalled"):
            time.sleep(0.02)
        real(*given)

    os.utime = utime
    job("a")
"""


@pytest.fixture
def yard(project):
    return Yard(project)


def worker_of(yard):
    return int(yard.spool("claim").read_text().split()[-2])


def test_a_silent_allocation_is_not_given_up_around_a_stall(project, yard, site):
    yard.workflow(STALLING)
    run = yard.start(*site, running=["a"])
    with frozen(worker_of(yard)):
        project.write("stalled")
        wrap(project, "fake-status", "true")  # and the scheduler has lost track of it
        await_calls(project, "fake-status", 3)
        (project / "stalled").unlink()  # its node is slower to recover
        await_calls(project, "fake-status", 3)
        assert len(project.lines("fake-submit.calls")) == 1
    wrap(project, "fake-status", 'exec "$FAKE_QUEUE/fake-status"')
    yard.open("a")
    run.finish()
    assert yard.starts == {"a": 1}


def test_an_ended_allocation_s_receipt_is_awaited_behind_a_hole(project, yard, site):
    yard.workflow("job('a')")
    run = yard.start(*site, running=["a"])
    yard.await_state(a="running")
    run.signal(signal.SIGSTOP)
    until(lambda: psutil.Process(run.pid).status() == psutil.STATUS_STOPPED)
    worker = worker_of(yard)
    yard.open("a")
    until(lambda: not is_running(worker))
    with hole(yard.spool("journal"), b'"receipt"'):
        run.signal(signal.SIGCONT)
        await_calls(project, "fake-status", 3)
    assert "damaged" not in run.finish()
    assert yard.starts == {"a": 1}


def test_the_shell_worker_takes_a_claim_and_a_lock_whose_links_report_failure(project, site):
    project.workflow("""
        wf.job("a", output="a", shell="touch a", group="g")
        wf.job("b", input="a", output="b", shell="cp a b", group="g")
    """)
    wrap(project, "ln", 'real "$@"; exit 1')
    project.run(*site, *SHELL_WORKER)
    assert len(project.history()) == 2 and len(project.lines("ln.calls")) == 3


@pytest.mark.parametrize("status", [1, 0], ids=["reported", "unreported"])
def test_the_shell_worker_writes_a_receipt_again_that_close_has_lost(project, yard, site, status):
    yard.workflow("job('a')")
    wrap(project, "cat", f'[ ! -e "$here/full" ] || {{ head -c 30; exit {status}; }}; real "$@"')
    run = yard.start(*site, *SHELL_WORKER, running=["a"])
    project.write("full")
    yard.open("a")
    until(lambda: b'{"type":"' in yard.spool("journal").read_bytes().rpartition(b'"slot"')[2])
    (project / "full").unlink()
    run.finish()
    assert yard.starts == {"a": 1} and len(project.history()) == 1


class LoginNode(LocalTransport):
    """Stands in for SSH to a machine whose folder is on this one."""

    host = "login"

    def remove_drafts(self, folder):
        pass

    def pull(self, remote, local, paths, gate):
        found = [path for path in paths if Path(remote, path).exists()]
        for path in found:
            shutil.copy(Path(remote, path), Path(local, path))
        return found


@pytest.mark.parametrize(
    "hidden",
    [slice(None), slice(40, None), slice(40, -5)],
    ids=["the whole receipt", "its end", "its middle"],
)
def test_a_remote_journal_s_hole_is_awaited_here(tmp_path, monkeypatch, hidden):
    spool, far = Spool("t/0"), tmp_path / "far"
    for top in tmp_path, far:
        (top / spool.folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    order = Order(1, "a", "a", 1, Executable(), Resources(), outputs=("a",))
    awaited = [ReturnedFiles("t/0", Manifest(spool, [order]), carried=False)]
    staging, reader = SshStaging(LoginNode(), str(far)), Reader(spool.journal, Entry)
    start, receipt = Started(1, 0.0), Receipt(1, Outcome(Cause.SUCCESS, 0))
    line = bytearray(frame(receipt))
    line[hidden] = bytes(len(line[hidden]))
    (far / spool.journal).write_bytes(frame(start) + line)
    staging.fetch(awaited, ["t/0"])
    assert reader.read() == [start] and reader.is_blocked

    (far / "a").write_text("made")
    (far / spool.journal).write_bytes(frame(start) + frame(receipt))
    staging.fetch(awaited, ["t/0"])
    assert reader.read() == [receipt] and not reader.damage
    assert (tmp_path / "a").read_text() == "made"
