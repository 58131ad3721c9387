"""Look at pools, and make or destroy buffers in them, outside any run."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Iterable
from itertools import takewhile
from typing import Final, Literal

from msgspec import Struct

from jobyard.buffers import buffer_layout
from jobyard.config.pools import read_pools
from jobyard.model.buffer import BufferTransfer, Persistent
from jobyard.model.errors import JobyardError, abridge
from jobyard.model.job import Job
from jobyard.model.outcome import NodeBuffer
from jobyard.model.pool import Pool
from jobyard.model.pool_ledger import (
    LEAVING,
    Answer,
    BufferPhase,
    Entry,
    Ledger,
    Owner,
    SpaceAnswer,
    persistent_key,
    refusal_by,
)
from jobyard.model.resources import Resources
from jobyard.pools import upkeep
from jobyard.pools.folder import Folder, place_of, root_of, varies_by_node
from jobyard.pools.ledger_file import LedgerFile
from jobyard.pools.staging import Note, Staging
from jobyard.pools.steps import BufferSteps
from jobyard.pools.terms import pools_in_force, under_its_terms
from jobyard.system.files import file_sizes
from jobyard.system.process_id import this_process, this_user
from jobyard.transfer.copying import Progress

_LONGEST_LOOK: Final = 0.5  # seconds; after that, what workers and sweeps have reported must do


class BufferReport(Struct):
    name: str
    pool: str
    kind: Literal["job", "persistent", "input"]
    state: BufferPhase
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
    written: int | None  # what it really holds; None if that is closed to us and unreported


class PoolReport(Struct):
    """A pool's space and its buffers. A node-local pool is reported as this machine has it."""

    name: str
    path: str
    node_local: bool
    default: bool
    granularity: int
    total: int
    used: int = 0  # what is booked, and what buffers hold beyond that
    booked: int = 0
    written: int = 0
    set_by: str = ""  # whose settings give its capacity and limits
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
        pool = under_its_terms(pool, ledger)
        report.written = _measure(file, ledger)
        report.buffers = [_report(pool, file, ledger, one) for one in ledger.entries.values()]
    except (OSError, JobyardError) as error:
        report.error = getattr(error, "problem", str(error))
        return report
    held = ledger.holders()
    stranded = sum(one.taken for one in held if one.state is BufferPhase.TEARDOWN_FAILED)
    report.path, report.used = file.root, sum(one.taken for one in held) - stranded
    report.booked = sum(one.size for one in held)
    report.granularity, report.total = int(pool.granularity), int(pool.capacity)
    report.set_by = f"{ledger.terms.user}, in {ledger.terms.file}" if ledger.terms else ""
    report.unusable = pool.capacity - file.room(pool, ledger) + stranded
    report.free = max(0, pool.capacity - report.used - report.unusable)
    return report


def describe_admission(job: Job, resources: Resources, input_size: int) -> str:
    """Say where the job's buffer stands, or what the pool would answer if it asked now."""
    if not (request := job.rule.buffer_for(job, input_size)):
        return ""
    pool = buffer_layout.pool_for(pools_in_force(), request)
    owner = buffer_layout.owner_for(request, pool, None)
    entry, now = buffer_layout.entry_for(job, request, pool, resources, owner), time.time()
    if pool.node_local:
        return str(refusal_by(pool, entry) or "its buffer is made on its node")
    file, entry.turn = LedgerFile(root_of(pool)), now
    ledger = file.read()
    for own in ledger.entries.values():
        if (own.job, own.folder) == (entry.job, entry.folder) and own.state not in LEAVING:
            if own.state is not BufferPhase.PENDING:
                return f"{SpaceAnswer.START}: its buffer is {Note.read(own.key) or Note(own.state)}"
            entry = own
    answer = ledger.answer(pool, entry, file.room(pool, ledger), now, upkeep.is_abandoned)
    return str(answer) if answer.detail else f"{answer}: {pool.name} has space for its buffer"


def describe_progress(staging: bytes) -> str:
    note = Note.read(Staging.unpack(staging).entry.key)
    return f"its buffer is {note}" if note else ""


def create(pool: Pool, new: Persistent, account: str, sources: list[str], show: Progress) -> None:
    """Make and fill a persistent buffer. Of a folder in `sources`, the contents are copied."""
    if pool.node_local:
        problem = f"a persistent buffer needs a shared pool, and {pool.name} is node-local"
        raise JobyardError(problem, "Choose another with --pool.")
    file, key = LedgerFile(root_of(pool)), persistent_key(new.name)
    entry = buffer_layout.entry_for_creating(new, Owner(this_user(), account or pool.account))
    entry.process, entry.turn = this_process(), time.time()
    upkeep.sweep(pool, thorough=False)

    def ask(ledger: Ledger) -> Answer:
        if entry.key in ledger.entries:
            return Answer(SpaceAnswer.START)
        if key in ledger.entries or os.path.lexists(Folder(file.root, key).path):
            problem = f"{pool.name} already has a buffer {new.name}"
            raise JobyardError(problem, "Choose another name, or destroy that one.")
        room = file.room(in_force := under_its_terms(pool, ledger), ledger)
        answer = ledger.answer(in_force, entry, room, time.time(), upkeep.is_abandoned)
        if answer.reply is SpaceAnswer.START:
            ledger.grant(in_force, entry, time.time())
        return answer

    if (answer := file.update(ask)).reply is not SpaceAnswer.START:
        remedy = "Ask for less, or see what takes the space with `jobyard buffer list`."
        raise JobyardError(f"cannot create {new.name}: {answer}", remedy)
    transfers = tuple(BufferTransfer(source, f"{key}/data/") for source in sources)
    steps = BufferSteps(Staging(pool, entry, transfers), show)
    steps.stage_in()
    steps.tear_down()


def destroy(pool: Pool, key: str, *, hurry: bool) -> None:
    def seize(ledger: Ledger) -> Entry | None:
        if (entry := ledger.entries.get(key)) is None:
            return None
        if entry.owner.user != this_user() and os.getuid():
            problem = f"{entry.title} belongs to {entry.owner.user}"
            raise JobyardError(problem, "Ask them to destroy it.")
        if not hurry and entry.state not in LEAVING:
            if not entry.name and not (entry.is_input and entry in ledger.holders()):
                problem = f"the buffer of {entry.job} is {Note(entry.state)}, and may hold results"
                raise JobyardError(problem, "Release or cancel the job, or add --hurry.")
            if users := ledger.users_of(entry.name):
                problem = f"{entry.name} is in use by {abridge(one.title for one in users)}"
                raise JobyardError(problem, "Wait for that to end, or add --hurry.")
        if entry.state is not BufferPhase.PENDING:
            entry.state, entry.process = BufferPhase.TEARDOWN, this_process()
        return entry

    if entry := LedgerFile(root_of(pool)).update(seize):
        upkeep.destroy(pool, entry)


def byte_hours(pool: Pool, on_nodes: Iterable[NodeBuffer]) -> dict[Owner, float]:
    """Add up the ledger that this machine sees, and the bookings that are in other nodes'."""
    totals, here = defaultdict[Owner, float](float), ""
    try:
        totals.update(LedgerFile(root_of(pool)).read().byte_hours(time.time()))
        here = place_of(pool)
    except JobyardError:
        if not varies_by_node(pool):
            raise
    for one in on_nodes:
        if one.pool == pool.name and one.place != here:
            totals[Owner(*one.owner)] += one.byte_hours
    return totals


def _measure(file: LedgerFile, ledger: Ledger) -> int:
    """Measure the buffers that we can read, as far as that is quick. Returns what all hold."""
    sizes: dict[object, int] = {}  # by inode, so that a shared copy counts once
    deadline = time.monotonic() + _LONGEST_LOOK
    for entry in ledger.entries.values():
        data = Folder(file.root, entry.key).data
        found = dict(takewhile(lambda _: time.monotonic() < deadline, file_sizes(data)))
        if time.monotonic() < deadline and os.access(data, os.R_OK):
            entry.used = sum(found.values())
            sizes.update(found.items())
        else:
            sizes[entry.key] = entry.used
    return sum(sizes.values())


def _report(pool: Pool, file: LedgerFile, ledger: Ledger, entry: Entry) -> BufferReport:
    owner, copying = entry.owner, entry.state in (BufferPhase.STAGING_IN, BufferPhase.STAGING_OUT)
    note = Note.read(entry.key, entry.folder) if copying else None
    users = ledger.users_of(entry.name) if entry.name else []
    users += [one for one in ledger.holders() if entry.key in one.inputs] if entry.is_input else []
    return BufferReport(
        entry.name or entry.key,
        pool.name,
        "persistent" if entry.name else "input" if entry.is_input else "job",
        entry.state,
        entry.size,
        Folder(file.root, entry.key).data,
        owner.user,
        owner.account,
        owner.partition,
        owner.qos,
        entry.job or entry.source,
        entry.folder,
        entry.since or None,
        [one.job for one in users],
        note.copied if note else None,
        note.total if note else None,
        entry.error,
        entry.used if entry.used or owner.user == this_user() else None,
    )
