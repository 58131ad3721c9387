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
from jobyard.model.files import STATE_FOLDER
from jobyard.model.layout import LEASES
from jobyard.store.state_folder import remedy_for
from jobyard.system import fresh
from jobyard.system.atomic import create_exclusive
from jobyard.system.claim import heartbeat, latest_lease, open_fresh, read_owner
from jobyard.system.files import remove, remove_quietly
from jobyard.system.process_id import ProcessId, owner_of, this_process, this_user
from jobyard.system.stalls import StallDetector

HEARTBEAT: Final = 2.0
EXPIRY: Final = 30.0  # only for a holder on another machine; here the process itself is checked
_LONG_GONE: Final = 600.0  # a shorter silence may be that of a file server, so it must be watched
_MODE: Final = 0o644  # whatever the umask, since all who share the folder must read it
_TRUSTED: Final = 1.0  # seconds for which the server's word that the lease is ours is enough
_PATIENCE: Final = 1.0  # for a holder that is dying, or only delivering a request


class LeaseBusy(JobyardError):
    pass


class LeaseLost(Exception):
    def __str__(self) -> str:
        return (
            "another controller has taken this folder over, "
            "or its state folder was deleted or does not answer"
        )


class Lease:
    def __init__(self, number: int, server: StallDetector, *, seized: bool) -> None:
        self.number = number
        self.seized = seized  # an earlier holder, if any, is not known to be dead
        self._path = os.path.abspath(f"{LEASES}/{number}")
        self._successor = os.path.abspath(f"{LEASES}/{number + 1}")
        self._text = this_process().encode()
        self._gate = os.path.abspath(f"{LEASES}/gate-{number}-{os.urandom(6).hex()}")
        self._root = self._gate + "/.." * os.path.realpath(self._gate).count("/")
        with contextlib.suppress(OSError):  # now, as the disk may be full when it is needed
            os.mkdir(self._gate)
        self._confirmed = 0.0, (0, 0)  # when the server last said that it is ours, and its stamp
        server.note_answer()
        self.server = server
        self._released = threading.Event()
        threading.Thread(target=self._beat, name="lease", daemon=True).start()

    @classmethod
    def acquire(cls, notify: Callable[[str], None]) -> Lease:
        server = StallDetector()
        fresh.refresh(f"{LEASES}/0")
        os.makedirs(LEASES, exist_ok=True)
        patience = time.monotonic() + _PATIENCE
        while True:
            number = latest_lease()
            holder = _holder_of(number)
            alive = _is_alive(holder) if holder else False
            if alive and time.monotonic() < patience:
                time.sleep(0.02)
                continue
            if holder and (
                alive or (alive is None and _is_beating(number, holder, server, notify))
            ):
                raise LeaseBusy(
                    f"a controller is already running in this folder "
                    f"(process {holder.pid} on {holder.host})",
                    f"It is {user}'s turn. Watch it with `jobyard status`."
                    if (user := cls.holder_user()) != this_user() and user
                    else "Watch it with `jobyard status`, or end it with `jobyard cancel --all`.",
                )
            ours = this_process().encode()
            if (
                create_exclusive(f"{LEASES}/{number + 1}", ours, _MODE)
                and latest_lease() == number + 1
            ):
                for name in os.listdir(LEASES):
                    whose = name.removeprefix("gate-").partition("-")[0]
                    if whose.isdecimal() and int(whose) <= number:
                        remove_quietly(f"{LEASES}/{name}")
                return cls(number + 1, server, seized=alive is None or not number)

    @staticmethod
    def holder() -> ProcessId | None:
        """The controller that seems to be running."""
        try:
            number = latest_lease()
        except PermissionError as error:
            problem = f"cannot use {os.path.abspath(STATE_FOLDER)}: {error.strerror}"
            raise JobyardError(problem, remedy_for(error)) from None
        if not (holder := _holder_of(number)):
            return None
        alive = _is_alive(holder)
        return holder if alive or (alive is None and _silence(number) < EXPIRY) else None

    @staticmethod
    def holder_user() -> str:
        """The user who took the lease last, for messages. Nothing if that is unknown."""
        with contextlib.suppress(OSError):
            return owner_of(f"{LEASES}/{latest_lease()}")
        return ""

    def is_held(self) -> bool:
        """Whether the lease is still ours.

        A successor deletes our file before it acts, which an `open` sees through any cache.
        """
        while not self._is_confirmed():
            began = time.monotonic()
            if not self._ask_server():
                return False
            if time.monotonic() - began < EXPIRY / 2:  # else the answer may be from before a stall
                break
        return not os.access(self._successor, os.F_OK)

    def check(self) -> None:
        if not self.is_held():
            raise LeaseLost

    def gated(self, path: str) -> str:
        """A name for the path that leads nowhere once the lease is taken over.

        A process may freeze between a `check` and its next call. This name passes through the
        gate, so the call itself fails. Never make folders by it: that would restore the gate.
        """
        self._confirmed = 0.0, (0, 0)
        if not fresh.exists(self._gate):  # scratch areas are purged of empty folders
            self.check()
            with contextlib.suppress(FileExistsError):  # from a call that was repeated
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
                    self.server.note_answer()

    def _ask_server(self) -> bool:
        """Read whether the lease's file is ours.

        The numbers start over when the folder is deleted, so the contents count too.
        """
        asked = time.time()
        try:
            with open_fresh(self._path) as file:
                ours = file.read(len(self._text) + 1) == self._text
                status = os.fstat(file.fileno())
        except OSError as error:  # such as too many open files, which the heartbeat outlives
            is_gone = error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)
            return not is_gone and self.server.is_answering
        if ours:
            self._confirmed = asked, (status.st_ino, status.st_ctime_ns)
        return ours

    def _is_confirmed(self) -> bool:
        """Whether the server has just confirmed the lease, so that a cached stamp will do."""
        asked, stamp = self._confirmed
        with contextlib.suppress(OSError):
            if 0 <= time.time() - asked < _TRUSTED:
                status = os.stat(self._path)
                return (status.st_ino, status.st_ctime_ns) == stamp
        return False


def without_gate(error: OSError) -> str:
    """The error, with its file as a person would name it."""
    if not error.filename:
        return str(error)
    path = re.sub(r".*/gate-\d+-\w+(/\.\.)+(?=/)", "", str(error.filename))
    return f"{path.removeprefix(os.getcwd() + '/')}: {error.strerror}"


def _holder_of(number: int) -> ProcessId | None:
    return ProcessId.parse(read_owner(f"{LEASES}/{number}")) if number else None


def _is_alive(holder: ProcessId) -> bool | None:
    """Whether the holder lives; None unless it is on this machine, since its last boot.

    Only the heartbeat tells this machine before a reboot from another of the same name.
    """
    return holder.is_alive() if holder.is_local and not holder.is_hidden else None


def _silence(number: int) -> float:
    """Seconds since the last heartbeat, by the file server's clock where it can be read."""
    probe = f"{LEASES}/clock-{os.urandom(6).hex()}"
    try:
        with open(probe, "wb") as file:
            now = os.fstat(file.fileno()).st_mtime
        remove(probe)
    except OSError:
        now = time.time()
    return now - heartbeat(f"{LEASES}/{number}")


def _is_beating(
    number: int, holder: ProcessId, server: StallDetector, notify: Callable[[str], None]
) -> bool:
    """Watch the heartbeat for a whole expiry, and until others have recovered from any stall."""
    first, silence = heartbeat(f"{LEASES}/{number}"), _silence(number)
    server.note_answer()
    if silence > _LONG_GONE and server.is_steady:
        return False
    notify(f"Waiting up to {EXPIRY:.0f}s to see if the controller on {holder.host} is alive.")
    deadline, has_stalled = time.monotonic() + EXPIRY, False
    while (time.monotonic() < deadline or not server.is_steady) and _holder_of(number):
        if not server.is_steady and not has_stalled:
            has_stalled = True
            notify("The file server has stalled, so that takes a few minutes longer.")
        time.sleep(0.2)
        if heartbeat(f"{LEASES}/{number}") != first:
            return bool(_holder_of(number))
        server.note_answer()
    return False
