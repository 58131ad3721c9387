"""Read what jobs printed."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import BinaryIO, Final

from jobyard.model.layout import Spool
from jobyard.model.records import Attempt
from jobyard.system import fresh

_TAIL_BYTES: Final = 8192
_TAIL_LINES: Final = 10
_LOG_LINES: Final = 20


def read_log(attempt: Attempt, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
    """An attempt's output from byte `start` on, as far as it has been written."""
    path, offset, length = _location(attempt)
    try:
        with _open(path) as file:
            file.seek(offset + start)
            left = (length if stop is None else min(stop, length)) - start
            while left > 0 and (chunk := file.read(min(left, 1 << 20))):
                left -= len(chunk)
                yield chunk
    except OSError:
        return


def log_size(attempt: Attempt) -> int:
    return _location(attempt)[2]


def is_deleted(attempt: Attempt) -> bool:
    """Whether an attempt printed something that is no longer kept."""
    path, _, length = _location(attempt)
    return bool(length) and not fresh.exists(path)


def tail(attempt: Attempt, lines: int = _TAIL_LINES, size: int = _TAIL_BYTES) -> str:
    length = _location(attempt)[2]
    return _last_lines(b"".join(read_log(attempt, max(0, length - size))), lines)


def log_ends(attempt: Attempt, *, is_latest: bool = False) -> dict[str, str]:
    """The last lines of each log file that an attempt has written in.

    Those of a success are not kept, so they are known only as long as it `is_latest`.
    """
    if attempt.log_ends is not None:
        return attempt.log_ends
    is_current = attempt.started and (is_latest or not attempt.outcome)
    return read_log_ends(attempt.order.logs) if is_current else {}


def read_log_ends(paths: Sequence[str]) -> dict[str, str]:
    fresh.refresh(*paths)
    ends = {path: tail_of_file(path, _LOG_LINES) for path in paths if os.path.isfile(path)}
    return {path: "It is not text." if "\0" in end else end for path, end in ends.items() if end}


def tail_of_file(path: str, lines: int = _TAIL_LINES) -> str:
    try:
        with _open(path) as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            return _last_lines(file.read(), lines)
    except OSError:
        return ""


def _open(path: str) -> BinaryIO:
    return fresh.retry(lambda: open(path, "rb"), path)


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
    if attempt.started and (lost or not attempt.outcome):
        with contextlib.suppress(OSError):
            return slot, 0, fresh.stat(slot).st_size
    return slot, 0, 0
