"""The controller's end of one client's files."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import time
from hashlib import sha256
from typing import Final

from jobyard.model.layout import QUEUE
from jobyard.model.messages import Message
from jobyard.model.queue import ClientHello, ClientRequest
from jobyard.model.records import Run, RunKind
from jobyard.store.queue_files import PRIVATE, ClientFiles
from jobyard.system.claim import heartbeat
from jobyard.system.files import write_whole
from jobyard.system.mailbox import Reader, Writer
from jobyard.system.process_id import ProcessId
from jobyard.system.processes import UMASK, current_umask, inherited_environment

ENVIRONMENT: Final = ".environment"
_SILENCE: Final = 90.0  # seconds after which a client on another machine counts as dead
# What a terminal, a scheduler or Jobyard sets is not the client's to give to its jobs.
_NEVER_PASSED: Final = re.compile(
    rb"_|SHLVL|(OLD)?PWD|HOST(NAME)?|COLUMNS|LINES|SSH_(CLIENT|CONNECTION|TTY)"
    rb"|(JOBYARD|SLURMD?|OAR|PBS|LSB|SGE|_CONDOR)_\w+"
)
_OF_THIS_MACHINE: Final = re.compile(rb"\w+_VISIBLE_DEVICES|XDG_RUNTIME_DIR|KRB5CCNAME")


class ClientConnection:
    def __init__(
        self, files: ClientFiles, requests: Reader[ClientRequest], hello: ClientHello, run: Run
    ) -> None:
        self.files = files
        self.requests = requests
        self.hello = hello
        self.run = run
        self.has_left = False
        self.is_halted = False
        self.unfinished = 0  # of its durable jobs
        self.has_failures = False
        self._process = ProcessId.parse(hello.process)
        self._news = Writer(files.news, keep_open=hello.kind is not RunKind.SUBMIT)
        self._has_news = False
        self._heard = 0.0, 0.0  # its last heartbeat, and when that was first seen
        self._environment_files: dict[bool, str] = {}

    @property
    def is_run(self) -> bool:
        return self.hello.kind is RunKind.JOINED

    @property
    def share(self) -> str:
        return self.run.share

    def tell(self, news: Message) -> None:
        """Add news, which goes out after the next commit."""
        if not self.has_left:
            self._news.add(news)
            self._has_news = True

    def send_news(self) -> None:
        if self._has_news:
            self._news.flush()
            self._has_news = False
            if self._process and self.is_run:
                self._process.wake()

    def is_alive(self, *, server_is_steady: bool) -> bool:
        if self._process and self._process.is_local:
            return bool(self._process.is_alive())
        beat, now = heartbeat(self.files.requests), time.monotonic()
        if beat != self._heard[0] or not server_is_steady:
            self._heard = beat, now
        return now - self._heard[1] < _SILENCE

    def environment_file(self, *, is_local: bool) -> str:
        """Write how the client's variables differ from ours, for `sh`. Nothing if they do not."""
        if is_local not in self._environment_files:
            ours = inherited_environment()
            theirs = {
                name: value
                for name, _, value in (v.partition(b"=") for v in self.hello.environment)
            }
            lines = [
                _assignment(os.fsdecode(name), theirs.get(name))
                for name in sorted(ours | theirs)
                if ours.get(name) != theirs.get(name) and not _NEVER_PASSED.fullmatch(name)
                if is_local or not _OF_THIS_MACHINE.fullmatch(name)
            ]
            if (mask := self.hello.umask) != current_umask():
                lines += f"export {UMASK}={mask:03o}\n", f"umask {mask:03o}\n"
            path, text = "", os.fsencode("".join(lines))
            if text:
                salted = self.hello.process.encode() + text  # its name is stored; its values not
                path = f"{QUEUE}/{self.files.number}-{sha256(salted).hexdigest()[:12]}{ENVIRONMENT}"
                write_whole(path, text, PRIVATE)
            self._environment_files[is_local] = path
        return self._environment_files[is_local]

    def has_unread(self) -> bool:
        with contextlib.suppress(OSError), open(self.files.requests, "rb") as file:
            return not self.has_left and os.fstat(file.fileno()).st_size > self.requests.offset
        return False


def _assignment(name: str, value: bytes | None) -> str:
    """A line that sets or unsets a variable. `sh` passes over one whose name it cannot spell."""
    verb = (
        ("unset" if value is None else "export") if re.fullmatch(r"(?a)[^\W\d]\w*", name) else ":"
    )
    return f"{verb} {shlex.quote(name if value is None else f'{name}={os.fsdecode(value)}')}\n"
