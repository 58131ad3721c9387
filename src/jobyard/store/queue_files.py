"""The files of the open queue: two for each client, which only its user can read."""

from __future__ import annotations

import contextlib
import os
from typing import Final

from jobyard.model.layout import QUEUE
from jobyard.model.messages import FORMAT, Header, Message
from jobyard.store.state_folder import make_state_folder
from jobyard.system import atomic, fresh
from jobyard.system.files import remove_quietly
from jobyard.system.mailbox import frame

_NUMBERS: Final = f"{QUEUE}/numbers"
_REQUESTS: Final = ".requests"
PRIVATE: Final = 0o600


class ClientFiles:
    def __init__(self, number: int, folder: str = QUEUE) -> None:
        self.number = number
        self.requests = f"{folder}/{number}{_REQUESTS}"
        self.news = f"{folder}/{number}.news"
        self.parts = f"{folder}/{number}.parts"  # the functions and arguments of its calls

    def create(self, *messages: Message) -> None:
        """Make both files. The requests appear whole, and are on the disk when this returns."""
        os.close(os.open(self.news, os.O_CREAT | os.O_WRONLY, PRIVATE))
        draft = f"{self.requests}.part"
        with open(os.open(draft, os.O_CREAT | os.O_WRONLY, PRIVATE), "wb") as file:
            file.writelines(map(frame, (Header(FORMAT), *messages)))
            file.flush()
            os.fsync(file.fileno())
        atomic.rename(draft, self.requests)

    def delete(self) -> None:
        remove_quietly(self.requests)
        remove_quietly(self.parts)
        remove_quietly(self.news)

    def is_ours(self) -> bool:
        """Whether this user made them, so that their jobs may run under this account."""
        with contextlib.suppress(FileNotFoundError):
            return os.lstat(self.requests).st_uid == os.geteuid()
        return False


def new_client_number() -> int:
    """Take a number that no client of this folder has had. Only the highest stays on record."""
    make_state_folder()
    fresh.refresh(f"{_NUMBERS}/0")
    os.makedirs(_NUMBERS, exist_ok=True)
    while True:
        number = max(_numbers(), default=0) + 1
        if atomic.create_exclusive(f"{_NUMBERS}/{number}", b"") and number == max(
            taken := _numbers()
        ):
            for earlier in set(taken) - {number}:
                remove_quietly(f"{_NUMBERS}/{earlier}")
            return number


def client_numbers() -> list[int]:
    """List the clients of every user that are not done with, oldest first."""
    stems = (name.removesuffix(_REQUESTS) for name in fresh.listdir(QUEUE))
    return sorted(int(stem) for stem in stems if stem.isdecimal())


def _numbers() -> list[int]:
    return [int(name) for name in fresh.listdir(_NUMBERS) if name.isdecimal()]
