"""Keep a pool's ledger in the pool, for many processes and users, with no file lock.

Each version is a numbered file. To change the ledger is to link the next number, which only one
contender can do; the others read again. Nothing is ever held, so a crash blocks no one.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Final, TypeVar

import msgspec

from jobyard.model.errors import JobyardError
from jobyard.model.pool import Pool
from jobyard.model.pool_ledger import FORMAT, BufferPhase, Ledger
from jobyard.system import fresh
from jobyard.system.atomic import DRAFT, create_exclusive

T = TypeVar("T")

FOLDER: Final = ".jobyard-ledger"
_STALE_DRAFT: Final = 3600.0
_encode = msgspec.json.Encoder(enc_hook=int).encode  # a `Size`
_decode = msgspec.json.Decoder(Ledger, dec_hook=lambda kind, value: kind(value)).decode


class _LedgerFormat(msgspec.Struct):
    format: int


class LedgerFile:
    def __init__(self, root: str) -> None:
        self.root = root
        self.folder = os.path.join(root, FOLDER)

    def read(self) -> Ledger:
        return self._latest()[1]

    def update(self, change: Callable[[Ledger], T]) -> T:
        """Apply `change` and store the result. It may meet a ledger that already has it."""
        while True:
            number, ledger = self._latest()
            before = _encode(ledger)
            result = change(ledger)
            if (after := _encode(ledger)) == before:
                return result
            # An old number is free again once it is pruned, so a link alone proves nothing.
            if self._publish(number + 1, after) and (found := self._numbers())[-1] == number + 1:
                for old in found[:-2]:
                    with contextlib.suppress(OSError):
                        os.unlink(f"{self.folder}/{old}")
                return result

    def move(self, key: str, state: BufferPhase, *only_from: BufferPhase, **fields: object) -> bool:
        """Change an entry's state. False if it has gone, or its state is not in `only_from`."""

        def change(ledger: Ledger) -> bool:
            entry = ledger.entries.get(key)
            if entry is None or (only_from and entry.state not in (state, *only_from)):
                return False
            ledger.entries[key] = msgspec.structs.replace(entry, state=state, **fields)
            return True

        return self.update(change)

    def note_use(self, key: str, used: int) -> None:
        def change(ledger: Ledger) -> None:
            if entry := ledger.entries.get(key):
                entry.used = used

        self.update(change)

    def release(self, key: str) -> None:
        self.update(lambda ledger: ledger.release(key, time.time()))

    def room(self, pool: Pool, ledger: Ledger) -> int:
        """The capacity, less what the file system or the site is known not to have."""
        room = pool.capacity - ledger.lost
        with contextlib.suppress(OSError):
            disk, held = os.statvfs(self.root), sum(entry.taken for entry in ledger.holders())
            if disk.f_blocks:  # some file systems give no figures
                room = min(
                    room, disk.f_blocks * disk.f_frsize, held + disk.f_bavail * disk.f_frsize
                )
        return max(0, room)

    def remove_stale_drafts(self) -> None:
        for name in fresh.listdir(self.folder):
            path = f"{self.folder}/{name}"
            with contextlib.suppress(OSError):
                if name.startswith(DRAFT) and time.time() - os.lstat(path).st_mtime > _STALE_DRAFT:
                    os.unlink(path)

    def _numbers(self) -> list[int]:
        return sorted(int(name) for name in fresh.listdir(self.folder) if name.isdecimal())

    def _latest(self) -> tuple[int, Ledger]:
        """Read the latest version and its number.

        One that a power cut has torn is passed over, and a sweep restores what it held.
        """
        numbers = self._numbers()
        for number in reversed(numbers):
            path = f"{self.folder}/{number}"
            try:
                data = fresh.retry(Path(path).read_bytes, path)
            except FileNotFoundError:
                if self._numbers() != numbers:
                    return self._latest()
                continue
            with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
                if msgspec.json.decode(data, type=_LedgerFormat).format > FORMAT:
                    problem = "this ledger is from a newer Jobyard"
                    raise JobyardError(problem, "Upgrade Jobyard to share the pool.", path)
                return numbers[-1], _decode(data)
        return max(numbers, default=0), Ledger()

    def _publish(self, number: int, data: bytes) -> bool:
        if number == 1:
            os.makedirs(self.folder, exist_ok=True)
            with contextlib.suppress(PermissionError):  # another user has made it
                # Whoever may write to the pool may prune the ledger, so it is never sticky.
                os.chmod(self.folder, os.stat(self.root).st_mode & 0o2777)
        return create_exclusive(f"{self.folder}/{number}", data, 0o644)
