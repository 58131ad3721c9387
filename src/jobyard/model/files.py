"""Paths, and what is recorded about the files behind them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Final

from msgspec import Struct

# Marks on an output, as bits.
TEMP: Final = 1
DIRECTORY: Final = 2
PROTECTED: Final = 4
PIPE: Final = 8  # it counts as temporary too, and is gone as soon as it has been read

STATE_FOLDER: Final = ".jobyard"
STREAMED: Final = "streamed by "  # with the token of its writer, this is the digest of a pipe
MADE_BY: Final = ", made by "  # see `FileState.version`


class FileState(Struct, array_like=True, omit_defaults=True, gc=False):
    """A file's stamp, and the digest of what it held under that stamp."""

    path: str
    digest: str
    size: int
    mtime: int
    ctime: int
    inode: int
    url: str = ""  # where it is, if it has stayed in a site's `storage`
    made_by: int = 0  # the token of the attempt that made it, if it is an empty output
    hash: str = ""  # of the contents, where `digest` is a former one: see `system.former_digests`

    @property
    def version(self) -> str:
        """What its readers depend on. An empty output is a flag, so each new one is different."""
        return f"{self.digest}{MADE_BY}{self.made_by}" if self.made_by else self.digest

    @property
    def stamp(self) -> tuple[int, int, int]:
        return self.size, self.mtime, self.ctime

    @property
    def contents(self) -> str:
        """The best name that is known for what it holds."""
        return self.hash or self.digest

    @property
    def is_unread(self) -> bool:
        """Whether it is a file here for whose contents only size and time stand, as SIZE@TIME."""
        return "@" in self.digest and not (self.hash or self.url or is_url(self.path))


def is_url(text: str) -> bool:
    if "://" not in text:
        return False
    scheme = text.partition("://")[0]
    return scheme[:1].isalpha() and all(char.isalnum() or char in "+.-" for char in scheme)


def local_path_for(path: str, folder: str) -> str:
    """What a command uses in place of a URL. Many tools give a colon a meaning."""
    return f"{folder}/{mirrored(path.replace(':', '', 1))}" if is_url(path) else path


def normal_path(path: str) -> str:
    """One spelling for each file. `..` stays, because it may follow a symbolic link."""
    if path.startswith("~/"):  # quoted, it would make a folder named ~
        path = os.path.expanduser(path)
    if "./" in path or "//" in path or path.endswith(("/", "/.")):
        if is_url(path):
            scheme, _, rest = path.partition("://")
            return f"{scheme.lower()}://{rest.rstrip('/')}"
        root = "/" if path[0] == "/" else ""
        path = root + "/".join(part for part in path.split("/") if part not in ("", ".")) or "."
    if path.startswith("/"):
        for here in os.getcwd(), os.environ.get("PWD", ""):
            if here and path.startswith(here + "/") and _is_here(here):
                return path[len(here) + 1 :]
    return path


def is_inside(path: str) -> bool:
    """Whether a path is relative, and stays in the project's folder.

    Only such paths are copied to nodes. Others are taken to be the same on every machine.
    """
    is_here = path not in ("", ".") and not path.startswith("/") and not is_url(path)
    return is_here and ".." not in path.split("/")


def kept_notice(path: str, name: str) -> str:
    return f"{path} was not as Jobyard made it, so it is kept as {name}."


def folders_above(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def mirrored(path: str) -> str:
    """Where a file goes in a folder that stands in for the project's."""
    return "/".join(part if part != ".." else "__" for part in path.split("/") if part)


def _is_here(folder: str) -> bool:
    return os.path.realpath(folder) == os.getcwd()
