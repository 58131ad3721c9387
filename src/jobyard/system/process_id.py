"""Name a process so that no other, on any machine or after any reboot, is taken for it."""

from __future__ import annotations

import contextlib
import os
import pwd
import signal
import sys
import time
from functools import cache
from typing import Final, NamedTuple

from jobyard.model.provenance import without_secret_words

# Ignored by default, so a wake-up that reaches a stranger with a recycled pid does no harm.
WAKEUP_SIGNAL: Final = signal.SIGURG
LINUX: Final = sys.platform == "linux"


class ProcessId(NamedTuple):
    host: str
    boot: str
    namespace: str  # containers on one machine number their processes separately
    pid: int
    born: str

    @classmethod
    def of(cls, pid: int) -> ProcessId:
        return cls(*_here(), pid, _birth(pid) or "")

    @classmethod
    def parse(cls, text: str) -> ProcessId | None:
        parts = text.strip().rsplit(" ", 4)
        if len(parts) != 5 or not parts[3].isdecimal():
            return None
        return cls(parts[0], parts[1], parts[2], int(parts[3]), parts[4] or "-")

    def __str__(self) -> str:
        return f"{self.host} {self.boot} {self.namespace} {self.pid} {self.born or '-'}"

    @property
    def is_local(self) -> bool:
        return (self.boot, self.namespace) == _here()[1:]

    def is_alive(self, last_seen: float = 0.0) -> bool | None:
        """Whether the process is running.

        None where this machine cannot tell.

        Our host name with another boot id is this machine before a reboot, unless the process
        was `last_seen` since then: it is on another machine of the same name.
        """
        if self.is_local:
            return _birth(self.pid) == self.born
        host, boot, _ = _here()
        is_earlier = self.host == host and self.boot != boot and last_seen < _boot_time()
        return False if is_earlier else None

    @property
    def is_hidden(self) -> bool:
        """Whether another user's process has its number, and /proc does not show which."""
        if LINUX and self.is_local and not os.access(f"/proc/{self.pid}/stat", os.R_OK):
            try:
                os.kill(self.pid, 0)
            except OSError as error:
                return isinstance(error, PermissionError)
        return False

    def wake(self) -> None:
        if self.is_local:
            with contextlib.suppress(OSError):
                os.kill(self.pid, WAKEUP_SIGNAL)


def this_process() -> str:
    """This process's id, as it is stored."""
    return str(ProcessId.of(os.getpid()))


def this_user() -> str:
    return user_name(os.getuid())


@cache
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def owner_of(path: str) -> str:
    return user_name(os.stat(path).st_uid)


def is_this_user(user: str) -> bool:
    """Whether a record with this name is ours. One that names no user is anyone's."""
    return not user or user == this_user()


def typed_command() -> str:
    """This process's command line, for people to know it by. Its secrets are hidden."""
    import shlex

    program, *arguments = sys.argv or ["python"]
    program = "jobyard" if program.endswith("jobyard/__main__.py") else os.path.basename(program)
    words = without_secret_words(word[:10_000] for word in arguments[:200])
    return os.fsencode(shlex.join([program, *words])[:200]).decode(errors="replace")


def start_time() -> float:
    """When this process began. Linux counts in ticks, and this is the end of that tick."""
    born = float(_birth(os.getpid()) or 0)
    return _boot_time() + (born + 1) / os.sysconf("SC_CLK_TCK") if LINUX else born


def node_name() -> str:
    """This machine's name, as the site knows it."""
    return os.environ.get("JOBYARD_NODE") or os.uname().nodename


@cache
def _here() -> tuple[str, str, str]:
    host = os.uname().nodename
    if LINUX:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return host, file.read().strip(), str(os.stat("/proc/self/ns/pid").st_ino)
    import subprocess

    reply = subprocess.run(["/usr/sbin/sysctl", "-n", "kern.bootsessionuuid"], capture_output=True)
    return host, reply.stdout.decode().strip() or host, "-"


def _boot_time() -> float:
    if sys.platform == "linux":
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    import psutil

    return psutil.boot_time()


def _birth(pid: int) -> str | None:
    """When a live process started."""
    if LINUX:
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
        except OSError:
            return None
        return fields[19].decode() if fields and fields[0] not in b"ZX" else None
    import psutil

    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else str(process.create_time())
    except psutil.Error:
        return None
