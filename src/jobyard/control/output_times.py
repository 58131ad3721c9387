"""Give an output that was rebuilt the same its old time, since its readers are not rebuilt."""

from __future__ import annotations

import contextlib
import os
from stat import S_ISREG

from msgspec import structs

from jobyard.model.files import FileState
from jobyard.model.order import Order
from jobyard.system import fresh
from jobyard.system.files import Gate
from jobyard.system.observe import measure, note_digest


def keep_old_times(order: Order, made: tuple[FileState, ...], gate: Gate) -> tuple[FileState, ...]:
    """Set back the times of the outputs that came out the same.

    Returns the outputs as they are afterwards. An empty one is a flag, and stays new.
    """
    states = {state.path: state for state in made}
    for old in sorted(order.earlier, key=lambda state: state.path):  # so an index follows its data
        new = states.get(old.path)
        is_same = new and new.size and new.digest == old.digest and old.mtime < new.mtime
        if new and is_same and not new.url and not _has_newer_data(old, order):
            with contextlib.suppress(OSError):
                states[old.path] = _with_time(new, old.mtime, gate)
    return tuple(states[state.path] for state in made)


def _has_newer_data(old: FileState, order: Order) -> bool:
    """Whether it would be older than a file that it is named after, as `x.fa.fai` is."""
    data = (path for path in (*order.inputs, *order.outputs) if old.path.startswith(f"{path}."))
    return any((measure(path, fresh.View()) or (0, 0))[1] > old.mtime for path in data)


def _with_time(state: FileState, mtime: int, gate: Gate) -> FileState:
    now, own = fresh.stat(state.path), os.lstat(state.path)
    is_as_made = (now.st_size, now.st_mtime_ns, now.st_ctime_ns) == state.stamp
    if not is_as_made or not S_ISREG(own.st_mode) or own.st_nlink > 1:  # a link's time is another's
        return state
    os.utime(gate(state.path), ns=(own.st_atime_ns, mtime))
    note_digest(state.path, state.contents)
    now = fresh.stat(state.path)
    return structs.replace(state, mtime=now.st_mtime_ns, ctime=now.st_ctime_ns)
