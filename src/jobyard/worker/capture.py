"""Capture jobs' output in one file a slot, and pack it into one log a worker."""

from __future__ import annotations

import contextlib
import os
import resource
from typing import Final

from jobyard.model.layout import Spool
from jobyard.model.messages import LogSpan
from jobyard.system import atomic

_MOST_OPEN: Final = 256
_LARGEST_PACKED: Final = 1 << 20  # copying more would stall the worker, so the file is renamed


class Capture:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._descriptors: dict[int, int] = {}
        self._free: list[int] = []
        self._slots = 0
        # The others are opened when needed, so any number of jobs fit under `ulimit -n`.
        self._most_open = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, _MOST_OPEN)

    def take(self) -> int:
        if not self._free:
            self._free.append(self._slots)
            self._slots += 1
        return self._free.pop()

    def descriptor(self, slot: int) -> int:
        """Open a slot's file. The descriptor is good until the next call."""
        if slot not in self._descriptors:
            if self._descriptors and len(self._descriptors) >= self._most_open:
                with contextlib.suppress(OSError):
                    os.close(self._descriptors.popitem()[1])
            flags = os.O_RDWR | os.O_APPEND | os.O_CREAT
            self._descriptors[slot] = os.open(self._spool.slot(slot), flags, 0o666)
        return self._descriptors[slot]

    def release(self, slot: int, token: int) -> LogSpan | None:
        """Free a slot, and move its output to the log.

        Never fails: a lost log must not cost a receipt.
        """
        self._free.append(slot)
        try:
            descriptor = self.descriptor(slot)
            size = os.lseek(descriptor, 0, os.SEEK_END)
            if size > _LARGEST_PACKED:
                return self._rename(slot, token, size)
            return self._pack(descriptor, size) if size else None
        except OSError:
            return None

    def close_descriptors(self) -> None:
        while self._descriptors:
            with contextlib.suppress(OSError):
                os.close(self._descriptors.popitem()[1])

    def close(self) -> None:
        for slot in range(self._slots):
            for path in self._spool.slot(slot), self.script_path(slot):
                with contextlib.suppress(OSError):
                    os.unlink(path)

    def script_path(self, slot: int) -> str:
        return f"{self._spool.stem}.script{slot}"

    def _pack(self, descriptor: int, size: int) -> LogSpan:
        try:
            with open(self._spool.log, "ab") as log:
                offset = log.tell()
                length = log.write(os.pread(descriptor, size, 0))
        finally:
            os.ftruncate(descriptor, 0)
        return LogSpan(os.path.basename(self._spool.log), offset, length)

    def _rename(self, slot: int, token: int, size: int) -> LogSpan:
        path = self._spool.large_log(token)
        atomic.rename(self._spool.slot(slot), path)
        os.close(self._descriptors.pop(slot))
        return LogSpan(os.path.basename(path), 0, size)
