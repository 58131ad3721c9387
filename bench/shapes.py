"""Generated traces of several shapes, to check that the orders suit more than a few real ones."""

from __future__ import annotations

from collections.abc import Callable
from random import Random

from jobyard.formats.wfformat import Trace
from jobyard.model.job import Job, Rule
from jobyard.model.resources import Resources
from jobyard.plan.graph import Graph


class _Maker:
    """Times and sizes are log-normal, both between rules and within one."""

    def __init__(self, seed: int) -> None:
        self.random = Random(seed)
        self.trace = Trace(Graph([], {}, set()), {}, {}, {})
        self._rules: dict[str, tuple[Rule, float, float]] = {}

    def job(self, kind: str, *parents: Job) -> Job:
        trace, spread = self.trace, self.random.lognormvariate
        if kind not in self._rules:
            self._rules[kind] = Rule(kind), spread(3, 1), spread(14, 1.5)
        rule, seconds, size = self._rules[kind]
        name, parents = f"{kind}-{len(trace.seconds)}", tuple(dict.fromkeys(parents))
        job = Job(name, rule, tuple(parent.id for parent in parents), (name,), parents=parents)
        trace.graph.jobs.append(job)
        trace.graph.producers[name] = job
        trace.graph.temporary.update(job.inputs)
        trace.seconds[job], trace.resources[job] = seconds * spread(0, 0.5), Resources()
        trace.sizes[name] = int(size * spread(0, 0.5))
        return job


def _chains(make: _Maker, jobs: int) -> None:
    ends = []
    for _ in range(jobs // 4):
        ends.append(make.job("d", make.job("c", make.job("b", make.job("a")))))
    make.job("gather", *ends)


def _tree(make: _Maker, jobs: int) -> None:
    level = [make.job("leaf") for _ in range(jobs * 2 // 3)]
    while len(level) > 1:
        make.random.shuffle(level)
        level = [make.job("merge", *level[n : n + 3]) for n in range(0, len(level), 3)]


def _scatters(make: _Maker, jobs: int) -> None:
    index = make.job("index")
    splits = [make.job("split") for _ in range(jobs // 20)]
    parts = [[make.job("map", split, index) for _ in range(9)] for split in splits]
    for group in parts:
        make.job("merge", *(make.job("sort", part) for part in group))


def _stencil(make: _Maker, jobs: int) -> None:
    level = [make.job("start") for _ in range(jobs // 6)]
    for _ in range(5):
        level = [make.job("step", *level[max(0, n - 1) : n + 2]) for n in range(len(level))]


def _layers(make: _Maker, jobs: int) -> None:
    level = [make.job("0") for _ in range(jobs // 5)]
    for depth in "1234":
        level = [make.job(depth, *make.random.choices(level, k=2)) for _ in level]


def _tangle(make: _Maker, jobs: int) -> None:
    made, random = [make.job("a")], make.random
    for _ in range(jobs - 1):
        made.append(make.job(random.choice("abcde"), *random.choices(made, k=random.randrange(4))))


SHAPES: dict[str, Callable[[_Maker, int], None]] = {
    shape.__name__[1:]: shape for shape in (_chains, _tree, _scatters, _stencil, _layers, _tangle)
}


def generate(shape: str, jobs: int, seed: int) -> Trace:
    SHAPES[shape](make := _Maker(seed), jobs)
    return make.trace
