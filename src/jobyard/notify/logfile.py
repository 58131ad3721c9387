"""A file of records that stays readable, wherever its writer was killed."""

from __future__ import annotations

import os
import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import BinaryIO, ClassVar

from jobyard.model.errors import JobyardError
from jobyard.model.event import Event
from jobyard.notify.channel import Channel, DeliveryError

_BLOCK = 1 << 13
_DIGIT = re.compile(rb"[0-9]")


class LogFile(Channel):
    prefix: ClassVar[str]  # the setting that names the file
    opening: ClassVar[bytes]  # how each record starts; 0 stands for any digit
    closing: ClassVar[bytes]  # how each record ends; found nowhere else
    interval = 0.1  # so that a stream of short jobs costs few syncs

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        self.name = f"{self.prefix}:{self.path}"

    @abstractmethod
    def record(self, event: Event) -> str: ...

    def check(self) -> None:
        """Create the file, so that readers can start, and check that it is ours to write.

        Nothing is cut off, as it may still have a writer.
        """
        try:
            with self._open() as file:
                self._intact_size(file)
        except (DeliveryError, OSError) as error:
            why = error.strerror if isinstance(error, OSError) else error
            raise JobyardError(
                f"{self.prefix}: cannot write to {self.path}: {why}",
                "Name a file of its own, in a folder that you can write to.",
            ) from None

    def send(self, events: Sequence[Event]) -> None:
        # Opened afresh each time, so that the file can be rotated or removed during a run.
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        with self._open() as file:
            if (intact := self._intact_size(file)) < file.seek(0, os.SEEK_END):
                file.truncate(intact)
            file.write("".join(map(self.record, events)).encode())
            file.flush()
            os.fsync(file.fileno())  # the outbox is about to forget these events

    def _open(self) -> BinaryIO:
        if os.path.exists(self.path) and not os.path.isfile(self.path):
            raise DeliveryError("it is not a regular file")
        return open(self.path, "a+b")

    def _intact_size(self, file: BinaryIO) -> int:
        """Find where the last whole record ends. What follows may only be a torn record."""
        size = _end_of_last(self.closing, file)
        file.seek(size)
        rest = file.read(len(self.opening)).rstrip(b"\0")  # a power cut can leave zeros
        if not self.opening.startswith(_DIGIT.sub(b"0", rest)):
            raise DeliveryError("it holds something else")
        return size


def _end_of_last(marker: bytes, file: BinaryIO) -> int:
    for end in range(file.seek(0, os.SEEK_END), 0, -_BLOCK):
        start = file.seek(max(0, end - _BLOCK - len(marker)))
        if (found := file.read(end - start).rfind(marker)) >= 0:
            return start + found + len(marker)
    return 0
