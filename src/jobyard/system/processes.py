"""Find, measure and signal all the processes of a job, however they have detached themselves."""

from __future__ import annotations

import contextlib
import os
import resource
import sys
import zlib
from collections.abc import Collection, Iterable
from typing import Final

from jobyard.system.process_id import LINUX

# Environment variables that every process of a worker, and of an attempt, inherits.
WORKER_MARK: Final = "JOBYARD_WORKER"
THREAD_VARIABLES: Final = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "JULIA_NUM_THREADS",
)
# Debian's bash reads ~/.bashrc even for -c if it seems to have been started by sshd.
BASH: Final = ("bash", "--norc", "-euo", "pipefail")
UMASK: Final = "JOBYARD_UMASK"  # set where a job's differs from its worker's
ATTEMPT_MARK: Final = "JOBYARD_TOKEN"

_PR_SET_CHILD_SUBREAPER: Final = 36
_RLIMIT_LOCKS: Final = 10
_LOW_HALF: Final = 0xFFFFFFFF
_MOST_SCANS: Final = 5
_PAGE: Final = 4096
_LISTS_CHILDREN: Final = os.path.exists("/proc/thread-self/children")


def _brand_for(worker: str) -> int:
    return (zlib.crc32(worker.encode()) >> 1 | 1) << 32


_OWN_BRAND: Final = _brand_for(os.environ.get(WORKER_MARK) or os.urandom(8).hex())


def adopt_orphans() -> bool:
    """Keep daemons below this process, where `tree` finds them. False if the system cannot."""
    if LINUX:
        with contextlib.suppress(ImportError, OSError):
            import ctypes

            return not ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    return False


class Orphans:
    """The processes that this one has adopted. One system call shows that it has none."""

    def __init__(self) -> None:
        self._list: int | None = None
        with contextlib.suppress(OSError):
            self._list = os.open(f"/proc/self/task/{os.getpid()}/children", os.O_RDONLY)
        self._own = set(self._children())  # such as a pilot's relay

    def has_any_of(self, token: int, jobs: Collection[int]) -> bool:
        """Whether one is of that attempt. `jobs` are the first processes of those that run."""
        for pid in self._children():
            if pid not in jobs and pid not in self._own and _is_of_attempt(pid, token):
                return True
        return False

    def _children(self) -> Iterable[int]:
        if self._list is None:
            return _children(os.getpid()) if LINUX else ()
        text = part = os.pread(self._list, _PAGE, 0)
        while len(part) > _PAGE // 2:
            text += (part := os.pread(self._list, _PAGE, len(text)))
        return map(int, text.split())


def brand(token: int) -> None:
    """Mark the processes that are started from now on as those of one attempt of this worker.

    The mark is the limit on file locks, which Linux hands down but does not enforce. It outlasts
    `env -i`, `setsid` and closed descriptors.
    """
    if LINUX:
        try:  # noqa: SIM105
            resource.setrlimit(_RLIMIT_LOCKS, (_OWN_BRAND | token & _LOW_HALF, -1))
        except (OSError, ValueError):
            pass  # there is a hard limit, so the environment has to do


def tree(group: int, token: int, other_jobs: Collection[int]) -> list[int]:
    """The processes of one attempt of this worker."""
    roots = [
        pid
        for pid in _children(os.getpid())
        if pid == group
        or (pid not in other_jobs and (_group_of(pid) == group or _is_of_attempt(pid, token)))
    ]
    return _with_descendants(roots)


def survivors(worker: str, slot_prefix: str) -> list[int]:
    """The live processes of a worker that has died.

    One that has shed its marks is known by its output file, its group or its parent.
    """
    import psutil

    seen, known, wanted = {os.getpid()}, list[int](), _brand_for(worker)
    for _ in range(_MOST_SCANS):  # a process may fork and exit between the listing and the look
        if known or not (new := set(psutil.pids()) - seen):
            break
        seen |= new
        known = [
            pid
            for pid in new
            if (
                _brand_of(pid) & ~_LOW_HALF == wanted
                or _is_marked(pid, WORKER_MARK, worker)
                or _writes_to(pid, slot_prefix)
            )
            and _is_live(pid)
        ]
    groups = {_group_of(pid) for pid in known} - {None, os.getpgrp()}
    roots = [pid for pid in seen if _group_of(pid) in groups]
    return [pid for pid in _with_descendants(roots) if _is_live(pid)]


def group_exists(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def send(pids: Iterable[int], number: int) -> None:
    """Send a signal. A negative id names a process group."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def outside_group(pids: Iterable[int], group: int) -> list[int]:
    return [pid for pid in pids if _group_of(pid) != group]


def resident_memory(pids: Iterable[int], *, share_pages: bool = False) -> int:
    """Add up the memory that these processes use.

    With `share_pages`, which is slower, memory that the processes share counts once.
    """
    import psutil

    total = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            usage = process.memory_full_info() if share_pages else process.memory_info()
            total += getattr(usage, "pss", usage.rss)
    return total


def current_umask() -> int:
    os.umask(mask := os.umask(0o077))  # there is no other way to read it
    return mask


def inherited_environment() -> dict[bytes, bytes]:
    """The environment, less the locale that Python gives itself when the user has set none."""
    environment = dict(os.environb)
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        was_set = b"\0LC_CTYPE=" in b"\0" + file.read()
        if not was_set and environment.get(b"LC_CTYPE") == b"C.UTF-8":
            del environment[b"LC_CTYPE"]
    return environment


def _is_of_attempt(pid: int, token: int) -> bool:
    if (found := _brand_of(pid)) & ~_LOW_HALF == _OWN_BRAND:
        return found & _LOW_HALF == token & _LOW_HALF
    return _is_marked(pid, ATTEMPT_MARK, str(token))


def _with_descendants(roots: list[int]) -> list[int]:
    found, seen = list(roots), set(roots)
    for pid in found:
        new = [child for child in _children(pid) if child not in seen]
        found += new
        seen.update(new)
    return found


def _children(pid: int) -> list[int]:
    if not _LISTS_CHILDREN:
        import psutil

        try:
            return [child.pid for child in psutil.Process(pid).children()]
        except psutil.Error:
            return []
    children: list[int] = []
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/children") as file:
                children += map(int, file.read().split())
    return children


def _group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None


def _is_live(pid: int) -> bool:
    import psutil

    try:
        process = psutil.Process(pid)
        # A process whose first thread has exited looks like a zombie.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def _brand_of(pid: int) -> int:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return resource.prlimit(pid, _RLIMIT_LOCKS)[0]
    return 0


def _is_marked(pid: int, name: str, value: str) -> bool:
    import psutil

    try:
        return psutil.Process(pid).environ().get(name) == value
    except (psutil.Error, OSError):
        return False


def _writes_to(pid: int, prefix: str) -> bool:
    for descriptor in 1, 2:
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/fd/{descriptor}").startswith(prefix):
                return True
    return False
