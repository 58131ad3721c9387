"""Keep a site's work off its bad nodes: tell `NodeHealth` how jobs end, and act on it."""

from __future__ import annotations

import math
import time
from typing import Final

from jobyard.model.errors import JobyardError, abridge
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import State
from jobyard.model.standing import Standing
from jobyard.schedule.exit_policy import Verdict, has_starts_left
from jobyard.schedule.health import BadNodes, NodeHealth
from jobyard.schedule.pilots import PilotPool
from jobyard.schedule.task import Task
from jobyard.sites.batch_client import BatchClient
from jobyard.sites.canceller import Canceller
from jobyard.sites.node_avoidance import NodeAvoidance
from jobyard.sites.node_probes import NodeProbes
from jobyard.store.node_facts import NodeFacts

# Running out of memory or time is the request's fault, and a lost node costs no retry anyway.
_NODE_MAY_CAUSE: Final = (Cause.EXIT_CODE, Cause.SIGNAL, Cause.MISSING_OUTPUT)
_REFRESH: Final = 5.0  # seconds between looks at what other runs and people have recorded


class NodeWatch:
    def __init__(self, client: BatchClient, pool: PilotPool, canceller: Canceller) -> None:
        self._client = client
        self._context = client.context
        common, backend = client.settings.common, client.backend
        self._is_automatic = common.node_health
        self._can_choose = backend.places_jobs or not backend.takes_submissions
        self._health = NodeHealth(float(common.probe_after))
        self._facts = NodeFacts(client.name.partition("@")[0])
        self._facts.refresh()
        self._health.know(self._facts.facts, time.time())
        self._next_refresh = time.monotonic() + _REFRESH
        self._has_news = True
        self._announced = BadNodes()
        self._complaints: set[str] = set()
        self.avoidance = NodeAvoidance(client, pool, canceller, self._health, self._bad_nodes())
        self.probes = NodeProbes(client, pool, canceller, self._health)
        self._proven: set[str] = set()  # nodes whose latest job succeeded
        if self._is_automatic and self._can_choose:  # a bad node would fail all that it was sent
            pool.proven = self._proven

    def judge(self, task: Task, node: str, outcome: Outcome, verdict: Verdict) -> Verdict:
        """Learn from an attempt's end. Returns its verdict, unless the node takes the blame.

        A sweep judges its pinned jobs itself, and a job on several nodes says nothing of any one.
        """
        record, health, now = task.record, self._health, time.time()
        asked = task.declared or task.resources  # without the pin of a probe
        if not node or not self._is_automatic or asked.pin or asked.nodes > 1 or asked.components:
            return verdict
        is_failure = verdict.spends_retry or verdict.state in (State.FAILED, State.HELD)
        if verdict.state is State.DONE:
            health.succeeded(record.id, record.rule, node, now - outcome.wall, now)
            self._proven.add(node)
        elif is_failure and outcome.cause in _NODE_MAY_CAUSE and not record.intent:
            self._proven.discard(node)
            is_free = health.failed(record.id, record.rule, node, str(outcome), now)
            if self._can_choose and not self.avoidance.is_one_node:
                task.avoid, task.rank = health.failed_on(record.id), math.inf  # proof is urgent
            if is_free and has_starts_left(task):
                why = f"{outcome}; {node} is a bad node, so it starts again, spending no retry"
                verdict = Verdict(State.WAITING, why)
        self._has_news = True
        return verdict

    def review(self) -> None:
        """Store new evidence, refund the failures that it explains, and avoid the bad nodes."""
        health, is_due = self._health, time.monotonic() >= self._next_refresh
        if is_due:
            self._next_refresh = time.monotonic() + _REFRESH
            self._refresh()
        if health.learned:
            self._keep()
        while health.refunds:
            job, node = health.refunds.pop()
            if task := self._context.scheduler.tasks.get(job):
                self._context.scheduler.refund(task, f"it failed on {node}, which is a bad node")
                self._context.store.save_job(task.record)
        if self._can_choose and (is_due or self._has_news):
            self._has_news, bad_nodes = False, self._bad_nodes()
            self._announce(bad_nodes)
            self.avoidance.follow(bad_nodes)
            if self._is_automatic and self._client.backend.places_jobs:
                self.probes.review()

    def _bad_nodes(self) -> BadNodes:
        bad_nodes = self._health.bad_nodes(time.time()) if self._can_choose else BadNodes()
        return bad_nodes if self._is_automatic else BadNodes(bad_nodes.excluded)

    def _refresh(self) -> None:
        try:
            if self._facts.refresh():
                self._health.know(self._facts.facts, time.time())
        except JobyardError as error:
            self._complain(str(error))

    def _keep(self) -> None:
        learned, self._health.learned = self._health.learned, []
        try:
            self._facts.add(learned)
        except OSError as error:
            self._complain(f"Cannot write to {self._facts.folder}: {error.strerror}.")

    def _complain(self, text: str) -> None:
        if text not in self._complaints:
            self._complaints.add(text)
            self._context.notice(f"{text} Nodes' standing is not shared with other runs.")

    def _announce(self, bad_nodes: BadNodes) -> None:
        before, self._announced = self._announced, bad_nodes
        if bad_nodes == before:
            return
        if new := [node for node in bad_nodes.suspect if node not in before.suspect]:
            self._context.notice(
                f"Keeping work off {abridge(new)}: what fails there succeeds elsewhere. "
                f"`jobyard nodes --on {self._client.name}` has the evidence."
            )
        if back := [n for n in before.suspect if self._health.standing(n) is Standing.GOOD]:
            self._context.notice(f"Sending work to {abridge(back)} again.")
