"""Tear buffers down, and find those that no one is left to tear down."""

from __future__ import annotations

import contextlib
import os
import pwd
import time
from functools import cache, partial
from typing import Final

import msgspec
from msgspec import Struct

from jobyard.buffers.folder import KEY, Folder, root_of
from jobyard.buffers.ledger_file import FOLDER, LedgerFile
from jobyard.buffers.site_commands import FAILURES, CommandError, run_command, time_limit, words_of
from jobyard.model.pool import Pool
from jobyard.model.pool_ledger import LEAVING, PENDING_EXPIRY, Entry, Ledger, Phase
from jobyard.model.units import parse_size
from jobyard.worker.identity import ProcessId

_SILENCE: Final = 3600.0  # after which a run on another machine has given up its staged inputs


class Findings(Struct):
    freed: list[Entry] = []
    kept: list[tuple[Entry, str]] = []  # orphans, each with the reason
    strangers: list[str] = []  # paths that Jobyard did not make
    problems: list[str] = []


@cache
def this_user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def is_abandoned(entry: Entry) -> bool:
    """Silence counts only against a buffer that nothing is writing to."""
    process, mover = ProcessId.parse(entry.process), ProcessId.parse(entry.mover)
    alive = process.is_alive() if process else False
    if alive is None and not entry.name and entry.state in (Phase.STAGED_IN, *LEAVING):
        return time.time() - max(entry.seen, entry.since) > _SILENCE
    return alive is False and not (mover and mover.is_alive() is not False)


def destroy(pool: Pool, entry: Entry) -> None:
    """The space stays booked until the last byte has gone."""
    root = root_of(pool)
    ledger, folder = LedgerFile(root), Folder(root, entry.key)
    with contextlib.suppress(OSError):  # the pool may be full
        ledger.update(partial(Ledger.withdraw, key=entry.key))
        if not ledger.move(entry.key, Phase.TEARDOWN):
            return  # someone else has, and the name may be in use again
    try:
        with time_limit(pool, "other_timeout"):
            if not entry.name or folder.entry() or not _has_members(folder.path):
                if entry.size and os.path.isdir(folder.path) and not os.path.islink(folder.path):
                    run_command(pool, "destroy", entry)
                folder.remove()
    except FAILURES as error:
        ledger.move(entry.key, Phase.TEARDOWN_FAILED, error=words_of(error))
        raise
    ledger.release(entry.key)


def sweep(
    pool: Pool, *, superseded_by: Entry | None = None, thorough: bool = True, dry_run: bool = False
) -> Findings:
    """A job that starts afresh supersedes what its earlier attempts left."""
    file, findings = LedgerFile(root_of(pool)), Findings()
    ledger = file.read()
    if thorough and os.path.isdir(file.root):
        ledger = _take_stock(pool, file, findings, dry_run)
    for entry in ledger.entries.values():
        if entry.state is Phase.PENDING:
            if not dry_run and (is_abandoned(entry) or time.time() - entry.seen > PENDING_EXPIRY):
                file.update(partial(Ledger.withdraw, key=entry.key))
        elif not KEY.fullmatch(entry.key) or (entry.name and entry.state is Phase.STAGED_IN):
            continue
        elif superseded_by and (entry.project, entry.job) == (
            superseded_by.project,
            superseded_by.job,
        ):
            _free(pool, file, entry, findings)
        elif entry.name and entry.work in ledger.entries:
            continue  # it goes, or stays, with the job that is making it
        elif is_abandoned(entry) or (thorough and entry.state is Phase.TEARDOWN_FAILED):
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


def _free(pool: Pool, file: LedgerFile, entry: Entry, findings: Findings) -> None:
    def seize(ledger: Ledger) -> bool:
        """Not if a run has adopted it meanwhile."""
        if not (found := ledger.entries.get(entry.key)) or found.process != entry.process:
            return False
        found.state = Phase.TEARDOWN
        return True

    try:
        if entry.state in LEAVING or file.update(seize):
            destroy(pool, entry)
            findings.freed.append(entry)
            for made in file.read().holders() if entry.creates else ():
                if made.name and made.work == entry.key:
                    _free(pool, file, made, findings)
    except FAILURES as error:
        findings.problems.append(f"{entry.title}: {words_of(error)}")


def _take_stock(pool: Pool, file: LedgerFile, findings: Findings, dry_run: bool) -> Ledger:
    """Book again any buffer that the ledger has lost, and ask the site for its figures."""
    names, lost = sorted(set(os.listdir(file.root)) - {FOLDER}), None
    try:
        lost = _unusable_by_command(pool)
    except FAILURES as error:
        findings.problems.append(words_of(error))

    def restore(ledger: Ledger) -> Ledger:
        ledger.lost = ledger.lost if lost is None else lost
        for name in set(names) - ledger.entries.keys():
            if KEY.fullmatch(name) and (entry := (folder := Folder(file.root, name)).entry()):
                entry.state, entry.since = Phase.STAGING_IN, time.time()
                if folder.is_precious:
                    entry.state = Phase.STAGED_IN if entry.name else Phase.RUNNING
                    entry.work = "" if entry.name else entry.work
                ledger.entries[name] = entry
        return ledger

    ledger = restore(file.read()) if dry_run else file.update(restore)
    paths = (os.path.join(file.root, name) for name in names if name not in ledger.entries)
    findings.strangers = list(filter(os.path.lexists, paths))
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
