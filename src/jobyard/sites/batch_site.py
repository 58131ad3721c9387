"""A scheduler, or a pool of hosts, that gives an allocation to each job or each pilot."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache, partial
from itertools import filterfalse
from typing import Final

from jobyard.backends.base import Phase, Report, Ticket
from jobyard.backends.local import LocalOptions
from jobyard.backends.transport import LocalTransport
from jobyard.backends.workers import WorkersBackend
from jobyard.model import messages
from jobyard.model.errors import JobyardError
from jobyard.model.files import is_inside, is_url, kept_notice
from jobyard.model.order import Order
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.resources import Resources
from jobyard.schedule.exit_policy import Verdict
from jobyard.schedule.pilots import Pilot
from jobyard.schedule.task import Task
from jobyard.sites.allocation_folders import AllocationFolders
from jobyard.sites.allocations import Allocation
from jobyard.sites.batch_client import BatchClient
from jobyard.sites.canceller import Canceller
from jobyard.sites.node_watch import NodeWatch
from jobyard.sites.pilot_channel import PilotChannel
from jobyard.sites.pilot_kinds import PilotKinds
from jobyard.sites.pilots import Pilots, open_pool
from jobyard.sites.site import Answers, Site
from jobyard.sites.staging import ReturnedFiles
from jobyard.sites.submitter import Submitter
from jobyard.store.logs import tail_of_file
from jobyard.system import claim, fresh
from jobyard.system.process_id import ProcessId
from jobyard.worker import outputs

_GONE: Final = (Phase.ENDED, Phase.ABSENT)
# A script that ends by itself leaves a receipt. Without one, such a verdict may be another job's:
# Slurm reuses ids after a crash. So it counts only once the heartbeat has stopped.
VAGUE: Final = (None, Cause.SUCCESS, Cause.EXIT_CODE)


class BatchSite(Site):
    """Routes each job to a pilot or a submission, and interprets the scheduler's reports."""

    def __init__(self, client: BatchClient, channel: PilotChannel) -> None:
        super().__init__(client)
        self.client = client
        if client.backend.takes_submissions:  # or no worker may be large enough for an estimate
            client.context.scheduler.sizing.sites[self.name] = lru_cache(1024)(client.bounds)
        kinds = PilotKinds(client)
        pool = open_pool(client, kinds)
        self._canceller = Canceller(client)
        self._folders = AllocationFolders(client)
        self._nodes = NodeWatch(client, pool, self._canceller)
        self._submitter = Submitter(client, self._canceller, self._nodes)
        self._pilots = Pilots(client, kinds, channel, self._submitter)
        self._missing: dict[Allocation, tuple[float, float]] = {}  # since when; its heartbeat then
        self._told: set[Allocation] = set()  # groups with news in their inboxes
        self._given_spool: set[str] = set()  # see `_may_have_met_a_cache`
        self._by_hand = WorkersBackend(LocalOptions(), LocalTransport())

    @property
    def is_submitting(self) -> bool:
        return self._submitter.is_busy or self._lacks_native_id()

    @property
    def is_leaving(self) -> bool:
        return super().is_leaving or bool(self.client.pending_calls) or self._folders.has_cleanup

    def judge_node(self, task: Task, node: str, outcome: Outcome, verdict: Verdict) -> Verdict:
        return self._nodes.judge(task, node, outcome, verdict)

    def watch_nodes(self) -> None:
        if (off_limits := self._nodes.avoidance.take_off_limits()) is not None:
            self._pilots.drain(off_limits)
        self._nodes.review()

    def copies_files(self, task: Task) -> bool:
        if isinstance(task.holder, Pilot):
            return self._context.allocations[task.holder.name].copies_files
        return self.client.job_settings.sandbox

    def place(self, task: Task, orders: list[Order], resources: Resources) -> Allocation:
        if copies := self.copies_files(task):
            for path in filterfalse(is_inside, (path for one in orders for path in one.files)):
                problem = f"its output {path} is outside the folder, so it cannot be copied back"
                raise JobyardError(problem, "Write it inside, or run the rule with local=True.")
        if isinstance(task.holder, Pilot):
            return self._pilots.place(task.holder.name, task, orders)
        for order in orders if copies else ():  # results are copied over what is here
            gate = self.client.staging.gate
            for path, name in outputs.clear_outputs(
                order.outputs, order.replaces, gate, order.logs
            ):
                self._context.notice(kept_notice(path, name))
        if len(orders) == 1:
            self._nodes.probes.pin(task, orders[0])
            resources = orders[0].resources
        members = (self._context.scheduler.tasks.get(one.job, task) for one in orders)
        own = (m.job.rule.site_options(m.job, m.record.attempts, resources) for m in members)
        allocation = self._submitter.add(orders, resources, task.avoid, next(filter(None, own), {}))
        self._folders.add(allocation)
        return allocation

    def size_pilots(self) -> None:
        self._pilots.resize()

    def send(self) -> None:
        self._folders.delete_spent()
        self._pilots.send()
        for allocation in self._told:
            allocation.send()
        self._told.clear()
        self._submitter.send()
        self._canceller.send()

    def stop(self, allocation: Allocation, token: int, *, at_once: bool = False) -> None:
        if not allocation.is_for_one_job:
            self._pilots.tell(allocation, messages.Stop([token], at_once))
        elif all(task.record.intent for task in self._events.tasks_of(allocation)):
            self._submitter.withdraw(allocation)
        elif _has_listening_worker(allocation):
            super().stop(allocation, token, at_once=at_once)
            self._told.add(allocation)
        else:  # so the others must start again
            allocation.record.cause = Cause.PREEMPTED
            allocation.record.reason = "a job that shared its allocation was stopped"
            self._submitter.withdraw(allocation)

    def discard(self, path: str) -> None:
        if not is_url(path):
            self._folders.discard(path)

    @property
    def has_only_joining_workers(self) -> bool:
        return self.client.context.scheduler.pools[self.client.name].rules.only_pilots

    def keep_pilots(self, keeps: bool) -> None:
        self._pilots.keep(keeps)

    def take_back(self) -> None:
        self._submitter.withdraw_unsent()
        self._canceller.cancel_unstarted(
            allocation
            for allocation in self.client.allocations
            if not allocation.node
            and not allocation.is_carried
            and any(task.is_own for task in self._events.tasks_of(allocation))
        )

    # Asking the scheduler

    def _read_journals(self) -> None:
        self._pilots.collect()
        self._folders.read_journals()

    def _lacks_native_id(self) -> bool:
        client = self.client
        return any(
            not a.record.native_id for a in client.allocations if a not in client.unsubmitted
        )

    def _has_urgent_question(self) -> bool:
        return self._lacks_native_id() or any(
            one.awaits_verdict or one.record.cancelling or one.is_suspect
            for one in self.client.allocations
        )

    def _question(
        self, asked: list[Allocation], tickets: Mapping[str, Ticket]
    ) -> Callable[[], Answers]:
        copied = (one for one in asked if one.copies_files and one.is_for_one_job)
        awaited = {one.name: self._folders.returned_files(one) for one in copied}
        doubted = {one.name for one in asked if self._is_surely_gone(one)}
        by_hand = {one.name for one in asked if one.is_by_hand}
        beating = {a.name for a in asked if a.node and not a.is_carried and not a.record.cancelling}
        return partial(self._ask_and_fetch, tickets, awaited, doubted, beating, by_hand)

    def _ask_and_fetch(
        self,
        tickets: Mapping[str, Ticket],
        awaited: Mapping[str, ReturnedFiles],
        doubted: set[str],
        beating: set[str],
        by_hand: set[str],
    ) -> Answers:
        """Poll the scheduler, and fetch the files of what has ended. Runs on the site's thread."""
        answers = self._ask({name: one for name, one in tickets.items() if name not in by_hand})
        joined = {tickets[name]: name for name in by_hand if tickets[name].native_id}
        answers.reports |= {
            joined[t]: report for t, report in self._by_hand.poll(list(joined)).items()
        }
        ended = [
            name
            for name, report in answers.reports.items()
            if (report.phase in _GONE and name in doubted)
            or (report.phase is Phase.ENDED and not (name in beating and report.cause in VAGUE))
        ]
        self._fence(ended)
        arrivals = [awaited[name] for name in ended if name in awaited]
        late = self.client.staging.fetch(arrivals, ended) if arrivals else set()
        answers.ended = set(ended) - late
        return answers

    def _fence(self, names: Collection[str]) -> set[str]:
        return self.client.staging.fence(names)

    def _is_surely_gone(self, allocation: Allocation) -> bool:
        """Whether the allocation counts as ended if the next poll does not list it either."""
        has_nothing_left = all(map(self._events.has_receipt, allocation.attempts))
        if has_nothing_left and (allocation.is_for_one_job or not allocation.offer):
            return True
        if allocation not in self._missing:
            return False
        since, heartbeat = self._missing[allocation]
        # The answers are wrong if its worker is alive, which a stalled server would not show.
        if heartbeat != _heartbeat(allocation) or not self._context.store.is_steady:
            del self._missing[allocation]
            return False
        never_beat = allocation.record.cancelling and not heartbeat
        return never_beat or time.monotonic() - since >= 2 * self.client.job_settings.poll

    # Interpreting its answers

    def _answered(self, error: Exception | None) -> None:
        self.client.report_error(error)

    def _reported(self, allocation: Allocation, report: Report) -> None:
        record = allocation.record
        if report.phase in _GONE:
            self._missing.setdefault(allocation, (time.monotonic(), _heartbeat(allocation)))
            return
        self._missing.pop(allocation, None)
        if report.reason != record.reason and not record.cancelling:
            record.reason = report.reason
            self._context.allocations.save(allocation)
        if report.phase is Phase.QUEUED and self.client.backend.is_limit(report.reason):
            self.client.say_once(f"Jobs wait at a limit of {self.name}: {report.reason}.")
        if report.phase is Phase.HELD and not record.cancelling:
            record.cause = report.cause
            if not allocation.is_for_one_job and not allocation.offer:
                self._pilots.refused(allocation, report.reason)
            if allocation.is_for_one_job and report.cause is None:
                self._events.refused(allocation, f"{self.name} will not run it: {report.reason}")
            self._canceller.cancel(allocation)
        elif report.phase is Phase.QUEUED and allocation.has_run and not record.cancelling:
            # It was requeued behind our back. Its claim is taken, so it would only exit again.
            self._canceller.cancel(allocation, Cause.PREEMPTED, f"{self.name} requeued it")
        elif report.phase is Phase.RUNNING:
            allocation.has_run = True
            # A carried job's journal comes only with its results.
            if allocation.is_carried and allocation.is_for_one_job and not allocation.node:
                self._events.apply_entry(allocation, messages.Joined(report.node or self.name))
                for order in [one for one in allocation.orders if not one.peers.stage]:
                    self._events.apply_entry(allocation, messages.Started(order.token, time.time()))

    def _ended(self, allocation: Allocation, report: Report) -> None:
        record, is_pilot = allocation.record, not allocation.is_for_one_job
        if is_pilot and report.phase is Phase.ABSENT and not self._is_surely_gone(allocation):
            return  # it has joined since the question was asked
        self._missing.pop(allocation, None)
        if is_pilot:
            self._pilots.ended(allocation, report)
            return
        listing = "lists it as ended" if report.phase is Phase.ENDED else "no longer lists it"
        cause, words = report.cause, report.reason or f"{self.name} {listing}"
        if record.cause:  # we cancelled it, for this reason
            cause, words = record.cause, record.reason
        if report.cause is Cause.STAGE_OUT:
            self._events.not_staged_out(allocation, report.reason)
        allocation.node = allocation.node or report.node
        if cause and cause not in VAGUE and cause is not Cause.STAGE_OUT:
            self._events.overruled(allocation, cause, words)
            outcome = Outcome(cause, detail=words)
        else:
            outcome = self._outcome_without_cause(allocation, report, words)
        self._events.ended(
            allocation, outcome, blame_unstarted=outcome.cause is not Cause.NODE_LOST
        )

    def _outcome_without_cause(self, allocation: Allocation, report: Report, words: str) -> Outcome:
        """Work out how jobs with no receipt ended, where the scheduler has given no cause."""
        if not fresh.exists(allocation.spool.journal) and not allocation.record.cancelling:
            if printed := tail_of_file(allocation.spool.out):  # the preamble failed, most likely
                return Outcome(Cause.EXIT_CODE, 126, detail=f"it could not be started: {printed}")
            is_over = report.phase is Phase.ENDED and not allocation.is_carried
            if is_over and not self._may_have_met_a_cache(allocation):
                detail = f"{self.name} ended it ({words}) before its script ran"
                if not self.client.staging.storage:
                    detail += "; `jobyard doctor` checks that the nodes can see this folder"
                return Outcome(Cause.EXIT_CODE, 126, detail=detail)
        return Outcome(Cause.NODE_LOST, detail=words)

    def _may_have_met_a_cache(self, allocation: Allocation) -> bool:
        """Whether a launch may have failed only because its node took the spool for missing.

        The scheduler opens the output before our script can renew that cache. So after the first
        such failure it is given none, which loses only its own remarks.
        """
        backend = self.client.backend
        if backend.opens_spool and fresh.View().is_shared(allocation.spool.out):
            backend.opens_spool = False
            self._given_spool = {one.name for one in self.client.allocations} | {allocation.name}
        return allocation.name in self._given_spool

    def _unknown(self, allocation: Allocation) -> None:
        if not allocation.record.reason and not allocation.is_by_hand:
            allocation.record.reason = (
                f"{self.name} gives no word of it; if it is gone for good, "
                "use `jobyard cancel --assume-dead`"
            )
            self._context.allocations.save(allocation)


def _has_listening_worker(allocation: Allocation) -> bool:
    """Whether a Python worker is reading its inbox."""
    is_here = not allocation.copies_files and allocation.node
    return bool(is_here and ProcessId.parse(claim.owner(allocation.spool)))


def _heartbeat(allocation: Allocation) -> float:
    try:
        return claim.heartbeat(allocation.spool.claim)
    except OSError:
        return math.nan  # equal to no other, so that it proves no silence
