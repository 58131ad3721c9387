"""Make a name in one step, and know whether that happened.

An NFS client repeats a call whose answer was lost. The repeat then fails on what the first call
did, so an error from `link`, `mkdir` or `rename` does not prove that nothing happened.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from typing import Final

from jobyard.system import fresh

DRAFT: Final = "draft-"
_NO_LINKS: Final = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK)


def create_exclusive(path: str, content: bytes, mode: int | None = None) -> bool:
    """Make a file that appears with all its content. False if another has the name.

    A `mode` overrides the umask.
    """
    draft = os.path.join(os.path.dirname(path), DRAFT + os.urandom(8).hex())
    try:
        _write(draft, "wb", content, mode)
        try:
            os.link(draft, path)
        except OSError as error:
            if error.errno in _NO_LINKS:
                return _create_in_place(path, content, mode)
            if _is_same_file(draft, path):
                return True
            if error.errno == errno.EEXIST:
                return False
            raise
        return True
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


def make_private_folder(path: str) -> None:
    """Make a new folder that only this user can enter.

    One that is there already is accepted only if it is just what this call would have made.
    """
    try:
        os.mkdir(path, 0o700)
    except FileExistsError:
        fresh.refresh(path)
        status = os.lstat(path)
        is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o077
        if not (stat.S_ISDIR(status.st_mode) and is_private) or os.listdir(path):
            raise


def rename(source: str, destination: str) -> None:
    """Rename a file that is known to exist, and that no one else moves, over `destination`."""
    try:
        os.replace(source, destination)
    except FileNotFoundError:
        # The destination proves nothing: it may be an old one, or a reader may have taken it.
        if fresh.exists(source) or not os.path.isdir(os.path.dirname(destination) or "."):
            raise


def _write(path: str, how: str, content: bytes, mode: int | None) -> None:
    with open(path, how) as file:
        if mode is not None:
            os.fchmod(file.fileno(), mode)
        file.write(content)


def _create_in_place(path: str, content: bytes, mode: int | None) -> bool:
    """Create a file exclusively, on a file system without links.

    Others may see it while it is still empty.
    """
    try:
        _write(path, "xb", content, mode)
    except FileExistsError:
        return False
    return True


def _is_same_file(one: str, other: str) -> bool:
    try:
        return fresh.stat(one).st_ino == fresh.stat(other).st_ino
    except FileNotFoundError:
        return False
