"""A node's standing, as it follows from the facts about it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Final

from msgspec import Struct

from jobyard.model.standing import DECISIONS, LIFETIME, TEST, Fact, NodeFinding, Standing

ENOUGH: Final = 3  # failures of different jobs
_LONGEST_PAUSE: Final = 86400.0
_MOST_EVIDENCE: Final = 20


class NodeHistory(Struct):
    """All that counts for and against one node."""

    decision: Fact | None = None
    evidence: list[Fact] = []
    in_a_row: int = 0
    suspected: float | None = None  # when, or when it last failed a probe
    failed_probes: int = 0  # since it was suspected

    @property
    def standing(self) -> Standing:
        if self.decision:
            return Standing(self.decision.finding.value)
        return Standing.GOOD if self.suspected is None else Standing.SUSPECT

    def next_probe(self, first_pause: float) -> float:
        pause = first_pause * 2.0 ** min(self.failed_probes, 30)
        return (self.suspected or 0.0) + min(pause, max(first_pause, _LONGEST_PAUSE))

    def refuted_by(self, kind: str) -> list[Fact]:
        """The evidence that a success of this kind refutes."""
        of_jobs = [fact for fact in self.evidence if not fact.kind.startswith(TEST)]
        fails_anything = len({fact.kind for fact in of_jobs}) >= ENOUGH
        own = [fact for fact in self.evidence if fact.kind == kind]
        if self.suspected is not None and not kind.startswith(TEST) and (own or fails_anything):
            return of_jobs
        return own

    def add(self, fact: Fact) -> None:
        if fact.finding is NodeFinding.RESET:
            self.decision, self.evidence = None, []
            self._clear_suspicion()
        elif fact.finding in DECISIONS:
            self.decision = fact
        elif fact.finding is NodeFinding.PASSED:
            refuted = self.refuted_by(fact.kind)
            self.evidence = [one for one in self.evidence if one not in refuted]
            probes = any(one.finding is NodeFinding.FAILED_PROBE for one in self.evidence)
            if self.suspected is None or (refuted and not probes and not self._is_proven()):
                self._clear_suspicion()
        else:
            self._add_failure(fact)

    def _add_failure(self, fact: Fact) -> None:
        if fact.finding is NodeFinding.FAILED_PROBE:
            self.evidence = [
                one for one in self.evidence if (one.finding, one.kind) != (fact.finding, fact.kind)
            ]
            self.failed_probes += self.suspected not in (None, fact.time)
            self.suspected = fact.time
        elif any(one.job == fact.job for one in self.evidence):
            return  # one flaky job proves nothing, however often it is run
        self.evidence = [*self.evidence[1 - _MOST_EVIDENCE :], fact]
        self.in_a_row += fact.in_a_row
        if self.suspected is None and (self.in_a_row >= ENOUGH or self._is_proven()):
            self.suspected = fact.time

    def _is_proven(self) -> bool:
        return any(n >= ENOUGH for n in Counter(fact.kind for fact in self.evidence).values())

    def _clear_suspicion(self) -> None:
        self.suspected, self.in_a_row, self.failed_probes = None, 0, 0


def histories_from(facts: Iterable[Fact], now: float) -> dict[str, NodeHistory]:
    """Fold facts into a history for each node that has a decision or evidence against it."""
    histories: dict[str, NodeHistory] = {}
    for fact in sorted(facts, key=lambda fact: fact.time):
        if fact.finding in DECISIONS or now - fact.time < LIFETIME:
            histories.setdefault(fact.node, NodeHistory()).add(fact)
    return {node: one for node, one in histories.items() if one.decision or one.evidence}
