"""Read nodes' standing, and record a person's decisions about it."""

from __future__ import annotations

import time
from collections.abc import Iterable

from msgspec import Struct

from jobyard.model.standing import Fact, Standing
from jobyard.schedule.standing import Case, cases_from
from jobyard.store.node_facts import NodeFacts, sites_with_facts


class NodeStanding(Struct):
    site: str
    node: str
    standing: Standing = Standing.GOOD
    since: float | None = None
    reason: str = ""  # a person's, or the latest evidence
    evidence: list[Fact] = []


def standings(sites: Iterable[str] | None = None) -> list[NodeStanding]:
    """The nodes with a decision or evidence against them, on these sites or on all."""
    found = []
    for site in sites_with_facts() if sites is None else sites:
        for node, case in sorted(_cases(site).items()):
            since = case.decision.time if case.decision else case.suspected
            reason = case.decision.detail if case.decision else describe(case.evidence[-1])
            found.append(NodeStanding(site, node, case.standing, since, reason, case.evidence))
    return found


def due_for_test(site: str, first_pause: float) -> set[str]:
    """The suspects whose pause is over."""
    cases, now = _cases(site).items(), time.time()
    return {node for node, case in cases if case.suspected and case.next_probe(first_pause) <= now}


def _cases(site: str) -> dict[str, Case]:
    facts = NodeFacts(site)
    facts.refresh()
    return cases_from(facts.facts, time.time())


def describe(fact: Fact) -> str:
    return f"{fact.job or fact.kind}: {fact.detail}"


def record(site: str, new: list[Fact]) -> None:
    facts = NodeFacts(site)
    facts.refresh()
    facts.add(new)
