"""Decide whether a temporary file that no job needs may be deleted, and say which will be."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from stat import S_IFDIR, S_IFLNK

from jobyard.model.errors import abridge, count
from jobyard.model.files import FileState, folders_above, is_url
from jobyard.model.job import Job
from jobyard.model.records import JobRecord
from jobyard.plan.graph import Graph
from jobyard.plan.inventory import Inventory
from jobyard.system import fresh
from jobyard.system.names import Names, leads_back, lies_behind_link
from jobyard.system.observe import is_unchanged


class TemporaryFiles:
    def __init__(
        self, graph: Graph, inventory: Inventory, records: Mapping[str, JobRecord]
    ) -> None:
        self._graph = graph
        self._inventory = inventory
        self._records = records
        self._waiting: defaultdict[str, list[str]] = defaultdict(list)  # by the output that links

    def may_go(self, path: str) -> bool:
        """Whether it is as its job made it, was not asked for, and no output links to it."""
        if not (state := self._deletable(path)):
            return False
        if linker := next(self._links.to(path), None):
            self._waiting[linker].append(path)
            return False
        return is_unchanged(state) or bool(state.url and not os.path.lexists(path))

    def within(self, folder: str) -> list[str]:
        """The outputs that go with a temporary folder."""
        return self._enclosed_by.get(folder, [])

    def note_changes(self, outputs: Iterable[str]) -> list[str]:
        """These were made or deleted. Returns the files that stayed because of links in them."""
        if "_links" not in vars(self):
            return []
        self._links.unseen += (paths := list(outputs))
        return [one for path in paths for one in self._waiting.pop(path, ())]

    def notices(self, jobs: Sequence[Job], pending: Container[Job]) -> list[str]:
        """Name the files from earlier runs that this one deletes."""
        graph, inventory, view = self._graph, self._inventory, fresh.View()
        present = graph.temporary - inventory.absent
        going = []
        for path in (path for job in jobs for path in job.outputs) if present else ():
            if path not in present or not (state := self._deletable(path)):
                continue
            if made := inventory.made.get(path):
                is_ours = made.digest == state.digest
            else:
                is_ours = view.exists(path)
            if is_ours and all(
                linker in graph.temporary or graph.producers.get(linker) in pending
                for linker in self._links.to(path)
            ):
                going.append(path)
        if not going:
            return []
        files = count(len(going), "temporary file")
        return [f"This run deletes {files} that an earlier one made: {abridge(going)}."]

    def requests(self, jobs: Sequence[Job]) -> Iterator[tuple[JobRecord, tuple[str, ...]]]:
        """The records whose `requested` changes. A request holds until its file has gone."""
        graph = self._graph
        for job in jobs if graph.temporary or graph.requested else ():
            record = self._records[job.id]
            if record.requested or not graph.requested.isdisjoint(job.outputs):
                paths = tuple(
                    path
                    for path in job.outputs
                    if path in graph.requested or (path in record.requested and fresh.exists(path))
                )
                if paths != record.requested:
                    yield record, paths

    def _deletable(self, path: str) -> FileState | None:
        """Its recorded state, if it is Jobyard's to delete, and not only with its folder."""
        job = self._graph.producers[path]
        record = self._records.get(job.id)
        if not record or not record.result or not record.result.token:
            return None
        if path in record.requested or path in self._graph.enclosed:
            return None
        if lies_behind_link(path, job.outputs):
            return None
        return next((state for state in record.result.outputs if state.path == path), None)

    @cached_property
    def _enclosed_by(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for path, folder in self._graph.enclosed.items():
            found.setdefault(folder, []).append(path)
        return found

    @cached_property
    def _links(self) -> _Links:
        results = (record.result for record in self._records.values() if record.result)
        paths = (state.path for result in results for state in result.outputs)
        return _Links([path for path in paths if path not in self._inventory.absent])


class _Links:
    """Where the links among some outputs lead, and those in the outputs that are folders."""

    def __init__(self, outputs: list[str]) -> None:
        self.unseen = outputs  # these are looked at together, when the next question comes
        self._names = Names()
        self._leads: dict[str, set[str]] = {}  # by output. A name and a slash is all of a folder.
        self._linkers: defaultdict[str, set[str]] = defaultdict(set)  # the reverse

    def to(self, path: str) -> Iterator[str]:
        """The other outputs that would lose something if this one were deleted."""
        if self.unseen:
            self._look()
        if self._leads and not is_url(path):
            entry = self._names.entry(path)
            for name in entry, *(folder + "/" for folder in folders_above(entry)):
                for linker in self._linkers.get(name, ()):
                    if not f"{linker}/".startswith(path + "/"):
                        yield linker

    def _look(self) -> None:
        self._names, outputs, self.unseen = Names(), self.unseen, []
        for output in outputs:
            for name in self._leads.pop(output, ()):
                self._linkers[name].discard(output)
            for name in self._leads_of(output):
                self._leads.setdefault(output, set()).add(name)
                self._linkers[name].add(output)

    def _leads_of(self, output: str) -> Iterator[str]:
        names = self._names
        if (kind := names.view.file_type(output)) not in (S_IFLNK, S_IFDIR):
            return
        for link in *[output] * (kind == S_IFLNK), *names.links_in(output):
            further = names.further(names.entry(link))
            for name in further:
                yield from (name, *folders_above(name))
            if further and names.view.file_type(further[-1]) == S_IFDIR and not leads_back(link):
                yield further[-1] + "/"
