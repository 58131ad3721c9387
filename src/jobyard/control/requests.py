"""Requests from other processes, left as files for whichever controller comes next."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from typing import Final, Literal

import msgspec

from jobyard.model.layout import REQUESTS
from jobyard.store.documents import Document
from jobyard.system import fresh
from jobyard.system.files import write_whole
from jobyard.system.process_id import is_this_user, this_user

Action = Literal["hold", "release", "cancel"]

_FORMAT: Final = 1
_LOOK_AGAIN: Final = 0.1


class Request(msgspec.Struct):
    action: Action
    jobs: list[str]
    reason: str
    changes: dict[str, float] = {}  # resources, for a release
    assume_dead: bool = False
    format: int = _FORMAT
    user: str = ""  # whose controller is to take it; any, if root has made it


def post(request: Request) -> str:
    """Leave a request for the controller.

    Returns its file, which is deleted once the request is stored.
    """
    os.makedirs(REQUESTS, exist_ok=True)
    path = f"{REQUESTS}/{time.time_ns()}-{os.urandom(4).hex()}.json"
    request.user = this_user() if os.getuid() else ""
    write_whole(path, msgspec.json.encode(request))
    return path


class RequestQueue:
    def __init__(self, notice: Callable[[str], None]) -> None:
        self._notice = notice
        self._taken: set[str] = set()
        self._refused: set[str] = set()  # left for a newer controller, or another user's
        self._next_look = 0.0
        with contextlib.suppress(OSError):  # a folder that is there takes one call to look into
            os.mkdir(REQUESTS)

    def take(self) -> list[Request]:
        if (now := time.monotonic()) < self._next_look:
            return []
        self._next_look = now + _LOOK_AGAIN
        names = sorted(name for name in fresh.listdir(REQUESTS) if name.endswith(".json"))
        found = []
        for name in names:
            if name in self._taken or name in self._refused:
                continue
            try:
                with open(f"{REQUESTS}/{name}", "rb") as file:
                    content = file.read()
            except PermissionError:
                continue
            except OSError:
                break  # a later look tries again, so that none is lost or overtaken
            with contextlib.suppress(msgspec.DecodeError):
                if (version := msgspec.json.decode(content, type=Document).format) > _FORMAT:
                    self._refused.add(name)
                    self._notice(
                        f"{REQUESTS}/{name} has format {version}, from a newer Jobyard, so this "
                        "run leaves that request alone. Upgrade Jobyard."
                    )
                    continue
                if not is_this_user((request := msgspec.json.decode(content, type=Request)).user):
                    self._refused.add(name)
                    continue
                found.append(request)
            self._taken.add(name)
        return found

    def acknowledge(self) -> None:
        while self._taken:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{REQUESTS}/{self._taken.pop()}")
