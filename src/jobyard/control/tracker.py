"""Follow each attempt from its order to its receipt, by what the journals and the sites report."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Collection
from itertools import filterfalse
from typing import Final

from msgspec import Struct, structs

from jobyard.model import messages
from jobyard.model.files import DIRECTORY, kept_notice
from jobyard.model.job import LOCAL, Job, Rule
from jobyard.model.messages import Receipt
from jobyard.model.order import Order
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import Attempt, JobRecord, Result, State
from jobyard.schedule.exit_policy import Verdict
from jobyard.schedule.scheduler import Scheduler
from jobyard.schedule.task import Task
from jobyard.sites.allocations import Allocation, Allocations
from jobyard.store.job_records import JobRecords
from jobyard.store.logs import tail_of_file
from jobyard.store.store import Store
from jobyard.system import claim
from jobyard.system.hasher import HashRequest

_NEAR_THE_LIMIT: Final = 0.5  # of the memory that a job asked for
_FATAL: Final = re.compile(r"^Fatal Python error: (.+)", re.MULTILINE)  # as `faulthandler` has it
_FATAL_REPORT: Final = 200  # lines, with the stack of each thread


class EndedAttempt(Struct, gc=False):
    """An attempt that has a receipt, and is not yet complete."""

    attempt: Attempt
    allocation: Allocation
    receipt: Receipt
    is_doubted: bool = False  # the site's scheduler may know better than the receipt
    deadline: float | None = None  # for its outputs to appear
    next_look: float = 0.0
    reading: HashRequest | None = None  # of its large outputs, or then of its sources
    has_reread_sources: bool = False


class AttemptTracker:
    """The open attempts. It leaves an `EndedAttempt` for each receipt, which `Completion` takes up.

    Commands that only read use it too, with `read_only` and a copy of the store. It then changes
    no file.
    """

    def __init__(
        self,
        store: Store,
        records: JobRecords,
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
        self.allocations = Allocations(store, records.new_token)
        self.open: dict[int, Attempt] = {}  # by token, as are the next three
        self.endings: dict[int, EndedAttempt] = {}
        self.ran: dict[int, Outcome] = {}  # see `messages.Ran`
        self.live_runs: set[int] = set()  # those of the queue's clients
        self.has_controller = False  # for a reader: one is running, and has seen to what it adopted
        self._adopted: set[int] = set()
        self._provisional: dict[int, Receipt] = {}  # see `messages.Finishing`

    # Questions

    def task_for(self, record: JobRecord) -> Task:
        """The scheduler's task for a job, which is an orphan if it is in no graph."""
        known = self.scheduler.tasks.get(record.id)
        return known or self.scheduler.adopt(Job(record.id, Rule(record.rule)), record)

    def task_of(self, token: int) -> Task:
        return self.scheduler.tasks[self.open[token].order.job]

    def tasks_of(self, allocation: Allocation) -> list[Task]:
        return [self.task_of(token) for token in allocation.attempts]

    def allocation_of(self, task: Task) -> Allocation | None:
        attempt = self.open.get(task.record.token)
        return self.allocations[attempt.allocation] if attempt else None

    def is_adopted(self, attempt: Attempt) -> bool:
        """Whether an earlier controller began it."""
        return attempt.order.token in self._adopted and not self.has_controller

    def has_receipt(self, token: int) -> bool:
        return token in self.endings

    def has_failed(self, token: int) -> bool:
        ending = self.endings.get(token)
        return bool(ending and ending.receipt.outcome.cause is not Cause.SUCCESS)

    # An attempt's beginning and end

    def begin(self, order: Order, allocation: Allocation, run: int = 0) -> None:
        """Open an attempt that has just been placed, for a client's `run` or the controller's."""
        self._open(Attempt(order, allocation.name, run or self.store.run_number), allocation)

    def resume(self, attempt: Attempt, allocation: Allocation) -> None:
        """Take over an attempt that an earlier controller began."""
        order = attempt.order
        record = self.records.get_or_add(order.job, order.rule)
        if record.token != order.token and record.token in self.open:
            self._supersede(self.open[record.token])
        task = self.task_for(record)
        inputs = tuple(order.fingerprint.inputs) if order.fingerprint else ()
        task.job = Job(order.job, task.job.rule, inputs, order.outputs)
        if checkpoint := order.conditions.checkpoint:  # so that a reader takes it for no failure
            task.policy = structs.replace(task.policy, checkpoint=checkpoint)
        self.scheduler.resume(
            task, allocation.record.site, order.resources, order.conditions.gpus or ()
        )
        self.records.note_token(order.token)
        self._adopted.add(order.token)
        self._open(attempt, allocation)

    def close(self, attempt: Attempt, outcome: Outcome, verdict: Verdict) -> None:
        """End an attempt, in the scheduler and in the store."""
        token = attempt.order.token
        self.scheduler.end(self.task_of(token), outcome, verdict)
        attempt.outcome, attempt.verdict = outcome, verdict.state
        attempt.order.shrink()
        self.store.save_attempt(attempt)
        self.endings.pop(token, None)
        self.ran.pop(token, None)
        self._provisional.pop(token, None)
        self._forget(attempt)

    def rename(self, old: str, new: str) -> None:
        """Give another id to a job that is not in the graph of the controller's own run."""
        tasks = self.scheduler.tasks
        self.records.rename(self.records[old], new)
        tasks.pop(new, None)
        if task := tasks.pop(old, None):
            tasks[new], task.job = task, structs.replace(task.job, id=new)
        for attempt in self.open.values():
            if attempt.order.job == old:
                attempt.order.job = new
                self.store.save_attempt(attempt)

    def note_version(self, order: Order, result: Result) -> None:
        """Record since which attempt a job's output folders have had this content."""
        record = self.records[order.job]
        version, _ = record.same_since or ("", 0)
        if any(mark & DIRECTORY for mark in order.marks) and version != result.version:
            self.records.change(record, same_since=(result.version, order.token))

    # What sites report

    def identified(self, allocation: Allocation, native_id: str) -> None:
        """Record the id that a scheduler has given an allocation."""
        allocation.record.native_id = native_id
        self.allocations.save(allocation)
        for attempt in allocation.attempts.values() if allocation.record.site != LOCAL else ():
            attempt.native_id = native_id
            self.store.save_attempt(attempt)
            self.records.change(self.records[attempt.order.job], native_id=native_id)

    def read_journal(self, allocation: Allocation) -> None:
        for entry in allocation.journal.read():
            self.apply_entry(allocation, entry)
        self.report_damage(allocation)

    def apply_entry(self, allocation: Allocation, entry: messages.Entry) -> None:
        """Take in one line of a journal. One about a complete attempt changes nothing."""
        if type(entry) is messages.Started:
            if attempt := self.open.get(entry.token):
                self._started(attempt, allocation, entry)
        elif type(entry) is Receipt:
            if attempt := self.open.get(entry.token):
                if attempt.started is None:
                    began = time.time() - entry.outcome.wall
                    self._started(attempt, allocation, messages.Started(entry.token, began))
                is_alone = allocation.is_for_one_job
                doubt = is_alone and _is_doubtful(attempt.order, entry)
                staging_out = is_alone and bool(attempt.order.transfers.directives)
                allocation.awaits_verdict |= staging_out or (doubt and not self.read_only)
                self._receive(entry, is_doubted=doubt or staging_out)
        elif type(entry) is messages.Ran:
            if entry.token in self.open:
                self.ran[entry.token] = entry.outcome
        elif type(entry) is messages.Finishing:
            if entry.token in self.open and not self.has_receipt(entry.token):
                self.records.change((task := self.task_of(entry.token)).record, reason=entry.reason)
                if entry.receipt:
                    self._provisional[entry.token] = entry.receipt
                    self.scheduler.vacate(task)
        elif type(entry) is messages.Returned:
            allocation.record.closing |= entry.closing
            for token in entry.tokens:
                self.give_back(token)
        elif type(entry) is messages.Header:
            # An older worker finishes what it has, but could not read today's orders.
            allocation.record.closing |= entry.format < messages.FORMAT
        elif type(entry) is messages.Joined:
            allocation.node, allocation.offer = entry.node, entry.offer
        elif type(entry) is messages.Crashed and not allocation.record.closed:
            self._note_crash(allocation, entry.error)
        elif type(entry) is messages.Left and not allocation.awaits_verdict:
            self.ended(allocation, Outcome(Cause.NODE_LOST, detail="its receipt was damaged"))

    def report_damage(self, allocation: Allocation) -> None:
        journal = allocation.journal
        if allocation.is_over and journal.torn:
            journal.damage.append(journal.offset)
            journal.torn = False
        if journal.damage:
            self.notice(
                f"{journal.path} is damaged at byte {journal.damage[0]}. Its intact receipts "
                "were kept; any job that is left without proof runs again."
            )
            journal.damage.clear()

    def give_back(self, token: int) -> None:
        """Undo an attempt that never started, so that its job is placed again."""
        if (attempt := self.open.get(token)) and attempt.started is None:
            self.scheduler.returned(self.task_of(token))
            self._forget(attempt)
            self.store.delete_attempt(token)

    def refused(self, allocation: Allocation, reason: str) -> None:
        """Hold the jobs of an allocation that the site's scheduler will not run."""
        for task in self.tasks_of(allocation):
            self.scheduler.stop(task, State.HELD, reason, by_user=False)

    def overruled(self, allocation: Allocation, cause: Cause, words: str) -> None:
        """Correct the last receipts of an allocation by the scheduler's verdict on it."""
        self._receive_provisional(attempts := allocation.attempts)
        last_stage = max(
            (one.order.peers.stage for one in attempts.values() if one.started), default=0
        )
        for token in attempts.keys() & self.endings.keys():
            outcome = self.endings[token].receipt.outcome
            if attempts[token].order.peers.stage == last_stage and _is_overruled(outcome, cause):
                outcome.cause, outcome.detail = cause, words

    def not_staged_out(self, allocation: Allocation, words: str) -> None:
        """Undo the successes of an allocation whose scheduler has failed to stage its data out."""
        self._receive_provisional(allocation.attempts)
        for token in allocation.attempts.keys() & self.endings.keys():
            outcome = self.endings[token].receipt.outcome
            if self.scheduler.judge(self.task_of(token), outcome).state is State.DONE:
                outcome.cause = Cause.STAGE_OUT
                outcome.detail = (
                    f"{words}. Save the data, free it with `scancel --hurry "
                    f"{allocation.native_id}`, and release the job, which makes it done"
                )

    def ended(
        self, allocation: Allocation, outcome: Outcome, *, blame_unstarted: bool = False
    ) -> None:
        """Take an allocation as over. Its attempts that have no receipt end with `outcome`."""
        allocation.is_over, allocation.awaits_verdict = True, False
        if not allocation.crash and not all(map(self.has_receipt, allocation.attempts)):
            printed = tail_of_file(allocation.spool.out, _FATAL_REPORT) if allocation.node else ""
            if fatal := _FATAL.search(printed):
                self._note_crash(allocation, fatal[1])
        if allocation.crash:
            outcome, blame_unstarted = Outcome(Cause.WORKER_CRASHED, detail=allocation.crash), True
        if allocation.copies_files and not allocation.is_for_one_job and not self.read_only:
            claim.revoke(allocation.spool)  # should the pilot wake, the channel turns it away
        self._end_without_receipt(allocation.attempts, outcome, blame_unstarted)
        self.allocations.close_if_done(allocation)

    def assume_dead(self, allocation: Allocation, tokens: Collection[int]) -> list[str]:
        """End these attempts on a person's word. Returns the allocation's jobs that may live on."""
        outcome = Outcome(Cause.NODE_LOST, detail="it was assumed dead")
        unproven = filterfalse(self.has_receipt, allocation.attempts)
        if not (others := [self.open[one].order.job for one in unproven if one not in tokens]):
            self.ended(allocation, outcome)
            return []
        allocation.record.closing = True
        self.allocations.save(allocation)
        self._end_without_receipt(tokens, outcome, blame_unstarted=False)
        return others

    def _note_crash(self, allocation: Allocation, error: str) -> None:
        allocation.crash, allocation.is_suspect = error, True
        self.notice(
            f"Jobyard's worker on {allocation.node} crashed: {error}. "
            f"Its traceback is in {allocation.spool.out}, or on its terminal."
        )

    def _open(self, attempt: Attempt, allocation: Allocation) -> None:
        order, place = attempt.order, allocation.record
        attempt.native_id = native_id = (place.site != LOCAL and place.native_id) or None
        record = self.records[order.job]
        if record.result:  # receipts that are replayed may be of several configurations
            self.records.displace(record, order.outputs)
        self.records.change(record, token=order.token, attempts=order.number, native_id=native_id)
        self.open[order.token] = allocation.attempts[order.token] = attempt
        self.store.save_attempt(attempt)

    def _started(self, attempt: Attempt, allocation: Allocation, entry: messages.Started) -> None:
        if attempt.started is None:
            for path, name in entry.kept:
                self.notice(kept_notice(path, name))
        attempt.started, attempt.node, attempt.slot = entry.time, allocation.node, entry.slot
        self.store.save_attempt(attempt)
        task = self.task_of(entry.token)
        if task.record.forced:
            self.records.change(task.record, forced="")
        if task.record.result:
            self.records.keep_for_provenance(task.record)
        self.scheduler.started(task, entry.time, allocation.node)

    def _receive(self, receipt: Receipt, *, is_doubted: bool = False) -> None:
        attempt = self.open[receipt.token]
        self.scheduler.vacate(self.task_of(receipt.token))
        known = self.endings.get(receipt.token)  # the archive's copy may say more
        if not known or known.receipt.outputs is None or receipt.outputs is not None:
            allocation = self.allocations[attempt.allocation]
            self.endings[receipt.token] = EndedAttempt(attempt, allocation, receipt, is_doubted)

    def _receive_provisional(self, tokens: Collection[int]) -> None:
        """Take the successes whose worker has ended before it had hashed their outputs."""
        for token in (self._provisional.keys() & tokens) - self.endings.keys():
            self._receive(self._provisional[token])

    def _end_without_receipt(
        self, tokens: Collection[int], outcome: Outcome, blame_unstarted: bool
    ) -> None:
        self._receive_provisional(tokens)
        for token in sorted(filterfalse(self.has_receipt, tokens)):
            started, stage = self.open[token].started, self.open[token].order.peers.stage
            blameless = not blame_unstarted or stage or self.task_of(token).record.intent
            if started is None and blameless:
                self.give_back(token)
            else:
                wall = max(0.0, round(time.time() - started, 3)) if started else 0.0
                self._receive(Receipt(token, structs.replace(outcome, wall=wall)))

    def _supersede(self, attempt: Attempt) -> None:
        """Close an attempt whose end the store had missed. Its outputs are a later one's by now."""
        self._receive_provisional([attempt.order.token])
        order, ending = attempt.order, self.endings.get(attempt.order.token)
        receipt = ending.receipt if ending else Receipt(order.token, Outcome(Cause.NODE_LOST))
        attempt.log = receipt.log
        if receipt.outputs and order.fingerprint:
            self.note_version(order, Result(order.fingerprint, receipt.outputs, order.token))
        self.close(attempt, receipt.outcome, Verdict(State.WAITING))

    def _forget(self, attempt: Attempt) -> None:
        allocation = self.allocations[attempt.allocation]
        del self.open[attempt.order.token], allocation.attempts[attempt.order.token]
        self.allocations.close_if_done(allocation)


def _is_doubtful(order: Order, receipt: Receipt) -> bool:
    """Whether the site's scheduler may know better. Any other receipt is taken at its word."""
    outcome = receipt.outcome
    measured = bool(outcome.peak_memory)  # the shell worker neither measures nor ends a tree
    if outcome.cause in (Cause.SIGNAL, Cause.PREEMPTED) or (outcome.exit_code or 0) > 128:
        return outcome.cause not in (Cause.OUT_OF_MEMORY, Cause.OUT_OF_TIME)
    if outcome.cause is not Cause.SUCCESS and not measured:
        return True
    # A child may have been killed for memory, unnoticed by a parent that then exited 0.
    asked = order.resources.memory
    near = not measured or outcome.peak_memory >= asked * _NEAR_THE_LIMIT
    exited = outcome.cause in (Cause.SUCCESS, Cause.EXIT_CODE)
    return bool(asked) and near and exited and not receipt.vouched


def _is_overruled(outcome: Outcome, verdict: Cause) -> bool:
    """Whether a verdict replaces a receipt's cause. A success outlasts its node and its time."""
    if verdict is Cause.MISSING_OUTPUT:  # a failed delivery undoes a success, but hides no crash
        return outcome.cause is Cause.SUCCESS
    return outcome.cause is not Cause.SUCCESS or verdict is Cause.OUT_OF_MEMORY
