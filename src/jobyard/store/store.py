"""Typed records in the database, written in group commits."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from typing import Any, Final, TypeVar

import msgspec

from jobyard.model import layout
from jobyard.model.errors import JobyardError, count
from jobyard.model.event import Notice
from jobyard.model.files import FileState
from jobyard.model.records import Allocation, Attempt, JobRecord, Run
from jobyard.store import database
from jobyard.store.lease import Lease

T = TypeVar("T")
_encode = msgspec.json.Encoder().encode
# Says what was damaged, from before anything is dropped until the restored records are committed.
_UNMENDED: Final = f"{layout.DATABASE}.unmended"


class StoreError(Exception):
    """A commit failed. Its changes are kept, and go with the next one."""

    def __init__(self, text: str, *, damaged: bool = False) -> None:
        super().__init__(text)
        self.damaged = damaged


class Store:
    """Changed records are staged in the public dicts, by key. None deletes a record."""

    def __init__(self, connection: sqlite3.Connection, lease: Lease | None = None) -> None:
        self._connection = connection
        self._lease = lease
        self.lease_number = lease.number if lease else 0
        self._sound = True
        self.damage = _text_of(_UNMENDED)  # what was wrong when it was opened
        self._unmended = bool(self.damage)
        self.jobs: dict[int, JobRecord] = {}
        self.attempts: dict[int, Attempt | None] = {}
        self.allocations: dict[str, Allocation | None] = {}
        self.sources: dict[str, FileState] = {}
        self.runs: dict[int, Run] = {}
        self.outbox: dict[int, Notice | None] = {}

    @classmethod
    def open(cls, lease: Lease) -> Store:
        """For the one writer."""
        sealed = sealed_stamp()
        if lease.seized and not sealed and os.path.exists(layout.DATABASE):
            database.fence(layout.DATABASE, lease.check)
        return cls._mended(layout.DATABASE, lease, check=not sealed)

    @classmethod
    @contextlib.contextmanager
    def snapshot(cls) -> Iterator[Store]:
        """A private copy for a reader. Commits to it are thrown away."""
        if not os.path.exists(layout.DATABASE):
            yield cls(database.connect(None))
            return
        import tempfile

        with tempfile.TemporaryDirectory(prefix="jobyard-") as folder:
            path = os.path.join(folder, "state.db")
            database.copy(layout.DATABASE, path)
            store = cls._mended(path, None, check=not sealed_stamp() and not Lease.holder())
            store._connection.execute("PRAGMA synchronous = OFF")
            with contextlib.closing(store._connection):
                yield store

    @classmethod
    def _mended(cls, path: str, lease: Lease | None, *, check: bool) -> Store:
        try:
            return cls(_connect(path, check), lease)
        except (sqlite3.Error, UnicodeError) as error:
            if not database.is_damage(error):
                raise JobyardError(
                    f"cannot open {layout.DATABASE}: {error}",
                    "Check that its disk has room and that you may write there.",
                ) from None
            damage = f"{layout.DATABASE} was damaged ({error}); its intact records were kept"
        kept = f"{path}.damaged-{time.strftime('%Y%m%d-%H%M%S')}"
        if lease:
            damage += f", and the damaged file is now {kept}"
            _note_unmended(damage)
        try:
            database.salvage(path, kept)
            store = cls(database.connect(path), lease)
        except sqlite3.Error as error:
            raise JobyardError(
                f"{layout.DATABASE} is damaged, and cannot be mended: {error}",
                "Check that its disk has room, and run the same command again.",
            ) from None
        store.damage = damage
        return store

    def read(self, table: str, kind: type[T], where: str = "", *values: object) -> Iterator[T]:
        """`kind` may have only some of the record's fields, which is quicker."""
        decode = msgspec.json.Decoder(kind).decode
        unreadable = []
        for key, record in self._rows(f"SELECT key, record FROM {table} {where}", values):
            try:
                yield decode(record)
            except (msgspec.DecodeError, TypeError, UnicodeError):
                unreadable.append((key,))
        if unreadable:
            records = count(len(unreadable), "damaged record")
            self.damage, self._unmended = f"{layout.DATABASE} had {records} of {table}", True
            if self._lease:
                _note_unmended(self.damage)
            self._connection.executemany(f"DELETE FROM {table} WHERE key = ?", unreadable)

    def last_key(self, table: str) -> int:
        [(key,)] = self._rows(f"SELECT max(key) FROM {table}", ())
        return key or 0

    def last_run(self) -> Run | None:
        return next(iter(list(self.read("runs", Run, "ORDER BY key DESC LIMIT 1"))), None)

    def unclosed_allocations(self) -> list[Allocation]:
        """Also those whose folder it does not know of. After damage, all are read again."""
        known = {one.name: one for one in self.read("allocations", Allocation)}
        tokens = {one.token for one in known.values()}
        newcomers = set(_listing(layout.JOINING)) - tokens  # no run has taken them in yet
        for token in set(_listing(layout.ALLOCATIONS)) - newcomers:
            folder = f"{layout.ALLOCATIONS}/{token}"
            for name in _listing(folder) if token not in tokens or self.damage else ():
                index, _, kind = name.partition(".")
                if kind in ("inbox", "journal") and index.isdecimal():
                    written = os.path.getmtime(f"{folder}/{name}")
                    known.setdefault(f"{token}/{index}", Allocation(token, int(index), "", written))
        wanted = [one for one in known.values() if self.damage or not one.closed]
        return sorted(wanted, key=lambda one: (one.token, one.index))

    def gated(self, path: str) -> str:
        assert self._lease
        return self._lease.gated(path)

    def check_lease(self) -> None:
        if self._lease:
            self._lease.check()

    def commit(self, *, durable: bool = False) -> None:
        """All staged changes or none. `durable` also waits for the disk, against power cuts."""
        staged: dict[str, dict[Any, Any]] = {name: getattr(self, name) for name in database.TABLES}
        self.check_lease()  # even with nothing staged: the caller goes on to act
        if not any(staged.values()):
            return
        connection = self._connection
        try:
            connection.execute("BEGIN")
            for table, changes in staged.items():
                if changes:
                    self._write(table, changes)
            connection.execute("COMMIT")
            if self._lease and (durable or self._unmended):
                self.sync()
            if self._lease and self._unmended:
                database.discard(_UNMENDED)
                self._unmended = False
        except (sqlite3.Error, OSError) as error:
            with contextlib.suppress(sqlite3.Error):
                connection.execute("ROLLBACK")
            self._sound = False
            damaged = database.is_damage(error)
            raise StoreError(f"cannot write {layout.DATABASE}: {error}", damaged=damaged) from None
        for changes in staged.values():
            changes.clear()

    @staticmethod
    def sync() -> None:
        """Put past commits on the disk, and so before readers on other hosts."""
        with contextlib.suppress(FileNotFoundError), open(layout.DATABASE + "-wal", "rb") as log:
            os.fsync(log.fileno())

    def close(self) -> None:
        """A seal spares the next opening its check of every page."""
        assert self._lease
        if not self._lease.is_held():
            database.abandon(self._connection)
            return
        self._connection.close()
        with contextlib.suppress(OSError), open(layout.SEAL, "w") as seal:
            seal.write(database.stamp(layout.DATABASE) if self._sound else "")

    def _rows(self, query: str, values: tuple[object, ...]) -> Iterator[Any]:
        """A failing disk can spoil a page under an unbroken seal."""
        try:
            cursor = self._connection.execute(query, values)
            while rows := cursor.fetchmany(1000):
                yield from rows
        except sqlite3.Error as error:
            self._sound = False
            raise JobyardError(
                f"cannot read {layout.DATABASE}: {error}",
                "The next `jobyard run` mends it, from the receipts.",
            ) from None

    def _write(self, table: str, changes: dict[Any, Any]) -> None:
        rows: Iterable[tuple[object, ...]]
        kept = (change for change in changes.items() if change[1] is not None)
        if table == "attempts":
            slots = "?, ?, ?, ?"
            rows = ((k, _encode(a), a.order.job, a.outcome is None) for k, a in kept)
        else:
            slots, rows = "?, ?", ((key, _encode(record)) for key, record in kept)
        self._connection.executemany(f"INSERT OR REPLACE INTO {table} VALUES ({slots})", rows)
        if deleted := [(key,) for key, record in changes.items() if record is None]:
            self._connection.executemany(f"DELETE FROM {table} WHERE key = ?", deleted)


def _connect(path: str, check: bool) -> sqlite3.Connection:
    connection = database.connect(path)
    try:
        if check:
            database.find_damage(connection)
    except BaseException:
        connection.close()
        raise
    return connection


def sealed_stamp() -> str:
    """The database's stamp, if nothing has touched it since it was closed in good order."""
    seal, logged = _text_of(layout.SEAL), os.path.exists(layout.DATABASE + "-wal")
    return seal if not logged and seal == database.stamp(layout.DATABASE) else ""


def _note_unmended(damage: str) -> None:
    with open(_UNMENDED, "w", encoding="utf-8", errors="replace") as file:
        file.write(damage)


def _text_of(path: str) -> str:
    with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return file.read()
    return ""


def _listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
