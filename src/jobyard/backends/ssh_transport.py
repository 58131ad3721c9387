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
from pathlib import Path, PurePosixPath
from typing import IO, cast

from jobyard.backends import ssh_archive
from jobyard.backends.ssh_archive import FILES, STAGING, WHOLE
from jobyard.backends.ssh_link import Link
from jobyard.backends.transport import NoAnswer, Reply, Transport, is_inherited

# Each script takes its arguments as $1, $2...
_WRITE = """
mkdir -p -- "$(dirname -- "$1")" && printf %s "$2" >"$1.$$" &&
    { [ -z "$3" ] || chmod -- u+x "$1.$$"; } && mv -f -- "$1.$$" "$1"
"""
_RECEIVE = f"""
mkdir -p -- "$1" && CDPATH= cd -- "$1" && shift && staging=$(mktemp -d {STAGING}XXXXXX) || exit
trap 'rm -rf "$staging"' EXIT
trap 'exit 1' HUP PIPE TERM
tar -xpf - -C "$staging" && [ -e "$staging/{WHOLE}" ] || exit
for path do
    whole=$staging/{FILES}/$path
    [ -d "${{path%/*}}" ] || mkdir -p "${{path%/*}}" || exit
    if [ -d "$path" ] || {{ [ -d "$whole" ] && [ -e "$path" -o -h "$path" ]; }}; then
        mv "$path" "$(mktemp -d "$staging/XXXXXX")/replaced" || exit
    fi
    mv -f "$whole" "$path" || exit
done
"""
_SEND = """
if [ -e "$1" ]; then CDPATH= cd -- "$1" && shift || exit; else set --; fi
for path do [ ! -e "$path" ] || printf '%s\\0' "$path"; done | tar -chf - --null -T -
"""


class SshTransport(Transport):
    """One command and one copy may run at a time, which fits a server with `MaxSessions 2`.

    `push` and `pull` take paths relative to the folders, follow symbolic links and replace what
    has the same name. They raise `NoAnswer` if the link fails, and `OSError` if a disk does.
    """

    def __init__(self, host: str, config_file: str | None = None) -> None:
        self.host = host
        self._link = Link(host, config_file)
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
        asked = ssh_archive.outermost(paths)
        script = _with(_RECEIVE, remote_folder, *_dotted(asked))
        with self._copying, self._link.session(script) as session:
            with suppress(ConnectionError):  # the reply says why it stopped listening
                ssh_archive.pack(cast(IO[bytes], session), Path(local_folder), asked)
            self._check(session.finish(), "to")

    def pull(self, remote_folder: str, local_folder: str | Path, paths: Sequence[str]) -> list[str]:
        """Copy those of the paths that exist, and return them."""
        asked = ssh_archive.outermost(paths)
        os.makedirs(local_folder, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=STAGING, dir=local_folder) as staging:
            arrived = Path(staging, FILES)
            self._fetch(remote_folder, arrived, asked)
            existing = [path for path in paths if (arrived / path).exists()]
            for path in asked:
                if (arrived / path).exists():
                    final = Path(local_folder, path)
                    ssh_archive.move_into_place(arrived / path, final, Path(staging))
        return existing

    def close(self) -> None:
        self._link.close()

    def _script(self, script: str, timeout: float) -> Reply:
        with self._commanding, self._link.session(script, timeout) as session:
            return session.finish()

    def _fetch(self, remote_folder: str, staging: Path, asked: list[PurePosixPath]) -> None:
        script = _with(_SEND, remote_folder, *_dotted(asked))
        with self._copying, self._link.session(script) as session:
            try:
                ssh_archive.unpack(cast(IO[bytes], session), staging, set(asked))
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


def _dotted(paths: Sequence[PurePosixPath]) -> list[str]:
    """No command takes `./-x` for an option."""
    return [f"./{path}" for path in paths]
