"""Running totals by rule, from which progress and the time left follow."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from jobyard.model.records import State
from jobyard.schedule.task import RuleTally, Task


class Tally:
    def __init__(self) -> None:
        self.rules: dict[str, RuleTally] = {}

    def add(self, task: Task) -> None:
        if (rule := self.rules.get(task.record.rule)) is None:
            rule = self.rules[task.record.rule] = RuleTally(task.resources.cores, task.estimate)
        task.tally = rule
        rule.counts[task.record.state] += 1

    def counts(self) -> Counter[State]:
        total: Counter[State] = Counter()
        for rule in self.rules.values():
            total.update(rule.counts)
        return total

    def time_left(self, active: Iterable[Task], cores: int, now: float) -> float | None:
        """Estimate the seconds left: the work spread over the cores, or else the longest job."""
        means = [mean for rule in self.rules.values() if (mean := rule.mean) is not None]
        if not means:
            return None
        usual = sum(means) / len(means)
        times = {name: usual if r.mean is None else r.mean for name, r in self.rules.items()}
        work = longest = after = 0.0
        for name, rule in self.rules.items():
            work += rule.counts[State.WAITING] * rule.cores * times[name]
            after = max(after, times[name] if rule.counts[State.WAITING] else 0.0)
        for task in (task for task in active if not task.client):
            expected = task.record.seconds or times.get(task.record.rule, usual)
            left = max(0.0, expected - (now - task.began) * (task.record.state is State.RUNNING))
            work += left * task.resources.cores
            longest = max(longest, left)
        return max(work / max(1, cores), longest, after)
