"""`python -m jobyard.storage URL TOKEN/INDEX`, on a node: claim, stage in, run and stage out."""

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
from functools import partial
from pathlib import Path
from typing import Final

import msgspec

from jobyard.backends import containers
from jobyard.model import layout
from jobyard.model.errors import JobyardError
from jobyard.model.files import STATE_FOLDER, FileState, folders_above
from jobyard.model.layout import Spool
from jobyard.storage import messages, objects
from jobyard.storage.messages import Delivery, Member, Task
from jobyard.storage.objects import Storage
from jobyard.worker import outputs
from jobyard.worker.store_faults import PATIENCE, insist, say

_LOOK: Final = 0.2


class _Stager:
    def __init__(self, url: str, allocation: str) -> None:
        self._storage = Storage(url)
        self._allocation = allocation
        self._spool = Spool(allocation)
        self._has_guest = bool(os.environ.pop(containers.HAS_GUEST, ""))
        self._job: subprocess.Popen[bytes] | None = None

    def run(self) -> None:
        storage, claim = self._storage, messages.member_key(self._allocation, "claim")
        if not insist(partial(storage.claim, claim, os.urandom(8).hex().encode()), PATIENCE):
            return
        data = insist(partial(storage.read, messages.task_key(self._spool.token)))
        if data is None:  # it was given up, and cleared away with the claim that said so
            storage.remove([claim])
            return
        task = messages.decode(data, Task)
        member = task.members[int(self._spool.index)]
        folder = "." if self._has_guest else tempfile.mkdtemp(prefix="jobyard-", dir=_scratch())
        with contextlib.chdir(folder):
            try:
                insist(partial(self._stage_in, task, member))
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

    def _stage_in(self, task: Task, member: Member) -> None:
        if self._has_guest:
            os.umask(0)  # the guest may be another user
        os.makedirs(self._spool.folder, exist_ok=True)
        Path(self._spool.inbox).write_text(member.inbox, encoding="utf-8")
        Path(self._spool.stand_in).write_text(task.stand_in, encoding="utf-8")
        if task.source:
            self._storage.get({layout.SOURCE: task.source})
            for name in set(os.listdir(layout.SOURCE)) - {STATE_FOLDER}:
                outputs.remove(name)  # of an earlier try
                os.rename(f"{layout.SOURCE}/{name}", name)
        inputs = member.inputs
        self._storage.get(
            {p: inputs[p] for p in inputs if inputs.keys().isdisjoint(folders_above(p))}
        )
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
        """What the job leaves is still staged out. A guest gets a signal of its own."""
        if self._job:
            self._job.send_signal(number)
        elif not os.path.exists(self._spool.claim):
            sys.exit(128 + number)

    def _announce_start(self, over: threading.Event) -> None:
        while not over.wait(_LOOK):
            journal = _text(self._spool.journal).partition('{"type":"receipt"')[0]
            if '"type":"started"' in (journal := journal[: journal.rfind("\n") + 1]):
                key = messages.member_key(self._allocation, "journal")
                insist(partial(self._storage.write, key, journal.encode()), saves_work=True)
                return

    def _stage_out(self, member: Member) -> None:
        own = f"{messages.ALLOCATIONS}/{self._spool.token}"
        folders = dict.fromkeys(member.extras, own) | dict.fromkeys(member.outputs, objects.FILES)
        objects.round_times(member.outputs)
        files: list[FileState] = []
        problem = ""
        wanted = {path: folder for path, folder in folders.items() if os.path.exists(path)}
        try:
            files += insist(partial(self._storage.put, wanted), saves_work=True)
        except OSError:  # one of them cannot be read, and the rest must not be lost with it
            for path, folder in wanted.items():
                try:
                    files += insist(partial(self._storage.put, {path: folder}), saves_work=True)
                except OSError as error:
                    problem = f"cannot store {path}: {error}"
        journal, printed = _text(self._spool.journal), _text(self._spool.out)[-8192:]
        self._deliver(Delivery(journal, printed, files, problem))

    def _deliver(self, delivery: Delivery) -> None:
        key = messages.member_key(self._allocation, "result")
        insist(partial(self._storage.write, key, msgspec.json.encode(delivery)), saves_work=True)


def _wait_for_guest() -> None:
    while not os.path.exists(containers.GATE):
        time.sleep(_LOOK)
    with open(os.open(containers.GATE, os.O_RDONLY | os.O_NONBLOCK), "rb") as gate:
        os.set_blocking(gate.fileno(), True)
        gate.read()


def _scratch() -> str | None:
    """A back end that mounts a disk for the job says where. Otherwise it is TMPDIR."""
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
