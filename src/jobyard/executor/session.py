"""Keep what lets a script that was cut short find its calls again.

A job's id is a digest of the call and of the session. A script takes over the session of an earlier
run that has died, and so comes to the same ids. One that ends normally deletes its session.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
import time
from collections import Counter
from functools import cached_property
from typing import Final

from jobyard.model.layout import CALLS
from jobyard.store.state_folder import make_state_folder
from jobyard.system import atomic, fresh
from jobyard.system.claim import heartbeat, read_owner
from jobyard.system.digests import hash_bytes
from jobyard.system.files import remove_quietly
from jobyard.system.observe import measure
from jobyard.system.process_id import ProcessId, this_process

_OWNER: Final = "owner "  # the name of a session's file goes on with its process
_HEARTBEAT: Final = 2.0
_SILENT_BEATS: Final = 8  # after which an owner on another machine counts as dead
_LONG_DEAD: Final = 600.0  # seconds, far more than clocks differ by
_RESUMED: Final = "Reusing the calls of a run that was cut short. To compute anew, delete %s."


class ScriptSession:
    def __init__(self) -> None:
        make_state_folder()
        os.makedirs(CALLS, exist_ok=True)
        script = hash_bytes(os.fsencode(f"{os.geteuid()} {_script()}"))[:12]
        earlier = (f"{CALLS}/{name}" for name in fresh.listdir(CALLS) if name.startswith(script))
        if resumed := next(filter(_take_over, earlier), ""):
            logging.getLogger("jobyard").warning(_RESUMED, resumed)
        self.folder = resumed or _create(script)
        self.is_cut_short = False
        self._home = os.getcwd()
        self._equal_calls: Counter[bytes] = Counter()
        notes = Counter(read_owner(f"{self.folder}/outputs").split())  # each undoes the last
        self._outputs = {key for key, times in notes.items() if times % 2}
        self._unwritten: dict[str, str] = {}  # the paths of those that were empty at the last look
        self._lock = threading.Lock()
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

    def is_output(self, function: bytes, path: str, *, is_empty: bool) -> bool:
        """Whether a path had nothing in it when this function was first given it.

        What the calls go on to write there must not make them other calls in the next run.
        """
        key = hash_bytes(function + os.fsencode(path))[:20]
        with self._lock:
            if is_empty:
                self._unwritten[key] = os.path.join(self._home, path)
                if key not in self._outputs:
                    self._toggle_output(key)
            return key in self._outputs

    def forget_unwritten(self) -> None:
        """Take the paths that the ended calls have left empty for inputs, which may yet come."""
        with self._lock, contextlib.suppress(FileNotFoundError):  # the session may be deleted
            unwritten, self._unwritten = self._unwritten, {}
            for key, path in unwritten.items():
                if not (measure(path, fresh.View()) or (0,))[0]:
                    self._toggle_output(key)

    def end(self) -> None:
        """Have the script's next run compute anew."""
        folder = os.path.join(self._home, self.folder)
        remove_quietly(_our_file(folder))
        remove_quietly(folder)

    def _toggle_output(self, key: str) -> None:
        with open(os.path.join(self._home, self.folder, "outputs"), "a") as file:
            print(key, file=file)
        self._outputs ^= {key}

    def _beat(self) -> None:
        while True:
            time.sleep(_HEARTBEAT)
            with contextlib.suppress(OSError):
                os.utime(_our_file(os.path.join(self._home, self.folder)))


def _script() -> str:
    """Name what is running: a script, a notebook, or else the job that this process is part of."""
    if file := getattr(sys.modules["__main__"], "__file__", None):
        return os.path.relpath(os.path.realpath(str(file)))
    return os.environ.get("JOBYARD_JOB") or os.environ.get("JPY_SESSION_NAME", "")


def _our_file(folder: str) -> str:
    return f"{folder}/{_OWNER}{this_process()}"


def _create(script: str) -> str:
    name = f"{script}-{os.urandom(6).hex()}"
    os.mkdir(draft := f"{CALLS}/{atomic.DRAFT}{name}", 0o700)
    open(_our_file(draft), "x").close()
    atomic.rename(draft, f"{CALLS}/{name}")
    return f"{CALLS}/{name}"


def _take_over(folder: str) -> bool:
    """Become the owner of a session whose process has died."""
    owner = next((name for name in fresh.listdir(folder) if name.startswith(_OWNER)), None)
    if not owner:  # it has ended, and a call that outlived it has left a value
        remove_quietly(folder)
        return False
    if _is_alive(ProcessId.parse(owner.removeprefix(_OWNER)), f"{folder}/{owner}"):
        return False
    try:
        atomic.rename(f"{folder}/{owner}", _our_file(folder))
        os.utime(_our_file(folder))
    except FileNotFoundError:  # another run was quicker
        return False
    return True


def _is_alive(process: ProcessId | None, file: str) -> bool:
    last_seen = heartbeat(file)
    if process and (verdict := process.is_alive(last_seen)) is not None:
        return verdict
    for _ in range(_SILENT_BEATS if time.time() - last_seen < _LONG_DEAD else 0):
        time.sleep(_HEARTBEAT)
        if heartbeat(file) != last_seen:
            return True
    return False
