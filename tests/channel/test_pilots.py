"""Wake-ups, leaving and rejoining, for both kinds of pilot."""

import os
import signal
import socket
from pathlib import Path

import pytest
from support.project import until

from jobyard.channel import contact
from jobyard.model.messages import Close, Joined, Left, Started
from jobyard.model.outcome import Cause
from jobyard.system.claim import fence

both = pytest.mark.parametrize("sandboxed", [False, True], ids=["shared", "sandboxed"])
GATE = "until [ -e go ] || [ ! -e /proc/$PPID ]; do sleep 0.02; done"


@both
def test_wakeups_carry_orders_out_and_news_back(rig, sandboxed):
    pilot = rig.pilot(sandboxed)
    until(lambda: pilot.find(Joined) and pilot.name in rig.news())
    for number in range(3):
        rig.woken.clear()  # first: news that is left untaken keeps later news from waking
        rig.news()
        assert pilot.run(f"echo {number} > out", outputs=["out"]).outcome.cause is Cause.SUCCESS
        assert Path("out").read_text() == f"{number}\n"
        assert rig.woken.wait(60)
        until(lambda: pilot.name in rig.news())
        os.unlink("out")
    pilot.tell(Close())
    assert pilot.status() == 0
    assert pilot.find(Left)
    until(lambda: pilot.name in rig.dropped())
    assert not rig.server.is_connected(pilot.name)
    assert (rig.problems(), rig.newcomers()) == ("", [])


@both
def test_a_pilot_rejoins_on_the_same_port_with_what_ended_meanwhile(rig, sandboxed):
    pilot, before = rig.pilot(sandboxed), contact.read()
    token = pilot.order(f"{GATE}; echo once >> out", outputs=["out"])
    until(lambda: pilot.find(Started, token))
    rig.shut()
    (pilot.folder / "go").touch()
    until(lambda: b'"receipt"' in (pilot.folder / pilot.spool.journal).read_bytes())
    later = pilot.order("true")
    rig.open()
    assert contact.read() == before
    pilot.connected().receipt(token)
    assert pilot.receipt(later).outcome.cause is Cause.SUCCESS
    assert Path("out").read_text() == "once\n"


@both
def test_a_pilot_follows_the_contact_file_to_another_port(rig, sandboxed):
    pilot, port = rig.pilot(sandboxed), contact.read().port
    rig.shut()
    with socket.create_server(("127.0.0.1", port)):
        rig.open()
    assert contact.read().port != port
    if sandboxed:
        (pilot.folder / contact.CONTACT).write_bytes(Path(contact.CONTACT).read_bytes())
    assert pilot.connected().run("true").outcome.cause is Cause.SUCCESS


def test_a_shared_pilot_works_without_a_channel_and_joins_one_that_appears(rig):
    rig.shut()
    contact.forget()
    pilot = rig.allocation(sandboxed=False).prepare().start()
    for _ in range(2):
        assert pilot.run("true").outcome.cause is Cause.SUCCESS
    rig.open()
    assert pilot.connected().run("true").outcome.cause is Cause.SUCCESS


@both
def test_the_relay_ends_with_a_killed_worker(rig, sandboxed):
    pilot = rig.pilot(sandboxed)
    pilot.process.kill()
    assert pilot.status() == 0


def test_receipts_are_delivered_after_sigterm(rig):
    pilot = rig.pilot(sandboxed=True)
    token = pilot.order(f"echo half > out; {GATE}", outputs=["out"])
    until((pilot.folder / "out").exists)
    os.killpg(pilot.process.pid, signal.SIGTERM)
    assert pilot.status() == 0
    assert pilot.receipt(token).outcome.cause is Cause.PREEMPTED
    assert pilot.find(Left)


def test_a_sandboxed_pilot_waits_only_so_long_for_a_controller(rig):
    pilot = rig.pilot(sandboxed=True, patience=0.1)
    token = pilot.order(GATE)
    until(lambda: pilot.find(Started, token))
    rig.shut()
    pilot.process.terminate()
    assert pilot.status() == 1
    assert "no controller took" in pilot.errors.read_text()


def test_a_dismissed_pilot_does_not_wait_for_a_controller_that_has_finished(rig):
    pilot = rig.pilot(sandboxed=True, patience=3600)
    pilot.run("true")
    pilot.tell(Close())
    rig.shut()
    assert pilot.status() == 0


def test_a_sandboxed_pilot_that_never_connects_says_why_and_ends_its_worker(rig):
    rig.shut()
    pilot = rig.allocation(sandboxed=True).start(first_connection=1)
    assert pilot.status() == 3
    pilot.process.wait(60)
    assert "cannot reach the controller: 127.0.0.1 port" in pilot.errors.read_text()


def test_a_newcomer_is_announced_until_it_has_an_inbox(rig):
    pilot = rig.allocation(sandboxed=True).start().connected()
    assert rig.newcomers() == [pilot.name]
    assert rig.newcomers() == []
    rig.shut()
    rig.open()
    until(lambda: rig.newcomers() == [pilot.name])
    assert pilot.prepare().run("true").outcome.cause is Cause.SUCCESS


def test_a_duplicate_and_a_fenced_pilot_get_no_orders(rig):
    first = rig.pilot(sandboxed=True)
    first.run("true")
    fenced = rig.allocation(sandboxed=True).prepare()
    assert fence(fenced.name) and not fence(first.name)
    for pilot in fenced.start(), rig.allocation(True, first.name).start():
        assert pilot.status() == 3
        assert "belongs to another pilot" in pilot.errors.read_text()
        assert not (pilot.folder / pilot.spool.inbox).exists()
    assert first.run("true").outcome.cause is Cause.SUCCESS


def test_a_disowned_pilot_can_deliver_nothing(rig):
    pilot = rig.pilot(sandboxed=True)
    token = pilot.order(f"{GATE}; echo late > out", outputs=["out"])
    until(lambda: pilot.find(Started, token))
    Path(pilot.spool.claim).write_text("void")
    (pilot.folder / "go").touch()
    assert pilot.status() == 3
    assert not Path("out").exists()
