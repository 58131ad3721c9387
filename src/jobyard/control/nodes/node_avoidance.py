"""Keep submissions and pilots off shunned nodes, as far as the run can do without them."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Final

from msgspec import structs

from jobyard.backends.base import Node, Refused, Submission, Ticket, Unavailable
from jobyard.control.link import Link
from jobyard.model.resources import Resources
from jobyard.schedule.health import Health, Shunned

if TYPE_CHECKING:
    from jobyard.control.sites.batch_site import BatchSite

_REVIEW: Final = 60.0  # seconds between reviews of the jobs that wait
_LISTING_LIFE: Final = 300.0
_Waiting = list[tuple[Submission[Any], list[Ticket]]]


class Avoidance:
    def __init__(self, site: BatchSite, health: Health, shunned: Shunned) -> None:
        self._site = site
        self._health = health
        self._shunned, self._applied = shunned, Shunned()
        self._is_reviewing = False
        self._next_review = time.monotonic() + _REVIEW
        site.fleet.pool.shun(shunned.all)
        # Only the site's thread changes the rest.
        self.is_one_node = False
        self._avoiding: dict[str, tuple[str, ...]] = {}  # by token, where not empty
        self._listings: dict[str, tuple[float, Sequence[Node]]] = {}

    def follow(self, shunned: Shunned) -> None:
        site, pool, now = self._site, self._site.fleet.pool, time.monotonic()
        if not site.backend.places_jobs:  # its workers join by themselves, so they only pause
            if shunned.all or pool.shunned:
                due = self._health.due_for_probe(time.time())
                resting = tuple(node for node in shunned.suspect if node not in due)
                nodes = {pilot.node for pilot in pool.pilots.values() if not pilot.closing}
                pool.shun(structs.replace(shunned, suspect=resting).sparing(nodes))
            return
        if shunned != self._shunned:
            new = set(shunned.all).difference(self._shunned.all)
            pool.shun(pool.shunned | new)  # a pause, until the review says which can be spared
            self._shunned = shunned
        is_due = now >= self._next_review and bool(self._avoiding or shunned.all)
        if (is_due or shunned != self._applied) and not self._is_reviewing:
            self._is_reviewing, self._next_review = True, now + _REVIEW
            links = defaultdict(list)
            for link in site.links:
                if link.is_waiting:
                    links[link.allocation.token].append(link)
            waiting = [(self._as_sent(one), list(map(site.ticket, one))) for one in links.values()]
            site.driver.call(
                partial(self._review, waiting, shunned), partial(self._reviewed, links, shunned)
            )

    def _as_sent(self, links: list[Link]) -> Submission[Any]:
        site, allocation = self._site, links[0].allocation
        submission = Submission(
            allocation.token, "", "", len(links), Resources(), site.settings.options, "", ""
        )
        for order in (site.books.open[token].order for link in links for token in link.tokens):
            # A job's own requirements may allow only the node on which it failed.
            is_fresh = time.time() - allocation.submitted < self._health.pause
            return structs.replace(
                submission,
                resources=order.resources,
                options=site.settings.for_rule(order.rule)[1],
                avoid=self._health.failed_on(order.job) if is_fresh else (),
            )
        return submission

    def _reviewed(
        self,
        links: dict[str, list[Link]],
        shunned: Shunned,
        answer: tuple[tuple[str, ...], list[str]] | Exception,
    ) -> None:
        self._is_reviewing, self._applied = False, shunned
        if isinstance(answer, Exception):
            self._site.complain(answer)
            return
        off_limits, stuck = answer
        if shunned == self._shunned:
            self._site.fleet.drain(off_limits)
        self._site.take_back(link for token in stuck for link in links[token] if link.tokens)
        self.follow(self._shunned)

    # On the site's thread

    def submit(self, submission: Submission[Any]) -> list[str]:
        """`submission.avoid` comes with the nodes on which its jobs have failed."""
        backend, shunned = self._site.backend, self._shunned
        if submission.resources.pin or not (submission.avoid or shunned.all):
            return backend.submit(submission)
        avoid = self._spare(submission, shunned)
        firm = tuple(node for node in avoid if node in shunned.excluded)
        able = self._able(submission)
        if able and not able.difference(firm):
            raise Refused("every node that could run it is excluded; see `jobyard nodes`")
        if avoid:
            self._avoiding[submission.token] = avoid
        if avoid != firm:
            with contextlib.suppress(Refused):  # the system knows better what could run it
                return backend.submit(structs.replace(submission, avoid=avoid))
        return backend.submit(structs.replace(submission, avoid=firm))

    def _review(self, waiting: _Waiting, shunned: Shunned) -> tuple[tuple[str, ...], list[str]]:
        """The nodes that pilots must leave, and the submissions that have to be made again."""
        backend, stuck = self._site.backend, []
        for submission, tickets in waiting if backend.has_queue else ():
            avoid = self._spare(submission, shunned)
            before = self._avoiding.get(submission.token, ())
            if avoid != before and not submission.resources.pin:
                self._avoiding[submission.token] = avoid
                moved = backend.redirect(tickets, structs.replace(submission, avoid=avoid))
                if not moved and set(avoid).difference(before):
                    stuck.append(submission.token)
        pilot = Submission("", "", "", 1, Resources(), self._site.settings.options, "", "")
        return self._spare(pilot, shunned), stuck

    def _spare(self, submission: Submission[Any], shunned: Shunned) -> tuple[str, ...]:
        wanted, nodes = submission.resources, self._nodes(submission.options)
        if not nodes:
            return shunned.excluded
        needed = sum(part.nodes for part in (wanted, *wanted.components))
        avoid = shunned.sparing(self._able(submission), needed, submission.avoid)
        known = {node.name for node in nodes}  # Slurm refuses a name that it does not know
        return tuple(name for name in avoid if name in known)

    def _able(self, submission: Submission[Any]) -> set[str]:
        nodes = (n for n in self._nodes(submission.options) if n.usable and not n.on_request)
        return {node.name for node in nodes if node.holds(submission.resources)}

    def _nodes(self, options: Any) -> Sequence[Node]:
        key, now = repr(options), time.monotonic()
        expiry, nodes = self._listings.get(key, (0.0, ()))
        if now >= expiry:
            with contextlib.suppress(Unavailable):
                nodes = self._site.backend.nodes_for(options)
                self._listings[key] = now + _LISTING_LIFE, nodes
            if options == self._site.settings.options:
                self.is_one_node = len(nodes) == 1
        return nodes
