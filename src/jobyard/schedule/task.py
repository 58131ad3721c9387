"""A job as the scheduler sees it, and the instructions that the scheduler gives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Final

from msgspec import Struct

from jobyard.model.job import LOCAL, Job
from jobyard.model.outcome import Outcome
from jobyard.model.policy import Policy
from jobyard.model.records import JobRecord, State
from jobyard.model.resources import Resources

if TYPE_CHECKING:
    from jobyard.schedule.bundles import Band
    from jobyard.schedule.ready import Shape
    from jobyard.schedule.selection import Selector

Demand = tuple[tuple[str, int], ...]

LEGAL_MOVES: Final[Mapping[State, frozenset[State]]] = {
    State.WAITING: frozenset({State.QUEUED, State.HELD, State.DONE, State.FAILED, State.CANCELLED}),
    State.QUEUED: frozenset(
        {State.RUNNING, State.WAITING, State.HELD, State.FAILED, State.CANCELLED}
    ),
    State.RUNNING: frozenset(
        {State.DONE, State.WAITING, State.HELD, State.FAILED, State.CANCELLED}
    ),
    State.HELD: frozenset({State.WAITING, State.CANCELLED}),
    State.DONE: frozenset({State.WAITING}),
    State.FAILED: frozenset({State.WAITING}),
    State.CANCELLED: frozenset({State.WAITING}),
}


class Task(Struct, eq=False, gc=False):
    job: Job
    record: JobRecord
    policy: Policy
    site: str = LOCAL
    stray: bool = False  # known only from the store, so it can be ended but never started
    reason: str = ""  # why it must run; empty if that depends on its parents' results
    blockers: int = 0
    children: list[Task] | None = None
    band: Band | None = None  # its group or pipeline
    delays: tuple[Task, ...] = ()  # producers that wait for its attempt to stop reading their files

    priority: int = 0
    estimate: float | None = None  # seconds
    rank: float = 0.0  # seconds on the longest chain that starts here
    unlocks: tuple[int, float] | None = None  # the best priority and rank among its children

    checking: bool = False  # a `Check` is unanswered
    declared: Resources | None = None
    resources: Resources = Resources()
    demand: Demand = ()
    ticket: int = 0  # of its entry in the ready queue; 0 if it is not there
    shape: Shape | None = None
    holder: Selector | None = None  # whose resources it has
    needs: float = 0.0  # see `Order.needs`
    gpus: tuple[str, ...] = ()
    avoid: tuple[str, ...] = ()  # nodes on which it has failed
    idle_since: float | None = None
    began: float = 0.0
    due: float | None = None  # its earliest timer


class Check(Struct, gc=False):
    """Its parents are done. Answer with `skip`, `need`, `ready` or `refuse`."""

    task: Task


class Stage(Struct, gc=False):
    """It lacks only its buffer. Answer with `staged`, `recall`, `stop` or `refuse`."""

    task: Task
    input_size: int


class Start(Struct, gc=False):
    task: Task


class StartTogether(Struct, gc=False):
    """In one allocation, which needs these `resources`."""

    stages: list[list[Task]]
    resources: Resources


class Stop(Struct, gc=False):
    task: Task


class Discard(Struct, gc=False):
    """No job is left to read this temporary file."""

    path: str


class Grew(Struct, gc=False):
    """The graph has this many more jobs that may have to run."""

    tasks: int


class Moved(Struct, gc=False):
    task: Task
    previous: State
    state: State
    reason: str
    outcome: Outcome | None  # of the attempt whose end caused the move
    opened: bool  # it began a series of attempts
    in_series: bool  # it is more than the bookkeeping of a job that needed no attempt


Instruction = Check | Stage | Start | StartTogether | Stop | Discard | Grew | Moved
