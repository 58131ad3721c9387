"""A run from start to end: plan, refuse what cannot work, execute, and sum up."""

from __future__ import annotations

import time
from collections import Counter
from contextlib import AbstractContextManager
from typing import Final

from jobyard.control import planning, shortcut
from jobyard.control.controller import Controller
from jobyard.control.execution import Execution
from jobyard.control.hooks import run_hooks
from jobyard.control.interventions import INTERRUPTED
from jobyard.control.notices import courier_for
from jobyard.control.options import Options, Reporter, Summary
from jobyard.control.planning import Plan
from jobyard.control.recording import record_plan
from jobyard.control.sites.run_sites import fit_rules
from jobyard.control.together import check_fit
from jobyard.formats.settings import Settings
from jobyard.model.event import EventKind
from jobyard.model.job import Blueprint, Hook, Job
from jobyard.model.policy import Policy
from jobyard.model.records import IN_FLIGHT, Run, Source, State
from jobyard.model.tables import Table
from jobyard.plan.graph import Graph
from jobyard.plan.resolve import resolve
from jobyard.schedule.task import Task

_TROUBLE: Final = (State.FAILED, State.HELD, State.CANCELLED)
_LEAVING: Final = 5.0  # seconds to wait for an idle worker to say goodbye


def run(
    blueprint: Blueprint,
    graph: Graph,
    source: Source,
    settings: Settings,
    options: Options,
    reporter: Reporter,
) -> Summary:
    if not options.force and shortcut.holds(graph, source):
        return Summary(0, 0.0, {State.DONE: len(graph.jobs)}, 0, "", [])
    with _controller(settings, options, reporter) as controller:
        this_run = _Run(controller, blueprint, graph, source, settings, options)
        summary = this_run.go()
        evidence = this_run.certify(summary)
    if evidence:
        shortcut.remember(evidence)
    return summary


def touch(
    graph: Graph, source: Source, settings: Settings, options: Options, reporter: Reporter
) -> tuple[int, Plan]:
    """Record existing outputs as up to date. Returns how many jobs that changed."""
    with _controller(settings, options, reporter) as controller:
        books = controller.books
        books.settlement.judges_strays = True
        books.settlement.settle()
        plan = planning.make_plan(graph, books, may_adopt=True, touch=True)
        touched = len(plan.inventory.unsaved)
        record_plan(plan, books)
        now = time.time()
        number = controller.store.last_key("runs") + 1
        controller.store.runs[number] = Run(
            number, now, source, sites=controller.site_tables, ended=now, exit_status=0
        )
        controller.finish()
        return touched, plan


def _controller(
    settings: Settings, options: Options, reporter: Reporter
) -> AbstractContextManager[Controller]:
    notify = settings.notify.overridden_by(Table(options.notify))
    courier = courier_for(notify) if notify else None
    return Controller.open(planning.capacity_for(options), options, reporter, courier)


class _Run:
    def __init__(
        self,
        controller: Controller,
        blueprint: Blueprint,
        graph: Graph,
        source: Source,
        settings: Settings,
        options: Options,
    ) -> None:
        self._controller = controller
        self._scheduler = controller.scheduler
        self._books = controller.books
        self._blueprint = blueprint
        self._graph = graph
        self._settings = settings
        self._options = options
        self._policy = Policy()
        for layer in settings.policy, blueprint.policy, options.policy:
            self._policy = self._policy.overridden_by(layer)
        self._source = source
        known = (*blueprint.rules, *(job.rule for job in blueprint.jobs)) if graph.resolver else ()
        self._fitted = set(known)
        self._began = time.monotonic()
        self._has_work = self._said_it_waits = False

    def go(self) -> Summary:
        controller, options = self._controller, self._options
        if options.submit_all:
            from jobyard.control.sites import hand_over

            hand_over.check_site(controller, options.on)
        execution = self._open()
        problem = self._hooks("start") if self._has_work else ""
        if problem:
            self._scheduler.halt(problem)
        controller.wakeups.listen()
        if options.submit_all and not problem:
            hand_over.hand_over(controller, execution)
            if (self._scheduler.in_flight or self._is_busy()) and not self._scheduler.halted:
                controller.finish()  # the run stays open, for the one that collects it
                counts = self._counts()
                did_nothing = not (self._scheduler.in_flight or self._books.settlement.successes)
                status = int(did_nothing or any(counts[state] for state in _TROUBLE))
                return self._summary(status, handed_over=True)
        self._execute(execution)
        controller.wakeups.stop_listening()
        return self._summary(self._conclude(problem))

    def certify(self, summary: Summary) -> str:
        """The evidence that nothing is left to do, where a second look is worth its time."""
        books, total = self._books, len(self._graph.jobs)
        if summary.exit_status or total < shortcut.SMALLEST_GRAPH or 0 < summary.ran < total / 4:
            return ""
        if books.links or books.store.last_key("outbox"):
            return ""
        evidence = shortcut.evidence(self._graph, self._source)
        if evidence:
            plan = planning.make_plan(self._graph, books, may_adopt=False)
            inventory, found = plan.inventory, plan.assessment
            if found.pending or found.edited or self._graph.temporary - inventory.absent:
                return ""
        return evidence

    def _open(self) -> Execution:
        """Plan, refuse what cannot work, and store the plan before anything starts."""
        controller, store, options = self._controller, self._controller.store, self._options
        previous = store.last_run()
        cut_short = previous is not None and previous.ended is None
        plan = self._plan(options.force, may_adopt=not cut_short and not store.damage)
        planning.check_plan(plan, options)
        check_fit(plan, options, lambda site: controller.sites[site].largest_node())
        self._books.disk = disk = planning.check_disk(plan, self._books, options)
        for text in disk.notices() if disk else ():
            self._books.notice(text)
        self._books.run = number = store.last_key("runs") + 1
        self._books.run_record = store.runs[number] = Run(
            number,
            time.time(),
            self._source,
            self._scheduler.capacity.amounts(),
            dict(options.notify),
            options.on,
            controller.site_tables,
            disk=options.disk,
        )
        # A run that was cut short still owes its closing hooks and notices.
        self._has_work = bool(plan.assessment.pending) or cut_short
        execution = self._begin(plan, keeps_temporary=False)
        if self._has_work:
            controller.notices.run_event(EventKind.RUN_STARTED, self._counts())
        controller.save()
        controller.reporter.begin(self._scheduler, len(self._graph.jobs))
        return execution

    def _conclude(self, problem: str) -> int:
        """Returns the exit status. `problem` is that of a start hook."""
        controller, counts, record = self._controller, self._counts(), self._books.run_record
        all_done = counts[State.DONE] == len(self._graph.jobs)
        succeeded = (all_done or self._is_excused()) and not problem
        if conclude := self._blueprint.conclude:
            records = self._books.records
            done = [job for job in self._graph.jobs if records[job.id].state is State.DONE]
            problem = self._hooks("closing", lambda: conclude(done)) or problem
        if self._has_work and not controller.interventions.exit_status:
            problem = self._hooks("success" if succeeded else "failure") or problem
        status = controller.interventions.exit_status or (0 if succeeded and not problem else 1)
        if self._has_work:
            kind = EventKind.RUN_FAILED if status else EventKind.RUN_SUCCEEDED
            controller.notices.run_event(kind, counts, self._scheduler.halted or problem)
        assert record
        record.ended, record.exit_status = time.time(), status
        controller.store.runs[record.number] = record
        controller.finish()
        return status

    def _is_excused(self) -> bool:
        """Whether the job that has the last word is done, although others are not."""
        record = self._books.records.get(self._blueprint.verdict)
        if not record or not record.planned or record.state is not State.DONE:
            return False
        self._books.notice(f"The run counts as a success, because {record.id} decides that.")
        return True

    def _fit(self, jobs: list[Job]) -> None:
        """Do for the rules that a growing graph has brought what was done for the workflow's."""
        new = [job for job in jobs if job.rule not in self._fitted]
        self._fitted.update(job.rule for job in new)
        fit_rules(Blueprint(jobs=new), self._options)
        for name in {name for job in new for name, _ in job.rule.resources.named}:
            if name in self._options.resources:
                self._scheduler.dispatcher.add_resource(name, self._options.resources[name])

    def _plan(self, force: tuple[str, ...], *, may_adopt: bool) -> Plan:
        is_used = bool(self._controller.execution)
        while True:
            if is_used and self._graph.resolver:
                self._graph = self._graph.resolver.afresh()
            plan = planning.make_plan(self._graph, self._books, force, may_adopt=may_adopt)
            if is_used := self._books.settlement.accept_successes(self._policies_of_strays(plan)):
                continue
            obsolete = planning.obsolete_attempts(plan, self._books)
            if not obsolete:
                return plan
            planning.check_plan(plan, self._options)  # a refused run stops nothing
            planning.check_disk(plan, self._books, self._options)
            for task, reason in obsolete:
                if not task.record.intent and not self._books.settlement.has_receipt(
                    task.record.token
                ):
                    self._books.notice(f"Stopping {task.job.id} of the last run: {reason}.")
                self._scheduler.stop(task, State.CANCELLED, reason, by_user=False)
            self._controller.interventions.takes_requests = True
            self._controller.pump(
                lambda: all(task.record.state not in IN_FLIGHT for task, _ in obsolete)  # noqa: B023
            )
            # Their partial outputs are gone now, and may have been taken for sources.
            self._graph = resolve(self._blueprint, self._source.targets)

    def _policies_of_strays(self, plan: Plan) -> dict[Task, Policy]:
        strays = {task.job.id: task for task in self._scheduler.in_flight if task.stray}
        return {
            strays[job.id]: self._policy.overridden_by(job.rule.policy)
            for job in (plan.graph.jobs if strays else ())
            if job.id in strays
        }

    def _begin(self, plan: Plan, *, keeps_temporary: bool) -> Execution:
        execution = Execution(
            plan, self._books, self._policy, self._options.on, keeps_temporary=keeps_temporary
        )
        self._controller.execution, execution.on_found = execution, self._fit
        if plan.growth:
            self._fit(plan.graph.jobs)
        execution.repeats_copy = lambda task: self._controller.buffers().repeats_copy(task)
        execution.begin()
        self._books.settlement.judges_strays = self._controller.interventions.takes_requests = True
        return execution

    def _execute(self, execution: Execution) -> None:
        controller = self._controller
        controller.pump(self._is_over)
        while execution.needs_another_pass and self._counts()[State.DONE] == len(self._graph.jobs):
            self._books.notice(
                "A file came out different when it was made again, so the jobs that read the "
                "earlier one are checked again."
            )
            execution = self._begin(self._plan((), may_adopt=True), keeps_temporary=True)
            controller.pump(self._is_over)
        if execution.keeps_temporary and not execution.needs_another_pass:
            execution.keeps_temporary = False
            execution.sweep()
        if execution.intermediates and not controller.interventions.exit_status:
            execution.intermediates.fetch_targets()
        controller.interventions.takes_requests = False  # a job released now would not start
        controller.wind_down()
        deadline = time.monotonic() + _LEAVING
        controller.pump(lambda: time.monotonic() > deadline or not controller.has_idle_workers)

    def _is_busy(self) -> bool:
        buffering = self._controller.buffering
        return self._scheduler.is_busy or bool(buffering and buffering.is_busy)

    def _is_over(self) -> bool:
        scheduler = self._scheduler
        if self._is_busy() or (
            self._controller.interventions.exit_status == INTERRUPTED and scheduler.in_flight
        ):
            self._said_it_waits = False
            return False
        if not self._options.wait or scheduler.halted or not self._counts()[State.HELD]:
            return True
        if not self._said_it_waits:
            self._said_it_waits = True
            self._books.notice("Only held jobs remain. Waiting for `jobyard release`.")
        return False

    def _hooks(self, moment: str, *own: Hook) -> str:
        hooks = [*own, *self._blueprint.hooks.get(moment, ())]
        if command := self._settings.hooks.get(moment):
            hooks.append(command)
        self._controller.reporter.pause()
        if problem := run_hooks(moment, hooks, self._counts()):
            self._books.notice(f"{problem[0].upper()}{problem[1:]}.")
        return problem

    def _counts(self) -> Counter[State]:
        counts = self._scheduler.tally.counts()
        counts[State.DONE] += len(self._graph.jobs) - counts.total()
        return counts

    def _summary(self, status: int, *, handed_over: bool = False) -> Summary:
        troubled = [
            (task.record, self._books.settlement.setbacks.get(task.job.id))
            for task in (
                self._scheduler.tasks.values() if status or self._blueprint.verdict else ()
            )
            if not task.stray and task.record.state in _TROUBLE
        ]
        counts, ran = self._counts(), self._books.settlement.successes
        seconds = time.monotonic() - self._began
        return Summary(
            status, seconds, dict(+counts), ran, self._scheduler.halted, troubled, handed_over
        )
