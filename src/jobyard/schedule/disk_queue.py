"""Hold ready jobs back until the disk budget has booked their temporary outputs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from heapq import heapify, heappop, heappush, nlargest
from typing import Final

from jobyard.model.job import Job
from jobyard.model.records import IN_FLIGHT, State
from jobyard.plan.graph import Graph
from jobyard.schedule.disk import DiskBudget, DiskStep
from jobyard.schedule.disk_ties import stuck_with
from jobyard.schedule.ready import ReadyQueue, withdraw
from jobyard.schedule.task import Task

_PARKED: Final = (("disk", 1),)
_LOOK_AHEAD: Final = 8  # jobs that may be refused before those behind them wait too
_SMALL: Final = 200  # jobs; planning for so few costs too little to put off
_SECONDS_A_JOB: Final = 0.001  # between plans, which keeps them to a few percent of the time
_STUCK: Final = frozenset({State.FAILED, State.CANCELLED, State.HELD})

Parked = tuple[Task, int, int]  # with the bytes that it frees and the size of its inputs


class DiskQueue:
    """Queues ready jobs, and lets each through when the budget has booked it.

    `standby` are jobs that are done, but run again if their deleted outputs are needed.
    """

    def __init__(
        self,
        budget: DiskBudget,
        graph: Graph,
        standby: Collection[Job] = (),
        *,
        leads: bool = False,
    ) -> None:
        self.budget = budget
        self._deleting: set[str] = set()
        self.has_news = False
        self.stalled = False  # no job can be booked, and nothing has happened since
        self._graph = graph
        self._standby = set(standby)
        self._leads = leads  # its order replaces that of the critical path
        self._unfinished: dict[Job, Task] = {}
        self._deciding: set[Job] = set()  # those that lead to jobs which are not yet known
        self._growths: list[list[Job]] = []  # until their sizes are known
        self._largest_growth: int | None = None  # the temporary bytes of one decision's jobs
        self._queue = ReadyQueue({})  # in the run's own order
        self._by_turn: list[tuple[int, int, Task]] = []
        self._parked: dict[Task, Parked] = {}
        self._probe: Task | None = None  # the one job that may have outputs of unknown size
        self._reserve = self._planned_for = 0
        self._planned_at = 0.0
        self._outdated = self._any_stuck = self._any_unknown = False

    @property
    def waiting(self) -> int:
        return self._queue.waiting

    def open(self, tasks: Iterable[Task], recall: Callable[[Task], None], now: float) -> None:
        """Start from the plan that the budget has made. `recall` has a job checked again."""
        self._recall = recall
        self._unfinished = {task.job: task for task in tasks}
        self._take_plan(now)

    def grow(self, tasks: Sequence[Task]) -> None:
        """Add the new jobs that make a provisional job's inputs. They wait for the next plan."""
        self._unfinished.update((task.job, task) for task in tasks)
        self._growths.append([task.job for task in tasks])
        self._outdated = True
        self._note_change()

    def expect_deletion(self, paths: Sequence[str]) -> None:
        if paths:
            self._deleting.update(paths)
            self._note_change()

    def _note_change(self) -> None:
        self.has_news, self.stalled = True, False

    def lets_through(self, task: Task, freed: int, input_size: int) -> bool:
        """Whether a ready job may go on at once. If not, it waits here."""
        budget, step = self.budget, self.budget.steps.get(task.job)
        self._outdated |= step is None
        if step and step.turn and step.makes:
            budget.look_again(step)
        if self._leads and step and freed and freed >= step.grows:
            task.rank = 1  # above every turn
        if budget.limit is None or (step and not step.turn):
            return True
        self._note_change()
        if step and self._is_premature(task, step):
            return False
        if step and task.group:
            mates = (task.group.members.get(job) for job in step.jobs if job is not task.job)
            if not all(mate in task.group.ready for mate in mates):
                return True  # it cannot start before the last of its pipeline, which asks for all
        if step and not step.grows:
            budget.book(step)
            return True
        task.demand = _PARKED
        self._queue.add(task, freed, input_size)
        self._parked[task] = task, freed, input_size
        if step:
            heappush(self._by_turn, (step.turn, task.ticket, task))
        return False

    def settle(self, task: Task) -> None:
        """Take note that a job is no longer queued or running."""
        self._parked.pop(task, None)
        if task.record.state is State.DONE:
            self._unfinished.pop(task.job, None)
            self._standby.discard(task.job)
        elif not task.is_orphan:
            self._unfinished[task.job] = task  # it may have been revived
        if self.budget.limit is not None:
            self._outdated |= task.record.state is State.DONE and self.budget.finish(task.job)
            self._note_change()

    def deleted(self, path: str) -> None:
        """Take note that a file has been deleted, or cannot be."""
        self._deleting.discard(path)
        if self.budget.limit is not None:
            if self._graph.producers[path] not in self.budget.steps:  # it may have been revived
                self.budget.recount(path)
            self._note_change()

    def admit(
        self, now: float, could_start: Callable[[Task], bool], is_idle: Callable[[], bool]
    ) -> Iterator[Parked]:
        """Book jobs. The caller starts what it can after each, which `could_start` then shows."""
        jobs = self._planned_for
        if self._outdated and (jobs <= _SMALL or now - self._planned_at >= jobs * _SECONDS_A_JOB):
            self._plan_again(now)
        if self.has_news:
            self.has_news = False
            yield from self._with_room_to_spare()
            yield from self._in_turn(could_start)
        if not self.stalled and not self._deleting and self.waiting and is_idle():
            self._plan_again(now)
            yield from self._in_turn(lambda _: True, most=1)
            if self._any_stuck and is_idle():
                self._plan_again(now, without_stuck=True)
                yield from self._in_turn(lambda _: True, most=1)
            if self._deciding and is_idle():  # the turns before theirs may be of jobs on standby
                deciding, self._deciding = self._deciding, set()
                yield from self._in_turn(lambda _: True, most=1)
                self._deciding = deciding
            self.stalled = is_idle()
            self.has_news = not self.stalled

    def reader_to_serve(self) -> Task | None:
        """If the next job in the sequence is on standby, find an unfinished one that needs it."""
        first = min(self.budget.unbooked(), key=lambda step: step.turn, default=None)
        leads = {job for job in first.jobs if job not in self._unfinished} if first else set()
        for job in self.budget.steps:
            if job not in leads and not leads.isdisjoint(job.parents):
                if job in self._unfinished:
                    return self._unfinished[job]
                leads.add(job)
        return None

    def _with_room_to_spare(self) -> Iterator[Parked]:
        """Book jobs in the run's own order, while there is room left to keep all cores busy."""
        while self.waiting and not self._any_unknown:
            task = self._best()
            if not self._allows(task, self._reserve):
                return
            yield self._book(task)

    def _in_turn(self, could_start: Callable[[Task], bool], most: int = -1) -> Iterator[Parked]:
        heap = self._by_turn
        refused: list[tuple[int, int, Task]] = []
        while heap and most and len(refused) < _LOOK_AHEAD:
            _, ticket, task = heap[0]
            if task.ticket != ticket:
                heappop(heap)
            elif self._is_premature(task, self.budget.steps[task.job]):
                withdraw(task)
            elif not could_start(task) or self._waits_for_probe(task):
                break
            elif (best := self._best()).priority > task.priority and self._allows(best):
                yield self._book(best)
            elif self._allows(task):
                most -= 1
                yield self._book(task)
            else:
                refused.append(heappop(heap))
        for entry in refused:
            heappush(heap, entry)

    def _best(self) -> Task:
        task: Task = self._queue.shapes[_PARKED].first_task()
        return task

    def _is_premature(self, task: Task, step: DiskStep) -> bool:
        """Whether a group's member must wait: it gets room only with its parents, or after them."""
        if not task.group:
            return False
        steps, ready = self.budget.steps, task.group.ready
        return any(
            (other := steps.get(parent.job)) is not step
            and (other is None or other.turn or parent not in ready)
            for parent in task.group.unfinished_parents(task)
        )

    def _waits_for_probe(self, task: Task) -> bool:
        step = self.budget.steps[task.job]
        if step.unknown:
            self.budget.look_again(step)
        probe = self._probe
        if not step.unknown or probe is None:
            return False
        is_ready = probe.ticket or (probe.group and probe in probe.group.ready)
        return bool(is_ready) or probe.record.state in IN_FLIGHT

    def _allows(self, task: Task, spare: int = 0) -> bool:
        budget, step = self.budget, self.budget.steps.get(task.job)
        if step is None or self._is_premature(task, step) or self._waits_for_probe(task):
            return False
        if not budget.fits(step):
            return False
        room: int | None = spare
        if task.job in self._deciding:  # the jobs that it decides will need room too
            room = None if self._largest_growth is None else spare + self._largest_growth
        if room is not None and budget.is_safe(step, room):
            return True
        # Sizes that were guessed too high may yet fit, and the job whose turn it is does no harm.
        return not spare and not self._any_stuck and budget.is_next(step)

    def _book(self, task: Task) -> Parked:
        step = self.budget.steps[task.job]
        self.budget.book(step)
        if step.unknown:
            self._probe = task
        withdraw(task)
        return self._parked.pop(task)

    def _plan_again(self, now: float, *, without_stuck: bool = False) -> None:
        tasks, booked = self._unfinished, self._still_booked()
        jobs = dict.fromkeys(tasks)
        readers = [job for job in tasks if job not in booked] if self._standby else []
        while readers:
            makers = [p for p in readers.pop().parents if p in self._standby and p not in jobs]
            jobs |= dict.fromkeys(makers)
            readers += makers
        stuck = [job for job, task in tasks.items() if task.record.state in _STUCK]
        self._any_stuck = bool(stuck)
        postponed = stuck_with(stuck, jobs, self._graph) if without_stuck else set()
        wanted = [job for job in jobs if job not in postponed]
        self.budget.plan(self._graph, wanted, booked, postponed)
        self._take_plan(now)

    def _still_booked(self) -> set[Job]:
        """Find the jobs that keep their room. One that now waits for an unbooked job loses it."""
        steps, tasks = self.budget.steps, self._unfinished
        booked = {job for job, task in tasks.items() if task.record.state in IN_FLIGHT}
        idle = [job for job, step in steps.items() if not step.turn and job not in booked]
        for job in idle:  # parents first
            mates = [tasks[mate] for mate in steps[job].jobs if mate in tasks]
            awaited = {p for mate in mates for p in mate.job.parents if p in tasks}
            if awaited.difference(steps[job].jobs) <= booked and not any(
                mate.blockers or mate.record.state in _STUCK for mate in mates
            ):
                booked.add(job)
            elif (task := tasks.get(job)) and task.group and task in task.group.ready:
                self._recall(task)
        return booked

    def _take_plan(self, now: float) -> None:
        steps = self.budget.steps
        self._outdated, self._planned_at, self._planned_for = False, now, len(steps)
        self._any_unknown = any(step.unknown for step in steps.values())
        self._foresee_growth(steps)
        self._reserve = self._room_for_all_cores()
        self._by_turn = [
            (steps[task.job].turn, task.ticket, task)
            for task in self._parked
            if task.shape and task.shape.queue is self._queue and task.job in steps
        ]
        heapify(self._by_turn)
        self._note_change()
        if self._leads and any(step.makes for step in steps.values()):
            self._rank(steps)

    def _foresee_growth(self, steps: dict[Job, DiskStep]) -> None:
        self._deciding.clear()
        for job in reversed(steps):
            if job.provisional or job in self._deciding:
                self._deciding.update(job.parents)
        growths, self._growths = self._growths, []
        for jobs in growths:
            sizes = [size for job in jobs for size in self.budget.sizes.expected(job).values()]
            if None in sizes:
                self._growths.append(jobs)
            else:
                self._largest_growth = max(self._largest_growth or 0, sum(filter(None, sizes)))

    def _room_for_all_cores(self) -> int:
        growths = [step.grows for step in self.budget.unbooked()]
        lack = self.budget.held + sum(growths) - (self.budget.limit or 0)
        return max(0, min(lack, sum(nlargest(self.budget.cores, growths))))

    def _rank(self, steps: dict[Job, DiskStep]) -> None:
        for job, step in reversed(steps.items()):
            if task := self._unfinished.get(job):
                task.rank = -step.turn
                if task.children:
                    task.unlocks = max([(child.priority, child.rank) for child in task.children])
