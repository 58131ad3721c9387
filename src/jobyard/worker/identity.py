"""Name a process so that no other, on any machine or after any reboot, is taken for it."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from functools import cache
from typing import Final, NamedTuple

# Ignored by default, so a ring that reaches a stranger with a recycled pid does no harm.
DOORBELL: Final = signal.SIGURG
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

    def is_alive(self) -> bool | None:
        """None where this machine cannot tell."""
        if self.is_local:
            return _birth(self.pid) == self.born
        host, boot, _ = _here()
        return False if self.host == host and self.boot != boot else None

    def ring(self) -> None:
        if self.is_local:
            with contextlib.suppress(OSError):
                os.kill(self.pid, DOORBELL)


def node_name() -> str:
    """As the site knows this machine."""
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
