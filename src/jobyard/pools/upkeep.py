"""Tear buffers down, and find those that no one is left to tear down."""

from __future__ import annotations

import contextlib
import os
import time
from functools import partial
from typing import Final

import msgspec
from msgspec import Struct

from jobyard.model.pool import Pool
from jobyard.model.pool_ledger import LEAVING, PENDING_EXPIRY, BufferPhase, Entry, Ledger
from jobyard.model.units import parse_size
from jobyard.pools.folder import KEY, Folder, root_of
from jobyard.pools.ledger_file import FOLDER, LedgerFile
from jobyard.pools.site_commands import FAILURES, CommandError, message_of, run_command, time_limit
from jobyard.pools.terms import under_its_terms
from jobyard.system.files import space_taken
from jobyard.system.process_id import ProcessId, this_user

_SILENCE: Final = 3600.0  # after which a run on another machine has given up its staged inputs


class SweepFindings(Struct):
    freed: list[Entry] = []
    kept: list[tuple[Entry, str]] = []  # orphans, each with the reason
    foreign: list[str] = []  # paths that Jobyard did not make
    problems: list[str] = []


def is_abandoned(entry: Entry) -> bool:
    """Whether the run that owns a buffer has gone.

    Silence counts only against a buffer that nothing is writing to.
    """
    process, mover = ProcessId.parse(entry.process), ProcessId.parse(entry.mover)
    alive = process.is_alive(max(entry.seen, entry.since)) if process else False
    if alive is None and not entry.name and entry.state in (BufferPhase.STAGED_IN, *LEAVING):
        return time.time() - max(entry.seen, entry.since) > _SILENCE
    return alive is False and not (mover and mover.is_alive() is not False)


def destroy(pool: Pool, entry: Entry) -> None:
    """Delete a buffer and free its space, which stays booked until the last byte has gone."""
    root = root_of(pool)
    ledger, folder = LedgerFile(root), Folder(root, entry.key)
    with contextlib.suppress(OSError):  # the pool may be full
        ledger.update(partial(Ledger.withdraw, key=entry.key))
        if not ledger.move(entry.key, BufferPhase.TEARDOWN):
            return  # someone else has, and the name may be in use again
    try:
        with time_limit(pool, "other_timeout"):
            if not entry.name or folder.entry() or not _has_members(folder.path):
                is_there = os.path.isdir(folder.path) and not os.path.islink(folder.path)
                if entry.size and is_there and not entry.is_input:
                    run_command(pool, "destroy", entry)
                folder.remove()
    except FAILURES as error:
        ledger.move(entry.key, BufferPhase.TEARDOWN_FAILED, error=message_of(error))
        raise
    ledger.release(entry.key)


def sweep(
    pool: Pool, *, superseded_by: Entry | None = None, thorough: bool = True, dry_run: bool = False
) -> SweepFindings:
    """Free abandoned buffers, and those of earlier attempts of the job `superseded_by`."""
    file, findings = LedgerFile(root_of(pool)), SweepFindings()
    ledger = file.read()
    if thorough and os.path.isdir(file.root):
        ledger = _reconcile_ledger(pool, file, findings, dry_run)
    superseded = superseded_by and (superseded_by.project, superseded_by.job)
    holding = {one.key for one in ledger.holders()}
    for entry in ledger.entries.values():
        if entry.state is BufferPhase.PENDING:
            if not dry_run and (is_abandoned(entry) or time.time() - entry.seen > PENDING_EXPIRY):
                file.update(partial(Ledger.withdraw, key=entry.key))
        elif entry.key not in holding:
            continue  # a shared copy, which goes only after its jobs' buffers
        elif not KEY.fullmatch(entry.key) or (entry.name and entry.state is BufferPhase.STAGED_IN):
            continue
        elif (entry.project, entry.job) == superseded:
            _free(pool, file, entry, findings)
        elif entry.name and entry.work in ledger.entries:
            continue  # it goes, or stays, with the job that is making it
        elif is_abandoned(entry) or (thorough and entry.state is BufferPhase.TEARDOWN_FAILED):
            if reason := _reason_to_keep(file.root, entry):
                findings.kept.append((entry, reason))
            elif dry_run:
                findings.freed.append(entry)
            else:
                _free(pool, file, entry, findings)
    return findings


def _reason_to_keep(root: str, entry: Entry) -> str:
    if entry.owner.user != this_user():
        return f"it belongs to {entry.owner.user}"
    if entry.state not in LEAVING and Folder(root, entry.key).is_precious:
        return f"it may hold the only copy of a result; see `jobyard status` in {entry.folder}"
    return ""


def _free(pool: Pool, file: LedgerFile, entry: Entry, findings: SweepFindings) -> None:
    def seize(ledger: Ledger) -> bool:
        """Mark the buffer for teardown, unless a run has adopted it meanwhile."""
        if not (found := ledger.entries.get(entry.key)) or found.process != entry.process:
            return False
        if found not in ledger.holders():
            return False
        found.state = BufferPhase.TEARDOWN
        return True

    try:
        if entry.state in LEAVING or file.update(seize):
            destroy(pool, entry)
            findings.freed.append(entry)
            for made in file.read().holders() if entry.creates else ():
                if made.name and made.work == entry.key:
                    _free(pool, file, made, findings)
    except FAILURES as error:
        findings.problems.append(f"{entry.title}: {message_of(error)}")


def _reconcile_ledger(
    pool: Pool, file: LedgerFile, findings: SweepFindings, dry_run: bool
) -> Ledger:
    """Book again any buffer that the ledger has lost, measure ours, and ask the site's figures."""
    names, lost = sorted(set(os.listdir(file.root)) - {FOLDER}), None
    try:
        lost = _unusable_by_command(pool)
    except FAILURES as error:
        findings.problems.append(message_of(error))

    measured = {
        one.key: space_taken(Folder(file.root, one.key).data)
        for one in file.read().holders()
        if one.owner.user == this_user() and KEY.fullmatch(one.key)
    }

    def restore(ledger: Ledger) -> Ledger:
        under_its_terms(pool, ledger)
        ledger.lost = ledger.lost if lost is None else lost
        for key in measured.keys() & ledger.entries.keys():
            ledger.entries[key].used = measured[key]
        for name in set(names) - ledger.entries.keys():
            if KEY.fullmatch(name) and (entry := (folder := Folder(file.root, name)).entry()):
                entry.state, entry.since = BufferPhase.STAGING_IN, time.time()
                if folder.is_precious:
                    entry.state = BufferPhase.STAGED_IN if entry.name else BufferPhase.RUNNING
                    entry.work = "" if entry.name else entry.work
                ledger.entries[name] = entry
        return ledger

    ledger = restore(file.read()) if dry_run else file.update(restore)
    paths = (os.path.join(file.root, name) for name in names if name not in ledger.entries)
    findings.foreign = list(filter(os.path.lexists, paths))
    if not dry_run:
        file.remove_stale_drafts()
    return ledger


def _unusable_by_command(pool: Pool) -> int:
    if not pool.commands.state:
        return 0
    with time_limit(pool, "other_timeout"):
        printed = run_command(pool, "state")
    try:
        return parse_size(msgspec.json.decode(printed, type=dict[str, object])["unusable"])
    except (msgspec.DecodeError, KeyError):
        problem = f'state printed {printed[:80]!r}, not JSON like {{"unusable": "10G"}}'
        raise CommandError(problem) from None


def _has_members(path: str) -> bool:
    return os.path.lexists(path) and (os.path.islink(path) or bool(os.listdir(path)))
