"""What is known of the files that jobs read, and the fingerprints that follow from it."""

from __future__ import annotations

import time
from collections.abc import Callable, Container, Mapping, MutableMapping
from typing import Final

from jobyard.model.files import FileState, is_url
from jobyard.model.fingerprint import UNDECIDED, Fingerprint
from jobyard.model.job import Job
from jobyard.model.records import JobRecord, Result
from jobyard.plan.graph import Graph, output_holding
from jobyard.worker.observe import catalogue, measure, observe

NEVER_SEEN: Final = "never seen"  # in place of a digest
_MISSING: Final = "missing"
# A file can change again within one tick of the file system's clock, and keep its stamp.
SETTLING_NS: Final = 2_000_000_000


def never_seen(path: str, mtime: int) -> FileState:
    """For a temporary output that was gone before Jobyard knew of it."""
    return FileState(path, NEVER_SEEN, 0, mtime, 0, 0)


class Inventory:
    def __init__(
        self,
        graph: Graph,
        records: Mapping[str, JobRecord],
        sources: dict[str, FileState],
        changed_sources: MutableMapping[str, FileState],
    ) -> None:
        self.made: dict[str, FileState] = {}  # the outputs of jobs that have a result
        self.absent: set[str] = set()  # those of them that are temporary, and deleted
        self.unsaved: dict[Job, Result] = {}  # results that the records do not have yet
        self.listings: dict[str, set[str]] = {}  # of each storage that outputs have stayed in
        self.is_stored: Callable[[str], bool] = lambda url: False
        self._producers = graph.producers
        self._records = records
        self._sources = sources
        self._changed_sources = changed_sources
        self._recent: dict[str, FileState | None] = {}

    def add(self, outputs: tuple[FileState, ...]) -> None:
        for state in outputs:
            self.made[state.path] = state
            self.absent.discard(state.path)
            if is_url(state.path):
                catalogue().forget(state.path)

    def accept(self, job: Job, outputs: tuple[FileState, ...], token: int) -> None:
        """Give a job a result without running it."""
        self.unsaved[job] = Result(self.fingerprint(job), outputs, token)
        self.made.update((state.path, state) for state in outputs)

    def find(self, path: str, known: FileState | None) -> FileState | None:
        """An output as it is now, here or in the storage that it has stayed in."""
        found = observe(path, known)
        return known if not found and known and known.url and self.is_stored(known.url) else found

    def look_again(self) -> None:
        """Between two calls, each source is looked at once, however many jobs read it."""
        self._recent.clear()

    def fingerprint(self, job: Job, undecided: Container[Job] = ()) -> Fingerprint:
        """What the `undecided` jobs make is left open."""
        made = self.made
        inputs = {}
        for path in job.inputs:
            if undecided and self._producers.get(path) in undecided:
                inputs[path] = UNDECIDED
            elif state := made.get(path) or self._source(path):
                inputs[path] = state.digest
            else:
                inputs[path] = self._deleted_with_folder(path, job)
        if job.rule.ancient:
            inputs |= dict.fromkeys(job.rule.ancient, "ancient")
        after = {}
        for parent in job.after:
            after[parent.id] = UNDECIDED if parent in undecided else self._version(parent)
        code, params = job.rule.recipe(job)
        if software := job.rule.software:
            params = params | software.described
        return Fingerprint(code, params, inputs, after)

    def size_and_time(self, path: str) -> tuple[int, int]:
        if state := self.made.get(path) or self._recent.get(path):
            return state.size, state.mtime
        return measure(path) or (0, 0)

    def absent_producers(self, job: Job) -> dict[Job, str]:
        """Who must run again before `job` can, and for which file."""
        found = {}
        for path in job.inputs if self.absent else ():
            if (producer := self._producers.get(path)) and (
                (output := output_holding(producer, path)) in self.absent
            ):
                found[producer] = output
        return found

    def _source(self, path: str) -> FileState | None:
        if path not in self._recent:
            known = self._sources.get(path)
            state = self._recent[path] = observe(path, known)
            if state and state is not known:
                self._sources[path] = state
                if not 0 <= time.time_ns() - state.ctime < SETTLING_NS:
                    self._changed_sources[path] = state
        return self._recent[path]

    def _deleted_with_folder(self, path: str, job: Job) -> str:
        """A file in a deleted temporary folder is as it was, unless the folder has changed."""
        producer, record = self._producers.get(path), self._records.get(job.id)
        if producer and record and record.result and (source := self._result(producer)):
            deleted = output_holding(producer, path) in self.absent
            if deleted and self._same_since(producer, source) <= record.result.token:
                return record.result.fingerprint.inputs.get(path, _MISSING)
        return _MISSING

    def _same_since(self, job: Job, result: Result) -> int:
        record = self._records.get(job.id)
        version, token = (record and record.same_since) or ("", 0)
        return token if version == result.version else result.token

    def _version(self, job: Job) -> str:
        result = self._result(job)
        return result.version if result else _MISSING

    def _result(self, job: Job) -> Result | None:
        record = self._records.get(job.id)
        return self.unsaved.get(job) or (record.result if record else None)
