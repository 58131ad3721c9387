"""Keep the records in step with what the workers' journals say."""

from __future__ import annotations

import time
from collections.abc import Callable
from itertools import filterfalse
from typing import TYPE_CHECKING

from msgspec import structs

from jobyard.control import receipts
from jobyard.control.archive import Archive
from jobyard.control.link import Link
from jobyard.control.settlement import Settlement
from jobyard.model import messages
from jobyard.model.files import kept_notice
from jobyard.model.job import LOCAL, Job, Rule
from jobyard.model.layout import allocation_token
from jobyard.model.messages import Receipt
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import Allocation, Attempt, JobRecord, Run
from jobyard.schedule.scheduler import Scheduler
from jobyard.schedule.task import Task
from jobyard.store.store import Store
from jobyard.worker import claim

if TYPE_CHECKING:
    from jobyard.control.disk import DiskPlan


class Books:
    """With `read_only`, on a snapshot of the store, it changes no file."""

    def __init__(
        self,
        store: Store,
        records: dict[str, JobRecord],
        scheduler: Scheduler,
        notice: Callable[[str], None],
        *,
        read_only: bool = False,
    ) -> None:
        self.store = store
        self.records = records
        self.scheduler = scheduler
        self.notice = notice
        self.read_only = read_only
        self.links: dict[str, Link] = {}
        self.open: dict[int, Attempt] = {}
        self.run = 0
        self.run_record: Run | None = None
        self.archive = Archive(self._new_archive, store.check_lease)
        self.disk: DiskPlan | None = None
        self.is_thrifty = False  # a disk budget has no room for failed attempts' temporary files
        self.ran: dict[int, Outcome] = {}  # see `messages.Ran`
        self.storages: dict[str, str] = {}  # the prefix of each site that has one
        self.staying: Callable[[tuple[str, ...]], dict[str, bool]] = lambda _: {}
        self.settlement = Settlement(self)
        self._last_row = store.last_key("jobs")
        tokens = (record.token for record in records.values())  # also of attempts given back
        self._last_token = max(store.last_key("attempts"), max(tokens, default=0))

    def record_for(self, job_id: str, rule: str) -> JobRecord:
        if (record := self.records.get(job_id)) is None:
            self._last_row += 1
            record = self.records[job_id] = JobRecord(self._last_row, job_id, rule)
            self.store.jobs[record.row] = record
        return record

    def task_for(self, record: JobRecord) -> Task:
        job = Job(record.id, Rule(record.rule))
        return self.scheduler.tasks.get(record.id) or self.scheduler.adopt(job, record)

    def new_token(self) -> int:
        """Taken from the clock, so that none repeats even if the store has been lost."""
        self._last_token = max(self._last_token + 1, time.time_ns() // 1000)
        return self._last_token

    def new_allocation_token(self) -> str:
        return allocation_token(self.new_token())

    def save(self, link: Link) -> None:
        self.store.allocations[link.allocation.name] = link.allocation

    def identify(self, link: Link, native_id: str) -> None:
        link.allocation.native_id = native_id
        self.save(link)
        for task in self.tasks_of(link) if link.allocation.site != LOCAL else ():
            task.record.native_id = self.open[task.record.token].native_id = native_id
            self.store.jobs[task.record.row] = task.record
            self.store.attempts[task.record.token] = self.open[task.record.token]

    def tasks_of(self, link: Link) -> list[Task]:
        return [self.task_of(token) for token in link.tokens]

    def begin(self, attempt: Attempt, link: Link) -> None:
        order = attempt.order
        record = self.records[order.job]
        record.token, record.attempts = order.token, order.number
        native_id = link.allocation.native_id if link.allocation.site != LOCAL else ""
        record.native_id = attempt.native_id = native_id or None
        self.open[order.token] = self.store.attempts[order.token] = attempt
        self.store.jobs[record.row] = record
        link.tokens.add(order.token)

    def resume(self, attempt: Attempt, link: Link) -> None:
        """Take over an attempt that an earlier controller began."""
        order = attempt.order
        record = self.record_for(order.job, order.rule)
        if record.token != order.token and record.token in self.open:
            self.settlement.supersede(self.open[record.token])
        task = self.task_for(record)
        inputs = tuple(order.fingerprint.inputs) if order.fingerprint else ()
        task.job = Job(order.job, task.job.rule, inputs, order.outputs)
        self.scheduler.resume(task, link.allocation.site, order.resources, order.gpus or ())
        self._last_token = max(self._last_token, order.token)
        self.begin(attempt, link)

    def read(self, link: Link) -> None:
        for entry in link.journal.read():
            self.enter(link, entry)
        self.report_damage(link)

    def enter(self, link: Link, entry: messages.Entry) -> None:
        """Entries may be seen twice: those for settled attempts change nothing."""
        if type(entry) is messages.Started:
            if attempt := self.open.get(entry.token):
                self._start(attempt, link, entry)
        elif type(entry) is Receipt:
            if attempt := self.open.get(entry.token):
                if attempt.started is None:
                    began = time.time() - entry.outcome.wall
                    self._start(attempt, link, messages.Started(entry.token, began))
                doubt = link.allocation.direct and receipts.is_doubtful(attempt.order, entry)
                staging_out = link.allocation.direct and bool(attempt.order.directives)
                link.awaits_verdict |= staging_out or (doubt and not self.read_only)
                self.settlement.receive(entry, doubted=doubt or staging_out)
        elif type(entry) is messages.Ran:
            if entry.token in self.open:
                self.ran[entry.token] = entry.outcome
        elif type(entry) is messages.Returned:
            link.allocation.closing |= entry.closing
            for token in entry.tokens:
                self.give_back(token)
        elif type(entry) is messages.Joined:
            link.node, link.offer = entry.node, entry.offer
        elif type(entry) is messages.Left and not link.awaits_verdict:
            self.lose(link, Outcome(Cause.NODE_LOST, detail="its receipt was damaged"))

    def report_damage(self, link: Link) -> None:
        journal = link.journal
        if link.over and journal.torn:
            journal.damage.append(journal.offset)
            journal.torn = False
        if journal.damage:
            self.notice(
                f"{journal.path} is damaged at byte {journal.damage[0]}. Its intact receipts "
                "were kept; any job that is left without proof runs again."
            )
            journal.damage.clear()

    def lose(self, link: Link, outcome: Outcome, *, blame_unstarted: bool = False) -> None:
        """The allocation is over. What it has no receipt for ends with `outcome`."""
        link.over, link.awaits_verdict = True, False
        if link.allocation.staged and not link.allocation.direct and not self.read_only:
            claim.revoke(link.spool)  # were the pilot to wake up, the channel would turn it away
        for token in sorted(filterfalse(self.settlement.has_receipt, link.tokens)):
            started, stage = self.open[token].started, self.open[token].order.stage
            blameless = not blame_unstarted or stage or self.task_of(token).record.intent
            if started is None and blameless:
                self.give_back(token)
            else:
                wall = max(0.0, round(time.time() - started, 3)) if started else 0.0
                self.settlement.receive(Receipt(token, structs.replace(outcome, wall=wall)))
        self._close_if_settled(link)

    def give_back(self, token: int) -> None:
        if (attempt := self.open.get(token)) and attempt.started is None:
            self.scheduler.returned(self.task_of(token))
            self.forget(attempt)
            self.store.attempts[token] = None

    def _start(self, attempt: Attempt, link: Link, entry: messages.Started) -> None:
        if attempt.started is None:
            for path, name in entry.kept:
                self.notice(kept_notice(path, name))
        attempt.started, attempt.node, attempt.slot = entry.time, link.node, entry.slot
        self.store.attempts[entry.token] = attempt
        self.scheduler.started(self.task_of(entry.token), entry.time, link.node)

    def forget(self, attempt: Attempt) -> None:
        link = self.links[attempt.allocation]
        del self.open[attempt.order.token]
        link.tokens.remove(attempt.order.token)
        if link.over:
            self._close_if_settled(link)

    def _close_if_settled(self, link: Link) -> None:
        if not link.tokens and link.allocation.name in self.links:
            del self.links[link.allocation.name]
            link.allocation.closed = True
            self.save(link)

    def _new_archive(self) -> Allocation:
        allocation = Allocation(self.new_allocation_token(), 0, LOCAL, time.time(), closed=True)
        self.store.allocations[allocation.name] = allocation
        return allocation

    def task_of(self, token: int) -> Task:
        return self.scheduler.tasks[self.open[token].order.job]
