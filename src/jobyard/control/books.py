"""Keep the records in step with what the workers' journals say."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from msgspec import Struct, structs

from jobyard.control import aftermath, receipts
from jobyard.control.archive import Archive
from jobyard.control.link import Link
from jobyard.control.sites.cargo import unload_cargo
from jobyard.model import messages
from jobyard.model.files import DIRECTORY, FileState
from jobyard.model.job import LOCAL, Job, Rule
from jobyard.model.messages import Order, Receipt
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import Allocation, Attempt, JobRecord, Result, Run, State
from jobyard.schedule.bundles import piped_verdicts
from jobyard.schedule.exit_policy import Verdict
from jobyard.schedule.scheduler import Scheduler
from jobyard.schedule.task import Task
from jobyard.store.store import Store
from jobyard.worker import claim, outputs

if TYPE_CHECKING:
    from jobyard.control.disk import DiskPlan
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
        self.setbacks: dict[str, Attempt] = {}  # each job's last attempt, unless it succeeded
        self.successes = 0
        self.run = 0
        self.run_record: Run | None = None
        self.archive = Archive(self._new_archive)
        self.output_wait = 0.0
        self.disk: DiskPlan | None = None
        self.is_thrifty = False  # a disk budget has no room for failed attempts' temporary files
        # Until the workflow's policy is known, only an ending that needs none is settled.
        self.judges_strays = read_only
        self.on_done: Callable[[Task, Result], None] = lambda *_: None
        self.watches: dict[str, NodeWatch] = {}  # by site
        self.ran: dict[int, Outcome] = {}  # see `messages.Ran`
        # Has the last word on an attempt with a buffer, which is None while it is staging out.
        self.stage_out: Callable[[Attempt, Task, Outcome, Verdict], Verdict | None] = _foresee
        self.storages: dict[str, str] = {}  # the prefix of each site that has one
        self.staying: Callable[[tuple[str, ...]], dict[str, bool]] = lambda _: {}
        self._endings: dict[int, _Ending] = {}
        self._last_row = store.last_key("jobs")
        self._last_token = store.last_key("attempts")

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
        """Tokens sort by age, and differ between folders that share a cluster."""
        return f"{self.new_token():013x}{os.urandom(2).hex()}"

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
        return [self._task(token) for token in link.tokens]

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
            self._supersede(self.open[record.token])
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
                self._receive(entry)
                self._endings[entry.token].doubted = doubt or staging_out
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
        for token in sorted(link.tokens - self._endings.keys()):
            started, stage = self.open[token].started, self.open[token].order.stage
            blameless = not blame_unstarted or stage or self._task(token).record.intent
            if started is None and blameless:
                self.give_back(token)
            else:
                wall = max(0.0, round(time.time() - started, 3)) if started else 0.0
                self._receive(Receipt(token, structs.replace(outcome, wall=wall)))
        self._close_if_settled(link)

    def overrule(self, link: Link, cause: Cause | None, words: str) -> None:
        """Let the system's verdict on an allocation correct the receipt that was waiting for it."""
        started = [self.open[token] for token in link.tokens if self.open[token].started]
        last_stage = max((attempt.order.stage for attempt in started), default=0)
        for token in link.tokens & self._endings.keys() if cause else ():
            outcome = self._endings[token].receipt.outcome
            is_concerned = self.open[token].order.stage == last_stage
            if cause and is_concerned and receipts.is_overruled(outcome, cause):
                outcome.cause, outcome.detail = cause, words

    def withhold(self, link: Link, words: str) -> None:
        """The system's own stage-out has failed. A job that had failed anyway stays so."""
        for token in link.tokens & self._endings.keys():
            outcome = self._endings[token].receipt.outcome
            if self.scheduler.judge(self._task(token), outcome).state is State.DONE:
                outcome.cause = Cause.STAGE_OUT
                outcome.detail = (
                    f"{words}. Save the data, free it with `scancel --hurry "
                    f"{link.allocation.native_id}`, and release the job, which makes it done"
                )

    def give_back(self, token: int) -> None:
        if (attempt := self.open.get(token)) and attempt.started is None:
            self.scheduler.returned(self._task(token))
            self._forget(attempt)
            self.store.attempts[token] = None

    def has_receipt(self, token: int) -> bool:
        return token in self._endings

    def settle(self) -> None:
        now = time.monotonic()
        for token, ending in list(self._endings.items()):
            if ending.next_look > now or not (attempt := self.open.get(token)):
                continue
            if attempt.order.mates:
                self._settle_pipeline(attempt.order.mates, now)
            elif judgement := self._judge(attempt, ending, now):
                self._conclude(judgement)

    def _start(self, attempt: Attempt, link: Link, entry: messages.Started) -> None:
        if attempt.started is None:
            for path, name in entry.kept:
                self.notice(f"{path} was not as Jobyard made it, so it is kept as {name}.")
        attempt.started, attempt.node, attempt.slot = entry.time, link.node, entry.slot
        self.store.attempts[entry.token] = attempt
        self.scheduler.started(self._task(entry.token), entry.time, link.node)

    def _receive(self, receipt: Receipt) -> None:
        self.scheduler.vacate(self._task(receipt.token))
        self._endings[receipt.token] = _Ending(receipt)

    def _settle_pipeline(self, mates: tuple[int, ...], now: float) -> None:
        """In one step, and so in one commit."""
        tokens = [token for token in mates if token in self.open]
        if not all(token in self._endings for token in tokens):
            return
        found = [self._judge(self.open[token], self._endings[token], now) for token in tokens]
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
        order, outcome = attempt.order, ending.receipt.outcome
        task = self.scheduler.tasks[order.job]
        link = self.links[attempt.allocation]
        if link.awaits_verdict and ending.doubted:
            return None
        if order.parents and any(parent.token in self.open for parent in order.awaited):
            if (intent := task.record.intent) and not self.judges_strays:  # nor so its parents
                return _Judgement(attempt, task, Verdict(intent, task.record.reason), None)
            return None
        plain = outcome.cause is Cause.SUCCESS and ending.receipt.outputs is not None
        needs_policy = (order.contested or not plain) and not task.record.intent
        if task.stray and needs_policy and not self.judges_strays:
            return None
        verdict = self.scheduler.judge(task, outcome)
        if order.parents and not task.record.intent:
            verdict = receipts.unless_parent_failed(verdict, order, self.records)
            if verdict.state is not State.DONE and not self.judges_strays:
                return None  # a journal that is yet to be read may show a later attempt
        if order.cargo and not self.read_only:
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
            if self.read_only or self._waits_for_outputs(task, order, ending, now):
                return None
            outcome.cause = Cause.MISSING_OUTPUT
            outcome.detail = "; ".join(outputs.faults(order)[:3]) or "it is not visible from here"
            verdict = self.scheduler.judge(task, outcome)
        return _Judgement(attempt, task, verdict, made)

    def _conclude(self, judgement: _Judgement) -> None:
        attempt, task, verdict, made = structs.astuple(judgement)
        order, link = attempt.order, self.links[attempt.allocation]
        ending = self._endings[order.token]
        outcome = ending.receipt.outcome
        if self.watches and (watch := self.watches.get(link.allocation.site)):
            verdict = watch.ended(task, link.node, outcome, verdict)
        attempt.log = ending.receipt.log
        if order.parents:
            receipts.complete_fingerprint(order, self.records)
        lacks_outputs = made and ending.receipt.outputs is None  # as when they were in a buffer
        if (link.allocation.direct or lacks_outputs) and not self.read_only:
            self.archive.add(attempt, Receipt(order.token, outcome, made))
        self._end(attempt, task, outcome, verdict, made)

    def _outputs(self, attempt: Attempt, ending: _Ending) -> tuple[FileState, ...] | None:
        seen, allocation = ending.receipt.outputs, self.links[attempt.allocation].allocation
        if seen is None or allocation.staged:  # a copy has stamps of its own
            stored = [*(state for state in seen or () if state.url), *ending.receipt.delivered]
            if not attempt.order.urls:
                stored += aftermath.sent_from_buffer(attempt.order)
            return outputs.collect(
                receipts.unprotected(attempt.order) if self.read_only else attempt.order,
                {state.path: state for state in stored},
            )
        elsewhere = allocation.site != LOCAL
        if elsewhere and 0 < attempt.run == self.run and not aftermath.are_visible(seen):
            return None
        return seen

    def _waits_for_outputs(self, task: Task, order: Order, ending: _Ending, now: float) -> bool:
        if ending.deadline is None:
            ending.deadline = now + self.output_wait
            task.record.reason = "it has ended, and is waiting for its outputs to appear"
            self.store.jobs[task.record.row] = task.record
        outputs.refresh_folders(order)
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
        order = attempt.order
        if made is not None:
            assert order.fingerprint
            task.record.result = result = Result(order.fingerprint, made, order.token)
            if order.marks and any(mark & DIRECTORY for mark in order.marks):
                version, _ = task.record.same_since or ("", 0)
                if version != result.version:
                    task.record.same_since = result.version, order.token
            self.setbacks.pop(order.job, None)
            self.successes += not task.stray
            self.on_done(task, result)
        else:
            self.setbacks[order.job] = attempt
        if order.directives:
            task.record.withheld = order.fingerprint if outcome.cause is Cause.STAGE_OUT else None
        self.scheduler.end(task, outcome, verdict)
        self._close(attempt, outcome, verdict.state)
        if not self.read_only and (made is None or order.record_file or order.checkpoint_folder):
            self.store.check_lease()  # or the outputs may be a later attempt's
            try:
                aftermath.tidy(attempt, drops_temporary=self.is_thrifty)
            except OSError as error:
                self.notice(f"Could not tidy up after {order.job}: {error}")

    def _supersede(self, attempt: Attempt) -> None:
        """The store had missed its end. Its outputs belong to a later attempt by now."""
        token = attempt.order.token
        ending = self._endings.get(token)
        outcome = ending.receipt.outcome if ending else Outcome(Cause.NODE_LOST)
        attempt.log = ending.receipt.log if ending else None
        self.scheduler.end(self._task(token), outcome, Verdict(State.WAITING))
        self._close(attempt, outcome, State.WAITING)

    def _close(self, attempt: Attempt, outcome: Outcome, verdict: State) -> None:
        order = attempt.order
        attempt.outcome, attempt.verdict = outcome, verdict
        order.fingerprint, order.replaces, order.argument = None, (), b""
        order.cargo = None
        order.staging = b""
        self.store.attempts[order.token] = attempt
        self._endings.pop(order.token, None)
        self._forget(attempt)

    def _forget(self, attempt: Attempt) -> None:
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

    def _task(self, token: int) -> Task:
        return self.scheduler.tasks[self.open[token].order.job]
