"""Make room for a job's outputs, and take stock of them afterwards."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from typing import Final

from jobyard.model.files import (
    DIRECTORY,
    PIPE,
    PROTECTED,
    STATE_FOLDER,
    STREAMED,
    FileState,
    folders_above,
    is_url,
)
from jobyard.model.order import Order
from jobyard.system.files import Gate, no_gate, remove, rename_beside
from jobyard.system.former_digests import carried_over, is_former
from jobyard.system.fresh import View
from jobyard.system.names import lies_behind_link
from jobyard.system.observe import is_unchanged, observe, walk

_LAST_TOUCHES: Final = 10**9  # nanoseconds after its last write in which a job may rename a file


def make_room(order: Order) -> tuple[tuple[str, str], ...]:
    """Prepare the places that a job writes to. Returns the files in the way that were renamed."""
    pipes = order.pipes if order.marks else ()
    for path in pipes:
        remove_pipe(path)
    kept = clear_outputs(order.outputs, order.replaces, logs=order.logs)
    for path in order.logs:  # an earlier attempt's must not pass for this one's
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        if os.path.isfile(path):
            remove(path)
    for path in pipes:
        os.mkfifo(path)
    if saved := order.conditions.checkpoint_folder:
        os.makedirs(saved, exist_ok=True)
    if (scratch := order.conditions.scratch) and not order.executable.function:
        os.makedirs(scratch, exist_ok=True)  # a function makes it on first use
    return kept


def clear_outputs(
    paths: Iterable[str],
    earlier: Collection[FileState],
    gate: Gate = no_gate,
    logs: Collection[str] = (),
) -> tuple[tuple[str, str], ...]:
    """Delete what is still an `earlier` output, and rename anything else. Returns the renamings."""
    kept = []
    for path in sorted(paths):  # a folder before what is in it, since it may be a link
        if "://" in path and is_url(path):
            continue
        if os.access(path, os.F_OK, follow_symlinks=False):
            if any(is_as_made(old) for old in earlier if old.path == path) or is_only_logs(
                path, logs
            ):
                with contextlib.suppress(PermissionError):  # a colleague's folder can only be moved
                    remove(gate(path))
                    continue
            name = rename_beside(gated := gate(path), "kept")
            kept.append((path, path + name.removeprefix(gated)))
        elif (folder := path.rpartition("/")[0]) and not os.access(folder, os.F_OK):
            _make_folders(folder)
    return tuple(kept)


def is_as_made(old: FileState) -> bool:
    """Whether an output holds only what its job wrote. What its links lead to may have changed."""
    if os.path.islink(old.path) or is_unchanged(old):
        return True
    members = [os.path.join(top, n) for top, *names in os.walk(old.path) for n in chain(*names)]
    statuses = list(map(os.lstat, members))
    files = [one for one in statuses if stat.S_ISREG(one.st_mode)]
    return (
        any(stat.S_ISLNK(one.st_mode) for one in statuses)
        and max((one.st_mtime_ns for one in files), default=old.mtime) == old.mtime
        and all(one.st_ctime_ns < old.mtime + _LAST_TOUCHES for one in files)
    )


def _make_folders(folder: str) -> None:
    """Make a folder for outputs. In a shared project, the group may write where it may above."""
    new = [one for one in (folder, *folders_above(folder)) if not os.access(one, os.F_OK)]
    os.makedirs(folder, exist_ok=True)
    shared = stat.S_ISGID | stat.S_IWGRP
    with contextlib.suppress(OSError):
        for one in sorted(new, key=len) if os.stat(STATE_FOLDER).st_mode & stat.S_IWGRP else ():
            if os.stat(f"{one}/..").st_mode & (shared | stat.S_ISVTX) == shared:
                mode = stat.S_IMODE(os.stat(one).st_mode)
                os.chmod(one, mode | stat.S_IWGRP if mode & stat.S_IXGRP else mode)


def is_only_logs(output: str, logs: Collection[str]) -> bool:
    """Whether an output is one of a job's logs, or a folder that holds some and nothing else."""
    if not any(log.startswith(output + "/") and os.path.exists(log) for log in logs):
        return output in logs
    return all(path in logs for path, _ in walk(output))


def collect(
    order: Order,
    stored: Mapping[str, FileState] | None = None,
    *,
    is_elsewhere: bool = False,
    reads_large: bool = False,
) -> tuple[FileState, ...] | None:
    """Record a successful job's outputs, or return None if one is not there as declared.

    Unless it `reads_large` ones, those that no one has hashed yet come back `is_unread`.
    """
    if is_elsewhere or order.resources.nodes > 1 or order.resources.components:
        return _collect(order, stored, View(), reads_large)
    made = _collect(order, stored, None, reads_large)
    # Even a job of one node may have had another machine write them.
    return _collect(order, stored, View(), reads_large) if made is None else made


def _collect(
    order: Order, stored: Mapping[str, FileState] | None, view: View | None, reads_large: bool
) -> tuple[FileState, ...] | None:
    if view:
        view.prefetch(order.files, opens=True)
    if order.marks and (stored or not faults(order)):
        for path, mark in zip(order.outputs, order.marks, strict=True):
            if mark & PROTECTED and not lies_behind_link(path, order.outputs):
                _protect(path)
    states = []
    former = {old.path: old for old in order.earlier if is_former(old.digest)}
    for path, mark in zip(order.outputs, order.marks or [0] * len(order.outputs), strict=True):
        if mark & PIPE:
            states.append(FileState(path, f"{STREAMED}{order.token}", 0, 0, 0, 0))
            continue
        if stored and path in stored:
            states.append(stored[path])
            continue
        if "://" in path and is_url(path):
            return None
        state = observe(path, None, view, reads_large=reads_large)
        if state is None or os.access(path + "/", os.F_OK) != bool(mark & DIRECTORY):
            return None
        states.append(carried_over(state, former[path]) if path in former else state)
    return tuple(states)


def faults(order: Order) -> list[str]:
    """What keeps `collect` from succeeding."""
    found = []
    for path, mark in zip(order.outputs, order.marks or [0] * len(order.outputs), strict=True):
        if mark & PIPE:
            continue
        if not os.path.exists(path):
            found.append(f"{path} was not made")
        elif os.path.isdir(path) and not mark & DIRECTORY:
            found.append(f"{path} is a folder, so it needs directory()")
        elif mark & DIRECTORY and not os.path.isdir(path):
            found.append(f"{path} is marked directory() but is a file")
    return found


def remove_pipe(path: str) -> None:
    with contextlib.suppress(OSError):
        if stat.S_ISFIFO(os.lstat(path).st_mode):
            os.unlink(path)


def _protect(path: str) -> None:
    for member in () if os.path.islink(path) else (*(file for file, _ in walk(path)), path):
        if not os.path.islink(member):  # its target is not ours
            with contextlib.suppress(OSError):
                if (mode := os.stat(member).st_mode) & 0o222:  # a repeat must not change its stamp
                    os.chmod(member, mode & ~0o222)
