"""What only a file server does: late errors, holes, lost replies, stalls."""

import errno
import os
import time

import pytest
from support.faults import Injected, hole, linux_only
from support.project import until

from jobyard import RunFailed, Workflow
from jobyard.model.messages import FORMAT, Entry, Header, Left, Started
from jobyard.model.pool_ledger import Owner
from jobyard.pools.ledger_file import LedgerFile
from jobyard.store import lease
from jobyard.store.lease import Lease, LeaseBusy, LeaseLost
from jobyard.system import mounts
from jobyard.system.mailbox import Reader, Writer

CHAIN = "job('a'); job('b', 'a'); job('c', 'b')"
ONCE = {"a": 1, "b": 1, "c": 1}


@pytest.fixture
def injected(project):
    return Injected(project)


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """Sleeping takes no time. The functions in `due` are called once their time has come."""

    class Clock:
        now, due = 0.0, {}

        def sleep(self, seconds):
            self.now += seconds
            for moment in [moment for moment in self.due if moment <= self.now]:
                self.due.pop(moment)()

    clock, real = Clock(), time.time
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    monkeypatch.setattr(time, "time", lambda: real() + clock.now)
    monkeypatch.setattr(time, "sleep", clock.sleep)
    return clock


@linux_only
class TestQuotaReportedLate:
    @pytest.mark.parametrize("kind", ["journal", "inbox"])
    def test_a_line_is_written_again_and_counts_once(self, project, yard, injected, kind):
        yard.workflow(CHAIN + "; job('d', 'c')")
        run = yard.start(running=["a"])
        until(lambda: yard.spool("journal").read_bytes().endswith(b"\n"))
        injected.start(f"full.{kind}")
        yard.open("a")
        until(lambda: len(injected.failures) >= 2)
        injected.stop(f"full.{kind}")
        assert "damaged" not in run.finish()
        assert yard.starts == ONCE | {"d": 1}

    def test_a_lost_log_costs_no_receipt(self, project, injected):
        project.workflow("wf.job('a', output='a', shell='echo hello; touch a')")
        injected.start("full.log")
        project.run()
        assert injected.failures and project.states() == {"a": "done"}

    def test_a_store_that_lost_writes_is_left_and_made_good(self, project, yard, injected):
        yard.workflow(CHAIN)
        run = yard.start(running=["b"])
        injected.start("full.db-wal")
        yard.open("b")
        text = run.finish(expect=1)
        assert "state.db: Disk quota exceeded" in text and "written again" not in text
        injected.stop("full.db-wal")
        project.run()
        assert yard.starts == ONCE and yard.are_whole("c")

    def test_half_a_function_is_never_run(self, project, injected):
        project.workflow("wf.job('a', output='a')(lambda job: job.output[0].touch())")
        injected.start("full.part")
        assert "quota exceeded" in project.run(expect=1).text
        injected.stop("full.part")
        project.run()
        assert (project / "a").exists()

    def test_half_a_request_is_never_posted(self, project, yard, injected):
        yard.workflow(CHAIN)
        run = yard.start(running=["a"])
        yard.await_state(a="running")
        injected.start("full.part")
        refusal = project.jobyard("hold", "b", expect=None)
        assert refusal.status and "quota exceeded" in refusal.text
        yard.open("a")
        run.finish()


class TestHoles:
    @pytest.fixture
    def unseen(self, project, yard):
        """`a` has ended while no controller ran."""
        yard.workflow(CHAIN)
        yard.start(running=["a"]).kill()
        yard.open("a")
        yard.await_quiet()

    @pytest.mark.parametrize(
        ("kind", "line"), [("journal", b'"receipt"'), ("inbox", b'"orders"')], ids=["amid", "end"]
    )
    def test_a_new_controller_waits_for_what_is_missing(self, project, yard, unseen, kind, line):
        with hole(yard.spool(kind), line):
            run = project.start()
            until(lambda: "cannot be read yet" in run.text or run.process.poll() is not None)
        assert "damaged" not in run.finish()
        assert yard.starts == ONCE

    def test_lasting_zeros_are_damage(self, project, yard, unseen):
        yard.workflow(f"import jobyard.system.mailbox as box; box.HOLE_PATIENCE = 0.5; {CHAIN}")
        with hole(yard.spool("journal"), b'"receipt"'):
            assert project.states()["a"] != "done"
            assert "is damaged at byte" in project.run().text
        assert yard.starts == ONCE | {"a": 2}

    def test_a_stall_uses_up_no_patience(self, clock, tmp_path):
        (writer := Writer("journal")).add(Started(1, 0.0), Left())
        writer.flush()
        reader = Reader("journal", Entry)
        with hole(tmp_path / "journal", b"started"):
            assert reader.read() == [Header(FORMAT)]
            clock.sleep(120)
            assert reader.read() == []
        assert reader.read() == [Started(1, 0.0), Left()] and not reader.damage


@linux_only
def test_a_run_goes_on_though_every_link_mkdir_and_rename_reports_failure(project, yard, injected):
    yard.workflow(
        """
        wf.job('t', output=temp('t'))(lambda job: job.output[0].touch())
        wf.job('u', input='t', output='u', shell='cp t u')
        """
    )
    injected.start("lost-replies")
    project.run()
    assert (project / "u").exists() and not (project / "t").exists()
    assert {"link", "mkdir", "replace"} <= set(injected.failures)
    assert len(project.history()) == 2


@pytest.mark.parametrize("number", [errno.EEXIST, errno.EIO])
def test_a_ledger_is_changed_once_though_its_link_reports_failure(tmp_path, monkeypatch, number):
    def link(*paths, real=os.link):
        real(*paths)
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "link", link)
    file = LedgerFile(str(tmp_path))
    file.update(lambda ledger: ledger.spent.append((Owner("u"), 1.0)))
    assert file.read().spent == [(Owner("u"), 1.0)]
    assert os.listdir(file.folder) == ["1"]


class TestStall:
    @pytest.fixture
    def theirs(self, clock, tmp_path, monkeypatch):
        """A lease of another host. Our first look at its heartbeat takes two minutes."""
        (path := tmp_path / ".jobyard/lease/7").parent.mkdir(parents=True)
        path.write_text("far-away another-boot 1 4242 1")
        os.utime(path, (time.time() - 1,) * 2)
        delays, real = [120], lease.heartbeat
        stalled = lambda name: clock.sleep(delays.pop() if delays else 0) or real(name)  # noqa: E731
        monkeypatch.setattr(lease, "heartbeat", stalled)
        return path

    def test_a_holder_that_recovers_later_than_we_do_keeps_the_folder(self, clock, theirs):
        clock.due[120 + 90] = theirs.touch
        with pytest.raises(LeaseBusy):
            Lease.acquire(print)

    def test_one_that_never_does_is_replaced(self, theirs):
        (ours := Lease.acquire(print)).release()
        assert ours.seized and not theirs.exists()

    def test_a_holder_that_cannot_read_its_lease_stops(self, clock, monkeypatch):
        def fail(_):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

        monkeypatch.setattr(lease, "HEARTBEAT", 3600)
        ours = Lease.acquire(print)
        monkeypatch.setattr(lease, "open_fresh", fail)
        ours.check()
        clock.sleep(lease.EXPIRY)
        with pytest.raises(LeaseLost):
            ours.check()
        ours.release()


@pytest.mark.parametrize("number", [errno.EIO, errno.ETIMEDOUT])
def test_a_server_s_error_is_not_taken_for_a_missing_output(project, monkeypatch, capsys, number):
    def stat(path, *, real=os.stat, **options):
        if path == "a":
            raise OSError(number, os.strerror(number))
        return real(path, **options)

    project.workflow("wf.job('a', output='a', shell='echo ran >> ran; touch a')")
    project.run()
    monkeypatch.chdir(project.path)
    monkeypatch.setattr(mounts, "has_network_mounts", lambda: True)
    monkeypatch.setattr(mounts, "is_network", lambda device: True)
    monkeypatch.setattr(os, "stat", stat)
    (wf := Workflow()).job("a", output="a", shell="echo ran >> ran; touch a")
    with pytest.raises(RunFailed):
        wf.run()
    assert "cannot look at a" in capsys.readouterr().err
    assert project.lines("ran") == ["ran"]
