"""Find, measure and signal all the processes of a job, however they have detached themselves."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable
from typing import Final

from jobyard.worker.identity import LINUX

# Environment variables that every process of a worker, and of an attempt, inherits.
WORKER_MARK: Final = "JOBYARD_WORKER"
ATTEMPT_MARK: Final = "JOBYARD_TOKEN"

_PR_SET_CHILD_SUBREAPER: Final = 36
_LISTS_CHILDREN: Final = os.path.exists("/proc/thread-self/children")


def adopt_orphans() -> None:
    """Keep daemons below this process, where `tree` finds them."""
    if LINUX:
        with contextlib.suppress(ImportError, OSError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def tree(group: int, token: int, other_jobs: Collection[int]) -> list[int]:
    """The processes of one attempt of this worker."""
    roots = [
        pid
        for pid in _children(os.getpid())
        if pid == group
        or (
            pid not in other_jobs
            and (_group_of(pid) == group or _is_marked(pid, ATTEMPT_MARK, str(token)))
        )
    ]
    return _with_descendants(roots)


def survivors(worker: str, slot_prefix: str) -> list[int]:
    """The live processes of a worker that has died.

    One that cleared its environment is known by its output file, its group or its parent.
    """
    import psutil

    live = {
        process.pid
        for process in psutil.process_iter(["status"])
        if process.info["status"] != psutil.STATUS_ZOMBIE and process.pid != os.getpid()
    }
    known = [
        pid for pid in live if _is_marked(pid, WORKER_MARK, worker) or _writes_to(pid, slot_prefix)
    ]
    groups = {_group_of(pid) for pid in known} - {None, os.getpgrp()}
    roots = [pid for pid in live if _group_of(pid) in groups]
    return [pid for pid in _with_descendants(roots) if pid in live]


def group_exists(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def send(pids: Iterable[int], number: int) -> None:
    """A negative id names a process group."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def outside_group(pids: Iterable[int], group: int) -> list[int]:
    return [pid for pid in pids if _group_of(pid) != group]


def resident_memory(pids: Iterable[int], *, share_pages: bool = False) -> int:
    """With `share_pages`, which is slower, memory that the processes share counts once."""
    import psutil

    total = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            usage = process.memory_full_info() if share_pages else process.memory_info()
            total += getattr(usage, "pss", usage.rss)
    return total


def inherited_environment() -> dict[bytes, bytes]:
    """The environment, less the locale that Python gives itself when the user has set none."""
    environment = dict(os.environb)
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        was_set = b"\0LC_CTYPE=" in b"\0" + file.read()
        if not was_set and environment.get(b"LC_CTYPE") == b"C.UTF-8":
            del environment[b"LC_CTYPE"]
    return environment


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
