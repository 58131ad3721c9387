"""Set a graph against the records: work out what must run, refuse what cannot, and store that."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import repeat

from msgspec import Struct

from jobyard.control.checkpoints import checkpoint_notices
from jobyard.control.claims import Admission, Claims
from jobyard.control.options import Options
from jobyard.control.tracker import AttemptTracker
from jobyard.model.errors import JobyardError, abridge, count
from jobyard.model.files import PROTECTED, FileState, folders_above, is_url
from jobyard.model.job import LOCAL, NOTHING, Job, Rule, Setting
from jobyard.model.policy import Checkpoint, Policy
from jobyard.model.question import Choice, Topic, Unanswered
from jobyard.model.records import IN_FLIGHT, Source, State
from jobyard.model.resources import Resources
from jobyard.plan.choosing import choose
from jobyard.plan.graph import Graph
from jobyard.plan.growth import Growth
from jobyard.plan.inventory import Inventory
from jobyard.plan.logs import separate_logs
from jobyard.plan.questions import Questions
from jobyard.plan.results import OtherResults
from jobyard.plan.staleness import FORCED, Assessment, Assessor
from jobyard.schedule.capacity import Capacity
from jobyard.schedule.task import Task
from jobyard.store.job_records import JobRecords
from jobyard.system import machine
from jobyard.system.files import is_protected
from jobyard.system.hasher import Hasher
from jobyard.system.observe import forget_urls, is_unchanged

_REMEDIES = {"cores": "-j", "memory": "--memory"}


class Plan(Struct):
    graph: Graph
    inventory: Inventory
    assessor: Assessor
    questions: Questions
    forced: set[Job]
    admission: Admission
    growth: Growth | None = None
    notices: list[str] = []  # for `notices_of`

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


def policy_of(rule: Rule, default: Policy) -> Policy:
    policy = default.overridden_by(rule.policy)
    needs_folder = rule.uses_checkpoint and not policy.checkpoint
    return policy.overridden_by({"checkpoint": Checkpoint()}) if needs_folder else policy


def make_plan(
    graph: Graph,
    attempts: AttemptTracker,
    force: Collection[str] = (),
    answer: Choice | None = None,
    *,
    may_adopt: bool,
    touch: bool = False,
    hasher: Hasher | None = None,
    admission: Admission | None = None,
) -> Plan:
    """Work out which jobs must run. A graph with provisional jobs grows, as far as it can."""
    given: dict[str, str] = {}
    forced: set[Job] = set()
    admission = admission or Claims(attempts)

    def give_reasons(jobs: list[Job], *, strict: bool = False) -> None:
        """Note which are out or forced, as each is found: its attempt may end before the next."""
        given.update(admission.admit(jobs, graph))
        for job in choose(force, jobs, _names, lambda job: job.outputs, strict=strict):
            if job.id not in given:
                given[job.id] = FORCED
                forced.add(job)

    forget_urls()  # jobs may have ended since the graph was resolved
    give_reasons(graph.jobs, strict=not graph.resolver)
    store = attempts.store
    sources = {state.path: state for state in store.read("sources", FileState)}
    others = OtherResults(graph, attempts.records, attempts.records)
    inventory = Inventory(
        graph,
        attempts.records,
        sources,
        store.save_source,
        partial(_is_stored, {}),
        hasher or Hasher(),
        [one.order.fingerprint for one in attempts.open.values() if one.order.fingerprint],
        others,
        store,
    )
    questions = Questions(inventory, answer)
    assessor = Assessor(
        graph,
        attempts.records,
        others,
        inventory,
        questions,
        given=given,
        find_begun=admission.begun_since_admitted,
        may_adopt=may_adopt,
        touch=touch,
    )
    plan = Plan(graph, inventory, assessor, questions, forced, admission)
    with inventory.fresh_view(graph.jobs):
        if attempts.records or touch:
            inventory.hash_ahead(graph.jobs, adopts=touch)
        if graph.resolver:
            plan.growth = Growth(graph, attempts.records, inventory, give_reasons)
            graph.jobs = assessor.assess(plan.growth.walk(graph.jobs, assessor.found.pending))
            give_reasons(graph.jobs, strict=not any(job.provisional for job in graph.jobs))
        else:
            assessor.assess(graph.jobs)
        if not touch:
            plan.notices += checkpoint_notices(assessor.found.pending, attempts.records, inventory)
    if not touch:
        add_builds(plan, attempts, assessor.found.pending)
    return plan


def add_builds(plan: Plan, attempts: AttemptTracker, jobs: Iterable[Job]) -> list[Job]:
    """Have these jobs wait for any software that is not built. Returns the new jobs."""
    pending = plan.assessment.pending
    users = [job for job in jobs if job.rule.software and job in pending and not job.provisional]
    if not users:
        return []
    from jobyard.control.software import builds

    in_flight = {attempt.order.job for attempt in attempts.open.values()}
    added = builds.add(plan.graph, pending, [job for job in users if job.id not in in_flight])
    plan.admission.admit(added, plan.graph)
    return added


def _names(job: Job) -> tuple[str, ...]:
    return job.id, job.rule.name, *job.rule.part_of


def _is_stored(listings: dict[str, set[str]], url: str) -> bool:
    from jobyard.transfer.storage import root_of, stored_files

    if (root := root_of(url)) not in listings:
        listings[root] = stored_files(root)
    return url in listings[root]


def obsolete_attempts(plan: Plan, attempts: AttemptTracker) -> list[tuple[Task, str]]:
    """Attempts of an earlier run that this one can neither adopt nor run beside."""
    if not attempts.open:
        return []
    pending, producers = plan.assessment.pending, plan.graph.producers
    jobs = {job.id: job for job in pending}
    flying = {attempt.order.job: token for token, attempt in attempts.open.items()}
    found = {}
    for attempt in attempts.open.values():
        order = attempt.order
        task = attempts.scheduler.tasks[order.job]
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
            for mate in filter(None, map(attempts.open.get, order.peers.mates)):  # they end as one
                piped = f"a pipe connects it to {order.job}, which is stopped"
                found.setdefault(attempts.scheduler.tasks[mate.order.job], piped)
    return list(found.items())


def refusal_to_stop(
    obsolete: Iterable[tuple[Task, str]], attempts: AttemptTracker, source: Source
) -> JobyardError | None:
    """The error, if another workflow or configuration has started one of these jobs."""
    for task, reason in obsolete:
        record = task.record
        run = attempts.store.find_run(attempts.open[record.token].run)
        is_wanted = task.client and record.run in attempts.live_runs
        is_others = is_wanted or (run and not (run.is_workflow and run.source.is_like(source)))
        if is_others and not record.intent and not attempts.has_receipt(record.token):
            whose = (
                f" of run {run.number}" + f" (`{run.command}`)" * bool(run.command) if run else ""
            )
            return JobyardError(
                f"{record.id}{whose} is still out, and this run would have to stop it: {reason}",
                f"Let it end, or stop it with `jobyard cancel '{record.id}'`.",
            )
    return None


def check_answered(plan: Plan) -> None:
    if plan.questions.open:
        raise Unanswered(list(plan.questions.open.values()))


def check_plan(plan: Plan, options: Options) -> None:
    """Refuse, before anything starts, what could only fail later."""
    capacity, sites = capacity_for(options), options.sites
    checked: dict[Rule, object] = {}
    taken = plan.assessor.others.taken
    for job, reason in plan.assessment.pending.items():
        rule = job.rule
        is_taken = bool(taken and taken.get(job))
        may_be_protected = reason and (rule.marks or is_taken)
        if may_be_protected and (problem := protection_problem(job, is_taken=is_taken)):
            remedy = "To let it be replaced, make it writable (chmod u+w) or move it away."
            raise JobyardError(f"{job.id} must run ({reason}), but {problem}", remedy, rule.place)
        if job.provisional:
            continue
        if rule.has_logs:
            check_old_logs(plan, job)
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
        if rule.software and rule not in checked and (rule.site or options.on) == LOCAL:
            from jobyard.control.software.builds import check_tools

            check_tools(rule.software, rule.place)
        if rule.buffer and rule not in checked:
            from jobyard.buffers.buffer_layout import check_buffer

            settings = sites.get(rule.site or options.on)
            check_buffer(job, resources, settings and settings.for_rule(rule.name)[1])
        own = NOTHING if rule in checked else _foreseen_options(plan, job, resources)
        checked[rule] = job
        amounts, site = capacity.amounts(), rule.site or options.on
        try:
            if site in sites:
                sites[site].check_request(rule.name, resources, own)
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


def foreseen_resources(plan: Plan, job: Job) -> Resources:
    """The resources of a first attempt, counting only the inputs that are there already."""
    rule = job.rule
    if not rule.resources_vary or job.provisional:
        return rule.resources
    try:
        return rule.resources_for(job, plan.inventory.input_size(job), 1)
    except JobyardError:
        if any(parent in plan.assessment.pending for parent in job.parents):
            return rule.resources  # the function may well cope once the inputs exist
        raise


def _foreseen_options(plan: Plan, job: Job, resources: Resources) -> Mapping[str, object]:
    """A first attempt's own site options, unless they need inputs that are yet to be made."""
    try:
        return job.rule.site_options(job, 1, resources)
    except JobyardError:
        if any(parent in plan.assessment.pending for parent in job.parents):
            return NOTHING
        raise


def protection_problem(job: Job, *, is_taken: bool = False) -> str:
    """Name an output that is protected: by this job, or by another whose result `is_taken`."""
    for path, mark in zip(job.outputs, job.rule.marks or repeat(0), strict=False):
        if (mark & PROTECTED or is_taken) and is_protected(path):
            return f"its output {path} is protected"
    return ""


def check_old_logs(plan: Plan, job: Job) -> None:
    """Refuse to delete, as an old log, a protected file or the result of a job outside the run."""
    for log in separate_logs(job):
        problem = "is protected" if is_protected(log) else ""
        for other in plan.assessor.others.of_path(log):
            made = {state.path: state for state in other.result.outputs}
            is_own = other.job == job.id or not made.keys().isdisjoint(job.outputs)
            if not is_own and is_unchanged(made[log]):
                problem = f"is an output of {other.job}"
        if problem:
            remedy = "Give the log another name, or move that file away."
            raise JobyardError(
                f"the log {log} of {job.id} {problem}", remedy, job.rule.place_of(job)
            )


def notices_of(plan: Plan) -> list[str]:
    """What the user should know of adopted and edited outputs. Each is given once."""
    found, plan.notices = plan.notices, []
    if adopted := [path for job in plan.assessment.adopted for path in job.outputs]:
        found.append(
            f"Adopted {count(len(adopted), 'output')} that Jobyard had no record of: "
            f"{abridge(adopted)}. To make them again, use --force."
        )
    if edited := plan.assessment.edited:
        found.append(
            f"Keeping {count(len(edited), 'output')} changed since Jobyard's last run: "
            f"{abridge(edited)}. To make them again, use --force."
        )
    if kept := [
        one.job for one in plan.questions.kept.values() if one.topic is not Topic.NO_RECORD
    ]:
        found.append(f"Keeping the results of {count(len(kept), 'job')}: {abridge(kept)}.")
    plan.questions.kept.clear()
    plan.assessment.adopted, plan.assessment.edited = [], []
    return found


def record_plan(plan: Plan, attempts: AttemptTracker) -> None:
    """Bring all records into line with a plan."""
    jobs, records = plan.graph.jobs, attempts.records
    unplanned = {name for name, record in records.items() if record.planned}
    record_jobs(jobs, plan, attempts)
    for name in unplanned.difference([job.id for job in jobs] if unplanned else ()):
        if (
            record := records[name]
        ).state not in IN_FLIGHT and record.run not in attempts.live_runs:
            records.change(record, planned=False)


def record_jobs(
    jobs: Sequence[Job], plan: Plan, attempts: AttemptTracker, growing: Job | None = None
) -> None:
    """Store what the plan found of these jobs. The scheduler will check the `growing` one again."""
    pending, inventory, records = plan.assessment.pending, plan.inventory, attempts.records
    memos = plan.growth.memos if plan.growth else {}
    forced = dict.fromkeys(plan.forced, FORCED)
    forced.update((job, question.detail) for job, question in plan.questions.remade.items())
    taken = plan.assessor.others.taken
    for job in jobs:
        record = records.get_or_add(job.id, job.rule.name)
        if job in taken:
            records.take_over(record, job.outputs, taken.pop(job))
        if not record.planned or job in inventory.unsaved:
            records.change(record, planned=True, result=inventory.unsaved.get(job, record.result))
        if job in forced or (record.forced and job not in pending):
            records.change(record, forced=forced.get(job, ""))
        if job.parents or record.parents:
            record_parents(job, records)
        if job.rule.coverage and job not in pending and not (record.result or record.failed_as):
            records.change(record, failed_as=inventory.fingerprint(job))  # an accepted failure
        if job in memos and memos[job] != record.memos:
            records.change(record, memos=dict(memos[job]))
        if record.state is not State.DONE and job not in pending and job is not growing:
            attempts.scheduler.mark_done(attempts.task_for(record))
    unmakeable = plan.assessor.lost_sources.unmakeable
    for job in [job for job in inventory.unsaved if job in unmakeable] if unmakeable else ():
        records.amend(unmakeable[job], inventory.unsaved[job])
    inventory.unsaved.clear()
    plan.forced.clear()
    plan.questions.remade.clear()


def record_parents(job: Job, records: JobRecords) -> None:
    rows = tuple([records.get_or_add(one.id, one.rule.name).row for one in job.parents])
    if rows != (record := records[job.id]).parents:
        records.change(record, parents=rows)
