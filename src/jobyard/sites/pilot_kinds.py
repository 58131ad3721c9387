"""Which pilots a job may go to: there is a kind for each set of options and each partition."""

from __future__ import annotations

import math
from functools import lru_cache
from hashlib import sha256
from typing import Final

from msgspec import Struct

from jobyard.model.partition import Partition
from jobyard.model.resources import Resources
from jobyard.schedule.pilots import LONGEST_SHORT_JOB, PilotRules
from jobyard.sites.batch_client import BatchClient
from jobyard.sites.job_script import NO_PYTHON
from jobyard.sites.settings import PerRule

_MANY_JOBS: Final = 16
_HOUR: Final = 3600


class PilotKind(Struct):
    """How pilots are submitted, and how that has gone."""

    rules: PilotRules
    settings: PerRule
    options: Struct
    title: str  # for messages; empty for the site's usual pilots
    most: int  # `rules.most`, while the scheduler turns none away
    failures: int = 0  # since a new pilot last started a job
    not_before: float = 0.0
    next_raise: float = 0.0


class PilotKinds(dict[str, PilotKind]):
    """The kinds that jobs have needed so far, by `PilotRules.kind`. The usual one's is empty."""

    def __init__(self, client: BatchClient) -> None:
        self._client = client
        self._cached_rules = lru_cache(maxsize=4096)(self._find_rules)
        common = client.settings.common
        options, partition = client.route(client.settings.options, Resources())
        self._usual = _name(common, options, partition)
        self.usual = self._add("", "", common, options, partition or Partition())

    def rules_for(self, rule: str, resources: Resources) -> PilotRules | None:
        """Give the rules of the pilots for such a job, unless it must be submitted by itself."""
        # A rule that is added later may have other options under the same name.
        own = self._client.settings.rules.get(rule)
        return self._cached_rules(rule if own else "", own and repr(own), resources)

    def fit_to_survey(self) -> None:
        """Keep pilots within the site's largest node: one that fits none could wait for ever."""
        largest = self._client.largest_node
        for rules in (kind.rules for kind in self.values() if not kind.rules.node):
            if largest:
                free = max(1, largest.cores - self._client.backend.reserved_cores)
                rules.cores, rules.node = min(rules.cores, free), largest

    def _find_rules(self, rule: str, _: object, resources: Resources) -> PilotRules | None:
        client = self._client
        settings, own = client.settings.for_rule(rule)
        if settings.alone or settings.python == NO_PYTHON or not client.backend.suits_pilots(own):
            return None
        options, partition = client.route(own, resources)
        if not partition and client.route(own, Resources())[1]:
            return None  # no partition holds it, as the scheduler will say
        name = _name(settings, options, partition).removeprefix(self._usual)
        if name not in self:
            title = f" for {rule}" if rule else f" in '{partition.name}'" if partition else ""
            kind = self._add(name, title, settings, options, partition or Partition())
            kind.rules.is_plain = not rule
        is_too_short = (resources.time or 0) > self[name].rules.longest_limit
        if is_too_short and not client.settings.common.pilot_time:
            return self._longer(self[name], math.ceil((resources.time or 0) / _HOUR)).rules
        return self[name].rules

    def _longer(self, kind: PilotKind, hours: int) -> PilotKind:
        """Give pilots for many jobs that are quick, but must have the hours that they declare."""
        partition, name = kind.rules.partition, f"{kind.rules.kind}+{hours}h"
        if name not in self:
            rules = self._add(name, kind.title, kind.settings, kind.options, partition).rules
            rules.time = min(hours * _HOUR + LONGEST_SHORT_JOB, partition.most_time)
            rules.is_plain, rules.fewest_jobs = kind.rules.is_plain, _MANY_JOBS
        return self[name]

    def _add(
        self, name: str, title: str, settings: PerRule, options: Struct, partition: Partition
    ) -> PilotKind:
        site, common = self._client.settings, self._client.settings.common
        rules = PilotRules(
            min(site.most_pilots, _less_headroom(partition.most_jobs)),
            common.pilot_cores,
            min(float(common.pilot_time or 2 * _HOUR), partition.most_time),
            common.pilot_idle,
            int(common.pilot_memory),
            common.pilot_gpus,
            only_pilots=not self._client.backend.takes_submissions,
            kind=name,
            partition=partition,
        )
        if partition.nodes and partition.has_whole_nodes:
            rules.node = min(partition.nodes, key=lambda node: (node.memory, node.cores))
            rules.cores = rules.node.cores
        elif partition.nodes:
            rules.node = max(partition.nodes, key=lambda node: (node.gpus, node.cores, node.memory))
            rules.cores = min(rules.cores, rules.node.cores)
        self[name] = PilotKind(rules, settings, options, title, rules.most)
        self.fit_to_survey()
        return self[name]


def _name(settings: PerRule, options: Struct, partition: Partition | None) -> str:
    """Name a kind, so that a later controller knows its pilots."""
    facts = settings.preamble, settings.job_name, settings.python, options
    return sha256(repr((facts, partition and partition.name)).encode()).hexdigest()[:12]


def _less_headroom(most_jobs: float) -> int:
    """Leave a fifth of the user's submit limit to long jobs, and to the user."""
    return max(1, math.floor(min(most_jobs, 1e9) * 0.8))
