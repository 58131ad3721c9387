"""Plan a sweep of N HTCondor machines, each its own resource, and report it in every format.

The pool and the jobs' endings are made up. All else is what `jobyard exercise` does.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time

from jobyard.backends.base import Node
from jobyard.cli import exercise_report
from jobyard.cli.launch import without_collection
from jobyard.exercise import history, sampling
from jobyard.exercise.pool import PoolSnapshot
from jobyard.exercise.records import SweepRequest
from jobyard.exercise.sweep import Sweep, SweepSettings, plan_sweep
from jobyard.exercise.tests import find_tests
from jobyard.model.job import Blueprint, Job
from jobyard.model.order import Executable, Order
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import Attempt, JobRecord, State
from jobyard.model.tables import Table
from jobyard.plan.resolve import resolve
from jobyard.queries.view import StateView
from jobyard.sites.settings import SiteSettings


def main(machines: int) -> None:
    nodes = [Node(f"m{n}.example", "Unclaimed", True, 8) for n in range(machines)]
    settings = SweepSettings(SiteSettings("htcondor", Table()))
    request = SweepRequest("htcondor", {}, find_tests((), None), "", "1")
    pool = PoolSnapshot(sampling.resources_of(nodes, "", "GLIDEIN_ResourceName"))
    sweep = Sweep.begin("working", plan_sweep(request, pool, "working", settings), settings)
    jobs = [job for probe in sweep.probes for job in probe.jobs]
    with contextlib.chdir(sweep.folder), StateView.open() as view:
        assert len(view.plan(resolve(Blueprint(jobs=jobs, default_jobs=jobs))).assessment.pending)
    endings = [_ending(row, job) for row, job in enumerate(jobs)]
    records = {record.id: record for record, _ in endings}
    attempts = {record.id: attempt for record, attempt in endings}
    report = history.report_on(sweep.judge(records, attempts, {}), "working")
    for form in "table", "json", "junit", "prometheus":
        exercise_report.show(report, form)


def _ending(row: int, job: Job) -> tuple[JobRecord, Attempt]:
    """One in a hundred fails. So does every transfer, as no file has come back."""
    fails = row % 100 == 1
    outcome = Outcome(Cause.EXIT_CODE if fails else Cause.SUCCESS, int(fails), wall=0.5)
    order = Order(row, job.id, job.rule.name, 1, Executable(job.details), job.rule.resources)
    state = State.FAILED if fails else State.DONE
    record = JobRecord(row, job.id, job.rule.name, state, reason=str(outcome))
    return record, Attempt(order, "simulated/0", 1, time.time(), outcome=outcome)


if __name__ == "__main__":
    os.environ["XDG_STATE_HOME"] = os.path.abspath("state")  # made-up nodes stay out of the user's
    with without_collection():
        main(int(sys.argv[1]))
