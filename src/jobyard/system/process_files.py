"""Ask Linux what another process is doing. Other systems tell nothing."""

from __future__ import annotations

import contextlib
import os
import select
from stat import S_IWUSR


def written_by(pid: int) -> list[str]:
    """The paths that a process has open for writing."""
    paths = []
    with contextlib.suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if os.lstat(link := f"/proc/{pid}/fd/{number}").st_mode & S_IWUSR:
                    paths.append(os.readlink(link))
    return paths


def last_input(pid: int) -> bool | None:
    """Whether data is left in its standard input, if that is a pipe with no writer. Else None."""
    with contextlib.suppress(OSError):
        if os.readlink(link := f"/proc/{pid}/fd/0").startswith("pipe:"):
            poll = select.poll()
            poll.register(pipe := os.open(link, os.O_RDONLY | os.O_NONBLOCK))
            events = dict(poll.poll(0)).get(pipe, 0)
            os.close(pipe)
            if events & select.POLLHUP:
                return bool(events & select.POLLIN)
    return None


def cpu_time(pid: int) -> float:
    """A process's CPU time in seconds, with that of the children that it has waited for."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        ticks = file.read().rpartition(b")")[2].split()[11:15]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
    return 0.0


def name_of(pid: int) -> str:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", errors="replace") as file:
        return f"`{file.read().strip()}`"
    return "a process"
