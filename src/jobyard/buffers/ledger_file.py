"""Keep a pool's ledger in the pool, for many processes and users, with no file lock.

Each version is a numbered file. To change the ledger is to link the next number, which only one
contender can do; the others read again. Nothing is ever held, so a crash blocks no one.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from typing import Final, TypeVar

import msgspec

from jobyard.model.errors import JobyardError
from jobyard.model.pool import Pool
from jobyard.model.pool_ledger import FORMAT, Ledger, Phase

T = TypeVar("T")

FOLDER: Final = ".jobyard-ledger"
_STALE_DRAFT: Final = 3600.0
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Ledger).decode


class _Header(msgspec.Struct):
    format: int


class LedgerFile:
    def __init__(self, root: str) -> None:
        self.root = root
        self.folder = os.path.join(root, FOLDER)

    def read(self) -> Ledger:
        return self._latest()[1]

    def update(self, change: Callable[[Ledger], T]) -> T:
        """`change` may be applied again to a ledger that already has it."""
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

    def move(self, key: str, state: Phase, *only_from: Phase, **fields: object) -> bool:
        """False if the entry has gone, or is in some other state."""

        def change(ledger: Ledger) -> bool:
            entry = ledger.entries.get(key)
            if entry is None or (only_from and entry.state not in (state, *only_from)):
                return False
            ledger.entries[key] = msgspec.structs.replace(entry, state=state, **fields)
            return True

        return self.update(change)

    def release(self, key: str) -> None:
        self.update(lambda ledger: ledger.release(key, time.time()))

    def room(self, pool: Pool, ledger: Ledger) -> int:
        """The capacity, less what the file system or the site is known not to have."""
        room = pool.capacity - ledger.lost
        with contextlib.suppress(OSError):
            disk, held = os.statvfs(self.root), sum(entry.size for entry in ledger.holders())
            if disk.f_blocks:  # some file systems give no figures
                room = min(
                    room, disk.f_blocks * disk.f_frsize, held + disk.f_bavail * disk.f_frsize
                )
        return max(0, room)

    def remove_stale_drafts(self) -> None:
        for name in self._names():
            path = f"{self.folder}/{name}"
            with contextlib.suppress(OSError):
                if (
                    name.startswith("draft-")
                    and time.time() - os.lstat(path).st_mtime > _STALE_DRAFT
                ):
                    os.unlink(path)

    def _names(self) -> list[str]:
        try:
            return os.listdir(self.folder)
        except FileNotFoundError:
            return []

    def _numbers(self) -> list[int]:
        return sorted(int(name) for name in self._names() if name.isdecimal())

    def _latest(self) -> tuple[int, Ledger]:
        """A version that a power cut has torn is passed over. A sweep restores what it held."""
        numbers = self._numbers()
        for number in reversed(numbers):
            try:
                with open(path := f"{self.folder}/{number}", "rb") as file:
                    data = file.read()
            except FileNotFoundError:
                if self._numbers() != numbers:
                    return self._latest()
                continue
            with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
                if msgspec.json.decode(data, type=_Header).format > FORMAT:
                    problem = "this ledger is from a newer Jobyard"
                    raise JobyardError(problem, "Upgrade Jobyard to share the pool.", path)
                return numbers[-1], _decode(data)
        return max(numbers, default=0), Ledger()

    def _publish(self, number: int, data: bytes) -> bool:
        if number == 1:
            os.makedirs(self.root, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                os.mkdir(self.folder)
                # Whoever may write to the pool may prune the ledger, so it is never sticky.
                os.chmod(self.folder, os.stat(self.root).st_mode & 0o2777)
        draft = f"{self.folder}/draft-{os.urandom(8).hex()}"
        try:
            with open(draft, "xb") as file:
                os.fchmod(file.fileno(), 0o644)
                file.write(data)
            os.link(draft, f"{self.folder}/{number}")
        except FileExistsError:
            return False
        finally:
            with contextlib.suppress(OSError):
                os.unlink(draft)
        return True
