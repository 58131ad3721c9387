"""The frames that a pilot and its controller exchange.

A connection opens with `Hello`, answered by `Welcome` or `Rejection`. The rest depends on its role:

bell     Either side: Wakeup. The pilot: Ping, answered by Ping.
inbox    Pull, answered by LineChunks. FileRequest, answered by one tree for each path.
journal  Output and its tree, Log, LineChunks. Ping, answered by Stored.

A tree is any number of (TreeFolder | TreeFile Data* Checksum), and then End. Roles, tags and
fields are the format: pilots that were started before an upgrade still use them.
"""

from __future__ import annotations

import re
from typing import Final, Literal

from msgspec import Struct

VERSION: Final = "1.1"
PING_INTERVAL: Final = 15.0
SILENCE: Final = 60.0  # a connection for wake-ups that is silent for this long is dropped
ALLOCATION_NAME: Final = re.compile(r"[0-9A-Za-z][\w-]{0,63}/\d{1,9}", re.ASCII)

Role = Literal["bell", "inbox", "journal"]


class ConnectionLost(Exception):
    """The connection has ended."""


class ProtocolError(Exception):
    """The other side broke the protocol, or rejected us. Trying again is of no use."""


class Frame(Struct, tag=str.lower, omit_defaults=True, gc=False):
    pass


class Hello(Frame):
    """Says who is connecting. Every version must be able to read `version`, and `Rejection`."""

    version: str
    name: str = ""
    role: str = "bell"
    owner: str = ""  # tells two sandboxed pilots of one name apart
    rejoining: bool = False
    trouble: str = ""  # why the last connection failed, if the cause was on the pilot's machine


class Welcome(Frame):
    stored: int = 0  # how much of the journal the controller has


class Rejection(Frame, tag="refused"):
    reason: str
    final: bool = True


class Wakeup(Frame, tag="ring"):
    """Says that the inbox or the journal has grown."""


class Ping(Frame):
    pass


class Stored(Frame):
    size: int


class Pull(Frame):
    offset: int
    tail: bytes  # what comes just before `offset` in the pilot's copy


class LineChunk(Frame, tag="lines"):
    data: bytes
    more: bool = False


class FileRequest(Frame, tag="want"):
    token: int
    paths: list[str]


class Output(Frame):
    token: int
    path: str


class Log(Frame):
    """A span of the packed log. The receipt says where it goes."""

    data: bytes


class TreeFolder(Frame, tag="folder"):
    name: bytes  # within the tree; empty for its root
    mode: int


class TreeFile(Frame, tag="file"):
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
    (Hello | Welcome | Rejection | Wakeup | Ping)
    | (Stored | Pull | LineChunk | FileRequest | Output | Log)
    | (TreeFolder | TreeFile | Data | Checksum | End)
)
