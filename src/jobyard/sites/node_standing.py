"""Read nodes' standing, and record a person's decisions about it."""

from __future__ import annotations

import time
from collections.abc import Iterable

from msgspec import Struct

from jobyard.model.standing import Fact, Standing
from jobyard.schedule.standing import NodeHistory, histories_from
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
        for node, history in sorted(_histories(site).items()):
            decision, evidence = history.decision, history.evidence
            since = decision.time if decision else history.suspected
            reason = decision.detail if decision else describe(evidence[-1])
            found.append(NodeStanding(site, node, history.standing, since, reason, evidence))
    return found


def due_for_test(site: str, first_pause: float) -> set[str]:
    """Name the suspect nodes that have rested long enough to be tested again."""
    histories, now = _histories(site).items(), time.time()
    return {node for node, one in histories if one.suspected and one.next_probe(first_pause) <= now}


def _histories(site: str) -> dict[str, NodeHistory]:
    facts = NodeFacts(site)
    facts.refresh()
    return histories_from(facts.facts, time.time())


def describe(fact: Fact) -> str:
    return f"{fact.job or fact.kind}: {fact.detail}"


def record(site: str, new: list[Fact]) -> None:
    facts = NodeFacts(site)
    facts.refresh()
    facts.add(new)
