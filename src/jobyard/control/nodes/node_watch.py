"""Keep a site's work off its bad nodes: tell `Health` how jobs end, and do what it concludes."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING, Final

from jobyard.control.nodes.node_avoidance import Avoidance
from jobyard.control.nodes.node_probes import Probes
from jobyard.model.errors import JobyardError, abridge
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import State
from jobyard.model.standing import Standing
from jobyard.schedule.exit_policy import Verdict, has_starts_left
from jobyard.schedule.health import Health, Shunned
from jobyard.schedule.task import Task
from jobyard.store.node_facts import NodeFacts

if TYPE_CHECKING:
    from jobyard.control.sites.batch_site import BatchSite

# Running out of memory or time is the request's fault, and a lost node costs no retry anyway.
_TELLING: Final = (Cause.EXIT_CODE, Cause.SIGNAL, Cause.MISSING_OUTPUT)
_REFRESH: Final = 5.0  # seconds between looks at what other runs and people have recorded


class NodeWatch:
    def __init__(self, site: BatchSite) -> None:
        self._site = site
        self._books = site.books
        common, backend = site.settings.common, site.backend
        self._is_automatic = common.node_health
        self._can_choose = backend.places_jobs or not backend.takes_submissions
        self._health = Health(float(common.probe_after))
        self._facts = NodeFacts(site.name)
        self._facts.refresh()
        self._health.know(self._facts.facts, time.time())
        self._next_refresh = time.monotonic() + _REFRESH
        self._has_news = True
        self._announced = Shunned()
        self._complaints: set[str] = set()
        self.avoidance = Avoidance(site, self._health, self._shunned())
        self.probes = Probes(site, self._health)
        self._proven: set[str] = set()  # nodes whose latest job succeeded
        if self._is_automatic and self._can_choose:  # a bad one would eat all that it was sent
            site.fleet.pool.proven = self._proven
        self._books.settlement.watches[site.name] = self

    def ended(self, task: Task, node: str, outcome: Outcome, verdict: Verdict) -> Verdict:
        """The verdict, unless the node takes the blame. A sweep judges its pinned jobs itself,
        and a job on several nodes says nothing of any one."""
        record, health, now = task.record, self._health, time.time()
        asked = task.declared or task.resources  # without the pin of a probe
        if not node or not self._is_automatic or asked.pin or asked.nodes > 1 or asked.components:
            return verdict
        is_failure = verdict.spends_retry or verdict.state in (State.FAILED, State.HELD)
        if verdict.state is State.DONE:
            health.succeeded(record.id, record.rule, node, now - outcome.wall, now)
            self._proven.add(node)
        elif is_failure and outcome.cause in _TELLING and not record.intent:
            self._proven.discard(node)
            is_free = health.failed(record.id, record.rule, node, str(outcome), now)
            if self._can_choose and not self.avoidance.is_one_node:
                task.avoid, task.rank = health.failed_on(record.id), math.inf  # proof is urgent
            if is_free and has_starts_left(task):
                why = f"{outcome}; {node} is a bad node, so it starts again, spending no retry"
                verdict = Verdict(State.WAITING, why)
        self._has_news = True
        return verdict

    def tend(self) -> None:
        """Comes before dispatch, so that no job goes to a node that has just been shunned."""
        health, is_due = self._health, time.monotonic() >= self._next_refresh
        if is_due:
            self._next_refresh = time.monotonic() + _REFRESH
            self._refresh()
        if health.learned:
            self._keep()
        while health.refunds:
            job, node = health.refunds.pop()
            if task := self._books.scheduler.tasks.get(job):
                self._books.scheduler.refund(task, f"it failed on {node}, which is a bad node")
                self._books.store.jobs[task.record.row] = task.record
        if self._can_choose and (is_due or self._has_news):
            self._has_news, shunned = False, self._shunned()
            self._announce(shunned)
            self.avoidance.follow(shunned)
            if self._is_automatic and self._site.backend.places_jobs:
                self.probes.tend()

    def _shunned(self) -> Shunned:
        shunned = self._health.shunned(time.time()) if self._can_choose else Shunned()
        return shunned if self._is_automatic else Shunned(shunned.excluded)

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
            self._books.notice(f"{text} Nodes' standing is not shared with other runs.")

    def _announce(self, shunned: Shunned) -> None:
        before, self._announced = self._announced, shunned
        if shunned == before:
            return
        if new := [node for node in shunned.suspect if node not in before.suspect]:
            self._books.notice(
                f"Keeping work off {abridge(new)}: what fails there succeeds elsewhere. "
                f"`jobyard nodes --on {self._site.name}` has the evidence."
            )
        if back := [n for n in before.suspect if self._health.standing(n) is Standing.GOOD]:
            self._books.notice(f"Sending work to {abridge(back)} again.")
