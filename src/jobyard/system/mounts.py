"""Tell which kind of file system a file is on."""

from __future__ import annotations

import os
from functools import cache
from typing import Final

# Any other kind that has no disk of its own counts as a network file system.
_LOCAL: Final = """
    aufs binfmt_misc bpf bcachefs btrfs cgroup cgroup2 configfs debugfs devpts devtmpfs efivarfs
    fuse.lxcfs fuse.portal fusectl hugetlbfs mqueue nfsd nsfs overlay proc pstore ramfs rootfs
    rpc_pipefs securityfs selinuxfs sysfs tmpfs tracefs zfs
"""


def file_system_type(device: int) -> str:
    """The kernel's name for the kind of file system that has this `st_dev`, if it gives one."""
    return _mounts().get(device, "")


@cache
def is_network(device: int) -> bool:
    """Whether other machines may change the files that have this `st_dev`."""
    mounts = _mounts()  # read anew, since an automounter may have added it
    return not mounts or (device in mounts and _is_remote(device, mounts[device]))


@cache
def has_network_mounts() -> bool:
    """Whether any path at all may lead to a network file system."""
    mounts = _mounts()
    return not mounts or any(_is_remote(device, kind) for device, kind in mounts.items())


def _is_remote(device: int, kind: str) -> bool:
    return not os.major(device) and kind not in _LOCAL.split()


def _mounts() -> dict[int, str]:
    """The kind of each mounted device. Empty where the system does not list them."""
    try:
        with open("/proc/self/mountinfo", errors="replace") as file:
            rows = [line.split(" ") for line in file]
    except OSError:
        return {}
    return {os.makedev(*map(int, row[2].split(":"))): row[row.index("-") + 1] for row in rows}
