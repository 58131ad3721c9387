"""Get the text of these formats, within limits that no file can exceed by including others."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Iterator
from typing import Final

from jobyard.model.errors import JobyardError
from jobyard.model.files import normal_path
from jobyard.model.units import MIB
from jobyard.system.text import read_stream, read_text

MOST_JOBS: Final = 500_000
DEEPEST: Final = 50  # of files within files, and macros within macros
_LARGEST_FILE: Final = 64 * MIB
_MOST_WORK: Final = 1000 * MIB  # characters read or expanded
_STEP: Final = 40  # what a step costs beyond its characters
_OPENING: Final = 10_000
_LINE: Final = 200
_COMMAND_SECONDS: Final = 60

Line = tuple[str, str]  # the text and its place


class MissingFile(JobyardError):
    """A file is not there. In a DAG, an earlier node may yet write it."""

    def at(self, place: str) -> MissingFile:
        return MissingFile(self.problem, self.remedy, self.place or place)


class FileReader:
    """Reads all the files of one load, and counts their cost against the limits."""

    def __init__(self) -> None:
        self.limits: dict[str, int] = {}  # the named resources that the files have set
        self.warned: set[str] = set()
        self.variants: dict[str, dict[object, int]] = {}  # see `rules_of`
        self._work = 0
        self._jobs = self._nodes = 0
        self._open: list[str] = []

    def spend(self, characters: int) -> None:
        """Count this much work, and raise past the limit."""
        self._work += characters + _STEP
        if self._work > _MOST_WORK:
            raise JobyardError("its macros and included files expand too far", "Run it in parts.")

    def count_jobs(self, number: int) -> None:
        self._jobs += number
        if self._jobs > MOST_JOBS:
            raise JobyardError(f"this makes over {MOST_JOBS:,} jobs", "Run it in parts.")

    def count_nodes(self, number: int) -> None:
        self._nodes += number
        if self._nodes > MOST_JOBS:
            raise JobyardError(f"this makes over {MOST_JOBS:,} nodes", "Run it in parts.")

    def text(self, path: str) -> str:
        if not os.path.isfile(path := normal_path(path)):
            raise MissingFile(
                f"there is no file '{path}'", "Check the name, and the current folder."
            )
        return self._counted(read_text(path, _LARGEST_FILE))

    def _counted(self, text: str) -> str:
        self.spend(_OPENING + 4 * len(text) + _LINE * text.count("\n"))
        return text

    def output_of(self, command: str, folder: str) -> str:
        self.spend(_MOST_WORK // 2000)
        with subprocess.Popen(
            command,
            shell=True,
            cwd=folder or None,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            start_new_session=True,
        ) as process:

            def end() -> None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

            (timer := threading.Timer(_COMMAND_SECONDS, end)).start()
            try:
                text = read_stream(process.stdout, f"`{command}`", _LARGEST_FILE)  # type: ignore[arg-type]
                status = process.wait()
            finally:
                timer.cancel()
                end()
        if status:
            remedy = f"It must succeed within {_COMMAND_SECONDS} seconds."
            raise JobyardError(f"`{command}` failed", remedy)
        return self._counted(text)

    @staticmethod
    def check_depth(depth: int) -> None:
        if depth >= DEEPEST:
            raise JobyardError(f"files are nested over {DEEPEST} deep", "Include fewer.")

    @contextlib.contextmanager
    def inside(self, name: str) -> Iterator[None]:
        if (real := os.path.realpath(name)) in self._open:
            raise JobyardError(f"'{name}' includes itself", "Break the cycle.")
        self.check_depth(len(self._open))
        self._open.append(real)
        try:
            yield
        finally:
            self._open.pop()


@contextlib.contextmanager
def placed(place: str) -> Iterator[None]:
    """Give this place to any error that has none."""
    try:
        yield
    except JobyardError as error:
        raise error.at(place) from None


def lines_of(text: str, name: str, *, comments: bool = True) -> Iterator[Line]:
    """Split text into lines: stripped, joined at backslashes, and without blank ones."""
    pieces: list[str] = []
    first = 0
    for number, raw in enumerate([*text.split("\n"), ""], 1):
        line = raw.strip()
        if comments and line.startswith("#"):
            continue
        first = first if pieces else number
        pieces.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if whole := "".join(pieces).strip():
                yield whole, f"{name}:{first}"
            pieces = []


def whole_number(word: str) -> int | None:
    digits = word[1:] if word[:1] in "+-" else word
    return int(word) if digits.isascii() and digits.isdecimal() and len(digits) < 19 else None
