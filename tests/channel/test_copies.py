"""The files of a sandboxed pilot's jobs."""

import errno
import os
import pickle
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.project import until

from jobyard.channel import contact, journal_receiver, trees
from jobyard.channel.peer import Peer
from jobyard.model.files import DIRECTORY, PROTECTED
from jobyard.model.messages import Receipt, Started
from jobyard.model.order import Conditions, Executable
from jobyard.model.outcome import Cause
from jobyard.system.observe import observe

LARGE = random.Random(0).randbytes(5_000_001)


def write(path, data=b"text"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)


def contents(folder):
    found = Path(folder).rglob("*")
    return {str(one.relative_to(folder)): one.is_dir() or one.read_bytes() for one in found}


@pytest.fixture
def pilot(rig):
    return rig.pilot(sandboxed=True)


@pytest.fixture
def sent(monkeypatch):
    """The paths that the controller sends."""
    paths, send = [], trees.send_tree
    monkeypatch.setattr(
        trees, "send_tree", lambda connection, path: (paths.append(path), send(connection, path))[1]
    )
    return paths


def test_large_files_and_folders_with_odd_names_go_there_and_back(pilot):
    folder = "a b/-'é\n$x"
    for name in "line\nbreak", os.fsdecode(b"\xff\xfe"), "x" * 255, "deep/er/.hidden", "...":
        write(f"{folder}/{name}", os.fsencode(name))
    write(f"{folder}/large", LARGE)
    write(f"{folder}/nothing", b"")
    os.mkdir(f"{folder}/empty")
    write("bin/tool", b"#!/bin/sh\ncp -R a*/* 'out/u u'")
    os.chmod("bin/tool", 0o755)
    write("undeclared")
    marks = (DIRECTORY | PROTECTED,)
    receipt = pilot.run("bin/tool", [folder, "bin/tool"], ["out/u u"], marks=marks)
    assert receipt.outcome.cause is Cause.SUCCESS
    assert contents("out/u u") == contents(folder)
    assert observe("out/u u").digest == receipt.outputs[0].digest
    assert not (pilot.folder / "undeclared").exists()


def test_links_are_followed_and_what_is_not_a_file_is_left_out(pilot):
    command = "mkdir d; echo x > t; ln -s ../t d/link; ln -s . d/loop; ln -s no d/no; mkfifo d/pipe"
    pilot.run(command, outputs=["d"], marks=(DIRECTORY,))
    assert contents("d") == {"link": b"x\n"}
    assert not Path("t").exists()


def test_what_the_pilot_has_or_made_is_not_sent_again(pilot, sent):
    write("in", b"one")
    pilot.run("cat in > a", ["in"], ["a"])
    pilot.run("cat in a > b; rm in", ["in", "a"], ["b"])
    assert sent == ["in"]
    pilot.run("cat in > c", ["in"], ["c"])
    write("in", b"two")
    pilot.run("cat in b c > d", ["in", "b", "c"], ["d"])
    assert sent == ["in"] * 3
    assert Path("d").read_bytes() == b"twooneoneone"


def test_a_copy_keeps_its_time(pilot):
    write("in")
    os.utime("in", ns=(0, 1_234_567_891_234_567_891))
    pilot.run("cp -p in out", ["in"], ["out"])
    assert os.stat("out").st_mtime_ns == os.stat("in").st_mtime_ns


def test_an_order_may_be_longer_than_a_frame(pilot):
    names = [f"in/{number}" for number in range(300)]
    for name in names:
        write(name, b"x")
    pilot.run(f"cat in/* > out # {'x' * 3_000_000}", names, ["out"])
    assert Path("out").read_bytes() == b"x" * 300


def test_paths_outside_the_folder_are_not_copied(rig, pilot, sent):
    write(outside := str(rig.root / "in"))
    receipt = pilot.run(f"cp {outside} ../out", [outside, "../in"], ["../out"])
    assert (receipt.outcome.cause, sent, rig.problems()) == (Cause.SUCCESS, [], "")


def test_a_changed_input_folder_is_updated_around_a_running_job(pilot):
    write("d/old")
    pilot.run("true", ["d"])
    os.unlink("d/old")
    write("d/new")
    command = "echo kept > d/sub/out; until [ -e go ]; do sleep 0.02; done"
    running = pilot.order(command, outputs=["d/sub/out"])
    until((pilot.folder / "d/sub/out").exists)
    pilot.run("ls d > listing; touch go", ["d"], ["listing"])
    assert Path("listing").read_text() == "new\nsub\n"
    assert pilot.receipt(running).outputs
    assert Path("d/sub/out").read_text() == "kept\n"


def test_a_function_is_sent(pilot):
    write(path := ".jobyard/functions/0123", pickle.dumps([]) + pickle.dumps(os.mkdir))
    pilot.run(Executable(function=path, argument=pickle.dumps("made")), outputs=["made"])
    assert Path("made").is_dir()


def test_a_checkpoint_moves_between_pilots(rig, pilot):
    folder, other = ".jobyard/checkpoints/a/b", rig.pilot(sandboxed=True)
    for number, one in enumerate([pilot, other, pilot]):
        one.run(
            f"echo {number} >> {folder}/state; exit 85",
            conditions=Conditions(checkpoint_folder=folder),
        )
    assert contents(folder) == {"state": b"0\n1\n2\n"}


@pytest.mark.parametrize("size", [5, 1 << 20, 3 << 20])
def test_the_log_is_there_with_the_receipt(pilot, size):
    pilot.run("echo earlier")
    span = pilot.run(f"head -c {size} /dev/zero | tr '\\0' x").log
    assert Path(pilot.spool.folder, span.file).read_bytes()[span.offset :] == b"x" * size


def test_only_our_own_earlier_outputs_are_deleted_and_none_passes_for_new(rig, pilot):
    for name in "ours", "theirs", "skipped":
        write(name, b"old")
    replaces = observe("ours"), observe("skipped")
    outputs = ["ours", "theirs", "skipped"]
    pilot.run("echo new | tee ours > theirs", outputs=outputs, replaces=replaces)
    (kept,) = Path().glob("*.kept-*")
    assert (kept.stem, kept.read_bytes()) == ("theirs", b"old")
    assert Path("ours").read_text() == Path("theirs").read_text() == "new\n"
    assert not Path("skipped").exists()
    assert str(kept) in rig.problems()


def test_a_folder_with_an_unreadable_file_is_reported_and_left_out_whole(rig, pilot, monkeypatch):
    def send_file(connection, source, name, real=trees._send_file):  # root may read anything
        if name == b"b":
            raise PermissionError(errno.EACCES, "Permission denied", source)
        real(connection, source, name)

    monkeypatch.setattr(trees, "_send_file", send_file)
    for name in "abc":
        write(f"d/{name}")
    assert pilot.run("ls d", ["d"]).outcome.cause is Cause.EXIT_CODE
    assert "'d/b' may not be read" in rig.problems()


def test_an_output_crosses_to_another_file_system(pilot, monkeypatch):
    def rename(old, new, real=os.rename):
        if str(old).startswith(".jobyard/") != str(new).startswith(".jobyard/"):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        real(old, new)

    monkeypatch.setattr(os, "rename", rename)
    pilot.run("mkdir far/d; echo x > far/d/f", outputs=["far/d"], marks=(DIRECTORY,))
    assert contents("far") == {"d": True, "d/f": b"x\n"}


@pytest.mark.parametrize("method", ["send", "receive"])
def test_a_copy_that_is_cut_off_shows_nothing_and_starts_again(rig, pilot, monkeypatch, method):
    write("in", LARGE)
    real, calls, shown = getattr(Peer, method), [], []

    def cut(connection, *frames):
        result = real(connection, *frames)
        if any(type(one).__name__ == "Data" for one in (*frames, result)):
            calls.append(None)
            if len(calls) in (3, 9):
                connection.disconnect()
                if method == "send":
                    shown.append((pilot.folder / "in").exists() or bool(pilot.find(Started)))
                else:
                    shown.append(Path("out").exists() or bool(pilot.find(Receipt)))
        return result

    monkeypatch.setattr(Peer, method, cut)
    token = pilot.order("cat in >> out", ["in"], ["out"])
    until(lambda: len(shown) == 2)
    assert pilot.receipt(token).outcome.cause is Cause.SUCCESS
    assert shown == [False, False]
    assert Path("out").read_bytes() == LARGE


def test_a_full_disk_holds_back_the_receipt_and_no_other_pilot(rig, pilot, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(journal_receiver, "put_in_place", full)
        token = pilot.order("echo x > out", outputs=["out"])
        until(lambda: "No space left" in rig.problems())
        assert rig.pilot(sandboxed=True).run("true").outcome.cause is Cause.SUCCESS
        assert not pilot.find(Receipt, token)
    assert pilot.receipt(token).outputs
    assert rig.problems().count("No space left") == 1


def test_the_user_hears_of_an_input_that_the_pilot_cannot_store(rig, pilot):
    write("d/in")
    write(pilot.folder / "d")
    token = pilot.order("cat d/in", ["d/in"])
    until(lambda: "is trying a copy again: [Errno" in rig.problems())
    assert not pilot.find(Started)
    (pilot.folder / "d").unlink()
    assert pilot.receipt(token).outcome.cause is Cause.SUCCESS


DOOMED = """
import os, signal, sys, threading
from jobyard.channel import journal_receiver, mirror, trees
from jobyard.channel.events import ChannelEvents
from jobyard.channel.server import ChannelServer

def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)

def write_half(path, offset, data, write=mirror.write_at):
    write(path, offset, data[: len(data) // 2] if b'"receipt"' in data else data)
    if b'"receipt"' in data:
        die()

place, receive_chunks = journal_receiver.put_in_place, trees._receive_chunks
match sys.argv[1]:
    case "in a folder": trees._receive_chunks = lambda *given: map(die, receive_chunks(*given))
    case "between renames": journal_receiver.put_in_place = lambda *given: die(place(*given))
    case "in the receipt": mirror.write_at = write_half
ChannelServer(ChannelEvents(lambda: None), listen="127.0.0.1")
threading.Event().wait()
"""


@pytest.mark.parametrize("instant", ["in a folder", "between renames", "in the receipt"])
def test_a_controller_killed_during_a_delivery_loses_nothing(rig, pilot, instant):
    rig.shut()
    command = "mkdir d; echo x | tee d/a d/b f"
    token = pilot.order(command, outputs=["d", "f"], marks=(DIRECTORY, 0))
    doomed = subprocess.run([sys.executable, "-c", DOOMED, instant], timeout=60)
    assert doomed.returncode == -signal.SIGKILL
    assert not pilot.find(Receipt)
    assert contents("d") in ({}, {"a": b"x\n", "b": b"x\n"})
    rig.open()
    assert pilot.receipt(token).log.length == 2
    assert sorted(os.listdir()) == [os.path.dirname(contact.CONTACT), "d", "f"]
    assert contents("d") == {"a": b"x\n", "b": b"x\n"}
    journal = pilot.spool.journal
    assert Path(journal).read_bytes() == (pilot.folder / journal).read_bytes()
