"""What a fingerprint holds of the outputs that a job names and does not declare.

A run's targets decide which of their jobs are in the graph, and must not decide what is stale. So
a digest is only compared with one of the same outputs: a pattern's name in a fingerprint has a
second line, with the number of its lasting matches and a digest of their paths.
"""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Container, Iterator, Mapping, Sequence

from jobyard.model.files import DIRECTORY, TEMP, FileState
from jobyard.model.fingerprint import NAMED, UNDECIDED, Fingerprint, word_of
from jobyard.model.job import Job
from jobyard.model.records import Result
from jobyard.model.references import is_pattern
from jobyard.plan.graph import Graph, mark_of
from jobyard.plan.references.finder import OwnFileFinder
from jobyard.plan.results import OtherResults
from jobyard.system.digests import hash_listing


class NamedDigests:
    def __init__(
        self,
        graph: Graph,
        others: OtherResults,
        finder: OwnFileFinder,
        result_of: Callable[[Job], Result | None],
        present: Mapping[str, FileState],
    ) -> None:
        """`present` has the outputs as they are now, which may be edited."""
        self._graph = graph
        self._others = others
        self._finder = finder
        self._result_of = result_of
        self._present = present
        self._made: dict[Job, tuple[Result, dict[str, str]]] = {}  # a job may have many outputs

    def digests(self, job: Job, undecided: Container[Job]) -> dict[str, str]:
        """Give a digest for each path or pattern.

        An output counts as its job made it, since others may write in it, as in a database.
        """
        digests = {}
        for name, word, paths in self._named_by(job):
            if any(self._graph.producers[path] in undecided for path in paths):
                digests[name] = UNDECIDED
            elif found := {path: digest for path in paths if (digest := self._as_made(path))}:
                digests[name] = found.get(word) or hash_listing("", found)
        return digests

    def change_since(self, job: Job, new: Fingerprint, result: Result) -> str:
        """Name a changed output of which only one of the two fingerprints has a digest."""
        old, now = result.fingerprint.own_files, new.own_files or {}
        if old is None:  # an upgrade reruns nothing
            return ""
        for name, word, paths in self._named_by(job):
            is_new = name not in old and now.get(name, UNDECIDED) != UNDECIDED
            if is_new and any(self._is_newer(path, result) for path in paths):
                return f"{NAMED}{word} changed"
        for name, digest in old.items():
            if name not in now and (word := word_of(name)):
                if "\n" in name and self._has_lost_a_match(job, word, int(name.split()[-2])):
                    return f"{NAMED}{word} has lost a match"
                if self._is_remade_elsewhere(word, digest):
                    return f"{name} changed"
        return ""

    def _named_by(self, job: Job) -> Iterator[tuple[str, str, Sequence[str]]]:
        """Each word that counts, with its name in a fingerprint and with its outputs."""
        producers = self._graph.producers
        for word, paths in self._graph.named.get(job, {}).items():
            if job.rule.ancient:
                paths = tuple(path for path in paths if path not in job.rule.ancient)
            name = NAMED + word
            if is_pattern(word):
                lasting = sum(not mark_of(producers[p], p) & (TEMP | DIRECTORY) for p in paths)
                name += f"\n{lasting} {hash_listing('', dict.fromkeys(paths, ''))}"
            if paths:
                yield name, word, paths

    def _is_newer(self, path: str, reader: Result) -> bool:
        """Whether an output is no longer what a result read, which has no digest of it as such."""
        as_source = (reader.fingerprint.own_files or {}).get(path)
        if as_source and path in self._present and path not in self._finder.written:
            return as_source != self._present[path].contents
        maker = self._graph.producers[path]
        if not (result := self._result_of(maker)) or not 0 < reader.token < result.token:
            return False
        return not (self._graph.resolver and maker.provisional)  # it may need the reader

    def _has_lost_a_match(self, job: Job, pattern: str, had: int) -> bool:
        """Whether a pattern has fewer matches, in the graph and outside it, but still has some."""
        elsewhere = self._finder.look_up(job).files.made_elsewhere.get(pattern)
        here = self._graph.named.get(job, {}).get(pattern) or fnmatch.filter(job.inputs, pattern)
        return elsewhere is not None and 0 < len({*here, *elsewhere}) < had

    def _is_remade_elsewhere(self, path: str, digest: str) -> bool:
        states = (state for one in self._others.of_path(path) for state in one.result.outputs)
        found = {state.contents for state in states if state.path == path}
        return bool(found) and digest not in found

    def _as_made(self, path: str) -> str | None:
        maker = self._graph.producers[path]
        if not (result := self._result_of(maker)):
            return None
        if maker not in self._made or self._made[maker][0] is not result:
            self._made[maker] = result, {state.path: state.contents for state in result.outputs}
        return self._made[maker][1].get(path)
