"""Open, copy and repair the SQLite file without any file lock.

The lease admits one writer, so SQLite's own locking is off. In exclusive mode its write-ahead
log needs no shared memory, and so works on NFS, Lustre and GPFS. Readers never open the live
file: they copy it.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import sqlite3
import time
from collections.abc import Callable
from typing import Final

from jobyard.model.errors import JobyardError
from jobyard.model.migration import migrate_allocation, migrate_orders
from jobyard.system import atomic, fresh
from jobyard.system.files import remove

# Step N takes the schema from version N to N + 1. Add steps; never edit a released one.
# Each after the first must be safe to repeat, since `salvage` may not know the version.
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
    """
    CREATE TABLE IF NOT EXISTS results (key TEXT PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS scans (key TEXT PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS written (key TEXT PRIMARY KEY, record BLOB NOT NULL);
    UPDATE allocations SET record = migrate_allocation(CAST(record AS BLOB));
    UPDATE attempts SET record = migrate_orders(CAST(record AS BLOB));
    CREATE TABLE IF NOT EXISTS controller (key INTEGER PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS replaced (key TEXT PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS texts (key TEXT PRIMARY KEY, record BLOB NOT NULL)
    """,
)
TABLES: Final = (
    *("jobs", "results", "attempts", "allocations", "runs", "controller", "outbox"),
    *("sources", "scans", "written", "replaced", "texts"),
)
_LOG_HEADER: Final = 32  # bytes; it changes whenever the log starts over
_LOG_PAGES: Final = 8000


def connect(path: str | None) -> sqlite3.Connection:
    """Open the database and migrate it. With no path, it is an empty one in memory."""
    if path and not os.path.exists(path):  # SQLite would not let a group write to it
        with contextlib.suppress(OSError):
            os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o666))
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
        for function in migrate_allocation, migrate_orders:
            connection.create_function(function.__name__, 1, function)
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
        try:
            before = _generation(path)
            shutil.copyfile(path, destination)
            remove(destination + "-wal")
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(path + "-wal", destination + "-wal")
            if _generation(path) == before:
                return
        except OSError as error:
            if error.errno != errno.ESTALE:  # the writer has deleted its log meanwhile
                raise
        time.sleep(0.02)
    raise JobyardError(f"{path} changes too fast to be read", "Try again.")


def find_damage(connection: sqlite3.Connection) -> None:
    """Check every page, and raise `sqlite3.DatabaseError` if one is damaged."""
    verdict = connection.execute("PRAGMA quick_check(1)").fetchone()[0]
    if verdict != "ok":
        raise sqlite3.DatabaseError(str(verdict).splitlines()[-1])
    for table in TABLES:
        connection.execute(f"SELECT key, record FROM {table} LIMIT 0")


def is_damage(error: Exception) -> bool:
    """Whether the error means a damaged file. A full disk or a failed write leaves it sound."""
    if isinstance(error, sqlite3.OperationalError):  # such as a table that is not there
        return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) == sqlite3.SQLITE_ERROR
    # SQLite's message may quote the garbage.
    return type(error) is sqlite3.DatabaseError or isinstance(error, UnicodeError)


def is_failed_sync(error: Exception) -> bool:
    return getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_IOERR_FSYNC


def salvage(path: str, damaged: str) -> None:
    """Replace a damaged database with its readable rows, and keep a copy of it as `damaged`."""
    new = f"{path}.new"
    copy(path, damaged)
    remove(new)
    remove(new + "-wal")
    with contextlib.closing(connect(new)) as good, contextlib.closing(_open(damaged)) as bad:
        good.execute("BEGIN")
        with contextlib.suppress(sqlite3.Error):
            bad.execute("PRAGMA writable_schema = ON")  # accept a file that was cut short
        for table in TABLES:
            for direction in "ASC", "DESC":  # reach the damage from both ends
                with contextlib.suppress(sqlite3.Error, UnicodeError):
                    for row in bad.execute(f"SELECT * FROM {table} ORDER BY rowid {direction}"):
                        slots = ",".join("?" * len(row))
                        good.execute(f"INSERT OR IGNORE INTO {table} VALUES ({slots})", row)
        good.execute("PRAGMA user_version = 1")  # the rows may be that old
        good.execute("COMMIT")
    _replace(path, new)


def fence(path: str, check_lease: Callable[[], None]) -> None:
    """Move to a new file, so that a former writer that wakes up writes only to the old one."""
    new = f"{path}.new"
    copy(path, new)
    with contextlib.suppress(sqlite3.DatabaseError, UnicodeError):
        connect(new).close()  # folds the log in
    check_lease()  # the copy may have taken so long that this writer is a former one too
    _replace(path, new)


def abandon(connection: sqlite3.Connection) -> None:
    """Keep a connection open for good, since closing folds the log in and deletes it by name."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(connection))


def stamp(path: str) -> str:
    with contextlib.suppress(FileNotFoundError):
        status = fresh.stat(path)
        return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return ""


def _generation(path: str) -> bytes | str:
    fresh.refresh(path)
    with contextlib.suppress(FileNotFoundError), open(path + "-wal", "rb") as log:
        if header := log.read(_LOG_HEADER):
            return header
    return stamp(path)


def _replace(path: str, new: str) -> None:
    # The old log must never meet the new file. A crash between the steps is mended from receipts.
    remove(path + "-wal")
    atomic.rename(new, path)
    with contextlib.suppress(FileNotFoundError):  # left if there was no room to fold it in
        atomic.rename(new + "-wal", path + "-wal")


def _open(path: str) -> sqlite3.Connection:
    escaped = path.replace("%", "%25").replace("?", "%3f").replace("#", "%23")
    connection = sqlite3.connect(f"file:{escaped}?vfs=unix-none", uri=True, isolation_level=None)
    connection.execute("PRAGMA locking_mode = EXCLUSIVE")
    return connection
