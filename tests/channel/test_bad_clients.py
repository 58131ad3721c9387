"""Each of these is dropped, and a real pilot goes on working beside it."""

import contextlib
import os
import socket
import ssl
from hashlib import sha256
from pathlib import Path

import msgspec
import pytest
from support.project import until

from jobyard.channel import contact, protocol, server
from jobyard.channel.client import connect
from jobyard.channel.connection import SocketConnection
from jobyard.channel.protocol import (
    VERSION,
    Checksum,
    ConnectionLost,
    Data,
    End,
    FileRequest,
    Hello,
    LineChunk,
    Output,
    Ping,
    ProtocolError,
    Pull,
    Stored,
    TreeFile,
    TreeFolder,
    Wakeup,
)
from jobyard.channel.secret import make_secret, tls_context
from jobyard.model.files import FileState
from jobyard.model.messages import Header, Left, LogSpan, Receipt, Returned, Started
from jobyard.model.outcome import Cause, Outcome
from jobyard.system.mailbox import cksum, frame

SUCCESS = Outcome(Cause.SUCCESS)


@pytest.fixture(autouse=True)
def bystander(rig):
    pilot = rig.pilot(sandboxed=False)
    yield pilot
    assert pilot.run("true").outcome.cause is Cause.SUCCESS
    assert pilot.name not in rig.dropped()


@pytest.fixture
def sockets():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def plain(sockets):
    return lambda: sockets(socket.create_connection(("127.0.0.1", contact.read().port), 60))


@pytest.fixture
def join(sockets):
    def join(name, role):
        connection, _ = connect(contact.CONTACT, Hello(VERSION, name, role, "owner"))
        sockets(connection.socket)
        return connection

    return join


def assert_dropped(connection):
    with pytest.raises((ConnectionLost, ProtocolError)) as caught:
        connection.receive()
    assert "timed out" not in str(caught.value)


def file(name=b""):
    return TreeFile(name, 0o644, 1, 0), Data(b"x"), Checksum(sha256(b"x").digest())


@pytest.mark.parametrize("has_a_key", [False, True])
def test_a_client_without_the_secret(rig, plain, sockets, has_a_key):
    context = tls_context(make_secret(), server=False) if has_a_key else None
    context = context or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    for _ in range(3):
        connection = SocketConnection(sockets(context.wrap_socket(plain())))
        with contextlib.suppress(ConnectionLost):
            connection.send(Hello(VERSION, "new/0", "journal"))
        assert_dropped(connection)
    until(rig.problems)
    assert rig.problems().count("does not hold this run's secret") == 1
    assert not rig.newcomers()


def test_a_pilot_does_not_trust_a_controller_with_another_secret(rig):
    other = msgspec.structs.replace(contact.read(), secret=make_secret())
    (path := rig.root / "other.json").write_bytes(msgspec.json.encode(other))
    with pytest.raises(ConnectionLost, match="has another secret"):
        connect(str(path), Hello(VERSION, "new/0"))


def test_a_client_that_does_not_speak_tls(rig, plain):
    plain().sendall(b"GET / HTTP/1.0\r\n\r\n")
    assert "A connection from 127.0.0.1 was dropped" in until(rig.problems)


def test_silent_clients_are_capped_and_then_dropped(rig, plain, join, monkeypatch):
    monkeypatch.setattr(server, "MOST_HANDSHAKES", 4)
    monkeypatch.setattr(server, "HANDSHAKE", 1.0)
    silent = [plain() for _ in range(6)]
    join("new/0", "bell")
    silent[0].setblocking(False)
    assert silent[0].recv(1) == b""  # it had to go before the pilot had a place
    assert silent[-1].recv(1) == b""


@pytest.mark.parametrize("role", ["bell", "inbox", "journal"])
@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\0\0\0\3\xc1\xc1\xc1", "garbled"),
        (b"\0\0\0\0", "garbled"),
        (b"\xff\xff\xff\xff", "frame of more than"),
        (b"\0\0\0\x0a\x81\xa4type\xa3end", "out of turn"),
    ],
    ids=["garbled", "empty", "oversized", "misplaced"],
)
def test_a_bad_frame(rig, join, role, data, words):
    connection = join("new/0", role)
    connection.socket.sendall(data)
    assert_dropped(connection)
    assert words in rig.problems()


def test_another_version(rig):
    with pytest.raises(ConnectionLost, match=r"version 99\.1 .* use the same version of Jobyard"):
        connect(contact.CONTACT, Hello("99.1", "new/0"))
    assert "version 99.1" in rig.problems()


def test_names_that_are_not_an_allocation(rig, join):
    for name in "", "../0", "a/../b", "/tmp/0", "a/0\n", "a":
        with pytest.raises(ConnectionLost, match="not the name of an allocation"):
            join(name, "journal")
    assert len(os.listdir(".jobyard/allocations")) == 1


def test_a_silent_pilot_is_dropped_and_a_second_replaces_the_first(rig, join):
    first, second = join("new/0", "bell"), join("new/0", "bell")
    assert_dropped(first)
    rig.server.wake("new/0")
    second.expect(Wakeup)
    second.send(Ping())
    second.expect(Ping)
    assert not rig.dropped()
    rig.server._peers["new/0", "bell"].last_heard -= protocol.SILENCE
    assert until(rig.dropped) == {"new/0"}


def lines(*entries):
    return LineChunk(b"".join(map(frame, entries)))


UNKNOWN = b'{"type":"unknown"}'
OFFENCES = {
    "undeclared": lambda t: [Output(t, "other"), *file(), End()],
    "an input": lambda t: [Output(t, "in"), *file(), End()],
    "outside": lambda t: [Output(t, "../outside"), *file(), End()],
    "another's output": lambda t: [Output(t + 1, "theirs"), *file(), End()],
    "climbing out": lambda t: [Output(t, "out"), TreeFolder(b"", 0o755), *file(b"../../x"), End()],
    "absolute member": lambda t: [Output(t, "out"), TreeFolder(b"", 0o755), *file(b"/x/y"), End()],
    "damaged": lambda t: [
        *(Output(t, "out"), *file()[:2], Checksum(b"no"), End()),
        lines(Receipt(t, SUCCESS)),
    ],
    "no receipt": lambda t: [Output(t, "out"), *file(), End(), lines(Started(t, 0))],
    "another's receipt": lambda t: [lines(Receipt(t + 1, SUCCESS))],
    "another's start": lambda t: [lines(Started(t + 1, 0))],
    "another's return": lambda t: [lines(Returned([t + 1]))],
    "another's log": lambda t: [lines(Receipt(t, SUCCESS, log=LogSpan("../../state.db", 0, 1)))],
    "vouching": lambda t: [lines(Receipt(t, SUCCESS, (FileState("in", "", 0, 0, 0, 0),)))],
    "unreadable line": lambda t: [LineChunk(b"%d %s\n" % (cksum(UNKNOWN), UNKNOWN))],
    "newer journal": lambda t: [lines(Header(99))],
    "half a line": lambda t: [LineChunk(b"123 {")],
}


@pytest.mark.parametrize("offence", OFFENCES)
def test_a_pilot_may_deliver_only_what_its_orders_declare(rig, join, offence):
    pilot, other = (rig.allocation(sandboxed=True).prepare() for _ in range(2))
    token = pilot.order("true", ["in"], ["out", "../outside"])
    other.order("true", outputs=["theirs"])
    connection = join(pilot.name, "journal")
    connection.send(*OFFENCES[offence](token), Ping())
    assert_dropped(connection)
    assert pilot.name in rig.problems()
    assert os.listdir() == [".jobyard"] and not Path("../outside").exists()
    assert sorted(os.listdir(pilot.spool.folder)) == ["0.claim", "0.inbox"]


def test_an_order_that_has_its_receipt_permits_nothing_more(rig, join):
    pilot = rig.allocation(sandboxed=True).prepare()
    token = pilot.order("true", outputs=["out"])
    connection = join(pilot.name, "journal")
    connection.send(Output(token, "out"), *file(), End(), lines(Receipt(token, SUCCESS)), Ping())
    connection.expect(Stored)
    assert Path("out").read_text() == "x"
    for _ in "on this connection", "on the next":
        connection.send(Output(token, "out"))
        with pytest.raises(ProtocolError, match="does not hold"):
            connection.receive()
        connection = join(pilot.name, "journal")


@pytest.mark.parametrize("path", ["private", contact.CONTACT, "in/../private", "../outside"])
def test_a_pilot_gets_only_what_its_orders_name(rig, join, path):
    pilot = rig.allocation(sandboxed=True).prepare()
    Path("private").write_text("x")
    token = pilot.order("true", ["in", "../outside"])
    connection = join(pilot.name, "inbox")
    connection.send(Pull(0, b""), FileRequest(token, [path]))
    connection.expect(LineChunk)
    with pytest.raises(ProtocolError, match="does not name"):
        connection.receive()


def test_an_inbox_that_has_diverged_is_not_added_to(rig, join):
    connection = join(rig.allocation(sandboxed=True).prepare().name, "inbox")
    connection.send(Pull(5, b"other"))
    with pytest.raises(ProtocolError, match="not a copy"):
        connection.receive()


def test_a_pilot_that_has_left_hears_so_even_if_its_claim_has_gone(rig, join):
    pilot = rig.allocation(sandboxed=True).prepare()
    connection = join(pilot.name, "journal")
    connection.send(lines(Left()))
    until(lambda: pilot.find(Left))
    os.unlink(pilot.spool.claim)
    connection.send(Ping())
    assert connection.expect(Stored).size == len(frame(Left()))
