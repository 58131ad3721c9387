"""A run from start to end: plan, refuse what cannot work, execute, and sum up."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, Final

from jobyard.config.settings import Settings
from jobyard.control import planning, shortcut
from jobyard.control.controller import Controller
from jobyard.control.definition import record_definition
from jobyard.control.entry import enter_folder
from jobyard.control.execution import ASKS, Execution
from jobyard.control.group_fit import check_fit
from jobyard.control.hooks import run_hooks
from jobyard.control.last_look import Changes, find_changes
from jobyard.control.notices import notifier_for
from jobyard.control.options import Options, Reporter, Summary
from jobyard.control.planning import Plan, record_plan
from jobyard.control.site_choice import fit_rules
from jobyard.model.errors import JobyardError
from jobyard.model.event import EventKind
from jobyard.model.files import STATE_FOLDER
from jobyard.model.job import Blueprint, Hook, Job
from jobyard.model.policy import Policy
from jobyard.model.question import Choice, Question, Unanswered
from jobyard.model.records import IN_FLIGHT, Run, Source, State
from jobyard.model.resources import Resources
from jobyard.model.tables import Table
from jobyard.plan.graph import Graph
from jobyard.plan.resolve import resolve
from jobyard.schedule.task import Task
from jobyard.store.state_folder import close_to_others
from jobyard.system.process_id import this_process

if TYPE_CHECKING:
    from jobyard.control.disk import DiskPlan
    from jobyard.notify.notifier import Notifier

_TROUBLE: Final = (State.FAILED, State.HELD, State.CANCELLED)
_MOST_REPAIRS: Final = 2  # passes for files that were changed or deleted in mid-run


def run(
    blueprint: Blueprint,
    graph: Graph,
    source: Source,
    settings: Settings,
    options: Options,
    reporter: Reporter,
) -> Summary:
    if not options.force and shortcut.holds(graph, source):
        close_to_others(STATE_FOLDER)
        return Summary(0, 0.0, {State.DONE: len(graph.jobs)}, 0, "", [])
    policy = Policy()
    for layer in settings.policy, blueprint.policy, options.policy:
        policy = policy.overridden_by(layer)
    notifier = _notifier(settings, options)
    with enter_folder(blueprint, graph, options, policy, reporter, notifier) as controller:
        this_run = _Run(controller, blueprint, graph, source, settings, options, policy)
        summary = this_run.go()
        evidence = this_run.certify(summary)
    if evidence:
        shortcut.remember(evidence)
    return summary


def touch(
    graph: Graph, source: Source, settings: Settings, options: Options, reporter: Reporter
) -> tuple[int, Plan]:
    """Record existing outputs as up to date. Returns how many jobs that changed."""
    capacity, notifier = planning.capacity_for(options), _notifier(settings, options)
    with Controller.open(capacity, options, reporter, notifier) as controller:
        attempts = controller.attempts
        controller.completion.complete_attempts(is_final=True)
        hasher = controller.source_hasher
        plan = planning.make_plan(
            graph, attempts, (), Choice.KEEP, may_adopt=True, touch=True, hasher=hasher
        )
        touched = len(plan.inventory.unsaved)
        record_plan(plan, attempts)
        now = time.time()
        number = controller.store.new_run_number()
        tables = controller.sites.tables
        controller.store.begin_run(Run(number, now, source, sites=tables, ended=now, exit_status=0))
        controller.finish()
        return touched, plan


def _notifier(settings: Settings, options: Options) -> Notifier | None:
    notify = settings.notify.overridden_by(Table(options.notify))
    return notifier_for(notify) if notify else None


class _Run:
    def __init__(
        self,
        controller: Controller,
        blueprint: Blueprint,
        graph: Graph,
        source: Source,
        settings: Settings,
        options: Options,
        policy: Policy,
    ) -> None:
        self._controller = controller
        self._scheduler = controller.scheduler
        self._attempts = controller.attempts
        self._completion = controller.completion
        self._blueprint = blueprint
        self._graph = graph
        self._settings = settings
        self._options = options
        self._policy = policy
        self._source = source
        known = (*blueprint.rules, *(job.rule for job in blueprint.jobs)) if graph.resolver else ()
        self._fitted = set(known)
        self._began = time.monotonic()
        self._disk: DiskPlan | None = None
        self._questions: Sequence[Question] = ()
        self._has_work = self._said_it_waits = False

    def go(self) -> Summary:
        controller, options = self._controller, self._options
        if options.submit_all:
            from jobyard.control import submit_all

            submit_all.check_site(controller, options.on)
        execution = self._open()
        problem = self._hooks("start") if self._has_work and not options.resumes else ""
        if problem:
            self._scheduler.halt(problem)
        successor = self._queue_controller() if self._has_work and not problem else ""
        if successor and not options.submit_all:
            controller.finish()
            return self._summary(0, handed_over=True, controller_job=successor)
        controller.wakeups.listen()
        if options.submit_all and not problem:
            submit_all.hand_over(controller, execution)
            is_out = any(not task.client for task in self._scheduler.in_flight)
            if (is_out or self._is_busy()) and not self._scheduler.halted:
                controller.finish()  # the run stays open, for the one that collects it
                counts = self._counts()
                did_nothing = not (is_out or self._completion.successes or successor)
                status = int(did_nothing or any(counts[state] for state in _TROUBLE))
                return self._summary(status, handed_over=True, controller_job=successor)
        if successor:
            from jobyard.control.controller_job import cancel_controller_job

            cancel_controller_job()
        problem = self._execute(execution) or problem
        controller.wakeups.stop_listening()
        return self._summary(self._conclude(problem))

    def certify(self, summary: Summary) -> str:
        """The evidence that nothing is left to do, where a second look is worth its time."""
        attempts, total = self._attempts, len(self._graph.jobs)
        if summary.exit_status or total < shortcut.SMALLEST_GRAPH or 0 < summary.ran < total / 4:
            return ""
        if self._controller.server or not attempts.store.lease_number:
            return ""
        if attempts.allocations or attempts.store.last_key("outbox"):
            return ""
        evidence = shortcut.evidence(self._graph, self._source)
        if evidence:
            plan = planning.make_plan(self._graph, attempts, may_adopt=False)
            inventory, found = plan.inventory, plan.assessment
            if found.pending or found.edited or plan.questions.open:
                return ""
            if self._graph.temporary - inventory.absent:
                return ""
            if plan.assessor.lost_sources.unmakeable:  # the evidence leaves out their rules
                return ""
            return shortcut.with_references(evidence, inventory.finder.probe.evidence)
        return ""

    def _queue_controller(self) -> str:
        """Queue a controller's job, if one is asked for, or a handed-over job may need it."""
        options, tasks = self._options, self._scheduler.tasks.values()
        restarts = options.submit_all and any(task.policy.checkpoint for task in tasks)
        if not (site := options.controller or options.on * restarts):
            return ""
        from jobyard.control.controller_job import queue_controller

        try:
            native_id = queue_controller(site, self._source, self._blueprint.until, options, tasks)
        except JobyardError as error:
            if options.controller:
                raise
            self._attempts.notice(
                f"A job that saves a checkpoint will wait for the next run, since {error.problem}."
            )
            return ""
        return f"job {native_id} on {site}"

    def _open(self) -> Execution:
        """Plan, refuse what cannot work, and store the plan before anything starts."""
        controller, store, options = self._controller, self._controller.store, self._options
        largest_nodes = self._survey_sites()
        plan = self._plan(options.force, may_adopt=controller.may_adopt)
        planning.check_plan(plan, options)
        check_fit(plan, options, largest_nodes)
        self._disk = disk = self._plan_disk(plan)
        for text in disk.notices() if disk else ():
            self._attempts.notice(text)
        run = Run(
            store.new_run_number(),
            time.time(),
            self._source,
            self._scheduler.capacity.amounts(),
            dict(options.notify),
            options.on,
            controller.sites.tables,
            disk=options.disk,
            definition=record_definition(store, self._source, self._blueprint),
            command=options.command,
            process=this_process(),
        )
        store.begin_run(run)
        # A run that was cut short still owes its closing hooks and notices.
        self._has_work = bool(plan.assessment.pending) or controller.was_cut_short
        execution = self._begin(plan, keeps_temporary=False)
        if self._has_work and not options.resumes:
            controller.notices.run_event(EventKind.RUN_STARTED, self._counts())
        controller.save()
        controller.reporter.begin(self._scheduler, len(self._graph.jobs))
        return execution

    def _survey_sites(self) -> dict[str, Resources | None]:
        """Ask each site for its largest node, if there are jobs that must fit on one together."""
        graph, clients = (
            self._graph,
            [site.client for site in self._controller.sites.batch.values()],
        )
        rules = chain(self._fitted, (job.rule for job in graph.jobs))
        if clients and (graph.pipelines or any(rule.group for rule in rules)):
            for client in clients:
                client.survey()
            self._controller.run_until(lambda: all(client.is_surveyed for client in clients))
        return {client.name: client.largest_node for client in clients}

    def _plan_disk(self, plan: Plan) -> DiskPlan | None:
        if not self._options.minds_disk:
            return None
        from jobyard.control.disk import check_disk

        return check_disk(plan, self._attempts, self._options)

    def _conclude(self, problem: str) -> int:
        """Run the closing hooks, and store the exit status. A `problem` fails the run."""
        controller, counts = self._controller, self._counts()
        all_done = counts[State.DONE] == len(self._graph.jobs)
        succeeded = (all_done or self._is_excused()) and not problem
        if conclude := self._blueprint.conclude:
            records = self._attempts.records
            done = [job for job in self._graph.jobs if records[job.id].state is State.DONE]
            problem = self._hooks("closing", lambda: conclude(done)) or problem
        if self._has_work and not controller.interventions.exit_status:
            problem = self._hooks("success" if succeeded else "failure") or problem
        status = controller.interventions.exit_status or (0 if succeeded and not problem else 1)
        if self._questions and status == 1:
            status = 2
        if self._has_work:
            kind = EventKind.RUN_FAILED if status else EventKind.RUN_SUCCEEDED
            controller.notices.run_event(kind, counts, self._scheduler.halted or problem)
        controller.store.change_run(ended=time.time(), exit_status=status)
        controller.finish()
        return status

    def _is_excused(self) -> bool:
        """Whether the job that has the last word is done, although others are not."""
        record = self._attempts.records.get(self._blueprint.verdict)
        if not record or not record.planned or record.state is not State.DONE:
            return False
        self._attempts.notice(f"The run counts as a success, because {record.id} decides that.")
        return True

    def _fit(self, jobs: list[Job]) -> None:
        """Do for the rules that a growing graph has brought what was done for the workflow's."""
        new = [job for job in jobs if job.rule not in self._fitted]
        self._fitted.update(job.rule for job in new)
        fit_rules(Blueprint(jobs=new), self._options)
        for name in {name for job in new for name, _ in job.rule.resources.named}:
            if name in self._options.resources:
                self._scheduler.add_resource(name, self._options.resources[name])

    def _plan(self, force: tuple[str, ...], *, may_adopt: bool) -> Plan:
        is_used = bool(self._controller.execution)
        while True:
            if is_used and self._graph.resolver:
                self._graph = self._graph.resolver.afresh()
            plan = planning.make_plan(
                self._graph,
                self._attempts,
                force,
                self._options.answer,
                may_adopt=may_adopt,
                hasher=self._controller.source_hasher,
                admission=self._controller.admission,
            )
            if is_used := self._completion.accept_successes(
                self._policies_of_orphans(plan), self._controller.execution
            ):
                continue
            obsolete = planning.obsolete_attempts(plan, self._attempts)
            self._controller.store.check_lease()  # or the files may be a successor's work
            planning.check_answered(plan)
            if not obsolete:
                return plan
            self._end_obsolete(obsolete, plan)
            # Their partial outputs are gone now, and may have been taken for sources.
            self._graph = resolve(self._blueprint, self._source.targets)

    def _end_obsolete(self, obsolete: Sequence[tuple[Task, str]], plan: Plan) -> None:
        """Stop the attempts that are in this run's way. Another run's must have ended already."""
        controller = self._controller
        if refusal := planning.refusal_to_stop(obsolete, self._attempts, self._source):
            if controller.sites.are_caught_up():
                raise refusal
            controller.run_until(controller.sites.are_caught_up, dispatches=False)
            return  # it may have died with its run
        planning.check_plan(plan, self._options)  # a refused run stops nothing
        self._plan_disk(plan)
        # Where a run resumes, a cancellation would stand.
        wanted = {job.id for job in plan.assessment.pending if self._options.resumes}
        for task, reason in obsolete:
            if not task.record.intent and not self._attempts.has_receipt(task.record.token):
                self._attempts.notice(f"Stopping {task.job.id} of the last run: {reason}.")
            state = State.WAITING if task.job.id in wanted else State.CANCELLED
            self._scheduler.stop(task, state, reason, by_user=False)
        controller.interventions.takes_requests = True
        controller.run_until(lambda: all(one.record.state not in IN_FLIGHT for one, _ in obsolete))

    def _policies_of_orphans(self, plan: Plan) -> dict[Task, Policy]:
        orphans = {task.job.id: task for task in self._scheduler.in_flight if task.is_orphan}
        return {
            orphans[job.id]: self._policy.overridden_by(job.rule.policy)
            for job in (plan.graph.jobs if orphans else ())
            if job.id in orphans
        }

    def _begin(self, plan: Plan, *, keeps_temporary: bool) -> Execution:
        controller = self._controller
        controller.execution = execution = Execution(
            plan,
            self._attempts,
            self._options,
            self._policy,
            self._disk,
            controller.sites.storages,
            controller.open_buffers,
            self._fit,
            keeps_temporary=keeps_temporary,
        )
        if plan.growth:
            self._fit(plan.graph.jobs)
        execution.begin()
        controller.interventions.takes_requests = True
        return execution

    def _execute(self, execution: Execution) -> str:
        """Run the jobs. Returns why the targets are not up to date, if no job is to blame."""
        controller, problem = self._controller, ""
        controller.run_until(self._is_over)
        try:
            self._repeat_until_current()
        except Unanswered as error:
            problem, self._questions = ASKS, error.questions
        except JobyardError as error:
            self._attempts.notice(f"The run cannot finish: {error}")
            problem = error.problem
        execution = controller.execution or execution
        if asked := execution.plan.questions.open:
            problem, self._questions = ASKS, list(asked.values())
        if execution.keeps_temporary and not execution.needs_another_pass:
            execution.keeps_temporary = False
            execution.sweep()
        if execution.intermediates and not controller.interventions.exit_status:
            execution.intermediates.fetch_targets()
        controller.interventions.takes_requests = False  # a job released now would not start
        controller.wind_down()
        return problem

    def _repeat_until_current(self) -> None:
        """Once all jobs are done, plan and run again for as long as that has left one stale."""
        controller, repairs = self._controller, 0
        changes: Changes | None = None
        while self._counts()[State.DONE] == len(self._graph.jobs) and self._has_work:
            execution = controller.execution
            assert execution
            if execution.needs_another_pass:
                self._attempts.notice(
                    "A file came out different when it was made again, so the jobs that read the "
                    "earlier one are checked again."
                )
            elif not (changes := find_changes(execution.plan, self._attempts.records, changes)):
                return
            elif (repairs := repairs + 1) > _MOST_REPAIRS or self._scheduler.halted:
                raise JobyardError(f"{changes} while it ran", "Run the same command again.")
            else:
                self._attempts.notice(f"During the run, {changes}, so the jobs are checked again.")
                self._graph = resolve(self._blueprint, self._source.targets)  # sources may be gone
            plan = self._plan((), may_adopt=True)
            planning.check_plan(plan, self._options)
            self._begin(plan, keeps_temporary=True)
            controller.run_until(self._is_over)

    def _is_busy(self) -> bool:
        parts = self._scheduler, self._controller.buffers, self._controller.execution
        return any(part and part.is_busy for part in parts)

    def _is_over(self) -> bool:
        scheduler = self._scheduler
        if self._is_busy():
            self._said_it_waits = False
            return False
        if not self._options.wait or scheduler.halted or not self._counts()[State.HELD]:
            return True
        if not self._said_it_waits:
            self._said_it_waits = True
            self._attempts.notice("Only held jobs remain. Waiting for `jobyard release`.")
        return False

    def _hooks(self, moment: str, *own: Hook) -> str:
        hooks = [*own, *self._blueprint.hooks.get(moment, ())]
        if command := self._settings.hooks.get(moment):
            hooks.append(command)
        self._controller.reporter.pause()
        if problem := run_hooks(moment, hooks, self._counts()):
            self._attempts.notice(f"{problem[0].upper()}{problem[1:]}.")
        return problem

    def _counts(self) -> Counter[State]:
        counts = self._scheduler.counts()
        counts[State.DONE] += len(self._graph.jobs) - counts.total()
        return counts

    def _summary(
        self, status: int, *, handed_over: bool = False, controller_job: str = ""
    ) -> Summary:
        troubled = [
            (task.record, self._completion.setbacks.get(task.job.id))
            for task in (
                self._scheduler.tasks.values() if status or self._blueprint.verdict else ()
            )
            if task.is_own and task.record.state in _TROUBLE
        ]
        counts, ran = self._counts(), self._completion.successes
        seconds = time.monotonic() - self._began
        return Summary(
            status,
            seconds,
            dict(+counts),
            ran,
            self._scheduler.halted,
            troubled,
            handed_over,
            controller_job,
            self._questions,
            self._completion.cache_hits,
        )
