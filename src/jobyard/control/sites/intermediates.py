"""Which outputs stay in a site's `storage`, and fetching those that turn out to be needed here."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from msgspec import structs

from jobyard.control.books import Books
from jobyard.control.planning import Plan
from jobyard.model.errors import JobyardError, abridge
from jobyard.model.files import DIRECTORY, PROTECTED, FileState
from jobyard.model.job import Job
from jobyard.plan.graph import output_holding
from jobyard.storage.objects import Storage, root_of
from jobyard.worker.observe import observe


class Intermediates:
    def __init__(self, plan: Plan, books: Books, on: str) -> None:
        self._graph, self._inventory = plan.graph, plan.inventory
        self._books = books
        self._on = on
        self._read_in: dict[str, set[str]] = {}  # by output: the storage of each of its readers
        self._surveyed = 0  # jobs; a graph grows at its end
        self._provisional: list[Job] = []  # those of them that may yet get more inputs

    def staying(self, outputs: Iterable[str]) -> dict[str, bool]:
        """Those that only jobs with the same storage read, and whether each is a folder."""
        found = {}
        for path in outputs:
            if (job := self._graph.producers.get(path)) and self._stays(path, job):
                mark = job.rule.marks[job.outputs.index(path)] if job.rule.marks else 0
                if not mark & PROTECTED:
                    found[path] = bool(mark & DIRECTORY)
        return found

    def fetch_inputs(self, job: Job) -> None:
        """Rarely any: only when an earlier run left them for other readers."""
        self._fetch(
            state
            for output, storage in self._reads(job)
            if (state := self._inventory.made.get(output)) and state.url
            if root_of(state.url) != storage
        )

    def fetch_targets(self) -> None:
        made = self._inventory.made.values()
        self._fetch(state for state in made if state.url and self._is_final(state.path))

    def _stays(self, path: str, job: Job) -> bool:
        wanted_here = path not in job.outputs or job.rule.decides or self._is_final(path)
        return not wanted_here and self._read_in.get(path) == {self._storage_of(job)}

    def _is_final(self, path: str) -> bool:
        jobs = [*self._provisional, *self._graph.jobs[self._surveyed :]]
        for job in jobs:
            for output, storage in self._reads(job):
                self._read_in.setdefault(output, set()).add(storage)
        self._provisional = [job for job in jobs if job.provisional]
        self._surveyed = len(self._graph.jobs)
        is_target = path in self._targets or path not in self._read_in
        return is_target and path not in self._graph.temporary

    @cached_property
    def _targets(self) -> set[str]:
        graph = self._graph
        named = (path for paths in graph.asked_for for path in paths if path in graph.producers)
        return {
            *(output_holding(graph.producers[path], path) for path in named),
            *(path for job in graph.default_jobs for path in job.outputs),
        }

    def _reads(self, job: Job) -> Iterable[tuple[str, str]]:
        """Outputs, and the storage that it can take each from. The controller itself looks at a
        file in a folder, and at what decides a provisional job."""
        for path in job.inputs:
            if producer := self._graph.producers.get(path):
                output = output_holding(producer, path)
                is_needed_here = output != path or (job.provisional and producer in job.awaited)
                yield output, "" if is_needed_here else self._storage_of(job)

    def _storage_of(self, job: Job) -> str:
        return self._books.storages.get(job.rule.site or self._on, "")

    def _fetch(self, states: Iterable[FileState]) -> None:
        by_root: dict[str, dict[str, str]] = {}
        for state in states:
            if state.path not in self._inventory.absent:
                by_root.setdefault(root_of(state.url), {})[state.path] = state.url
        for root, urls in by_root.items():
            self._books.notice(f"Fetching {abridge(urls)} from {root}.")
            try:
                Storage(root).get(urls)
            except OSError as error:
                raise JobyardError(f"cannot fetch {abridge(urls)}: {error}") from None
            self._inventory.look_again()
            for path in urls:
                self._note(path)

    def _note(self, path: str) -> None:
        record = self._books.records[self._graph.producers[path].id]
        if record.result and (found := observe(path)):
            self._inventory.made[path] = found
            outputs = tuple(found if one.path == path else one for one in record.result.outputs)
            record.result = structs.replace(record.result, outputs=outputs)
            self._books.store.jobs[record.row] = record
