"""Damage is named, intact records are kept, and only jobs without proof run again."""

import contextlib
import os
import random
import resource
import shutil
import sqlite3
import time

import psutil
import pytest
from support.faults import linux_only, seeds
from support.project import until

from jobyard.model.messages import FORMAT, Header
from jobyard.system.mailbox import frame

CHAIN = "job('a'); job('b', 'a'); job('half', 'b'); job('last', 'half')"
ONLY_HALF_AGAIN = {"a": 1, "b": 1, "half": 2, "last": 1}


def deleted(path):
    path.unlink()


def emptied(path):
    path.write_bytes(b"")


def halved(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 + 1].rstrip(b"\n"))


def torn(path):
    path.write_bytes(path.read_bytes()[:-7])


def write_long_ago(path, data):
    """Zeros in a file that has just been written would be waited for."""
    path.write_bytes(data)
    os.utime(path, (time.time() - 3600,) * 2)


def zeroed(path):
    write_long_ago(path, bytes(path.stat().st_size))


def zeroed_at_the_end(path):
    kept = path.stat().st_size * 2 // 3
    write_long_ago(path, path.read_bytes()[:kept].ljust(path.stat().st_size, b"\0"))


HARMS = [deleted, halved, torn, zeroed, zeroed_at_the_end]


def lose_store(yard):
    for path in yard.state.glob("state.db*"):
        path.unlink()


def zero_lines(path, wanted):
    lines = path.read_bytes().splitlines(keepends=True)
    assert any(map(wanted, lines))
    write_long_ago(path, b"".join(bytes(len(line)) if wanted(line) else line for line in lines))


@pytest.fixture
def crashed(yard):
    """After a power cut, with a and b done and `half` half written."""
    yard.workflow(CHAIN)
    yard.cut_power(yard.start(running=["half"]))
    yard.open("half")


def finish(project, yard):
    text = project.run().text
    assert yard.are_whole("a", "b", "half", "last")
    assert "Adopted" not in text
    return text


class TestStore:
    @pytest.mark.parametrize("harm", [*HARMS, emptied])
    def test_a_damaged_database_is_rebuilt_from_receipts(self, project, yard, harm):
        yard.workflow(CHAIN)
        project.run()
        harm(yard.state / "state.db")
        assert set(project.states().values()) == {"done"}
        text = finish(project, yard)
        assert "Nothing to do" in text
        assert "receipts" in text or harm is torn  # whose last bytes may all be unused
        assert project.run().stderr == ""

    @pytest.mark.parametrize("harm", HARMS)
    def test_a_damaged_log_costs_only_the_unfinished_job(self, project, yard, crashed, harm):
        harm(yard.state / "state.db-wal")
        finish(project, yard)
        assert yard.starts == ONLY_HALF_AGAIN

    def test_a_running_job_is_adopted_without_the_store(self, project, yard):
        yard.workflow(CHAIN)
        yard.start(running=["half"]).kill()
        lose_store(yard)
        second = project.start()
        until(lambda: "1 adopted" in second.text)
        yard.open("half")
        assert "restored from the receipts" in second.finish()
        assert set(yard.starts.values()) == {1}

    def test_an_old_failure_does_not_cost_a_later_success(self, project, yard):
        yard.workflow(CHAIN)
        project.write("fail/b")
        project.run(expect=1)
        (project / "fail/b").unlink()
        project.run()
        lose_store(yard)
        assert "Nothing to do" in finish(project, yard)

    def test_mending_outlives_a_run_that_is_refused(self, project, yard):
        yard.workflow("job('a'); wf.job('b', shell='echo start b >> ledger', cores=2)")
        project.run("-j", 2)
        with contextlib.closing(sqlite3.connect(yard.state / "state.db")) as store, store:
            store.execute("UPDATE jobs SET record = 'garbage'")
        assert "can never start" in project.run("-j", 1, "--force", "b", expect=2).text
        assert "2 damaged records" in project.run("-j", 2).text
        assert yard.starts == {"a": 1, "b": 1}

    @seeds(1)
    def test_random_pages_are_lost(self, project, yard, seed):
        chance, database = random.Random(seed), yard.state / "state.db"
        project.write("list.txt", "".join(f"echo start {n} >> ledger\n" for n in range(200)))
        project.run("list.txt")
        sound = database.read_bytes()
        for _ in range(6):
            data = bytearray(sound)
            for page in chance.sample(range(0, len(sound), 4096), chance.choice([1, 1, 4])):
                data[page : page + 4096] = chance.choice([bytes, chance.randbytes])(4096)
            database.write_bytes(data)
            assert "Nothing to do" in project.run("list.txt").text
        assert set(yard.starts.values()) == {1}


class TestJournalAndInbox:
    @pytest.mark.parametrize("harm", HARMS)
    @pytest.mark.parametrize("kind", ["journal", "inbox"])
    def test_what_the_store_knows_is_kept(self, project, yard, crashed, kind, harm):
        harm(path := yard.spool(kind))
        text = finish(project, yard)
        assert yard.starts == ONLY_HALF_AGAIN
        assert harm is deleted or f"{path.relative_to(project.path)} is damaged" in text

    def test_one_zeroed_receipt_costs_one_job(self, project, yard):
        yard.workflow("job('a'); job('b'); job('c')")
        project.run("-j", 1)
        first = next(iter(yard.starts))
        lose_store(yard)
        zero_lines(yard.spool("journal"), lambda line: f'"out/{first}"'.encode() in line)
        assert "is damaged at byte" in project.run().text
        assert yard.starts == {"a": 1, "b": 1, "c": 1} | {first: 2}

    @pytest.mark.parametrize("harm", [deleted, zeroed])
    def test_no_partial_output_is_adopted_without_store_and_journal(
        self, project, yard, crashed, harm
    ):
        lose_store(yard)
        harm(yard.spool("journal"))
        finish(project, yard)
        assert yard.starts["half"] == 2

    def test_nor_by_a_later_run(self, project, yard, crashed):
        lose_store(yard)
        zero_lines(yard.spool("journal"), lambda line: b'"started"' in line)
        project.run("a")
        finish(project, yard)
        assert yard.starts == ONLY_HALF_AGAIN

    @pytest.mark.parametrize("harm", [deleted, zeroed])
    def test_no_partial_output_is_adopted_without_store_and_inbox(
        self, project, yard, crashed, harm
    ):
        lose_store(yard)
        harm(yard.spool("inbox"))
        project.run()
        assert yard.starts["half"] == 2
        assert yard.are_whole("half", "last")

    def test_a_running_job_gets_no_twin_without_store_and_inbox(self, project, yard):
        yard.workflow("job('a')")
        yard.start(running=["a"]).kill()
        lose_store(yard)
        zeroed(yard.spool("inbox"))
        [old] = project.workers()[0].children()
        second = yard.start("-j", 2, running=["a"])
        assert not old.is_running()
        yard.open("a")
        second.finish()
        assert project.lines("ledger") == ["start a", "start a", "end a"]
        assert yard.are_whole("a")

    @pytest.mark.parametrize("harm", [deleted, emptied])
    @pytest.mark.parametrize("kind", ["journal", "inbox"])
    def test_a_live_run_goes_on(self, project, yard, kind, harm):
        yard.workflow(CHAIN)
        run = yard.start(running=["half"])
        harm(yard.spool(kind))
        yard.open("half")
        run.finish()
        assert set(yard.starts.values()) == {1}
        assert yard.are_whole("last")


@linux_only
class TestFullDisk:
    """A limit on file size fails writes as a full disk does, and needs no privilege."""

    @staticmethod
    def limit(pid, size):
        psutil.Process(pid).rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    @pytest.fixture
    def stuck(self, project, yard):
        yard.workflow(CHAIN)
        run = yard.start(running=["b"])
        yard.await_state(b="running")
        self.limit(run.pid, (yard.state / "state.db-wal").stat().st_size + 1000)  # mid-page
        yard.open("b")
        until(lambda: "cannot write .jobyard/state.db" in run.text)
        assert "half" not in yard.starts
        return run

    def test_the_run_goes_on_once_there_is_room(self, project, yard, stuck):
        self.limit(stuck.pid, resource.RLIM_INFINITY)
        assert "can be written again" in stuck.finish()
        assert list(yard.starts.values()) == [1] * 4
        assert len(project.history()) == 4

    def test_a_commit_that_never_ends_costs_nothing(self, project, yard, stuck):
        stuck.kill()
        finish(project, yard)
        assert list(yard.starts.values()) == [1] * 4

    def test_the_first_run_with_room_repeats_what_failed_without(self, project, yard):
        yard.workflow(CHAIN)
        run = yard.start(running=["half"])
        [worker], journal = project.workers(), yard.spool("journal")
        self.limit(worker.pid, size := journal.stat().st_size + 20)
        run.kill()
        project.write("fail/half")
        yard.open("half")
        until(lambda: journal.stat().st_size == size)
        (project / "fail/half").unlink()
        self.limit(worker.pid, resource.RLIM_INFINITY)
        finish(project, yard)
        assert yard.starts == ONLY_HALF_AGAIN

    def test_a_worker_keeps_its_receipt_until_there_is_room(self, project, yard):
        yard.workflow(CHAIN)
        run = yard.start(running=["half"])
        [worker], journal = project.workers(), yard.spool("journal")
        self.limit(worker.pid, size := journal.stat().st_size + 20)
        yard.open("half")
        until(lambda: journal.stat().st_size == size)
        assert project.states()["half"] == "running"
        self.limit(worker.pid, resource.RLIM_INFINITY)
        assert "damaged" not in run.finish()
        assert list(yard.starts.values()) == [1] * 4


class TestNewerFormats:
    def test_a_newer_store_is_refused_and_left_alone(self, project, yard):
        yard.workflow(CHAIN)
        project.run("a")
        with contextlib.closing(sqlite3.connect(yard.state / "state.db")) as store:
            store.execute("PRAGMA user_version = 999")
        before = (yard.state / "state.db").read_bytes()
        for command in "run", "status":
            assert "format 999, from a newer Jobyard" in project.jobyard(command, expect=2).text
        assert (yard.state / "state.db").read_bytes() == before

    def test_a_newer_request_is_refused_and_left_alone(self, project, yard):
        yard.workflow(CHAIN)
        request = yard.state / "requests/1-a.json"
        project.write(request, '{"format": 2, "action": "pause"}')
        assert project.run("a").text.count("1-a.json has format 2, from a newer Jobyard") == 1
        assert request.exists()

    @pytest.mark.parametrize("kind", ["journal", "inbox"])
    def test_a_newer_worker_s_file_is_refused(self, project, yard, crashed, kind):
        path = yard.spool(kind)
        path.write_bytes(frame(Header(FORMAT + 1)) + path.read_bytes().partition(b"\n")[2])
        text = project.run(expect=2).text
        assert "newer Jobyard" in text and path.name in text
        assert yard.starts["half"] == 1


def test_a_run_whose_state_folder_is_deleted_says_so_and_ends(project, yard):
    yard.workflow(CHAIN)
    run = yard.start(running=["half"])
    yard.await_state(half="running")
    shutil.rmtree(yard.state)
    assert "state folder was deleted" in run.finish(expect=1)
    yard.open("half")
    yard.await_quiet()
    assert yard.are_whole("half")
    assert not yard.state.exists()


def test_a_temporary_file_that_was_made_on_request_outlives_the_database(project):
    project.workflow("""
        wf.rule("t", output=temp("t"), shell="echo >{output}")
        wf.rule("u", input="t", output="u", shell="cp {input} {output}")
    """)
    project.run("t")
    for path in project.path.glob(".jobyard/state.db*"):
        path.unlink()
    project.run("u")
    assert (project / "t").exists()
