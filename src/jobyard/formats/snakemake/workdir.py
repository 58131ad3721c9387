"""A Snakefile may work in another folder than the project's, where Jobyard's state stays."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator
from typing import Final

from jobyard.model.files import normal_path
from jobyard.system.process_id import LINUX

_CLONE_FS: Final = 0x200


class Workdir:
    def __init__(self) -> None:
        self.home = os.getcwd()
        self.path: str | None = None  # relative to the project; unknown until the file is read

    def note(self) -> None:
        """Take the current folder as the Snakefile's."""
        path = os.path.relpath(os.getcwd(), self.home)
        self.path = "" if path == "." else path

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        if self.path == "":
            yield
            return
        before = os.getcwd()
        if self.path:
            _leave_other_threads_behind()
            os.chdir(os.path.join(self.home, self.path))
        try:
            yield
        finally:
            os.chdir(before)

    def inside(self, path: str) -> str:
        """One of the project's paths, as Snakemake knows it."""
        return path if path.startswith("/") else os.path.relpath(path, self.path or ".")

    def outside(self, path: str) -> str:
        """One of Snakemake's paths, as the project's folder knows it."""
        path = os.path.join(self.path or "", path).removeprefix(self.home + "/")
        return path if path.startswith("/") else normal_path(f"./{path}")


@contextlib.contextmanager
def exclusively(path: str) -> Iterator[None]:
    """Hold a lock on this file, where the file system has locks, so that jobs take turns."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w") as file:
        with contextlib.suppress(OSError):
            fcntl.lockf(file, fcntl.LOCK_EX)
        yield


def _leave_other_threads_behind() -> None:
    """Give this thread a current folder of its own, since sites' threads use relative paths."""
    if LINUX:
        import ctypes

        ctypes.CDLL(None).unshare(_CLONE_FS)
