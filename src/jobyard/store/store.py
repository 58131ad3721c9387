"""Typed records in the database, written in group commits."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, Final, TypedDict, TypeVar, Unpack

import msgspec
from msgspec import structs

from jobyard.model import layout
from jobyard.model.errors import JobyardError, count
from jobyard.model.event import Notice
from jobyard.model.files import FileState
from jobyard.model.records import (
    AllocationRecord,
    Attempt,
    ControllerState,
    JobRecord,
    OtherResult,
    Run,
    RunKind,
)
from jobyard.model.references import Scan
from jobyard.store import database
from jobyard.store.lease import Lease
from jobyard.system import fresh
from jobyard.system.files import remove
from jobyard.system.process_id import ProcessId, is_this_user, this_user

T = TypeVar("T")
_encode = msgspec.json.Encoder().encode
# Says what was damaged, from before anything is dropped until the restored records are committed.
_UNMENDED: Final = f"{layout.DATABASE}.unmended"
# The tables that a joined run adds to by itself.
SHARED_TABLES: Final[Mapping[str, Any]] = {"sources": FileState, "scans": Scan, "texts": bytes}
_STARTING: Final = "WHERE key > ? AND key < ?"


class StoreError(Exception):
    """A commit failed. Its changes are kept, and go with the next one."""

    def __init__(self, text: str, *, damaged: bool = False) -> None:
        super().__init__(text)
        self.damaged = damaged


class _RunChanges(TypedDict, total=False):
    note: str
    ended: float
    exit_status: int


class Store:
    """The database. What is saved or deleted is staged, and goes into the next commit."""

    def __init__(self, connection: sqlite3.Connection, lease: Lease | None = None) -> None:
        self._connection = connection
        self._lease = lease
        self.lease_number = lease.number if lease else 0
        self._sound = True
        self._has_lost_writes = False
        self._log: int | None = None  # a descriptor
        self.damage = _text_of(_UNMENDED)  # what was wrong when it was opened
        self._unmended = bool(self.damage)
        self._staged: dict[str, dict[Any, Any]] = {table: {} for table in database.TABLES}
        self.has_unsynced_jobs = False  # which readers on other hosts may not see yet
        self.run: Run | None = None  # this controller's, once it has begun
        self.controller_state = ControllerState()  # this controller's
        self.run_number = 0  # that run's, and until then the last one's

    @classmethod
    def open(cls, lease: Lease) -> Store:
        """Open the database for the one writer, and mend it if it is damaged."""
        sealed = sealed_stamp()  # which also drops stale names
        if lease.seized and not sealed and os.path.exists(layout.DATABASE):
            database.fence(layout.DATABASE, lease.check)
        return cls._mended(layout.DATABASE, lease, check=not sealed)

    @classmethod
    @contextlib.contextmanager
    def snapshot(cls) -> Iterator[Store]:
        """Open a private copy for a reader. Commits to it are thrown away."""
        if not fresh.exists(layout.DATABASE):
            yield cls(database.connect(None))
            return
        import tempfile

        with tempfile.TemporaryDirectory(prefix="jobyard-") as folder:
            path = os.path.join(folder, "state.db")
            database.copy(layout.DATABASE, path)
            store = cls._mended(path, None, check=not sealed_stamp() and not Lease.holder())
            store._connection.execute("PRAGMA synchronous = OFF")
            store.last_key("runs")  # which opens its log
        with contextlib.closing(store._connection):  # it has no name now, so a kill leaves nothing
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
        """Read a table's records. `kind` may have only some of their fields, which is quicker."""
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

    def read_keys(self, table: str, kind: type[T], keys: Iterable[int]) -> Iterator[T]:
        listed = _encode(list(keys)).decode()
        return self.read(table, kind, "WHERE key IN (SELECT value FROM json_each(?))", listed)

    def last_key(self, table: str) -> int:
        [(key,)] = self._rows(f"SELECT max(key) FROM {table}", ())
        return key or 0

    def last_run(self) -> Run | None:
        """The latest run of a workflow."""
        return next((run for run in self.latest_runs() if run.is_workflow), None)

    def latest_runs(self) -> Iterator[Run]:
        return self.read("runs", Run, "ORDER BY key DESC")

    def find_run(self, number: int) -> Run | None:
        staged: Run | None = self._staged["runs"].get(number)
        return staged or next(iter(list(self.read("runs", Run, "WHERE key = ?", number))), None)

    def was_cut_short(self) -> bool:
        """Whether a workflow's run has died since a controller last began one."""
        for run in self.latest_runs():
            if run.kind is RunKind.CONTROLLER:
                return run.ended is None
            process = ProcessId.parse(run.process)
            if run.is_workflow and run.ended is None and not (process and process.is_alive()):
                return True
        return False

    def site_tables(self, names: Collection[str]) -> dict[str, dict[str, Any]]:
        """The options with which this user's runs last used these sites."""
        tables: dict[str, dict[str, Any]] = {}
        for run in self.latest_runs() if names else ():
            tables = (run.sites if is_this_user(run.user) else {}) | tables
            if tables.keys() >= set(names):
                break
        return tables

    def unclosed_allocations(self) -> list[AllocationRecord]:
        """List the open allocations, also those known only by their folders; after damage, all."""
        known = {one.name: one for one in self.read("allocations", AllocationRecord)}
        tokens = {one.token for one in known.values()}
        # No run has taken these in yet.
        newcomers = {name.partition("@")[0] for name in fresh.listdir(layout.JOINING)} - tokens
        for token in set(fresh.listdir(layout.ALLOCATIONS)) - newcomers:
            folder = f"{layout.ALLOCATIONS}/{token}"
            for name in fresh.listdir(folder) if token not in tokens or self.damage else ():
                index, _, kind = name.partition(".")
                if kind in ("inbox", "journal") and index.isdecimal():
                    written = os.path.getmtime(f"{folder}/{name}")
                    known.setdefault(
                        f"{token}/{index}", AllocationRecord(token, int(index), "", written)
                    )
        wanted = [one for one in known.values() if self.damage or not one.closed]
        return sorted(wanted, key=lambda one: (one.token, one.index))

    def allocation_records(self) -> list[AllocationRecord]:
        """List all allocations, with the changes that are staged."""
        stored = {one.name: one for one in self.read("allocations", AllocationRecord)}
        return list(filter(None, (stored | self._staged["allocations"]).values()))

    @property
    def has_new_allocations(self) -> bool:
        """Whether an allocation is staged that its site has yet to be asked for."""
        return any(one and not one.native_id for one in self._staged["allocations"].values())

    def save_job(self, record: JobRecord) -> None:
        self._staged["jobs"][record.row] = record

    def has_results(self) -> bool:
        return any(self._rows("SELECT 1 FROM results LIMIT 1", ()))

    def result(self, key: str) -> OtherResult | None:
        """A result that no job's record holds, with the changes that are staged."""
        staged: dict[str, OtherResult | None] = self._staged["results"]
        if key in staged:
            return staged[key]
        return next(iter(list(self.read("results", OtherResult, "WHERE key = ?", key))), None)

    def results(self) -> list[OtherResult]:
        """Every result that no job's record holds, with the changes that are staged."""
        stored = {one.key: one for one in self.read("results", OtherResult)}
        return list(filter(None, (stored | self._staged["results"]).values()))

    def save_result(self, other: OtherResult) -> None:
        self._staged["results"][other.key] = other

    def delete_result(self, key: str) -> None:
        self._staged["results"][key] = None

    def replaced(self, name: str) -> list[OtherResult]:
        """The results that a job's id or an output has had, and that others have replaced."""
        found: list[OtherResult] = []
        kind: Any = OtherResult | str
        for one in list(self.read("replaced", kind, _STARTING, f"{name}\n", f"{name}\v")):
            is_key = isinstance(one, str)
            found += self.read("replaced", OtherResult, "WHERE key = ?", one) if is_key else [one]
        return found

    def save_replaced(self, old: OtherResult) -> None:
        """Keep a result under its first output, and that key under its other names.

        An attempt's result stays as it was first saved, since `--touch` rewrites it.
        """
        result, staged = old.result, self._staged["replaced"]
        names = dict.fromkeys([*(state.path for state in result.outputs), old.job])
        key, *others = (f"{name}\n{result.token}" for name in names)
        known = key in staged or any(self._rows("SELECT 1 FROM replaced WHERE key = ?", (key,)))
        if not (known and result.token):
            staged.update({key: old} | dict.fromkeys(others, key))

    def save_text(self, digest: str, content: bytes) -> None:
        if not any(self._rows("SELECT 1 FROM texts WHERE key = ?", (digest,))):
            self._staged["texts"][digest] = content

    def save_attempt(self, attempt: Attempt) -> None:
        self._staged["attempts"][attempt.order.token] = attempt

    def delete_attempt(self, token: int) -> None:
        self._staged["attempts"][token] = None

    def save_allocation(self, record: AllocationRecord) -> None:
        self._staged["allocations"][record.name] = record

    def delete_allocation(self, name: str) -> None:
        self._staged["allocations"][name] = None

    def save_source(self, state: FileState) -> None:
        self._staged["sources"][state.path] = state

    def scans(self) -> Iterator[Scan]:
        return chain(self.read("scans", Scan), self._staged["scans"].values())

    def save_scan(self, scan: Scan) -> None:
        self._staged["scans"][scan.path] = scan

    def written(self) -> Iterator[str]:
        """The files that jobs have been seen to write without declaring them."""
        return chain(self.read("written", str), self._staged["written"])

    def save_written(self, path: str) -> None:
        self._staged["written"][path] = path

    def save_notice(self, notice: Notice) -> None:
        self._staged["outbox"][notice.number] = notice

    def delete_notices(self, numbers: Iterable[int]) -> None:
        self._staged["outbox"].update(dict.fromkeys(numbers))

    def new_run_number(self) -> int:
        return max([self.last_key("runs"), *self._staged["runs"]]) + 1

    def save_run(self, run: Run) -> None:
        """Save the run of a client."""
        self._staged["runs"][run.number] = run

    def staged(self, table: str) -> Mapping[Any, Any]:
        return self._staged[table]

    def save_rows(self, rows: Mapping[str, Mapping[str, msgspec.Raw]]) -> None:
        """Save records that a client has encoded, by table and key."""
        for table, records in rows.items():
            kind = SHARED_TABLES[table]
            for key, record in records.items():
                self._staged[table][key] = msgspec.json.decode(record, type=kind)

    def begin_run(self, run: Run) -> None:
        self.run = self._staged["runs"][run.number] = structs.replace(run, user=this_user())
        self.run_number = run.number

    def change_run(self, **changes: Unpack[_RunChanges]) -> None:
        """Change this controller's run, if it has begun one."""
        if self.run:
            self.begin_run(structs.replace(self.run, **changes))

    def change_controller_state(self, **changes: object) -> None:
        if (state := structs.replace(self.controller_state, **changes)) != self.controller_state:
            self.controller_state = self._staged["controller"][0] = state

    def gated(self, path: str) -> str:
        assert self._lease
        return self._lease.gated(path)

    @property
    def holds_lease(self) -> bool:
        return self._lease is not None and self._lease.is_held()

    @property
    def is_steady(self) -> bool:
        """Whether the file server works, so that a missing heartbeat means something."""
        return not self._lease or self._lease.server.is_steady

    def check_lease(self) -> None:
        if self._lease:
            self._lease.check()

    def commit(self, *, durable: bool = False) -> None:
        """Write all staged changes or none. A `durable` commit also survives a power cut."""
        staged = self._staged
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
            self.has_unsynced_jobs |= bool(staged["jobs"])
            if self._lease and (durable or self._unmended):
                self.sync()
            if self._lease and self._unmended:
                remove(_UNMENDED)
                self._unmended = False
        except (sqlite3.Error, OSError) as error:
            with contextlib.suppress(sqlite3.Error):
                connection.execute("ROLLBACK")
            self._sound = False
            self._has_lost_writes |= database.is_failed_sync(error)
            damaged = self._has_lost_writes or database.is_damage(error)
            raise StoreError(f"cannot write {layout.DATABASE}: {error}", damaged=damaged) from None
        for changes in staged.values():
            changes.clear()

    def sync(self) -> None:
        """Put past commits on the disk, and so before readers on other hosts.

        NFS may say only now that it had no room for them. The system then drops those pages, and
        a later sync succeeds without them. So this writer must stop, and the receipts make it good.
        """
        self.has_unsynced_jobs = False
        try:
            if (log := self._open_log()) is not None:
                os.fsync(log)
        except OSError as error:
            self._has_lost_writes = True
            problem = f"cannot write {layout.DATABASE}: {error.strerror}"
            raise StoreError(problem, damaged=True) from None

    def _open_log(self) -> int | None:
        """Open the write-ahead log, once: it then also reports errors that SQLite's syncs met."""
        if self._log is None:
            with contextlib.suppress(FileNotFoundError):
                self._log = os.open(layout.DATABASE + "-wal", os.O_RDONLY)
        return self._log

    def close(self) -> None:
        """Close the database and seal it, which spares the next opening its check of each page."""
        assert self._lease
        if self._log is not None:
            with contextlib.suppress(OSError):
                os.close(self._log)
        if self._has_lost_writes or not self._lease.is_held():
            database.abandon(self._connection)
            return
        self._connection.close()
        with contextlib.suppress(OSError), open(layout.SEAL, "w") as seal:
            seal.write(database.stamp(layout.DATABASE) if self._sound else "")

    def _rows(self, query: str, values: tuple[object, ...]) -> Iterator[Any]:
        """Run a query, and explain any error: a failing disk can spoil a page of a sealed file."""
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
    fresh.refresh(layout.SEAL)
    seal, logged = _text_of(layout.SEAL), os.path.exists(layout.DATABASE + "-wal")
    return seal if not logged and seal == database.stamp(layout.DATABASE) else ""


def _note_unmended(damage: str) -> None:
    with open(_UNMENDED, "w", encoding="utf-8", errors="replace") as file:
        file.write(damage)


def _text_of(path: str) -> str:
    with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return file.read()
    return ""
