"""Show what a run would do, changing nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from msgspec import Struct

from jobyard.cli import console
from jobyard.control import planning
from jobyard.control.books import Books
from jobyard.control.options import Options
from jobyard.control.planning import Plan
from jobyard.control.queries.view import View
from jobyard.control.together import check_fit
from jobyard.model.errors import abridge, count
from jobyard.model.job import Job, Rule, Setting
from jobyard.model.records import IN_FLIGHT, State
from jobyard.plan.graph import Graph


class Step(Struct, gc=False):
    id: str
    rule: str
    reason: str
    certain: bool  # false if it depends on what other jobs turn out to make
    command: str
    provisional: bool = False  # its inputs, its command and the jobs before it are not yet known


def dry_run(graph: Graph, options: Options, *, quiet: bool, as_json: bool) -> dict[str, int]:
    with View.open() as view:
        plan = view.plan(graph, options.force)
        planning.check_plan(plan, options)
        check_fit(plan, options)
        disk = planning.check_disk(plan, view.books, options)
        for text in (*view.notices, *planning.notices_of(plan), *(disk.notices() if disk else ())):
            console.warn(text)
        pending = plan.assessment.pending
        standby = plan.assessment.on_standby(graph, plan.inventory)
        listed = len(pending) + len(standby)
        counts = {State.WAITING.value: listed, State.DONE.value: len(graph.jobs) - listed}
        steps = _steps(plan, standby, view.books)
        if as_json:
            console.print_json({"counts": counts, "jobs": list(steps)})
            return counts
        while not quiet and (batch := list(islice(steps, 2000))):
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
    if deciders := {one.id: None for job in pending if job.provisional for one in job.awaited}:
        console.say(f"Further jobs are not known until {abridge(deciders)} has run.")
    return counts


def _steps(plan: Plan, standby: dict[Job, str], books: Books) -> Iterator[Step]:
    assessment, records = plan.assessment, books.records
    settings: dict[Rule, Setting] = {}
    for job in plan.graph.jobs:
        if (reason := assessment.pending.get(job)) is None and job not in standby:
            continue
        rule = job.rule
        if rule.resources_vary or (setting := settings.get(rule)) is None:
            resources = planning.foreseen_resources(plan, job)
            setting = settings[rule] = Setting(resources, 1, "CHECKPOINT", "SCRATCH")
        if job.provisional:
            yield Step(job.id, rule.name, assessment.reason(job), bool(reason), "", True)
            continue
        text = reason or standby.get(job) or assessment.reason(job)
        if records and (record := records.get(job.id)):
            if record.state in IN_FLIGHT:
                text = f"it is {record.state} already"
            elif record.state is State.HELD:
                text += f", but it is held ({record.reason})"
        yield Step(
            job.id, rule.name, text, bool(reason), rule.gist(job) or rule.command(job, setting)
        )


def _describe(step: Step) -> str:
    if step.provisional:
        return f"{step.id}: {step.reason}"
    return f"{step.id}: {step.reason}\n    " + step.command.replace("\n", "\n    ")
