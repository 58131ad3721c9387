"""Say what a job asks for, and where each figure comes from."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property

from msgspec import Struct

from jobyard.control.planning import Plan, foreseen_resources
from jobyard.model.job import LOCAL, Job
from jobyard.model.policy import Policy
from jobyard.model.provenance import Origin
from jobyard.model.records import JobRecord, State
from jobyard.model.resources import Bounds, Resources
from jobyard.model.units import format_amount
from jobyard.queries.view import StateView
from jobyard.schedule import overrides
from jobyard.schedule.capacity import Capacity
from jobyard.schedule.sizing import Sizing, origins_of
from jobyard.schedule.task import Task


class _BriefOrder(Struct, gc=False):
    token: int
    resources: Resources
    reason: str = ""
    origins: dict[str, str] = {}


class BriefAttempt(Struct, gc=False):
    """The little of an `Attempt` that says when and why it ran, and what it got."""

    order: _BriefOrder
    started: float | None = None
    native_id: str | None = None
    origin: Origin | None = None


class Amounts:
    def __init__(
        self,
        view: StateView,
        plan: Plan,
        records: Mapping[str, JobRecord],
        measured: Iterable[JobRecord],  # read only if an estimate is needed
    ) -> None:
        self._view, self._plan, self._records, self._measured = view, plan, records, measured

    @cached_property
    def _sizing(self) -> Sizing:
        capacity = self._view.run.capacity if self._view.run else {}
        sizing = Sizing(Capacity(capacity.get("cores", 1), capacity.get("memory", 0)))
        sizing.remember(self._measured)
        return sizing

    def describe(self, job: Job, attempts: Mapping[int, BriefAttempt]) -> dict[str, str]:
        """Describe by resource what a job's next attempt gets, or else what its latest one got."""
        record = self._records.get(job.id) or JobRecord(0, job.id, job.rule.name)
        site = job.rule.site or (self._view.run.on if self._view.run else LOCAL)
        is_out = record.state in (State.QUEUED, State.RUNNING)
        if job in self._plan.assessment.pending and not is_out:
            return self._foreseen(job, record, site)
        if attempt := attempts.get(record.token):
            order = attempt.order
            return _described(order.resources, order.origins, on_site=bool(attempt.native_id))
        return {}

    def _foreseen(self, job: Job, record: JobRecord, site: str) -> dict[str, str]:
        resources = declared = foreseen_resources(self._plan, job)
        if record.overrides:
            resources = overrides.applied(record, declared, declared)
        policy = Policy().overridden_by(job.rule.policy)
        task = Task(job, record, policy, site, declared=declared)
        if not any(parent in self._plan.assessment.pending for parent in job.parents):
            task.input_size = self._plan.inventory.input_size(job)
        # Only a run asks a site for its defaults.
        self._sizing.sites.setdefault(site, lambda rule, resources: Bounds(1, 1))
        resources = self._sizing.size(task, resources)
        origins = origins_of(task)
        for name in task.estimates if site != LOCAL else ():
            origins[name] += ", if that is over the site's default"
        return _described(resources, origins, on_site=site != LOCAL)


def _described(
    resources: Resources, origins: Mapping[str, str], *, on_site: bool
) -> dict[str, str]:
    described = {}
    for name in dict.fromkeys(["memory", "time", *origins]):
        if (amount := resources.value_of(name)) or name in origins:
            described[name] = f"{format_amount(name, amount)}, {origins.get(name, 'as declared')}"
        elif on_site:
            described[name] = "the site's default"
    return described
