"""Look at pools, and make or destroy buffers in them, outside any run."""

from __future__ import annotations

import os
import time
from typing import Literal

from msgspec import Struct

from jobyard.buffers import upkeep
from jobyard.buffers.folder import Folder, root_of
from jobyard.buffers.ledger_file import LedgerFile
from jobyard.buffers.staging import Note, Staging
from jobyard.buffers.steps import Steps
from jobyard.control.buffers import buffer_layout
from jobyard.formats.pool_settings import read_pools
from jobyard.model.buffer import Persistent, Transfer
from jobyard.model.errors import JobyardError, abridge
from jobyard.model.job import Job
from jobyard.model.pool import Pool
from jobyard.model.pool_ledger import (
    LEAVING,
    Answer,
    Entry,
    Ledger,
    Owner,
    Phase,
    Reply,
    persistent_key,
    refusal_by,
)
from jobyard.model.resources import Resources
from jobyard.worker.copying import Progress
from jobyard.worker.identity import ProcessId


class BufferReport(Struct):
    name: str
    pool: str
    kind: Literal["job", "persistent"]
    state: Phase
    size: int
    path: str
    user: str
    account: str
    partition: str
    qos: str
    job: str
    folder: str  # of the job's project
    since: float | None
    used_by: list[str]  # the jobs that have a persistent buffer
    copied: int | None  # bytes, while a copy is under way
    to_copy: int | None
    error: str


class PoolReport(Struct):
    """A node-local pool is reported as this machine has it."""

    name: str
    path: str
    node_local: bool
    default: bool
    granularity: int
    total: int
    used: int = 0
    unusable: int = 0
    free: int = 0
    error: str = ""
    buffers: list[BufferReport] = []


def pool_reports() -> list[PoolReport]:
    return [report_on(pool) for pool in read_pools().values()]


def report_on(pool: Pool) -> PoolReport:
    sizes = int(pool.granularity), int(pool.capacity)
    report = PoolReport(pool.name, pool.path, pool.node_local, pool.default, *sizes)
    try:
        file = LedgerFile(root_of(pool))
        ledger = file.read()
        report.buffers = [_report(pool, file, ledger, one) for one in ledger.entries.values()]
    except (OSError, JobyardError) as error:
        report.error = getattr(error, "problem", str(error))
        return report
    held = ledger.holders()
    stranded = sum(one.size for one in held if one.state is Phase.TEARDOWN_FAILED)
    report.path, report.used = file.root, sum(one.size for one in held) - stranded
    report.unusable = pool.capacity - file.room(pool, ledger) + stranded
    report.free = max(0, pool.capacity - report.used - report.unusable)
    return report


def describe_admission(job: Job, resources: Resources, input_size: int) -> str:
    """Where the job's buffer stands, or what the pool would answer if it asked now."""
    if not (request := job.rule.buffer_for(job, input_size)):
        return ""
    pool = buffer_layout.pool_for(read_pools(), request)
    owner = buffer_layout.owner_for(job, request, pool, None)
    entry, now = buffer_layout.entry_for(job, request, pool, resources, owner), time.time()
    if pool.node_local:
        return str(refusal_by(pool, entry) or "its buffer is made on its node")
    file, entry.turn = LedgerFile(root_of(pool)), now
    ledger = file.read()
    for own in ledger.entries.values():
        if (own.job, own.folder) == (entry.job, entry.folder) and own.state not in LEAVING:
            if own.state is not Phase.PENDING:
                return f"{Reply.START}: its buffer is {Note.read(own.key) or Note(own.state)}"
            entry = own
    answer = ledger.answer(pool, entry, file.room(pool, ledger), now, upkeep.is_abandoned)
    return str(answer) if answer.detail else f"{answer}: {pool.name} has space for its buffer"


def describe_progress(staging: bytes) -> str:
    note = Note.read(Staging.unpack(staging).entry.key)
    return f"its buffer is {note}" if note else ""


def create(pool: Pool, new: Persistent, account: str, sources: list[str], show: Progress) -> None:
    """The contents of a folder among the `sources` are copied, not the folder itself."""
    if pool.node_local:
        problem = f"a persistent buffer needs a shared pool, and {pool.name} is node-local"
        raise JobyardError(problem, "Choose another with --pool.")
    file, key = LedgerFile(root_of(pool)), persistent_key(new.name)
    entry = buffer_layout.entry_for_creating(
        new, Owner(upkeep.this_user(), account or pool.account)
    )
    entry.process, entry.turn = str(ProcessId.of(os.getpid())), time.time()
    upkeep.sweep(pool, thorough=False)

    def ask(ledger: Ledger) -> Answer:
        if entry.key in ledger.entries:
            return Answer(Reply.START)
        if key in ledger.entries or os.path.lexists(Folder(file.root, key).path):
            problem = f"{pool.name} already has a buffer {new.name}"
            raise JobyardError(problem, "Choose another name, or destroy that one.")
        room = file.room(pool, ledger)
        answer = ledger.answer(pool, entry, room, time.time(), upkeep.is_abandoned)
        if answer.reply is Reply.START:
            ledger.grant(pool, entry, time.time())
        return answer

    if (answer := file.update(ask)).reply is not Reply.START:
        remedy = "Ask for less, or see what takes the space with `jobyard buffer list`."
        raise JobyardError(f"cannot create {new.name}: {answer}", remedy)
    steps = Steps(Staging(pool, entry, tuple(Transfer(s, f"{key}/data/") for s in sources)), show)
    steps.stage_in()
    steps.tear_down()


def destroy(pool: Pool, key: str, *, hurry: bool) -> None:
    def seize(ledger: Ledger) -> Entry | None:
        if (entry := ledger.entries.get(key)) is None:
            return None
        if entry.owner.user != upkeep.this_user() and os.getuid():
            problem = f"{entry.title} belongs to {entry.owner.user}"
            raise JobyardError(problem, "Ask them to destroy it.")
        if not hurry and entry.state not in LEAVING:
            if not entry.name:
                problem = f"the buffer of {entry.job} is {Note(entry.state)}, and may hold results"
                raise JobyardError(problem, "Release or cancel the job, or add --hurry.")
            if users := ledger.users_of(entry.name):
                problem = f"{entry.name} is in use by {abridge(one.title for one in users)}"
                raise JobyardError(problem, "Wait for that to end, or add --hurry.")
        if entry.state is not Phase.PENDING:
            entry.state, entry.process = Phase.TEARDOWN, str(ProcessId.of(os.getpid()))
        return entry

    if entry := LedgerFile(root_of(pool)).update(seize):
        upkeep.destroy(pool, entry)


def byte_hours(pool: Pool) -> dict[Owner, float]:
    return LedgerFile(root_of(pool)).read().byte_hours(time.time())


def _report(pool: Pool, file: LedgerFile, ledger: Ledger, entry: Entry) -> BufferReport:
    owner, copying = entry.owner, entry.state in (Phase.STAGING_IN, Phase.STAGING_OUT)
    note = Note.read(entry.key, entry.folder) if copying else None
    return BufferReport(
        entry.name or entry.key,
        pool.name,
        "persistent" if entry.name else "job",
        entry.state,
        entry.size,
        Folder(file.root, entry.key).data,
        owner.user,
        owner.account,
        owner.partition,
        owner.qos,
        entry.job,
        entry.folder,
        entry.since or None,
        [one.job for one in ledger.users_of(entry.name)] if entry.name else [],
        note.copied if note else None,
        note.total if note else None,
        entry.error,
    )
