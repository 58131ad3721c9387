"""`python -m jobyard.storage URL TOKEN/INDEX`: run an allocation whose files are in storage.

On its node, this claims it, fetches its inputs, runs its script and stores what that leaves.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Final, TypeVar

import msgspec

from jobyard.backends import containers
from jobyard.model import layout
from jobyard.model.errors import JobyardError
from jobyard.model.files import FileState
from jobyard.model.layout import Spool
from jobyard.system.mailbox import before_receipts
from jobyard.transfer import storage_messages as messages
from jobyard.transfer.rename import put_all_in_place
from jobyard.transfer.storage import FILES, Storage
from jobyard.transfer.storage_messages import Delivery, MemberTask, SubmissionTask
from jobyard.transfer.urls import FIRST_ANSWER, retry_outages, say

T = TypeVar("T")

_LOOK: Final = 0.2


class _Stager:
    """Runs the script itself, or waits for a *guest*: the job's own container in the same pod."""

    def __init__(self, url: str, allocation: str) -> None:
        self._storage = Storage(url)
        self._allocation = allocation
        self._spool = Spool(allocation)
        self._has_guest = bool(os.environ.pop(containers.HAS_GUEST, ""))
        self._job: subprocess.Popen[bytes] | None = None

    def run(self) -> None:
        storage, claim = self._storage, messages.member_key(self._allocation, "claim")
        owner = os.urandom(8).hex().encode()
        if not retry_outages(partial(storage.claim, claim, owner), FIRST_ANSWER):
            return
        data = retry_outages(partial(storage.read, messages.task_key(self._spool.token)))
        if data is None:  # it was given up, and cleared away with the claim that said so
            storage.remove([claim])
            return
        task = messages.decode(data, SubmissionTask)
        member = task.members[int(self._spool.index)]
        folder = "." if self._has_guest else tempfile.mkdtemp(prefix="jobyard-", dir=_scratch())
        with contextlib.chdir(folder):
            try:
                retry_outages(partial(self._stage_in, task, member))
            except OSError as error:
                self._clear(folder)
                self._deliver(Delivery("", f"its inputs could not be fetched: {error}", []))
                raise
            self._run_job(task.script)
            self._stage_out(member)
        self._clear(folder)

    def _clear(self, folder: str) -> None:
        if not self._has_guest:
            shutil.rmtree(folder, ignore_errors=True)

    def _stage_in(self, task: SubmissionTask, member: MemberTask) -> None:
        if self._has_guest:
            os.umask(0)  # the guest may be another user
        os.makedirs(self._spool.folder, exist_ok=True)
        Path(self._spool.inbox).write_text(member.inbox, encoding="utf-8")
        Path(self._spool.shell_worker).write_text(task.stand_in, encoding="utf-8")
        if task.source:
            self._storage.get({layout.SOURCE: task.source})
            put_all_in_place(layout.SOURCE, ".", os.listdir(layout.SOURCE))
        self._storage.get(member.inputs)
        for parent, _, _ in os.walk(".") if self._has_guest else ():
            with contextlib.suppress(OSError):
                os.chmod(parent, 0o777)

    def _run_job(self, script: str) -> None:
        draft = Path(f"{containers.START}.new")
        draft.write_text(f"exec >>{self._spool.out} 2>&1\n{script}\n", encoding="utf-8")
        signal.signal(signal.SIGTERM, self._pass_on)
        draft.rename(containers.START)
        over = threading.Event()
        threading.Thread(target=self._announce_start, args=[over], daemon=True).start()
        if self._has_guest:
            _wait_for_guest()
        else:
            self._job = subprocess.Popen(["sh", containers.START], stdin=subprocess.DEVNULL)
            self._job.wait()
        over.set()

    def _pass_on(self, number: int, _: object) -> None:
        """Pass a signal to the job, and stay to store what it leaves. A guest gets its own."""
        if self._job:
            self._job.send_signal(number)
        elif not os.path.exists(self._spool.claim):
            sys.exit(128 + number)

    def _announce_start(self, over: threading.Event) -> None:
        while not over.wait(_LOOK):
            if '"type":"started"' in (journal := before_receipts(_text(self._spool.journal))):
                key = messages.member_key(self._allocation, "journal")
                _persist(partial(self._storage.write, key, journal.encode()))
                return

    def _stage_out(self, member: MemberTask) -> None:
        own = f"{messages.ALLOCATIONS}/{self._spool.token}"
        folders = dict.fromkeys(member.extras, own) | dict.fromkeys(member.outputs, FILES)
        files: list[FileState] = []
        problem = ""
        wanted = {path: folder for path, folder in folders.items() if os.path.exists(path)}
        try:
            files += _persist(partial(self._storage.put, wanted))
        except OSError:  # one of them cannot be read, and the rest must not be lost with it
            for path, folder in wanted.items():
                try:
                    files += _persist(partial(self._storage.put, {path: folder}))
                except OSError as error:
                    problem = f"cannot store {path}: {error}"
        journal, printed = _text(self._spool.journal), _text(self._spool.out)[-8192:]
        self._deliver(Delivery(journal, printed, files, problem))

    def _deliver(self, delivery: Delivery) -> None:
        key = messages.member_key(self._allocation, "result")
        _persist(partial(self._storage.write, key, msgspec.json.encode(delivery)))


def _persist(step: Callable[[], T]) -> T:
    """Repeat a write until it works, since this node's files are lost when it gives up."""
    return retry_outages(step, saves_work=True)


def _wait_for_guest() -> None:
    while not os.path.exists(containers.GATE):
        time.sleep(_LOOK)
    with open(os.open(containers.GATE, os.O_RDONLY | os.O_NONBLOCK), "rb") as gate:
        os.set_blocking(gate.fileno(), True)
        gate.read()


def _scratch() -> str | None:
    """The disk that the back end has mounted for the job, if any. Otherwise TMPDIR is used."""
    return os.environ.pop(containers.WORK_FOLDER, None)


def _text(path: str) -> str:
    try:
        return Path(path).read_bytes().decode(errors="replace")
    except OSError:
        return ""


def main(url: str, allocation: str) -> int:
    try:
        _Stager(url, allocation).run()
    except (OSError, JobyardError) as error:
        say(str(error))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
