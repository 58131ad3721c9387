"""Explain one job from its own part of the graph, so that the size of the rest does not count."""

from __future__ import annotations

import msgspec

from jobyard.control.tracker import AttemptTracker
from jobyard.model.errors import JobyardError
from jobyard.model.files import normal_path
from jobyard.model.job import Blueprint, Job
from jobyard.model.records import JobRecord
from jobyard.plan.resolve import resolve
from jobyard.queries.explain import Explainer, Explanation
from jobyard.queries.view import RecordWithoutResult, StateView
from jobyard.schedule.capacity import Capacity
from jobyard.schedule.scheduler import Scheduler
from jobyard.store.job_records import JobRecords


def explain_alone(name: str, blueprint: Blueprint, view: StateView) -> Explanation | None:
    """Explain the job with this id or output, by planning only it and the jobs that it needs.

    None if other jobs may bear on the answer, as readers do on the maker of a temporary file.
    """
    is_rule = any(rule.name == name and rule.wildcards for rule in blueprint.rules)
    if is_rule or "*" in name or "?" in name or not view.run or view.store.damage:
        return None
    try:
        graph = resolve(blueprint, [name])
    except JobyardError:
        return None
    if not graph.jobs or graph.resolver or graph.temporary or graph.requested or graph.folders:
        return None
    job = graph.jobs[-1]
    if name != job.id and normal_path(name) not in job.outputs:
        return None
    records = _with_ancestors(job, view)
    if len(records) != len(graph.jobs):
        return None
    if not all(_stands_alone(one, records.get(one.id)) for one in graph.jobs):
        return None
    some = JobRecords(view.store, records.values())
    tracker = AttemptTracker(view.store, some, Scheduler(Capacity()), print, read_only=True)
    tracker.open = {one.order.token: one for one in view.open_attempts().values()}
    plan = view.plan(graph, tracker=tracker)
    has_patterns = plan.inventory.finder.has_patterns
    if plan.questions.open or plan.assessment.edited or graph.builds or has_patterns:
        return None
    word = b'"rule":' + msgspec.json.encode(job.rule.name)
    peers = view.store.read("jobs", RecordWithoutResult, "WHERE instr(record, ?)", word)
    return Explainer(view, plan, tracker).explain_all([job], peers)[0]


def _with_ancestors(job: Job, view: StateView) -> dict[str, JobRecord]:
    """The records of a job of the latest run, and of all that it needed there."""
    store, word = view.store, b'"id":' + msgspec.json.encode(job.id)
    alike = store.read("jobs", JobRecord, "WHERE instr(record, ?)", word)
    new = [record for record in alike if record.id == job.id and record.planned]
    found: dict[int, JobRecord] = {}
    while new:
        found.update((record.row, record) for record in new)
        rows = {row for record in new for row in record.parents if row not in found}
        new = list(store.read_keys("jobs", JobRecord, rows))
    return {record.id: record for record in found.values()}


def _stands_alone(job: Job, record: JobRecord | None) -> bool:
    """Whether a job's own record, and its parents, decide what becomes of it."""
    if not record or job.rule.group or job.rule.coverage or job.rule.has_verdicts:
        return False
    return not record.result or (record.result.is_of(job.outputs) and not record.result.cleaned)
