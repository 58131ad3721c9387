"""Which jobs wait for which, and what becomes of that when the graph changes in mid-run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from jobyard.model.job import Job
from jobyard.model.records import State
from jobyard.plan.graph import Graph
from jobyard.schedule import ranking
from jobyard.schedule.task import Discard, Grew, Task
from jobyard.schedule.temporary import Readers

if TYPE_CHECKING:
    from jobyard.schedule.scheduler import Scheduler


class Dependencies:
    def __init__(self, scheduler: Scheduler, graph: Graph) -> None:
        self.readers = Readers(graph)
        self._scheduler = scheduler

    def link(self, tasks: Sequence[Task]) -> None:
        known = self._scheduler.tasks
        for task in tasks:
            for parent in task.job.awaited:
                if blocker := known.get(parent.id):
                    self._block(task, blocker)
        for task in known.values():
            self.readers.add(task)

    def finish(self, task: Task) -> None:
        """It is done."""
        self._discard(self.readers.finish(task))
        children, task.children = task.children or (), None
        for child in children:
            child.blockers -= not _are_banded(child, task)
            self._scheduler.advance(child)

    def grow(
        self, task: Task, jobs: Sequence[Job], tasks: Sequence[Task], typical: Mapping[str, float]
    ) -> None:
        """Answers `Check` for a provisional job: it needs these new `jobs`, parents first.
        `tasks` are those of them that may have to run."""
        scheduler = self._scheduler
        scheduler.tasks.update((one.job.id, one) for one in tasks)
        new = set(tasks)
        scheduler.dispatcher.enrol([*tasks, task])
        for one in (*tasks, task):
            for parent in one.job.awaited:
                blocker = scheduler.tasks.get(parent.id)
                if blocker and (blocker in new or self.is_unfinished(parent)):
                    self._block(one, blocker)
        ranking.rank(tasks, typical)
        scheduler.instructions.append(Grew(len(tasks)))
        self._discard(self.readers.grow(task, jobs, tasks))
        if gate := scheduler.dispatcher.gate:
            gate.grow(tasks)
        scheduler.open(tasks)
        task.checking = False
        scheduler.advance(task)

    def is_unfinished(self, job: Job) -> bool:
        task = self._scheduler.tasks.get(job.id)
        return task is not None and task.record.state is not State.DONE

    def need(self, task: Task, producers: Iterable[Task]) -> None:
        """These finished jobs must run again first, because their temporary outputs are gone."""
        scheduler = self._scheduler
        task.checking = False
        for new in producers:
            known = scheduler.tasks.get(new.job.id)
            # A finished stray has neither the graph's job nor its policy, so it is replaced.
            if known and not (known.stray and known.record.state is State.DONE):
                known.reason, new = new.reason, known
                if new.record.state is not State.DONE:
                    self._block(task, new)
                    continue
            else:
                scheduler.tasks[new.job.id] = new
                scheduler.tally.add(new)
                scheduler.dispatcher.enrol([new])
            new.priority, new.rank = task.priority, task.rank
            self._revive(new)
        if task.band:
            scheduler.advance(task)

    def unblock(self, task: Task, blockers: Iterable[Task]) -> None:
        """Let a job start although these, of its parents, will not be done."""
        for blocker in blockers:
            if blocker.children and task in blocker.children:
                blocker.children.remove(task)
                task.blockers -= 1
        self._scheduler.advance(task)

    def redo(self, task: Task, ancestors: Sequence[Task]) -> None:
        """These run again before `task` does, whatever became of them."""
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

    def sweep(self, paths: Iterable[str]) -> None:
        """Discard those of these temporary files that an earlier run left behind."""
        self._discard([path for path in paths if self.readers.is_spent(path)])

    def give_way(self, reader: Task) -> None:
        """Its attempt is over. The producers that waited for that go before any other."""
        producers, reader.delays, reader.idle_since = reader.delays, (), None
        for producer in producers:
            if reader.record.state is not State.DONE:
                self._block(reader, producer)
            producer.blockers -= 1
            self._scheduler.advance(producer)

    def _discard(self, paths: list[str]) -> None:
        self._scheduler.instructions += map(Discard, paths)
        if gate := self._scheduler.dispatcher.gate:
            gate.expect_deletion(paths)

    def _revive(self, producer: Task) -> None:
        """Its outputs must not be rewritten under a reader, nor read while they are."""
        scheduler = self._scheduler
        for reader in self.readers.of(producer.job):
            if reader in scheduler.in_flight:
                reader.delays += (producer,)
                producer.blockers += 1
            else:
                self._block(reader, producer)
                scheduler.dispatcher.withdraw(reader)
                reader.idle_since = None
        for parent in producer.job.parents:  # one may be being made again too
            if self.is_unfinished(parent):
                self._block(producer, scheduler.tasks[parent.id])
        self.readers.add(producer)
        scheduler.reopen(producer)

    @staticmethod
    def _block(task: Task, blocker: Task) -> None:
        task.blockers += not _are_banded(task, blocker)
        if blocker.children is None:
            blocker.children = []
        blocker.children.append(task)


def _are_banded(task: Task, parent: Task) -> bool:
    """If so, it may be handed out before its parent is done."""
    return task.band is not None and task.band is parent.band and not task.job.provisional
