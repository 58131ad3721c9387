"""Gather like jobs into submissions, and hand them to a scheduler at a polite rate."""

from __future__ import annotations

import os
import time
from collections import deque
from functools import partial
from typing import TYPE_CHECKING, Any, Final

from msgspec import Struct

from jobyard.backends.base import Busy, Refused, Submission, Transfer
from jobyard.backends.transport import NoAnswer
from jobyard.control.link import Link
from jobyard.control.runtime import RUNTIME, write_runtime
from jobyard.control.sites import job_script
from jobyard.control.sites.staging import Shipment
from jobyard.control.sites.stand_in import stand_in
from jobyard.model import messages
from jobyard.model.errors import JobyardError
from jobyard.model.files import is_inside
from jobyard.model.layout import Spool
from jobyard.model.messages import Order
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import State
from jobyard.model.resources import Resources
from jobyard.schedule.capacity import place_on
from jobyard.store.lease import LeaseLost
from jobyard.worker.outputs import remove_quietly

if TYPE_CHECKING:
    from jobyard.control.sites.batch_site import BatchSite

_GATHERING: Final = 30.0  # seconds for which a refill may wait to grow, behind a long queue
_LONG_QUEUE: Final = 100
_FIRST_PAUSE: Final = 2.0


class _Batch(Struct, eq=False):
    token: str
    key: tuple[object, ...]
    rule: str
    resources: Resources
    opened: float
    parents: tuple[str, ...]  # allocations
    links: list[Link] = []
    of_pilots: bool = False
    avoid: tuple[str, ...] = ()


class Submitter:
    def __init__(self, site: BatchSite) -> None:
        self._site = site
        self._books = site.books
        common = site.settings.common
        self._gap = 1 / (common.submit_rate or site.backend.submit_rate)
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

    def add(self, orders: list[Order], resources: Resources, avoid: tuple[str, ...]) -> Link:
        """One allocation, with the options of the first rule that has any of its own."""
        site = self._site
        parents = tuple(one.allocation for one in orders[0].parents if one.allocation)
        own_options = next((one.rule for one in orders if one.rule in site.settings.rules), None)
        key = own_options, resources, parents, avoid, orders[0].directives
        rule = own_options or orders[0].rule
        batch = self._open.get(key)
        if batch is None or len(batch.links) >= (1 if resources.components else site.largest):
            token = self._books.new_allocation_token()
            batch = _Batch(token, key, rule, resources, time.monotonic(), parents)
            self._open[key], batch.avoid = batch, avoid
            self._batches.append(batch)
        link = site.new_link(batch.token, len(batch.links))
        link.allocation.direct, link.allocation.carried = True, site.carries
        link.allocation.staged = site.carries or site.staging.is_remote
        batch.links.append(link)
        return link

    def add_pilots(self, size: Resources, number: int) -> list[Link]:
        site, links = self._site, []
        for start in range(0, number, site.largest):
            token = self._books.new_allocation_token()
            members = [site.new_link(token, n) for n in range(min(site.largest, number - start))]
            for link in members:
                link.allocation.staged = link.allocation.carried = site.carries
            self._batches.appendleft(_Batch(token, (), "", size, 0.0, (), members, of_pilots=True))
            links += members
        return links

    def send(self) -> None:
        now = time.monotonic()
        if self._pause and now >= self._next_raise:
            self._resize(self._places + max(1, self._places // 4))
            self._next_raise = now + self._pause
        while self._batches and not self._submitting and now >= self._not_before:
            batch = self._batches[0]
            if self._should_wait(batch, now):
                return
            self._close(self._batches.popleft())
            if not all(link.over for link in batch.links):
                self._submit(batch)
            else:
                self._site.unsubmitted.difference_update(batch.links)

    def withdraw(self) -> None:
        """Give back all that the scheduler has not been sent."""
        while self._batches:
            self._give_back(self._close(self._batches.popleft()))

    def is_waiting(self, link: Link) -> bool:
        return any(batch.token == link.allocation.token for batch in self._batches)

    def _should_wait(self, batch: _Batch, now: float) -> bool:
        if batch.of_pilots:
            return False
        if batch.parents:
            return any(not link.allocation.native_id for link in self._live_parents(batch))
        worthwhile = min(self._site.largest, self._places // 10)
        if len(batch.links) >= worthwhile or now >= batch.opened + _GATHERING:
            return False
        site = self._site
        queued = sum(not link.node for link in site.links) - len(site.unsubmitted)
        return queued >= _LONG_QUEUE and bool(self._books.scheduler.selector.waiting)

    def _live_parents(self, batch: _Batch) -> list[Link]:
        links = (self._books.links.get(name) for name in batch.parents)
        return [link for link in links if link and not link.over]

    def _close(self, batch: _Batch) -> _Batch:
        if self._open.get(batch.key) is batch:
            del self._open[batch.key]
        return batch

    def _submit(self, batch: _Batch) -> None:
        try:
            empty = Shipment(batch.links[0].spool.folder)
            submission, shipment = (
                (self._for_pilots(batch), empty) if batch.of_pilots else self._prepare(batch)
            )
        except OSError:
            self._give_back(batch)
            raise
        # After the files are written: a successor that comes later finds them, and takes the claim.
        try:
            self._books.store.check_lease()
        except LeaseLost:
            remove_quietly(batch.links[0].spool.folder)  # or its orders would seem to be out
            raise
        self._submitting = True
        call = partial(self._call, submission, shipment)
        self._site.driver.call(call, partial(self._submitted, batch))

    def _prepare(self, batch: _Batch) -> tuple[Submission[Any], Shipment]:
        site, spool = self._site, batch.links[0].spool
        settings, options = site.settings.for_rule(batch.rule)
        orders = {
            link.allocation.index: [self._books.open[token].order for token in sorted(link.tokens)]
            for link in batch.links
            if link.tokens
        }
        staged = batch.links[0].allocation.staged
        for index, link in enumerate(batch.links):
            link.inbox.add(site.terms, messages.Orders(orders.get(index, []), last=True))
            link.send()
        with open(Spool(batch.token).stand_in, "w", encoding="utf-8") as file:
            grace = (
                None if site.backend.limits_time and not site.staging.storage else site.terms.grace
            )
            file.write(stand_in(orders, sandbox=staged, heartbeat=site.terms.poll, grace=grace))
        if any(order.function for own in orders.values() for order in own):
            write_runtime()
        needs = [
            _files_of(orders.get(index, [])) if staged else {} for index in range(len(batch.links))
        ]
        transfers = tuple(
            Transfer((*files, link.spool.inbox, Spool(batch.token).stand_in), f"{n}.result")
            for n, (link, files) in enumerate(zip(batch.links, needs, strict=True))
            if site.carries
        )
        parcels = {n: site.spools.parcel(batch.links[n]) for n in orders if site.carries}
        first = next(iter(orders.values()))[0]
        name = settings.job_name.format(
            job=first.job if len(orders) == 1 else batch.rule,
            rule=batch.rule,
            project=os.path.basename(os.getcwd()),
        )
        script = job_script.main_script(batch.token, settings, parcels)
        members = (
            list(zip(map(site.spools.parcel, batch.links), needs, strict=True)) if staged else ()
        )
        shipment = Shipment(spool.folder, script, members)
        if site.staging.storage:
            script = job_script.storage_script(batch.token, settings, site.staging.storage)
        submission = Submission(
            batch.token,
            name,
            script,
            len(batch.links),
            batch.resources,
            options,
            site.folder,
            os.path.join(site.folder, spool.folder),
            tuple(link.allocation.native_id for link in self._live_parents(batch)),
            transfers,
            batch.avoid,
            directives=first.directives,
        )
        return submission, shipment

    def _for_pilots(self, batch: _Batch) -> Submission[Any]:
        site = self._site
        transfers: tuple[Transfer, ...] = ()
        if site.carries:
            from jobyard.channel import contact

            transfers = tuple(
                Transfer(tuple(contact.files()), f"{n}.result") for n in range(len(batch.links))
            )
        project = os.path.basename(os.getcwd())
        return Submission(
            batch.token,
            site.settings.common.job_name.format(job="pilot", rule="pilot", project=project),
            site.fleet.script(batch.token, batch.resources),
            len(batch.links),
            batch.resources,
            site.settings.options,
            site.folder,
            os.path.join(site.folder, batch.links[0].spool.folder),
            transfers=transfers,
        )

    def _call(self, submission: Submission[Any], shipment: Shipment) -> list[str]:
        """Runs on the site's thread."""
        try:
            self._site.staging.deliver(shipment)
        except NoAnswer as error:
            raise Busy(str(error)) from None
        except OSError as error:
            raise Refused(f"its inputs could not be copied: {error}") from None
        return self._site.watch.avoidance.submit(submission)

    def _submitted(self, batch: _Batch, answer: list[str] | Exception) -> None:
        site, now = self._site, time.monotonic()
        self._submitting, self._not_before = False, now + self._gap
        site.unsubmitted.difference_update(batch.links)
        site.pace.start(now)
        if batch.of_pilots and isinstance(answer, Busy | Refused | JobyardError):
            self._give_back(batch)
            site.fleet.refused(batch.links, str(answer), for_now=isinstance(answer, Busy))
        elif batch.resources.pin and site.watch.probes.gives_way(batch.links, answer):
            self._give_back(batch)
        elif isinstance(answer, Busy):
            self._slow_down(batch, str(answer), now)
        elif isinstance(answer, Refused | JobyardError):
            self._give_back(batch, hold=f"{site.name} refused it: {answer}")
        elif isinstance(answer, Exception):  # it may have been queued; the next poll looks for it
            self._not_before = now + min(site.pace.longest, 10)
            site.pace.hurry()
            site.complain(answer)
        else:
            for link, native_id in zip(batch.links, answer, strict=True):
                self._books.identify(link, native_id)
            site.complain(None)

    def _slow_down(self, batch: _Batch, words: str, now: float) -> None:
        """Try half as many next, and only as places come free; probe for more now and then."""
        site = self._site
        self._give_back(batch)
        self.withdraw()
        accepted = sum(bool(link.tokens) and link.allocation.direct for link in site.links)
        self._resize(accepted + len(batch.links) // 2)
        if len(batch.links) == 1:
            self._pause = min(site.pace.longest, self._pause * 2 or _FIRST_PAUSE)
        self._pause = self._pause or min(site.pace.longest, _FIRST_PAUSE)
        self._next_raise = now + self._pause
        site.note(f"{site.name} takes no more jobs for now: {words}")

    def _resize(self, places: int) -> None:
        most = self._site.settings.common.max_queued
        self._places = min(places, most)
        self._books.scheduler.selector.resize(place_on(self._site.name), self._places)
        if self._places == most:
            self._pause = 0.0
            self._site.note("")

    def _give_back(self, batch: _Batch, hold: str = "") -> None:
        scheduler = self._books.scheduler
        self._site.unsubmitted.difference_update(batch.links)
        for link in batch.links:
            for token in link.tokens if hold else ():
                task = scheduler.tasks[self._books.open[token].order.job]
                if not task.record.intent:
                    scheduler.stop(task, State.HELD, hold, by_user=False)
            self._books.lose(link, Outcome(Cause.NODE_LOST))


def _files_of(orders: list[Order]) -> dict[str, str]:
    """What a node that shares no files needs, with digests. An empty one is always sent."""
    files: dict[str, str] = {}
    for order in orders:
        if order.cargo:
            files = dict.fromkeys(order.cargo.arrivals(), "") | files
        files |= {path: digest for path, digest in order.inputs.items() if is_inside(path)}
        files |= dict.fromkeys(order.attachments, "fixed")
        if order.function:
            files |= dict.fromkeys((order.function, RUNTIME), "fixed")
        if order.checkpoint_folder and os.path.isdir(order.checkpoint_folder):
            files[order.checkpoint_folder] = ""
    return files
