"""What the scheduler's two parts, `Dispatcher` and `Dependencies`, may use of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from jobyard.model.records import State
from jobyard.model.resources import Resources
from jobyard.schedule.capacity import Capacity
from jobyard.schedule.pilots import PilotPool
from jobyard.schedule.ready import Demand
from jobyard.schedule.selection import Selector
from jobyard.schedule.tally import Tally
from jobyard.schedule.task import Instruction, Task


class SchedulerCore(Protocol):
    """The state of a run, and the calls that change a job's state."""

    now: float
    halted: str
    capacity: Capacity
    selector: Selector
    pools: dict[str, PilotPool]
    tally: Tally
    tasks: dict[str, Task]
    in_flight: dict[Task, None]
    sleeping: set[Task]
    instructions: list[Instruction]

    def demand(self, task: Task, resources: Resources) -> Demand: ...
    def open(self, tasks: Sequence[Task]) -> None: ...
    def reopen(self, task: Task) -> None: ...
    def advance(self, task: Task) -> None: ...
    def move(self, task: Task, state: State) -> None: ...
    def stop(self, task: Task, state: State, reason: str, *, by_user: bool) -> bool: ...
    def vacate(self, task: Task) -> None: ...
