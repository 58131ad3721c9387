"""The files of the open queue: two for each client, which only its user can read."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import Final

from jobyard.model.layout import QUEUE
from jobyard.model.messages import FORMAT, Header, Message
from jobyard.model.queue import StoppedJob
from jobyard.model.records import State
from jobyard.store.state_folder import make_state_folder
from jobyard.system import atomic, fresh
from jobyard.system.files import remove_quietly
from jobyard.system.mailbox import Reader, frame

_NUMBERS: Final = f"{QUEUE}/numbers"
_REQUESTS: Final = ".requests"
_STOPPED: Final = (State.HELD, State.CANCELLED)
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
        _write_durably(self.requests, messages)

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


def stopped_jobs() -> dict[str, StoppedJob]:
    """Read this user's holds and cancellations, which must last as long as the requests do."""
    reader: Reader[Header | StoppedJob] = Reader(_stopped_file(), Header | StoppedJob)
    fresh.refresh(reader.path)
    return {one.id: one for one in reader.read() if type(one) is StoppedJob}


def note_stopped_jobs(changes: Mapping[str, tuple[State, str]]) -> None:
    """Store the states and reasons that a person has given jobs, if the queue has clients."""
    if not (numbers := client_numbers()):
        return
    jobs = {name: one for name, one in stopped_jobs().items() if one.last_client >= numbers[0]}
    jobs |= {name: StoppedJob(name, *change, numbers[-1]) for name, change in changes.items()}
    _write_durably(_stopped_file(), [j for j in jobs.values() if j.state in _STOPPED])


def _stopped_file() -> str:
    return f"{QUEUE}/stopped-by-{os.geteuid()}"


def _write_durably(path: str, messages: Iterable[Message]) -> None:
    draft = f"{path}.part"
    with open(os.open(draft, os.O_CREAT | os.O_WRONLY | os.O_TRUNC, PRIVATE), "wb") as file:
        file.writelines(map(frame, (Header(FORMAT), *messages)))
        file.flush()
        os.fsync(file.fileno())
    atomic.rename(draft, path)


def _numbers() -> list[int]:
    return [int(name) for name in fresh.listdir(_NUMBERS) if name.isdecimal()]
