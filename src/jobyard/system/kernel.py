"""What Linux can say about limits, and about why a process died."""

from __future__ import annotations

import contextlib
import os
import re
import time
from itertools import accumulate
from typing import Final

_CLOCK_TICK: Final = 0.02  # files are stamped by a coarser clock


def control_group_values(controller: str, version_1: str, version_2: str) -> list[str]:
    """Read a file, given by its name in each version, in our control group and those above it.

    Our own comes first. A limit at any level binds this process.
    """
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, name = (f"/{controller}", version_1) if controllers else ("", version_2)
            levels = accumulate(group.rstrip("/").split("/"), "{}/{}".format)
            return [_read(f"/sys/fs/cgroup{root}{level}/{name}") for level in levels][::-1]
    return [""]


def has_own_control_group() -> bool:
    """Whether a scheduler has given this process's allocation a control group to itself."""
    signs = r"/job_\d|slurmstepd\.scope/.*/step_|htcondor|/oar|kubepods"
    return bool(re.search(f":(memory)?:.*({signs})", _read("/proc/self/cgroup")))


def oom_kills() -> int | None:
    """How many processes the kernel has killed for memory in this control group."""
    events = control_group_values("memory", "memory.oom_control", "memory.events")[0]
    match = re.search(r"^oom_kill (\d+)$", events, re.MULTILINE)
    return int(match[1]) if match else None


def core_file(pid: int | None, within: float) -> str | None:
    """The core that a process wrote in the last seconds. A shell does not tell its child's id."""
    import glob

    pattern = _read("/proc/sys/kernel/core_pattern").strip() or "/cores/core.%p"
    if pattern.startswith("|"):
        return None
    if "%p" not in pattern and _read("/proc/sys/kernel/core_uses_pid").strip() == "1":
        pattern += ".%p"
    pattern = re.sub("%.", "*", glob.escape(pattern).replace("%p", str(pid or "[0-9]*")))
    with contextlib.suppress(ValueError, OSError):
        newest = max(filter(os.path.isfile, glob.glob(pattern)), key=os.path.getmtime)
        if pid or os.path.getmtime(newest) > time.time() - within - _CLOCK_TICK:
            return os.path.abspath(newest)
    return None


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""
