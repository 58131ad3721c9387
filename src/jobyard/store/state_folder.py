"""Make the state folder, and close it to all but those who share the project.

Jobs' scripts hold the values of `env=`, and logs hold whatever jobs print. One mode on the folder
guards every file in it, whichever machine or version wrote that. Where a group can enter, the
scripts are also closed one by one.
"""

from __future__ import annotations

import contextlib
import glob
import grp
import os
import pwd
import stat
import struct
import sys
from typing import Final

from jobyard.model import layout
from jobyard.model.files import STATE_FOLDER
from jobyard.system import fresh
from jobyard.system.files import write_whole
from jobyard.system.process_id import is_this_user, owner_of

_EVERYBODY: Final = ("users", "staff", "domain users", "everyone")  # groups of all accounts
_ACL: Final = "system.posix_acl_access"
_ACL_HEADER: Final = 4  # bytes
_ACL_ENTRY: Final = struct.Struct("<HHI")  # tag, permissions, id
_OWNING_GROUP: Final = 0x04  # a tag


def make_state_folder() -> None:
    if is_new := not fresh.exists(STATE_FOLDER):
        os.makedirs(STATE_FOLDER, exist_ok=True)
    close_to_others(STATE_FOLDER)
    if is_new:
        _follow_project()
        with open(f"{STATE_FOLDER}/.gitignore", "w") as file:
            file.write("*\n")


def user_state_folder(name: str) -> str:
    """A folder for what this user's runs share between projects."""
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.abspath(os.path.join(home, "jobyard", name))


def write_for_jobs(path: str, content: bytes, mode: int) -> None:
    """Write a function, script or value for this user's jobs. No colleague can read it."""
    shared = _mode() & stat.S_IRWXG
    os.makedirs(folder := os.path.dirname(path), exist_ok=True)
    if shared & stat.S_IWGRP:  # each member writes a copy of their own, under the same name
        with contextlib.suppress(OSError):
            os.chmod(folder, stat.S_ISGID | stat.S_IRWXU | shared)
    write_whole(path, content, mode & stat.S_IRWXU if shared else mode)


def share_with_group() -> None:
    """If the group may write in the state folder, keep this user's umask from locking it out.

    The usual folders are made now, so that none is left closed by a crash.
    """
    for path in glob.glob(f"{layout.FUNCTIONS}/*.d/variables.sh") if _mode() & stat.S_IRWXG else ():
        with contextlib.suppress(OSError):  # it may be from before the folder was shared
            os.chmod(path, stat.S_IRWXU)
    if not _mode() & stat.S_IWGRP:
        return
    group = os.stat(STATE_FOLDER).st_gid

    def share(path: str, bits: int) -> None:
        with contextlib.suppress(OSError):  # it is another member's, or has just gone
            if not stat.S_ISLNK(mode := (status := os.lstat(path)).st_mode):
                if status.st_gid != group:
                    os.chown(path, -1, group)
                if mode & bits != bits:
                    os.chmod(path, stat.S_IMODE(mode) | bits)

    for folder in layout.FOLDERS:
        with contextlib.suppress(OSError):
            os.mkdir(folder)
    for path in layout.REWRITTEN:
        share(path, stat.S_IRGRP | stat.S_IWGRP)
    for folder, inner, _ in os.walk(STATE_FOLDER):
        share(folder, stat.S_IRWXG | stat.S_ISGID)
        if folder in (layout.SOFTWARE, layout.SCRATCH, layout.CALLS):  # each member has their own
            inner.clear()


def remedy_for(error: OSError) -> str:
    """Say what to do about a state folder that cannot be written."""
    with contextlib.suppress(OSError):
        if isinstance(error, PermissionError) and not is_this_user(owner := owner_of(STATE_FOLDER)):
            return (
                f"It belongs to {owner}, who can share it with `chgrp GROUP . {STATE_FOLDER}; "
                f"chmod g+rwxs . {STATE_FOLDER}` and one more run. Or use a folder of your own."
            )
    if isinstance(error, PermissionError):
        return "Check its permissions, or run in a folder of your own with -C."
    return "Make room there, or run in a folder of your own with -C."


def stored_id(path: str) -> str:
    """Read a random id from a file, which is written if it is missing or empty."""
    with contextlib.suppress(FileNotFoundError), open(path) as file:
        if known := file.read():
            return known
    os.makedirs(os.path.dirname(path), exist_ok=True)
    write_whole(path, (new := os.urandom(16).hex()).encode())
    return new


def close_to_others(folder: str) -> None:
    """Take access away from outsiders. Only the owner can, on a file system that has modes."""
    with contextlib.suppress(OSError):
        project, state = os.stat("."), os.stat(folder)
        mode = stat.S_IMODE(state.st_mode) & ~stat.S_IRWXO
        if mode & stat.S_IRWXG:
            if _is_shared(project) and _give_to_group(folder, state, project.st_gid):
                mode &= project.st_mode | ~stat.S_IRWXG
            elif not _deny_group_in_acl(folder):
                mode &= ~stat.S_IRWXG
        if mode != stat.S_IMODE(state.st_mode):
            os.chmod(folder, mode)


def _mode() -> int:
    with contextlib.suppress(OSError):
        return os.stat(STATE_FOLDER).st_mode
    return 0


def _follow_project() -> None:
    """Let a group that can enter the new state folder write there, if it can replace it anyway."""
    with contextlib.suppress(OSError):
        project, mode = os.stat("."), _mode()
        may_replace = project.st_mode & (stat.S_IWGRP | stat.S_ISVTX) == stat.S_IWGRP
        is_theirs = os.stat(STATE_FOLDER).st_gid == project.st_gid and _is_shared(project)
        if mode & stat.S_IXGRP and may_replace and is_theirs:
            os.chmod(STATE_FOLDER, stat.S_IMODE(mode) | stat.S_IWGRP)


def _is_shared(project: os.stat_result) -> bool:
    """Whether someone chose the folder's group. A umask alone says nothing of who is in it."""
    with contextlib.suppress(KeyError):
        name = grp.getgrgid(project.st_gid).gr_name
        if name.lower().rpartition("\\")[2].partition("@")[0] in _EVERYBODY:
            return False
    if project.st_mode & stat.S_ISGID:
        return True
    try:
        return project.st_gid != pwd.getpwuid(project.st_uid).pw_gid
    except KeyError:
        return project.st_gid != os.getgid()


def _give_to_group(folder: str, state: os.stat_result, group: int) -> bool:
    try:
        if state.st_gid != group:
            os.chown(folder, -1, group)
    except OSError:
        return False
    return True


def _deny_group_in_acl(folder: str) -> bool:
    """Take away the owning group's rights in the folder's ACL. False if there is no ACL.

    With one, the mode's group bits would limit all whom it names.
    """
    if sys.platform != "linux":
        return False
    try:
        old = os.getxattr(folder, _ACL)
    except OSError:
        return False
    new = old[:_ACL_HEADER] + b"".join(
        _ACL_ENTRY.pack(tag, 0 if tag == _OWNING_GROUP else permissions, whose)
        for tag, permissions, whose in _ACL_ENTRY.iter_unpack(old[_ACL_HEADER:])
    )
    if new != old:
        os.setxattr(folder, _ACL, new)
    return True
