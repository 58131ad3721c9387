"""Complete attempts that have a receipt. `Completion._complete_attempt` lists the steps."""

from __future__ import annotations

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Final

from msgspec import Struct, structs

from jobyard.control.archive import Archive
from jobyard.control.clean_up import clean_up_attempt
from jobyard.control.execution import Execution
from jobyard.control.output_times import keep_old_times
from jobyard.control.sources import SourceCheck
from jobyard.control.tracker import AttemptTracker, EndedAttempt
from jobyard.model.errors import JobyardError
from jobyard.model.files import DIRECTORY, PIPE, PROTECTED, STREAMED, FileState, is_url
from jobyard.model.fingerprint import UNDECIDED, word_of
from jobyard.model.job import LOCAL, NOTHING
from jobyard.model.messages import Receipt
from jobyard.model.order import Order
from jobyard.model.outcome import Cause
from jobyard.model.policy import Policy
from jobyard.model.records import Attempt, Result, State
from jobyard.schedule.bundles import piped_verdicts
from jobyard.schedule.exit_policy import Verdict
from jobyard.schedule.task import Task
from jobyard.sites.site import Site
from jobyard.store.job_records import JobRecords
from jobyard.store.lease import without_gate
from jobyard.system import fresh
from jobyard.system.digests import LARGE
from jobyard.system.hasher import Hasher
from jobyard.system.observe import catalogue, is_unchanged, measure, observe
from jobyard.worker import outputs

if TYPE_CHECKING:
    from jobyard.buffers.manager import BufferManager
    from jobyard.control.cache import CacheFiller

_STORING: Final = "it has ended, and its outputs are being copied to the cache"
_LOOK_AGAIN: Final = 0.2  # seconds between looks for a late output


class _Judgement(Struct, gc=False):
    """Where an ended job is to go, as far as the steps have worked that out."""

    ending: EndedAttempt
    task: Task
    verdict: Verdict
    made: tuple[FileState, ...] | None = None
    keeps_outputs: bool = False  # they are whole, and a person is to say whether they count


class _Round(Struct, gc=False):
    """What the attempts that are completed in one turn of the event loop share."""

    execution: Execution | None
    knows_policies: bool  # until then, an orphan is completed only if that takes no policy
    now: float
    view: fresh.View


class Completion:
    """Takes ended attempts to their final state.

    A command that only reads has no `sites`, `buffers` or `hasher`.
    """

    def __init__(
        self,
        attempts: AttemptTracker,
        sites: Mapping[str, Site] = NOTHING,
        buffers: Callable[[], BufferManager] | None = None,
        *,
        hasher: Hasher | None = None,
        wake: Callable[[], None] = lambda: None,
        output_wait: float = 0.0,
        drops_temporary: bool = False,  # of failed attempts, for which a disk budget has no room
    ) -> None:
        self.setbacks: dict[str, Attempt] = {}  # each job's last attempt, unless it succeeded
        self.successes = self.cache_hits = 0
        self.archive = Archive(attempts.allocations, attempts.store)
        self._attempts = attempts
        self._scheduler = attempts.scheduler
        self._sites = sites
        self._buffers = buffers
        self._hasher = hasher
        self._wake = wake
        self._cache_filler: CacheFiller | None = None
        self._output_wait = output_wait
        self._drops_temporary = drops_temporary
        self._briefed: set[Task] = set()  # orphans whose policies are known before the others'
        self._source_check = SourceCheck()
        self._written: list[str] = []
        self._changed: list[FileState] = []
        self._to_clean_up: deque[Attempt] = deque()

    def complete_attempts(
        self, execution: Execution | None = None, *, is_final: bool = False, cleans_up: bool = True
    ) -> None:
        """Complete every attempt that is ready for it.

        With no `execution`, an orphan that needs its policy waits for one, unless this `is_final`.
        Nothing is to be cleaned up while a journal that is yet to be read may show a later attempt.
        """
        if endings := self._attempts.endings:
            knows_policies = bool(execution) or is_final or self._attempts.read_only
            now = time.monotonic()
            this_round = _Round(execution, knows_policies, now, self._view_outputs(now))
            for token, ending in list(endings.items()):
                if ending.next_look <= now and token in endings:
                    self._complete_attempt(ending, this_round)
        while cleans_up and self._to_clean_up:
            self._clean_up(self._to_clean_up.popleft())

    def accept_successes(
        self, policies: Mapping[Task, Policy], execution: Execution | None
    ) -> bool:
        """Complete the orphans that these policies take as done. True if any attempt ended."""
        before = len(self._attempts.endings)
        for task, policy in policies.items():
            task.policy = policy
        self._briefed.update(policies)
        self.complete_attempts(execution)
        return len(self._attempts.endings) < before

    def take_file_news(self) -> tuple[list[str], list[FileState]]:
        """The undeclared files that jobs have turned out to write, and the inputs that changed."""
        news, self._written, self._changed = (self._written, self._changed), [], []
        return news

    def _complete_attempt(self, first: EndedAttempt, this_round: _Round) -> None:
        """Take an attempt from its receipt to the next commit, with any that pipes connect it to.

        A step that must wait returns, and a later round starts again from the top. So every step
        is safe to repeat, which also makes it safe against a crash.
        """
        if not (endings := self._receipts_of_pipeline(first)):
            return
        judgements = []
        for ending in endings:
            if ending.is_doubted and ending.allocation.awaits_verdict:
                continue  # the site reports its scheduler's verdict to the tracker
            if not (judgement := self._apply_exit_policy(ending, this_round)):
                continue
            if ending.attempt.order.cache:
                self._judge_cache_hit(judgement, this_round)
            self._distribute_extra_files(judgement)
            if not self._stage_out(judgement):
                continue
            if not self._find_outputs(judgement, this_round):
                continue
            if not self._hash_outputs(judgement, this_round):
                continue
            if not self._check_sources(judgement, this_round):
                continue
            if ending.attempt.order.programs:
                self._check_programs(ending.attempt.order, this_round)
            if ending.attempt.order.cache and not self._store_in_cache(judgement, this_round):
                continue
            if ending.attempt.order.may_write:
                self._note_written(ending.attempt, this_round)
            judgements.append(judgement)
        if len(judgements) < len(endings):
            return
        if mates := first.attempt.order.peers.mates:
            _share_fate(judgements, is_whole=len(endings) == len(mates))
        for judgement in judgements:
            self._keep_old_times(judgement)
            self._blame_node(judgement)
            self._restart_old_failure(judgement, this_round)
            self._record(judgement, this_round)

    # The steps, in order

    def _receipts_of_pipeline(self, ending: EndedAttempt) -> list[EndedAttempt]:
        """The endings of all that end with this one; none while a receipt is still missing."""
        if not (mates := ending.attempt.order.peers.mates):
            return [ending]
        found = [self._attempts.endings.get(one) for one in mates if one in self._attempts.open]
        return list(filter(None, found)) if all(found) else []

    def _apply_exit_policy(self, ending: EndedAttempt, this_round: _Round) -> _Judgement | None:
        """Judge the outcome. None while the job's policy, or the end of a parent, is unknown."""
        order, outcome = ending.attempt.order, ending.receipt.outcome
        task = self._scheduler.tasks[order.job]
        intent, knows_policies = task.record.intent, this_round.knows_policies or task.client
        if order.peers.parents and any(
            parent.token in self._attempts.open for parent in order.peers.awaited
        ):
            # Without policies its parents may stay open, which must not hold up a cancellation.
            if intent and not knows_policies:
                return _Judgement(ending, task, Verdict(intent, task.record.reason))
            return None
        verdict = self._scheduler.judge(task, outcome)
        if task.is_orphan and not knows_policies and not intent:
            is_plain = outcome.cause is Cause.SUCCESS and ending.receipt.outputs is not None
            is_accepted = task in self._briefed and verdict.state is State.DONE
            if (order.on_exit.contested or not is_plain) and not is_accepted:
                return None
        if order.peers.parents and not intent:
            verdict = _unless_parent_failed(verdict, order, self._attempts.records)
            if verdict.state is not State.DONE and not knows_policies and not task.client:
                return None  # a journal that is yet to be read may show a later attempt
        return _Judgement(ending, task, verdict)

    def _judge_cache_hit(self, judgement: _Judgement, this_round: _Round) -> None:
        """Judge a copy from the cache, for which the job and its policy do not answer."""
        attempt, task = judgement.ending.attempt, judgement.task
        if not (hit := attempt.order.cache) or not hit.entry:
            return
        task.cache_hit, cause = hit, judgement.ending.receipt.outcome.cause
        if cause is Cause.SUCCESS:
            attempt.origin, judgement.verdict = hit.origin, Verdict(State.DONE)
        elif not task.record.intent:
            judgement.verdict = Verdict(State.WAITING, "its entry in the cache could not be copied")
            if this_round.execution and this_round.execution.cache:
                this_round.execution.cache.unusable.add(hit.entry)

    def _distribute_extra_files(self, judgement: _Judgement) -> None:
        """Move the undeclared files that came back from a node to where they belong."""
        if (
            extras := judgement.ending.attempt.order.transfers.extra_files
        ) and not self._attempts.read_only:
            from jobyard.transfer.extra_files import distribute_extra_files

            try:
                distribute_extra_files(extras, self._attempts.store.gated)
            except OSError as error:
                why = f"its files stay in {extras.folder}: {without_gate(error)}"
                judgement.verdict = Verdict(State.HELD, why)

    def _stage_out(self, judgement: _Judgement) -> bool:
        """Copy the job's results out of its buffer. False while that is under way."""
        attempt, verdict = judgement.ending.attempt, judgement.verdict
        if not attempt.order.transfers.buffer:
            return True
        if not self._buffers:  # only a controller stages out of a shared pool
            return attempt.order.transfers.on_node or verdict.state is not State.DONE
        outcome, ran = judgement.ending.receipt.outcome, self._attempts.ran
        if final := self._buffers().stage_out(attempt, judgement.task, outcome, verdict, ran):
            judgement.verdict = final
        return bool(final)

    def _find_outputs(self, judgement: _Judgement, this_round: _Round) -> bool:
        """See that a job's outputs are here, or fail it. False while they are awaited."""
        ending, task = judgement.ending, judgement.task
        if judgement.verdict.state is not State.DONE:
            return True
        if ending.reading and not ending.reading.is_over():
            return False
        judgement.made = self._outputs_of(ending, this_round.view)
        if judgement.made is not None:
            return True
        if self._attempts.read_only:
            return False
        if ending.deadline is None:
            ending.deadline = this_round.now + self._patience(ending)
            reason = "it has ended, and is waiting for its outputs to appear"
            self._attempts.records.change(task.record, reason=reason)
        ending.next_look = this_round.now + _LOOK_AGAIN
        if this_round.now < ending.deadline:
            return False
        outcome, faults = ending.receipt.outcome, outputs.faults(ending.attempt.order)
        outcome.cause = Cause.MISSING_OUTPUT
        outcome.detail = "; ".join(faults[:3]) or "it is not visible from here"
        judgement.verdict = self._scheduler.judge(task, outcome)
        return True

    def _hash_outputs(self, judgement: _Judgement, this_round: _Round) -> bool:
        """Hash the large outputs that their worker did not. False while that is under way."""
        ending, made = judgement.ending, judgement.made
        if not made or made is ending.receipt.outputs or ending.reading or not self._hasher:
            return True
        if not (unread := [state for state in made if state.is_unread]):
            return True
        ending.reading = self._hasher.start(unread)
        reason = "it has ended, and its outputs are being hashed"
        self._attempts.records.change(judgement.task.record, reason=reason)
        if not this_round.execution and not judgement.task.client:  # the plan needs the result
            self._hasher.wait(ending.reading)
        return self._find_outputs(judgement, this_round)

    def _keep_old_times(self, judgement: _Judgement) -> None:
        order = judgement.ending.attempt.order
        if judgement.made and order.earlier and not self._attempts.read_only:
            judgement.made = keep_old_times(order, judgement.made, self._attempts.store.gated)

    def _check_sources(self, judgement: _Judgement, this_round: _Round) -> bool:
        """Take back a success if an input or a script has changed since the job was ordered.

        False while one that is large, and has another stamp, is being hashed again.
        """
        ending, order = judgement.ending, judgement.ending.attempt.order
        if judgement.made is None or not (order.sources or order.peers.parents):
            return True
        is_vouched = ending.receipt.steady and not ending.allocation.copies_files
        sources = [] if is_vouched else list(order.sources)
        sources += _made_meanwhile(order, self._attempts.records)
        with contextlib.suppress(JobyardError):  # each is then looked at by itself
            this_round.view.prefetch([one.path for one in sources], opens=True)
        others_wait = this_round.execution or judgement.task.client
        if others_wait and self._hasher and not ending.has_reread_sources:
            ending.has_reread_sources = True
            if unread := _unread_now(sources, this_round.view):
                ending.reading = self._hasher.start(unread)
                return False
        check = self._source_check
        if verdict := check.judge(judgement.task, ending.attempt, sources, this_round.view):
            judgement.verdict, judgement.made = verdict, None
            judgement.keeps_outputs = verdict.state is State.HELD
            if verdict.state is State.WAITING:
                self._attempts.notice(f"{order.job} must run again: {verdict.reason}.")
        for state in check.changed(sources):
            self._changed.append(state)
            if this_round.execution:
                this_round.execution.plan.inventory.note_change(state)
        return True

    def _check_programs(self, order: Order, this_round: _Round) -> None:
        """Have a run ask about a result whose programs were replaced under it, and cache none."""
        if order.fingerprint and (
            names := self._source_check.replaced_programs(order, this_round.view)
        ):
            order.fingerprint.doubt_programs(names)
            order.cache = None

    def _store_in_cache(self, judgement: _Judgement, this_round: _Round) -> bool:
        """Copy a new result to the cache. False while that is under way."""
        ending, made, record = judgement.ending, judgement.made, judgement.task.record
        if not made or ending.attempt.origin or record.intent or any(one.url for one in made):
            return True
        if self._attempts.read_only:
            return True
        if not self._cache_filler:
            from jobyard.control.cache import CacheFiller

            self._cache_filler = CacheFiller(self._attempts.notice, self._wake)
        if record.reason != _STORING:
            self._attempts.records.change(record, reason=_STORING)
        waits = not this_round.execution  # no job is waiting to start, and the plan needs it
        return self._cache_filler.store(ending.attempt, made, ending.receipt.outcome, waits=waits)

    def _note_written(self, attempt: Attempt, this_round: _Round) -> None:
        """Have the files that a job has turned out to write, such as its logs, count no more."""
        check = self._source_check
        check.note_new_files(attempt, this_round.view)
        while check.unsaved:
            path, was_there = check.unsaved.pop()
            self._attempts.store.save_written(path)
            self._written.append(path)
            if this_round.execution:
                this_round.execution.plan.inventory.finder.note_written(path)
            if was_there:
                self._attempts.notice(
                    f"{attempt.order.job} seems to write {path}, so changes to it will rerun "
                    "nothing. If it only reads it, declare it as an input."
                )

    def _blame_node(self, judgement: _Judgement) -> None:
        """Let the site learn about the node, and spare the job a failure that is the node's."""
        allocation, outcome = judgement.ending.allocation, judgement.ending.receipt.outcome
        if site := self._sites.get(allocation.record.site):
            task, verdict = judgement.task, judgement.verdict
            judgement.verdict = site.judge_node(task, allocation.node, outcome, verdict)

    def _restart_old_failure(self, judgement: _Judgement, this_round: _Round) -> None:
        """Start again a job that failed before this run, as if an earlier run had seen that."""
        verdict, task, attempt = judgement.verdict, judgement.task, judgement.ending.attempt
        if verdict.state not in (State.FAILED, State.CANCELLED) or not this_round.execution:
            return
        is_adopted = self._attempts.is_adopted(attempt) and task.is_own
        # A finalizer has yet to answer for a job that it covers.
        if is_adopted and attempt.started and not task.record.intent and not task.job.rule.coverage:
            ended = attempt.started + judgement.ending.receipt.outcome.wall
            if ended < this_round.execution.answers_from:
                reason = f"{verdict.reason}, before this run began; it starts again"
                judgement.verdict = Verdict(State.WAITING, reason)

    def _record(self, judgement: _Judgement, this_round: _Round) -> None:
        """Stage the result and the attempt's end, for the next commit."""
        attempts, ending, task = self._attempts, judgement.ending, judgement.task
        attempt, order, outcome = ending.attempt, ending.attempt.order, ending.receipt.outcome
        made, attempt.log, value = judgement.made, ending.receipt.log, ending.receipt.value
        if order.executable.values:
            attempts.records.change(task.record, value=value)
        if order.peers.parents:
            _complete_fingerprint(order, attempts.records)
        # The receipt lacks them, as when they were in a buffer, or lacks their digests.
        says_more = made and (ending.receipt.outputs is None or ending.receipt.has_unread)
        if (ending.allocation.is_for_one_job or says_more) and not attempts.read_only:
            receipt = Receipt(order.token, outcome, made, steady=made is not None, value=value)
            self.archive.add(attempt, receipt, attempts.ran.get(order.token))
        if made is None:
            self.setbacks[order.job] = attempt
            if not order.outputs:
                attempts.records.change(task.record, failed_as=order.fingerprint)
        else:
            assert order.fingerprint
            _mark_flags(order, made)
            result = Result(order.fingerprint, made, order.token)
            attempts.records.change(task.record, result=result, previous=(), failed_as=None)
            if order.marks:
                attempts.note_version(order, result)
            if task.record.checkpoint:
                attempts.records.change(task.record, checkpoint=None)
            self.setbacks.pop(order.job, None)
            self.successes += task.is_own
            self.cache_hits += bool(attempt.origin) and task.is_own
            if this_round.execution:
                this_round.execution.note_result(None if task.client else task.job, result)
        if order.transfers.directives:
            withheld = order.fingerprint if outcome.cause is Cause.STAGE_OUT else None
            attempts.records.change(task.record, withheld=withheld)
        attempts.close(attempt, outcome, judgement.verdict)
        if judgement.keeps_outputs:
            return
        if not attempts.read_only and (
            made is None or order.on_exit.record_file or order.conditions.checkpoint_folder
        ):
            self._to_clean_up.append(attempt)

    def _clean_up(self, attempt: Attempt) -> None:
        attempts, order = self._attempts, attempt.order
        if attempts.records[order.job].token == order.token:
            try:
                clean_up_attempt(attempt, attempts.store.gated, self._drops_temporary)
            except OSError as error:
                attempts.store.check_lease()
                attempts.notice(f"Could not tidy up after {order.job}: {without_gate(error)}")

    # Looking for outputs

    def _view_outputs(self, now: float) -> fresh.View:
        """Refresh, in one batch, the outputs that other machines may have written."""
        view = fresh.View()
        adopted: list[str] = []
        elsewhere: list[str] = []
        for ending in self._attempts.endings.values() if view.may_be_stale else ():
            if ending.next_look > now:
                continue
            if self._attempts.is_adopted(ending.attempt):
                adopted += ending.attempt.order.files
            elif ending.allocation.record.site != LOCAL:
                elsewhere += ending.attempt.order.files
        with contextlib.suppress(JobyardError):  # they are then awaited as late
            # No size is compared for these, and a job on this machine may read them next.
            if not self._attempts.read_only:
                view.refresh_contents(adopted)
            view.prefetch(adopted + elsewhere, opens=False)
        return view

    def _outputs_of(self, ending: EndedAttempt, view: fresh.View) -> tuple[FileState, ...] | None:
        """A job's outputs as this machine sees them, or None if one is not there."""
        attempt, order, seen = ending.attempt, ending.attempt.order, ending.receipt.outputs
        is_copy = ending.allocation.copies_files  # which has stamps of its own
        if seen and ending.receipt.has_unread and not is_copy and not _are_visible(seen, view):
            return None
        if seen is None or is_copy or ending.receipt.has_unread:
            stored = [*(state for state in seen or () if state.url), *ending.receipt.delivered]
            if not order.transfers.urls:
                stored += _sent_from_buffer(order)
            if self._attempts.read_only:
                order = structs.replace(order, marks=tuple(m & ~PROTECTED for m in order.marks))
            known, is_hashed = {one.path: one for one in stored}, bool(ending.reading)
            return outputs.collect(order, known, is_elsewhere=True, reads_large=is_hashed)
        is_elsewhere = ending.allocation.record.site != LOCAL
        if is_elsewhere and not self._attempts.is_adopted(attempt):
            return seen if _are_visible(seen, view) else None
        return seen

    def _patience(self, ending: EndedAttempt) -> float:
        """How long to await an output: longer than a cache lasts, if the job's node has seen it."""
        order, allocation, receipt = ending.attempt.order, ending.allocation, ending.receipt
        is_copied = allocation.copies_files or order.transfers.buffer or order.transfers.urls
        is_unseen = receipt.outputs is not None or not all(map(os.path.exists, order.files))
        is_elsewhere = allocation.record.site != LOCAL
        may_be_late = is_elsewhere and is_unseen and not (is_copied or receipt.missing)
        return max(self._output_wait, fresh.PATIENCE * may_be_late)


def _share_fate(judgements: list[_Judgement], *, is_whole: bool) -> None:
    """Make the jobs that pipes connect succeed or fail as one."""
    endings = [(one.task, one.ending.receipt.outcome, one.verdict) for one in judgements]
    verdicts = piped_verdicts(endings, whole=is_whole)
    for one in judgements:
        if verdicts[one.task] is not one.verdict:
            one.verdict, one.made = verdicts[one.task], None


def _are_visible(made: tuple[FileState, ...], view: fresh.View) -> bool:
    return all(
        (measure(one.path, view) or (-1,))[0] == one.size or is_unchanged(one)
        for one in made
        if not one.digest.startswith(STREAMED) and not is_url(one.path)
    )


def _unread_now(known: list[FileState], view: fresh.View) -> list[FileState]:
    """Those of the large files that would have to be read to be compared."""
    large = [one for one in known if one.size >= LARGE and not is_url(one.path)]
    with contextlib.suppress(JobyardError):
        found = [observe(one.path, one, view, reads_large=False) for one in large]
        return [state for state in found if state and state.is_unread]
    return []


def _sent_from_buffer(order: Order) -> list[FileState]:
    """The job's outputs that are URLs, as far as their store shows them."""
    found = []
    for url in filter(is_url, order.outputs):
        catalogue().forget(url)
        with contextlib.suppress(JobyardError):
            found.append(observe(url))
    return list(filter(None, found))


def _unless_parent_failed(verdict: Verdict, order: Order, records: JobRecords) -> Verdict:
    """Undo a job that was submitted ahead, if the receipt that let it start has been overruled."""
    for parent in order.peers.awaited:
        if not records.result_of_attempt(parent.job, parent.token):
            return Verdict(State.WAITING, f"it ran after an attempt of {parent.job} that failed")
    return verdict


def _made_meanwhile(order: Order, records: JobRecords) -> list[FileState]:
    """The inputs of a job that was submitted ahead, as its parents left them."""
    inputs = order.fingerprint.inputs if order.fingerprint else {}
    return [
        state
        for parent in order.peers.awaited
        if (result := records.result_of_attempt(parent.job, parent.token))
        for state in result.outputs
        if inputs.get(state.path) == UNDECIDED and not state.url and not os.path.isdir(state.path)
    ]


def _mark_flags(order: Order, made: tuple[FileState, ...]) -> None:
    """Have each empty output stand for this result, or for the one that the job has restored."""
    for index, state in enumerate(made):
        if not state.size and not (order.marks and order.marks[index] & (DIRECTORY | PIPE)):
            state.made_by = order.token
            if order.restores:
                earlier = (old.made_by for old in order.replaces if old.path == state.path)
                state.made_by = next(earlier, 0)


def _complete_fingerprint(order: Order, records: JobRecords) -> None:
    """Fill in what the parents of a job that was submitted ahead have made."""
    fingerprint = order.fingerprint
    assert fingerprint
    results = {
        parent.job: result
        for parent in order.peers.parents
        if (result := records.result_of_attempt(parent.job, parent.token))
    }
    made = {state.path: state for result in results.values() for state in result.outputs}
    whole = len(results) == len(order.peers.parents)
    for path, digest in fingerprint.inputs.items():
        if digest == UNDECIDED:
            state = made.get(path) or (observe(path) if whole else None)
            fingerprint.inputs[path] = state.version if state else "unproven"
    if (named := fingerprint.own_files) and UNDECIDED in named.values():
        fingerprint.own_files = {
            name: made[word_of(name)].contents if digest == UNDECIDED else digest
            for name, digest in named.items()
            if digest != UNDECIDED or word_of(name) in made
        }
    for job, version in fingerprint.after.items():
        if version == UNDECIDED:
            fingerprint.after[job] = results[job].version if job in results else "unproven"
