"""Which jobs wait for which, and what becomes of that when the graph changes in mid-run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from jobyard.model.job import Job
from jobyard.model.records import State
from jobyard.plan.graph import Graph
from jobyard.schedule import ranking
from jobyard.schedule.core import SchedulerCore
from jobyard.schedule.dispatcher import Dispatcher
from jobyard.schedule.task import Discard, Grew, Task
from jobyard.schedule.temporary import Readers


class Dependencies:
    def __init__(self, scheduler: SchedulerCore, dispatcher: Dispatcher, graph: Graph) -> None:
        self.readers = Readers(graph)
        self._scheduler, self._dispatcher = scheduler, dispatcher

    def link(self, tasks: Sequence[Task]) -> None:
        known = self._scheduler.tasks
        for task in tasks:
            for parent in task.job.awaited:
                if (blocker := known.get(parent.id)) and not blocker.client:
                    self._block(task, blocker)
        for task in known.values():
            if not task.client:
                self.readers.add(task)

    def finish(self, task: Task) -> None:
        """Release the children of a job that is done, and discard the files that it last needed."""
        self._discard(self.readers.finish(task))
        children, task.children = task.children or (), None
        for child in children:
            child.blockers -= not _are_grouped(child, task)
            self._scheduler.advance(child)

    def grow(
        self, task: Task, jobs: Sequence[Job], tasks: Sequence[Task], typical: Mapping[str, float]
    ) -> None:
        """Add the `jobs` that a provisional job needs, parents first, in answer to `Check`.

        `tasks` are those of them that may have to run.
        """
        scheduler = self._scheduler
        scheduler.tasks.update((one.job.id, one) for one in tasks)
        new = set(tasks)
        self._dispatcher.enrol([*tasks, task])
        for one in (*tasks, task):
            for parent in one.job.awaited:
                blocker = scheduler.tasks.get(parent.id)
                if blocker and (blocker in new or self.is_unfinished(parent)):
                    self._block(one, blocker)
        ranking.rank(tasks, typical)
        # One that was done is counted as it is reopened.
        scheduler.instructions.append(Grew(sum(t.record.state is not State.DONE for t in tasks)))
        self._discard(self.readers.grow(task, jobs, tasks))
        if disk_queue := self._dispatcher.disk_queue:
            disk_queue.grow(tasks)
        scheduler.open(tasks)
        task.checking = False
        scheduler.advance(task)

    def is_unfinished(self, job: Job) -> bool:
        task = self._scheduler.tasks.get(job.id)
        return task is not None and not task.client and task.record.state is not State.DONE

    def need(self, task: Task, producers: Iterable[Task]) -> None:
        """Make a job wait for finished ones to run again, as their temporary outputs are gone."""
        scheduler = self._scheduler
        task.checking = False
        for new in producers:
            known = scheduler.tasks.get(new.job.id)
            # A finished orphan has neither the graph's job nor its policy, so it is replaced.
            if known and not (known.is_orphan and known.record.state is State.DONE):
                known.reason, new = new.reason, known
                if new.record.state is not State.DONE:
                    self._block(task, new)
                    continue
            else:
                scheduler.tasks[new.job.id] = new
                scheduler.tally.add(new)
                self._dispatcher.enrol([new])
            new.priority, new.rank = task.priority, task.rank
            self._rerun_producer(new)
        if task.group:
            scheduler.advance(task)

    def unblock(self, task: Task, blockers: Iterable[Task]) -> None:
        """Let a job start although these, of its parents, will not be done."""
        for blocker in blockers:
            if blocker.children and task in blocker.children:
                blocker.children.remove(task)
                task.blockers -= not _are_grouped(task, blocker)
        self._scheduler.advance(task)

    def unlink(self, job: Job, former_parents: Iterable[Job]) -> None:
        """Let a job start without these, which are no longer its parents."""
        tasks = self._scheduler.tasks
        if task := tasks.get(job.id):
            self.unblock(task, [tasks[one.id] for one in former_parents if one.id in tasks])

    def redo(self, task: Task, ancestors: Sequence[Task]) -> None:
        """Run these ancestors again before `task`, whatever became of them."""
        scheduler = self._scheduler
        for one in ancestors:
            if scheduler.tasks.get(one.job.id) is not one:
                scheduler.tasks[one.job.id] = one
                scheduler.tally.add(one)
        blocked = {one: set(one.children or ()) for one in ancestors}
        for one in (*ancestors, task):
            for parent in one.job.awaited:
                blocker = scheduler.tasks.get(parent.id)
                if blocker in blocked and one not in blocked[blocker]:
                    self._block(one, blocker)
        for one in ancestors:
            scheduler.reopen(one)

    def is_spent(self, path: str) -> bool:
        """Whether no job is left to read this temporary file."""
        return self.readers.is_spent(path)

    def share_freed(self, path: str) -> float:
        """How much of this input one more finished reader brings closer to deletion."""
        return self.readers.share(path)

    def sweep(self, paths: Iterable[str]) -> None:
        """Discard those of these temporary files that an earlier run left behind."""
        self._discard([path for path in paths if self.readers.is_spent(path)])

    def free_stalled_disk(self) -> None:
        """If the disk budget is stuck, discard what is kept only for jobs not yet known."""
        disk_queue = self._dispatcher.disk_queue
        if disk_queue and disk_queue.stalled and self.readers.keeps_for_provisional:
            self.readers.keeps_for_provisional = False  # they can have it made again
            self.sweep(disk_queue.budget.files_held())

    def release_producers(self, reader: Task) -> None:
        """Release the producers that waited for a reader's attempt. They go before its next."""
        producers, reader.delays, reader.idle_since = reader.delays, (), None
        for producer in producers:
            if reader.record.state is not State.DONE:
                self._block(reader, producer)
            producer.blockers -= 1
            self._scheduler.advance(producer)

    def _discard(self, paths: list[str]) -> None:
        self._scheduler.instructions += map(Discard, paths)
        if disk_queue := self._dispatcher.disk_queue:
            disk_queue.expect_deletion(paths)

    def _rerun_producer(self, producer: Task) -> None:
        """Run a finished job again. Its outputs are never rewritten and read at the same time."""
        scheduler = self._scheduler
        for reader in self.readers.of(producer.job):
            if reader in scheduler.in_flight:
                reader.delays += (producer,)
                producer.blockers += 1
            else:
                self._block(reader, producer)
                self._dispatcher.withdraw(reader)
                reader.idle_since = None
        for parent in producer.job.parents:  # one may be being made again too
            if self.is_unfinished(parent):
                self._block(producer, scheduler.tasks[parent.id])
        self.readers.add(producer)
        scheduler.reopen(producer)

    @staticmethod
    def _block(task: Task, blocker: Task) -> None:
        task.blockers += not _are_grouped(task, blocker)
        if blocker.children is None:
            blocker.children = []
        blocker.children.append(task)


def _are_grouped(task: Task, parent: Task) -> bool:
    """Whether a job shares its parent's group, and so may be handed out before that is done."""
    return task.group is not None and task.group is parent.group and not task.job.provisional
