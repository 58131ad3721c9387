"""`jobyard why`."""

from __future__ import annotations

from collections.abc import Collection

import click

from jobyard.cli import console, sources
from jobyard.cli.common import complete_jobs, folder_option, json_option
from jobyard.cli.launch import without_collection
from jobyard.control.claims import is_alias
from jobyard.control.planning import Plan
from jobyard.model.errors import JobyardError, abridge
from jobyard.model.files import normal_path
from jobyard.model.fingerprint import UNSEEN_SOURCE, real_names
from jobyard.model.job import Blueprint, Job
from jobyard.model.records import JobRecord, Source
from jobyard.plan.choosing import choose, choose_records
from jobyard.plan.resolve import resolve
from jobyard.queries.explain import Explainer, Explanation, explain_stored
from jobyard.queries.one_job import explain_alone
from jobyard.queries.provenance import Tracer
from jobyard.queries.view import StateView
from jobyard.system.observe import exists


@click.command()
@click.argument("name", metavar="JOB|FILE", shell_complete=complete_jobs)
@folder_option
@sources.config_options
@json_option
def why(name: str, settings: tuple[str, ...], config_files: tuple[str, ...], as_json: bool) -> None:
    """Say why a job will run, or what it waits for.

    The workflow is loaded as the job's run loaded it.
    """
    with without_collection(), StateView.open() as view:
        explanations, readers = list[Explanation](), list[str]()
        for run, records in _by_run(name, view).items():
            if run is None:
                explanations += explain_stored(view, records)
                continue
            view.run = view.runs.all.get(run)
            source, blueprint = sources.from_last_run(view.run, settings, config_files)
            found, readers = _explain(name, source, blueprint, view)
            ids = {record.id for record in records}
            explanations += (one for one in found if one.id in ids or not ids)
        maker = None if explanations else Tracer(view.store).last_maker(name)
    if as_json:
        console.print_json({"jobs": explanations, "read_by": readers})
    elif explanations:
        console.say("\n".join(map(_in_words, explanations)))
    else:
        console.say(f"{name} {_origin(maker)}. It is read by {abridge(readers) or 'no job'}.")


def _origin(maker: tuple[str, int | None] | None) -> str:
    if not maker:
        return "is a source: no job makes it"
    job, run = maker
    when = f", from run {run}" if run else ""
    return f"is an output of {job}{when}. With this workflow and configuration, no job makes it"


def _by_run(name: str, view: StateView) -> dict[int | None, list[JobRecord]]:
    """Sort the jobs that a name means by the run whose workflow has them; None if none has.

    With no records, it is for the latest workflow to say what the name means.
    """
    found: dict[int | None, list[JobRecord]] = {}
    if view.runs.has_clients:
        try:
            records = choose_records([name], view.records(), view.open_attempts())
        except JobyardError:
            if not view.run:
                raise
            records = []
        for record in records:
            run = view.runs.of(record.run)
            is_loadable = run and run.source.file and not run.is_durable and not is_alias(record.id)
            found.setdefault(run.number if run and is_loadable else None, []).append(record)
    latest = view.run.number if view.run else 0
    return found if found.keys() - {latest} else {latest: []}


def _explain(
    name: str, source: Source, blueprint: Blueprint, view: StateView
) -> tuple[list[Explanation], list[str]]:
    """Explain the jobs that a name means in one workflow; or, for a source, list its readers."""
    if alone := explain_alone(name, blueprint, view):
        return [alone], []
    plan, jobs = _find(name, blueprint, view, view.plan(resolve(blueprint, source.targets)))
    if jobs:
        return Explainer(view, plan).explain_all(jobs), []
    return [], [job.id for job in plan.graph.jobs if _reads(job, normal_path(name))]


def _files_of(job: Job) -> Collection[str]:
    return job.real_outputs or [normal_path(path) for path in job.rule.traces]


def _reads(job: Job, path: str) -> bool:
    unseen = real_names(UNSEEN_SOURCE, job.rule.conditions(job)) if job.rule.defers else ()
    return path in job.inputs or path in unseen or path == normal_path(job.rule.place.split(":")[0])


def _in_words(one: Explanation) -> str:
    details = ({"now": one.wait} if one.wait else {}) | one.resources
    return f"{one.id}: {one.reason}" + "".join(f"\n  {k}: {text}" for k, text in details.items())


def _find(name: str, blueprint: Blueprint, view: StateView, plan: Plan) -> tuple[Plan, list[Job]]:
    """Find what a name means. Outside the latest run's targets, it gets a graph of its own."""

    def among(plan: Plan) -> list[Job]:
        jobs = dict.fromkeys([*plan.graph.jobs, *plan.questions.open])  # some cannot be run
        try:
            return choose([name], jobs, lambda j: (j.id, j.rule.name), _files_of)
        except JobyardError:
            if maker := plan.graph.producers.get(normal_path(name)):  # of the folder that it is in
                return [maker]
            raise

    try:
        return plan, among(plan)
    except JobyardError as unknown:
        try:
            own = resolve(blueprint, [name])
        except JobyardError as error:
            raise (error if error.place else unknown) from None
    if not own.jobs and exists(normal_path(name)):
        return plan, []
    return (plan := view.plan(own)), among(plan)
