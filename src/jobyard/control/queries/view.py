"""A consistent look at the state folder, for commands that only read."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from msgspec import Struct

from jobyard.model.errors import JobyardError
from jobyard.model.layout import Spool
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import Allocation, Attempt, JobRecord, State
from jobyard.store.lease import Lease
from jobyard.store.store import Store
from jobyard.worker.identity import ProcessId

if TYPE_CHECKING:
    from jobyard.control.books import Books
    from jobyard.control.planning import Plan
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


_Job = TypeVar("_Job", bound=JobStatus | JobRecord)


class View:
    """With no controller running, it includes what the workers have done since."""

    def __init__(self, store: Store, controller: ProcessId | None) -> None:
        self.store = store
        self.notices: list[str] = []
        self.controller = controller
        self.run = store.last_run()
        self.unjudged: set[str] = set()  # shown as failed, though the next run's policy decides

    @classmethod
    @contextlib.contextmanager
    def open(cls) -> Iterator[View]:
        # Beside a controller that starts or ends meanwhile, the copy is behind and not damaged.
        controller = Lease.holder()
        with Store.snapshot() as store:
            view = cls(store, controller or Lease.holder())
            if not view.controller and store.unclosed_allocations():
                view.books.store.commit()
            yield view

    @cached_property
    def books(self) -> Books:
        import time

        from jobyard.control import recovery
        from jobyard.control.books import Books
        from jobyard.model.job import LOCAL
        from jobyard.schedule.capacity import Capacity
        from jobyard.schedule.scheduler import Scheduler
        from jobyard.schedule.task import Moved
        from jobyard.worker import claim

        scheduler = Scheduler(Capacity())
        scheduler.tick(time.time())
        records = recovery.load_records(self.store)
        notice = (lambda _: None) if self.controller else self.notices.append
        books = Books(self.store, records, scheduler, notice, read_only=True)
        recovery.recover(books)
        for link in list(books.links.values()):
            worker = ProcessId.parse(claim.owner(link.spool))
            if link.allocation.site == LOCAL and worker and worker.is_alive() is False:
                books.read(link)
                books.lose(link, Outcome(Cause.NODE_LOST, detail="its worker died"))
        books.settlement.settle()
        for instruction in scheduler.take():
            if type(instruction) is Moved:
                if instruction.state is State.FAILED:
                    self.unjudged.add(instruction.task.job.id)
                self.store.jobs[instruction.task.record.row] = instruction.task.record
        return books

    def plan(self, graph: Graph, force: Collection[str] = ()) -> Plan:
        from jobyard.control.planning import make_plan

        books = self.books
        cut_short = self.store.damage or (self.run and self.run.ended is None)
        return make_plan(graph, books, force, may_adopt=not cut_short)

    @staticmethod
    def has_ended(attempt: Attempt) -> bool:
        """By the journal, which may be ahead of this view."""
        from jobyard.model.messages import Entry, Receipt
        from jobyard.worker.mailbox import Reader

        journal: Reader[Entry] = Reader(Spool(attempt.allocation).journal, Entry)
        token = attempt.order.token
        return any(type(entry) is Receipt and entry.token == token for entry in journal.read_tail())

    def statuses(self) -> list[JobStatus]:
        return self.planned(JobStatus)

    def planned(self, kind: type[_Job]) -> list[_Job]:
        """The jobs of the latest run."""
        jobs = [job for job in self.store.read("jobs", kind) if job.planned]
        if self.store.damage and "books" not in vars(self):
            self.books.store.commit()
            return self.planned(kind)
        return jobs

    def records(self) -> list[JobRecord]:
        records = list(self.store.read("jobs", JobRecord))
        if not records:
            raise JobyardError("nothing has run in this folder", "Start with `jobyard run`.")
        return records

    def attempts(self, job: str | None = None) -> Iterator[Attempt]:
        if job is None:
            return self.store.read("attempts", Attempt)
        return self.store.read("attempts", Attempt, "WHERE job = ?", job)

    def attempts_with_results(self) -> list[tuple[Attempt, JobRecord]]:
        """For each job that has a result, the attempt that gave it."""
        records = {one.result.token: one for one in self.records() if one.result}
        return [(a, records[a.order.token]) for a in self.attempts() if a.order.token in records]

    def open_attempts(self) -> dict[str, Attempt]:
        return {one.order.job: one for one in self.store.read("attempts", Attempt, "WHERE open")}

    def allocations(self) -> dict[str, Allocation]:
        return {one.name: one for one in self.store.read("allocations", Allocation)}
