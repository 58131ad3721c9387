"""The scheduler of a run that has joined another controller."""

from __future__ import annotations

from jobyard.model.outcome import Outcome
from jobyard.model.records import State
from jobyard.model.resources import Resources
from jobyard.schedule.ready import Demand
from jobyard.schedule.scheduler import Scheduler
from jobyard.schedule.task import LEGAL_MOVES, Task


class FollowingScheduler(Scheduler):
    """Hands out every job that is ready. Resources and policies are the controller's to mind."""

    def demand(self, task: Task, resources: Resources) -> Demand:
        return (("cores", 0),)

    def sized(self, task: Task, stated: Resources) -> Resources:
        return stated

    def follow(self, task: Task, state: State, reason: str, outcome: Outcome | None) -> None:
        """Move a job to the state that the controller has given it."""
        if task in self.in_flight:
            self.vacate(task)
        elif task.record.state is state:
            if task.ticket:  # it was found ready before this news
                self.recall(task)
            return
        elif state not in LEGAL_MOVES[task.record.state]:
            self.move(task, State.WAITING)
        if state is State.DONE and task.tally and task.record.seconds is not None:
            task.tally.observe(task.record.seconds)
        self.move(task, state, reason, outcome)

    def _review(self, task: Task) -> None:
        pass
