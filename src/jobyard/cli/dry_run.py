"""Show what a run would do, changing nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from msgspec import Struct

from jobyard.cli import console
from jobyard.control import planning
from jobyard.control.disk import check_disk
from jobyard.control.group_fit import check_fit
from jobyard.control.options import Options
from jobyard.control.planning import Plan
from jobyard.control.tracker import AttemptTracker
from jobyard.model.errors import abridge, count
from jobyard.model.job import Job, Rule, Setting
from jobyard.model.provenance import Origin
from jobyard.model.records import IN_FLIGHT, State
from jobyard.plan.graph import Graph
from jobyard.plan.temporary_files import TemporaryFiles
from jobyard.queries.view import StateView


class PlannedJob(Struct, gc=False):
    id: str
    rule: str
    reason: str
    certain: bool  # false if it depends on what other jobs turn out to make
    command: str
    provisional: bool = False  # its inputs, its command and the jobs before it are not yet known
    cached: bool = False  # its outputs will come from the cache


def dry_run(graph: Graph, options: Options, *, quiet: bool, as_json: bool) -> dict[str, int]:
    """Print the plan, and return the number of jobs in each state. It fails as a run would."""
    with StateView.open() as view:
        report = (lambda _: None) if quiet else console.warn
        plan = view.plan(graph, options.force, options.answer, report)
        planning.check_plan(plan, options)
        check_fit(plan, options)
        disk = check_disk(plan, view.tracker, options)
        for text in (*view.notices, *planning.notices_of(plan), *(disk.notices() if disk else ())):
            console.warn(text)
        pending = plan.assessment.pending
        temporary = TemporaryFiles(graph, plan.inventory, view.tracker.records)
        for text in temporary.notices(graph.jobs, pending):
            console.warn(text)
        standby = plan.assessment.on_standby(graph, plan.inventory)
        listed = len(pending) + len(standby)
        counts = {State.WAITING.value: listed, State.DONE.value: len(graph.jobs) - listed}
        hits = _hits(plan, options, view.tracker)
        steps = _steps(plan, standby, view.tracker, hits)
        questions = list(plan.questions.open.values())
        if as_json:
            console.print_json({"counts": counts, "jobs": list(steps), "questions": questions})
        elif questions and not quiet:
            console.say(
                "\n".join([f"{one.job}: keep or remake? {one.detail}" for one in questions])
            )
        planning.check_answered(plan)
        if as_json:
            return counts
        while batch := list(islice(steps, 2000)):  # even if quiet, as a command may be at fault
            if not quiet:
                console.say("\n".join([_describe(step) for step in batch]))
    if not pending:
        console.say(console.nothing_to_do(len(graph.jobs)))
        return counts
    by_rule = Counter([job.rule.name for job in chain(pending, standby)])
    if not quiet:
        console.say()
    if len(by_rule) < min(listed, 50):
        console.print_table(("rule", "jobs"), ((r, f"{n:,}") for r, n in by_rule.items()), " r")
        console.say()
    certain = sum(map(bool, pending.values()))
    others = ("more may follow", listed - certain), ("up to date", counts["done"])
    rest = console.describe_counts(others)
    console.say(f"Would run {count(certain, 'job')}{f'; {rest}' * bool(rest)}.")
    if hits:
        console.say(
            f"The cache has the outputs of {len(hits):,} of them: {abridge(j.id for j in hits)}."
        )
    if deciders := {one.id: None for job in pending if job.provisional for one in job.awaited}:
        console.say(f"Further jobs are not known until {abridge(deciders)} has run.")
    return counts


def _hits(plan: Plan, options: Options, attempts: AttemptTracker) -> dict[Job, Origin]:
    if not options.cache.location or options.submit_all:
        return {}
    from jobyard.control.cache import CacheLookup

    return CacheLookup(options.cache, plan, console.warn).foresee_hits(attempts.records)


def _steps(
    plan: Plan, standby: dict[Job, str], attempts: AttemptTracker, hits: dict[Job, Origin]
) -> Iterator[PlannedJob]:
    assessment, records = plan.assessment, attempts.records
    settings: dict[Rule, Setting] = {}
    for job in plan.graph.jobs:
        if (reason := assessment.pending.get(job)) is None and job not in standby:
            continue
        rule = job.rule
        if rule.resources_vary or (setting := settings.get(rule)) is None:
            resources = planning.foreseen_resources(plan, job)
            setting = settings[rule] = Setting(resources, 1, "CHECKPOINT", "SCRATCH")
        if job.provisional:
            yield PlannedJob(job.id, rule.name, assessment.reason(job), bool(reason), "", True)
            continue
        text = reason or standby.get(job) or assessment.reason(job)
        if records and (record := records.get(job.id)):
            if record.state in IN_FLIGHT:
                text = f"it is {record.state} already"
            elif record.state is State.HELD:
                text += f", but it is held ({record.reason})"
        if origin := hits.get(job):
            text += f"; the cache has its outputs, from {origin.project}"
        command = rule.gist(job, setting) or rule.command(job, setting)
        yield PlannedJob(job.id, rule.name, text, bool(reason), command, cached=bool(origin))


def _describe(step: PlannedJob) -> str:
    if step.provisional:
        return f"{step.id}: {step.reason}"
    return f"{step.id}: {step.reason}\n    " + step.command.replace("\n", "\n    ")
