"""Make a job wait for the outputs of others that its command names without declaring them."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice

from jobyard.model.errors import JobyardError
from jobyard.model.files import DIRECTORY, PIPE, folders_above, normal_path
from jobyard.model.job import Job
from jobyard.model.references import References, Role, is_pattern
from jobyard.plan.graph import Graph, circles, mark_of
from jobyard.plan.prerequisites import MOST_LINKS
from jobyard.plan.references.probe import names_like
from jobyard.plan.references.shell import is_log
from jobyard.plan.references.walk import files_within

_Node = Job | str  # a job, or a word that names outputs


class NamedOutputs:
    """Fills in `Graph.named`, and gives those jobs their further parents.

    It brings no job into the graph. The output of one that is not there counts as a source does.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._latest: tuple[References, list[str]] = (), []  # most jobs of a rule name the same
        self._listings: dict[str, list[str]] = defaultdict(list)  # as folders will be when all ran
        self._listed: set[str] = set()
        self._indexed = 0  # how many of the graph's `producers` are in the listings
        self._links = 0
        self._declared: dict[Job, tuple[Job, ...]] = {}  # the parents that each had before
        self._provisional: set[Job] = set()  # those that a job may be waiting for by a name
        self._settled: set[Job] = set()  # behind no provisional job, so in no circle to come

    def link(self, jobs: Sequence[Job]) -> bool:
        """Link these jobs, which are new in the graph. False if none names another's output.

        A job cannot wait for itself, nor for those that wait for it. Their outputs do not count.
        """
        graph, outputs = self._graph, dict[str, frozenset[str]]()
        naming: dict[Job, list[str]] = {}
        for job in jobs if graph.producers else ():
            for word in () if job.provisional else self._words(job):
                if (found := outputs.get(word)) is None:
                    found = outputs[word] = frozenset(self._outputs_named_by(word))
                if found and word not in job.inputs and not _declares(job, found):
                    naming.setdefault(job, []).append(word)
        if not naming:
            return False

        def needs(node: _Node) -> Sequence[_Node]:
            if isinstance(node, str):
                return [graph.producers[path] for path in outputs[node]]
            return [*self._starts_after(node), *naming.get(node, ())]

        circle_of: dict[_Node, int] = circles(naming, needs)
        self._provisional.update(n for n in circle_of if isinstance(n, Job) and n.provisional)
        shared: dict[tuple[str, bool], tuple[str, ...]] = {}
        for job, words in naming.items():
            self._declared[job] = job.parents
            for word in words:
                key = word, circle_of[word] == circle_of[job]
                if key not in shared:
                    circle = circle_of[job]
                    first = (p for p in outputs[word] if circle_of[graph.producers[p]] != circle)
                    shared[key] = tuple(sorted(first))
                if shared[key]:
                    self._add(job, word, shared[key])
        return True

    def prepare_for_growth(self) -> None:
        """Note the jobs that growth cannot touch, so that no later search goes through them."""
        for job in self._graph.jobs:
            if not job.provisional and self._settled.issuperset(self._starts_after(job)):
                self._settled.add(job)

    def unlink(self, grown: Job) -> dict[Job, set[Job]]:
        """Stop jobs from waiting for one that has turned out to need them.

        Returns the parents that each has lost.
        """
        if grown not in self._provisional:
            return {}
        graph, circle_of = self._graph, circles([grown], self._starts_after)
        self._provisional.update(job for job in circle_of if job.provisional)
        circle = {job for job, number in circle_of.items() if number == circle_of[grown]}
        lost = {}
        for job in circle & graph.named.keys():
            before, job.parents = job.parents, self._declared[job]
            for word, paths in graph.named.pop(job).items():
                if first := tuple(path for path in paths if graph.producers[path] not in circle):
                    self._add(job, word, first)
            lost[job] = set(before).difference(job.parents)
        return lost

    def _starts_after(self, job: Job) -> Sequence[Job]:
        return () if job in self._settled else (*job.parents, *self._graph.pipelines.get(job, ()))

    def _words(self, job: Job) -> list[str]:
        if (references := job.rule.references(job)) != self._latest[0]:
            self._latest = references, list(dict.fromkeys(_paths_in(references)))
        return self._latest[1]

    def _outputs_named_by(self, word: str) -> Iterator[str]:
        """The outputs that a path or a pattern names, or in which it lies."""
        graph = self._graph
        paths = self._matches(word) if is_pattern(word) else (word, *folders_above(word))
        for output in map(graph.output_at, filter(graph.producers.__contains__, paths)):
            if not is_log(output) and not mark_of(graph.producers[output], output) & PIPE:
                yield output

    def _matches(self, pattern: str) -> Iterator[str]:
        """The output folders on a pattern's way, and what it matches once all jobs have run."""
        self._list_new_outputs()
        producers, (*folders, last) = self._graph.producers, pattern.split("/")
        places = [""]
        for part in folders:
            paths = self._below(places, part)
            yield from (p for p in paths if p in producers and mark_of(producers[p], p) & DIRECTORY)
            places = [path + "/" for path in paths]
        yield from self._below(places, last)

    def _below(self, places: Sequence[str], part: str) -> list[str]:
        if not is_pattern(part):
            return [place + part for place in places]
        return [one + name for one in places for name in names_like(self._listings[one], part)]

    def _list_new_outputs(self) -> None:
        producers, changed = self._graph.producers, set[str]()
        new = islice(producers, self._indexed, None) if self._indexed < len(producers) else ()
        for output in new:
            for path in output, *folders_above(output):
                if path not in self._listed:
                    self._listed.add(path)
                    folder, slash, name = path.rpartition("/")
                    self._listings[folder + slash].append(name)
                    changed.add(folder + slash)
        self._indexed = len(producers)
        for folder in changed:
            self._listings[folder].sort()

    def _add(self, job: Job, word: str, paths: tuple[str, ...]) -> None:
        named = self._graph.named.setdefault(job, {})
        named |= {word: paths} if is_pattern(word) else {path: (path,) for path in paths}
        makers = map(self._graph.producers.__getitem__, paths)
        job.parents = tuple(dict.fromkeys(chain(job.parents, makers)))
        self._links += len(paths)
        if self._links > MOST_LINKS:
            raise JobyardError(
                f"the jobs that name '{word}' have over {MOST_LINKS:,} dependencies on its makers",
                "Give them the files that they read as their input, in place of the pattern.",
                job.rule.place_of(job),
            )


def _declares(job: Job, paths: Collection[str]) -> bool:
    """Whether all of these are among a job's inputs and outputs."""
    if len(paths) > len(job.inputs) + len(job.outputs):
        return False
    return {*job.inputs, *job.outputs}.issuperset(paths)


def _paths_in(references: References) -> Iterator[str]:
    """The paths and patterns that a command may read or run, from the project's folder."""
    for one in references:
        if one.role in (Role.ARGUMENT, Role.SCRIPT) or (
            one.role is Role.COMMAND and "/" in one.word
        ):
            for word in one.word, *files_within(one.word):
                if "$" not in (path := os.path.join(one.folder, word)):
                    yield normal_path(os.path.normpath(path))
