"""A job as the scheduler sees it, and the instructions that the scheduler gives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Final, Protocol

from msgspec import Struct

from jobyard.model.cache import CacheUse
from jobyard.model.job import LOCAL, NOTHING, Job
from jobyard.model.outcome import Outcome
from jobyard.model.policy import Policy
from jobyard.model.records import JobRecord, State
from jobyard.model.resources import Resources
from jobyard.schedule.ready import Demand, Shape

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


class RuleTally:
    """How a rule's jobs stand, and how long they have taken."""

    __slots__ = ("cores", "counts", "estimate", "recent", "runs", "seconds")

    def __init__(self, cores: int, estimate: float | None) -> None:
        self.counts = dict.fromkeys(State, 0)
        self.cores = cores
        self.estimate = estimate
        self.runs = 0
        self.seconds = 0.0
        self.recent: float | None = None  # a moving average

    def observe(self, seconds: float) -> None:
        self.runs += 1
        self.seconds += seconds
        self.recent = seconds if self.recent is None else self.recent + (seconds - self.recent) / 8

    @property
    def mean(self) -> float | None:
        return self.seconds / self.runs if self.runs else self.estimate


class Task(Struct, eq=False, gc=False):
    job: Job
    record: JobRecord
    policy: Policy
    site: str = LOCAL
    is_orphan: bool = False  # known only from the store, so it can be ended but never started
    client: str = ""  # whose share it runs in, unless it is of the controller's own run
    tally: RuleTally | None = None  # where it is counted, unless it is an orphan
    reason: str = ""  # why it must run; empty if that depends on its parents' results
    blockers: int = 0
    children: list[Task] | None = None
    group: JobGroup | None = None  # its group or pipeline
    delays: tuple[Task, ...] = ()  # producers that wait for its attempt to stop reading their files

    priority: int = 0
    estimate: float | None = None  # seconds
    rank: float = 0.0  # seconds on the longest chain that starts here
    unlocks: tuple[int, float] | None = None  # the best priority and rank among its children

    checking: bool = False  # a `Check` is unanswered
    declared: Resources | None = None
    resources: Resources = Resources()
    uses_cache: bool = False
    cache_hit: CacheUse | None = None  # then its attempt only copies, on this machine
    input_size: int | None = None  # bytes, once it has been ready
    estimates: Mapping[str, tuple[float, str]] = NOTHING  # those in `resources`; see `Sizing`
    demand: Demand = ()
    ticket: int = 0  # of its entry in the ready queue; 0 if it is not there
    shape: Shape | None = None
    holder: ResourceHolder | None = None  # whose resources it has
    is_isolated: bool = False  # see `Conditions`
    needs: float = 0.0  # see `Order.needs`
    gpus: tuple[str, ...] = ()
    avoid: tuple[str, ...] = ()  # nodes on which it has failed
    idle_since: float | None = None
    began: float = 0.0
    due: float | None = None  # its earliest timer

    @property
    def is_own(self) -> bool:
        """Whether it is in the graph of the controller's own run."""
        return not (self.is_orphan or self.client)


class JobGroup:
    """Jobs that are handed out together: those of a named group, or of a pipeline."""

    __slots__ = ("members", "ready", "stages")

    def __init__(self) -> None:
        self.members: dict[Job, Task] = {}
        self.ready: dict[Task, None] = {}
        self.stages: list[list[Task]] = []  # of the bundle that is in the queue

    def unfinished_parents(self, task: Task) -> list[Task]:
        parents = (self.members.get(parent) for parent in task.job.parents)
        return [one for one in parents if one and one.record.state is not State.DONE]

    def lets_check(self, task: Task) -> bool:
        parents = () if task.job.provisional else self.unfinished_parents(task)
        return task not in self.ready and all(parent in self.ready for parent in parents)


class ResourceHolder(Protocol):
    """Keeps count of the resources of this machine and the sites, or of one pilot."""

    def occupy(self, task: Task) -> None: ...
    def vacate(self, task: Task) -> None: ...
    def free_gpus(self, load: float) -> tuple[str, ...]: ...


class Check(Struct, gc=False):
    """Check a job whose parents are done. Answer with `skip`, `need`, `ready` or `refuse`."""

    task: Task


class Stage(Struct, gc=False):
    """Stage a job's buffer, the last thing it lacks.

    Answer with `staged`, `recall`, `stop` or `refuse`.
    """

    task: Task
    input_size: int


class Start(Struct, gc=False):
    task: Task


class StartTogether(Struct, gc=False):
    """Start these jobs in one allocation, which needs these `resources`."""

    stages: list[list[Task]]
    resources: Resources


class StopAttempt(Struct, gc=False):
    task: Task


class Discard(Struct, gc=False):
    """Delete a temporary file that no job is left to read."""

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


Instruction = Check | Stage | Start | StartTogether | StopAttempt | Discard | Grew | Moved
