"""Gather like jobs into submissions, and hand them to a scheduler at a polite rate."""

from __future__ import annotations

import math
import os
import time
from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import Any, Final

from msgspec import Struct

from jobyard.backends.base import Barred, Busy, Refused, Submission, Transfer
from jobyard.backends.transport import NoAnswer
from jobyard.model import messages
from jobyard.model.errors import JobyardError, count
from jobyard.model.job import NOTHING
from jobyard.model.layout import Spool
from jobyard.model.order import Order
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import AllocationKind, FileAccess, State
from jobyard.model.resources import Resources
from jobyard.schedule.capacity import place_on
from jobyard.schedule.pilot_sizing import HEADROOM, PilotRequest
from jobyard.schedule.task import Task
from jobyard.sites import job_script
from jobyard.sites.allocations import Allocation
from jobyard.sites.batch_client import FAULTS, BatchClient
from jobyard.sites.canceller import Canceller
from jobyard.sites.node_watch import NodeWatch
from jobyard.sites.runtime import RUNTIME, write_runtime
from jobyard.sites.settings import PerRule
from jobyard.sites.shell_worker import shell_worker_script
from jobyard.sites.staging import SubmittedFiles
from jobyard.store.lease import LeaseLost
from jobyard.system.files import remove_quietly
from jobyard.transfer.manifest import IMMUTABLE, Manifest

_GATHERING: Final = 30.0  # seconds for which a refill may wait to grow, behind a long queue
_LONG_QUEUE: Final = 100
_FIRST_PAUSE: Final = 2.0


class RefusedPilots(Struct):
    """A submission of pilots that the scheduler has turned away."""

    members: list[Allocation]
    words: str
    is_for_now: bool


class _PilotScript(Struct):
    settings: PerRule
    options: Struct
    arguments: messages.PilotSettings
    kind: str


class _Batch(Struct, eq=False):
    token: str
    key: tuple[object, ...]
    rule: str
    resources: Resources
    opened: float
    parents: tuple[str, ...]  # allocations
    members: list[Allocation] = []
    pilots: _PilotScript | None = None
    avoid: tuple[str, ...] = ()
    own: Mapping[str, Any] = NOTHING  # see `Rule.site_options`


class Submitter:
    def __init__(self, client: BatchClient, canceller: Canceller, nodes: NodeWatch) -> None:
        self._client = client
        self._canceller = canceller
        self._nodes = nodes
        self._refused_pilots: list[RefusedPilots] = []
        self._context = client.context
        common = client.settings.common
        self._gap = 1 / (common.submit_rate or client.backend.submit_rate)
        self._batches: deque[_Batch] = deque()
        self._open: dict[tuple[object, ...], _Batch] = {}
        self._submitting = False
        self._not_before = 0.0
        self._places = common.max_queued  # fewer while the system's own limit is in the way
        self._pause = 0.0
        self._next_raise = 0.0

    @property
    def is_busy(self) -> bool:
        return self._submitting or bool(self._batches)

    def add(
        self,
        orders: list[Order],
        resources: Resources,
        avoid: tuple[str, ...],
        own: Mapping[str, Any],
    ) -> Allocation:
        """Add one allocation to a batch, with the options of the first rule that has its own."""
        client = self._client
        parents = tuple(one.allocation for one in orders[0].peers.parents if one.allocation)
        own_options = next((one.rule for one in orders if one.rule in client.settings.rules), None)
        key = own_options, resources, parents, avoid, orders[0].transfers.directives, repr(own)
        rule = own_options or orders[0].rule
        batch = self._open.get(key)
        options = client.settings.for_rule(rule, own)[1]
        if batch is None:
            client.explain_route(rule, options, resources)
        largest = 1 if resources.components else self._largest_array(options, resources)
        if batch is None or len(batch.members) >= largest:
            token = self._context.allocations.new_token()
            batch = _Batch(token, key, rule, resources, time.monotonic(), parents)
            self._open[key], batch.avoid, batch.own = batch, avoid, own
            self._batches.append(batch)
        allocation = client.new_allocation(
            batch.token, len(batch.members), AllocationKind.JOB, client.files
        )
        batch.members.append(allocation)
        return allocation

    def add_pilots(
        self, request: PilotRequest, settings: PerRule, options: Struct
    ) -> list[Allocation]:
        client, size, number, allocations = self._client, request.size, request.number, []
        arguments = messages.PilotSettings(
            size.cores,
            size.memory,
            size.time or 0.0,
            float(client.settings.common.pilot_wait),
            sandboxed=client.carries_files,
            headroom=HEADROOM if client.backend.tells_grant else None,
        )
        script = _PilotScript(settings, options, arguments, request.rules.kind)
        asked = request.with_headroom()
        files = FileAccess.CARRIED if client.carries_files else FileAccess.SHARED
        for start in range(0, number, client.largest_array):
            token = self._context.allocations.new_token()
            members = [
                client.new_allocation(token, index, AllocationKind.PILOT, files)
                for index in range(min(client.largest_array, number - start))
            ]
            self._batches.appendleft(_Batch(token, (), "", asked, 0.0, (), members, script))
            allocations += members
        return allocations

    def send(self) -> None:
        now = time.monotonic()
        if self._pause and now >= self._next_raise:
            self._resize(self._places + max(1, self._places // 4))
            self._next_raise = now + self._pause
        if not self._pause:
            self._mention_max_queued()
        while self._batches and not self._submitting and now >= self._not_before:
            batch = self._batches[0]
            if self._should_wait(batch, now):
                return
            self._close(self._batches.popleft())
            if not all(one.is_over for one in batch.members):
                self._submit(batch)
            else:
                self._client.unsubmitted.difference_update(batch.members)

    def take_refused_pilots(self) -> list[RefusedPilots]:
        refused, self._refused_pilots = self._refused_pilots, []
        return refused

    def withdraw_unsent(self) -> None:
        """Give back all that the scheduler has not been sent."""
        while self._batches:
            self._give_back(self._close(self._batches.popleft()))

    def withdraw(self, allocation: Allocation) -> None:
        """End an allocation: at once if it has not been sent, and else by cancelling it."""
        if any(batch.token == allocation.record.token for batch in self._batches):
            self._context.events.ended(allocation, Outcome(Cause.CANCELLED))
        else:
            self._canceller.cancel(allocation)

    def _largest_array(self, options: Struct, resources: Resources) -> float:
        """Give the most members for a submission. Each counts against the user's limit."""
        partition = self._client.route(options, resources)[1]
        return min(self._client.largest_array, partition.most_jobs if partition else math.inf)

    def _should_wait(self, batch: _Batch, now: float) -> bool:
        if batch.pilots:
            return False
        if batch.parents:
            return any(not one.record.native_id for one in self._live_parents(batch))
        worthwhile = min(self._client.largest_array, self._places // 10)
        if len(batch.members) >= worthwhile or now >= batch.opened + _GATHERING:
            return False
        client = self._client
        queued = sum(not one.node for one in client.allocations) - len(client.unsubmitted)
        return queued >= _LONG_QUEUE and self._context.scheduler.has_ready_jobs

    def _live_parents(self, batch: _Batch) -> list[Allocation]:
        allocations = (self._context.allocations.get(name) for name in batch.parents)
        return [one for one in allocations if one and not one.is_over]

    def _close(self, batch: _Batch) -> _Batch:
        if self._open.get(batch.key) is batch:
            del self._open[batch.key]
        return batch

    def _submit(self, batch: _Batch) -> None:
        try:
            empty = SubmittedFiles(batch.members[0].spool.folder)
            submission, files = (
                (self._for_pilots(batch, batch.pilots), empty)
                if batch.pilots
                else self._prepare(batch)
            )
        except OSError:
            self._give_back(batch)
            raise
        except Exception as error:
            tasks = self._tasks_for(batch)
            self._give_back(batch)
            self._context.give_up(tasks, self._client.blame(error))
            return
        # After the files are written: a successor that comes later finds them, and takes the claim.
        try:
            self._context.store.check_lease()
        except LeaseLost:
            remove_quietly(batch.members[0].spool.folder)  # or its orders would seem to be out
            raise
        self._submitting = True
        call = partial(self._call, submission, files)
        self._client.call(call, partial(self._submitted, batch))

    def _prepare(self, batch: _Batch) -> tuple[Submission[Any], SubmittedFiles]:
        client, spool = self._client, batch.members[0].spool
        settings, options = client.settings.for_rule(batch.rule, batch.own)
        orders = {one.record.index: one.orders for one in batch.members if one.attempts}
        staged = batch.members[0].copies_files
        for index, allocation in enumerate(batch.members):
            allocation.inbox.add(
                client.job_settings, messages.Orders(orders.get(index, []), last=True)
            )
            allocation.send()
        is_timed_by_site = client.backend.limits_time and not client.staging.storage
        grace = None if is_timed_by_site else client.job_settings.grace
        beat, linger = client.job_settings.poll, client.job_settings.linger
        text = shell_worker_script(
            orders, sandbox=staged, heartbeat=beat, grace=grace, linger=linger
        )
        with open(Spool(batch.token).shell_worker, "w", encoding="utf-8") as file:
            file.write(text)
        if any(order.executable.function for own in orders.values() for order in own):
            write_runtime()
        members = [self._manifest(one) for one in batch.members if staged]
        carried = dict(enumerate(members)) if client.carries_files else {}
        transfers = tuple(
            Transfer((*one.inputs, one.spool.inbox, one.spool.shell_worker), f"{index}.result")
            for index, one in carried.items()
        )
        packed = {index: one for index, one in carried.items() if one.orders}
        first = next(iter(orders.values()))[0]
        name = settings.job_name.format(
            job=first.job if len(orders) == 1 else batch.rule,
            rule=batch.rule,
            project=os.path.basename(os.getcwd()),
        )
        script = job_script.main_script(batch.token, settings, packed)
        files = SubmittedFiles(spool.folder, script, members)
        if client.staging.storage:
            script = job_script.storage_script(batch.token, settings, client.staging.storage)
        submission = Submission(
            batch.token,
            name,
            script,
            len(batch.members),
            batch.resources,
            client.route(options, batch.resources)[0],
            client.folder,
            os.path.join(client.folder, spool.folder),
            tuple(one.record.native_id for one in self._live_parents(batch)),
            transfers,
            batch.avoid,
            directives=first.transfers.directives,
        )
        return submission, files

    def _manifest(self, allocation: Allocation) -> Manifest:
        """List an allocation's files, for a node that starts with none and may lack Jobyard."""
        manifest = Manifest(allocation.spool, allocation.orders)
        inputs = manifest.inputs
        for order in manifest.orders:
            if order.executable.function:
                inputs[RUNTIME] = IMMUTABLE
            if not os.path.isdir(order.conditions.checkpoint_folder):
                inputs.pop(order.conditions.checkpoint_folder, None)
        return manifest

    def _for_pilots(self, batch: _Batch, own: _PilotScript) -> Submission[Any]:
        client = self._client
        transfers: tuple[Transfer, ...] = ()
        if client.carries_files:
            from jobyard.channel import contact

            transfers = tuple(
                Transfer(tuple(contact.files()), f"{n}.result") for n in range(len(batch.members))
            )
        project = os.path.basename(os.getcwd())
        return Submission(
            batch.token,
            own.settings.job_name.format(job="pilot", rule="pilot", project=project),
            job_script.pilot_script(own.settings, batch.token, own.arguments),
            len(batch.members),
            batch.resources,
            own.options,
            client.folder,
            os.path.join(client.folder, batch.members[0].spool.folder),
            transfers=transfers,
        )

    def _call(self, submission: Submission[Any], files: SubmittedFiles) -> list[str]:
        """Deliver the files and submit. Runs on the site's thread."""
        try:
            self._client.staging.deliver(files)
        except NoAnswer as error:
            raise Busy(str(error)) from None
        except OSError as error:
            raise Refused(f"its inputs could not be copied: {error}") from None
        return self._nodes.avoidance.submit(submission)

    def _submitted(self, batch: _Batch, answer: list[str] | Exception) -> None:
        client, now = self._client, time.monotonic()
        self._submitting, self._not_before = False, now + self._gap
        client.unsubmitted.difference_update(batch.members)
        client.timer.start(now)
        # With options of its own, a job speaks for no other.
        if isinstance(answer, Barred) and not batch.own and batch.rule not in client.settings.rules:
            tasks, (problem, remedy) = self._tasks_for(batch), answer.args
            self._give_back(batch)
            self._context.give_up(tasks, JobyardError(f"on {client.name}, {problem}", remedy))
        elif batch.pilots and isinstance(answer, Busy | Refused | JobyardError):
            self._give_back(batch)
            refusal = RefusedPilots(batch.members, str(answer), isinstance(answer, Busy))
            self._refused_pilots.append(refusal)
            if refusal.is_for_now:
                self._note(f"{client.name} takes no more jobs for now: {answer}")
        elif batch.resources.pin and self._nodes.probes.postpone_pinned(batch.members, answer):
            self._give_back(batch)
        elif isinstance(answer, Busy):
            self._slow_down(batch, str(answer), now)
        elif isinstance(answer, Refused | JobyardError):
            self._give_back(batch, hold=f"{client.name} refused it: {answer}")
        elif isinstance(answer, Exception):  # it may have been queued; the next poll looks for it
            self._not_before = now + min(client.timer.longest, 10)
            client.timer.hurry()
            client.report_error(answer)
            if not isinstance(answer, FAULTS):  # another try would end the same way
                self._context.give_up(self._tasks_for(batch), client.blame(answer))
        else:
            for allocation, native_id in zip(batch.members, answer, strict=True):
                self._context.events.identified(allocation, native_id)
            client.report_error(None)
            if not self._pause:
                self._note("")

    def _slow_down(self, batch: _Batch, words: str, now: float) -> None:
        """Halve the next submission and wait for free places, but try for more now and then."""
        client = self._client
        self._give_back(batch)
        self.withdraw_unsent()
        accepted = sum(bool(one.attempts) and one.is_for_one_job for one in client.allocations)
        self._resize(accepted + len(batch.members) // 2)
        if len(batch.members) == 1:
            self._pause = min(client.timer.longest, self._pause * 2 or _FIRST_PAUSE)
        self._pause = self._pause or min(client.timer.longest, _FIRST_PAUSE)
        self._next_raise = now + self._pause
        self._note(f"{client.name} takes no more jobs for now: {words}")

    def _resize(self, places: int) -> None:
        most = self._client.settings.common.max_queued
        self._places = min(places, most)
        self._context.scheduler.limit_places(self._client.name, self._places)
        if self._places == most:
            self._pause = 0.0
            self._note("")

    def _mention_max_queued(self) -> None:
        client, selector = self._client, self._context.scheduler.selector
        place = place_on(client.name)
        is_full = selector.in_use(place) >= self._places and client.backend.has_queue
        if is_full and any((place, 1) in demand for demand in selector.queue.shapes):
            jobs = count(self._places, "job")
            client.say_once(f"{client.name} has {jobs}, its max_queued. The rest wait their turn.")

    def _note(self, text: str) -> None:
        """Store why jobs wait for this site, for `jobyard why`."""
        name, store = self._client.name, self._context.store
        notes = store.controller_state.site_notes
        if notes.get(name, "") != text:
            if text and self._client.backend.has_queue:
                self._client.say_once(f"{text}. The rest wait their turn.")
            store.change_controller_state(site_notes=notes | {name: text})

    def _tasks_for(self, batch: _Batch) -> list[Task]:
        """List a batch's jobs, or those that wait for its kind of pilot."""
        if not batch.pilots:
            return [task for one in batch.members for task in self._context.events.tasks_of(one)]
        pool, kind = self._context.scheduler.pools[self._client.name], batch.pilots.kind
        return [task for task in pool.queue.tasks() if pool.rules_of(task).kind == kind]

    def _give_back(self, batch: _Batch, hold: str = "") -> None:
        """Return a batch's jobs to the scheduler, or hold them if given a reason to."""
        events = self._context.events
        self._client.unsubmitted.difference_update(batch.members)
        for allocation in batch.members:
            for task in events.tasks_of(allocation) if hold else ():
                if not task.record.intent:
                    self._context.scheduler.stop(task, State.HELD, hold, by_user=False)
            events.ended(allocation, Outcome(Cause.NODE_LOST))
