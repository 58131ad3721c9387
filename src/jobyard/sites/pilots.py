"""A site's pilots: keep their pool in step with their journals, and do what its sizer advises."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection
from functools import cache
from itertools import filterfalse
from typing import Final

from msgspec import structs

from jobyard.backends.base import Report
from jobyard.backends.workers import native_id_of
from jobyard.formats.variables import digest_of_environment
from jobyard.model import layout, messages
from jobyard.model.messages import Offer
from jobyard.model.order import Order
from jobyard.model.outcome import EXPIRED, SHARED_MEMORY, Cause, Outcome
from jobyard.model.records import AllocationKind, FileAccess, State
from jobyard.schedule.pilot_sizing import PilotSizer
from jobyard.schedule.pilots import PilotPool
from jobyard.schedule.task import Task
from jobyard.sites import job_script
from jobyard.sites.allocations import Allocation
from jobyard.sites.batch_client import BatchClient
from jobyard.sites.pilot_channel import PilotChannel
from jobyard.sites.pilot_kinds import PilotKinds
from jobyard.sites.pilot_mailboxes import PilotMailboxes
from jobyard.sites.pilot_supply import JoiningWorkers, SubmittedPilots
from jobyard.sites.submitter import Submitter
from jobyard.store.logs import tail_of_file
from jobyard.system import fresh
from jobyard.system.process_id import is_this_user

_ADVICE_GAP: Final = 0.1
_HEARTBEAT: Final = 5.0
_NOT_ITS_FAULT: Final = (Cause.CANCELLED, Cause.NODE_LOST, Cause.PREEMPTED)


def open_pool(client: BatchClient, kinds: PilotKinds) -> PilotPool:
    """Give the scheduler a pool for the site's pilots. It is closed if none can run there."""
    settings, rules = client.settings, kinds.usual.rules
    pool = client.context.scheduler.add_pool(client.name, rules)
    pool.rules_for, pool.most = kinds.rules_for, settings.most_pilots
    has_python = rules.only_pilots or settings.common.python != job_script.NO_PYTHON
    # Nodes behind a login host can reach neither this machine nor its files.
    pool.is_open = settings.most_pilots > 0 and has_python and not client.staging.is_remote
    return pool


class Pilots:
    def __init__(
        self, client: BatchClient, kinds: PilotKinds, channel: PilotChannel, submitter: Submitter
    ) -> None:
        self._client = client
        self._context = context = client.context
        self._pool = pool = context.scheduler.pools[client.name]
        self._channel = channel
        self._submitter = submitter
        poll = min(_HEARTBEAT, client.job_settings.poll)
        self._settings = structs.replace(
            context.worker_settings, site=client.name, controller="", poll=poll
        )
        self._sizer = PilotSizer(pool)
        self._mailboxes = PilotMailboxes(channel, context.store.lease_number)
        self._submitted = SubmittedPilots(client, kinds, channel, submitter)
        self._joining = JoiningWorkers(client, pool)
        self._allocations: dict[str, Allocation] = {}
        self._untried: set[Allocation] = set()  # joined under this controller, and started no job
        self._welcomed: list[str] = []  # notes in the joining folder that are spent
        self._other_users: set[str] = set()  # who have workers that wait to join
        self._is_wound_down = False
        self._off_limits: Collection[str] = ()  # nodes
        self._next_advice = 0.0
        self._variables = digest_of_environment() if client.passes_environment else ""
        for allocation in client.allocations:
            if not allocation.is_for_one_job:
                self._inherit(allocation)
        if self._allocations or pool.rules.only_pilots:
            channel.open(client.settings.common.listen, client.settings.common.port)

    def collect(self) -> None:
        """Take in refused pilots and new workers, and read the journals that may have grown."""
        for refusal in self._submitter.take_refused_pilots():
            if refusal.is_for_now:
                self._submitted.turned_away(refusal.members)
            else:
                self.refused(refusal.members[0], refusal.words)
        with_news, dropped = self._channel.take(self._allocations.keys())
        for name in filterfalse(self._channel.is_connected, dropped):
            self._allocations[name].is_suspect = True
            self._client.timer.hurry()
        if self._mailboxes.is_time_to_look:
            with_news |= self._welcome_newcomers()
            with_news |= self._mailboxes.look(self._allocations.keys())
        listing = cache(fresh.listdir)  # a pilot's files are opened only once they are there
        for allocation in map(self._allocations.__getitem__, with_news):
            spool = allocation.spool
            if allocation.offer or os.path.basename(spool.journal) in listing(spool.folder):
                self._read_journal(allocation)
            elif os.path.basename(spool.out) in listing(spool.folder):
                self._note_output(allocation)
            self._note_closing(allocation)
        for allocation in [one for one in self._allocations.values() if one.is_over]:
            self._forget(allocation)

    def place(self, pilot: str, task: Task, orders: list[Order]) -> Allocation:
        allocation, rules = self._allocations[pilot], self._pool.rules_of(task)
        for order in orders:
            default = 0 if order.resources.memory else rules.memory_for(order.resources)
            if default or task.is_isolated:
                changes = {"default_memory": default, "is_isolated": task.is_isolated}
                order.conditions = structs.replace(order.conditions, **changes)
        self._mailboxes.add_orders(allocation, orders)
        return allocation

    def tell(self, allocation: Allocation, message: messages.Message) -> None:
        self._mailboxes.tell(allocation, message)

    def resize(self) -> None:
        """Ask for pilots or dismiss some. After dispatch, only work that none could take waits."""
        began = time.monotonic()
        if began < self._next_advice or self._is_wound_down:
            return
        if self._pool.queue.waiting:
            if self._pool.rules.only_pilots:
                self._joining.seek()
            elif not self._submitted.knows_nodes():
                return
        self._follow_advice()
        now = time.monotonic()
        self._next_advice = now + max(_ADVICE_GAP, 20 * (now - began))

    def send(self) -> None:
        self._mailboxes.send()
        while self._welcomed:  # only now does the store know of them
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{layout.JOINING}/{self._welcomed.pop()}")

    def drain(self, nodes: Collection[str]) -> None:
        """Have the pilots on these nodes finish what they have started, and leave."""
        self._off_limits = nodes
        self._pool.avoid(nodes)
        for allocation in self._allocations.values():
            if allocation.node in nodes and not allocation.is_by_hand:
                self._dismiss(allocation)

    def keep(self, keeps: bool) -> None:
        """Dismiss all pilots and ask for no more, or go back to having them."""
        self._is_wound_down = not keeps
        for allocation in () if keeps else self._allocations.values():
            self._dismiss(allocation)

    def refused(self, allocation: Allocation, words: str) -> None:
        self._submitted.refused(allocation, words)

    def ended(self, allocation: Allocation, report: Report) -> None:
        record = allocation.record
        if allocation.offer is None and not record.cancelling:
            printed = tail_of_file(allocation.spool.out)
            if printed or report.cause not in _NOT_ITS_FAULT:
                words = printed or report.reason or "it ended without a word"
                self._submitted.failed(allocation, words)
        outcome = _outcome_for_jobs(record.cause or report.cause, report)
        self._context.events.ended(allocation, outcome)

    # A pilot's life

    def _follow_advice(self) -> None:
        scheduler = self._context.scheduler
        advice = self._sizer.advise(scheduler.now, more_to_come=scheduler.has_any(State.WAITING))
        for pilot in advice.dismiss:
            self._dismiss(self._allocations[pilot.name])
        for pilot, tasks in advice.recall:
            tokens = [task.record.token for task in tasks]
            self.tell(self._allocations[pilot.name], messages.Stop(tokens, only_waiting=True))
        for request in advice.request:
            for allocation in self._submitted.request(request):
                allocation.record.variables = self._variables
                self._allocations[allocation.name] = allocation
                self._pool.expect(allocation.name, request.size, scheduler.now, request.rules.kind)
                self.tell(allocation, self._settings)

    def _inherit(self, allocation: Allocation) -> None:
        self._allocations[allocation.name] = allocation
        if not allocation.is_by_hand:
            record, now = allocation.record, self._context.scheduler.now
            self._pool.inherit(allocation.name, record.size, now, record.pilot_kind)
        if allocation.offer and not allocation.is_over:
            self._join(allocation, allocation.offer)
        if allocation.record.variables not in ("", self._variables):
            self._dismiss(allocation)  # new jobs would get values other than their records say
        self._note_closing(allocation)

    def _welcome_newcomers(self) -> set[str]:
        """Take in workers that were started by hand. None counts until its offer has been read."""
        if self._client.name != self._channel.site_to_join:
            return set()
        shared = []
        for note in fresh.listdir(layout.JOINING):
            token, _, user = note.partition("@")
            if is_this_user(user):
                shared.append(token)
                self._welcomed.append(note)
            elif user not in self._other_users:
                self._other_users.add(user)
                self._context.notice(f"The workers that {user} started take no jobs of this run.")
        sandboxed = set(self._channel.newcomers())
        names = ({f"{token}/0" for token in shared} | sandboxed) - self._context.allocations.keys()
        for name in names - self._allocations.keys():
            token, _, index = name.partition("/")
            files = FileAccess.COPIED if name in sandboxed else FileAccess.SHARED
            self._allocations[name] = self._client.new_allocation(
                token, int(index), AllocationKind.BY_HAND, files
            )
        return names

    def _read_journal(self, allocation: Allocation) -> None:
        self._context.events.read_journal(allocation)
        pilot = self._pool.pilots.get(allocation.name)
        if allocation.offer is None:
            self._note_output(allocation)
        elif not (pilot and pilot.joined):
            self._untried.add(allocation)
            if not allocation.is_over:
                self._join(allocation, allocation.offer)
        self._note_first_start(allocation)

    def _note_output(self, allocation: Allocation) -> None:
        """Mark a pilot as suspect if it has printed something: a sound one prints nothing."""
        if not allocation.is_suspect and not allocation.record.cancelling:
            allocation.is_suspect = bool(tail_of_file(allocation.spool.out))

    def _join(self, allocation: Allocation, offer: Offer) -> None:
        pool, context, node = self._pool, self._context, allocation.node
        allocation.is_suspect, allocation.is_ours = False, True
        if allocation.is_by_hand:
            context.events.identified(allocation, native_id_of(offer))
            self._client.unsubmitted.discard(allocation)
        elif offer.lifetime:
            self._submitted.joined(allocation, offer.lifetime)
        held = sorted(context.events.tasks_of(allocation), key=lambda task: task.record.token)
        found_gpus = pool.finds_gpus
        pool.join(allocation.name, offer, held, context.scheduler.now).node = node
        if found_gpus and not pool.finds_gpus:
            context.notice(
                f"A pilot on {node} found fewer GPUs than it asked {self._client.name} for, "
                "so jobs that need one are submitted by themselves."
            )
        settings = structs.replace(
            self._settings, cores=offer.cores, memory=offer.memory, sandbox=allocation.copies_files
        )
        self.tell(allocation, settings)
        if allocation.record.closing:  # an earlier controller may have died before it could say so
            self.tell(allocation, messages.Close())
        elif self._is_wound_down:
            self._dismiss(allocation)
        elif node in self._off_limits and not allocation.is_by_hand:
            self._dismiss(allocation)
            self._submitted.failed(allocation, f"it landed on {node}, which is a bad node")

    def _note_first_start(self, allocation: Allocation) -> None:
        if allocation in self._untried and any(a.started for a in allocation.attempts.values()):
            self._untried.remove(allocation)
            self._submitted.succeeded(allocation)
            self._joining.succeeded()

    def _note_closing(self, allocation: Allocation) -> None:
        is_leaving = allocation.record.closing or allocation.record.cancelling
        if is_leaving and (pilot := self._pool.pilots.get(allocation.name)):
            pilot.closing = True

    def _dismiss(self, allocation: Allocation) -> None:
        self._untried.discard(allocation)
        if not allocation.record.closing and not allocation.is_over:
            allocation.record.closing = True
            self._context.allocations.save(allocation)
            self.tell(allocation, messages.Close())
            if not allocation.offer and not allocation.is_by_hand:
                self._submitter.withdraw(allocation)
        self._note_closing(allocation)

    def _forget(self, allocation: Allocation) -> None:
        pilot = self._pool.pilots.get(allocation.name)
        if allocation.offer and pilot and not pilot.joined and not allocation.record.closing:
            self._untried.add(allocation)  # it came and went between two looks
        self._note_first_start(allocation)
        if allocation in self._untried and self._pool.queue.waiting and not allocation.is_by_hand:
            words = tail_of_file(allocation.spool.out) or "it left before it had started a job"
            self._submitted.failed(allocation, words)
        self._untried.discard(allocation)
        if allocation.is_by_hand:
            self._client.unsubmitted.discard(allocation)  # it may have left before it could join
        del self._allocations[allocation.name]
        self._mailboxes.forget(allocation)
        self._pool.leave(allocation.name)


def _outcome_for_jobs(cause: Cause | None, report: Report) -> Outcome:
    """Work out the outcome for the jobs of a pilot that has gone. It is never their fault."""
    if cause in (Cause.OUT_OF_TIME, Cause.OUT_OF_MEMORY):
        detail = EXPIRED if cause is Cause.OUT_OF_TIME else SHARED_MEMORY
        return Outcome(Cause.PREEMPTED, detail=detail)
    taken_away = cause in (Cause.CANCELLED, Cause.PREEMPTED)
    detail = f"its pilot ended ({report.reason or 'lost'})"
    return Outcome(Cause.PREEMPTED if taken_away else Cause.NODE_LOST, detail=detail)
