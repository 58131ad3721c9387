"""A buffer's folder in its pool.

Beside `data` lies a copy of its entry, whose name says whether the data may be the only copy of a
result. That changes by a rename, which works even when the pool is full.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from typing import Final

import msgspec

from jobyard.model.errors import JobyardError
from jobyard.model.pool import Pool
from jobyard.model.pool_ledger import Entry
from jobyard.system import atomic, fresh
from jobyard.system.process_id import node_name

KEY: Final = re.compile(r"job-[0-9a-f]{16}|input-[0-9a-f]{32}|persistent-[\w.-]+", re.ASCII)
_VARIABLE: Final = re.compile(r"\$(\w+)|\$\{(\w+)\}|\{node\}")


def varies_by_node(pool: Pool) -> bool:
    return pool.node_local and bool(_VARIABLE.search(pool.path))


def root_of(pool: Pool) -> str:
    """Work out the pool's path on this machine."""

    def value(match: re.Match[str]) -> str:
        if not (name := match[1] or match[2]):
            return node_name()
        if not os.environ.get(name):
            problem = f"the path of the pool '{pool.name}' needs ${name}, which is not set here"
            raise JobyardError(problem, "Set it, or change the path in jobyard.toml.")
        return os.environ[name]

    return os.path.abspath(os.path.expanduser(_VARIABLE.sub(value, pool.path)))


def place_of(pool: Pool) -> str:
    """Tell this machine's pool from the other nodes' pools of the same name."""
    return f"{os.uname().nodename}:{root_of(pool)}"


class Folder:
    def __init__(self, root: str, key: str) -> None:
        if not KEY.fullmatch(key):  # others write the ledger too
            raise JobyardError(f"{key!r} is not the name of a buffer", "Check the ledger.", root)
        self.path = os.path.join(root, key)
        self.data = f"{self.path}/data"
        self._expendable = f"{self.path}/expendable"
        self._precious = f"{self.path}/precious"

    def make(self, entry: Entry, *, private: bool) -> None:
        """Make the folder and its entry's copy, but not `data`: a site's command may make that."""
        atomic.make_private_folder(self.path)
        if not private:
            os.chmod(self.path, 0o755)
        with open(self._expendable, "xb") as file:
            file.write(msgspec.json.encode(entry))

    def entry(self) -> Entry | None:
        """Read the folder's copy of its entry. None unless Jobyard made this folder."""
        self._refresh()
        for path in () if os.path.islink(self.path) else (self._expendable, self._precious):
            with contextlib.suppress(OSError, msgspec.DecodeError), open(path, "rb") as file:
                entry = msgspec.json.decode(file.read(), type=Entry)
                return entry if entry.key == os.path.basename(self.path) else None
        return None

    @property
    def is_precious(self) -> bool:
        """Whether the data may be the only copy of a result."""
        self._refresh()
        try:
            os.lstat(self._precious)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:
            pass  # what cannot be seen is not known to be expendable
        return True

    def mark(self, *, precious: bool) -> None:
        old, new = (self._expendable, self._precious)[:: 1 if precious else -1]
        self._refresh()
        with contextlib.suppress(FileNotFoundError):
            os.rename(old, new)

    def remove(self) -> None:
        """Delete the folder, following no link. Two processes may do this at once."""
        self._refresh()
        if os.path.islink(self.path):
            os.unlink(self.path)
            return
        with contextlib.suppress(OSError):  # half of it must not pass for staged inputs
            os.rename(self.data, f"{self.data}.spent")
        for path in self.data, f"{self.data}.spent", self.path:  # its mark of ownership goes last
            if not os.path.islink(path):
                shutil.rmtree(path, ignore_errors=True)
                if os.path.isdir(path):
                    _make_writable(path)
                    with contextlib.suppress(FileNotFoundError):
                        shutil.rmtree(path)

    def _refresh(self) -> None:
        """Drop cached names: another machine may have remade the folder, or renamed its entry."""
        fresh.refresh(self._precious)


def _make_writable(top: str) -> None:
    for parent, folders, _ in os.walk(top):
        for path in parent, *(os.path.join(parent, name) for name in folders):
            if not os.path.islink(path):
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o700)
