import os
import socket
import subprocess

import pytest

from jobyard.formats.htcondor.reading import FileReader


@pytest.fixture(autouse=True)
def harmless(tmp_path, monkeypatch):
    """Random input is only ever read: it can start no process, and open no connection."""

    def forbidden(*arguments, **_):
        raise AssertionError(f"a parser reached outside, with {arguments}")

    monkeypatch.chdir(tmp_path)
    for name in "XDG_CONFIG_HOME", "XDG_STATE_HOME":
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setattr(FileReader, "output_of", lambda *_: "a = 1\n")
    monkeypatch.setattr(subprocess.Popen, "__init__", forbidden)
    for name in "system", "fork", "posix_spawn", "posix_spawnp":
        monkeypatch.setattr(os, name, forbidden)
    monkeypatch.setattr(socket.socket, "connect", forbidden)
    monkeypatch.setattr(socket, "getaddrinfo", forbidden)
