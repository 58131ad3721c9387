"""Keep what lets a script that was cut short find its calls again.

A job's id is a digest of the call and of the session. A script takes over the session of a run with
the same arguments that has died, and borrows calls from those of runs with other arguments. One
that ends normally deletes only its own session.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Final

from jobyard.control.queue.call_notes import CallNote, EarlierCalls
from jobyard.model.layout import CALLS
from jobyard.model.queue import CallFile, session_of
from jobyard.store.state_folder import make_state_folder
from jobyard.system import atomic, fresh
from jobyard.system.claim import heartbeat
from jobyard.system.digests import hash_bytes
from jobyard.system.files import remove_quietly
from jobyard.system.process_id import ProcessId, this_process

_OWNER: Final = "owner "  # the name of a session's file goes on with its process
_BORROWER: Final = "borrower "  # likewise
_SERVED: Final = "served "  # goes on with the arguments of a borrower that has ended normally
_HEARTBEAT: Final = 2.0
_SILENT_BEATS: Final = 8  # after which an owner on another machine counts as dead
_LONG_DEAD: Final = 600.0  # seconds, far more than clocks differ by
_RESUMED: Final = "Reusing the calls of a run that was cut short. To compute anew, delete %s."


class ScriptSession:
    def __init__(self) -> None:
        make_state_folder()
        os.makedirs(CALLS, exist_ok=True)
        script = hash_bytes(os.fsencode(f"{os.geteuid()} {_script()}"))[:12]
        self._arguments = hash_bytes(os.fsencode(repr(sys.argv[1:] if _file() else [])))[:8]
        own = f"{script}-{self._arguments}"
        names = [name for name in sorted(fresh.listdir(CALLS)) if name.startswith(script)]
        alike = (f"{CALLS}/{name}" for name in names if name.startswith(own))
        if resumed := next(filter(_take_over, alike), ""):
            logging.getLogger("jobyard").warning(_RESUMED, resumed)
        self.folder = resumed or _create(own)
        self.is_cut_short = False
        self._home = os.getcwd()
        self._equal_calls: Counter[bytes] = Counter()
        others = (f"{CALLS}/{name}" for name in names if not name.startswith(own))
        lenders = [one for one in others if self._may_borrow(one)]
        self._earlier = {one: EarlierCalls(one, is_cache=False) for one in (self.folder, *lenders)}
        self._borrowed: list[str] = []
        threading.Thread(target=self._beat, name="session", daemon=True).start()

    @cached_property
    def cache_folder(self) -> str:
        """What takes the place of `folder` with `cache=True`. To delete it forgets those calls."""
        prefix = f"cache-{os.geteuid()}-"
        if not any(name.startswith(prefix) for name in fresh.listdir(CALLS)):
            os.mkdir(f"{CALLS}/{prefix}{os.urandom(6).hex()}", 0o700)
        return f"{CALLS}/{min(name for name in fresh.listdir(CALLS) if name.startswith(prefix))}"

    def place_of(self, identity: bytes) -> int:
        """Count a call, and say how many equal ones came before it."""
        self._equal_calls[identity] += 1
        return self._equal_calls[identity] - 1

    def job_for(
        self, name: str, call: str, files: Sequence[CallFile], *, cache: bool
    ) -> tuple[str, str]:
        """Give the folder and the id of a call's job: an earlier one that serves, or a new one."""
        own = self.cache_folder if cache else self.folder
        sources = {own: self._cached} if cache else self._earlier
        for folder, earlier in sources.items():
            if (job := earlier.find(call, files)) and (folder == own or self._borrow(folder)):
                return folder, job
        version = len(sources[own].by_call.get(call, ())), [file.digest for file in files]
        job = f"{name}-{session_of(own)}{hash_bytes(f'{call} {own} {version}'.encode())[:18]}"
        if files or not cache:  # any other has the same id in every run that looks for it
            CallNote(call, job, files).write(own)
        return own, job

    def end(self) -> None:
        """Have the script's next run with these arguments compute anew."""
        for folder in self._borrowed:
            with contextlib.suppress(FileNotFoundError):
                served = os.path.join(self._home, folder, _SERVED + self._arguments)
                atomic.rename(_our_file(os.path.join(self._home, folder), _BORROWER), served)
        folder = os.path.join(self._home, self.folder)
        remove_quietly(_our_file(folder))
        _remove_unless_borrowed(folder)

    @cached_property
    def _cached(self) -> EarlierCalls:
        return EarlierCalls(self.cache_folder, is_cache=True)

    def _may_borrow(self, folder: str) -> bool:
        return _SERVED + self._arguments not in fresh.listdir(folder) and bool(_dead_owner(folder))

    def _borrow(self, folder: str) -> bool:
        """Keep another run's session from being deleted while this one lasts, if it still can."""
        if folder not in self._borrowed:
            try:
                open(_our_file(folder, _BORROWER), "w").close()
            except FileNotFoundError:
                return False
            self._borrowed.append(folder)
            logging.getLogger("jobyard").warning(_RESUMED, folder)
        return True

    def _beat(self) -> None:
        while True:
            time.sleep(_HEARTBEAT)
            borrowed = (_our_file(folder, _BORROWER) for folder in self._borrowed)
            for file in _our_file(self.folder), *borrowed:
                with contextlib.suppress(OSError):
                    os.utime(os.path.join(self._home, file))


def _file() -> str:
    """Give the script's file. A notebook has none, and its arguments differ for each kernel."""
    return str(getattr(sys.modules["__main__"], "__file__", None) or "")


def _script() -> str:
    """Name what is running: a script, a notebook, or else the job that this process is part of."""
    if file := _file():
        return os.path.relpath(os.path.realpath(file))
    return os.environ.get("JOBYARD_JOB") or os.environ.get("JPY_SESSION_NAME", "")


def _our_file(folder: str, part: str = _OWNER) -> str:
    return f"{folder}/{part}{this_process()}"


def _create(script: str) -> str:
    name = f"{script}-{os.urandom(6).hex()}"
    os.mkdir(draft := f"{CALLS}/{atomic.DRAFT}{name}", 0o700)
    open(_our_file(draft), "x").close()
    atomic.rename(draft, f"{CALLS}/{name}")
    return f"{CALLS}/{name}"


def _take_over(folder: str) -> bool:
    """Become the owner of a session whose process has died."""
    if not (owner := _dead_owner(folder)):
        return False
    try:
        atomic.rename(f"{folder}/{owner}", _our_file(folder))
        os.utime(_our_file(folder))
    except FileNotFoundError:  # another run was quicker
        return False
    return True


def _dead_owner(folder: str) -> str:
    """Name the file of a session's owner, if that has died."""
    owner = next((name for name in fresh.listdir(folder) if name.startswith(_OWNER)), "")
    if not owner:  # it has ended, and a borrower or a call has outlived it
        _remove_unless_borrowed(folder)
    return "" if not owner or _is_alive(folder, owner) else owner


def _remove_unless_borrowed(folder: str) -> None:
    borrowers = (name for name in fresh.listdir(folder) if name.startswith(_BORROWER))
    if not any(_is_alive(folder, name) for name in borrowers):
        remove_quietly(folder)


def _is_alive(folder: str, name: str) -> bool:
    process, file = ProcessId.parse(name.partition(" ")[2]), f"{folder}/{name}"
    last_seen = heartbeat(file)
    if process and (verdict := process.is_alive(last_seen)) is not None:
        return verdict
    for _ in range(_SILENT_BEATS if time.time() - last_seen < _LONG_DEAD else 0):
        time.sleep(_HEARTBEAT)
        if heartbeat(file) != last_seen:
            return True
    return False
