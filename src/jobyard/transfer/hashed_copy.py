"""Copy one file and hash it, in about the time of the copy alone."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Final

from blake3 import blake3

from jobyard.transfer.ends import CopyEnd
from jobyard.transfer.tree import TreeEntry

_CHUNK: Final = 1 << 20


def copy_and_hash(source: CopyEnd, destination: CopyEnd) -> str:
    """Copy to a file that is not there yet, and return the digest of what was copied."""
    if source.is_local and destination.is_local and sys.platform == "linux":
        with contextlib.suppress(OSError):  # as between two file systems
            return _copy_in_kernel(source.path, destination.path)
        destination.remove()
    hasher = blake3()

    def chunks() -> Iterator[bytes]:
        with source.open() as file:
            while chunk := file.read(4 * _CHUNK):
                hasher.update(chunk)
                yield chunk

    destination.write(TreeEntry(), chunks())
    return hasher.hexdigest()


def _copy_in_kernel(source: str, destination: str) -> str:
    """Let the kernel copy, which makes reflinks where it can, while a thread hashes the copy."""
    hasher, buffer = blake3(), memoryview(bytearray(_CHUNK))
    with (
        open(source, "rb", buffering=0) as original,
        open(destination, "xb", buffering=0) as copy,
        open(destination, "rb", buffering=0) as written,
        ThreadPoolExecutor(1) as follower,
    ):

        def hash_the_rest() -> None:
            while length := written.readinto(buffer):
                hasher.update(buffer[:length])

        copy_chunk = partial(os.copy_file_range, original.fileno(), copy.fileno(), 4 * _CHUNK)
        while copy_chunk() == 4 * _CHUNK:
            follower.submit(hash_the_rest)
        while copy_chunk():
            pass
        follower.shutdown()
        hash_the_rest()
    return hasher.hexdigest()
