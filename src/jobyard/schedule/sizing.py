"""Choose the memory and the time of jobs that declare none, from what jobs have used.

An amount stays unstated while the site's default is enough, so none is ever below that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Final

from jobyard.model.job import LOCAL, NOTHING
from jobyard.model.outcome import RAN_OUT_OF, Cause, Outcome
from jobyard.model.records import JobRecord, Measurement
from jobyard.model.resources import Bounds, Resources
from jobyard.model.units import MIB, format_amount
from jobyard.schedule.capacity import Capacity
from jobyard.schedule.estimates import GROWTH, Estimate, estimate, rounded_up, with_margin
from jobyard.schedule.task import Task

_UNITS: Final = {"memory": MIB, "time": 60}
_IF_UNKNOWN: Final = {"memory": 1024 * MIB, "time": 3600}  # what a job is taken to have run out of
_SMALL_MEMORY: Final = 48 * MIB
_SMALL_TIME: Final = 30  # seconds
_WINDOW: Final = 200  # the latest jobs of a rule, which are all that count
_REFIT: Final = 1.5  # the growth in the number of endings after which a rule is estimated afresh


class RuleHistory:
    """What a rule's latest jobs have used, and the estimates from that."""

    __slots__ = ("_endings", "_estimates", "_next_refit", "_usage", "is_small")

    def __init__(self) -> None:
        self.is_small = True  # no job has used enough to make estimating worth its cost
        self._usage: dict[str, Measurement] = {}  # by job, oldest first
        self._estimates: dict[str, tuple[Estimate | None, float | None]] = {}
        self._endings, self._next_refit = [0, 0], [0.0, 0.0]  # of jobs that had enough, and not

    def add(self, job: str, usage: Measurement) -> None:
        if usage.memory > _SMALL_MEMORY or usage.time > _SMALL_TIME or usage.ran_out:
            self.is_small = False
        self._usage.pop(job, None)
        self._usage[job] = usage
        if len(self._usage) >= 2 * _WINDOW:
            self._usage = dict(islice(self._usage.items(), _WINDOW, None))

    def count_ending(self, *, ran_out: bool) -> bool:
        """Drop the estimates, ever more rarely as jobs add up. True if it has."""
        self._endings[ran_out] += 1
        if self._endings[ran_out] < self._next_refit[ran_out]:
            return False
        self._next_refit[ran_out] = self._endings[ran_out] * _REFIT
        self._estimates = {}
        return True

    def estimate_of(self, name: str) -> tuple[Estimate | None, float | None]:
        """Give the estimate of a resource, and the least of it that a job has run out of."""
        if name not in self._estimates:
            latest = list(self._usage.values())[-_WINDOW:]
            samples = [(one.input_size, getattr(one, name), one.lacks(name)) for one in latest]
            used = [(size, amount) for size, amount, lacks in samples if amount and not lacks]
            too_little = [(size, amount) for size, amount, lacks in samples if lacks]
            limits = [one.ran_out[name] for one in latest if name in one.ran_out]
            self._estimates[name] = estimate(name, used, too_little), min(limits, default=None)
        return self._estimates[name]


class Sizing:
    def __init__(self, capacity: Capacity) -> None:
        # By site: its bounds for a rule's job. The jobs of any other site are left as they are.
        self.sites: dict[str, Callable[[str, Resources], Bounds]] = {LOCAL: self._local_bounds}
        self._capacity = capacity
        self._rules: dict[str, RuleHistory] = {}

    def remember(self, records: Iterable[JobRecord]) -> None:
        """Start from what the jobs of earlier runs have used."""
        self._rules = {}
        for record in sorted((one for one in records if one.usage), key=lambda one: one.token):
            assert record.usage
            self._history(record.rule).add(record.id, record.usage)

    def size(self, task: Task, stated: Resources) -> Resources:
        """Add estimates to the resources that are stated for a job, and note them in its task."""
        task.estimates = found = self._estimates_for(task) or NOTHING
        return stated.changed({name: one[0] for name, one in found.items()}) if found else stated

    def _estimates_for(self, task: Task) -> dict[str, tuple[float, str]]:
        """Give each amount that is over the site's default, and say where it is from."""
        found: dict[str, tuple[float, str]] = {}
        history = self._rules.get(task.record.rule)
        if not history or history.is_small or task.site not in self.sites:
            return found
        for name, unit in _UNITS.items():
            if self.is_open(task, name):
                amount, origin = self._need(task, name, history)
                # A site that does not tell its default shows it by ending a job.
                default = self._default(task, name) or history.estimate_of(name)[1] or math.inf
                if amount > default and (most := self.most(task, name)) > default:
                    found[name] = min(rounded_up(amount, unit), most), origin
        return found

    def shortfalls(self, task: Task) -> list[float]:
        """List by how much each estimate has changed since a job was ready, where it has."""
        if task.input_size is None:  # an earlier controller handed it out, perhaps with dependants
            return []
        now, then = self._estimates_for(task), task.estimates
        changes = (now.get(name, (0,))[0] - then.get(name, (0,))[0] for name in _UNITS)
        return [change for change in changes if change]

    def is_open(self, task: Task, name: str) -> bool:
        """Whether nobody has stated this resource for the job, so that it may be estimated."""
        declared = task.declared
        if not declared or getattr(declared, name) or name in (task.record.overrides or ()):
            return False
        if task.group or declared.components or declared.pin or task.cache_hit:
            return False  # the parts of one allocation cannot be measured, or sized, apart
        # Here time is unlimited; and an attempt that goes on from a checkpoint is not a whole job.
        return name == "memory" or not (task.site == LOCAL or task.policy.checkpoint)

    def most(self, task: Task, name: str) -> float:
        """Give the most of a resource that the job's site and its policy allow."""
        caps = getattr(self._bounds(task), f"most_{name}"), getattr(task.policy, f"max_{name}")
        return min(filter(None, caps), default=math.inf)

    def can_raise(self, task: Task, outcome: Outcome) -> bool:
        """Whether a job has run out of something that it does not declare, and can have more."""
        name = RAN_OUT_OF.get(outcome.cause)
        if not name or not self.is_open(task, name) or task.site not in self.sites:
            return False
        if name == "time" and outcome.wall < (task.resources.time or 0) * 0.75:
            return False  # some other limit has ended it, which would do so again
        return self._had(task, name, outcome) < self.most(task, name)

    def learn(self, task: Task, outcome: Outcome, *, is_done: bool) -> bool:
        """Take in what an attempt has used. True if the rule's waiting jobs may need new sizes."""
        record, short_of = task.record, RAN_OUT_OF.get(outcome.cause)
        outgrew_pilot = record.outgrew and outcome.cause is Cause.PREEMPTED  # so a lower bound
        if task.cache_hit or not (is_done or short_of or outgrew_pilot):
            return False
        usage = Measurement(
            task.input_size, outcome.peak_memory, round(outcome.wall - outcome.suspended)
        )
        if earlier := record.usage:
            _carry_over(earlier, usage, is_fresh=is_done and record.attempts == 1)
        if short_of:
            had = self._had(task, short_of, outcome)
            usage.ran_out = {**usage.ran_out, short_of: had}
            setattr(usage, short_of, had)
        record.usage, history = usage, self._history(record.rule)
        history.add(record.id, usage)
        if history.is_small:
            return False
        return history.count_ending(ran_out=bool(short_of)) and self._matters(task, history)

    def _matters(self, task: Task, history: RuleHistory) -> bool:
        """Whether some of the jobs like this one ask for an estimate, or now should."""
        for name in _UNITS:
            if self.is_open(task, name):
                fitted, ran_out = history.estimate_of(name)
                if fitted and fitted.usual > (self._default(task, name) or ran_out or math.inf):
                    return True
        return bool(task.estimates)

    def _need(self, task: Task, name: str, history: RuleHistory) -> tuple[float, str]:
        """The larger of what its rule's jobs and its own past say that a job needs."""
        of_rule, own = history.estimate_of(name)[0], task.record.usage
        amount = of_rule.at(task.input_size) if of_rule else 0.0
        if own and own.lacks(name):
            had = own.ran_out[name]
            if had < amount != had * GROWTH:
                return amount, f"it ran out of {format_amount(name, had)}; {of_rule}"
            return had * GROWTH, f"twice the {format_amount(name, had)} that it ran out of"
        used = getattr(own, name) if own and own.input_size == task.input_size else 0
        if used > amount:
            return with_margin(name, used), f"it used {format_amount(name, used)} the last time"
        return amount, str(of_rule)

    def _had(self, task: Task, name: str, outcome: Outcome) -> int:
        """The amount that was too little. In a pilot, a job may have used more than its own."""
        given = getattr(task.resources, name) or self._default(task, name)
        if outcome.cause is Cause.OUT_OF_TIME:
            return math.ceil(given or outcome.wall or _IF_UNKNOWN[name])
        return max(int(given or 0), outcome.peak_memory) or _IF_UNKNOWN[name]

    def _default(self, task: Task, name: str) -> float | None:
        bounds = self._bounds(task)
        return bounds.default_memory if name == "memory" else bounds.default_time

    def _bounds(self, task: Task) -> Bounds:
        ask = self.sites.get(task.site)
        return ask(task.record.rule, task.declared or task.resources) if ask else Bounds()

    def _local_bounds(self, rule: str, resources: Resources) -> Bounds:
        """A job that keeps to its cores' part of the memory needs to book none."""
        memory, cores = self._capacity.memory, self._capacity.cores
        return Bounds(memory * max(1, resources.cores) // cores or None, None, memory or None)

    def _history(self, rule: str) -> RuleHistory:
        return self._rules.get(rule) or self._rules.setdefault(rule, RuleHistory())


def origins_of(task: Task) -> dict[str, str]:
    """Say where each of a job's amounts is from, other than those that its rule declares."""
    origins = dict.fromkeys(task.job.rule.set_resources, "from --set-resources")
    for name, override in (task.record.overrides or {}).items():
        origins[name] = "from `jobyard release`" if override.by_user else "raised after it ran out"
    return origins | {name: origin for name, (_, origin) in task.estimates.items()}


def _carry_over(earlier: Measurement, usage: Measurement, *, is_fresh: bool) -> None:
    """Keep what a job has run out of, unless a new success shows that it needs far less now.

    A short peak can escape the measurement, but not the limit.
    """
    for name, amount in earlier.ran_out.items():
        if not (is_fresh and 0 < getattr(usage, name) * GROWTH < amount):
            usage.ran_out = {**usage.ran_out, name: amount}
            setattr(usage, name, max(getattr(usage, name), amount))
