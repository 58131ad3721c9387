"""A Snakefile may work in another folder than the project's, where Jobyard's state stays."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator
from typing import Final

from jobyard.model.files import normal_path
from jobyard.worker.identity import LINUX

_CLONE_FS: Final = 0x200


class Workdir:
    def __init__(self) -> None:
        self._home = os.getcwd()
        self.path: str | None = None  # relative to the project; unknown until the file is read

    def note(self) -> None:
        """The current folder is the one."""
        path = os.path.relpath(os.getcwd(), self._home)
        self.path = "" if path == "." else path

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        if self.path == "":
            yield
            return
        before = os.getcwd()
        if self.path:
            _leave_other_threads_behind()
            os.chdir(os.path.join(self._home, self.path))
        try:
            yield
        finally:
            os.chdir(before)

    def outside(self, path: str) -> str:
        """One of Snakemake's paths, as the project's folder knows it."""
        path = os.path.join(self.path or "", path).removeprefix(self._home + "/")
        return path if path.startswith("/") else normal_path(f"./{path}")


@contextlib.contextmanager
def turn(path: str) -> Iterator[None]:
    """Wait for other jobs to finish with this, where the file system has locks."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w") as file:
        with contextlib.suppress(OSError):
            fcntl.lockf(file, fcntl.LOCK_EX)
        yield


def _leave_other_threads_behind() -> None:
    """Sites' threads use relative paths, so this thread needs a current folder of its own."""
    if LINUX:
        import ctypes

        ctypes.CDLL(None).unshare(_CLONE_FS)
