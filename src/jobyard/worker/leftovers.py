"""Decide how long to wait for the processes that a command has left behind.

`tool > >(gzip > out)` is still writing when its shell has exited, and a daemon never ends.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection
from typing import Final

from jobyard.model.errors import JobyardError
from jobyard.model.files import is_url, local_path_for
from jobyard.model.order import Order
from jobyard.model.units import format_duration
from jobyard.system import process_files
from jobyard.system.observe import measure

PATIENCE: Final = 12  # periods for which a writer may show no sign of life
SHORTEST_PERIOD: Final = 0.25  # seconds


class Leftovers:
    """The processes that outlive a command.

    They are looked at after each period of `linger` seconds, so all get at least one.
    """

    def __init__(self, order: Order, linger: float, pids: Collection[int], now: float) -> None:
        self.is_writing = False  # at the last look
        self.writers: dict[int, str] = {}  # each with what it was doing then
        self.problem = ""  # why the outputs may not be whole
        self._places = {os.path.realpath(at): name for at, name in written_places(order).items()}
        self._period = max(linger, SHORTEST_PERIOD)
        self._next_look = now + self._period
        self._idle_periods = 0
        self._signs = self._signs_of_life(pids)

    def are_awaited(self, pids: Collection[int], now: float) -> bool:
        if now < self._next_look:
            return True
        self._next_look = now + self._period
        had_writers = bool(self.writers)
        self.writers = {pid: work for pid in pids if (work := self._work_of(pid))}
        before, self._signs = self._signs, self._signs_of_life(pids)
        self._idle_periods = self._idle_periods + 1 if self._signs == before else 0
        self.is_writing = bool(self.writers) or not self._idle_periods
        if self.writers and self._idle_periods >= PATIENCE:
            pid, work = next(iter(self.writers.items()))
            self.problem = (
                f"{process_files.name_of(pid)} outlived the command, {work}, and did nothing for "
                f"{format_duration(PATIENCE * self._period)}"
            )
            return False
        return self.is_writing or had_writers

    def note_end(self, pid: int, status: int) -> None:
        """Take in a process's end. 124 and up are the codes of `timeout`, and of kills."""
        code = os.waitstatus_to_exitcode(status)
        if pid in self.writers and (code < 0 or code >= 124) and code not in (-13, 141):  # SIGPIPE
            self.problem = f"a process outlived the command, {self.writers[pid]}, and was killed"

    def _work_of(self, pid: int) -> str:
        for path in process_files.written_by(pid):
            for place, name in self._places.items():
                if path == place or path.startswith(f"{place}/"):
                    return f"had {name} open"
        return "had input left to read" if process_files.last_input(pid) else ""

    def _signs_of_life(self, pids: Collection[int]) -> tuple[object, ...]:
        """Take the figures that change while these processes work.

        CPU time counts only beside a writer or a filter, since a daemon may be busy too.
        """
        is_fed = any(process_files.last_input(pid) is not None for pid in pids)
        counts = is_fed or any(map(self._work_of, pids))
        seconds = int(sum(map(process_files.cpu_time, pids))) if counts else 0
        return seconds, *map(measure, self._places)


def written_places(order: Order) -> dict[str, str]:
    """Where the command writes its outputs, each with the name that the user knows."""
    places = {path: path for path in order.outputs if not is_url(path)}
    if urls := order.transfers.urls:
        places |= {local_path_for(url, urls): url for url in order.outputs if is_url(url)}
    if order.transfers.buffer:
        from jobyard.pools.folder import root_of
        from jobyard.pools.staging import Staging

        staging = Staging.unpack(order.transfers.buffer)
        with contextlib.suppress(JobyardError):
            for one in *staging.results, *staging.stage_out:
                places[f"{root_of(staging.pool)}/{one.source}"] = one.destination
    return places
