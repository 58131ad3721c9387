"""Keep submissions and pilots off bad nodes, as far as the run can do without them."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, Final

from msgspec import structs

from jobyard.backends.base import Node, Refused, Submission, Ticket, Unavailable
from jobyard.model.resources import Resources
from jobyard.schedule.health import BadNodes, NodeHealth
from jobyard.schedule.pilots import PilotPool
from jobyard.sites.allocations import Allocation
from jobyard.sites.batch_client import BatchClient
from jobyard.sites.canceller import Canceller

_REVIEW: Final = 60.0  # seconds between reviews of the jobs that wait
_LISTING_LIFE: Final = 300.0
_Waiting = list[tuple[Submission[Any], list[Ticket]]]


class NodeAvoidance:
    def __init__(
        self,
        client: BatchClient,
        pool: PilotPool,
        canceller: Canceller,
        health: NodeHealth,
        bad_nodes: BadNodes,
    ) -> None:
        self._pool = pool
        self._canceller = canceller
        self._off_limits: tuple[str, ...] | None = None
        self._client = client
        self._health = health
        self._bad_nodes, self._applied = bad_nodes, BadNodes()
        self._is_reviewing = False
        self._next_review = time.monotonic() + _REVIEW
        self._pool.avoid(bad_nodes.all)
        # Only the site's thread changes the rest.
        self.is_one_node = False
        self._avoiding: dict[str, tuple[str, ...]] = {}  # by token, where not empty
        self._listings: dict[str, tuple[float, Sequence[Node]]] = {}

    def take_off_limits(self) -> tuple[str, ...] | None:
        """The nodes that pilots must leave, if a review has decided that since the last call."""
        nodes, self._off_limits = self._off_limits, None
        return nodes

    def follow(self, bad_nodes: BadNodes) -> None:
        """Keep new work off these nodes, and have the jobs that wait for them reviewed."""
        client, pool, now = self._client, self._pool, time.monotonic()
        if not client.backend.places_jobs:  # its workers join by themselves, so they only pause
            if bad_nodes.all or pool.avoided:
                due = self._health.due_for_probe(time.time())
                resting = tuple(node for node in bad_nodes.suspect if node not in due)
                nodes = {pilot.node for pilot in pool.pilots.values() if not pilot.closing}
                pool.avoid(structs.replace(bad_nodes, suspect=resting).avoided_by_job(nodes))
            return
        if bad_nodes != self._bad_nodes:
            new = set(bad_nodes.all).difference(self._bad_nodes.all)
            pool.avoid(pool.avoided | new)  # a pause, until the review says which can be spared
            self._bad_nodes = bad_nodes
        is_due = now >= self._next_review and bool(self._avoiding or bad_nodes.all)
        if (is_due or bad_nodes != self._applied) and not self._is_reviewing:
            self._is_reviewing, self._next_review = True, now + _REVIEW
            allocations = defaultdict(list)
            for allocation in client.allocations:
                if allocation.is_waiting:
                    allocations[allocation.record.token].append(allocation)
            waiting = [
                (self._as_sent(one), list(map(client.ticket, one))) for one in allocations.values()
            ]
            client.call(
                partial(self._review, waiting, bad_nodes),
                partial(self._reviewed, allocations, bad_nodes),
            )

    def _as_sent(self, allocations: list[Allocation]) -> Submission[Any]:
        """Rebuild the submission of waiting allocations, as far as it decides their nodes."""
        client, record = self._client, allocations[0].record
        submission = Submission(
            record.token, "", "", len(allocations), Resources(), client.settings.options, "", ""
        )
        for order in (order for one in allocations for order in one.orders):
            # A job's own requirements may allow only the node on which it failed.
            is_fresh = time.time() - record.submitted < self._health.pause
            return structs.replace(
                submission,
                resources=order.resources,
                options=client.route(client.settings.for_rule(order.rule)[1], order.resources)[0],
                avoid=self._health.failed_on(order.job) if is_fresh else (),
            )
        return submission

    def _reviewed(
        self,
        allocations: dict[str, list[Allocation]],
        bad_nodes: BadNodes,
        answer: tuple[tuple[str, ...], list[str]] | Exception,
    ) -> None:
        self._is_reviewing, self._applied = False, bad_nodes
        if isinstance(answer, Exception):
            self._client.report_error(answer)
            return
        off_limits, stuck = answer
        if bad_nodes == self._bad_nodes:
            self._off_limits = off_limits
        self._canceller.take_back(
            one for token in stuck for one in allocations[token] if one.attempts
        )
        self.follow(self._bad_nodes)

    # On the site's thread

    def submit(self, submission: Submission[Any]) -> list[str]:
        """Submit, away from bad nodes and from those in `avoid`, where its jobs have failed."""
        backend, bad_nodes = self._client.backend, self._bad_nodes
        if submission.resources.pin or not (submission.avoid or bad_nodes.all):
            return backend.submit(submission)
        avoid = self._nodes_to_avoid(submission, bad_nodes)
        firm = tuple(node for node in avoid if node in bad_nodes.excluded)
        able = self._able_nodes(submission)
        if able and not able.difference(firm):
            raise Refused("every node that could run it is excluded; see `jobyard nodes`")
        if avoid:
            self._avoiding[submission.token] = avoid
        if avoid != firm:
            with contextlib.suppress(Refused):  # the system knows better what could run it
                return backend.submit(structs.replace(submission, avoid=avoid))
        return backend.submit(structs.replace(submission, avoid=firm))

    def _review(self, waiting: _Waiting, bad_nodes: BadNodes) -> tuple[tuple[str, ...], list[str]]:
        """Redirect waiting jobs. Returns the nodes for pilots to leave, and what to resubmit."""
        backend, stuck = self._client.backend, []
        for submission, tickets in waiting if backend.has_queue else ():
            avoid = self._nodes_to_avoid(submission, bad_nodes)
            before = self._avoiding.get(submission.token, ())
            if avoid != before and not submission.resources.pin:
                self._avoiding[submission.token] = avoid
                moved = backend.redirect(tickets, structs.replace(submission, avoid=avoid))
                if not moved and set(avoid).difference(before):
                    stuck.append(submission.token)
        pilot = Submission("", "", "", 1, Resources(), self._client.settings.options, "", "")
        return self._nodes_to_avoid(pilot, bad_nodes), stuck

    def _nodes_to_avoid(self, submission: Submission[Any], bad_nodes: BadNodes) -> tuple[str, ...]:
        wanted, nodes = submission.resources, self._nodes(submission.options)
        if not nodes:
            return bad_nodes.excluded
        needed = sum(part.nodes for part in (wanted, *wanted.components))
        avoid = bad_nodes.avoided_by_job(self._able_nodes(submission), needed, submission.avoid)
        known = {node.name for node in nodes}  # Slurm refuses a name that it does not know
        return tuple(name for name in avoid if name in known)

    def _able_nodes(self, submission: Submission[Any]) -> set[str]:
        """Name the nodes that could run the submission."""
        nodes = (n for n in self._nodes(submission.options) if n.usable and not n.on_request)
        return {node.name for node in nodes if node.holds(submission.resources)}

    def _nodes(self, options: Any) -> Sequence[Node]:
        key, now = repr(options), time.monotonic()
        expiry, nodes = self._listings.get(key, (0.0, ()))
        if now >= expiry:
            with contextlib.suppress(Unavailable):
                nodes = self._client.backend.nodes_for(options)
                self._listings[key] = now + _LISTING_LIFE, nodes
            if options == self._client.settings.options:
                self.is_one_node = len(nodes) == 1
        return nodes
