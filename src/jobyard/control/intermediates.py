"""Which outputs stay in a site's `storage`, and fetching those that turn out to be needed here."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property

from msgspec import structs

from jobyard.control.planning import Plan
from jobyard.control.tracker import AttemptTracker
from jobyard.model.errors import JobyardError, abridge
from jobyard.model.files import DIRECTORY, PROTECTED, FileState
from jobyard.model.job import Job
from jobyard.plan.graph import mark_of
from jobyard.system.observe import observe
from jobyard.transfer.storage import Storage, root_of


class Intermediates:
    def __init__(
        self, plan: Plan, attempts: AttemptTracker, storages: Mapping[str, str], on: str
    ) -> None:
        self._storages = storages
        self._graph, self._inventory = plan.graph, plan.inventory
        self._attempts = attempts
        self._on = on
        self._read_in: dict[str, set[str]] = {}  # by output: the storage of each of its readers
        self._surveyed = 0  # jobs; a graph grows at its end
        self._provisional: list[Job] = []  # those of them that may yet get more inputs

    def staying(self, outputs: Iterable[str]) -> dict[str, bool]:
        """Pick the outputs that only jobs with the same storage read, and say which are folders."""
        found = {}
        for path in outputs:
            if (job := self._graph.producers.get(path)) and self._stays(path, job):
                mark = mark_of(job, path)
                if not mark & PROTECTED:
                    found[path] = bool(mark & DIRECTORY)
        return found

    def fetch_inputs(self, job: Job) -> None:
        """Fetch the inputs that an earlier run left in a storage which this job does not use."""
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
        return self._graph.targets()

    def _reads(self, job: Job) -> Iterable[tuple[str, str]]:
        """The outputs that a job reads, and the storage that it can take each from.

        There is none for what the controller itself must see: a file within a folder or
        behind a link, and what decides a provisional job.
        """
        for path in job.inputs:
            if producer := self._graph.producers.get(path):
                output = self._graph.output_at(path)
                is_needed_here = output != path or (job.provisional and producer in job.awaited)
                yield output, "" if is_needed_here else self._storage_of(job)
        for folder in self._graph.folders.get(job, {}).values():
            yield from ((output, "") for output in folder.outputs.values())
        yield from ((output, "") for output in self._graph.outputs_named_by(job))

    def _storage_of(self, job: Job) -> str:
        return self._storages.get(job.rule.site or self._on, "")

    def _fetch(self, states: Iterable[FileState]) -> None:
        by_root: dict[str, dict[str, str]] = {}
        for state in states:
            if state.path not in self._inventory.absent:
                by_root.setdefault(root_of(state.url), {})[state.path] = state.url
        for root, urls in by_root.items():
            self._attempts.notice(f"Fetching {abridge(urls)} from {root}.")
            try:
                Storage(root).get(urls, self._attempts.store.gated)
            except OSError as error:
                raise JobyardError(f"cannot fetch {abridge(urls)}: {error}") from None
            self._inventory.look_again()
            for path in urls:
                self._note(path)

    def _note(self, path: str) -> None:
        record = self._attempts.records[self._graph.producers[path].id]
        known = self._inventory.made.get(path)
        if record.result and (found := observe(path, known and structs.replace(known, url=""))):
            self._inventory.made[path] = found
            outputs = tuple(found if one.path == path else one for one in record.result.outputs)
            result = structs.replace(record.result, outputs=outputs)
            self._attempts.records.change(record, result=result)
