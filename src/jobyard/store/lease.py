"""Admit one controller at a time, with no file lock and no unlock step.

The lease is a series of numbered files, and belongs to whoever made the highest. To take it
over is to create the next, which only one contender can do. Each holder also has an empty
folder, its gate, which the next one removes.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import threading
import time
from collections.abc import Callable
from typing import Final

from jobyard.model.errors import JobyardError
from jobyard.model.layout import LEASES
from jobyard.store.database import discard
from jobyard.worker.claim import heartbeat, latest_lease
from jobyard.worker.identity import ProcessId
from jobyard.worker.outputs import remove_quietly

HEARTBEAT: Final = 2.0
EXPIRY: Final = 30.0  # only for a holder on another machine; here the process itself is checked
_PATIENCE: Final = 1.0  # for a holder that is dying, or only delivering a request


class LeaseBusy(JobyardError):
    pass


class LeaseLost(Exception):
    def __str__(self) -> str:
        return "another controller has taken this folder over, or its state folder was deleted"


class Lease:
    def __init__(self, number: int, *, seized: bool) -> None:
        self.number = number
        self.seized = seized  # an earlier holder, if any, is not known to be dead
        self._path = os.path.abspath(f"{LEASES}/{number}")
        self._successor = os.path.abspath(f"{LEASES}/{number + 1}")
        self._text = str(ProcessId.of(os.getpid())).encode()
        self._gate = os.path.abspath(f"{LEASES}/gate-{number}-{os.urandom(6).hex()}")
        self._root = self._gate + "/.." * os.path.realpath(self._gate).count("/")
        with contextlib.suppress(OSError):  # now, as the disk may be full when it is needed
            os.mkdir(self._gate)
        self._released = threading.Event()
        threading.Thread(target=self._beat, name="lease", daemon=True).start()

    @classmethod
    def acquire(cls, notify: Callable[[str], None]) -> Lease:
        os.makedirs(LEASES, exist_ok=True)
        patience = time.monotonic() + _PATIENCE
        while True:
            number = latest_lease()
            holder = _holder_of(number)
            alive = holder.is_alive() if holder else False
            if alive and time.monotonic() < patience:
                time.sleep(0.02)
                continue
            if holder and (alive or (alive is None and _is_beating(number, holder, notify))):
                raise LeaseBusy(
                    f"a controller is already running in this folder "
                    f"(process {holder.pid} on {holder.host})",
                    "Watch it with `jobyard status`, or end it with `jobyard cancel --all`.",
                )
            if _create(number + 1) and latest_lease() == number + 1:
                for name in os.listdir(LEASES):
                    whose = name.removeprefix("gate-").partition("-")[0]
                    if whose.isdecimal() and int(whose) <= number:
                        remove_quietly(f"{LEASES}/{name}")
                return cls(number + 1, seized=alive is None or not number)

    @staticmethod
    def holder() -> ProcessId | None:
        """The controller that seems to be running."""
        number = latest_lease()
        if not (holder := _holder_of(number)):
            return None
        alive = holder.is_alive()
        return holder if alive or (alive is None and _silence(number) < EXPIRY) else None

    def is_held(self) -> bool:
        """The numbers start over when the folder is deleted, so the contents count too."""
        try:
            with open(self._path, "rb", buffering=0) as file:
                ours = file.read(len(self._text) + 1) == self._text
        except OSError as error:
            ours = error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)
        return ours and not os.access(self._successor, os.F_OK)

    def check(self) -> None:
        if not self.is_held():
            raise LeaseLost

    def gated(self, path: str) -> str:
        """A name for the path that leads nowhere once the lease is taken over.

        A process may freeze between a `check` and its next call. This name passes through the
        gate, so the call itself fails. Never make folders by it: that would restore the gate.
        """
        if not os.path.isdir(self._gate):  # scratch areas are purged of empty folders
            self.check()
            os.mkdir(self._gate)
        self.check()
        return self._root + os.path.join(os.getcwd(), path)

    def release(self) -> None:
        self._released.set()
        remove_quietly(self._gate)
        with contextlib.suppress(OSError):
            if self.is_held():
                os.truncate(self._path, 0)

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT):
            with contextlib.suppress(OSError):
                if self.is_held():
                    os.utime(self._path)


def without_gate(error: OSError) -> str:
    """The error, with its file as a person would name it."""
    if not error.filename:
        return str(error)
    path = re.sub(r".*/gate-\d+-\w+(/\.\.)+(?=/)", "", str(error.filename))
    return f"{path.removeprefix(os.getcwd() + '/')}: {error.strerror}"


def _holder_of(number: int) -> ProcessId | None:
    try:
        with open(f"{LEASES}/{number}", encoding="utf-8", errors="replace") as file:
            return ProcessId.parse(file.read())
    except FileNotFoundError:
        return None


def _create(number: int) -> bool:
    """A link appears with its contents, so no contender ever sees an empty lease."""
    path, draft = f"{LEASES}/{number}", f"{LEASES}/draft-{os.urandom(6).hex()}"
    text = str(ProcessId.of(os.getpid()))
    try:
        with open(draft, "w", encoding="utf-8") as file:
            file.write(text)
        try:
            os.link(draft, path)
        except (FileExistsError, FileNotFoundError):
            raise
        except OSError:  # a file system without links; a racer loses at its next `check`
            with open(path, "x", encoding="utf-8") as file:
                file.write(text)
    except FileExistsError:
        return False
    finally:
        discard(draft)
    return True


def _silence(number: int) -> float:
    """Seconds since the last heartbeat, by the file server's clock where it can be read."""
    probe = f"{LEASES}/clock-{os.urandom(6).hex()}"
    try:
        with open(probe, "wb") as file:
            now = os.fstat(file.fileno()).st_mtime
        discard(probe)
    except OSError:
        now = time.time()
    return now - heartbeat(f"{LEASES}/{number}")


def _is_beating(number: int, holder: ProcessId, notify: Callable[[str], None]) -> bool:
    first, patience = heartbeat(f"{LEASES}/{number}"), min(EXPIRY, EXPIRY - _silence(number))
    if patience > 0:
        notify(f"Waiting up to {patience:.0f}s to see if the controller on {holder.host} is alive.")
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline and _holder_of(number):
        time.sleep(0.2)
        if heartbeat(f"{LEASES}/{number}") != first:
            return bool(_holder_of(number))
    return False
