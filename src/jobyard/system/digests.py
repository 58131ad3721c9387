"""Hash files with BLAKE3, and keep the digests of large ones so that each is read once."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Mapping
from typing import Final

from blake3 import blake3

from jobyard.model.layout import DIGESTS
from jobyard.system.files import write_whole

# Is told how many more bytes have been read. It may raise, to end the reading.
OnRead = Callable[[int], None]

LARGE: Final = 8 << 20  # bytes that take too long to read in an event loop, or to read twice
EMPTY: Final = blake3().hexdigest()
_CHUNK: Final = 1 << 20

_unsaved: dict[str, bytes] = {}  # entries for which there was no state folder, or no room in it


def hash_bytes(data: bytes) -> str:
    return blake3(data).hexdigest()


def hash_listing(folder: str, files: Mapping[str, str]) -> str:
    """A folder's digest, from the digests of all files below it."""
    listing = "".join(f"{path[len(folder) :]}\0{files[path]}\0" for path in sorted(files))
    return hash_bytes(b"folder\0" + os.fsencode(listing))


def hash_file(path: str, size: int, on_read: OnRead | None = None) -> str:
    """The digest that `b3sum` gives. Other threads run meanwhile. Raises `OSError`."""
    descriptor, hasher = os.open(path, os.O_RDONLY), blake3()
    try:
        # Not mmap, which kills the process if the file shrinks or its server fails.
        buffer = memoryview(bytearray(min(size + 1, _CHUNK)))
        while length := os.readv(descriptor, [buffer]):
            hasher.update(buffer[:length])
            if on_read:
                on_read(length)
    finally:
        os.close(descriptor)
    return hasher.hexdigest()


def await_next_tick(ctime: int) -> None:
    """Sleep until a further change to a file is sure to show in its change time."""
    tick = 0.02 if ctime % 10**9 else 2.0  # some file systems keep whole or even seconds
    if 0 <= (age := time.time() - ctime / 1e9) < tick:
        time.sleep(tick - age)


def cached_digest(path: str, stamp: tuple[int, int, int]) -> str:
    """What any process has found the file to hold under this stamp. Nothing if none has."""
    name = _entry_name(path)
    if entry := _unsaved.get(name, b""):
        _save(name, entry)
    else:
        with contextlib.suppress(OSError), open(name, "rb") as file:
            entry = file.read(200)
    known, _, digest = entry.decode(errors="replace").rpartition(" ")
    return digest if known == str(stamp) and len(digest) == len(EMPTY) and digest.isalnum() else ""


def cache_digest(path: str, stamp: tuple[int, int, int], digest: str) -> None:
    _save(_entry_name(path), f"{stamp} {digest}".encode())


def _entry_name(path: str) -> str:
    name = os.path.relpath(os.path.realpath(path))  # the same through links, and on any machine
    return f"{DIGESTS}/{hash_bytes(os.fsencode(name))[:32]}"


def _save(name: str, entry: bytes) -> None:
    try:
        with contextlib.suppress(FileExistsError):
            os.mkdir(DIGESTS)
        write_whole(name, entry)
    except OSError:
        _unsaved[name] = entry
    else:
        _unsaved.pop(name, None)
