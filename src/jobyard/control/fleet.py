"""A site's pilots: ask for them, feed them, and let them go."""

from __future__ import annotations

import contextlib
import os
import shlex
import subprocess
import sys
import time
from itertools import filterfalse
from typing import TYPE_CHECKING, Final

import msgspec
from msgspec import structs

from jobyard.backends.base import Report, Unavailable
from jobyard.backends.workers import native_id_of
from jobyard.control import job_script
from jobyard.control.link import Link
from jobyard.control.logs import tail_of_file
from jobyard.control.pilot_channel import PilotChannel
from jobyard.model import layout, messages
from jobyard.model.errors import JobyardError, count
from jobyard.model.messages import Order, PilotSettings, Terms
from jobyard.model.outcome import EXPIRED, Cause, Outcome
from jobyard.model.records import State
from jobyard.model.resources import Resources
from jobyard.schedule.pilot_sizing import Sizer
from jobyard.schedule.pilots import CORES, Pilot, PilotPool, PilotRules

if TYPE_CHECKING:
    from jobyard.control.batch_site import BatchSite

MOST_FAILURES: Final = 3
_LOOK: Final = 0.15  # seconds between looks at the journal of a pilot that cannot ring
_SLOW_LOOK: Final = 1.0  # and of one that can, for news that is not urgent
_ADVICE_GAP: Final = 0.1
_HEARTBEAT: Final = 5.0
_SHORTEST_PILOT: Final = 600.0


class Fleet:
    def __init__(self, site: BatchSite, channel: PilotChannel, terms: Terms, most: int) -> None:
        self._site = site
        self._books = site.books
        self._channel = channel
        self._common = common = site.settings.common
        self._terms = structs.replace(
            terms, site=site.name, controller="", poll=min(_HEARTBEAT, site.terms.poll)
        )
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
        self.pool = PilotPool(rules, self._books.scheduler.selector)
        # Nodes behind a login host can reach neither this machine nor its files.
        self.pool.is_open = most > 0 and not site.staging.is_remote
        if self.pool.is_open and not rules.only_pilots:
            self.pool.is_open = common.python != job_script.NO_PYTHON
        self._books.scheduler.add_pool(site.name, self.pool)
        self._sizer = Sizer(self.pool)
        self._links: dict[str, Link] = {}
        self._orders: dict[Link, list[Order]] = {}
        self._unsent: set[Link] = set()
        self._failures = 0
        self._surveyed = self._wound_down = False
        self._said: set[str] = set()
        self._launcher: subprocess.Popen[bytes] | None = None
        self._next_look = self._next_slow_look = self._next_advice = self._not_before = 0.0
        for link in site.links:
            if not link.allocation.direct:
                self._track(link, Resources(common.pilot_cores, time=common.pilot_time))
        if self._links or rules.only_pilots:
            self._channel.open(common.listen, common.port)

    def place(self, pilot: str, order: Order) -> Link:
        link = self._links[pilot]
        self._orders.setdefault(link, []).append(order)
        return link

    def tell(self, link: Link, message: messages.Message) -> None:
        self._queue_orders(link)
        link.inbox.add(message)
        self._unsent.add(link)

    def send(self) -> None:
        for link in list(self._orders):
            self._queue_orders(link)
        while self._unsent:
            link = next(iter(self._unsent))
            link.send()
            self._unsent.remove(link)
            self._channel.ring(link.allocation.name)

    def collect(self) -> None:
        now, channel = time.monotonic(), self._channel
        rung, dropped = channel.take(self._links.keys())
        for name in filterfalse(channel.is_connected, dropped):
            self._links[name].is_suspect = True
            self._site.pace.hurry()
        if now >= self._next_look:
            self._welcome_newcomers()
            everyone = now >= self._next_slow_look
            rung |= {name for name in self._links if everyone or not channel.is_connected(name)}
            self._next_look = now + max(_LOOK, len(rung) / 2000)
            if everyone:
                self._next_slow_look = now + max(_SLOW_LOOK, len(self._links) / 200)
        for name in rung:
            self._read(self._links[name])
        for link in [link for link in self._links.values() if link.over]:
            self._forget(link)

    def steer(self) -> None:
        """Comes after dispatch, so that it sees only the work that no pilot could take."""
        now, scheduler = time.monotonic(), self._books.scheduler
        if now < self._next_advice or self._wound_down:
            return
        if self.pool.queue.waiting and not self._surveyed:
            self._survey()
            return
        waiting = any(rule.counts[State.WAITING] for rule in scheduler.tally.rules.values())
        advice = self._sizer.advise(scheduler.now, more_to_come=waiting)
        for pilot in advice.dismiss:
            self._dismiss(pilot)
        for pilot, tasks in advice.recall:
            tokens = [task.record.token for task in tasks]
            self.tell(self._links[pilot.name], messages.Stop(tokens, only_waiting=True))
        for size, number in advice.request if now >= self._not_before else ():
            self._request(size, number)
        self._next_advice = time.monotonic() + max(_ADVICE_GAP, 20 * (time.monotonic() - now))

    def wind_down(self) -> None:
        self._wound_down = True
        for pilot in self.pool.pilots.values():
            pilot.closing = True
            self._dismiss(pilot)

    def script(self, token: str, size: Resources) -> str:
        common, sandboxed = self._common, self._site.carries
        settings = PilotSettings(
            size.cores, size.memory, size.time or 0.0, float(common.pilot_wait), sandboxed=sandboxed
        )
        arguments = (
            f'"{token}/$JOBYARD_INDEX" {shlex.quote(msgspec.json.encode(settings).decode())}'
        )
        return job_script.pilot_script(common, arguments, token, sandboxed=sandboxed)

    def refused(self, links: list[Link], words: str, *, for_now: bool) -> None:
        """A system that refuses a pilot may take a smaller and shorter one."""
        if for_now:
            self._not_before = time.monotonic() + min(self._site.pace.longest, 10)
            return
        rules, pilot = self.pool.rules, self.pool.pilots.get(links[0].allocation.name)
        cores = pilot.capacity[CORES] if pilot else 1
        self.pool.rules = structs.replace(
            rules,
            cores=min(rules.cores, cores // 2) or rules.cores,
            time=max(rules.time / 2, min(rules.time, _SHORTEST_PILOT)),
        )
        self._failed(words)

    def ended(self, link: Link, report: Report) -> None:
        allocation = link.allocation
        if link.offer is None and not allocation.doomed:
            printed = tail_of_file(link.spool.out)
            if printed or report.cause not in (Cause.CANCELLED, Cause.NODE_LOST, Cause.PREEMPTED):
                self._failed(printed or report.reason or "it ended without a word")
        cause = allocation.cause or report.cause
        if cause is Cause.OUT_OF_TIME:
            outcome = Outcome(Cause.PREEMPTED, detail=EXPIRED)
        elif cause in (Cause.CANCELLED, Cause.PREEMPTED):
            outcome = Outcome(Cause.PREEMPTED, detail=f"its pilot ended ({report.reason})")
        else:
            outcome = Outcome(
                Cause.NODE_LOST, detail=f"its pilot ended ({report.reason or 'lost'})"
            )
        self._books.lose(link, outcome)

    def _track(self, link: Link, size: Resources) -> None:
        self._links[link.allocation.name] = link
        self.pool.expect(link.allocation.name, size, self._books.scheduler.now)
        self.pool.pilots[link.allocation.name].closing = link.allocation.doomed
        self._join(link)

    def _read(self, link: Link) -> None:
        self._books.read(link)
        if link.offer:
            self._join(link)
        elif not link.is_suspect and not link.allocation.doomed:
            with contextlib.suppress(OSError):  # a pilot that is going to join says nothing
                link.is_suspect = bool(os.path.getsize(link.spool.out))

    def _join(self, link: Link) -> None:
        name, offer, scheduler = link.allocation.name, link.offer, self._books.scheduler
        if offer is None or link.over or (expected := self.pool.pilots[name]).joined:
            return
        self._failures, link.is_suspect, link.is_ours = 0, False, True
        if link.allocation.by_hand:
            self._books.identify(link, native_id_of(offer))
            self._site.unsubmitted.discard(link)
        self.pool.join(name, offer, self._books.tasks_of(link), scheduler.now)
        self.pool.pilots[name].closing = (
            expected.closing or link.allocation.closing or self._wound_down
        )
        sandbox = link.allocation.staged
        terms = structs.replace(
            self._terms, cores=offer.cores, memory=offer.memory, sandbox=sandbox
        )
        self.tell(link, terms)
        if self.pool.pilots[name].closing:
            self.tell(link, messages.Close())

    def _forget(self, link: Link) -> None:
        del self._links[link.allocation.name]
        self._orders.pop(link, None)
        self._unsent.discard(link)
        self.pool.leave(link.allocation.name)

    def _queue_orders(self, link: Link) -> None:
        if orders := self._orders.pop(link, None):
            link.inbox.add(messages.Orders(orders, link.journal.offset))
            self._unsent.add(link)

    def _dismiss(self, pilot: Pilot) -> None:
        link = self._links[pilot.name]
        if link.allocation.closing or link.over:
            return
        link.allocation.closing = True
        self._books.save(link)
        self.tell(link, messages.Close())
        if not pilot.joined and not link.allocation.by_hand:
            self._site.withdraw(link)

    def _survey(self) -> None:
        """Asks once, and briefly blocks: a pilot that fits no node could wait for ever."""
        self._surveyed = True
        with contextlib.suppress(Unavailable):
            nodes = [
                node for node in self._site.backend.survey().nodes if node.usable and node.cores
            ]
            if nodes:
                largest = Resources(
                    *(max(getattr(n, key) for n in nodes) for key in ("cores", "memory", "gpus"))
                )
                cores = min(self.pool.rules.cores, largest.cores)
                self.pool.rules = structs.replace(self.pool.rules, cores=cores, node=largest)

    def _request(self, size: Resources, number: int) -> None:
        site = self._site
        if not site.backend.takes_submissions:
            self._await_workers()
            return
        if not self._channel.open(self._common.listen, self._common.port) and site.carries:
            self._give_up("they share no files with this folder, and it cannot listen for them")
            return
        for link in site.submitter.add_pilots(size, number):
            self._track(link, size)
            self.tell(link, self._terms)

    def _await_workers(self) -> None:
        pilots, now = self.pool.pilots.values(), self._books.scheduler.now
        if any(pilot.joined for pilot in pilots):
            for task in (shape.first()[-1] for shape in self.pool.queue.shapes.values()):
                if not any(self.pool.suits(pilot, task, now) for pilot in pilots):
                    self._say_once(
                        f"No worker has the room or time for {task.job.id} ({task.resources})."
                    )
        elif not self._site.backend.starts_workers:
            self._say_once("Waiting for workers: start `jobyard worker` in this folder.")
        elif not pilots and (self._launcher is None or self._launcher.poll() is not None):
            if self._launcher and (failures := self._failures + 1) >= MOST_FAILURES:
                raise JobyardError(f"no worker could start:\n{tail_of_file(layout.WORKERS_LOG)}")
            self._failures = failures if self._launcher else 0
            with open(layout.WORKERS_LOG, "ab") as log:
                self._launcher = subprocess.Popen(
                    [sys.executable, "-P", "-m", "jobyard", "worker", "--wait", "52w"],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._books.notice(text)

    def _welcome_newcomers(self) -> None:
        if self._site.name != self._channel.door:
            return
        shared = os.listdir(layout.JOINING) if os.path.isdir(layout.JOINING) else []
        names = {f"{token}/0": False for token in shared} | dict.fromkeys(
            self._channel.newcomers(), True
        )
        for name, sandboxed in names.items():
            token, _, index = name.partition("/")
            if name not in self._books.links:
                link = self._site.new_link(token, int(index))
                link.allocation.by_hand, link.allocation.staged = True, sandboxed
                self._track(link, Resources())
                self._read(link)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{layout.JOINING}/{token}")

    def _failed(self, words: str) -> None:
        self._failures += 1
        if self._failures >= MOST_FAILURES and self.pool.is_open:
            self._give_up(
                f"{count(self._failures, 'pilot')} in a row did not start. The last said:\n{words}"
            )

    def _give_up(self, why: str) -> None:
        self.pool.is_open = False
        self._books.notice(
            f"No more pilots go to {self._site.name}, and jobs are submitted one by one: {why}"
        )
