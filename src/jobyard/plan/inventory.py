"""What is known of the files that jobs read, and the fingerprints that follow from it."""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Final

from msgspec import structs

from jobyard.model.files import DIRECTORY, TEMP, FileState, folders_above, is_url
from jobyard.model.fingerprint import UNDECIDED, Fingerprint
from jobyard.model.job import Job
from jobyard.model.records import JobRecord, Result
from jobyard.model.software import IMAGE
from jobyard.plan.graph import FolderInput, Graph, mark_of
from jobyard.plan.named_digests import NamedDigests
from jobyard.plan.references.finder import Knowledge, OwnFileFinder
from jobyard.plan.results import OtherResults
from jobyard.system.digests import LARGE, hash_listing
from jobyard.system.former_digests import carried_over, is_former
from jobyard.system.fresh import View
from jobyard.system.hasher import Hasher
from jobyard.system.observe import catalogue, measure, observe, walk

NEVER_SEEN: Final = "never seen"  # in place of a digest
_MISSING: Final = "missing"
# A file can change again within one tick of the file system's clock, and keep its stamp.
SETTLING_NS: Final = 2_000_000_000


def never_seen(path: str, mtime: int) -> FileState:
    """The state of a temporary output that was gone before Jobyard knew of it."""
    return FileState(path, NEVER_SEEN, 0, mtime, 0, 0)


def view_of(jobs: Sequence[Job], made: Container[str]) -> View | None:
    """A fresh view of these jobs' files, or None where there is no cache to look past.

    People rewrite sources in place, so each is opened. Outputs are only if they are few.
    """
    if not (view := View()).may_be_stale:
        return None
    view.prefetch((path for job in jobs for path in job.inputs if path not in made), opens=True)
    view.prefetch(path for job in jobs for path in (*job.outputs, *job.rule.traces))
    return view


def recipe_of(job: Job) -> tuple[str, dict[str, str], dict[str, str]]:
    """The code, parameters and conditions of a job's fingerprint, for which no file is read."""
    code, params = job.rule.recipe(job)
    conditions = job.rule.conditions(job)
    if (software := job.rule.software) and software.described.keys().isdisjoint(conditions):
        params = params | software.described
    return code, params, conditions


class Inventory:
    def __init__(
        self,
        graph: Graph,
        records: Mapping[str, JobRecord],
        sources: dict[str, FileState],
        save_source: Callable[[FileState], None],
        is_stored: Callable[[str], bool],
        hasher: Hasher,
        ordered: Sequence[Fingerprint],
        others: OtherResults,
        knowledge: Knowledge,
    ) -> None:
        """Start from the stored states.

        `ordered` has the fingerprints of the attempts that are out.
        """
        self.hasher = hasher
        self.made: dict[str, FileState] = {}  # the outputs of jobs that have a result
        self.absent: set[str] = set()  # those of them that are temporary or cleaned, and gone
        self.unsaved: dict[Job, Result] = {}  # results that the records do not have yet
        self.uses_storage = False  # some output has stayed in a site's storage
        self.view: View | None = None  # while jobs are being assessed
        self._graph = graph
        self._readers: Counter[str] = Counter()  # with buffers, among the first `_counted` jobs
        self._counted = 0
        self.finder = OwnFileFinder(graph, others, self._source, knowledge)
        self._named = NamedDigests(graph, others, self.finder, self._result, self.made)
        self._producers = graph.producers
        self._records = records
        self._others = others
        self._sources = sources
        self._save_source = save_source
        self._is_stored = is_stored
        self._ordered = ordered
        self._recent: dict[str, FileState | None] = {}
        self._folders: dict[FolderInput, str] = {}  # as `_recent`, for `_digest_as_input`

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
        found = observe(path, known, self.view)
        if found or not known or not known.url:
            return found
        self.uses_storage = True
        return known if self._is_stored(known.url) else None

    @contextlib.contextmanager
    def fresh_view(self, jobs: Sequence[Job]) -> Iterator[None]:
        """Look past this machine's caches, and fetch the stamps of these jobs' files in one go."""
        self.view = view_of(jobs, self._producers)
        try:
            yield
        finally:
            self.view = None

    def hash_ahead(self, jobs: Iterable[Job], *, adopts: bool = False) -> None:
        """Hash side by side the large files that are about to be compared, or else adopted."""
        unread: list[FileState] = []
        for job in jobs:
            record = self._records.get(job.id)
            if not (result := record and record.result) and not adopts:
                continue
            if job.inputs:
                unread += self.unread_sources(job, but_for=self._producers)
            for known in result.outputs if result else ():
                if known.size >= LARGE:
                    unread += self._if_unread(known.path, known)
            for path in () if result else job.outputs:
                unread += self._if_unread(path, None)
        if unread:
            self.hasher.wait(self.hasher.start(unread))

    def unread_sources(self, job: Job, but_for: Container[str] = ()) -> list[FileState]:
        """The job's inputs that its fingerprint would take long to read."""
        unread = []
        for path in job.inputs:
            if path not in self.made and path not in but_for:
                state = self._source(path, reads_large=False)
                if state and state.is_unread:
                    unread.append(state)
        return unread

    def look_again(self) -> None:
        """Forget what was seen of the sources.

        Between two calls, each source is looked at once, however many jobs read it.
        """
        self._recent.clear()
        self._folders.clear()
        self.finder.look_again()

    def is_staged_by_several(self, path: str) -> bool:
        """Whether more than one job that has a buffer reads this input."""
        jobs = self._graph.jobs  # which may grow
        for job in jobs[self._counted :]:
            self._readers.update(set(job.inputs) if job.rule.buffer else ())
        self._counted = len(jobs)
        return self._readers[path] > 1

    def fingerprint(self, job: Job, undecided: Container[Job] = ()) -> Fingerprint:
        """Work out a job's fingerprint as it is now.

        What the `undecided` jobs make is left open.
        """
        made, aliases = self.made, self._graph.aliases
        inputs = {}
        for path in job.inputs:
            if undecided and self._producers.get(path) in undecided:
                inputs[path] = UNDECIDED
            elif state := made.get(aliases.get(path, path)) or self._source(path):
                inputs[path] = state.version if state.made_by else state.digest
            else:
                inputs[path] = self._deleted_with_folder(path, job)
        if job in self._graph.folders:
            inputs |= self._folder_digests(job, undecided)
        if job.rule.ancient:
            inputs |= dict.fromkeys(job.rule.ancient, "ancient")
        after = {}
        for parent in job.after:
            after[parent.id] = UNDECIDED if parent in undecided else self._version(parent)
        code, params, conditions = recipe_of(job)
        if (software := job.rule.software) and software.image_file:
            is_described = software.described.keys().isdisjoint(conditions)
            if is_described and (image := self._source(software.image_file, IMAGE)):
                params[IMAGE] = image.digest  # which may be a former one
        own = self.finder.look_up(job).files
        if own.variables and (read := self.finder.variable_conditions(job.rule, own.variables)):
            conditions = conditions | read
        digests = own.digests
        if job in self._graph.named:
            digests = digests | self._named.digests(job, undecided)
        if digests and job.rule.ancient:
            digests = {path: one for path, one in digests.items() if path not in job.rule.ancient}
        return Fingerprint(code, params, inputs, after, conditions, digests, own.programs)

    def change_since(self, job: Job, new: Fingerprint, result: Result) -> str:
        """Say why a job's result is stale, if it is known to be."""
        return new.change_since(result.fingerprint) or self._named.change_since(job, new, result)

    def state_of(self, path: str) -> FileState | None:
        """An input as fingerprints now take it."""
        return self.made.get(path) or self._source(path)

    def with_present_time(self, state: FileState) -> FileState:
        """Give an output that is a link the modification time of what it now leads to.

        That may have been made again with the same contents, and so without the link's job.
        """
        is_link = state.path in self.made and os.path.islink(state.path)
        found = measure(state.path, View()) if is_link else None
        return structs.replace(state, mtime=found[1]) if found else state

    def note_change(self, state: FileState) -> None:
        """Take in an input that has changed in the middle of a run."""
        (self.made if state.path in self.made else self._sources)[state.path] = state
        self._recent.pop(state.path, None)

    def size_and_time(self, path: str) -> tuple[int, int]:
        if state := self.made.get(path) or self._recent.get(path):
            return state.size, state.mtime
        return measure(path, self.view) or (0, 0)

    def input_size(self, job: Job) -> int:
        return sum([self.size_and_time(path)[0] for path in job.inputs])

    def with_folders_as_read(self, job: Job, old: Fingerprint) -> Fingerprint:
        """Bring a stored fingerprint into line, if it has a whole folder that has not changed.

        Until a job's own outputs are known to lie in a folder, they count as part of it.
        """
        folders = self._graph.folders[job]
        same = {
            folder: digest
            for folder, digest in self._folder_digests(job, ()).items()
            if old.inputs.get(folder, digest) != digest
            if (whole := self._source(folder)) and whole.digest == old.inputs[folder]
            if is_former(whole.digest) or self.absent.isdisjoint(folders[folder].outputs.values())
        }
        return structs.replace(old, inputs=old.inputs | same) if same else old

    def absent_producers(self, job: Job) -> dict[Job, str]:
        """The jobs that must run again before `job` can, each with the file that it needs."""
        found = {}
        if self.absent:
            graph = self._graph
            cleaned = (path for one in job.after for path in one.outputs if path in graph.cleaned)
            for path in *graph.outputs_read_by(job), *cleaned:
                if path in self.absent:
                    found[self._producers[path]] = path
        return found

    def _source(self, path: str, alias: str = "", *, reads_large: bool = True) -> FileState | None:
        """Get a source's state. `alias` is its name in fingerprints, if that is not its path."""
        if path not in self._recent:
            known, now = self._sources.get(path), time.time_ns()
            state = observe(path, known, self.view, reads_large=reads_large)
            if state and state.is_unread and not reads_large:
                return state
            if state and state is not known:
                if (stored := self._former_digests.get(alias or path)) and not is_url(path):
                    state = state if state.hash else carried_over(state, known, stored)
                self._sources[path] = state
                # A large file is hashed only once it has settled.
                if state.size >= LARGE or not 0 <= now - state.ctime < SETTLING_NS:
                    self._save_source(state)
            self._recent[path] = state
        return self._recent[path]

    @cached_property
    def _former_digests(self) -> Mapping[str, set[str]]:
        """The former digests that fingerprints hold.

        A source's own record may be missing, or newer.
        """
        found: dict[str, set[str]] = {}
        results = (record.result for record in self._records.values() if record.result)
        for fingerprint in (*(result.fingerprint for result in results), *self._ordered):
            for name, digest in (
                *fingerprint.inputs.items(),
                (IMAGE, fingerprint.params.get(IMAGE)),
            ):
                if digest and is_former(digest):
                    found.setdefault(name, set()).add(digest)
        return found

    def _if_unread(self, path: str, known: FileState | None) -> list[FileState]:
        state = None if is_url(path) else observe(path, known, self.view, reads_large=False)
        return [state] if state and state.is_unread else []

    def _folder_digests(self, job: Job, undecided: Container[Job]) -> dict[str, str]:
        """The digests of a job's folders, where they differ as its input from the disk's."""
        digests = {}
        for folder, found in self._graph.folders[job].items():
            if undecided and any(maker in undecided for maker in found.makers):
                digests[folder] = UNDECIDED
                continue
            if found not in self._folders:
                self._folders[found] = self._digest_as_input(folder, found)
            if self._folders[found]:
                digests[folder] = self._folders[found]
        return digests

    def _digest_as_input(self, folder: str, found: FolderInput) -> str:
        """A folder's digest with its deleted outputs, and without the ignored.

        Nothing if it has neither. A temporary folder in it counts as one file, since no record has
        the files that it held.
        """
        files = {
            name: state.contents
            for name, path in found.outputs.items()
            if (path in self.absent or self._is_temporary_folder(path))
            and (state := self.made.get(path))
        }
        if not files and not found.ignored:
            return ""
        hidden = found.ignored.union(files)
        for path, _ in walk(folder, self.view, follows=True):
            name = path.removeprefix("./")
            if hidden.isdisjoint((name, *folders_above(name))) and (state := self._source(name)):
                files[name] = state.contents
        start = "./" if folder == "." else ""
        return hash_listing(folder, {start + name: digest for name, digest in files.items()})

    def _is_temporary_folder(self, path: str) -> bool:
        return ~mark_of(self._producers[path], path) & (TEMP | DIRECTORY) == 0

    def _deleted_with_folder(self, path: str, job: Job) -> str:
        """The digest of a file in a deleted temporary folder.

        It is as it was, unless the folder has changed.
        """
        producer, own = self._producers.get(path), self._result(job)
        if producer and own and (source := self._result(producer)):
            deleted = self._graph.output_at(path) in self.absent
            if deleted and self._same_since(producer, source) <= own.token:
                return own.fingerprint.inputs.get(path, _MISSING)
        return _MISSING

    def _same_since(self, job: Job, result: Result) -> int:
        holder = self._others.taken.get(job) or self._records.get(job.id)
        version, token = (holder and holder.same_since) or ("", 0)
        return token if version == result.version else result.token

    def _version(self, job: Job) -> str:
        result = self._result(job)
        return result.version if result else _MISSING

    def _result(self, job: Job) -> Result | None:
        record = self._records.get(job.id)
        return self.unsaved.get(job) or (record.result if record else None)
