"""Whoever first creates an allocation's claim file owns the allocation."""

from __future__ import annotations

import contextlib
import os
from typing import BinaryIO, Final

from jobyard.model.layout import LEASES, Spool
from jobyard.system import fresh
from jobyard.system.atomic import create_exclusive
from jobyard.system.process_id import ProcessId

VOID: Final = "void"


def claim(spool: Spool, owner: str) -> bool:
    try:
        return fresh.retry(lambda: create_exclusive(spool.claim, owner.encode()), spool.claim)
    except FileNotFoundError:
        return False


def owner(spool: Spool) -> str:
    return read_owner(spool.claim)


def read_owner(path: str) -> str:
    """What a claim or a lease says; nothing if it is gone."""
    try:
        with open_fresh(path) as file:
            return file.read().decode(errors="replace")
    except FileNotFoundError:
        return ""


def fence(allocation: str) -> bool:
    """Claim an allocation for no one.

    True if no worker has started there, and so none ever will.
    """
    spool = Spool(allocation)
    if found := owner(spool):  # which takes no room on the disk
        return found == VOID
    return claim(spool, VOID) or not fresh.exists(spool.folder) or owner(spool) == VOID


def is_alive(process: ProcessId, spool: Spool) -> bool | None:
    """Whether the worker that has this claim lives. None where this machine cannot tell."""
    return process.is_alive(last_seen=0.0 if process.is_local else heartbeat(spool.claim))


def heartbeat(path: str) -> float:
    """When a claim or a lease was last touched; 0 if it is gone."""
    try:
        with open_fresh(path) as file:  # opening gets past NFS's cache
            return os.fstat(file.fileno()).st_mtime
    except FileNotFoundError:
        return 0.0


def latest_lease() -> int:
    """The number of the newest lease. Each controller's is higher than the one before."""
    return max((int(name) for name in fresh.listdir(LEASES) if name.isdecimal()), default=0)


def revoke(spool: Spool) -> None:
    with contextlib.suppress(OSError), open(spool.claim, "w") as file:
        file.write(VOID)


def open_fresh(path: str) -> BinaryIO:
    return fresh.retry(lambda: open(path, "rb", buffering=0), path)
