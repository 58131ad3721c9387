"""What a fingerprint holds of the outputs that a job names and does not declare.

A run's targets decide which of their jobs are in the graph, and must not decide what is stale. So
a digest is only compared with one of the same outputs. Where a result has none, it is stale if an
output was made after it.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence

from jobyard.model.fingerprint import NAMED, UNDECIDED, Fingerprint, word_of
from jobyard.model.job import Job
from jobyard.model.records import Result
from jobyard.model.references import OwnFiles, is_pattern
from jobyard.plan.graph import Graph, parents_first
from jobyard.plan.results import OtherResults
from jobyard.system.digests import hash_listing


class NamedDigests:
    def __init__(
        self, graph: Graph, others: OtherResults, result_of: Callable[[Job], Result | None]
    ) -> None:
        self._graph = graph
        self._others = others
        self._result_of = result_of
        self._made: dict[Job, tuple[Result, dict[str, str]]] = {}  # a job may have many outputs

    def digests(self, job: Job, own: OwnFiles, undecided: Container[Job]) -> dict[str, str]:
        """Give a digest for each path or pattern.

        An output counts as its job made it, since others may write in it, as in a database.
        """
        digests = {}
        for name, word, paths in self._named_by(job):
            if any(self._graph.producers[path] in undecided for path in paths):
                digests[name] = UNDECIDED
            elif found := {path: digest for path in paths if (digest := self._as_made(path))}:
                if self._graph.is_whole:  # otherwise, these may be the outputs of later jobs
                    found |= own.made_elsewhere.get(word, {})
                digests[name] = found.get(word) or hash_listing("", found)
        return digests

    def change_since(self, job: Job, new: Fingerprint, result: Result) -> str:
        """Name a changed output of which only one of the two fingerprints has a digest."""
        old, now = result.fingerprint.own_files, new.own_files or {}
        if old is None:  # an upgrade reruns nothing
            return ""
        for name, word, paths in self._named_by(job) if result.token else ():
            is_new = name not in old and now.get(name, UNDECIDED) != UNDECIDED
            if is_new and any(self._is_made_since(path, result.token) for path in paths):
                return f"{NAMED}{word} changed"
        for name, digest in old.items():
            if name not in now and (path := word_of(name)):
                states = (s for one in self._others.of_path(path) for s in one.result.outputs)
                if (
                    found := {s.contents for s in states if s.path == path}
                ) and digest not in found:
                    return f"{name} changed"
        return ""

    def _named_by(self, job: Job) -> Iterator[tuple[str, str, Sequence[str]]]:
        """Each word that counts, with its name in a fingerprint and with its outputs."""
        for word, paths in self._graph.named.get(job, {}).items():
            if job.rule.ancient:
                paths = tuple(path for path in paths if path not in job.rule.ancient)
            name = NAMED + word
            if is_pattern(word) and not self._graph.is_whole:
                name += "\n" + hash_listing("", dict.fromkeys(paths, ""))
            if paths:
                yield name, word, paths

    def _is_made_since(self, path: str, token: int) -> bool:
        """Whether an output is from a later attempt, and not by a job that may need that one."""
        maker = self._graph.producers[path]
        if not (result := self._result_of(maker)) or result.token <= token:
            return False
        return not self._graph.resolver or not any(
            job.provisional for job in parents_first([maker])
        )

    def _as_made(self, path: str) -> str | None:
        maker = self._graph.producers[path]
        if not (result := self._result_of(maker)):
            return None
        if maker not in self._made or self._made[maker][0] is not result:
            self._made[maker] = result, {state.path: state.contents for state in result.outputs}
        return self._made[maker][1].get(path)
