"""Commands and files on another machine, through the user's own OpenSSH."""

from __future__ import annotations

import os
import re
import shlex
import tarfile
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, cast

from jobyard.backends.ssh_connection import SshConnection
from jobyard.backends.transport import NoAnswer, Reply, Transport, is_inherited
from jobyard.system.files import Gate, no_gate, remove_quietly
from jobyard.transfer import archive
from jobyard.transfer.rename import put_all_in_place

_PULLING = ".jobyard-pulling."  # starts the name of the folder in which a pull arrives
# Each script takes its arguments as $1, $2...
_WRITE = """
mkdir -p -- "$(dirname -- "$1")" && printf %s "$2" >"$1.$$" &&
    { [ -z "$3" ] || chmod -- u+x "$1.$$"; } && mv -f -- "$1.$$" "$1"
"""
_SEND = f"""{archive.PACK}
if [ -e "$1" ]; then CDPATH= cd -- "$1" && shift || exit; else set --; fi
pack "$@"
"""


class SshTransport(Transport):
    """Runs commands on a host, and copies files to and from it.

    One command and one copy may run at a time, which fits a server with `MaxSessions 2`. `push` and
    `pull` take paths relative to the folders, and replace what has the same name. They raise
    `NoAnswer` if the link fails, and `OSError` if a disk does.
    """

    def __init__(self, host: str, config_file: str | None = None) -> None:
        self.host = host
        self._connection = SshConnection(host, config_file)
        self._commanding = threading.Lock()
        self._copying = threading.Lock()
        self._inherited: list[str] | None = None

    def run(self, argv: Sequence[str], *, stdin: str = "", timeout: float = 180) -> Reply:
        if self._inherited is None:
            names = re.findall(r"^(\w+)=", self._script("env", timeout).stdout, re.M | re.ASCII)
            self._inherited = list(filter(is_inherited, names))
        unset = "".join(f"unset {name}; " for name in self._inherited)
        # The input travels inside the script, so a dropped link cannot feed a command half of it.
        command = f"printf %s {shlex.quote(stdin)} 2>/dev/null | exec {shlex.join(argv)}"
        return self._script(unset + command, timeout)

    def write(self, path: str, text: str, *, executable: bool = False) -> None:
        reply = self._script(_with(_WRITE, path, text, "yes" if executable else ""), 180)
        if reply.status != 0:
            raise NoAnswer(f"cannot write {path} on {self.host}: {reply.stderr.strip()}")

    def push(self, local_folder: str | Path, remote_folder: str, paths: Sequence[str]) -> None:
        """Copy paths to the other machine."""
        asked = archive.as_arguments(paths)
        script = _with(archive.UNPACK, remote_folder, *asked)
        with self._copying, self._connection.session(script) as session:
            with suppress(ConnectionError):  # the reply says why it stopped listening
                archive.pack(cast(IO[bytes], session), str(local_folder), asked)
            self._check(session.finish(), "to")

    def pull(
        self,
        remote_folder: str,
        local_folder: str | Path,
        paths: Sequence[str],
        gate: Gate = no_gate,
    ) -> list[str]:
        """Copy those of the paths that exist from the other machine, and return them."""
        os.makedirs(local_folder, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=_PULLING, dir=local_folder) as folder:
            self._fetch(remote_folder, drafts := f"{folder}/files", archive.as_arguments(paths))
            return put_all_in_place(drafts, str(local_folder), paths, gate)

    def remove_drafts(self, local_folder: str) -> None:
        """Delete what pulls into this folder left when they were killed."""
        for draft in Path(local_folder).glob(f"{_PULLING}*"):
            remove_quietly(str(draft))

    def close(self) -> None:
        self._connection.close()

    def _script(self, script: str, timeout: float) -> Reply:
        with self._commanding, self._connection.session(script, timeout) as session:
            return session.finish()

    def _fetch(self, remote_folder: str, drafts: str, asked: list[str]) -> None:
        script = _with(_SEND, remote_folder, *asked)
        with self._copying, self._connection.session(script) as session:
            try:
                archive.unpack(cast(IO[bytes], session), drafts, asked)
            except tarfile.TarError as error:
                if not isinstance(error, tarfile.ExtractError):
                    self._check(session.finish(), "from")  # why the stream broke off
                raise OSError(f"cannot copy from {self.host}: {error}") from None
            self._check(session.finish(), "from")

    def _check(self, reply: Reply, direction: str) -> None:
        if reply.status != 0:
            said = reply.stderr.strip().partition("\n")[0] or f"exit code {reply.status}"
            raise OSError(f"cannot copy {direction} {self.host}: {said}")


def _with(script: str, *arguments: str) -> str:
    return f"set -- {shlex.join(arguments)}{script}"
