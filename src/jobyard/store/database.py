"""Open, copy and repair the SQLite file without any file lock.

The lease admits one writer, so SQLite's own locking is off. In exclusive mode its write-ahead
log needs no shared memory, and so works on NFS, Lustre and GPFS. Readers never open the live
file: they copy it.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import sqlite3
import time
from collections.abc import Callable
from typing import Final

from jobyard.model.errors import JobyardError

# Step N takes the schema from version N to N + 1. Add steps; never edit one.
MIGRATIONS: Final = (
    """
    CREATE TABLE jobs (key INTEGER PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE attempts (key INTEGER PRIMARY KEY, record BLOB NOT NULL, job TEXT, open INTEGER);
    CREATE INDEX open_attempts ON attempts (key) WHERE open;
    CREATE TABLE allocations (key TEXT PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE sources (key TEXT PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE runs (key INTEGER PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE outbox (key INTEGER PRIMARY KEY, record BLOB NOT NULL);
    """,
)
TABLES: Final = ("jobs", "attempts", "allocations", "sources", "runs", "outbox")
_LOG_HEADER: Final = 32  # bytes; it changes whenever the log starts over
_LOG_PAGES: Final = 8000


def connect(path: str | None) -> sqlite3.Connection:
    """With no path, an empty database in memory."""
    connection = _open(path or ":memory:")
    try:
        version = connection.execute("PRAGMA user_version").fetchone()[0]
        if version > len(MIGRATIONS):
            raise JobyardError(
                f"the state folder has format {version}, from a newer Jobyard; "
                f"this one reads up to format {len(MIGRATIONS)}",
                "Upgrade Jobyard. Nothing was changed.",
            )
        if not version:  # an empty file has nothing for a rollback journal to protect
            connection.execute("PRAGMA journal_mode = OFF")
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute(f"PRAGMA wal_autocheckpoint = {_LOG_PAGES}")
        for number, step in enumerate(MIGRATIONS[version:], version + 1):
            connection.executescript(f"BEGIN; {step}; PRAGMA user_version = {number}; COMMIT")
    except BaseException:
        connection.close()
        raise
    return connection


def copy(path: str, destination: str) -> None:
    """Take a consistent copy while a writer goes on.

    The writer changes the main file only with pages from its log. So a log that is copied
    afterwards covers every page that changed meanwhile, unless it has started over.
    """
    for _ in range(50):
        before = _generation(path)
        shutil.copyfile(path, destination)
        discard(destination + "-wal")
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(path + "-wal", destination + "-wal")
        if _generation(path) == before:
            return
        time.sleep(0.02)
    raise JobyardError(f"{path} changes too fast to be read", "Try again.")


def find_damage(connection: sqlite3.Connection) -> None:
    """Raises `sqlite3.DatabaseError` if any page is not as it should be."""
    verdict = connection.execute("PRAGMA quick_check(1)").fetchone()[0]
    if verdict != "ok":
        raise sqlite3.DatabaseError(str(verdict).splitlines()[-1])
    for table in TABLES:
        connection.execute(f"SELECT key, record FROM {table} LIMIT 0")


def is_damage(error: Exception) -> bool:
    """As opposed to a full disk or a failed write, which leave the file sound."""
    if isinstance(error, sqlite3.OperationalError):  # such as a table that is not there
        return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) == sqlite3.SQLITE_ERROR
    # SQLite's message may quote the garbage.
    return type(error) is sqlite3.DatabaseError or isinstance(error, UnicodeError)


def salvage(path: str, damaged: str) -> None:
    """Replace a damaged database with its readable rows, and keep a copy of it as `damaged`."""
    fresh = f"{path}.new"
    copy(path, damaged)
    discard(fresh, fresh + "-wal")
    with contextlib.closing(connect(fresh)) as good, contextlib.closing(_open(damaged)) as bad:
        good.execute("BEGIN")
        with contextlib.suppress(sqlite3.Error):
            bad.execute("PRAGMA writable_schema = ON")  # accept a file that was cut short
        for table in TABLES:
            for direction in "ASC", "DESC":  # reach the damage from both ends
                with contextlib.suppress(sqlite3.Error, UnicodeError):
                    for row in bad.execute(f"SELECT * FROM {table} ORDER BY rowid {direction}"):
                        slots = ",".join("?" * len(row))
                        good.execute(f"INSERT OR IGNORE INTO {table} VALUES ({slots})", row)
        good.execute("COMMIT")
    _replace(path, fresh)


def fence(path: str, check_lease: Callable[[], None]) -> None:
    """Move to a new file, so that a former writer that wakes up writes only to the old one."""
    fresh = f"{path}.new"
    copy(path, fresh)
    with contextlib.suppress(sqlite3.DatabaseError, UnicodeError):
        connect(fresh).close()  # folds the log in
    check_lease()  # the copy may have taken so long that this writer is a former one too
    _replace(path, fresh)


def abandon(connection: sqlite3.Connection) -> None:
    """Keep it open even as Python exits: closing deletes the log by name, which is another's."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(connection))


def discard(*paths: str) -> None:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


def stamp(path: str) -> str:
    with contextlib.suppress(FileNotFoundError):
        status = os.stat(path)
        return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return ""


def _generation(path: str) -> bytes | str:
    with contextlib.suppress(FileNotFoundError), open(path + "-wal", "rb") as log:
        if header := log.read(_LOG_HEADER):
            return header
    return stamp(path)


def _replace(path: str, fresh: str) -> None:
    # The old log must never meet the new file. A crash between the steps is mended from receipts.
    discard(path + "-wal")
    os.replace(fresh, path)
    with contextlib.suppress(FileNotFoundError):  # left if there was no room to fold it in
        os.replace(fresh + "-wal", path + "-wal")


def _open(path: str) -> sqlite3.Connection:
    escaped = path.replace("%", "%25").replace("?", "%3f").replace("#", "%23")
    connection = sqlite3.connect(f"file:{escaped}?vfs=unix-none", uri=True, isolation_level=None)
    connection.execute("PRAGMA locking_mode = EXCLUSIVE")
    return connection
