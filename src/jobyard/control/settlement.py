"""Turn receipts into endings: judge each attempt, look for its outputs, and record the result."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Final

from msgspec import Struct, structs

from jobyard.control import aftermath, receipts
from jobyard.control.link import Link
from jobyard.control.sites.cargo import unload_cargo
from jobyard.model.files import DIRECTORY, FileState
from jobyard.model.job import LOCAL
from jobyard.model.messages import Order, Receipt
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.policy import Policy
from jobyard.model.records import Attempt, JobRecord, Result, State
from jobyard.schedule.bundles import piped_verdicts
from jobyard.schedule.exit_policy import Verdict
from jobyard.schedule.task import Task
from jobyard.store.lease import without_gate
from jobyard.worker import outputs

if TYPE_CHECKING:
    from jobyard.control.books import Books
    from jobyard.control.nodes.node_watch import NodeWatch

_LOOK_AGAIN: Final = 0.2  # seconds between looks for a late output


class _Ending(Struct, gc=False):
    receipt: Receipt
    deadline: float | None = None  # for its outputs to appear
    next_look: float = 0.0
    doubted: bool = False  # the system may know better


class _Judgement(Struct, gc=False):
    attempt: Attempt
    task: Task
    verdict: Verdict
    made: tuple[FileState, ...] | None


def _foresee(attempt: Attempt, task: Task, outcome: Outcome, verdict: Verdict) -> Verdict | None:
    """For a reader. Only a controller stages out of a shared pool."""
    return verdict if attempt.order.on_node or verdict.state is not State.DONE else None


def _note_folders(record: JobRecord, order: Order, result: Result) -> None:
    version, _ = record.same_since or ("", 0)
    if any(mark & DIRECTORY for mark in order.marks) and version != result.version:
        record.same_since = result.version, order.token


class Settlement:
    def __init__(self, books: Books) -> None:
        self._books = books
        self._scheduler = books.scheduler
        self.setbacks: dict[str, Attempt] = {}  # each job's last attempt, unless it succeeded
        self.successes = 0
        self.output_wait = 0.0
        # Until the workflow's policy is known, only an ending that needs none is settled.
        self.judges_strays = books.read_only
        self._briefed: set[Task] = set()  # strays whose policies are known before that
        self.on_done: Callable[[Task, Result], None] = lambda *_: None
        self.watches: dict[str, NodeWatch] = {}  # by site
        # Has the last word on an attempt with a buffer, which is None while it is staging out.
        self.stage_out: Callable[[Attempt, Task, Outcome, Verdict], Verdict | None] = _foresee
        self._endings: dict[int, _Ending] = {}
        self._untidy: deque[Attempt] = deque()

    def receive(self, receipt: Receipt, *, doubted: bool = False) -> None:
        self._scheduler.vacate(self._books.task_of(receipt.token))
        known = self._endings.get(receipt.token)  # the archive's copy may say more
        if not known or known.receipt.outputs is None or receipt.outputs is not None:
            self._endings[receipt.token] = _Ending(receipt, doubted=doubted)

    def has_receipt(self, token: int) -> bool:
        return token in self._endings

    def has_failed(self, token: int) -> bool:
        ending = self._endings.get(token)
        return bool(ending and ending.receipt.outcome.cause is not Cause.SUCCESS)

    def overrule(self, link: Link, cause: Cause | None, words: str) -> None:
        """Let the system's verdict on an allocation correct the receipt that was waiting for it."""
        books = self._books
        started = [books.open[token] for token in link.tokens if books.open[token].started]
        last_stage = max((attempt.order.stage for attempt in started), default=0)
        for token in link.tokens & self._endings.keys() if cause else ():
            outcome = self._endings[token].receipt.outcome
            is_concerned = books.open[token].order.stage == last_stage
            if cause and is_concerned and receipts.is_overruled(outcome, cause):
                outcome.cause, outcome.detail = cause, words

    def withhold(self, link: Link, words: str) -> None:
        """The system's own stage-out has failed. A job that had failed anyway stays so."""
        for token in link.tokens & self._endings.keys():
            outcome = self._endings[token].receipt.outcome
            if self._scheduler.judge(self._books.task_of(token), outcome).state is State.DONE:
                outcome.cause = Cause.STAGE_OUT
                outcome.detail = (
                    f"{words}. Save the data, free it with `scancel --hurry "
                    f"{link.allocation.native_id}`, and release the job, which makes it done"
                )

    def settle(self, *, tidies: bool = True) -> None:
        """Files are left alone while a journal that is yet to be read may show a later attempt."""
        now = time.monotonic()
        for token, ending in list(self._endings.items()):
            if ending.next_look > now or not (attempt := self._books.open.get(token)):
                continue
            if attempt.order.mates:
                self._settle_pipeline(attempt.order.mates, now)
            elif judgement := self._judge(attempt, ending, now):
                self._conclude(judgement)
        while tidies and self._untidy:
            self._tidy(self._untidy.popleft())

    def accept_successes(self, policies: Mapping[Task, Policy]) -> bool:
        """Settle the strays that their policies take as done. True if there were any."""
        before = len(self._endings)
        for task, policy in policies.items():
            task.policy = policy
        self._briefed.update(policies)
        self.settle()
        return len(self._endings) < before

    def supersede(self, attempt: Attempt) -> None:
        """The store had missed its end. Its outputs belong to a later attempt by now."""
        order, task = attempt.order, self._books.task_of(attempt.order.token)
        ending = self._endings.get(order.token)
        receipt = ending.receipt if ending else Receipt(order.token, Outcome(Cause.NODE_LOST))
        outcome, attempt.log = receipt.outcome, receipt.log
        if receipt.outputs and order.fingerprint:
            _note_folders(
                task.record, order, Result(order.fingerprint, receipt.outputs, order.token)
            )
        self._scheduler.end(task, outcome, Verdict(State.WAITING))
        self._close(attempt, outcome, State.WAITING)

    def _settle_pipeline(self, mates: tuple[int, ...], now: float) -> None:
        """In one step, and so in one commit."""
        tokens = [token for token in mates if token in self._books.open]
        if not all(token in self._endings for token in tokens):
            return
        found = [
            self._judge(self._books.open[token], self._endings[token], now) for token in tokens
        ]
        if len(judgements := list(filter(None, found))) < len(tokens):
            return
        outcomes = (self._endings[token].receipt.outcome for token in tokens)
        endings = [(one.task, next(outcomes), one.verdict) for one in judgements]
        verdicts = piped_verdicts(endings, whole=len(tokens) == len(mates))
        for one in judgements:
            if verdicts[one.task] is not one.verdict:
                one.verdict, one.made = verdicts[one.task], None
            self._conclude(one)

    def _judge(self, attempt: Attempt, ending: _Ending, now: float) -> _Judgement | None:
        """None if it is too early to say."""
        books = self._books
        order, outcome = attempt.order, ending.receipt.outcome
        task = self._scheduler.tasks[order.job]
        link = books.links[attempt.allocation]
        if link.awaits_verdict and ending.doubted:
            return None
        if order.parents and any(parent.token in books.open for parent in order.awaited):
            if (intent := task.record.intent) and not self.judges_strays:  # nor so its parents
                return _Judgement(attempt, task, Verdict(intent, task.record.reason), None)
            return None
        plain = outcome.cause is Cause.SUCCESS and ending.receipt.outputs is not None
        needs_policy = (order.contested or not plain) and not task.record.intent
        is_early = task.stray and needs_policy and not self.judges_strays
        verdict = self._scheduler.judge(task, outcome)
        if is_early and (task not in self._briefed or verdict.state is not State.DONE):
            return None
        if order.parents and not task.record.intent:
            verdict = receipts.unless_parent_failed(verdict, order, books.records)
            if verdict.state is not State.DONE and not self.judges_strays:
                return None  # a journal that is yet to be read may show a later attempt
        if order.cargo and not books.read_only:
            try:
                unload_cargo(order.cargo)
            except OSError as error:
                verdict = Verdict(State.HELD, f"its files stay in {order.cargo.folder}: {error}")
        if order.staging:
            if not (staged_out := self.stage_out(attempt, task, outcome, verdict)):
                return None
            verdict = staged_out
        made = None
        if verdict.state is State.DONE and (made := self._outputs(attempt, ending)) is None:
            if books.read_only or self._waits_for_outputs(task, order, ending, now):
                return None
            outcome.cause = Cause.MISSING_OUTPUT
            outcome.detail = "; ".join(outputs.faults(order)[:3]) or "it is not visible from here"
            verdict = self._scheduler.judge(task, outcome)
        return _Judgement(attempt, task, verdict, made)

    def _conclude(self, judgement: _Judgement) -> None:
        books = self._books
        attempt, task, verdict, made = structs.astuple(judgement)
        order, link = attempt.order, books.links[attempt.allocation]
        ending = self._endings[order.token]
        outcome = ending.receipt.outcome
        if self.watches and (watch := self.watches.get(link.allocation.site)):
            verdict = watch.ended(task, link.node, outcome, verdict)
        attempt.log = ending.receipt.log
        if order.parents:
            receipts.complete_fingerprint(order, books.records)
        lacks_outputs = made and ending.receipt.outputs is None  # as when they were in a buffer
        if (link.allocation.direct or lacks_outputs) and not books.read_only:
            ran = books.ran.get(order.token)
            books.archive.add(attempt, Receipt(order.token, outcome, made), ran)
        self._end(attempt, task, outcome, verdict, made)

    def _outputs(self, attempt: Attempt, ending: _Ending) -> tuple[FileState, ...] | None:
        books = self._books
        seen, allocation = ending.receipt.outputs, books.links[attempt.allocation].allocation
        if seen is None or allocation.staged:  # a copy has stamps of its own
            stored = [*(state for state in seen or () if state.url), *ending.receipt.delivered]
            if not attempt.order.urls:
                stored += aftermath.sent_from_buffer(attempt.order)
            return outputs.collect(
                receipts.unprotected(attempt.order) if books.read_only else attempt.order,
                {state.path: state for state in stored},
            )
        elsewhere = allocation.site != LOCAL
        if elsewhere and 0 < attempt.run == books.run and not aftermath.are_visible(seen):
            return None
        return seen

    def _waits_for_outputs(self, task: Task, order: Order, ending: _Ending, now: float) -> bool:
        if ending.deadline is None:
            ending.deadline = now + self.output_wait
            task.record.reason = "it has ended, and is waiting for its outputs to appear"
            self._books.store.jobs[task.record.row] = task.record
        outputs.refresh_folders(order.outputs)
        ending.next_look = now + _LOOK_AGAIN
        return now < ending.deadline

    def _end(
        self,
        attempt: Attempt,
        task: Task,
        outcome: Outcome,
        verdict: Verdict,
        made: tuple[FileState, ...] | None,
    ) -> None:
        """Every step before the commit can be repeated from the receipt."""
        books = self._books
        order = attempt.order
        if made is not None:
            assert order.fingerprint
            task.record.result = result = Result(order.fingerprint, made, order.token)
            if order.marks:
                _note_folders(task.record, order, result)
            self.setbacks.pop(order.job, None)
            self.successes += not task.stray
            self.on_done(task, result)
        else:
            self.setbacks[order.job] = attempt
        if order.directives:
            task.record.withheld = order.fingerprint if outcome.cause is Cause.STAGE_OUT else None
        self._scheduler.end(task, outcome, verdict)
        self._close(attempt, outcome, verdict.state)
        if not books.read_only and (made is None or order.record_file or order.checkpoint_folder):
            self._untidy.append(attempt)

    def _tidy(self, attempt: Attempt) -> None:
        books, order = self._books, attempt.order
        if books.records[order.job].token == order.token:
            try:
                aftermath.tidy(attempt, books.store.gated, drops_temporary=books.is_thrifty)
            except OSError as error:
                books.store.check_lease()
                books.notice(f"Could not tidy up after {order.job}: {without_gate(error)}")

    def _close(self, attempt: Attempt, outcome: Outcome, verdict: State) -> None:
        order = attempt.order
        attempt.outcome, attempt.verdict = outcome, verdict
        order.fingerprint, order.replaces, order.argument = None, (), b""
        order.cargo = None
        order.staging = b""
        self._books.store.attempts[order.token] = attempt
        self._endings.pop(order.token, None)
        self._books.ran.pop(order.token, None)
        self._books.forget(attempt)
