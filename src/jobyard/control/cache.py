"""The controller's part in the shared cache: find hits, and store new results.

A hit is an attempt like any other, in which this machine's worker copies the entry.
"""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Final

import msgspec
from msgspec import structs

from jobyard.control.planning import Plan
from jobyard.model.cache import CacheSettings, CacheUse
from jobyard.model.errors import JobyardError
from jobyard.model.files import FileState, folders_above, is_url
from jobyard.model.fingerprint import UNDECIDED, Fingerprint, word_of
from jobyard.model.job import Job
from jobyard.model.order import Conditions, Executable, ExitHandling, Order, Transfers
from jobyard.model.outcome import Outcome
from jobyard.model.provenance import Origin
from jobyard.model.records import Attempt, JobRecord
from jobyard.model.units import format_size
from jobyard.system.digests import hash_bytes
from jobyard.system.process_id import this_user
from jobyard.system.urls import StorageError, explained
from jobyard.transfer.cache import Cache, CacheEntry

_FORMAT: Final = 1  # part of every key, so that versions which differ share no entry
_DIGEST: Final = re.compile(r"[0-9a-f]{32,}")
_PAUSE: Final = 60.0  # seconds for which a cache that has failed is not asked
_MOST_AT_ONCE: Final = 4  # results that are being stored
_SLACK: Final = 20  # the cache is trimmed whenever it has grown by this part of its limit


class _Uncacheable(Exception):
    pass


class CacheLookup:
    """Finds the entries for a plan's jobs. A cache that fails only has none."""

    def __init__(self, settings: CacheSettings, plan: Plan, notice: Callable[[str], None]) -> None:
        self.unusable: set[str] = set()  # entries that could not be copied
        self._settings = settings
        self._plan = plan
        self._notice = notice
        self._cache = open_cache(settings.location)
        self._said: set[str] = set()
        self._not_before = 0.0

    def hit_for(self, job: Job) -> CacheUse | None:
        """Find the entry for a job whose inputs are known."""
        if (key := self._key(job)) and (entry := self._find(key)):
            return CacheUse(self._settings, key, entry.origin, entry.name)
        return None

    def complete(self, order: Order, job: Job, hit: CacheUse | None) -> None:
        """Have an attempt copy the `hit`, or else have its result stored.

        The key is made again here, so that it is that of the order's own fingerprint.
        """
        key = "" if order.peers.parents else self._key(job)
        if hit:
            order.cache = structs.replace(hit, key=key)
            order.executable = Executable(hit.origin.command, step="cache")
            order.conditions, order.transfers, order.may_write = Conditions(), Transfers(), ()
            order.on_exit, order.programs = ExitHandling(record_file=order.on_exit.record_file), {}
            order.sources = tuple(filter(self._is_present, order.sources))
        elif key:
            origin = Origin(os.getcwd(), this_user(), job.id, order.executable.shown)
            origin.software = job.rule.software_names(job)
            order.cache = CacheUse(self._settings, key, origin)

    def _is_present(self, state: FileState) -> bool:
        return self._plan.inventory.absent.isdisjoint((state.path, *folders_above(state.path)))

    def foresee_hits(self, records: Mapping[str, JobRecord]) -> dict[Job, Origin]:
        """Find the hits of a dry run. The plan's inventory takes their outputs as made."""
        plan, hits = self._plan, dict[Job, Origin]()
        unknown = set(plan.assessment.pending) - set(plan.graph.builds.values())  # their outputs
        for job in plan.graph.jobs:
            if job not in unknown or job.provisional or not unknown.isdisjoint(job.parents):
                continue
            if job in plan.forced or job in plan.questions.remade:
                continue
            is_indirect = job in plan.graph.folders or job in plan.graph.named
            is_blind = is_indirect and not hits.keys().isdisjoint(job.parents)
            key = self._key(job) if job.rule.cache and not is_blind else ""
            if entry := self._find(key) if key else None:
                hits[job] = entry.origin
                for path, output in zip(job.outputs, entry.outputs, strict=False):
                    plan.inventory.made[path] = FileState(path, output.digest, output.size, 0, 0, 0)
            if entry or self._only_restores(job, records.get(job.id)):
                unknown.remove(job)
        return hits

    def _only_restores(self, job: Job, record: JobRecord | None) -> bool:
        """Whether a job runs only to bring back deleted outputs, which should be as they were."""
        inventory = self._plan.inventory
        if not record or not record.result or inventory.absent.isdisjoint(job.outputs):
            return False
        return not inventory.change_since(job, inventory.fingerprint(job), record.result)

    def _key(self, job: Job) -> str:
        try:
            return self._key_of(job)
        except _Uncacheable as why:
            self._say_once(job.rule.name, f"{job.id} is not cached, because {why}.")
            return ""

    def _key_of(self, job: Job) -> str:
        """Hash a job's fingerprint, with contents in place of all that is true only here."""
        inventory = self._plan.inventory
        if not job.outputs or any(map(is_url, job.outputs)) or job in self._plan.graph.pipelines:
            raise _Uncacheable("only files and folders can be, and no pipes or URLs")
        made_from = inventory.fingerprint(job)
        inputs = dict(made_from.inputs)
        for parent in job.after:
            if not parent.outputs:
                raise _Uncacheable(f"no file shows what {parent.id} has done before it")
            inputs |= dict.fromkeys(parent.outputs, UNDECIDED)
        for path, version in inputs.items():
            if (version == UNDECIDED or path in job.rule.ancient) and (
                state := inventory.state_of(path)
            ):
                inputs[path] = version = state.version
            if not is_url(path) and not _DIGEST.fullmatch(version):
                raise _Uncacheable(f"its input {path} is an empty flag, or has no known contents")
        programs = {name: one.partition(" ")[0] for name, one in (made_from.programs or {}).items()}
        own_files = self._own_files(job, made_from)
        anywhere = structs.replace(
            made_from, inputs=inputs, after={}, own_files=own_files, programs=programs
        )
        wildcards = job.id.removeprefix(job.rule.name)
        facts = _FORMAT, anywhere, job.inputs, job.outputs, wildcards
        return hash_bytes(msgspec.msgpack.encode(facts, order="sorted"))

    def _own_files(self, job: Job, made_from: Fingerprint) -> dict[str, str]:
        """A job's own files, with each output that it names, whatever the run's targets are."""
        inventory = self._plan.inventory
        files = {k: digest for k, digest in (made_from.own_files or {}).items() if not word_of(k)}
        for matches in inventory.finder.look_up(job).files.made_elsewhere.values():
            files |= matches
        states = map(inventory.state_of, self._plan.graph.outputs_named_by(job))
        return files | {state.path: state.contents for state in states if state}

    def _find(self, key: str) -> CacheEntry | None:
        if time.monotonic() < self._not_before:
            return None
        try:
            with explained(self._settings.location):
                return next((e for e in self._cache.find(key) if e.name not in self.unusable), None)
        except StorageError as error:
            self._not_before = time.monotonic() + _PAUSE
            self._say_once("", f"Jobs run without the cache, as {error}.")
            return None

    def _say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._notice(text)


class CacheFiller:
    """Stores results in the background. A result that cannot be stored is none the worse."""

    def __init__(self, notice: Callable[[str], None], wake: Callable[[], None]) -> None:
        self._notice = notice
        self._wake = wake
        self._ends: dict[int, threading.Event] = {}  # by token
        self._problems: list[str] = []
        self._has_complained = False
        self._untrimmed: int | None = None  # bytes stored since the cache was last trimmed

    def store(
        self, attempt: Attempt, made: Sequence[FileState], outcome: Outcome, *, waits: bool
    ) -> bool:
        """Start to store an attempt's result, and say whether that is over. Ask until it is."""
        order = attempt.order
        if order.token not in self._ends:
            if sum(not end.is_set() for end in self._ends.values()) >= _MOST_AT_ONCE:
                return False
            assert order.cache
            origin = order.cache.origin
            origin.node, origin.started, origin.seconds = (
                attempt.node,
                attempt.started,
                outcome.wall,
            )
            end = self._ends[order.token] = threading.Event()
            arguments = order.cache, made, end
            threading.Thread(target=self._store, args=arguments, daemon=True).start()
        if not self._ends[order.token].wait(None if waits else 0):
            return False
        del self._ends[order.token]
        if self._problems and not self._has_complained:
            self._has_complained = True
            self._notice(self._problems[0])
        return True

    def _store(self, use: CacheUse, made: Sequence[FileState], end: threading.Event) -> None:
        size, limit = sum(state.size for state in made), use.settings.size
        try:
            if limit is not None and size > limit:
                raise OSError(
                    f"it takes {format_size(size)}, and the limit is {format_size(limit)}"
                )
            (cache := Cache(use.settings.location)).store(use.key, made, use.origin)
            if limit is not None and self._is_time_to_trim(size, limit):
                cache.evict(limit)
        except Exception as error:  # each remote file system has errors of its own
            self._problems.append(
                f"The cache did not take the result of {use.origin.job}: {error}."
            )
        finally:
            end.set()
            self._wake()

    def _is_time_to_trim(self, added: int, limit: int) -> bool:
        """Trimming lists the whole cache, which is not worth doing for every small result."""
        if self._untrimmed is not None and self._untrimmed + added < limit / _SLACK:
            self._untrimmed += added
            return False
        self._untrimmed = 0
        return True


def open_cache(location: str) -> Cache:
    """Refuse a location that can never work. One that is out of reach may yet come back."""
    try:
        with explained(location):
            cache = Cache(location)
    except StorageError as error:
        raise error.for_user() from None
    if os.path.lexists(location) and not os.path.isdir(location):
        raise JobyardError(f"the cache {location} is not a folder", "Give a folder or a URL.")
    return cache
