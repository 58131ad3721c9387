"""A consistent look at the state folder, for commands that only read."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

import msgspec
from msgspec import Struct

from jobyard.model.errors import JobyardError
from jobyard.model.layout import Spool
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.question import Choice
from jobyard.model.records import AllocationRecord, Attempt, JobRecord, Result, State
from jobyard.queries.runs import Runs
from jobyard.store.lease import Lease
from jobyard.store.store import Store
from jobyard.system.process_id import ProcessId

if TYPE_CHECKING:
    from jobyard.control.planning import Plan
    from jobyard.control.tracker import AttemptTracker
    from jobyard.plan.graph import Graph


class JobStatus(Struct, gc=False):
    """The part of a job's record that `status` shows."""

    id: str
    rule: str
    state: State = State.WAITING
    attempts: int = 0
    node: str | None = None
    native_id: str | None = None
    cause: Cause | None = None
    reason: str = ""
    planned: bool = True
    run: int = 0


class JobLinks(Struct, gc=False):
    """The part of a job's record that says which others hold it up."""

    row: int
    state: State = State.WAITING
    parents: tuple[int, ...] = ()
    planned: bool = True


class RecordWithoutResult(JobRecord):
    """A job's record without its result, which is the larger part."""

    result: Result | None = msgspec.field(default=None, name="unread")


_Job = TypeVar("_Job", bound=JobStatus | JobLinks | JobRecord)


class StateView:
    """A copy of the store. With no controller running, it includes what workers have done since."""

    def __init__(self, store: Store, controller: ProcessId | None) -> None:
        self.store = store
        self.notices: list[str] = []
        self.controller = controller
        self.run = store.last_run()
        self.unjudged: set[str] = set()  # shown as failed, though the next run's policy decides

    @classmethod
    @contextlib.contextmanager
    def open(cls) -> Iterator[StateView]:
        # Beside a controller that starts or ends meanwhile, the copy is behind and not damaged.
        controller = Lease.holder()
        with Store.snapshot() as store:
            view = cls(store, controller or Lease.holder())
            if not view.controller and store.unclosed_allocations():
                view.tracker.store.commit()
            yield view

    @cached_property
    def runs(self) -> Runs:
        return Runs(self.store, self.controller)

    @cached_property
    def tracker(self) -> AttemptTracker:
        """The records and open attempts, with the journals applied to them."""
        import time

        from jobyard.control.completion import Completion
        from jobyard.control.recovery import recover
        from jobyard.control.tracker import AttemptTracker
        from jobyard.model.job import LOCAL
        from jobyard.schedule.capacity import Capacity
        from jobyard.schedule.scheduler import Scheduler
        from jobyard.schedule.task import Moved
        from jobyard.store.job_records import JobRecords
        from jobyard.system import claim

        store, scheduler = self.store, Scheduler(Capacity())
        scheduler.tick(time.time())
        notice = (lambda _: None) if self.controller else self.notices.append
        tracker = AttemptTracker(store, JobRecords(store), scheduler, notice, read_only=True)
        tracker.has_controller = bool(self.controller)
        recover(tracker, completion := Completion(tracker))
        for allocation in tracker.allocations.mine():
            worker = ProcessId.parse(claim.owner(allocation.spool))
            is_local = allocation.record.site == LOCAL
            if is_local and worker and claim.is_alive(worker, allocation.spool) is False:
                tracker.read_journal(allocation)
                tracker.ended(allocation, Outcome(Cause.NODE_LOST, detail="its worker died"))
        completion.complete_attempts()
        for instruction in scheduler.take():
            if type(instruction) is Moved:
                if instruction.state is State.FAILED:
                    self.unjudged.add(instruction.task.job.id)
                store.save_job(instruction.task.record)
        return tracker

    def plan(
        self,
        graph: Graph,
        force: Collection[str] = (),
        answer: Choice | None = None,
        report: Callable[[str], None] = lambda _: None,
        tracker: AttemptTracker | None = None,
    ) -> Plan:
        from jobyard.control.planning import make_plan
        from jobyard.system.hasher import Hasher

        cut_short = self.store.damage or self.store.was_cut_short()
        tracker, hasher = tracker or self.tracker, Hasher(report)
        return make_plan(graph, tracker, force, answer, may_adopt=not cut_short, hasher=hasher)

    @staticmethod
    def has_ended(attempt: Attempt) -> bool:
        """Whether an attempt has a receipt in its journal, which may be ahead of this view."""
        from jobyard.model.messages import Entry, Receipt
        from jobyard.system.mailbox import Reader

        journal: Reader[Entry] = Reader(Spool(attempt.allocation).journal, Entry)
        token = attempt.order.token
        return any(type(entry) is Receipt and entry.token == token for entry in journal.read_tail())

    def last_attempt(self, job: JobRecord) -> Attempt | None:
        return next(
            iter(list(self.store.read("attempts", Attempt, "WHERE key = ?", job.token))), None
        )

    def statuses(self) -> list[JobStatus]:
        return self.planned(JobStatus)

    def planned(self, kind: type[_Job]) -> list[_Job]:
        """The jobs of the latest run."""
        jobs = [job for job in self.store.read("jobs", kind) if job.planned]
        if self.store.damage and "tracker" not in vars(self):
            self.tracker.store.commit()
            return self.planned(kind)
        return jobs

    def records(self) -> list[JobRecord]:
        records = list(self.store.read("jobs", JobRecord))
        if not records:
            raise JobyardError("nothing has run in this folder", "Start with `jobyard run`.")
        return records

    def attempts(self, job: JobRecord | None = None) -> Iterator[Attempt]:
        """Read all attempts; or, more quickly, some that include a job's and its outputs'."""
        if job is None:
            return self.store.read("attempts", Attempt)
        outputs = job.result.outputs if job.result else ()
        word = msgspec.json.encode(outputs[0].path if outputs else job.id)
        return self.store.read(
            "attempts", Attempt, "WHERE job = ? OR instr(record, ?)", job.id, word
        )

    def attempts_with_results(self) -> list[tuple[Attempt, JobRecord]]:
        """For each job that has a result, the attempt that gave it."""
        records = {one.result.token: one for one in self.records() if one.result}
        return [(a, records[a.order.token]) for a in self.attempts() if a.order.token in records]

    def open_attempts(self) -> dict[str, Attempt]:
        return {one.order.job: one for one in self.store.read("attempts", Attempt, "WHERE open")}

    def allocations(self) -> dict[str, AllocationRecord]:
        return {one.name: one for one in self.store.read("allocations", AllocationRecord)}
