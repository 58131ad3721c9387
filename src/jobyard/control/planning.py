"""Set a graph against the books: what must run, and whether it can."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct

from jobyard.control.books import Books
from jobyard.control.options import Options
from jobyard.control.queries.choosing import choose
from jobyard.model.errors import JobyardError, abridge, count
from jobyard.model.files import PROTECTED, FileState, folders_above, is_url
from jobyard.model.job import LOCAL, Job, Rule, Setting
from jobyard.model.records import State
from jobyard.model.resources import Resources
from jobyard.plan.graph import Graph
from jobyard.plan.growth import Growth
from jobyard.plan.inventory import Inventory
from jobyard.plan.staleness import Assessment, Assessor
from jobyard.schedule.capacity import Capacity
from jobyard.schedule.task import Task
from jobyard.worker import machine, outputs
from jobyard.worker.observe import forget_urls

if TYPE_CHECKING:
    from jobyard.control.disk import DiskPlan

FORCED = "it was forced"
_REMEDIES = {"cores": "-j", "memory": "--memory"}


class Plan(Struct):
    graph: Graph
    inventory: Inventory
    assessor: Assessor
    growth: Growth | None = None

    @property
    def assessment(self) -> Assessment:
        return self.assessor.found


def capacity_for(options: Options) -> Capacity:
    named = dict(options.resources)
    gpus = machine.gpus()
    if (wanted := named.pop("gpus", None)) is not None:
        gpus = gpus[:wanted] if len(gpus) >= wanted else tuple(map(str, range(wanted)))
    cores, memory = named.pop("cores", options.cores), named.pop("memory", options.memory)
    places = {name: site.common.max_queued for name, site in options.sites.items()}
    if options.on != LOCAL:  # this may be a login node, which others share
        cores = options.local_cores or 1
    return Capacity(cores or machine.cores(), memory or machine.memory(), gpus, named, places)


def make_plan(
    graph: Graph, books: Books, force: Collection[str] = (), *, may_adopt: bool, touch: bool = False
) -> Plan:
    """A graph with provisional jobs grows, as far as it can without running any."""
    given: dict[str, str] = {}

    def give_reasons(jobs: list[Job], *, strict: bool = False) -> None:
        """As each is found, since an adopted attempt may have ended by then."""
        for job in jobs if books.open else ():
            if (record := books.records.get(job.id)) and (attempt := books.open.get(record.token)):
                given[job.id] = attempt.order.reason or FORCED
        for job in choose(force, jobs, _names, lambda job: job.outputs, strict=strict):
            given.setdefault(job.id, FORCED)

    forget_urls()  # jobs may have ended since the graph was resolved
    give_reasons(graph.jobs, strict=not graph.resolver)
    sources = {state.path: state for state in books.store.read("sources", FileState)}
    inventory = Inventory(graph, books.records, sources, books.store.sources)
    inventory.is_stored = partial(_is_stored, inventory.listings)
    assessor = Assessor(
        graph, books.records, inventory, given=given, may_adopt=may_adopt, touch=touch
    )
    plan = Plan(graph, inventory, assessor)
    if graph.resolver:
        plan.growth = Growth(graph, books.records, inventory, give_reasons)
        graph.jobs = assessor.assess(plan.growth.walk(graph.jobs, assessor.found.pending))
        give_reasons(graph.jobs, strict=not any(job.provisional for job in graph.jobs))
    else:
        assessor.assess(graph.jobs)
    if not touch:
        add_builds(plan, books, assessor.found.pending)
    return plan


def add_builds(plan: Plan, books: Books, jobs: Iterable[Job]) -> list[Job]:
    """Have these jobs wait for any software that is not built. Returns the new jobs."""
    pending = plan.assessment.pending
    users = [job for job in jobs if job.rule.software and job in pending and not job.provisional]
    if not users:
        return []
    from jobyard.control.software import builds

    in_flight = {attempt.order.job for attempt in books.open.values()}
    return builds.add(plan.graph, pending, [job for job in users if job.id not in in_flight])


def _names(job: Job) -> tuple[str, str]:
    return job.id, job.rule.name


def _is_stored(listings: dict[str, set[str]], url: str) -> bool:
    from jobyard.storage.objects import root_of, stored_files

    if (root := root_of(url)) not in listings:
        listings[root] = stored_files(root)
    return url in listings[root]


def obsolete_attempts(plan: Plan, books: Books) -> list[tuple[Task, str]]:
    """Attempts of an earlier run that this one can neither adopt nor run beside."""
    if not books.open:
        return []
    pending, producers = plan.assessment.pending, plan.graph.producers
    jobs = {job.id: job for job in pending}
    flying = {attempt.order.job: token for token, attempt in books.open.items()}
    found = {}
    for attempt in books.open.values():
        order = attempt.order
        task = books.scheduler.tasks[order.job]
        assert order.fingerprint
        if task.record.intent is State.CANCELLED:
            reason = task.record.reason
        elif job := jobs.get(order.job):
            rerunning = (flying.get(parent.id) for parent in job.parents if parent in pending)
            if job.provisional or not all(token and token < order.token for token in rerunning):
                reason = "a job that it needs must run again"
            elif job.outputs != order.outputs:
                reason = "its outputs changed"
            else:
                reason = plan.inventory.fingerprint(job, pending).change_since(order.fingerprint)
        elif any(path in producers for path in order.outputs):
            reason = "another job now makes its outputs"
        elif any(
            producers.get(place) in pending
            for path in order.fingerprint.inputs
            for place in (path, *folders_above(path))
        ):
            reason = "its inputs must be made again"
        else:
            written = set(order.outputs)
            reads = any(not written.isdisjoint(job.inputs) for job in plan.graph.jobs)
            reason = "the workflow now takes its outputs for sources" if reads else ""
        if reason:
            found[task] = reason
            for mate in filter(None, map(books.open.get, order.mates)):  # they end as one
                piped = f"a pipe connects it to {order.job}, which is stopped"
                found.setdefault(books.scheduler.tasks[mate.order.job], piped)
    return list(found.items())


def check_plan(plan: Plan, options: Options) -> None:
    """Refuse, before anything starts, what could only fail later."""
    capacity, sites = capacity_for(options), options.sites
    checked: dict[Rule, object] = {}
    for job, reason in plan.assessment.pending.items():
        rule = job.rule
        if rule.marks and reason and (problem := protection_problem(job)):
            remedy = "To let it be replaced, make it writable (chmod u+w) or move it away."
            raise JobyardError(f"{job.id} must run ({reason}), but {problem}", remedy, rule.place)
        if job.provisional:
            continue
        if rule in checked and not rule.resources_vary and not rule.inputs_vary:
            continue
        resources = foreseen_resources(plan, job)
        if rule not in checked or rule.inputs_vary:
            rule.command(job, Setting(resources))
        if rule not in checked:
            rule.call(job, Setting(resources))
        if rule not in checked and any(map(is_url, job.outputs)):
            from jobyard.control.urls import check_outputs

            check_outputs(job)
        if rule.buffer and rule not in checked:
            from jobyard.control.buffers.buffer_layout import check_buffer

            check_buffer(job, resources, sites.get(rule.site or options.on))
        checked[rule] = job
        amounts, site = capacity.amounts(), rule.site or options.on
        try:
            if site in sites:
                sites[site].check_request(rule.name, resources)
            elif resources.nodes > 1 or resources.components:
                raise JobyardError("this machine is only one node", "Run it with --on SITE.")
        except JobyardError as error:
            problem = f"{job.id} can never start: {error.problem}"
            raise JobyardError(problem, error.remedy, rule.place_of(job)) from None
        for name, amount in capacity.demand(site, resources):
            if amount > amounts.get(name, 0):
                flag = _REMEDIES.get(name, f"--resource {name}=N")
                flag = "--local-cores" if flag == "-j" and options.on != LOCAL else flag
                raise JobyardError(
                    f"{job.id} can never start: it {capacity.shortage(name, amount)}",
                    f"Ask for less, or give the run more with {flag}.",
                    rule.place_of(job),
                )


def check_disk(plan: Plan, books: Books, options: Options) -> DiskPlan | None:
    """Refuse a disk budget within which no way to finish is found."""
    if not options.minds_disk:
        return None
    from jobyard.control.disk import DiskPlan

    disk = DiskPlan(plan, books, options)
    disk.check()
    return disk


def foreseen_resources(plan: Plan, job: Job) -> Resources:
    """For a first attempt, counting only the inputs that are there already."""
    rule = job.rule
    if not rule.resources_vary or job.provisional:
        return rule.resources
    try:
        return rule.resources_for(job, input_size(plan.inventory, job), 1)
    except JobyardError:
        if any(parent in plan.assessment.pending for parent in job.parents):
            return rule.resources  # the function may well cope once the inputs exist
        raise


def input_size(inventory: Inventory, job: Job) -> int:
    return sum([inventory.size_and_time(path)[0] for path in job.inputs])


def protection_problem(job: Job) -> str:
    for path, mark in zip(job.outputs, job.rule.marks, strict=False):
        if mark & PROTECTED and outputs.is_protected(path):
            return f"its output {path} is protected"
    return ""


def notices_of(plan: Plan) -> list[str]:
    """Each is given once."""
    found = []
    if adopted := [path for job in plan.assessment.adopted for path in job.outputs]:
        found.append(
            f"Adopted {count(len(adopted), 'output')} that Jobyard had no record of, since none is "
            f"older than an input: {abridge(adopted)}. To make them again, use --force."
        )
    if edited := plan.assessment.edited:
        found.append(
            f"Keeping {count(len(edited), 'output')} changed since Jobyard's last run: "
            f"{abridge(edited)}. To make them again, use --force."
        )
    plan.assessment.adopted, plan.assessment.edited = [], []
    return found
