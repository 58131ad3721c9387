"""Carry out the scheduler's instructions that need the plan: check, grow and discard."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Final

from jobyard.control import planning
from jobyard.control.options import Options
from jobyard.control.orders import OrderBuilder
from jobyard.control.planning import Plan, record_jobs, record_plan
from jobyard.control.tracker import AttemptTracker
from jobyard.model.errors import JobyardError
from jobyard.model.files import STREAMED
from jobyard.model.job import LOCAL, Job, Rule
from jobyard.model.outcome import Cause
from jobyard.model.policy import Policy
from jobyard.model.records import IN_FLIGHT, Result, State
from jobyard.model.resources import Resources
from jobyard.plan.staleness import FORCED
from jobyard.plan.temporary_files import TemporaryFiles
from jobyard.schedule import ranking
from jobyard.schedule.task import Task
from jobyard.system.files import empty_trash
from jobyard.system.hasher import HashRequest

if TYPE_CHECKING:  # a run that needs none of these does not pay for importing them
    from jobyard.buffers.manager import BufferManager
    from jobyard.control.cache import CacheLookup
    from jobyard.control.disk import DiskPlan
    from jobyard.control.finalizers import Finalizers
    from jobyard.control.intermediates import Intermediates

ASKS: Final = "the run has a question"


class Execution:
    """One pass over a plan."""

    def __init__(
        self,
        plan: Plan,
        attempts: AttemptTracker,
        options: Options,
        policy: Policy,
        disk: DiskPlan | None,
        storages: Mapping[str, str],
        buffers: Callable[[], BufferManager],
        fit_rules: Callable[[list[Job]], None],
        *,
        keeps_temporary: bool,
    ) -> None:
        """`storages` has the prefix of each site that has one. `fit_rules` prepares the rules of
        the jobs that a growing graph brings."""
        self.plan = plan
        # A rebuilt temporary file came out different, so some finished jobs are stale now.
        self.needs_another_pass = False
        self.keeps_temporary = keeps_temporary
        # A failure from before this time belongs to an earlier run, so its job starts again.
        self.answers_from = time.time() if options.restarts_failed else 0.0
        self.cache: CacheLookup | None = None
        if options.cache.location:
            from jobyard.control.cache import CacheLookup

            self.cache = CacheLookup(options.cache, plan, attempts.notice)
        self.orders = OrderBuilder(plan, attempts, self.cache)
        self.finalizers: Finalizers | None = None  # until a job has one
        self._attempts = attempts
        self._records = attempts.records
        self._scheduler = attempts.scheduler
        self._options = options
        self._default_policy = policy
        self._disk = disk
        self._storages = storages
        self._buffers = buffers
        self._fit_rules = fit_rules
        self._temporary = TemporaryFiles(plan.graph, plan.inventory, self._records)
        self._policies: dict[Rule, Policy] = {}
        self._revived: set[Job] = set()
        self._restored = {token for token, attempt in attempts.open.items() if not attempt.run}
        self._typical: dict[str, float] = {}
        self._intermediates: Intermediates | None = None
        self._awaiting_digests: dict[
            Task, HashRequest
        ] = {}  # checks that need large sources hashed

    @property
    def intermediates(self) -> Intermediates | None:
        """What stays in a site's storage. A growing graph may show only later that any does."""
        if not self._intermediates and (self._storages or self.plan.inventory.uses_storage):
            from jobyard.control.intermediates import Intermediates

            on = self._options.on
            self._intermediates = Intermediates(self.plan, self._attempts, self._storages, on)
        return self._intermediates

    def begin(self) -> None:
        """Store the plan, and hand its jobs to the scheduler."""
        plan = self.plan
        record_plan(plan, self._attempts)
        self._note_requests(plan.graph.jobs)
        if tasks := self._tasks(plan.graph.jobs):
            self._typical = ranking.typical_times(self._records.values())
            self._scheduler.sizing.remember(self._records.values())
        disk_queue = self._disk.queue_for(plan) if self._disk else None
        self._scheduler.add(
            plan.graph, tasks, self._typical, disk_queue, resumes=self._options.resumes
        )
        self._add_finalizers(plan.graph.jobs)
        self.sweep()

    def _note_requests(self, jobs: Sequence[Job]) -> None:
        """Store which temporary files the user wants, and announce the deletion of older ones."""
        for record, paths in self._temporary.requests(jobs):
            self._records.change(record, requested=paths)
        if not self.keeps_temporary:  # or this is a further pass
            for text in self._temporary.notices(jobs, self.plan.assessment.pending):
                self._attempts.notice(text)

    def _add_finalizers(self, jobs: Sequence[Job]) -> None:
        if covered := [job for job in jobs if job.rule.coverage]:
            from jobyard.control.finalizers import Finalizers

            self.finalizers = self.finalizers or Finalizers(self._attempts, self._task)
            self.finalizers.add(covered)

    def sweep(self) -> None:
        """Have the temporary files that no job needs any more deleted."""
        empty_trash()
        inventory = self.plan.inventory
        self._scheduler.dependencies.sweep(
            (self.plan.graph.temporary & inventory.made.keys()) - inventory.absent
        )

    @property
    def is_busy(self) -> bool:
        """Whether a job is waiting for its sources to be hashed."""
        waiting = (task.record.state is State.WAITING for task in self._awaiting_digests)
        return not self._scheduler.halted and any(waiting)

    def resume_checks(self) -> None:
        for task in [task for task, reading in self._awaiting_digests.items() if reading.is_over()]:
            del self._awaiting_digests[task]
            self.check(task, has_waited=True)

    def check(self, task: Task, *, has_waited: bool = False) -> None:
        """Answer a `Check`: skip the job, make it ready, or bring back what it needs."""
        job, scheduler, inventory = task.job, self._scheduler, self.plan.inventory
        if not scheduler.wants_answer(task) or self.plan.questions.open:
            return
        try:
            if job.provisional:
                self._grow(task)
                return
            if not has_waited and (unread := inventory.unread_sources(job)):
                reading = inventory.hasher.start(unread)
                if not task.group and not self._disk:  # these decide by all answers together
                    self._awaiting_digests[task] = reading
                    return
                inventory.hasher.wait(reading)
            if task.record.withheld and self._takes_withheld(task):
                return
            alongside = task.group.unfinished_parents(task) if task.group else ()
            if alongside and not task.reason:
                task.reason = f"it is handed out with {alongside[0].job.id}, which reruns"
            if not task.reason and (result := task.record.result):
                self.orders.backups.move_out_of_reach(job)
                task.reason = self.plan.assessor.check_again(job, result)
                if self._stops_to_ask():
                    return
                if self.plan.questions.kept or self.plan.questions.remade:
                    record_jobs([job], self.plan, self._attempts, growing=job)
                self._give_notices()
                if not task.reason:
                    scheduler.skip(task)
                    return
            if task.record.undelivered and self._buffers().repeats_copy(task, inventory):
                return
            if job.rule.has_logs:
                planning.check_old_logs(self.plan, job)
            if task.uses_cache or task.cache_hit:
                self._look_in_cache(task)
            needs_inputs = (inventory.absent or task.group) and not task.cache_hit
            if needs_inputs and (needed := self._needed_again(task)):
                self._revive(task, needed)
            elif job.rule.marks and (problem := planning.protection_problem(job)):
                scheduler.refuse(task, f"{problem}; make it writable to let it be replaced")
            elif task.cache_hit:
                scheduler.ready(task, lambda _: Resources(), 0, 0)
            else:
                if self.intermediates:
                    self.intermediates.fetch_inputs(job)
                size = freed = 0.0
                for path in job.inputs:
                    size += (one := inventory.size_and_time(path)[0])
                    freed += one * scheduler.dependencies.share_freed(path)
                declared = partial(job.rule.resources_for, job, int(size))
                scheduler.ready(task, declared, int(freed), int(size))
                self._note_asks(task)
        except JobyardError as error:
            scheduler.refuse(task, str(error))

    def _look_in_cache(self, task: Task) -> None:
        """Find the job an entry, which this machine then copies; or else give it its own site."""
        job, record, hit = task.job, task.record, None
        may_hit = task.uses_cache and not (task.reason == FORCED or record.forced)
        if may_hit and self.cache and not self._options.submit_all:
            hit = self.cache.hit_for(job)
        task.cache_hit, task.site = hit, LOCAL if hit else job.rule.site or self._options.on

    def note_result(self, job: Job | None, result: Result) -> None:
        """Take in a job's outputs, before its children are checked. Another run's has no `job`."""
        inventory, disk, producers = self.plan.inventory, self._disk, self.plan.graph.producers
        if not (job := job or (producers.get(result.outputs[0].path) if result.outputs else None)):
            return
        if job in self._revived and any(
            (old := inventory.made.get(state.path)) and old.version != state.version
            for state in result.outputs
            if not state.digest.startswith(STREAMED)
        ):
            self.needs_another_pass = self.keeps_temporary = True
            if disk:
                disk.sizes.came_out_different(job)
        if disk:
            disk.sizes.learn(job, result)
        inventory.add(result.outputs)
        self.orders.backups.note_result(job)
        self._scheduler.dependencies.sweep(self._temporary.note_changes(job.outputs))
        if result.token in self._restored:  # an earlier run may have gone on to delete them
            temporary = self.plan.graph.temporary
            gone = (s.path for s in result.outputs if not inventory.find(s.path, s))
            inventory.absent.update(path for path in gone if path in temporary)

    def discard(self, path: str, delete: Callable[[str], bool]) -> bool:
        """Have a temporary file deleted, if it is still spent and as its job made it."""
        inventory, scheduler = self.plan.inventory, self._scheduler
        record = self._records[self.plan.graph.producers[path].id]
        if (
            self._keeps(path)
            or path in inventory.absent
            or not scheduler.dependencies.is_spent(path)
        ):
            return False
        try:
            if record.state is not State.DONE or not self._temporary.may_go(path):
                return False
        except (OSError, JobyardError) as error:
            self._attempts.notice(f"Could not look at the temporary {path}: {error}.")
            return False
        if not delete(path):
            return False
        gone = [path, *self._temporary.within(path)]
        inventory.absent.update(gone)
        scheduler.dependencies.sweep(self._temporary.note_changes(gone))
        return True

    def keep_to_disk_budget(self) -> None:
        if (disk := self._disk) and (disk_queue := disk.disk_queue):
            # There may be room to make a deleted file only before it is known to be needed.
            reader = disk_queue.reader_to_serve() if disk_queue.stalled else None
            if reader and (needed := self._needed_again(reader)):
                self._revive(reader, needed)
            disk.store_turns()

    def _needed_again(self, task: Task) -> list[Job]:
        """The makers of its deleted inputs, and the finished jobs of its pipeline."""
        job, is_unfinished = task.job, self._scheduler.dependencies.is_unfinished
        group = task.group.members if task.group else ()
        jobs = *self.plan.inventory.absent_producers(job), *self.plan.graph.pipelines.get(job, ())
        coming = {one for one in jobs if one in group and is_unfinished(one)}
        return [one for one in dict.fromkeys(jobs) if one not in coming]

    def _revive(self, task: Task, jobs: Collection[Job]) -> None:
        pipeline = self.plan.graph.pipelines.get(task.job, ())
        piped = f"a pipe connects it to {task.job.id}, which reruns"
        deleted = f"{task.job.id} needs its output, which was deleted"
        self._revived.update(jobs)
        tasks = [self._task(job, piped if job in pipeline else deleted) for job in jobs]
        self._scheduler.dependencies.need(task, tasks)

    def _takes_withheld(self, task: Task) -> bool:
        """Take a released job as done: a person has seen to the data that was not staged out."""
        record = task.record
        work = record.withheld
        self._records.change(record, withheld=None)
        if not work or not record.in_series:
            return False
        if self.plan.inventory.fingerprint(task.job).change_since(work):
            return False
        self._records.change(record, result=Result(work, (), record.token), cause=Cause.SUCCESS)
        self._scheduler.skip(task)
        return True

    def _grow(self, task: Task) -> None:
        """Plan the jobs that a provisional one turns out to need, and no others."""
        plan, job, scheduler = self.plan, task.job, self._scheduler
        assert plan.growth
        plan.growth.unlinked.clear()
        if not plan.growth.unfold(job):
            self._revive(task, plan.growth.lacking(job))
            return
        plan.admission.admit([job], plan.graph)
        jobs = plan.growth.plan_again(job, plan.assessor, scheduler.dependencies.is_unfinished)
        if self._stops_to_ask():  # the next run finds these jobs again, before it starts any
            del plan.graph.jobs[len(plan.graph.jobs) - len(jobs) + 1 :]
            return
        *new, _ = jobs = [*planning.add_builds(plan, self._attempts, jobs), *jobs]
        self._fit_rules(jobs)
        record_jobs(jobs, plan, self._attempts, growing=job)
        self._note_requests(new)
        tasks = self._tasks(new)
        for one in tasks:
            if one.record.state in IN_FLIGHT:  # from an earlier run, and so on earlier inputs
                self.needs_another_pass = True
                scheduler.stop(one, State.WAITING, "its inputs were made again", by_user=False)
        task.reason = plan.assessment.pending.get(job, "")
        fresh = self._task(job, task.reason)  # its rule may be another now
        task.policy, task.site, task.resources = fresh.policy, fresh.site, fresh.resources
        task.uses_cache = fresh.uses_cache
        task.priority = task.priority if job.rule.priority is None else job.rule.priority
        scheduler.dependencies.grow(task, new, tasks, self._typical)
        for freed, lost in plan.growth.unlinked:
            planning.record_parents(freed, self._records)
            scheduler.dependencies.unlink(freed, lost)
        self._add_finalizers(new)
        inventory = plan.inventory
        outputs = (path for one in new for path in one.outputs)
        scheduler.dependencies.sweep(
            p for p in outputs if p in inventory.made and p not in inventory.absent
        )

    def _tasks(self, jobs: Sequence[Job]) -> list[Task]:
        """Make the scheduler's tasks for those of the jobs that may have to run."""
        plan, pending = self.plan, self.plan.assessment.pending
        tasks = [self._task(job, pending[job]) for job in jobs if job in pending]
        self.orders.hides_gpus |= any(task.resources.gpus for task in tasks)
        if plan.growth:  # if these come out different, so may the graph
            self._revived.update(t.job for t in tasks if t.job in plan.growth.consulted)
        self._give_notices()
        return tasks

    def _give_notices(self) -> None:
        for text in planning.notices_of(self.plan):
            self._attempts.notice(text)

    def _stops_to_ask(self) -> bool:
        """Start nothing new if a question has come up that could not be known beforehand."""
        if self.plan.questions.open:
            self._scheduler.halt(ASKS)
        return bool(self.plan.questions.open)

    def _keeps(self, path: str) -> bool:
        """Whether a temporary file stays for another pass. Under a budget, most are made again."""
        disk = self._disk if self._options.disk is not None else None
        return self.keeps_temporary and (not disk or disk.sizes.is_spared(path))

    def _task(self, job: Job, reason: str) -> Task:
        rule = job.rule
        if (policy := self._policies.get(rule)) is None:
            policy = planning.policy_of(rule, self._default_policy)
            if rule.policy or rule.uses_checkpoint:
                self._policies[rule] = policy
        record = self._records[job.id]
        if (path := rule.record_path(job) or "") != record.record_file:
            self._records.change(record, record_file=path)
        if (known := self._scheduler.tasks.get(job.id)) and known.client:
            self._scheduler.drop(known)  # a joined run wants it too
        if record.state in IN_FLIGHT and known:
            task = known
            if task.is_orphan:
                task.job, task.policy, task.reason = job, policy, reason
                task.declared = planning.foreseen_resources(self.plan, job)
                task.uses_cache = bool(rule.cache and self.cache)
            return task
        resources = planning.foreseen_resources(self.plan, job)
        site = rule.site or self._options.on
        task = Task(job, record, policy, site, reason=reason, resources=resources)
        task.uses_cache = bool(rule.cache and self.cache)
        self._note_asks(task)
        return task

    def _note_asks(self, task: Task) -> None:
        record = task.record
        if task.resources != record.asks or task.site != record.site:
            self._records.change(record, asks=task.resources, site=task.site)
