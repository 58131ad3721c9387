"""The slow steps in a buffer's life. Each runs in a process of its own, and can be repeated."""

from __future__ import annotations

import contextlib
import glob
import os
import posixpath
import time
from collections.abc import Sequence
from functools import partial
from typing import Final

from msgspec import structs

from jobyard.model.buffer import BufferTransfer
from jobyard.model.errors import JobyardError, abridge
from jobyard.model.files import kept_notice
from jobyard.model.order import Order
from jobyard.model.pool_ledger import (
    Answer,
    BufferPhase,
    Entry,
    Ledger,
    SpaceAnswer,
    persistent_key,
)
from jobyard.model.units import format_size
from jobyard.pools import upkeep
from jobyard.pools.destinations import Destination
from jobyard.pools.folder import Folder, root_of, varies_by_node
from jobyard.pools.ledger_file import LedgerFile
from jobyard.pools.shared_inputs import SharedInput, check_inputs, drop_idle_inputs, input_key
from jobyard.pools.site_commands import (
    FAILURES,
    message_of,
    run_command,
    stop_on_signal,
    time_limit,
    without_stopping,
)
from jobyard.pools.staging import Note, Staging, Step
from jobyard.pools.terms import under_its_terms
from jobyard.system.fresh import View
from jobyard.system.observe import measure
from jobyard.system.process_id import ProcessId, this_process
from jobyard.transfer.copying import Copy, Progress
from jobyard.transfer.ends import end_at
from jobyard.transfer.urls import say

Pairs = list[tuple[str, str]]

_LOOK_AGAIN: Final = 0.2
_RENEW: Final = 10.0  # seconds, for a request that waits on a node
_FAILED: Final = {
    Step.IN: BufferPhase.STAGE_IN_FAILED,
    Step.CHECK: BufferPhase.STAGE_IN_FAILED,
    Step.OUT: BufferPhase.STAGE_OUT_FAILED,
    Step.TEARDOWN: BufferPhase.TEARDOWN_FAILED,
    Step.SWEEP: BufferPhase.TEARDOWN_FAILED,
}


def run_step(order: Order) -> int:
    """Run an order's step, and return the exit code. An error is left in the buffer's note."""
    staging, step = Staging.unpack(order.transfers.buffer), Step(order.executable.step)
    try:
        stop_on_signal()
        if step is Step.IN:
            BufferSteps(staging).stage_in()
        elif step is Step.CHECK:
            check_inputs(staging)
        elif step is Step.OUT:
            BufferSteps(staging).stage_out()
        elif step is Step.TEARDOWN:
            BufferSteps(staging).tear_down()
        else:
            for problem in upkeep.sweep(staging.pool).problems:
                raise JobyardError(problem)
    except FAILURES as error:
        Note(_FAILED[step], error=message_of(error)).write(staging.entry.key)
        os.write(2, f"{step} failed: {message_of(error)}\n".encode(errors="replace"))
        return 1
    return 0


class BufferSteps:
    """Fills, empties and deletes one job's buffer."""

    def __init__(self, staging: Staging, progress: Progress | None = None) -> None:
        self._staging = staging
        self._pool, self._entry, self._key = staging.pool, staging.entry, staging.entry.key
        self._root = root_of(staging.pool)
        self._ledger = LedgerFile(self._root)
        self._folder = Folder(self._root, self._key)
        self._progress = progress

    def stage_in(self) -> None:
        """Make the buffer and copy the inputs to it. If that fails, its space is given back."""
        pool, ledger, copying = self._pool, self._ledger, BufferPhase.STAGING_IN
        try:
            with time_limit(pool, "validate_timeout"):
                run_command(pool, "validate", self._entry)
                self._validate()
            shared = {source: input_key(self._staging, source) for source in self._staging.shared}
            if pool.node_local:
                self._wait_for_space(tuple(shared.values()))
            if not ledger.move(self._key, copying, copying, mover=this_process()):
                raise JobyardError("its buffer was destroyed")
            self._make_folders()
            own = []
            for source, destination in self._inputs():
                if key := shared.pop(source, ""):
                    copy = partial(self._copy, [(source, destination)], copying, "stage_in")
                    SharedInput(self._staging, self._entry, source, key).stage(destination, copy)
                else:
                    own.append((source, destination))
            self._copy(own, copying, "stage_in")
            ledger.update(self._finish_stage_in)
        except (*FAILURES, KeyboardInterrupt) as error:
            with contextlib.suppress(*FAILURES):
                ledger.move(
                    self._key, BufferPhase.STAGE_IN_FAILED, copying, error=message_of(error)
                )
            with contextlib.suppress(*FAILURES):
                self.tear_down()
            raise

    def stage_out(self) -> None:
        """Copy the results out and delete the buffer. A node's is deleted after the receipt."""
        staging, folder, kept = self._staging, self._folder, []
        try:
            if folder.is_precious or self._pool.node_local:
                kept = self._deliver()
        except FAILURES as error:
            if staging.delivers:
                size = self._pool.rounded((measure(folder.data) or (0, 0))[0])
                size = max(size, self._entry.size)
                with contextlib.suppress(OSError):
                    self._ledger.move(
                        self._key, BufferPhase.STAGE_OUT_FAILED, error=message_of(error), size=size
                    )
                raise
            Note(BufferPhase.STAGE_OUT_FAILED, error=message_of(error)).write(self._key)
        if not self._pool.node_local:
            folder.mark(precious=False)
            if kept:
                words = f"what was in the way is kept as {abridge(kept)}"
                Note(BufferPhase.STAGING_OUT, error=words).write(self._key)
            try:
                self.tear_down()
            except FAILURES as error:  # the results are safe, and a sweep tries again
                Note(BufferPhase.TEARDOWN_FAILED, error=message_of(error)).write(self._key)

    def tear_down(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._staging.link)
        for unfinished in self._being_made(self._ledger.read()):
            upkeep.destroy(self._pool, unfinished)
        upkeep.destroy(self._pool, self._entry)
        entries = self._ledger.read().entries.values() if self._pool.node_local else ()
        waiting = {one.owner.user for one in entries if one.state is BufferPhase.PENDING}
        if waiting - {self._entry.owner.user}:  # who cannot delete our copies
            drop_idle_inputs(self._pool)

    def _inputs(self) -> Pairs:
        transfers = self._staging.stage_in
        return [_completed(one.source, f"{self._root}/{one.destination}") for one in transfers]

    def _validate(self) -> None:
        copy, sizes = Copy(self._inputs()), {self._key: self._entry.size}
        sizes |= {persistent_key(new.name): new.size for new in self._entry.creates}
        sizes |= {one.key: one.size for one in self._ledger.read().holders() if one.name}
        for key, size in sizes.items():
            if (taken := copy.size_below(f"{self._root}/{key}/")) > size:
                raise JobyardError(
                    f"its inputs take {format_size(taken)}, and the buffer has {format_size(size)}"
                )

    def _wait_for_space(self, inputs: tuple[str, ...]) -> None:
        """Wait for room in a node's own pool, where jobs take their turns as they arrive."""
        pool, began = self._pool, time.time()
        entry = structs.replace(self._entry, process=str(ProcessId.of(os.getppid())), turn=began)
        entry.inputs = inputs
        self._entry, stuck_since, said = entry, began, ""

        def ask(ledger: Ledger) -> Answer:
            now = time.time()
            if (known := ledger.entries.get(entry.key)) and known.state is not BufferPhase.PENDING:
                return Answer(SpaceAnswer.START)
            room = self._ledger.room(in_force := under_its_terms(pool, ledger), ledger)
            answer = ledger.answer(in_force, entry, room, now, upkeep.is_abandoned)
            if answer.reply is SpaceAnswer.START:
                ledger.grant(in_force, structs.replace(entry), now)
            elif not known or now - known.seen > _RENEW:
                ledger.entries[entry.key] = structs.replace(entry, seen=now)
            return answer

        upkeep.sweep(pool, superseded_by=entry, thorough=False)
        while (answer := self._ledger.update(ask)).reply is not SpaceAnswer.START:
            if not answer.final and drop_idle_inputs(pool, keep=inputs, most=1):
                continue
            now = time.time()
            stuck_since = stuck_since if answer.stuck else now
            late = now - began > pool.stage_in_timeout or now - stuck_since > pool.other_timeout
            if answer.final or late:
                raise JobyardError(str(answer))
            if said != str(answer):
                Note(BufferPhase.PENDING, error=(said := str(answer))).write(self._key)
            time.sleep(_LOOK_AGAIN)
            upkeep.sweep(pool, thorough=False)

    def _make_folders(self) -> None:
        pool, ledger = self._pool, self._ledger.read()
        for name in self._entry.destroys:
            unwanted = ledger.entries.get(persistent_key(name))
            if unwanted and unwanted.state is BufferPhase.TEARDOWN:
                upkeep.destroy(pool, unwanted)
        for entry in *self._being_made(ledger), self._entry:
            folder = Folder(self._root, entry.key)
            with time_limit(pool, "other_timeout"):
                folder.make(entry, private=pool.private and not entry.shared)
                if entry.size:
                    run_command(pool, "create", entry)
                os.makedirs(folder.data, exist_ok=True)
        for name in self._staging.folders:
            os.makedirs(f"{self._root}/{name}", exist_ok=True)
        if varies_by_node(pool):
            os.makedirs(os.path.dirname(self._staging.link), exist_ok=True)
            with contextlib.suppress(FileExistsError):  # from a call that NFS repeated
                os.symlink(self._folder.data, self._staging.link)

    def _being_made(self, ledger: Ledger) -> list[Entry]:
        return [one for one in ledger.holders() if one.name and one.work == self._key]

    def _finish_stage_in(self, ledger: Ledger) -> None:
        for made in self._being_made(ledger):
            if made.state is BufferPhase.STAGING_IN:
                Folder(self._root, made.key).mark(precious=True)
                made.state, made.work = BufferPhase.STAGED_IN, ""
        if (entry := ledger.entries.get(self._key)) and entry.state is BufferPhase.STAGING_IN:
            entry.state = BufferPhase.RUNNING if self._pool.node_local else BufferPhase.STAGED_IN

    def _deliver(self) -> list[str]:
        """Copy everything out. Returns the new names of the files that were in the way."""
        staging = self._staging
        with contextlib.suppress(OSError), open(staging.journal, "rb") as journal:
            os.fsync(journal.fileno())  # or a power cut could leave results with no receipt
        if staging.delivers:
            self._folder.mark(precious=True)
        with contextlib.suppress(OSError):  # the job may have filled the pool
            self._ledger.move(self._key, BufferPhase.STAGING_OUT, mover=this_process(), error="")
        results = self._pairs(staging.results if staging.delivers else ())
        pairs, deadline = self._pairs(staging.stage_out), time.monotonic() + staging.patience
        sources = [source for source, _ in results + pairs]
        while True:
            (view := View()).refresh_contents(sources)
            if staging.failed or time.monotonic() >= deadline or all(map(view.exists, sources)):
                break
            time.sleep(_LOOK_AGAIN)
        made = [pair for pair in results if os.path.exists(pair[0])]
        saved = []
        if staging.failed or len(made) < len(results):  # which the controller will see
            pairs, saved = [pair for pair in pairs if os.path.exists(pair[0])], self._to_save()
        pairs, saved = ([_completed(*pair) for pair in some] for some in (pairs, saved))
        destinations = [Destination(*pair, self._entry.job, self._folder.data) for pair in pairs]
        with time_limit(self._pool, "stage_out_timeout"):
            kept = [names for one in destinations for names in one.make_room()]
        for names in kept:
            say(kept_notice(*names))
        self._copy(made + pairs + saved, BufferPhase.STAGING_OUT, "stage_out")
        for one in destinations:
            one.remember()
        return [name for _, name in kept]

    def _pairs(self, transfers: Sequence[BufferTransfer]) -> Pairs:
        return [(f"{self._root}/{one.source}", one.destination) for one in transfers]

    def _to_save(self) -> Pairs:
        data, staging = self._folder.data, self._staging
        names = {
            os.path.normpath(name)
            for pattern in staging.save
            for name in glob.glob(pattern, root_dir=data, recursive=True)
            if os.path.exists(f"{data}/{name}")
        }
        return [(f"{data}/{name}", f"{staging.aside}/{name}") for name in sorted(names)]

    def _copy(self, pairs: Pairs, state: BufferPhase, step: str) -> None:
        pool, entry = self._pool, self._entry

        def note(copied: int, total: int) -> None:
            if copied < total or Note.read(self._key):  # a quick copy leaves none
                Note(state, copied, total).write(self._key)

        def by_command(source: str, destination: str) -> None:
            run_command(pool, f"start_{step}", entry, source=source, destination=destination)

        copier = by_command if getattr(pool.commands, f"start_{step}") else None
        try:
            with time_limit(pool, f"{step}_timeout"):
                copy = Copy(pairs, owner=f"{entry.folder}/{entry.job}", temporary=self._folder.data)
                copy.run(self._progress or note, threads=pool.threads, copier=copier)
        except (*FAILURES, KeyboardInterrupt):
            with (
                contextlib.suppress(*FAILURES),
                without_stopping(),
                time_limit(pool, "other_timeout"),
            ):
                run_command(pool, f"stop_{step}", entry)
            raise


def _completed(source: str, destination: str) -> tuple[str, str]:
    """Complete a destination: as with cp, a file that is sent to a folder goes into it."""
    if destination.endswith("/") or os.path.isdir(destination):
        with contextlib.suppress(Exception):  # the copy will say what is wrong with it
            if not end_at(source, retries=True).is_folder():
                return source, posixpath.join(destination, posixpath.basename(source))
    return source, destination
