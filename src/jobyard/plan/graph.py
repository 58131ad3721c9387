"""The jobs that a run's targets need."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Protocol, TypeVar

from msgspec import Struct

from jobyard.model.job import Job
from jobyard.model.references import is_pattern

Node = TypeVar("Node", bound=Hashable)


class GraphResolver(Protocol):
    """What finds the rest of a graph that grows. See `Resolver`."""

    def afresh(self) -> Graph: ...

    def extend(self, graph: Graph, job: Job, unfolded: Sequence[Job]) -> list[Job]: ...

    def unlink(self, grown: Job) -> dict[Job, set[Job]]: ...


class FolderInput(Struct, eq=False, gc=False):
    """The outputs that lie in a folder which a job reads, by the names that they have there."""

    makers: tuple[Job, ...]  # the reader waits for these
    outputs: dict[str, str]  # of the `makers`; each to the name that its job gives it
    ignored: frozenset[str]  # made by the reader or after it, so they are no part of its input


class Graph(Struct):
    jobs: list[Job]  # after their parents, but for those that were found in mid-run
    producers: dict[str, Job]  # by output; also by any input that is one, or lies in one
    temporary: set[str]  # outputs to delete after their last reader
    pipelines: dict[Job, tuple[Job, ...]] = {}  # for each end of a pipe, all that start with it
    resolver: GraphResolver | None = None  # if it has provisional jobs, or had
    builds: dict[str, Job] = {}  # by id, the jobs that were added to build others' software
    asked_for: Sequence[Sequence[str]] = ()  # paths
    default_jobs: Sequence[Job] = ()  # those that are targets without being asked for
    would_make: Callable[[str], Sequence[Job]] = lambda _: ()  # a source, if they had their inputs
    aliases: dict[str, str] = {}  # inputs that reach an output through a link or `..`, to its name
    source_folders: Collection[str] = ()  # the folders that are asked for, and are no job's output
    folders: dict[Job, dict[str, FolderInput]] = {}  # for each job that reads one with outputs
    # For each job, the outputs that it names and does not declare, by their path or by a pattern.
    named: dict[Job, dict[str, tuple[str, ...]]] = {}
    enclosed: dict[str, str] = {}  # outputs that lie in a temporary folder, to that folder
    requested: set[str] = set()  # outputs that are not temporary because the user has named them
    left: set[str] = set()  # temporary outputs that stay because `--until` stops at them
    cleaned: set[str] = set()  # outputs that `jobyard clean` has deleted, and that are no targets

    def targets(self) -> set[str]:
        """The outputs that are wanted for their own sake."""
        named = (path for paths in self.asked_for for path in paths if path in self.producers)
        by_default = (path for job in self.default_jobs for path in job.outputs)
        return {*map(self.output_at, named), *by_default}

    def output_at(self, path: str) -> str:
        """The output that a key of `producers` names, or the output folder that it lies in."""
        outputs, path = self.producers[path].outputs, self.aliases.get(path, path)
        if path in outputs:
            return path
        return next(output for output in outputs if path.startswith(output + "/"))

    def reads_indirectly(self, job: Job) -> bool:
        """Whether it reaches an output through a link, `..`, a pattern or a folder."""
        if job in self.folders or any(map(is_pattern, self.named.get(job, ()))):
            return True
        return any(path in self.aliases for path in job.inputs)

    def outputs_named_by(self, job: Job) -> list[str]:
        """The outputs of others that its command names, and that it need not have declared."""
        return [path for paths in self.named.get(job, {}).values() for path in paths]

    def outputs_read_by(self, job: Job) -> Iterator[str]:
        """Every output that the job needs to be there, whatever name it knows it by."""
        found = [self.output_at(path) for path in job.inputs if path in self.producers]
        for folder in self.folders[job].values() if job in self.folders else ():
            found += folder.outputs.values()
        if job in self.named:
            found += self.outputs_named_by(job)
        yield from found
        yield from filter(None, map(self.enclosed.get, found)) if self.enclosed else ()


def mark_of(job: Job, path: str) -> int:
    """The marks on one of a job's outputs. Any other path has none."""
    marks = job.rule.marks
    return marks[job.outputs.index(path)] if marks and path in job.outputs else 0


def parents_first(
    jobs: Collection[Node], parents_of: Callable[[Node], Iterable[Node]] = attrgetter("parents")
) -> list[Node]:
    """The same jobs, moved no more than that takes. A link that closes a cycle is passed over."""
    left, ordered = set(jobs), []
    for root in jobs:
        trail = [(root, iter(parents_of(root)))] if root in left else []
        while trail:
            job, parents = trail[-1]
            left.discard(job)
            if parent := next(filter(left.__contains__, parents), None):
                trail.append((parent, iter(parents_of(parent))))
            else:
                ordered.append(trail.pop()[0])
    return ordered


def circles(roots: Iterable[Node], needs: Callable[[Node], Sequence[Node]]) -> dict[Node, int]:
    """Number all that the roots need. Those that need each other get the same number."""
    needed_by: dict[Node, list[Node]] = {root: [] for root in roots}
    stack = list(needed_by)
    while stack:
        for needed in needs(node := stack.pop()):
            if needed not in needed_by:
                needed_by[needed] = []
                stack.append(needed)
            needed_by[needed].append(node)
    numbers: dict[Node, int] = {}
    for number, first in enumerate(reversed(parents_first(needed_by, needs))):
        stack = [first]
        while stack:
            if (node := stack.pop()) not in numbers:
                numbers[node] = number
                stack += needed_by[node]
    return numbers
