"""One multiplexed OpenSSH connection, and `sh` scripts run over it."""

from __future__ import annotations

import math
import os
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import IO

from jobyard.backends.transport import NoAnswer, Reply, clean_environment
from jobyard.model.errors import JobyardError

# All that the login shell parses, be it csh or fish. The script follows as one line of input, so
# a script that is cut short does not run at all, and the rest of the input is left for it.
_BOOTSTRAP = """exec /bin/sh -c 'IFS= read -r line && eval "$(printf %b "$line")"'"""
_MASTER_OPTIONS = (
    "ControlMaster=yes",
    "ControlPersist=1h",  # bounds the life of a connection whose controller was killed
    "ConnectTimeout=20",
    "ServerAliveInterval=15",
    "ServerAliveCountMax=4",
)
_LOGIN_TIMEOUT = 300  # time for a person to find a second factor
_LONGEST_SOCKET_FOLDER = 50


class SessionRefused(NoAnswer):
    """The server had no free session, so nothing ran."""


class Session:
    """One running script. Marks set its output apart from banners and rc files' chatter."""

    def __init__(self, host: str, argv: list[str], errors: IO[bytes], timeout: float) -> None:
        self._host, self._errors = host, errors
        self._mark = secrets.token_hex(16)
        self._tail = b""
        self._timed_out = False
        # The master keeps a killed client's streams open. A socket can be shut from this side.
        self._socket, theirs = socket.socketpair()
        self._output = self._socket.makefile("rb")
        with theirs:
            self._process = subprocess.Popen(
                argv,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=errors,
                env=clean_environment(),
                start_new_session=True,
            )
        self._timer = threading.Timer(min(timeout, threading.TIMEOUT_MAX), self._expire)
        self._timer.daemon = True
        self._timer.start()

    def start(self, script: str) -> None:
        mark = self._mark
        framed = f'echo {mark}; echo {mark} >&2; ({script}\n); echo "{mark} $?"; echo {mark} >&2'
        line = re.sub(rb"[^ -\[\]-~]", lambda m: b"\\0%03o" % m[0][0], os.fsencode(framed))
        with suppress(ConnectionError):
            self.write(line + b"\n")
        with suppress(ConnectionError):
            if any(line.endswith(f"{mark}\n".encode()) for line in self._output):
                return
        raise self._no_answer()

    def write(self, data: bytes) -> None:
        self._socket.sendall(data)

    def read(self, size: int = -1) -> bytes:
        data = bytearray()
        with suppress(ConnectionError):  # input was left unread; what came before still counts
            while len(data) != size and (more := self._output.read1(max(size - len(data), -1))):
                data += more
        self._tail = (self._tail + data)[-(1 << 16) :]
        return bytes(data)

    def finish(self) -> Reply:
        """The script's status, and the output that has not been read yet."""
        self._shut(socket.SHUT_WR)
        rest = self.read()
        ending = re.search(rf"{self._mark} (\d+)\n".encode(), self._tail)
        if not ending:
            raise self._no_answer()
        stdout = rest.partition(self._mark.encode())[0].decode(errors="replace")
        _, stderr, *_ = *self._stderr().split(f"{self._mark}\n"), ""
        return Reply(int(ending[1]), stdout, stderr)

    def close(self) -> None:
        self._timer.cancel()
        self._process.kill()
        self._process.wait()
        self._output.close()
        self._socket.close()

    def _expire(self) -> None:
        self._timed_out = True
        self._process.kill()
        self._shut(socket.SHUT_RDWR)

    def _shut(self, how: int) -> None:
        with suppress(OSError):
            self._socket.shutdown(how)

    def _stderr(self) -> str:
        self._process.wait()
        self._errors.seek(0)
        return self._errors.read().decode(errors="replace")

    def _no_answer(self) -> NoAnswer:
        said, started, _ = self._stderr().partition(self._mark)
        if self._timed_out:
            return NoAnswer(f"{self._host}: the command timed out")
        if started:
            return NoAnswer(f"{self._host}: the connection was lost")
        if "Session open refused" in said:
            return SessionRefused(f"{self._host}: the server refused a session")
        return NoAnswer(f"{self._host}: {_last_line(said) or 'no answer'}")


class SshConnection:
    def __init__(self, host: str, config_file: str | None) -> None:
        if not re.fullmatch(r"\w[\w.@:%+-]*", host):
            raise JobyardError(f"{host!r} is not a host name", "Write it as you would for ssh.")
        if not shutil.which("ssh"):
            raise JobyardError("cannot find ssh", "Install the OpenSSH client.")
        self.host = host
        self._config = ["-F", os.path.expanduser(config_file)] if config_file else []
        self._folder = ""
        self._lock = threading.Lock()

    @contextmanager
    def session(self, script: str, timeout: float = math.inf) -> Iterator[Session]:
        # A server frees a session a moment after it ends, or, if its command hangs, never.
        for pause in (0.1, 0.5, 2, 0, None):
            if pause is None:
                self.close()
            with self._spawn(timeout) as session:
                try:
                    session.start(script)
                except SessionRefused:
                    if pause is None:
                        raise
                    time.sleep(pause)
                else:
                    yield session
                    return

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    @contextmanager
    def _spawn(self, timeout: float) -> Iterator[Session]:
        with self._lock:
            if not self._connected():
                self._disconnect()
                self._connect()
            # Without its master, ssh would log in afresh and perhaps prompt for a second factor.
            argv = [*self._ssh("ControlMaster=no", "ProxyCommand=false"), self.host, _BOOTSTRAP]
        with (
            tempfile.TemporaryFile() as errors,
            closing(Session(self.host, argv, errors, timeout)) as session,
        ):
            yield session

    def _ssh(self, *options: str) -> list[str]:
        options += ("RemoteCommand=none", "RequestTTY=no", "ClearAllForwardings=yes")
        flags = [f"-o{option}" for option in options]
        return ["ssh", *self._config, "-S", f"{self._folder}/socket", *flags]

    def _connected(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return bool(self._folder) and probe.connect_ex(f"{self._folder}/socket") == 0

    def _connect(self) -> None:
        parent = tempfile.gettempdir()
        if len(parent) > _LONGEST_SOCKET_FOLDER or not re.fullmatch(r"[\w/.-]+", parent, re.ASCII):
            parent = "/tmp"
        self._folder = tempfile.mkdtemp(prefix="jobyard-ssh-", dir=parent)
        # The login keeps the terminal, for prompts, but Ctrl-C must not cut a jump host's link.
        shield = ["/bin/sh", "-c", 'trap "" INT; exec "$@"', "sh"]
        with tempfile.TemporaryFile() as errors:  # the master would hold a pipe open
            with suppress(subprocess.TimeoutExpired):
                subprocess.run(
                    [*shield, *self._ssh(*_MASTER_OPTIONS), "-fN", self.host],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=errors,
                    env=clean_environment(),
                    timeout=_LOGIN_TIMEOUT,
                )
            if not self._connected():
                self._disconnect()
                errors.seek(0)
                said = _last_line(errors.read().decode(errors="replace"))
                raise NoAnswer(f"cannot log in to {self.host}: {said or 'no answer'}")

    def _disconnect(self) -> None:
        if self._connected():
            with suppress(subprocess.TimeoutExpired):
                argv = [*self._ssh(), "-Oexit", self.host]
                subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=10)
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._folder = ""


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
