"""Copy an input to a node's own pool once, and give each job that reads it hard links.

The copy has an entry in the ledger. While a job has it, that job's booking covers it. After that it
takes space of its own, until a request needs the space or the last worker that used it leaves.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Container
from typing import Final

from jobyard.model.errors import JobyardError, abridge
from jobyard.model.pool import Pool
from jobyard.model.pool_ledger import INPUT_PREFIX, BufferPhase, Entry, Ledger
from jobyard.pools import upkeep
from jobyard.pools.folder import Folder, root_of
from jobyard.pools.ledger_file import LedgerFile
from jobyard.pools.site_commands import FAILURES, time_limit
from jobyard.pools.staging import Staging
from jobyard.system.digests import hash_bytes
from jobyard.system.files import remove, space_taken
from jobyard.system.fresh import View
from jobyard.system.observe import measure
from jobyard.system.process_id import ProcessId, this_process, this_user

_LOOK_AGAIN: Final = 0.1


def input_key(staging: Staging, source: str) -> str:
    """Name an input as it is now. Its stamp counts too, as it may have changed since planning."""
    identity = staging.entry.owner.user, staging.entry.folder, source, staging.shared[source]
    return INPUT_PREFIX + hash_bytes(ascii((identity, measure(source, View()))).encode())[:32]


class SharedInput:
    def __init__(self, staging: Staging, job: Entry, source: str, key: str) -> None:
        self._staging, self._job, self._source, self._key = staging, job, source, key
        self._ledger = LedgerFile(root := root_of(staging.pool))
        self._folder = Folder(root, key)

    def stage(self, destination: str, copy: Callable[[], None]) -> None:
        """Put the input at `destination`: by links if the pool has it, and otherwise by `copy`."""
        with time_limit(self._staging.pool, "stage_in_timeout"):
            while not (entry := self._ledger.update(self._take_turn)):
                time.sleep(_LOOK_AGAIN)
        if entry.state is BufferPhase.STAGED_IN and _is_intact(self._folder, entry):
            with contextlib.suppress(OSError):
                _link(self._folder.data, destination)
                return
            remove(destination)
        copy()
        if entry.state is BufferPhase.STAGING_IN:
            with contextlib.suppress(OSError):  # the file system may have no hard links
                if input_key(self._staging, self._source) == self._key:
                    self._offer(entry, destination)
                    return
            self._ledger.move(self._key, BufferPhase.STAGE_IN_FAILED)
        self._ledger.update(self._do_without)

    def _take_turn(self, ledger: Ledger) -> Entry | None:
        """Return the input's entry, which is ours to stage if new. None while another copies."""
        entry = ledger.entries.get(self._key)
        if not entry or entry.state is BufferPhase.STAGING_IN:
            if entry and entry.mover != this_process() and _is_alive(entry.mover):
                return None
            entry = Entry(self._key, 0, self._job.owner, BufferPhase.STAGING_IN)
            entry.mover, entry.source = this_process(), self._source
            ledger.entries[self._key] = entry
        entry.process, entry.seen = self._job.process, self._job.turn
        return entry

    def _offer(self, entry: Entry, copied: str) -> None:
        self._folder.remove()
        self._folder.make(entry, private=True)
        _link(copied, data := self._folder.data)
        stamp, size = str(measure(data)), space_taken(data)
        self._ledger.move(self._key, BufferPhase.STAGED_IN, work=stamp, size=size, mover="")

    def _do_without(self, ledger: Ledger) -> None:
        if job := ledger.entries.get(self._job.key):
            job.inputs = tuple(key for key in job.inputs if key != self._key)


def check_inputs(staging: Staging) -> None:
    """Raise `JobyardError` if an input that the job has shared is no longer as it was copied."""
    entries = LedgerFile(root := root_of(staging.pool)).read().entries
    keys = job.inputs if (job := entries.get(staging.entry.key)) else ()
    shared = filter(None, map(entries.get, keys))
    if changed := [one.source for one in shared if not _is_intact(Folder(root, one.key), one)]:
        raise JobyardError(
            f"a job has written to {abridge(changed)}, whose copy the jobs on this node share; "
            f"if they must, give the pool {staging.pool.name} share_inputs = false"
        )


def drop_idle_inputs(pool: Pool, *, keep: Container[str] = (), most: int | None = None) -> bool:
    """Delete this user's copies that no job has, the longest unused first. True if any went."""
    return _drop(pool, lambda entry: entry.key not in keep, most)


def drop_own_inputs(pool: Pool) -> None:
    """Delete the idle copies, as a worker leaves, that no other live worker was last to use."""
    with contextlib.suppress(*FAILURES):  # a sweep tries again
        _drop(pool, lambda one: one.process == this_process() or not _is_alive(one.process), None)


def _drop(pool: Pool, is_unwanted: Callable[[Entry], bool], most: int | None) -> bool:
    def seize(ledger: Ledger) -> list[Entry]:
        idle = (one for one in ledger.holders() if one.is_input and one.owner.user == this_user())
        sound = (one for one in idle if one.state is not BufferPhase.TEARDOWN_FAILED)
        chosen = sorted(filter(is_unwanted, sound), key=lambda entry: entry.seen)[:most]
        for entry in chosen:
            entry.state = BufferPhase.TEARDOWN
        return chosen

    for entry in (seized := LedgerFile(root_of(pool)).update(seize)):
        upkeep.destroy(pool, entry)
    return bool(seized)


def _link(source: str, destination: str) -> None:
    os.makedirs(os.path.dirname(destination), exist_ok=True)
    if os.path.isdir(source):
        shutil.copytree(source, destination, symlinks=True, copy_function=os.link)
    else:
        os.link(source, destination)


def _is_intact(folder: Folder, entry: Entry) -> bool:
    return str(measure(folder.data)) == entry.work


def _is_alive(process: str) -> bool:
    return bool((parsed := ProcessId.parse(process)) and parsed.is_alive() is not False)
