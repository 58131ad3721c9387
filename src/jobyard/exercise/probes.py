"""Turn tests and targets into the jobs of an ordinary run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final

from msgspec import Struct, structs

from jobyard.exercise.records import Target
from jobyard.exercise.sampling import safe_name
from jobyard.exercise.tests import Test
from jobyard.model.event import Audience
from jobyard.model.job import LOCAL, NOTHING, Job, Rule
from jobyard.model.outcome import Cause
from jobyard.model.policy import Action, ExitClause, PeriodicClause
from jobyard.model.resources import Pin
from jobyard.model.tables import Table
from jobyard.sites.settings import SiteSettings

_MARGIN: Final = 600  # seconds after which a pool removes a probe that no controller has


class Limits(Struct, frozen=True):
    """How long a probe may wait, run or be held, and how often it may start."""

    idle: float = 4 * 3600.0
    running: float = 4 * 3600.0
    held: float = 0.0
    starts: int = 10

    def policy(self) -> dict[str, Any]:
        clauses = (
            PeriodicClause(Action.REMOVE, "idle", self.idle),
            PeriodicClause(Action.REMOVE, "running", self.running),
            PeriodicClause(Action.REMOVE, "held", self.held, completes_hold=True),
            PeriodicClause(Action.REMOVE, "starts", self.starts + 1),
        )
        # What ran out would otherwise be raised, for another try.
        final = (ExitClause(one, Action.FAIL) for one in (Cause.OUT_OF_TIME, Cause.OUT_OF_MEMORY))
        return {"periodic": clauses, "on_exit": tuple(final), "max_starts": self.starts + 1}

    def as_classad(self) -> str:
        spans = (1, self.idle), (2, self.running), (5, self.held)
        return " || ".join(
            f"(JobStatus == {status} && time() - EnteredCurrentStatus > {most + _MARGIN:.0f})"
            for status, most in spans
        )


class Probe(Struct, gc=False):
    """One test on one node."""

    test: Test
    target: Target
    jobs: list[Job]

    @property
    def has_partners(self) -> bool:
        sizes = (job.rule.resources for job in self.jobs)
        return any(one.nodes > 1 or one.components for one in sizes)


class Prober:
    """Makes the jobs of each probe, pinned to its node."""

    def __init__(
        self,
        site: SiteSettings | None,
        limits: Limits,
        overridden: Sequence[str],
        excluded: Sequence[str],
    ) -> None:
        """`overridden` are the site options that a person gave, which beat a test's own.

        The `excluded` nodes are no probe's partners.
        """
        self._excluded = excluded
        self._site = site
        self._limits = limits
        self._overridden = overridden
        self._options = structs.asdict(site.options) if site else NOTHING
        self._names: dict[tuple[str, str], str] = {}
        self._variants: dict[str, int] = {}

    def probes(self, tests: Sequence[Test], targets: Sequence[Target]) -> list[Probe]:
        """Make the probes, ordered by node so that each node's first test starts early."""
        found = [
            Probe(test, target, self._jobs(test, target))
            for target in targets
            for test in tests
            if test.applies_to(target)
        ]
        for probe in found:
            if probe.test.fault or probe.target.obstacle:
                probe.jobs = []
        return found

    def _jobs(self, test: Test, target: Target) -> list[Job]:
        jobs, resource = test.jobs(target), safe_name(target.resource)
        notes = f"exerciser_info:{test.name},{resource},{target.number}"
        for index, job in enumerate(jobs):
            task = f",task={index}" if len(jobs) > 1 else ""
            job.id = f"{test.name}[resource={resource},sample={target.number}{task}]"
        for rule in dict.fromkeys(job.rule for job in jobs):
            rule.site = None  # a probe that ran here would say nothing of its node
            rule.name = self._fit(rule, test.name, target)
            rule.audience = structs.replace(rule.audience or Audience(), notes=notes)
            is_alone = rule.resources.nodes == 1 and not rule.resources.components
            pin = Pin(
                target.node,
                (target.attribute, target.resource) if target.attribute else None,
                () if is_alone else (*target.avoid, *self._excluded),
            )
            rule.resources = structs.replace(rule.resources, named=(), pin=self._site and pin)
        return jobs

    def _fit(self, rule: Rule, test: str, target: Target) -> str:
        """Give the rule its site options, and return its name.

        Site options go by that name, so only rules with the same ones share it.
        """
        backend = self._site.common.backend if self._site else LOCAL
        own = rule.fit_site(backend, self._options)
        if backend == "htcondor":
            marks = {"Job": True, "TestName": test, "SampleNum": target.number}
            attributes = {f"EXERCISER_{name}": value for name, value in marks.items()}
            own = {
                **(own or {}),
                "attributes": self._options["attributes"] | attributes,
                "remove_when": self._limits.as_classad(),
            }
        if self._site is None or own is None:
            return test
        if (key := (test, repr(own))) not in self._names:
            self._variants[test] = variant = self._variants.get(test, 0) + 1
            name = self._names[key] = f"{test}~{variant}" if variant > 1 else test
            # These already hold the site's values, and add to them.
            beaten = set(self._overridden) - {"attributes", "requirements", "extra"}
            self._site.add_rule(name, Table(own, rule.place), beaten)
        return self._names[key]
