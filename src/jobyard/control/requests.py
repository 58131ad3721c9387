"""Requests from other processes, left as files for whichever controller comes next."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Literal

import msgspec

from jobyard.model.layout import REQUESTS
from jobyard.model.messages import FORMAT
from jobyard.worker.outputs import write_whole

Action = Literal["hold", "release", "cancel"]


class Request(msgspec.Struct):
    action: Action
    jobs: list[str]
    reason: str
    changes: dict[str, float] = {}  # resources, for a release
    assume_dead: bool = False
    format: int = FORMAT


def post(request: Request) -> str:
    """Returns the request's file, which the controller deletes once the request is stored."""
    os.makedirs(REQUESTS, exist_ok=True)
    path = f"{REQUESTS}/{time.time_ns()}-{os.urandom(4).hex()}.json"
    write_whole(path, msgspec.json.encode(request))
    return path


class Tray:
    def __init__(self) -> None:
        self._taken: set[str] = set()

    def take(self) -> list[Request]:
        try:
            names = sorted(name for name in os.listdir(REQUESTS) if name.endswith(".json"))
        except FileNotFoundError:
            return []
        found = []
        for name in names:
            if name not in self._taken:
                self._taken.add(name)
                unreadable = contextlib.suppress(OSError, msgspec.DecodeError)
                with unreadable, open(f"{REQUESTS}/{name}", "rb") as file:
                    found.append(msgspec.json.decode(file.read(), type=Request))
        return [request for request in found if request.format <= FORMAT]

    def acknowledge(self) -> None:
        while self._taken:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{REQUESTS}/{self._taken.pop()}")
