"""Write, rename and delete files so that no one sees half of one."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Final

from jobyard.model.layout import TRASH
from jobyard.system import atomic

# NFS keeps a deleted file under another name while some process has it open.
_STILL_OPEN: Final = frozenset({errno.EBUSY, errno.ENOTEMPTY})
_GONE: Final = frozenset({errno.ENOENT, errno.ESTALE})
_BACKUP: Final = r"(.*)\.(?:kept|failed)-\d{8}-\d{6}[-\d]*"

# Gives the name by which to change a file. A controller's stops working once it loses its lease.
Gate = Callable[[str], str]


def no_gate(path: str) -> str:
    return path


def write_whole(path: str, content: bytes, mode: int = 0o666) -> None:
    """Write a file so that a reader sees all of it or none."""
    with open(draft := f"{path}.part", "wb", opener=partial(os.open, mode=mode)) as file:
        file.write(content)
    atomic.rename(draft, path)  # only now, since NFS reports a full disk at close


def is_protected(path: str) -> bool:
    """Whether no one may write to a file or folder, as `protected()` leaves it."""
    try:
        return not os.lstat(path).st_mode & 0o222
    except OSError:
        return False


def remove(path: str) -> None:
    """Delete a file, a link or a folder, if there is one."""
    if not os.path.isdir(path) or os.path.islink(path):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
    elif not _delete_folder(path) and not _move_to_trash(path):
        # Under such a name, what is left is passed over as NFS's own leftovers are.
        os.rename(path, os.path.join(os.path.dirname(path), f".nfs{os.urandom(12).hex()}"))


def remove_quietly(path: str) -> None:
    with contextlib.suppress(OSError):
        remove(path)


def remove_at_once(path: str) -> None:
    """Delete so that no one sees half of a folder, unless it is on another file system."""
    if os.path.isdir(path) and not os.path.islink(path) and (moved := _move_to_trash(path)):
        _delete_folder(moved)
    else:
        remove(path)


def space_taken(path: str) -> int:
    """The bytes that deleting a file or folder would free, less the holes of sparse files."""
    return sum(dict(file_sizes(path)).values())


def file_sizes(path: str) -> Iterator[tuple[int, int]]:
    """Yield the inode and the space of each file at or below a path, following no link."""
    below = (f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names)
    for file in below if os.path.isdir(path) and not os.path.islink(path) else [path]:
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := os.lstat(file)).st_mode):
                yield status.st_ino, min(status.st_size, status.st_blocks * 512)


def empty_trash() -> None:
    """Finish the deletions that were cut short, or that an open file held up."""
    with contextlib.suppress(OSError):
        if os.path.isdir(TRASH):
            _delete_folder(TRASH)


def rename_beside(path: str, label: str) -> str:
    """Give a file a free name that ends with the label and the time. Returns that name."""
    atomic.rename(path, name := name_beside(path, label))
    return name


def name_beside(path: str, label: str) -> str:
    name = first = f"{path}.{label}-{time.strftime('%Y%m%d-%H%M%S')}"
    number = 1
    while os.path.lexists(name):
        number += 1
        name = f"{first}-{number}"
    return name


def backup_in(path: str) -> str:
    """Give the file or folder that `rename_beside` has named, if a path is or lies in one."""
    return match[0] if (match := re.match(_BACKUP, path)) else ""


def names_backups(pattern: str) -> bool:
    """Whether a pattern is written to match what `rename_beside` has named."""
    return ".kept-" in pattern or ".failed-" in pattern


def original_of(backup: str) -> str:
    """Give the path that `rename_beside` has changed to this one, if it has."""
    return match[1] if (match := re.fullmatch(_BACKUP, backup)) else ""


def _move_to_trash(folder: str) -> str:
    """Move a folder to the trash. Returns its new name, or nothing if it cannot be moved there."""
    try:
        with contextlib.suppress(FileExistsError):
            os.mkdir(TRASH)
        os.rename(folder, moved := f"{TRASH}/{os.urandom(8).hex()}")
    except OSError:
        return ""
    return moved


def _delete_folder(folder: str) -> bool:
    """Delete a folder and all that it holds.

    False if files that are still open have kept some of it there.
    """
    import shutil

    held_up = []

    def note(_call: object, path: str, info: tuple[Any, Any, Any]) -> None:
        if (error := info[1]).errno in _STILL_OPEN:
            held_up.append(path)
        elif error.errno not in _GONE:
            raise error

    shutil.rmtree(folder, onerror=note)
    return not held_up
