"""Whoever first creates an allocation's claim file owns the allocation."""

from __future__ import annotations

import os

from jobyard.model.layout import Spool


def claim(spool: Spool, owner: str) -> bool:
    """A controller claims an allocation to be sure that no worker ever will."""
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
