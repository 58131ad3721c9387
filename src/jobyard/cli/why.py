"""`jobyard why`."""

from __future__ import annotations

import click

from jobyard.cli import console, sources
from jobyard.cli.common import complete_jobs, folder_option, json_option
from jobyard.cli.launch import without_collection
from jobyard.control.planning import Plan
from jobyard.control.queries.choosing import choose
from jobyard.control.queries.explain import Explainer
from jobyard.control.queries.view import View
from jobyard.model.errors import JobyardError, abridge
from jobyard.model.files import normal_path
from jobyard.model.job import Blueprint, Job
from jobyard.plan.graph import Graph
from jobyard.plan.resolve import resolve
from jobyard.worker.observe import exists


@click.command()
@click.argument("name", metavar="JOB|FILE", shell_complete=complete_jobs)
@folder_option
@sources.config_options
@json_option
def why(name: str, settings: tuple[str, ...], config_files: tuple[str, ...], as_json: bool) -> None:
    """Say why a job will run, or what it waits for.

    The workflow is loaded as the latest run loaded it.
    """
    with without_collection(), View.open() as view:
        source, blueprint = sources.from_last_run(view.run, settings, config_files)
        plan, jobs = _find(name, blueprint, view, view.plan(resolve(blueprint, source.targets)))
        explainer, graph = Explainer(view, plan), plan.graph
        explanations = [explainer.explain(job) for job in jobs]
    readers = [job.id for job in graph.jobs if not jobs and normal_path(name) in job.inputs]
    if as_json:
        console.print_json({"jobs": explanations, "read_by": readers})
    elif not jobs:
        console.say(
            f"{name} is a source: no job makes it. It is read by {abridge(readers) or 'no job'}."
        )
    for one in explanations if not as_json else ():
        console.say(f"{one.id}: {one.reason}" + f"\n  now: {one.wait}" * bool(one.wait))


def _find(name: str, blueprint: Blueprint, view: View, plan: Plan) -> tuple[Plan, list[Job]]:
    """Something outside the latest run's targets gets a graph of its own."""

    def among(graph: Graph) -> list[Job]:
        try:
            return choose([name], graph.jobs, lambda j: (j.id, j.rule.name), lambda j: j.outputs)
        except JobyardError:
            if maker := graph.producers.get(normal_path(name)):  # of the folder that it is in
                return [maker]
            raise

    try:
        return plan, among(plan.graph)
    except JobyardError as unknown:
        try:
            own = resolve(blueprint, [name])
        except JobyardError as error:
            raise (error if error.place else unknown) from None
    return (
        (plan, []) if not own.jobs and exists(normal_path(name)) else (view.plan(own), among(own))
    )
