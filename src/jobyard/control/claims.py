"""Who wants which job and which file, so that several runs can share a folder.

Jobs with the same outputs and definition are one job. Two that would write a file differently are
refused. Two that only have the same id both run: the controller's own keeps the id, and the other
is stored under an alias. A job that is held under an alias, or that a submitted job awaits, keeps
its record when no run wants it any more: its `due_outputs` say which job it is.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from hashlib import sha256
from typing import Final, Protocol

import msgspec
from msgspec import Struct

from jobyard.control.output_index import OutputIndex
from jobyard.control.tracker import AttemptTracker
from jobyard.model.errors import JobyardError
from jobyard.model.fingerprint import Fingerprint
from jobyard.model.job import Job
from jobyard.model.order import ORDER_LOST
from jobyard.model.queue import DeclaredJob
from jobyard.model.records import FINAL, IN_FLIGHT, JobRecord, OtherResult, Run, State
from jobyard.model.software import IMAGE
from jobyard.plan.graph import Graph
from jobyard.plan.inventory import recipe_of
from jobyard.plan.staleness import FORCED, NEVER_RUN
from jobyard.schedule.task import Task
from jobyard.system.names import Names

_UNKNOWN: Final = ""  # the definition of a provisional job, which agrees with any


class Claim(Struct, eq=False, gc=False):
    """A run's interest in a job."""

    id: str  # in the store
    outputs: tuple[str, ...]
    definition: str
    run: Run | None  # None for a job that is out, and that no client is known to want
    is_pending: bool = False  # the run waits for it
    is_lost: bool = False  # only its id is known, so it may be any job that has that


class Admission(Protocol):
    def admit(self, jobs: Sequence[Job], graph: Graph) -> Mapping[str, str]:
        """Take a run's jobs in, or refuse them. Returns why each that is out must run, by id."""

    def begun_since_admitted(self, jobs: Sequence[Job]) -> Mapping[str, str]:
        """The same for those that another run has started since, whose files may be in flux."""


def definition_of(job: Job) -> str:
    """A digest of what a job does, without the contents of its files."""
    if job.provisional:
        return _UNKNOWN
    code, params, conditions = recipe_of(job)
    return _definition(Fingerprint(code, params, dict.fromkeys(job.inputs, ""), {}, conditions))


class Claims:
    def __init__(self, attempts: AttemptTracker) -> None:
        self.by_id: dict[str, list[Claim]] = {}  # those of clients
        self._writers: dict[str, str] = {}  # the ids of those, by output
        self.inputs: Counter[str] = Counter()  # of the submitted jobs that have not ended
        # The parents of submitted jobs that are not known to be done: a job's own, and the one
        # list that its whole sweep has in common.
        self.parents: dict[Task, tuple[list[JobRecord], list[JobRecord]]] = {}
        self._has_due = any(record.due_outputs for record in attempts.records.values())
        self._index = OutputIndex()
        self._attempts = attempts
        self._records = attempts.records
        self._graph = Graph([], {}, set())  # of the controller's own run
        self._own: list[Sequence[Job]] = []  # its jobs, until `own_job` needs them by id
        self._own_by_id: dict[str, Job] = {}

    def add(self, claim: Claim) -> None:
        self.by_id.setdefault(claim.id, []).append(claim)
        for path in claim.outputs:
            self._writers[path] = claim.id
        self._index.add(claim.outputs)

    def remove(self, claim: Claim) -> None:
        (others := self.by_id[claim.id]).remove(claim)
        if not others:
            del self.by_id[claim.id]
            for path in claim.outputs:
                self._writers.pop(path, None)

    def awaited(self) -> set[str]:
        """The ids of the jobs for which a joined run or a submitted job is waiting."""
        lists = {id(some): some for pair in self.parents.values() for some in pair}
        claims = (claim for some in self.by_id.values() for claim in some if claim.is_pending)
        return {claim.id for claim in claims} | {one.id for some in lists.values() for one in some}

    def note_due(self, record: JobRecord, outputs: tuple[str, ...] = ()) -> None:
        """Tie an unfinished job's record to its outputs: these, or those that a run gives it."""
        if record.state not in FINAL and not record.due_outputs:
            job = None if outputs else self.own_job(record.id) or self._others_claim(record.id)
            self._records.change(record, due_outputs=job.outputs if job else outputs)
            self._has_due = True

    def writer_id(self, path: str) -> str | None:
        """The job that makes a file, in any run that is going on."""
        job = self._graph.producers.get(path)
        return job.id if job else self._writers.get(path)

    def own_job(self, job_id: str) -> Job | None:
        """The job of the controller's own run that has this id."""
        while self._own:
            self._own_by_id.update((job.id, job) for job in self._own.pop())
        return self._own_by_id.get(job_id)

    # The controller's own run

    def admit(self, jobs: Sequence[Job], graph: Graph) -> dict[str, str]:
        """Take in jobs of the controller's own run. Returns why each that is out must run."""
        if graph is not self._graph:
            self._graph, self._own, self._own_by_id = graph, [], {}
        attempts, reasons = self._attempts, {}
        out = self._out_by_output()
        for job in jobs if self.by_id or attempts.open or self._has_due else ():
            self._make_room(job, out)
            if self._has_due and job.outputs and not self._others_claim(job.id):
                self._make_room_among_records(job)
            record = self._records.get(job.id)
            if record and (attempt := attempts.open.get(record.token)):
                reasons[job.id] = attempt.order.reason or FORCED
            elif not (record and record.result) and not out.keys().isdisjoint(job.outputs):
                reasons[job.id] = NEVER_RUN  # what is there is another job's, and not whole
        self._own.append(jobs)
        self._index.add(path for job in jobs for path in job.outputs)
        return reasons

    def begun_since_admitted(self, jobs: Sequence[Job]) -> dict[str, str]:
        """Name none: the controller starts nothing while it plans."""
        return {}

    def _make_room(self, job: Job, out: Mapping[str, int]) -> None:
        """Give the job's id to its twin, if it has one, and take it from any other job."""
        twin = None
        for path in job.outputs:
            if path in self._writers:
                twin = self.by_id[self._writers[path]][0]
                if not _is_same(twin, job.outputs, definition_of(job)):
                    raise self._conflict(job.id, path, twin)
            elif path in out:  # if it is not the same, `obsolete_attempts` finds it
                other = self._claim_of(out[path])
                twin = other if _is_same(other, job.outputs, definition_of(job)) else None
        holder = self._others_claim(job.id)
        if not job.outputs:
            twin = self._others_claim(_alias(job.id, (), definition_of(job)))
        if holder and (not twin or twin.id != job.id) and self._can_run_beside(holder, job):
            self.note_due(self._records[job.id], holder.outputs)
            self._rename(job.id, _alias(job.id, holder.outputs, holder.definition))
            if twin:
                self._rename(twin.id, job.id)
        elif twin and not holder:
            self._rename(twin.id, job.id)

    def _make_room_among_records(self, job: Job) -> None:
        """Likewise for the unfinished jobs that no run wants any more."""
        if other := self._due_of_another(job.id, job.outputs):
            self._rename(job.id, _alias(job.id, other, _UNKNOWN))
        twin = self._records.get(_alias(job.id, job.outputs, _UNKNOWN))
        holder = self._records.get(job.id)
        is_held = holder and holder.state is State.HELD  # which holds for any job with its id
        if twin and twin.due_outputs and not is_held and not self._others_claim(twin.id):
            self._rename(twin.id, job.id)

    def _due_of_another(self, job_id: str, outputs: Collection[str]) -> tuple[str, ...]:
        """The outputs for which the record with this id is kept, unless they are these."""
        due = record.due_outputs if (record := self._records.get(job_id)) else ()
        return due if due and set(due).isdisjoint(outputs) else ()

    def _can_run_beside(self, other: Claim, job: Job) -> bool:
        """Whether a job with the same id is other work, and not an earlier version of this."""
        if (other.outputs or job.outputs) and not other.is_lost:
            return set(other.outputs).isdisjoint(job.outputs)
        if _is_same(other, (), definition_of(job)):
            return False
        if other.run or not (attempt := self._attempts.open.get(self._records[other.id].token)):
            return True
        old, (_, params, conditions) = attempt.order.fingerprint, recipe_of(job)
        assert old
        has_same_params = _without_image(old.params) == _without_image(params)
        has_same_conditions = old.conditions is None or old.conditions_of_rule == conditions
        return not (has_same_params and has_same_conditions)

    def _rename(self, old: str, new: str) -> None:
        self._attempts.rename(old, new)
        if claims := self.by_id.pop(old, None):
            self.by_id[new] = claims
            for claim in claims:
                claim.id = new
                self._writers.update(dict.fromkeys(claim.outputs, new))
        vars(self).pop("_makers", None)

    # Clients

    def ids_for(self, jobs: Sequence[DeclaredJob], run: int) -> list[str]:
        """Choose the id under which each job of a joined run is stored, or refuse them."""
        out, names = self._out_by_output(), Names()
        self._index.add(out)
        ids = [self._id_for(job, run, out) for job in jobs]
        new = set(ids)

        def of_others(path: str, *, is_read: bool) -> Iterator[Claim]:
            for other in self._writers_near(path, out, names, is_read=is_read):
                runs = (one.run.number for one in self.by_id.get(other.id, ()) if one.run)
                if other.id not in new and run not in runs:
                    yield other

        for path, job in {path: one for one in jobs for path in one.sources}.items():
            for other in filter(self._is_unfinished, of_others(path, is_read=True)):
                raise JobyardError(
                    f"{job.id} reads {path}, which {self._describe(other)} has yet to make",
                    f"Wait for that with `jobyard wait '{other.id}'`, and run again.",
                )
        for job in jobs:
            for path in job.outputs:
                is_shared = path in self._writers or path in self._graph.producers or path in out
                for other in () if is_shared else of_others(path, is_read=False):
                    raise self._conflict(job.id, path, other)
        return ids

    def parents_by_files(
        self, jobs: Sequence[tuple[str, Collection[str], Collection[str]]]
    ) -> list[list[str]]:
        """Find the jobs that make the inputs of new ones, given as id, inputs and outputs.

        They are refused if anything else would write one of their outputs.
        """
        if not any(inputs or outputs for _, inputs, outputs in jobs):
            return [[] for _ in jobs]
        out, names = self._out_by_output(), Names()
        self._index.add(out)
        new: dict[str, Claim] = {}

        def writers(path: str, *, is_read: bool) -> Iterator[Claim]:
            if path in new:
                yield new[path]
            yield from self._writers_near(path, out, names, is_read=is_read)

        found = []
        for job_id, inputs, outputs in jobs:
            makers = (maker.id for path in inputs for maker in writers(path, is_read=True))
            found.append(list(dict.fromkeys(makers)))
            for path in outputs:
                for other in writers(path, is_read=False):
                    if other.id != job_id:  # its own attempt, if the store was lost
                        raise self._conflict(job_id, path, other)
                new[path] = Claim(job_id, (), _UNKNOWN, None)
        return found

    def fetch_result(self, record: JobRecord, outputs: Sequence[str]) -> None:
        """Give a job the result of these outputs, wherever that is kept, in place of any other."""
        records, own = self._records, record.result
        if not outputs or (own and own.is_of(outputs)):
            return
        holder = records.get(self._makers.get(outputs[0], ""))
        other = records.displaced(outputs[0]) if records.has_displaced else None
        if holder and holder.result and holder.result.is_of(outputs):
            other = OtherResult(holder.id, holder.result, same_since=holder.same_since)
        if other or own:
            records.take_over(record, outputs, other)
        self._makers.update(dict.fromkeys(outputs, record.id))

    def note_result(self, record: JobRecord) -> None:
        if "_makers" in vars(self) and record.result:
            self._makers.update((state.path, record.id) for state in record.result.outputs)

    @cached_property
    def _makers(self) -> dict[str, str]:
        """The jobs that have results, by output."""
        done = ((one.id, one.result) for one in self._records.values() if one.result)
        return {state.path: job_id for job_id, result in done for state in result.outputs}

    def _id_for(self, job: DeclaredJob, run: int, out: Mapping[str, int]) -> str:
        for path in job.outputs:
            if twin := self._writer_of(path, out):
                is_ours = twin.run and twin.run.number == run  # and was provisional
                if not is_ours and not _is_same(twin, job.outputs, job.definition):
                    raise self._conflict(job.id, path, twin)
                return twin.id
        alias = _alias(job.id, job.outputs, job.definition)
        old = self._records.get(alias)
        if self._any_claim(alias) or (old and (old.run >= run or old.due_outputs)):
            return alias
        if job.outputs and self._due_of_another(job.id, job.outputs):
            return alias
        holder = self._any_claim(job.id)
        return alias if holder and not _is_same(holder, job.outputs, job.definition) else job.id

    def _is_unfinished(self, claim: Claim) -> bool:
        record = self._records.get(claim.id)
        return not record or record.state in (*IN_FLIGHT, State.WAITING)

    def _writers_near(
        self, path: str, out: Mapping[str, int], names: Names, *, is_read: bool
    ) -> Iterator[Claim]:
        """Find the jobs that write this file by any name, a folder above it, or a file in it."""
        outputs = self._index.overlapping(path, names, is_read=is_read)
        return filter(None, (self._writer_of(output, out) for output in outputs))

    def _writer_of(self, path: str, out: Mapping[str, int]) -> Claim | None:
        if path in self._writers:
            return self.by_id[self._writers[path]][0]
        if job := self._graph.producers.get(path):
            return self._own_claim(job)
        return self._claim_of(out[path]) if path in out else None

    def _any_claim(self, job_id: str) -> Claim | None:
        job = self.own_job(job_id)
        return self._own_claim(job) if job else self._others_claim(job_id)

    def _own_claim(self, job: Job) -> Claim:
        return Claim(job.id, job.outputs, definition_of(job), self._attempts.store.run)

    def _others_claim(self, job_id: str) -> Claim | None:
        if job_id in self.by_id:
            return self.by_id[job_id][0]
        record = self._records.get(job_id)
        is_out = record and record.token in self._attempts.open
        return self._claim_of(record.token) if record and is_out else None

    def _claim_of(self, token: int) -> Claim:
        order = self._attempts.open[token].order
        assert order.fingerprint
        return Claim(
            order.job,
            order.outputs,
            _definition(order.fingerprint),
            None,
            is_lost=order.reason == ORDER_LOST,
        )

    def _out_by_output(self) -> dict[str, int]:
        attempts = self._attempts.open.items()
        return {path: token for token, attempt in attempts for path in attempt.order.outputs}

    def _describe(self, claim: Claim) -> str:
        record = self._records.get(claim.id)
        attempt = self._attempts.open.get(record.token) if record else None
        if not (run := claim.run or (attempt and self._attempts.store.find_run(attempt.run))):
            return claim.id
        return f"{claim.id} of run {run.number}" + f" (`{run.command}`)" * bool(run.command)

    def _conflict(self, job_id: str, path: str, other: Claim) -> JobyardError:
        remedy = f"wait until the other has ended. `jobyard cancel '{other.id}'` stops it."
        if other.run and not other.run.is_durable:  # it has the say over its files until it ends
            remedy = f"wait until run {other.run.number} has ended, or stop that."
        return JobyardError(
            f"{job_id} and {self._describe(other)} would write {path} in different ways",
            f"Give them different outputs, or {remedy}",
        )


def _definition(work: Fingerprint) -> str:
    parts = work.code, _without_image(work.params), work.conditions_of_rule, sorted(work.inputs)
    return sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:20]


def _without_image(params: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in params.items() if name != IMAGE}


def _is_same(claim: Claim, outputs: Collection[str], definition: str) -> bool:
    agrees = definition == claim.definition or _UNKNOWN in (definition, claim.definition)
    return claim.is_lost or (agrees and set(outputs) == set(claim.outputs))


def is_alias(job_id: str) -> bool:
    return bool(re.search(r"@[0-9a-f]{6}$", job_id))


def _alias(job_id: str, outputs: Collection[str], definition: str) -> str:
    work = "\0".join(sorted(outputs)) or definition
    return f"{job_id}@{sha256(work.encode()).hexdigest()[:6]}"
