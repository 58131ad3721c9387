"""List a file or folder that is to be copied, and write its copy. The policy on links is here.

- A link to a file is copied as that file.
- Between two folders of one machine, any other link stays a link, and leads where it did.
- Anywhere else its target would mean something else. So a link to a folder is copied as that
  folder, and one that dangles or loops is left out, as is a state folder, which holds secrets.
- Pipes, sockets and devices are left out.

`archive.PACK` does the same in sh.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterable
from functools import partial
from itertools import filterfalse
from typing import Final, NamedTuple

from jobyard.model.files import STATE_FOLDER
from jobyard.system import fresh

_LEADS_NOWHERE: Final = frozenset({errno.ENOENT, errno.ENOTDIR, errno.ELOOP})


class TreeEntry(NamedTuple):
    """A file, a folder or a link. What its source does not tell is None."""

    is_folder: bool = False
    size: int = 0
    mode: int | None = None
    mtime: int | None = None  # nanoseconds
    link: str = ""  # the target

    @classmethod
    def of(cls, status: os.stat_result) -> TreeEntry:
        if stat.S_ISDIR(status.st_mode):
            return cls(True, 0, status.st_mode & 0o777)
        return cls(False, status.st_size, status.st_mode & 0o777, status.st_mtime_ns)

    @property
    def is_file(self) -> bool:
        return not self.is_folder and not self.link


# By relative name, each folder before what it holds. The empty name is the top.
Tree = dict[str, TreeEntry]


def within(top: str, name: str) -> str:
    """The path of a tree's entry."""
    return os.path.join(top, name) if name else top


def list_tree(top: str, *, keep_links: bool = False, temporary: str = "") -> Tree:
    """List what a copy of `top` will hold, which is nothing if it is missing.

    `temporary` is a folder that is about to be deleted, so no link into it is kept.
    """
    (view := fresh.View()).prefetch([top], opens=True)
    tree: Tree = {}
    waiting: list[tuple[str, tuple[tuple[int, int], ...]]] = [("", ())]
    while waiting:
        name, ancestors = waiting.pop()
        path = within(top, name)
        if keep_links and name and (target := _kept_target(top, name, temporary)):
            tree[name] = TreeEntry(link=target)
        elif status := _status(path):
            identity = status.st_dev, status.st_ino
            if stat.S_ISREG(status.st_mode):
                tree[name] = TreeEntry.of(status)
            elif stat.S_ISDIR(status.st_mode) and identity not in ancestors:
                tree[name] = TreeEntry.of(status)
                members = [os.path.join(name, one) for one in _names_in(path, keep_links)]
                view.prefetch((within(top, member) for member in members), opens=True)
                waiting += ((member, (*ancestors, identity)) for member in reversed(members))
    return tree


def write_entry(
    path: str, entry: TreeEntry, chunks: Iterable[bytes] = (), *, durable: bool = False
) -> None:
    """Make one entry of a copy. Its owner can always read a file, and fill or rename a folder."""
    if entry.link:
        os.symlink(entry.link, path)
    elif entry.is_folder:
        os.makedirs(path, exist_ok=True)
        if entry.mode is not None:
            inherited = os.stat(path).st_mode & stat.S_ISGID
            with contextlib.suppress(PermissionError):  # some file systems have no modes
                os.chmod(path, entry.mode & 0o777 | stat.S_IRWXU | inherited)
    else:
        _write_file(path, entry, chunks, durable)


def _write_file(path: str, entry: TreeEntry, chunks: Iterable[bytes], durable: bool) -> None:
    mode = 0o666 if entry.mode is None else entry.mode & 0o777 | stat.S_IRUSR
    with open(path, "xb", opener=partial(os.open, mode=mode)) as file:
        file.writelines(chunks)
        file.flush()
        with contextlib.suppress(PermissionError):
            if entry.mode is not None:
                os.chmod(path, mode)
            if entry.mtime is not None:
                os.utime(path, ns=(entry.mtime, entry.mtime))
        if durable:
            os.fsync(file.fileno())


def _names_in(folder: str, with_state: bool) -> list[str]:
    names = set(fresh.retry(partial(os.listdir, folder), folder))
    if not with_state:
        names.discard(STATE_FOLDER)
    return sorted(filterfalse(fresh.is_placeholder, names))


def _status(path: str) -> os.stat_result | None:
    try:
        return fresh.retry(partial(os.stat, path), path)
    except OSError as error:
        if error.errno in _LEADS_NOWHERE:
            return None
        raise


def _kept_target(top: str, name: str, temporary: str) -> str:
    """The target for the copy of a link. It is empty if this is no link, or one to follow."""
    if not os.path.islink(path := within(top, name)) or os.path.isfile(path):
        return ""
    target = os.readlink(path)
    if not os.path.isdir(path):
        return target
    real, top = os.path.realpath(path), os.path.realpath(top)
    if _is_below(real, top):
        return os.path.relpath(real, os.path.dirname(f"{top}/{name}"))
    if temporary and _is_below(real, os.path.realpath(temporary)):
        return ""
    return target if os.path.isabs(target) else real


def _is_below(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")
