"""What this machine, or the allocation on it, offers."""

from __future__ import annotations

import contextlib
import math
import os

from jobyard.system.kernel import control_group_values


def cores() -> int:
    found = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = control_group_values("cpu", "cpu.cfs_quota_us", "cpu.max")
    periods = control_group_values("cpu", "cpu.cfs_period_us", "cpu.max")
    allowed = (
        math.ceil(int(quota.split()[0]) / int(period.split()[-1]))
        for quota, period in zip(quotas, periods, strict=False)
        if quota[:1].isdecimal() and period
    )
    return min([found or 1, *allowed])


def memory() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = control_group_values("memory", "memory.limit_in_bytes", "memory.max")
    return min([physical, *(int(limit) for limit in limits if limit.strip().isdecimal())])


def gpus() -> tuple[str, ...]:
    """The names of its GPUs, as CUDA_VISIBLE_DEVICES has them."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = (name.strip() for name in visible.split(","))
        return tuple(name for name in names if name not in ("", "-1", "NoDevFiles"))
    with contextlib.suppress(OSError):
        return tuple(map(str, range(len(os.listdir("/proc/driver/nvidia/gpus")))))
    return ()
