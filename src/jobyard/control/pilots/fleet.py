"""A site's pilots: keep the pool in step with their journals, and do what the sizer advises."""

from __future__ import annotations

import contextlib
import os
import shlex
import time
from collections.abc import Collection
from itertools import filterfalse
from typing import TYPE_CHECKING, Final

import msgspec
from msgspec import structs

from jobyard.backends.base import Report
from jobyard.backends.workers import native_id_of
from jobyard.control.link import Link
from jobyard.control.pilots.pilot_channel import PilotChannel
from jobyard.control.pilots.pilot_post import PilotPost
from jobyard.control.pilots.pilot_supply import Submissions, Volunteers
from jobyard.control.queries.logs import tail_of_file
from jobyard.control.sites import job_script
from jobyard.model import layout, messages
from jobyard.model.messages import Offer, Order, PilotSettings, Terms
from jobyard.model.outcome import EXPIRED, Cause, Outcome
from jobyard.model.records import State
from jobyard.model.resources import Resources
from jobyard.schedule.pilot_sizing import Sizer
from jobyard.schedule.pilots import PilotPool, PilotRules

if TYPE_CHECKING:
    from jobyard.control.sites.batch_site import BatchSite

_ADVICE_GAP: Final = 0.1
_HEARTBEAT: Final = 5.0
_NOT_ITS_FAULT: Final = (Cause.CANCELLED, Cause.NODE_LOST, Cause.PREEMPTED)


class Fleet:
    def __init__(self, site: BatchSite, channel: PilotChannel, terms: Terms, most: int) -> None:
        self._site = site
        self._books = site.books
        self._channel = channel
        self._terms = structs.replace(
            terms, site=site.name, controller="", poll=min(_HEARTBEAT, site.terms.poll)
        )
        self.pool = _open_pool(site, most)
        self._sizer = Sizer(self.pool)
        self._post = PilotPost(channel, site.books.store.lease_number)
        self._submissions = Submissions(site, self.pool, channel)
        self._volunteers = Volunteers(site, self.pool)
        self._links: dict[str, Link] = {}
        self._untried: set[Link] = set()  # joined under this controller, and have started no job
        self._welcomed: list[str] = []  # tokens whose notes in the joining folder are spent
        self._wound_down = False
        self._off_limits: Collection[str] = ()  # nodes
        self._next_advice = 0.0
        for link in site.links:
            if not link.allocation.direct:
                self._inherit(link)
        if self._links or self.pool.rules.only_pilots:
            channel.open(site.settings.common.listen, site.settings.common.port)

    # What the event loop calls

    def place(self, pilot: str, orders: list[Order]) -> Link:
        link = self._links[pilot]
        for order in orders:
            self._post.order(link, order)
        return link

    def tell(self, link: Link, message: messages.Message) -> None:
        self._post.tell(link, message)

    def send(self) -> None:
        self._post.send()
        while self._welcomed:  # only now does the store know of them
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{layout.JOINING}/{self._welcomed.pop()}")

    def collect(self) -> None:
        rung, dropped = self._channel.take(self._links.keys())
        for name in filterfalse(self._channel.is_connected, dropped):
            self._links[name].is_suspect = True
            self._site.pace.hurry()
        if self._post.is_time_to_look:
            rung |= self._welcome_newcomers()
            rung |= self._post.look(self._links.keys())
        for name in rung:
            self._read(self._links[name])
        for link in [link for link in self._links.values() if link.over]:
            self._forget(link)

    def steer(self) -> None:
        """Comes after dispatch, so that it sees only the work that no pilot could take."""
        began = time.monotonic()
        if began < self._next_advice or self._wound_down:
            return
        if self.pool.queue.waiting:
            if self.pool.rules.only_pilots:
                self._volunteers.seek()
            elif not self._submissions.has_surveyed:
                self._submissions.survey()
                return  # dispatch first takes out the jobs that fit no node
        self._follow_advice()
        now = time.monotonic()
        self._next_advice = now + max(_ADVICE_GAP, 20 * (now - began))

    def wind_down(self) -> None:
        self._wound_down = True
        for link in self._links.values():
            self._dismiss(link)

    # What the site and its submitter call

    def drain(self, nodes: Collection[str]) -> None:
        """The pilots on these nodes finish what they have started, and leave."""
        self._off_limits = nodes
        self.pool.shun(nodes)
        for link in self._links.values():
            if link.node in nodes and not link.allocation.by_hand:
                self._dismiss(link)

    def script(self, token: str, size: Resources) -> str:
        common, sandboxed = self._site.settings.common, self._site.carries
        settings = PilotSettings(
            size.cores, size.memory, size.time or 0.0, float(common.pilot_wait), sandboxed=sandboxed
        )
        quoted = shlex.quote(msgspec.json.encode(settings).decode())
        arguments = f'"{token}/$JOBYARD_INDEX" {quoted}'
        return job_script.pilot_script(common, arguments, token, sandboxed=sandboxed)

    def refused(self, links: list[Link], words: str, *, for_now: bool) -> None:
        if for_now:
            self._submissions.pause()
        else:
            self._submissions.refused(links[0].allocation.name, words)

    def ended(self, link: Link, report: Report) -> None:
        if link.offer is None and not link.allocation.doomed:
            printed = tail_of_file(link.spool.out)
            if printed or report.cause not in _NOT_ITS_FAULT:
                self._submissions.failed(printed or report.reason or "it ended without a word")
        self._books.lose(link, _outcome_for_jobs(link.allocation.cause or report.cause, report))

    # A pilot's life

    def _follow_advice(self) -> None:
        scheduler = self._books.scheduler
        waiting = any(rule.counts[State.WAITING] for rule in scheduler.tally.rules.values())
        advice = self._sizer.advise(scheduler.now, more_to_come=waiting)
        for pilot in advice.dismiss:
            self._dismiss(self._links[pilot.name])
        for pilot, tasks in advice.recall:
            tokens = [task.record.token for task in tasks]
            self.tell(self._links[pilot.name], messages.Stop(tokens, only_waiting=True))
        for size, number in advice.request:
            for link in self._submissions.request(size, number):
                self._links[link.allocation.name] = link
                self.pool.expect(link.allocation.name, size, scheduler.now)
                self.tell(link, self._terms)

    def _inherit(self, link: Link) -> None:
        self._links[link.allocation.name] = link
        if not link.allocation.by_hand:
            self.pool.inherit(link.allocation.name, self._books.scheduler.now)
        if link.offer and not link.over:
            self._join(link, link.offer)
        self._note_closing(link)

    def _welcome_newcomers(self) -> set[str]:
        """Workers that were started by hand. None is counted on until its offer has been read."""
        if self._site.name != self._channel.door:
            return set()
        shared = os.listdir(layout.JOINING) if os.path.isdir(layout.JOINING) else []
        self._welcomed += shared
        sandboxed = set(self._channel.newcomers())
        names = ({f"{token}/0" for token in shared} | sandboxed) - self._books.links.keys()
        for name in names - self._links.keys():
            token, _, index = name.partition("/")
            link = self._links[name] = self._site.new_link(token, int(index))
            link.allocation.by_hand, link.allocation.staged = True, name in sandboxed
        return names

    def _read(self, link: Link) -> None:
        self._books.read(link)
        pilot = self.pool.pilots.get(link.allocation.name)
        if link.offer is None:
            if not link.is_suspect and not link.allocation.doomed:
                with contextlib.suppress(OSError):  # a pilot that is going to join says nothing
                    link.is_suspect = bool(os.path.getsize(link.spool.out))
        elif not (pilot and pilot.joined):
            self._untried.add(link)
            if not link.over:
                self._join(link, link.offer)
        self._note_first_start(link)
        self._note_closing(link)

    def _join(self, link: Link, offer: Offer) -> None:
        allocation, pool, books = link.allocation, self.pool, self._books
        link.is_suspect, link.is_ours = False, True
        if allocation.by_hand:
            books.identify(link, native_id_of(offer))
            self._site.unsubmitted.discard(link)
        held = sorted(books.tasks_of(link), key=lambda task: task.record.token)
        found_gpus = pool.finds_gpus
        pool.join(allocation.name, offer, held, books.scheduler.now).node = link.node
        if found_gpus and not pool.finds_gpus:
            books.notice(
                f"A pilot on {link.node} found fewer GPUs than it asked {self._site.name} for, "
                "so jobs that need one are submitted by themselves."
            )
        terms = structs.replace(
            self._terms, cores=offer.cores, memory=offer.memory, sandbox=allocation.staged
        )
        self.tell(link, terms)
        if allocation.closing:  # an earlier controller may have died before it could say so
            self.tell(link, messages.Close())
        elif self._wound_down:
            self._dismiss(link)
        elif link.node in self._off_limits and not allocation.by_hand:
            self._dismiss(link)
            self._submissions.failed(f"it landed on {link.node}, which is a bad node")

    def _note_first_start(self, link: Link) -> None:
        if link in self._untried and any(self._books.open[t].started for t in link.tokens):
            self._untried.remove(link)
            self._submissions.succeeded()
            self._volunteers.succeeded()

    def _note_closing(self, link: Link) -> None:
        allocation = link.allocation
        leaving = allocation.closing or allocation.doomed
        if leaving and (pilot := self.pool.pilots.get(allocation.name)):
            pilot.closing = True

    def _dismiss(self, link: Link) -> None:
        allocation = link.allocation
        self._untried.discard(link)
        if not allocation.closing and not link.over:
            allocation.closing = True
            self._books.save(link)
            self.tell(link, messages.Close())
            if not link.offer and not allocation.by_hand:
                self._site.withdraw(link)
        self._note_closing(link)

    def _forget(self, link: Link) -> None:
        allocation = link.allocation
        pilot = self.pool.pilots.get(allocation.name)
        if link.offer and pilot and not pilot.joined and not allocation.closing:
            self._untried.add(link)  # it came and went between two looks
        self._note_first_start(link)
        if link in self._untried and self.pool.queue.waiting and not allocation.by_hand:
            words = tail_of_file(link.spool.out) or "it left before it had started a job"
            self._submissions.failed(words)
        self._untried.discard(link)
        if allocation.by_hand:
            self._site.unsubmitted.discard(link)  # it may have left before it could join
        del self._links[allocation.name]
        self._post.forget(link)
        self.pool.leave(allocation.name)


def _open_pool(site: BatchSite, most: int) -> PilotPool:
    common, scheduler = site.settings.common, site.books.scheduler
    rules = PilotRules(
        most,
        common.pilot_cores,
        float(common.pilot_time),
        common.pilot_idle,
        int(common.pilot_memory),
        common.pilot_gpus,
        direct_rules=site.settings.rules.keys(),
        only_pilots=not site.backend.takes_submissions,
    )
    pool = PilotPool(rules, scheduler.selector)
    has_python = rules.only_pilots or common.python != job_script.NO_PYTHON
    # Nodes behind a login host can reach neither this machine nor its files.
    pool.is_open = most > 0 and has_python and not site.staging.is_remote
    scheduler.add_pool(site.name, pool)
    return pool


def _outcome_for_jobs(cause: Cause | None, report: Report) -> Outcome:
    """A pilot's end is never the fault of the jobs that it held."""
    if cause is Cause.OUT_OF_TIME:
        return Outcome(Cause.PREEMPTED, detail=EXPIRED)
    taken_away = cause in (Cause.CANCELLED, Cause.PREEMPTED)
    detail = f"its pilot ended ({report.reason or 'lost'})"
    return Outcome(Cause.PREEMPTED if taken_away else Cause.NODE_LOST, detail=detail)
