"""Keep the files that reading a Snakefile opens, so that each job reads the same ones again."""

from __future__ import annotations

import builtins
import contextlib
import io
import os
from collections.abc import Container, Iterator, Mapping
from typing import IO, Any, Final

from jobyard.formats.user_code import is_users

_LARGEST: Final = 16 << 20  # a larger file is data, and is read where it is
_open: Final = open


class PlannedFiles:
    """The first contents that were seen of each file, by its path from the project's folder."""

    def __init__(self, files: Mapping[str, bytes] | None = None) -> None:
        self._home = os.getcwd()
        self._files = dict(files or {})
        self._is_serving = False  # a module that is imported meanwhile may keep our `open`

    def read(self, path: str) -> bytes | None:
        """Give a file as it first was, or None if it is not one to keep."""
        path = os.path.abspath(path)
        if (name := self.name(path)) not in self._files:
            if not is_users(path) or not os.path.isfile(path):
                return None
            if not 0 < os.path.getsize(path) <= _LARGEST:  # as in /proc, which has no sizes
                return None
            with _open(path, "rb") as file:
                self._files[name] = file.read()
        return self._files[name]

    def has(self, path: str) -> bool:
        return self.name(path) in self._files

    def name(self, path: str) -> str:
        return os.path.abspath(path).removeprefix(self._home + "/")

    def files(self, sources: Container[str]) -> dict[str, bytes]:
        """Give these, and the project's others. Hidden files are left out, as they hold keys."""
        return {
            name: content
            for name, content in self._files.items()
            if name in sources or not (name.startswith(("/", ".")) or "/." in name)
        }

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Have `open` read from the snapshot, and add to it."""
        before, self._is_serving = (builtins.open, io.open), True
        builtins.open = io.open = self._open  # type: ignore[assignment]
        try:
            yield
        finally:
            builtins.open, io.open = before
            self._is_serving = False

    def _open(self, file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> IO[Any]:
        if self._is_serving and isinstance(file, str | os.PathLike):
            path = os.fsdecode(file)
            if not set(mode) <= set("rbt"):
                self._files.pop(self.name(path), None)
            elif (content := self.read(path)) is not None and not _holds(path, content):
                import tempfile

                with tempfile.TemporaryFile() as copy:
                    copy.write(content)
                    copy.seek(0)
                    file = os.dup(copy.fileno())
        return _open(file, mode, *arguments, **keywords)


def _holds(path: str, content: bytes) -> bool:
    with contextlib.suppress(OSError), _open(path, "rb") as file:
        return file.read(len(content) + 1) == content
    return False
