"""Read what jobs printed."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Final

from jobyard.model.layout import Spool
from jobyard.model.records import Attempt

_TAIL_BYTES: Final = 8192
_TAIL_LINES: Final = 10


def read_log(attempt: Attempt, start: int = 0) -> Iterator[bytes]:
    """An attempt's output from byte `start` on, as far as it has been written."""
    path, offset, length = _location(attempt)
    try:
        with open(path, "rb") as file:
            file.seek(offset + start)
            left = length - start
            while left > 0 and (chunk := file.read(min(left, 1 << 20))):
                left -= len(chunk)
                yield chunk
    except OSError:
        return


def tail(attempt: Attempt, lines: int = _TAIL_LINES, size: int = _TAIL_BYTES) -> str:
    length = _location(attempt)[2]
    return _last_lines(b"".join(read_log(attempt, max(0, length - size))), lines)


def tail_of_file(path: str) -> str:
    try:
        with open(path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            return _last_lines(file.read())
    except OSError:
        return ""


def _last_lines(data: bytes, most: int = _TAIL_LINES) -> str:
    lines = data.decode(errors="replace").rstrip().split("\n")[-most:]
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


def _location(attempt: Attempt) -> tuple[str, int, int]:
    spool = Spool(attempt.allocation)
    if attempt.log:
        return (
            os.path.normpath(f"{spool.folder}/{attempt.log.file}"),
            attempt.log.offset,
            attempt.log.length,
        )
    # Its worker is still writing the slot, or died and left it as it was.
    lost = attempt.outcome and attempt.outcome.exit_code is None and not attempt.outcome.signal
    slot = spool.slot(attempt.slot)
    if attempt.started and (lost or not attempt.outcome) and os.path.exists(slot):
        return slot, 0, os.path.getsize(slot)
    return slot, 0, 0
