"""Make room for a job's outputs, and take stock of them afterwards."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections.abc import Iterable, Mapping
from functools import partial

from jobyard.model.files import DIRECTORY, PIPE, PROTECTED, STREAMED, FileState, is_url
from jobyard.model.layout import TRASH
from jobyard.model.messages import Order
from jobyard.worker.observe import is_unchanged, observe, walk


def make_room(order: Order) -> tuple[tuple[str, str], ...]:
    """Delete earlier outputs of ours, and rename anything else. Returns the renamings."""
    kept = []
    pipes = order.pipes if order.marks else ()
    for path in pipes:
        remove_pipe(path)
    for path in order.outputs:
        if "://" in path and is_url(path):
            continue
        if os.access(path, os.F_OK, follow_symlinks=False):
            if any(old.path == path and is_unchanged(old) for old in order.replaces):
                remove(path)
            elif not os.path.exists(path) and any(old.path == path for old in order.replaces):
                os.unlink(path)  # our link, whose target has gone
            else:
                kept.append((path, rename_beside(path, "kept")))
        elif (folder := path.rpartition("/")[0]) and not os.access(folder, os.F_OK):
            os.makedirs(folder, exist_ok=True)
    for path in pipes:
        os.mkfifo(path)
    if order.checkpoint_folder:
        os.makedirs(order.checkpoint_folder, exist_ok=True)
    if order.scratch and not order.function:  # a function makes it on first use
        os.makedirs(order.scratch, exist_ok=True)
    return tuple(kept)


def collect(
    order: Order, stored: Mapping[str, FileState] | None = None
) -> tuple[FileState, ...] | None:
    """Record a successful job's outputs, or return None if one is not there as declared."""
    if order.marks and (stored or not faults(order)):
        for path, mark in zip(order.outputs, order.marks, strict=True):
            if mark & PROTECTED:
                _protect(path)
    states = []
    for path, mark in zip(order.outputs, order.marks or [0] * len(order.outputs), strict=True):
        if mark & PIPE:
            states.append(FileState(path, f"{STREAMED}{order.token}", 0, 0, 0, 0))
            continue
        if stored and path in stored:
            states.append(stored[path])
            continue
        state = None if "://" in path and is_url(path) else observe(path)
        if state is None or os.access(path + "/", os.F_OK) != bool(mark & DIRECTORY):
            return None
        states.append(state)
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


def refresh_folders(paths: Iterable[str]) -> None:
    """Listing a folder makes an NFS client forget that a name was missing from it."""
    for folder in {os.path.dirname(path) or "." for path in paths}:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            next(entries, None)


def is_protected(path: str) -> bool:
    try:
        return not os.stat(path).st_mode & 0o222
    except OSError:
        return False


def remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        import shutil

        shutil.rmtree(path)
    else:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


def remove_at_once(path: str) -> None:
    """No one sees half of a folder, unless it is on another file system than the state."""
    if os.path.isdir(path):
        remove(TRASH)
        with contextlib.suppress(OSError):
            os.rename(path, TRASH)
        remove(TRASH)
    remove(path)


def write_whole(path: str, content: bytes, mode: int = 0o666) -> None:
    """A reader sees all of it or none."""
    with open(draft := f"{path}.part", "wb", opener=partial(os.open, mode=mode)) as file:
        file.write(content)
    os.replace(draft, path)


def remove_pipe(path: str) -> None:
    with contextlib.suppress(OSError):
        if stat.S_ISFIFO(os.lstat(path).st_mode):
            os.unlink(path)


def remove_quietly(path: str) -> None:
    with contextlib.suppress(OSError):
        remove(path)


def rename_beside(path: str, label: str) -> str:
    name = first = f"{path}.{label}-{time.strftime('%Y%m%d-%H%M%S')}"
    number = 1
    while os.path.lexists(name):
        number += 1
        name = f"{first}-{number}"
    os.rename(path, name)
    return name


def _protect(path: str) -> None:
    for member in [*(file for file, _ in walk(path)), path]:
        if not os.path.islink(member):  # its target is not ours
            with contextlib.suppress(OSError):
                os.chmod(member, os.stat(member).st_mode & ~0o222)
