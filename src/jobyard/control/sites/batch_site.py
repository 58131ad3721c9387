"""A scheduler, or a pool of hosts, that gets an allocation for each job or each pilot."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from itertools import filterfalse
from typing import Final

from msgspec import structs

from jobyard.backends.base import Phase, Report, Ticket, Unavailable
from jobyard.backends.local import LocalOptions
from jobyard.backends.transport import LocalTransport, NoAnswer
from jobyard.backends.workers import WorkersBackend
from jobyard.control.books import Books
from jobyard.control.link import Link
from jobyard.control.nodes.node_watch import NodeWatch
from jobyard.control.pilots.fleet import Fleet
from jobyard.control.pilots.pilot_channel import PilotChannel
from jobyard.control.queries.logs import tail_of_file
from jobyard.control.sites.canceller import Canceller
from jobyard.control.sites.connection import Connection
from jobyard.control.sites.site import Answers, Site
from jobyard.control.sites.spools import Spools
from jobyard.control.sites.staging import Parcel, Staging
from jobyard.control.sites.submitter import Submitter
from jobyard.model import messages
from jobyard.model.errors import JobyardError
from jobyard.model.files import is_inside, is_url, kept_notice
from jobyard.model.messages import Order, Terms
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import State
from jobyard.model.resources import Resources
from jobyard.schedule.pilots import Pilot
from jobyard.schedule.task import Task
from jobyard.worker import claim, outputs
from jobyard.worker.identity import ProcessId

_HEARTBEATS_A_POLL: Final = 3
_GONE: Final = (Phase.ENDED, Phase.ABSENT)
# A script that ends by itself leaves a receipt. Without one, such a verdict may be another job's:
# Slurm reuses ids after a crash. So it counts only once the heartbeat has stopped.
_VAGUE: Final = (None, Cause.SUCCESS, Cause.EXIT_CODE)
_FAULTS: Final = (Unavailable, NoAnswer, OSError, JobyardError)


class BatchSite(Site):
    def __init__(
        self,
        connection: Connection,
        books: Books,
        wake: Callable[[], None],
        terms: Terms,
        channel: PilotChannel,
    ) -> None:
        self.settings = settings = connection.settings
        backend = connection.backend
        poll = float(settings.common.poll or backend.poll_interval)
        super().__init__(settings.name, backend, books, wake, poll)
        try:
            self.staging: Staging = connection.open()
            self.carries = backend.carries_files
            self.largest = backend.largest_submission()
        except Unavailable as error:
            remedy = "Check that it is up, and try again. Jobs that it has are not disturbed."
            raise JobyardError(f"the site '{self.name}' does not answer: {error}", remedy) from None
        self.folder, self.staging.patience = self.staging.folder, terms.linger
        if self.staging.storage:
            books.storages[self.name] = self.staging.storage
        self.terms = Terms(
            site=self.name,
            grace=terms.grace,
            linger=terms.linger,
            poll=poll / _HEARTBEATS_A_POLL,
            direct=True,
            sandbox=self.carries or self.staging.is_remote,
        )
        self.submitter = Submitter(self)
        self.spools = Spools(self)
        self._canceller = Canceller(self)
        self._missing: dict[Link, tuple[float, float]] = {}  # since when; its heartbeat then
        self._complaint = ""
        self._told: set[Link] = set()  # shared allocations with news in their inboxes
        self._by_hand = WorkersBackend(LocalOptions(), LocalTransport())
        self.fleet = Fleet(self, channel, terms, settings.most_pilots)
        self.watch = NodeWatch(self)

    @property
    def is_submitting(self) -> bool:
        return self.submitter.is_busy or self._has_nameless()

    @property
    def is_leaving(self) -> bool:
        return super().is_leaving or bool(self.driver.pending) or self.spools.has_chores

    def copies_files(self, task: Task) -> bool:
        if isinstance(task.holder, Pilot):
            return self.books.links[task.holder.name].allocation.staged
        return self.terms.sandbox

    def place_together(self, task: Task, orders: list[Order], resources: Resources) -> Link:
        pilot = task.holder.name if isinstance(task.holder, Pilot) else ""
        if self.copies_files(task):
            for path in filterfalse(is_inside, (path for one in orders for path in one.files)):
                problem = f"its output {path} is outside the folder, so it cannot be copied back"
                raise JobyardError(problem, "Write it inside, or run the rule with local=True.")
        if pilot:
            return self.fleet.place(pilot, orders)
        for order in orders if self.terms.sandbox else ():  # results are copied over what is here
            only_outputs = structs.replace(order, scratch="", checkpoint_folder="", marks=())
            for path, name in outputs.make_room(only_outputs):
                self.books.notice(kept_notice(path, name))
        if len(orders) == 1:
            self.watch.probes.pin(task, orders[0])
            resources = orders[0].resources
        self.spools.add(link := self.submitter.add(orders, resources, task.avoid))
        return link

    def new_link(self, token: str, index: int) -> Link:
        link = super().new_link(token, index)
        if self.backend.keeps_records:
            self.spools.keep(link)
        return link

    def send(self) -> None:
        self.spools.clear()
        self.fleet.send()
        for link in self._told:
            link.send()
        self._told.clear()
        self.submitter.send()
        self._canceller.send()

    def stop(self, link: Link, token: int, *, at_once: bool = False) -> None:
        if not link.allocation.direct:
            self.fleet.tell(link, messages.Stop([token], at_once))
        elif all(task.record.intent for task in self.books.tasks_of(link)):
            self.withdraw(link)
        elif not link.allocation.staged and link.node and ProcessId.parse(claim.owner(link.spool)):
            super().stop(link, token, at_once=at_once)
            self._told.add(link)
        else:  # no worker would hear of it, so the others must start again
            link.allocation.cause = Cause.PREEMPTED
            link.allocation.reason = "a job that shared its allocation was stopped"
            self.withdraw(link)

    def tend(self) -> None:
        self.watch.tend()

    def take_back(self, links: Iterable[Link]) -> None:
        """Have the jobs of these waiting allocations placed again."""
        links = [link for link in links if link.is_waiting]
        self._canceller.take_back(link for link in links if not link.allocation.carried)
        for link in links:
            if link.allocation.carried:  # its claim is out of reach
                link.allocation.cause, link.allocation.reason = Cause.NODE_LOST, "it was moved"
                self._canceller.doom(link)

    def steer(self) -> None:
        self.fleet.steer()

    def withdraw(self, link: Link) -> None:
        if self.submitter.is_waiting(link):
            self.books.lose(link, Outcome(Cause.CANCELLED))
        else:
            self._canceller.doom(link)

    def wind_down(self) -> None:
        self.submitter.withdraw()
        self.fleet.wind_down()
        self._canceller.take_back(
            link
            for link in self.links
            if not link.node
            and not link.allocation.carried
            and any(not task.stray for task in self.books.tasks_of(link))
        )

    def discard(self, path: str) -> None:
        if not is_url(path):
            self.spools.discard(path)

    def close(self) -> None:
        self.driver.close()

    def note(self, text: str) -> None:
        """Why jobs wait for this site, for `why`."""
        if (run := self.books.run_record) and run.site_notes.get(self.name, "") != text:
            if text and not run.site_notes.get(self.name) and self.backend.has_queue:
                self.books.notice(f"{text}. The rest wait their turn.")
            run.site_notes[self.name] = text
            self.books.store.runs[run.number] = run

    def complain(self, error: Exception | None) -> None:
        """Says once that the site does not answer, and once that it does again."""
        if error is not None and not isinstance(error, _FAULTS):
            raise error
        if error and not self._complaint:
            self.books.notice(
                f"No answer from {self.name}: {error}. Its jobs are left as they are."
            )
        elif self._complaint and not error:
            self.books.notice(f"{self.name} answers again.")
        self._complaint = str(error or "")

    def _read_journals(self) -> None:
        self.fleet.collect()
        self.spools.read()

    def _has_nameless(self) -> bool:
        return any(
            not link.allocation.native_id for link in self.links if link not in self.unsubmitted
        )

    def _has_urgent_question(self) -> bool:
        return self._has_nameless() or any(
            link.awaits_verdict or link.allocation.doomed or link.is_suspect for link in self.links
        )

    def _question(self, links: list[Link], tickets: Mapping[str, Ticket]) -> Callable[[], Answers]:
        parcels = {
            link.allocation.name: self.spools.parcel(link)
            for link in links
            if link.allocation.staged and link.allocation.direct
        }
        doubted = {link.allocation.name for link in links if self._is_surely_gone(link)}
        by_hand = {link.allocation.name for link in links if link.allocation.by_hand}
        beating = {
            link.allocation.name
            for link in links
            if link.node and not link.allocation.carried and not link.allocation.doomed
        }
        return partial(self._ask_and_fetch, tickets, parcels, doubted, beating, by_hand)

    def _ask_and_fetch(
        self,
        tickets: Mapping[str, Ticket],
        parcels: Mapping[str, Parcel],
        doubted: set[str],
        beating: set[str],
        by_hand: set[str],
    ) -> Answers:
        """Runs on the site's thread. Whatever has ended has its files here when this returns."""
        answers = self._ask({name: one for name, one in tickets.items() if name not in by_hand})
        joined = {tickets[name]: name for name in by_hand if tickets[name].native_id}
        answers.reports |= {
            joined[t]: report for t, report in self._by_hand.poll(list(joined)).items()
        }
        ended = [
            name
            for name, report in answers.reports.items()
            if (report.phase in _GONE and name in doubted)
            or (report.phase is Phase.ENDED and not (name in beating and report.cause in _VAGUE))
        ]
        self._fence(ended)
        arrivals = [parcels[name] for name in ended if name in parcels]
        late = self.staging.fetch(arrivals, ended) if arrivals else set()
        answers.ended = set(ended) - late
        return answers

    def _fence(self, allocations: Collection[str]) -> set[str]:
        return self.staging.fence(allocations)

    def _is_surely_gone(self, link: Link) -> bool:
        """Whether one more answer without it would settle that it has ended."""
        has_nothing_left = all(map(self.books.settlement.has_receipt, link.tokens))
        if has_nothing_left and (link.allocation.direct or not link.offer):
            return True
        if link not in self._missing:
            return False
        since, heartbeat = self._missing[link]
        if heartbeat != _heartbeat(link):  # the answers are wrong: its worker is alive
            del self._missing[link]
            return False
        never_beat = link.allocation.doomed and not heartbeat
        return never_beat or time.monotonic() - since >= 2 * self.terms.poll

    def _polled(self, links: list[Link], urgent: bool, answers: Answers | Exception) -> None:
        if not isinstance(answers, Exception):
            self.complain(None)
        super()._polled(links, urgent, answers)

    def _reported(self, link: Link, report: Report) -> None:
        allocation = link.allocation
        if report.phase in _GONE:
            self._missing.setdefault(link, (time.monotonic(), _heartbeat(link)))
            return
        self._missing.pop(link, None)
        if report.reason != allocation.reason and not allocation.doomed:
            allocation.reason = report.reason
            self.books.save(link)
        if report.phase is Phase.HELD and not allocation.doomed:
            allocation.cause = report.cause
            if not allocation.direct and not link.offer:
                self.fleet.refused([link], report.reason, for_now=False)
            if allocation.direct and report.cause is None:
                words = f"{self.name} will not run it: {report.reason}"
                for task in self.books.tasks_of(link):
                    self.books.scheduler.stop(task, State.HELD, words, by_user=False)
            self._canceller.doom(link)
        elif report.phase is Phase.QUEUED and link.has_run and not allocation.doomed:
            # It was requeued behind our back. Its claim is taken, so it would only exit again.
            allocation.cause, allocation.reason = Cause.PREEMPTED, f"{self.name} requeued it"
            self._canceller.doom(link)
        elif report.phase is Phase.RUNNING:
            link.has_run = True
            # A carried job's journal comes only with its results.
            if allocation.carried and allocation.direct and not link.node:
                for token in [one for one in link.tokens if not self.books.open[one].order.stage]:
                    self.books.enter(link, messages.Joined(report.node or self.name))
                    self.books.enter(link, messages.Started(token, time.time()))

    def _ended(self, link: Link, report: Report) -> None:
        allocation = link.allocation
        self._missing.pop(link, None)
        if not allocation.direct:
            self.fleet.ended(link, report)
            return
        listing = "lists it as ended" if report.phase is Phase.ENDED else "no longer lists it"
        cause, words = report.cause, report.reason or f"{self.name} {listing}"
        if allocation.cause:  # we cancelled it, for this reason
            cause, words = allocation.cause, allocation.reason
        if report.cause is Cause.STAGE_OUT:
            self.books.settlement.withhold(link, report.reason)
        if cause in _VAGUE or cause is Cause.STAGE_OUT:
            cause = None
        link.node = link.node or report.node
        self.books.settlement.overrule(link, cause, words)
        unborn = not os.path.exists(link.spool.journal) and not allocation.doomed
        printed = tail_of_file(link.spool.out) if unborn else ""
        if cause is None and printed:  # the preamble failed, most likely
            outcome = Outcome(Cause.EXIT_CODE, 126, detail=f"it could not be started: {printed}")
        elif cause is None and unborn and report.phase is Phase.ENDED and not allocation.carried:
            detail = f"{self.name} ended it ({words}) before its script ran"
            if not self.staging.storage:
                detail += "; `jobyard doctor` checks that the nodes can see this folder"
            outcome = Outcome(Cause.EXIT_CODE, 126, detail=detail)
        else:
            outcome = Outcome(cause or Cause.NODE_LOST, detail=words)
        self.books.lose(link, outcome, blame_unstarted=outcome.cause is not Cause.NODE_LOST)

    def _unknown(self, link: Link) -> None:
        if not link.allocation.reason and not link.allocation.by_hand:
            link.allocation.reason = (
                f"{self.name} gives no word of it; if it is gone for good, "
                "use `jobyard cancel --assume-dead`"
            )
            self.books.save(link)

    def _unanswered(self, error: Exception) -> None:
        self.complain(error)


def _heartbeat(link: Link) -> float:
    try:
        return claim.heartbeat(link.spool.claim)
    except OSError:
        return 0.0
