"""Carry out the scheduler's instructions that need the plan: check, grow and discard."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from jobyard.control import planning
from jobyard.control.books import Books
from jobyard.control.guardians import Guardians
from jobyard.control.ordering import Ordering
from jobyard.control.planning import Plan
from jobyard.control.recording import record_jobs, record_plan
from jobyard.model import layout
from jobyard.model.errors import JobyardError
from jobyard.model.files import STREAMED, is_url
from jobyard.model.job import LOCAL, Job, Rule
from jobyard.model.outcome import Cause
from jobyard.model.policy import Checkpoint, Policy
from jobyard.model.records import IN_FLIGHT, Result, State
from jobyard.schedule import ranking
from jobyard.schedule.task import Task
from jobyard.worker import outputs
from jobyard.worker.observe import catalogue, is_unchanged

if TYPE_CHECKING:
    from jobyard.control.sites.intermediates import Intermediates


class Execution:
    def __init__(
        self, plan: Plan, books: Books, policy: Policy, on: str = LOCAL, *, keeps_temporary: bool
    ) -> None:
        self._on = on
        self.plan = plan
        # A rebuilt temporary file came out different, so some finished jobs are stale now.
        self.needs_another_pass = False
        self.keeps_temporary = keeps_temporary
        self.ordering = Ordering(plan, books)
        self._books = books
        self._scheduler = books.scheduler
        # Answers the check of a job whose results are still in a buffer, unless they are stale.
        self.repeats_copy: Callable[[Task], bool] = lambda _: False
        self._default_policy = policy
        self._policies: dict[Rule, Policy] = {}
        self._revived: set[Job] = set()
        self._restored = {token for token, attempt in books.open.items() if not attempt.run}
        self._typical: dict[str, float] = {}
        self.guardians: Guardians | None = None  # until a job has one
        self.on_found: Callable[[list[Job]], None] = lambda _: None  # in a graph that grows
        books.settlement.on_done = self._done
        self._intermediates: Intermediates | None = None
        if books.storages and self.intermediates:
            books.staying = self.intermediates.staying

    @property
    def intermediates(self) -> Intermediates | None:
        """None unless some storage is involved, which a growing graph may show only later."""
        if not self._intermediates and (self._books.storages or self.plan.inventory.listings):
            from jobyard.control.sites.intermediates import Intermediates

            self._intermediates = Intermediates(self.plan, self._books, self._on)
        return self._intermediates

    def begin(self) -> None:
        """Hand the plan's jobs to the scheduler."""
        record_plan(self.plan, self._books)
        if tasks := self._tasks(self.plan.graph.jobs):
            self._typical = ranking.typical_times(self._books.records.values())
        self._scheduler.dispatcher.gate = (
            disk.gate_for(self.plan) if (disk := self._books.disk) else None
        )
        self._scheduler.add(self.plan.graph, tasks, self._typical)
        self._guard(self.plan.graph.jobs)
        self.sweep()

    def _guard(self, jobs: Sequence[Job]) -> None:
        if wards := [job for job in jobs if job.rule.ward]:
            self.guardians = self.guardians or Guardians(self._books, self._task)
            self.guardians.add(wards)

    def sweep(self) -> None:
        outputs.remove_quietly(layout.TRASH)
        inventory = self.plan.inventory
        self._scheduler.dependencies.sweep(
            (self.plan.graph.temporary & inventory.made.keys()) - inventory.absent
        )

    def check(self, task: Task) -> None:
        job, scheduler, inventory = task.job, self._scheduler, self.plan.inventory
        if not scheduler.wants_answer(task):
            return
        try:
            if job.provisional:
                self._grow(task)
                return
            if task.record.withheld and self._takes_withheld(task):
                return
            alongside = task.band.unfinished_parents(task) if task.band else ()
            if alongside and not task.reason:
                task.reason = f"it is handed out with {alongside[0].job.id}, which reruns"
            if not task.reason and (result := task.record.result):
                task.reason = inventory.fingerprint(job).change_since(result.fingerprint)
                if not task.reason:
                    scheduler.skip(task)
                    return
            if task.record.undelivered and self.repeats_copy(task):
                return
            if (inventory.absent or task.band) and (needed := self._needed_again(task)):
                self._revive(task, needed)
            elif job.rule.marks and (problem := planning.protection_problem(job)):
                scheduler.refuse(task, f"{problem}; make it writable to let it be replaced")
            else:
                if self.intermediates:
                    self.intermediates.fetch_inputs(job)
                size = freed = 0.0
                for path in job.inputs:
                    size += (one := inventory.size_and_time(path)[0])
                    freed += one * scheduler.dependencies.readers.share(path)
                declared = partial(job.rule.resources_for, job, int(size))
                scheduler.ready(task, declared, int(freed), int(size))
        except JobyardError as error:
            scheduler.refuse(task, str(error))

    def discard(self, path: str) -> bool:
        inventory, scheduler = self.plan.inventory, self._scheduler
        record = self._books.records[self.plan.graph.producers[path].id]
        if (
            self._keeps(path)
            or path in inventory.absent
            or not scheduler.dependencies.readers.is_spent(path)
        ):
            return False
        if record.state is not State.DONE or not record.result or not record.result.token:
            return False
        store = self._books.store
        states = (state for state in record.result.outputs if state.path == path)
        try:
            if not any(is_unchanged(s) or (s.url and not os.path.lexists(path)) for s in states):
                return False
            if is_url(path):
                store.check_lease()  # a successor may have made it again
                catalogue().remove(path)
            else:
                outputs.remove_at_once(store.gated(path))
        except (OSError, JobyardError) as error:
            words = getattr(error, "strerror", None) or getattr(error, "problem", error)
            self._books.notice(f"Could not delete the temporary {path}: {words}.")
            return False
        store.check_lease()  # or the gate was shut, and the file is still there
        inventory.absent.add(path)
        return True

    def revive_early(self) -> None:
        """A budget may have room to make a deleted file only before it is known to be needed."""
        gate = self._scheduler.dispatcher.gate
        reader = gate.reader_to_serve() if gate and gate.stalled else None
        if reader and (needed := self._needed_again(reader)):
            self._revive(reader, needed)

    def _needed_again(self, task: Task) -> list[Job]:
        """The makers of its deleted inputs, and the finished jobs of its pipeline."""
        job, is_unfinished = task.job, self._scheduler.dependencies.is_unfinished
        band = task.band.members if task.band else ()
        jobs = *self.plan.inventory.absent_producers(job), *self.plan.graph.pipelines.get(job, ())
        coming = {one for one in jobs if one in band and is_unfinished(one)}
        return [one for one in dict.fromkeys(jobs) if one not in coming]

    def _revive(self, task: Task, jobs: Collection[Job]) -> None:
        pipeline = self.plan.graph.pipelines.get(task.job, ())
        piped = f"a pipe connects it to {task.job.id}, which reruns"
        deleted = f"{task.job.id} needs its temporary output, which was deleted"
        self._revived.update(jobs)
        tasks = [self._task(job, piped if job in pipeline else deleted) for job in jobs]
        self._scheduler.dependencies.need(task, tasks)

    def _takes_withheld(self, task: Task) -> bool:
        """A release says that a person has seen to the data that the scheduler left behind."""
        record = task.record
        work, record.withheld = record.withheld, None
        if not work or not record.in_series or work != self.plan.inventory.fingerprint(task.job):
            return False
        record.result, record.cause = Result(work, (), record.token), Cause.SUCCESS
        self._scheduler.skip(task)
        return True

    def _grow(self, task: Task) -> None:
        """Plan the jobs that a provisional one turns out to need, and no others."""
        plan, job, scheduler = self.plan, task.job, self._scheduler
        assert plan.growth
        if not plan.growth.unfold(job):
            self._revive(task, plan.growth.lacking(job))
            return
        jobs = plan.growth.plan_again(job, plan.assessor, scheduler.dependencies.is_unfinished)
        *new, _ = jobs = [*planning.add_builds(plan, self._books, jobs), *jobs]
        self.on_found(jobs)
        record_jobs(jobs, plan, self._books, growing=job)
        tasks = self._tasks(new)
        for one in tasks:
            if one.record.state in IN_FLIGHT:  # from an earlier run, and so on earlier inputs
                self.needs_another_pass = True
                scheduler.stop(one, State.WAITING, "its inputs were made again", by_user=False)
        task.reason = plan.assessment.pending.get(job, "")
        fresh = self._task(job, task.reason)  # its rule may be another now
        task.policy, task.site, task.resources = fresh.policy, fresh.site, fresh.resources
        task.priority = task.priority if job.rule.priority is None else job.rule.priority
        scheduler.dependencies.grow(task, new, tasks, self._typical)
        self._guard(new)
        inventory = plan.inventory
        outputs = (path for one in new for path in one.outputs)
        scheduler.dependencies.sweep(
            p for p in outputs if p in inventory.made and p not in inventory.absent
        )

    def _tasks(self, jobs: Sequence[Job]) -> list[Task]:
        """For those that may have to run."""
        plan, pending = self.plan, self.plan.assessment.pending
        tasks = [self._task(job, pending[job]) for job in jobs if job in pending]
        self.ordering.hides_gpus |= any(task.resources.gpus for task in tasks)
        if plan.growth:  # if these come out different, so may the graph
            self._revived.update(t.job for t in tasks if t.job in plan.growth.consulted)
        for text in planning.notices_of(plan):
            self._books.notice(text)
        return tasks

    def _keeps(self, path: str) -> bool:
        """A budget has no room to keep all for another pass, which makes them again instead."""
        disk = self._books.disk if self._books.is_thrifty else None
        return self.keeps_temporary and (not disk or disk.sizes.is_spared(path))

    def _task(self, job: Job, reason: str) -> Task:
        rule = job.rule
        if (policy := self._policies.get(rule)) is None:
            policy = self._default_policy.overridden_by(rule.policy)
            if rule.uses_checkpoint and not policy.checkpoint:
                policy = msgspec.structs.replace(policy, checkpoint=Checkpoint())
            if rule.policy or rule.uses_checkpoint:
                self._policies[rule] = policy
        record = self._books.records[job.id]
        if (path := rule.record_path(job) or "") != record.record_file:
            record.record_file = path
            self._books.store.jobs[record.row] = record
        if record.state in IN_FLIGHT:
            task = self._scheduler.tasks[job.id]
            if task.stray:
                task.job, task.policy, task.reason = job, policy, reason
                task.declared = planning.foreseen_resources(self.plan, job)
            return task
        resources = planning.foreseen_resources(self.plan, job)
        return Task(job, record, policy, rule.site or self._on, reason=reason, resources=resources)

    def _done(self, task: Task, result: Result) -> None:
        inventory, disk = self.plan.inventory, self._books.disk
        if task.job in self._revived and any(
            (old := inventory.made.get(state.path)) and old.digest != state.digest
            for state in result.outputs
            if not state.digest.startswith(STREAMED)
        ):
            self.needs_another_pass = self.keeps_temporary = True
            if disk:
                disk.sizes.came_out_different(task.job)
        if disk:
            disk.sizes.learn(task.job, result)
        inventory.add(result.outputs)
        if result.token in self._restored:  # an earlier run may have gone on to delete them
            temporary = self.plan.graph.temporary
            gone = (s.path for s in result.outputs if not inventory.find(s.path, s))
            inventory.absent.update(path for path in gone if path in temporary)
