"""What this machine, or the allocation on it, offers."""

from __future__ import annotations

import contextlib
import math
import os

from jobyard.worker.kernel import control_group_value


def cores() -> int:
    found = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    match control_group_value("cpu", "", "cpu.max").split():
        case [quota, period] if quota.isdecimal():
            return min(found or 1, math.ceil(int(quota) / int(period)))
    return found or 1


def memory() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = control_group_value("memory", "memory.limit_in_bytes", "memory.max").strip()
    return min(physical, int(limit)) if limit.isdecimal() else physical


def gpus() -> tuple[str, ...]:
    """Their names in CUDA_VISIBLE_DEVICES."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = (name.strip() for name in visible.split(","))
        return tuple(name for name in names if name not in ("", "-1", "NoDevFiles"))
    with contextlib.suppress(OSError):
        return tuple(map(str, range(len(os.listdir("/proc/driver/nvidia/gpus")))))
    return ()
