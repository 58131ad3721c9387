"""Listening, the contact file, and many connections."""

import os
import resource
import socket
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from support.project import until

from jobyard.channel import contact, listener, protocol
from jobyard.channel import server as channel_server
from jobyard.channel.connection import SocketConnection
from jobyard.channel.protocol import VERSION, Hello, Welcome
from jobyard.channel.secret import tls_context
from jobyard.channel.server import ChannelServer
from jobyard.model.errors import JobyardError


def test_the_secret_is_private_and_lasts_until_it_is_forgotten(rig):
    first = contact.read()
    assert contact.files() == [contact.CONTACT]
    assert stat.S_IMODE(os.stat(contact.CONTACT).st_mode) == 0o600
    assert "PRIVATE" in first.secret and "PRIVATE" not in repr(first)
    rig.shut()
    rig.open()
    assert contact.read() == first
    rig.shut()
    contact.forget()
    assert os.listdir(".jobyard") == []
    rig.open()
    assert contact.read().secret != first.secret


@pytest.mark.parametrize(
    "text", ["", "[]", '{"version": 2}', '{"addresses": [], "port": 1, "secret": "no"}']
)
def test_a_contact_file_that_cannot_be_used_is_replaced(rig, text):
    rig.shut()
    Path(contact.CONTACT).write_text(text)
    rig.open()
    assert "PRIVATE" in contact.read().secret


def test_a_port_that_was_asked_for_is_the_only_one_tried(rig):
    before = contact.read()
    with pytest.raises(OSError, match="in use"):
        ChannelServer(rig.events, listen="127.0.0.1", port=before.port)
    with pytest.raises(JobyardError, match="not a port"):
        ChannelServer(rig.events, listen="127.0.0.1", port=70000)
    assert contact.read() == before


def test_by_default_it_listens_only_where_the_host_name_points(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "localhost")
    server, addresses = listener.listen_on("", [0])
    with server:
        assert server.getsockname()[0] == "127.0.0.1"
        assert addresses == ("127.0.0.1", "localhost")


def test_time_that_the_controller_loses_is_not_held_against_a_handshake(rig, monkeypatch):
    monkeypatch.setattr(channel_server, "HANDSHAKE", 2.0)
    found, has_stalled = contact.read(), threading.Event()
    with socket.create_connection(("127.0.0.1", found.port), 60) as plain:
        until(lambda: rig.server._handshakes)
        rig.server._call_in_loop(lambda: (time.sleep(2.1), has_stalled.set()))
        has_stalled.wait()
        with tls_context(found.secret, server=False).wrap_socket(plain) as secured:
            connection = SocketConnection(secured)
            connection.send(Hello(VERSION, "new/0"))
            assert connection.receive() == Welcome()


CROWD = """
import resource, sys
from jobyard.channel.contact import CONTACT
from jobyard.channel.client import connect
from jobyard.channel.protocol import VERSION, Hello, Wakeup

resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
connections = [connect(CONTACT, Hello(VERSION, f"crowd/{n}"))[0] for n in range(1100)]
for connection in connections:
    connection.send(connection.expect(Wakeup))
sys.stdin.read()
"""


@pytest.mark.timeout(600)  # So many handshakes take minutes on a busy machine.
@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 4096, reason="too few files")
def test_1100_pilots_fit_under_the_usual_limit_and_leave_the_low_descriptors_free(rig, monkeypatch):
    monkeypatch.setattr(protocol, "SILENCE", 3600.0)  # these pilots send no pings
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    names = {f"crowd/{n}" for n in range(1100)}

    def hear_all():
        heard = set()
        while heard != names:  # as long as it takes, while there is progress
            heard |= until(lambda: set(rig.news()) - heard)  # noqa: B023

    crowd = subprocess.Popen([sys.executable, "-c", CROWD], stdin=subprocess.PIPE)
    try:
        hear_all()
        with open(os.devnull) as file:
            assert file.fileno() < 1024
        for name in names:
            rig.server.wake(name)
        hear_all()
    finally:
        crowd.kill()
        crowd.communicate()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_relay_loads_nothing_heavy():
    modules = "jobyard.pilot, jobyard.channel.relay, jobyard.channel.sandbox"
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"asyncio", "cryptography", "jobyard.channel.server"}
