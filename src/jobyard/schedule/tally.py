"""Running totals by rule, from which progress and the time left follow."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from jobyard.model.records import State
from jobyard.schedule.task import Task


class RuleTally:
    __slots__ = ("cores", "counts", "estimate", "recent", "runs", "seconds")

    def __init__(self, task: Task) -> None:
        self.counts = dict.fromkeys(State, 0)
        self.cores = task.resources.cores
        self.estimate = task.estimate
        self.runs = 0
        self.seconds = 0.0
        self.recent: float | None = None  # a moving average

    def observe(self, seconds: float) -> None:
        self.runs += 1
        self.seconds += seconds
        self.recent = seconds if self.recent is None else self.recent + (seconds - self.recent) / 8

    @property
    def mean(self) -> float | None:
        return self.seconds / self.runs if self.runs else self.estimate


class Tally:
    def __init__(self) -> None:
        self.rules: dict[str, RuleTally] = {}

    def add(self, task: Task) -> None:
        if (rule := self.rules.get(task.record.rule)) is None:
            rule = self.rules[task.record.rule] = RuleTally(task)
        rule.counts[task.record.state] += 1

    def counts(self) -> Counter[State]:
        total: Counter[State] = Counter()
        for rule in self.rules.values():
            total.update(rule.counts)
        return total

    def time_left(self, active: Iterable[Task], cores: int, now: float) -> float | None:
        """The work that is left, spread over the cores, or the longest job if that takes longer."""
        means = [mean for rule in self.rules.values() if (mean := rule.mean) is not None]
        if not means:
            return None
        usual = sum(means) / len(means)
        times = {name: usual if r.mean is None else r.mean for name, r in self.rules.items()}
        work = longest = after = 0.0
        for name, rule in self.rules.items():
            work += rule.counts[State.WAITING] * rule.cores * times[name]
            after = max(after, times[name] if rule.counts[State.WAITING] else 0.0)
        for task in active:
            expected = task.record.seconds or times.get(task.record.rule, usual)
            left = max(0.0, expected - (now - task.began) * (task.record.state is State.RUNNING))
            work += left * task.resources.cores
            longest = max(longest, left)
        return max(work / max(1, cores), longest, after)
