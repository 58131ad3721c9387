"""Ask the schedulers what no controller is there to tell. Nothing is stored."""

from __future__ import annotations

import contextlib
import os
import time
from collections import defaultdict
from typing import Final

from msgspec import structs

from jobyard.backends.base import Phase, Report, Ticket
from jobyard.model.job import LOCAL
from jobyard.queries.view import StateView
from jobyard.sites.allocations import Allocation
from jobyard.sites.batch_client import FAULTS
from jobyard.sites.batch_site import VAGUE
from jobyard.sites.client import PollTimer
from jobyard.sites.connection import Connection, with_inherited
from jobyard.sites.controller_job import ControllerJob, ControllerQueue
from jobyard.system.claim import heartbeat

_LONGEST_GAP: Final = 60.0


class Lookout:
    """Its methods may be called at any rate. A query that fails proves nothing."""

    def __init__(self) -> None:
        self._timers: dict[str, PollTimer] = {}  # by site
        self._missing: dict[str, tuple[float, float]] = {}  # since when; its heartbeat then
        self._stopped: dict[str, Report] = {}  # by allocation, as is the last
        self._chain_timer = PollTimer(_LONGEST_GAP)
        self._chain: list[Ticket] | None = None
        self._is_chain_live = True

    def expects_controller(self) -> bool:
        """Whether a batch job of the run's controller is queued or running."""
        if not (job := ControllerJob.read()):
            return False
        now = time.monotonic()
        if job.tickets != self._chain or self._chain_timer.is_due(now, urgent=False):
            self._chain, self._is_chain_live = list(job.tickets), True
            self._chain_timer.asked(now, urgent=False)
            self._chain_timer.longest = float(job.settings.common.poll or _LONGEST_GAP)
            with (
                contextlib.suppress(*FAULTS),
                contextlib.closing(ControllerQueue(job.settings)) as queue,
            ):
                queue.find_next(job)
                self._is_chain_live = bool(queue.live_tickets(job))
        return self._is_chain_live

    def stranded(self, view: StateView) -> dict[str, str]:
        """Say why, for each job that is out on a site and will never send a receipt.

        It goes by earlier answers, since the view must be later than a job's end.
        """
        found: dict[str, str] = {}
        held: set[str] = set()
        asked: dict[str, list[Allocation]] = defaultdict(list)
        for allocation in view.tracker.allocations.mine():
            site, jobs = allocation.record.site, [a.order for a in allocation.attempts.values()]
            if site == LOCAL or allocation.is_by_hand or not jobs:
                continue
            asked[site].append(allocation)
            if report := self._stopped.get(allocation.name):
                is_held = report.phase is Phase.HELD
                words = f"{site} will not run it" if is_held else f"it has ended on {site}"
                words += f": {report.reason}" * bool(report.reason)
                found.update((order.job, words) for order in jobs)
                held.update(order.job for order in jobs if is_held)
        for _, attempt in sorted(view.tracker.open.items()) if held else ():
            if parent := next((p.job for p in attempt.order.peers.parents if p.job in held), ""):
                held.add(attempt.order.job)
                found[attempt.order.job] = f"it comes after {parent}"
        for site, allocations in asked.items():
            timer, now = self._timers.setdefault(site, PollTimer(_LONGEST_GAP)), time.monotonic()
            if timer.is_due(now, urgent=False):
                with contextlib.suppress(*FAULTS):
                    self._ask(site, allocations, view)
                timer.asked(now, urgent=False)
        return found

    def _ask(self, site: str, allocations: list[Allocation], view: StateView) -> None:
        settings = with_inherited({}, [site], view.store.site_tables([site]))[site]
        with contextlib.closing(Connection(settings)) as connection:
            backend, folder, tickets = connection.backend, connection.open().folder, {}
            self._timers[site].longest = poll = float(settings.common.poll or backend.poll_interval)
            for one in allocations:
                record, spool = one.record, os.path.join(folder, one.spool.folder)
                tickets[one] = Ticket(
                    record.token, record.index, record.native_id, record.submitted, spool
                )
            nameless = {t.token: t for t in tickets.values() if not t.native_id}
            ids = {t.token: backend.find(t.token, t.submitted, t.spool) for t in nameless.values()}
            for one, ticket in tickets.items():
                native_id = ticket.native_id or ids[ticket.token].get(ticket.index, "")
                tickets[one] = structs.replace(ticket, native_id=native_id)
            known = [ticket for ticket in tickets.values() if ticket.native_id]
            reports = backend.poll(known) if known else {}
        for one, ticket in tickets.items():
            if report := reports.get(ticket) if ticket.native_id else Report(Phase.ABSENT):
                self._note(one, report, poll)

    def _note(self, allocation: Allocation, report: Report, poll: float) -> None:
        """Believe a vague ending only once the heartbeat has stopped, as a controller does."""
        name, now = allocation.name, time.monotonic()
        self._stopped.pop(name, None)
        if report.phase is Phase.HELD or (
            report.phase is Phase.ENDED and report.cause not in VAGUE
        ):
            self._stopped[name] = report
        elif report.phase in (Phase.ENDED, Phase.ABSENT):
            beat = heartbeat(allocation.spool.claim)
            if name not in self._missing or self._missing[name][1] != beat:
                self._missing[name] = now, beat
            elif now - self._missing[name][0] >= poll:
                self._stopped[name] = report
        else:
            self._missing.pop(name, None)
