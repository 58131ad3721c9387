"""Whoever first creates an allocation's claim file owns the allocation."""

from __future__ import annotations

import contextlib
import os
from typing import Final

from jobyard.model.layout import LEASES, Spool

VOID: Final = "void"


def claim(spool: Spool, owner: str) -> bool:
    try:
        descriptor = os.open(spool.claim, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    except (FileExistsError, FileNotFoundError):
        return False
    with open(descriptor, "w", encoding="utf-8") as file:
        file.write(owner)
    return True


def owner(spool: Spool) -> str:
    try:
        with open(spool.claim, encoding="utf-8", errors="replace") as file:
            return file.read()
    except FileNotFoundError:
        return ""


def fence(allocation: str) -> bool:
    """Claim it for no one. True if no worker has started there, and so none ever will."""
    spool = Spool(allocation)
    return claim(spool, VOID) or not os.path.isdir(spool.folder) or owner(spool) == VOID


def heartbeat(path: str) -> float:
    """When a claim or a lease was last touched; 0 if it is gone."""
    try:
        with open(path, "rb") as file:  # opening gets past NFS's cache
            return os.fstat(file.fileno()).st_mtime
    except FileNotFoundError:
        return 0.0


def latest_lease() -> int:
    """Each controller has a higher number than the one before."""
    try:
        return max((int(name) for name in os.listdir(LEASES) if name.isdecimal()), default=0)
    except (FileNotFoundError, NotADirectoryError):
        return 0


def revoke(spool: Spool) -> None:
    with contextlib.suppress(OSError), open(spool.claim, "w") as file:
        file.write(VOID)
