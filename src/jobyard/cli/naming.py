"""Find the jobs that a word means, where the store alone cannot tell."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from jobyard.model.errors import JobyardError
from jobyard.model.job import Blueprint, Job
from jobyard.model.records import Source
from jobyard.plan.choosing import choose, choose_records
from jobyard.plan.graph import Graph
from jobyard.queries.view import StateView

T = TypeVar("T")


def taking_files(view: StateView, words: Sequence[str], pick: Callable[[Sequence[str]], T]) -> T:
    """Pick jobs by these words. If one is unknown, try again with each file as its job's id."""
    try:
        return pick(words)
    except JobyardError:
        ids = _as_ids(view, words)
        if ids == list(words):
            raise
    return pick(ids)


def _as_ids(view: StateView, words: Sequence[str]) -> list[str]:
    """Only the workflow knows the outputs of a job that has never started, so it may be loaded."""
    from jobyard.cli.sources import from_last_run

    records, running = view.records(), view.open_attempts()
    ids: dict[str, list[str]] = {}
    for word in words:
        with contextlib.suppress(JobyardError):
            ids[word] = [record.id for record in choose_records([word], records, running)]
    if unknown := [word for word in words if word not in ids]:
        with contextlib.suppress(JobyardError):
            source, blueprint = from_last_run(view.run, (), ())
            graph = known_graph(view, blueprint, source.targets)
            for word in unknown:
                ids[word] = [job.id for job in among(graph, [word], strict=False)]
    return [name for word in words for name in ids.get(word) or [word]]


def among(graph: Graph, words: Iterable[str], *, strict: bool = True) -> list[Job]:
    return choose(
        words,
        graph.jobs,
        lambda job: (job.id, job.rule.name),
        lambda j: j.real_outputs,
        strict=strict,
    )


def known_graph(view: StateView, blueprint: Blueprint, targets: tuple[str, ...]) -> Graph:
    """The graph of these targets, grown as far as the finished jobs allow."""
    from jobyard.plan.resolve import resolve

    graph = resolve(blueprint, targets)
    return view.plan(graph).graph if graph.resolver else graph


def find_jobs(
    view: StateView, source: Source, blueprint: Blueprint, word: str
) -> tuple[Graph, list[Job]]:
    """Find jobs in the run's graph, or else in a graph of their own."""
    try:
        return (graph := known_graph(view, blueprint, source.targets)), among(graph, [word])
    except JobyardError as unknown:
        try:
            return (graph := known_graph(view, blueprint, (word,))), among(graph, [word])
        except JobyardError as error:
            raise (error if error.place else unknown) from None
