"""Tell a bad node from a bad job, by where jobs fail and where they then succeed."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Final

from msgspec import Struct

from jobyard.model.standing import Fact, NodeFinding, Standing
from jobyard.schedule.standing import ENOUGH, NodeHistory, histories_from

_MOST_DOUBTED: Final = 10  # more nodes do not break together; it is the jobs


class _Failure(Struct):
    kind: str
    time: float
    detail: str
    is_free: bool  # it has cost the job no retry


class BadNodes(Struct, frozen=True):
    """The nodes to keep work off, from the firmest grounds to the weakest."""

    excluded: tuple[str, ...] = ()
    suspect: tuple[str, ...] = ()
    doubted: tuple[str, ...] = ()

    @property
    def all(self) -> tuple[str, ...]:
        return *self.excluded, *self.suspect, *self.doubted

    def avoided_by_job(
        self, able: Collection[str], needed: int = 1, own: Sequence[str] = ()
    ) -> tuple[str, ...]:
        """Choose the nodes that one job avoids, but leave it `needed` of those `able` to run it.

        `own` are those on which it has failed. A person's exclusions always stand.
        """
        chosen = dict.fromkeys(self.excluded)
        left = set(able) - chosen.keys()
        is_credible = len(self.doubted) == 1 or 2 * len(self.doubted) < len(left)
        for node in (*self.suspect, *own, *(self.doubted if is_credible else ())):
            if node not in left or len(left) > needed:
                chosen[node] = None
                left.discard(node)
        return tuple(sorted(chosen))


class NodeHealth:
    """Judges one site's nodes.

    Proof needs a retry to end elsewhere, which may take hours. So a node on which several jobs fail
    in a row is only *doubted* meanwhile: avoided, and not blamed.
    """

    def __init__(self, pause: float) -> None:
        self.pause = pause  # before a first probe, and for which a doubt lasts
        self.histories: dict[str, NodeHistory] = {}
        self.learned: list[Fact] = []  # for the caller to keep, and to empty
        self.refunds: list[tuple[str, str]] = []  # job and node; also for the caller
        self._failures: dict[str, dict[str, _Failure]] = {}  # by job and node, until it succeeds
        self._successes: dict[tuple[str, str], float] = {}  # by node and kind; "" for any kind
        self._streaks: dict[str, set[str]] = {}  # the jobs that have failed only there
        self._doubted: dict[str, float] = {}  # until when

    def know(self, facts: Iterable[Fact], now: float) -> None:
        """Start again from all the facts, among them other runs' and people's."""
        self.histories = histories_from([*facts, *self.learned], now)
        self._refund()

    def standing(self, node: str) -> Standing:
        return self.histories[node].standing if node in self.histories else Standing.GOOD

    def failed_on(self, job: str) -> tuple[str, ...]:
        """List the nodes on which a job has failed, the latest first."""
        return tuple(reversed(self._failures.get(job, {})))

    def bad_nodes(self, now: float) -> BadNodes:
        for node in [node for node, until in self._doubted.items() if until <= now]:
            self._trust(node)
        doubted = [node for node in self._doubted if self.standing(node) is Standing.GOOD]
        return BadNodes(
            tuple(self._with(Standing.EXCLUDED)),
            tuple(self._with(Standing.SUSPECT)),
            tuple(doubted) if len(doubted) <= _MOST_DOUBTED else (),
        )

    def due_for_probe(self, now: float) -> list[str]:
        suspects = self._with(Standing.SUSPECT)
        return [node for node in suspects if self.histories[node].next_probe(self.pause) <= now]

    def failed(self, job: str, kind: str, node: str, detail: str, now: float) -> bool:
        """Record a failure. True if the node takes the blame, so that the job spends no retry."""
        earlier = self._failures.setdefault(job, {})
        standing = self.standing(node)
        is_free = standing in (Standing.SUSPECT, Standing.EXCLUDED) and node not in earlier
        if standing is Standing.SUSPECT:
            history = self.histories[node]
            if history.next_probe(self.pause) <= now and history.refuted_by(kind):
                self._learn(Fact(node, NodeFinding.FAILED_PROBE, now, kind, job, detail))
        # What a job did on a node that is known to be bad says nothing about the job.
        others = [n for n in earlier if n != node and self.standing(n) is not Standing.SUSPECT]
        for other in others:
            self._streaks.get(other, set()).discard(job)
            if len(self._streaks.get(other, ())) < ENOUGH:
                self._doubted.pop(other, None)
        if not others:
            self._streaks.setdefault(node, set()).add(job)
            if len(self._streaks[node]) >= ENOUGH:
                self._doubted[node] = now + self.pause
        earlier.pop(node, None)
        earlier[node] = _Failure(kind, now, detail, is_free)
        return is_free

    def succeeded(self, job: str, kind: str, node: str, began: float, now: float) -> None:
        if not self._failures and not self.histories:
            return
        self._successes[node, kind] = self._successes[node, ""] = now
        self._trust(node)
        if history := self.histories.get(node):
            if history.suspected is None:
                matters = bool(history.in_a_row or history.refuted_by(kind))
            else:  # a job that began before the node broke shows nothing
                matters = began >= history.suspected and bool(history.refuted_by(kind))
            if matters:
                self._learn(Fact(node, NodeFinding.PASSED, now, kind, job))
        for other, failure in self._failures.pop(job, {}).items():
            if self._stands(failure, other) and self.standing(other) is not Standing.SUSPECT:
                in_a_row = self._successes.get((other, ""), 0.0) < failure.time
                detail = f"{failure.detail}; it then succeeded on {node}"
                self._learn(Fact(other, NodeFinding.FAILED, now, kind, job, detail, in_a_row))
                if self.standing(other) is Standing.SUSPECT:
                    self._refund()

    def _stands(self, failure: _Failure, node: str) -> bool:
        """Whether a failure still counts: no job of its kind has succeeded on that node since."""
        return self._successes.get((node, failure.kind), 0.0) < failure.time

    def _refund(self) -> None:
        for job, failures in self._failures.items():
            for node, failure in failures.items():
                is_blamed = self.standing(node) is Standing.SUSPECT and self._stands(failure, node)
                if is_blamed and not failure.is_free:
                    failure.is_free = True
                    self.refunds.append((job, node))

    def _learn(self, fact: Fact) -> None:
        self.learned.append(fact)
        self.histories.setdefault(fact.node, NodeHistory()).add(fact)

    def _trust(self, node: str) -> None:
        self._streaks.pop(node, None)
        self._doubted.pop(node, None)

    def _with(self, standing: Standing) -> list[str]:
        return [node for node, history in self.histories.items() if history.standing is standing]
