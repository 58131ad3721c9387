"""`--until`: narrow a run to some of its jobs, and what those need."""

from __future__ import annotations

from collections.abc import Callable

from msgspec import structs

from jobyard.cli import console
from jobyard.cli.naming import among, known_graph
from jobyard.formats.load import load
from jobyard.model.errors import abridge
from jobyard.model.job import Blueprint, Job
from jobyard.model.records import Source
from jobyard.plan.graph import Graph
from jobyard.queries.view import StateView


def run_until(
    words: tuple[str, ...],
    source: Source,
    blueprint: Blueprint,
    run: Callable[[Blueprint], int],
    is_single: bool,
) -> int:
    """Run the narrowed workflow, and return the exit status.

    If its jobs are not all known until others have run, those run first, in a run of their own.
    With `is_single` there can be no second run.
    """
    done: set[str] = set()
    while True:
        with StateView.open() as view:
            graph = known_graph(view, blueprint, source.targets)
        deciders = [job for job in _deciders(words, graph, blueprint) if job.id not in done]
        if deciders:
            names = abridge(job.id for job in deciders)
            rest = "Run this again when that is done." if is_single else "That runs first."
            console.warn(f"The jobs of --until depend on what {names} decides. {rest}")
        jobs = among(graph, words, strict=not deciders) + deciders
        status = run(_narrowed(blueprint, source, graph, jobs))
        if status or is_single or not deciders:
            return status
        done.update(job.id for job in deciders)
        blueprint = load(source)


def _narrowed(blueprint: Blueprint, source: Source, graph: Graph, jobs: list[Job]) -> Blueprint:
    """The workflow with these jobs as its targets. It gains those that no rule of it would give."""
    known = {job.id for job in blueprint.jobs}.union(graph.builds)
    late = (job for job in graph.jobs if not job.wildcards and job.id not in known)
    return structs.replace(
        blueprint,
        jobs=[*blueprint.jobs, *(structs.replace(job, parents=(), after=()) for job in late)],
        until=tuple(dict.fromkeys(job.id for job in jobs)),
        made_for=source.targets,
    )


def _deciders(words: tuple[str, ...], graph: Graph, blueprint: Blueprint) -> list[Job]:
    """The jobs whose results may bring in more of those that the words name."""
    if not graph.resolver:
        return []
    early = graph.resolver.afresh()
    if not (late := [word for word in words if not among(early, [word], strict=False)]):
        return []
    among(graph, [word for word in late if not _may_come_later(word, blueprint)])  # a slip?
    return list({one: None for job in graph.jobs if job.provisional for one in job.awaited})


def _may_come_later(word: str, blueprint: Blueprint) -> bool:
    if not word.isidentifier() or not blueprint.rules:
        return True
    return any(rule.name == word for rule in blueprint.rules)
