"""Bring the records into line with a plan."""

from __future__ import annotations

from collections.abc import Sequence

from jobyard.control.books import Books
from jobyard.control.planning import Plan
from jobyard.model.job import Job
from jobyard.model.records import IN_FLIGHT, State


def record_plan(plan: Plan, books: Books) -> None:
    jobs = plan.graph.jobs
    unplanned = {name for name, record in books.records.items() if record.planned}
    record_jobs(jobs, plan, books)
    for name in unplanned.difference([job.id for job in jobs] if unplanned else ()):
        record = books.records[name]
        record.planned = record.state in IN_FLIGHT
        books.store.jobs[record.row] = record


def record_jobs(jobs: Sequence[Job], plan: Plan, books: Books, growing: Job | None = None) -> None:
    """The scheduler has the `growing` job already, and will check it again."""
    pending, inventory = plan.assessment.pending, plan.inventory
    memos = plan.growth.memos if plan.growth else {}
    for job in jobs:
        record = books.record_for(job.id, job.rule.name)
        if not record.planned or job in inventory.unsaved:
            record.planned, record.result = True, inventory.unsaved.get(job, record.result)
            books.store.jobs[record.row] = record
        if job.parents or record.parents:
            rows = tuple([books.record_for(one.id, one.rule.name).row for one in job.parents])
            if rows != record.parents:
                record.parents, books.store.jobs[record.row] = rows, record
        if job in memos and memos[job] != record.memos:
            record.memos, books.store.jobs[record.row] = dict(memos[job]), record
        if record.state is not State.DONE and job not in pending and job is not growing:
            books.scheduler.concede(books.task_for(record))
    inventory.unsaved.clear()
