"""The frames. A connection opens with `Hello`, answered by `Welcome` or `Refused`.

bell     either side: Ring. The pilot: Ping, answered by Ping.
inbox    Pull, answered by Lines. Want, answered by one tree for each path.
journal  Output and its tree, Log, Lines. Ping, answered by Stored.

A tree is any number of (Folder | File Data* Checksum), and then End.
"""

from __future__ import annotations

import re
from typing import Final, Literal

from msgspec import Struct

from jobyard.model.messages import FORMAT

VERSION: Final = f"1.{FORMAT}"
PING_INTERVAL: Final = 15.0
SILENCE: Final = 60.0  # a doorbell that is silent for this long is taken for lost
ALLOCATION_NAME: Final = re.compile(r"[0-9A-Za-z][\w-]{0,63}/\d{1,9}", re.ASCII)

Role = Literal["bell", "inbox", "journal"]


class Lost(Exception):
    """The connection has ended."""


class Breach(Exception):
    """The other side did what it may not, or will not have us. Trying again is of no use."""


class Frame(Struct, tag=str.lower, omit_defaults=True, gc=False):
    pass


class Hello(Frame):
    """Every version must be able to read this frame's `version`, and `Refused`."""

    version: str
    name: str = ""
    role: str = "bell"
    owner: str = ""  # tells two sandboxed pilots of one name apart
    rejoining: bool = False
    trouble: str = ""  # why the last connection failed, if the cause was on the pilot's machine


class Welcome(Frame):
    stored: int = 0  # how much of the journal the controller has


class Refused(Frame):
    reason: str
    final: bool = True


class Ring(Frame):
    pass


class Ping(Frame):
    pass


class Stored(Frame):
    size: int


class Pull(Frame):
    offset: int
    tail: bytes  # what comes just before `offset` in the pilot's copy


class Lines(Frame):
    data: bytes
    more: bool = False


class Want(Frame):
    token: int
    paths: list[str]


class Output(Frame):
    token: int
    path: str


class Log(Frame):
    """A span of the packed log. The receipt says where it goes."""

    data: bytes


class Folder(Frame):
    name: bytes  # within the tree; empty for its root
    mode: int


class File(Frame):
    name: bytes
    mode: int
    size: int
    mtime: int


class Data(Frame):
    data: bytes


class Checksum(Frame):
    sha256: bytes


class End(Frame):
    problem: str = ""  # why what was sent is not the whole tree


AnyFrame = (
    (Hello | Welcome | Refused | Ring | Ping | Stored | Pull | Lines | Want | Output | Log)
    | Folder
    | File
    | Data
    | Checksum
    | End
)
