"""Work out provisional jobs, as the jobs that decide them are done."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from hashlib import sha256

from jobyard.model.errors import JobyardError
from jobyard.model.job import Job
from jobyard.model.records import JobRecord
from jobyard.plan import faults
from jobyard.plan.graph import Graph
from jobyard.plan.inventory import Inventory
from jobyard.plan.staleness import MAYBE, Assessor


class Growth:
    def __init__(
        self,
        graph: Graph,
        records: Mapping[str, JobRecord],
        inventory: Inventory,
        on_new: Callable[[list[Job]], None],
    ) -> None:
        assert graph.resolver
        self.memos: dict[Job, dict[str, bytes]] = {}  # for the records; see `Rule.memo`
        self.consulted: set[Job] = set()  # the jobs on whose outputs the graph's shape rests
        self.unlinked: list[tuple[Job, set[Job]]] = []  # jobs, and the parents that they have lost
        self._graph = graph
        self._resolver = graph.resolver
        self._records = records
        self._inventory = inventory
        self._on_new = on_new
        self._walked: set[Job] = set()

    def walk(
        self, roots: Iterable[Job], pending: Container[Job], visit: Callable[[Job], object] = id
    ) -> Iterator[Job]:
        """Yield the jobs, parents first.

        The caller puts each in `pending`, or not, before it takes the next.
        """
        walked = self._walked
        for root in roots:
            trail = {} if root in walked else {root: iter(root.parents)}
            while trail:
                job, parents = trail.popitem()
                if parent := next((one for one in parents if one not in walked), None):
                    trail[job] = parents
                    if parent in trail:
                        raise _cycle(list(trail)[list(trail).index(parent) :])
                    trail[parent] = iter(parent.parents)
                    continue
                visit(job)
                unlinked = len(self.unlinked)
                if (
                    job.provisional
                    and not any(one in pending for one in job.awaited)
                    and self.unfold(job)
                ):
                    trail[job] = iter(job.parents)
                    if len(self.unlinked) > unlinked:  # the trail may have led through them
                        trail = {root: iter(root.parents)}
                else:
                    walked.add(job)
                    yield job

    def unfold(self, job: Job) -> bool:
        """Work out a provisional job.

        False if that needs a temporary file which has been deleted.
        """
        deciders = job.awaited
        key = self._key(job, deciders)
        if self.lacking(job):
            record = self._records.get(job.id)
            memo = record.memos.get(key) if record and record.memos else None
            found = job.rule.recall(job, memo) if memo else ()
        else:
            found = job.rule.unfold(job)
            memo = job.rule.memo(found[0]) if key else None
        if not found:
            return False
        if memo:
            self.memos.setdefault(job, {})[key] = memo
        self._on_new(self._resolver.extend(self._graph, job, found))
        self.unlinked += self._resolver.unlink(job).items()
        self.consulted.update(deciders)
        self._walked.discard(job)
        return True

    def lacking(self, job: Job) -> list[Job]:
        """The jobs that decide this one, and whose temporary outputs have been deleted."""
        absent = self._inventory.absent_producers(job)
        return [parent for parent in job.awaited if parent in absent]

    def plan_again(
        self, job: Job, assessor: Assessor, is_unfinished: Callable[[Job], bool]
    ) -> list[Job]:
        """Assess a job that was unfolded in mid-run. Returns its new ancestors, and then itself."""
        pending = assessor.found.pending
        pending.pop(job, None)
        fresh: set[Job] = set()

        def catch_up(one: Job) -> None:
            for parent in one.parents:
                if parent in self._walked and parent not in fresh:
                    if is_unfinished(parent):
                        pending.setdefault(parent, MAYBE)
                    else:
                        pending.pop(parent, None)
            fresh.add(one)

        with self._inventory.fresh_view(()):
            jobs = assessor.assess(self.walk([job], pending, catch_up))
        self._check_acyclic(job, lambda one: one in fresh or is_unfinished(one))
        self._graph.jobs += jobs[:-1]
        return jobs

    def _check_acyclic(self, job: Job, is_unfinished: Callable[[Job], bool]) -> None:
        """Refuse a cycle that growth has made.

        In mid-run, a job's new parents may be among those that have been waiting for it.
        """
        reached_from: dict[Job, Job] = {}
        stack = [job]
        while stack:
            child = stack.pop()
            for parent in child.parents:
                if parent is job:
                    chain = [child]
                    while chain[-1] is not job:
                        chain.append(reached_from[chain[-1]])
                    raise _cycle(chain[::-1])
                if parent not in reached_from and is_unfinished(parent):
                    reached_from[parent] = child
                    stack.append(parent)

    def _key(self, job: Job, deciders: Sequence[Job]) -> str:
        """A digest of what the deciding files hold, to store a memo under.

        Nothing if none is temporary.
        """
        graph, made, chosen = self._graph, self._inventory.made, set(deciders)
        paths = [path for path in graph.outputs_read_by(job) if graph.producers[path] in chosen]
        if graph.temporary.isdisjoint(paths):
            return ""
        states = [(path, made[path].digest if path in made else "") for path in paths]
        return sha256(ascii(states).encode()).hexdigest()[:32]


def _cycle(jobs: list[Job]) -> JobyardError:
    return JobyardError(
        f"the jobs form a cycle: {faults.chain_of([*jobs, jobs[0]])}",
        "A job cannot depend on its own output. Check what its input function returns.",
        jobs[0].rule.place_of(jobs[0]),
    )
