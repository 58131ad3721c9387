"""The start and the end of a long output or command, and how much lies between them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from msgspec import Struct, structs

from jobyard.model.errors import count
from jobyard.model.records import Attempt
from jobyard.model.units import format_size
from jobyard.store import logs

_LINE_BYTES: Final = 200  # for each line that is asked for, so that one long line is cut too
_MOST_KEPT: Final = 128 << 10  # bytes of a gap
_MOST_READ: Final = 16 << 20  # a larger gap is given by its size


class Excerpt(Struct):
    start: str = ""  # empty if nothing is hidden
    hidden: str = ""  # such as "580 lines"
    middle: str = ""  # what is hidden, unless that is much
    end: str = ""

    def __str__(self) -> str:
        return f"{self.start}\n[{self.hidden} not shown]\n{self.end}" if self.hidden else self.end


def of_output(attempt: Attempt, first: int, last: int, *, is_one_of_many: bool = False) -> Excerpt:
    """The `first` and `last` lines that an attempt has printed. One of many has no middle."""

    def read(start: int, stop: int) -> bytes:
        return b"".join(logs.read_log(attempt, start, stop))

    most = _MOST_KEPT if is_one_of_many else _MOST_READ
    found = _excerpt(read, logs.log_size(attempt), first, last, most, _as_on_a_terminal)
    return structs.replace(found, middle="") if is_one_of_many else found


def of_command(attempt: Attempt, first: int, last: int) -> Excerpt:
    data = attempt.order.executable.shown.strip().encode(errors="replace")
    return _excerpt(
        lambda start, stop: data[start:stop], len(data), first, last, len(data), _decoded
    )


def _excerpt(
    read: Callable[[int, int], bytes],
    size: int,
    first: int,
    last: int,
    most_read: int,
    shown: Callable[[bytes], str],
) -> Excerpt:
    head, tail = read(0, first * _LINE_BYTES), read(max(0, size - last * _LINE_BYTES), size)
    head = b"".join(one + b"\n" for one in head.split(b"\n")[:first])[: len(head)]
    is_cut = len(tail) < size and b"\n" in tail.rstrip()  # in its first line
    lines = tail.rstrip().split(b"\n")
    tail = tail[sum(len(one) + 1 for one in lines[: max(is_cut, len(lines) - last)]) :]
    gap = size - len(head) - len(tail)
    if gap <= 0 or not head:
        return Excerpt(end=shown(read(0, size)))
    middle = read(len(head), len(head) + gap) if gap <= most_read else b""
    breaks = middle.count(b"\n")
    hidden = count(breaks, "line") if breaks > 1 else format_size(gap)
    if breaks <= 1 and gap <= _LINE_BYTES:  # no longer than the remark on it
        return Excerpt(end=shown(head + middle + tail))
    return Excerpt(shown(head), hidden, shown(middle) if gap <= _MOST_KEPT else "", shown(tail))


def _decoded(data: bytes) -> str:
    return data.decode(errors="replace").rstrip()


def _as_on_a_terminal(data: bytes) -> str:
    """Keep the last state of each line that a progress bar has rewritten."""
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in _decoded(data).split("\n"))
