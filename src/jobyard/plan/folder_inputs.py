"""Make a job that reads a folder wait for the jobs whose outputs lie in it."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain

from jobyard.model.errors import JobyardError
from jobyard.model.files import PIPE, TEMP
from jobyard.model.job import Job, Rule
from jobyard.plan.graph import FolderInput, circles, mark_of
from jobyard.plan.prerequisites import MOST_LINKS
from jobyard.plan.search import Finder
from jobyard.system.names import Names, join

_Node = Job | str  # a job, a folder, or "\0" and a name in an `after`


class FolderInputs:
    """Links the readers of folders to the jobs that write in them.

    Covers the folders that are no job's output, and what the links in them lead to.
    """

    def __init__(
        self, finder: Finder, rules: Sequence[Rule], default_outputs: Callable[[], list[str]]
    ) -> None:
        self.by_reader: dict[Job, dict[str, FolderInput]] = {}
        self._finder = finder
        self._rules = rules
        self._default_outputs = default_outputs
        self._places: dict[str, dict[str, str]] = {}  # of each folder: it and its links, resolved
        self._linked: dict[str, dict[str, str]] = {}  # of each folder: its links that are outputs
        self._outputs = _Outputs(finder)
        self._indexed = 0  # how many of the finder's jobs are in `_outputs`
        self._links = 0

    def find_makers(self) -> None:
        """Search for the jobs that write in the folders, as the targets may not have led there."""
        finder = self._finder
        while new := [one for one in finder.source_folders if one not in self._places]:
            fixed = _Outputs(finder, finder.fixed_outputs())
            for folder in new:
                self._survey(folder)
                for outputs in [fixed, self._defaults] if self._may_grow(folder) else [fixed]:
                    for _, output in outputs.within(self._places[folder]):
                        finder.try_path(output)

    def link(self, readers: Iterable[Job], grown: tuple[Job, Job] | None = None) -> None:
        """Give the readers their further parents. `grown` is a provisional job, and what it became.

        A job that reads a folder and writes in it cannot wait for itself, nor for those that wait
        for it. Their outputs are then no part of what it reads.
        """
        finder = self._finder
        reading = {
            job: folders
            for job in readers
            if (folders := [path for path in job.inputs if path in self._places])
        }
        contents = {one: self._contents(one) for one in set(chain(*reading.values()))}
        makers = {one: self._makers(one, outputs) for one, outputs in contents.items()}
        if not any(makers.values()):
            return
        named = defaultdict(list)
        for job in finder.jobs if any(job.rule.after for job in finder.jobs) else ():
            for name in {job.id, job.rule.name}:
                named[f"\0{name}"].append(job)

        def needs(node: _Node) -> Sequence[_Node]:
            if isinstance(node, str):
                return makers.get(node) or named.get(node, ())
            after = [f"\0{name}" for name in node.rule.after]
            became = grown[1:] if grown and node is grown[0] else ()
            return [*node.parents, *reading.get(node, ()), *after, *became]

        circle_of: dict[_Node, int] = circles(makers, needs)
        shared: dict[tuple[str, bool], FolderInput] = {}
        for job, folders in reading.items():
            for folder in filter(makers.get, folders):
                key = folder, circle_of.get(job) == circle_of[folder]
                if key not in shared:
                    first = (m for m in makers[folder] if circle_of[m] != circle_of.get(job))
                    shared[key] = self._folder_input(contents[folder], dict.fromkeys(first))
                self._add(job, folder, shared[key])

    def link_growth(self, job: Job, successor: Job, members: Container[Job]) -> None:
        """Link a provisional job that has become `successor`, and the jobs that it has brought."""
        finder = self._finder
        if finder.source_folders:
            self.find_makers()
            new = [one for one in finder.jobs if one not in members and one not in self.by_reader]
            self.link([successor, *new], (job, successor))
            self.check_missing([successor])
            if successor in self.by_reader:
                self.by_reader[job] = self.by_reader.pop(successor)

    def lasting_outputs_in(self, folder: str) -> list[str]:
        known = self._finder.known
        return [
            path
            for path in self._contents(folder).values()
            if (job := known[path]) and not mark_of(job, path) & (TEMP | PIPE)
        ]

    def check_missing(self, jobs: Iterable[Job]) -> None:
        """Refuse a folder that is not there, if it has turned out that no job writes in it."""
        missing = {path: end for path, end in self._finder.source_folders.items() if end}
        for job in jobs if missing else ():
            for path in missing.keys() & job.inputs:
                if not ((found := self.by_reader.get(job, {}).get(path)) and found.makers):
                    missing[path].needed_by = job
                    raise missing[path].error("")

    def read_unawares(self, late: Sequence[Job]) -> set[str]:
        """Outputs of jobs that were found in mid-run, in folders that other jobs were to read."""
        if not self._places:
            return set()
        files = (path for job in late for path in job.outputs if not mark_of(job, path) & PIPE)
        outputs = _Outputs(self._finder, files)
        return {
            output
            for folder in {folder for folders in self.by_reader.values() for folder in folders}
            for _, output in outputs.within(self._places[folder])
        }

    def _survey(self, folder: str) -> None:
        finder, names = self._finder, self._finder.names.files
        places = self._places[folder] = {folder: names.absolute(names.real_folder(folder))}
        linked = self._linked[folder] = {}
        for link in names.links_in(folder):
            if finder.maker_behind(link):
                linked[link] = finder.aliases[link]
            elif further := names.further(link):
                places[link] = names.absolute(further[-1])

    def _contents(self, folder: str) -> dict[str, str]:
        """The outputs in a folder, by the names that they have there."""
        jobs = self._finder.jobs
        self._outputs.add(path for job in jobs[self._indexed :] for path in job.outputs)
        self._indexed = len(jobs)
        return dict(self._outputs.within(self._places[folder])) | self._linked[folder]

    def _makers(self, folder: str, contents: Mapping[str, str]) -> list[Job]:
        """The jobs that write in a folder, and the provisional ones that may bring such jobs."""
        makers = dict.fromkeys(map(self._finder.known.get, contents.values()))
        unknown = self._provisional if self._provisional and self._may_grow(folder) else ()
        return list(filter(None, makers | dict.fromkeys(j for j in unknown if j.provisional)))

    def _may_grow(self, folder: str) -> bool:
        """Whether a rule with wildcards can have outputs in it."""
        return any(
            f"{one}/".startswith(f"{place}/") or f"{place}/".startswith(f"{one}/")
            for place in self._places[folder].values()
            for one in self._rule_folders
        )

    def _folder_input(self, contents: Mapping[str, str], makers: Collection[Job]) -> FolderInput:
        known, outputs = self._finder.known, {}
        for name, path in contents.items():
            if (maker := known[path]) and maker in makers and not mark_of(maker, path) & PIPE:
                holders = (one for one in maker.outputs if path.startswith(one + "/"))
                outputs[name] = path if path in maker.outputs else next(holders)
        return FolderInput(tuple(makers), outputs, frozenset(contents.keys() - outputs.keys()))

    def _add(self, job: Job, folder: str, found: FolderInput) -> None:
        self.by_reader.setdefault(job, {})[folder] = found
        job.parents = tuple(dict.fromkeys(job.parents + found.makers))
        self._links += len(found.makers)
        if self._links > MOST_LINKS:
            raise JobyardError(
                f"the jobs that read the folder '{folder}' have over {MOST_LINKS:,} dependencies "
                "on the jobs that write in it",
                "Give them the files that they read as their input.",
                job.rule.place_of(job),
            )

    @cached_property
    def _provisional(self) -> list[Job]:
        return [job for job in self._finder.jobs if job.provisional]

    @cached_property
    def _rule_folders(self) -> set[str]:
        names = self._finder.names.files
        folders = (folder for rule in self._rules for folder in rule.output_folders)
        return {names.absolute(names.real_folder(folder)) for folder in folders}

    @cached_property
    def _defaults(self) -> _Outputs:
        return _Outputs(self._finder, self._default_outputs())


class _Outputs:
    """Outputs in the order of their real names, so that those of one folder lie together."""

    def __init__(self, finder: Finder, paths: Iterable[str] = ()) -> None:
        self._finder = finder
        self._sorted: list[tuple[str, str]] = []
        self.add(paths)

    def add(self, paths: Iterable[str]) -> None:
        names: Names = self._finder.names.files
        if new := [(names.absolute(names.entry(path)), path) for path in paths]:
            self._sorted = sorted(self._sorted + new)

    def within(self, places: Mapping[str, str]) -> Iterator[tuple[str, str]]:
        """For each output in one of these folders: its name there, and its own."""
        for folder, real in places.items():
            start = real.rstrip("/") + "/"
            first = bisect_left(self._sorted, (start,))
            for entry, path in self._sorted[first : bisect_left(self._sorted, (start[:-1] + "0",))]:
                yield join(folder, entry[len(start) :]), path
