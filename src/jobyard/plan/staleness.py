"""Decide which jobs must run, and why. Looks at files and changes none."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Final

from msgspec import Struct

from jobyard.model.errors import abridge
from jobyard.model.files import FileState
from jobyard.model.job import Job
from jobyard.model.outcome import Cause
from jobyard.model.records import JobRecord, Result, State
from jobyard.plan.graph import Graph
from jobyard.plan.inventory import Inventory, never_seen
from jobyard.plan.pipes import pipes_of
from jobyard.plan.touch import take_as_done
from jobyard.plan.wards import is_absolved, why_repeated
from jobyard.worker.observe import exists, measure, observe

NEVER_RUN: Final = "it has never run"
MAYBE: Final = ""  # in place of a reason: it reruns only if a job that it needs has a new result


class Assessment(Struct):
    pending: dict[Job, str] = {}  # the jobs that may run, each with its reason
    adopted: list[Job] = []
    edited: list[str] = []  # outputs that someone has changed since they were made

    def reason(self, job: Job) -> str:
        if job.provisional:
            return f"its inputs are not known until {awaited_by(job)} is done"
        if reason := self.pending[job]:
            return reason
        parent = next(parent for parent in job.parents if parent in self.pending)
        return f"it reruns if {parent.id} has a new result"

    def on_standby(self, graph: Graph, inventory: Inventory) -> dict[Job, str]:
        """Up-to-date jobs that a run brings back, should a reader of their deleted output rerun."""
        found: dict[Job, str] = {}
        for job in reversed(graph.jobs) if inventory.absent else ():
            if job in self.pending or job in found:
                for maker, path in inventory.absent_producers(job).items():
                    if maker not in self.pending:
                        found[maker] = f"it reruns if {job.id} does, to make the temporary {path}"
        return found


def awaited_by(job: Job) -> str:
    return abridge(parent.id for parent in job.awaited)


class Assessor:
    def __init__(
        self,
        graph: Graph,
        records: Mapping[str, JobRecord],
        inventory: Inventory,
        *,
        given: Mapping[str, str],
        may_adopt: bool,
        touch: bool = False,
    ) -> None:
        """`given` holds reasons that are known already, by id. `may_adopt` is false where a crash
        may have lost the record that an output is partial."""
        self._graph = graph
        self._records = records
        self._inventory = inventory
        self._given = given
        self._may_adopt = may_adopt
        self._touch = touch
        self.found = Assessment()
        self._unrecorded: dict[Job, None] = {}  # whose outputs can be adopted
        self._dormant: set[Job] = set()  # those of them whose outputs, all temporary, are absent
        self._times: dict[str, int] = {}  # of their outputs

    def assess(self, jobs: Iterable[Job]) -> list[Job]:
        """`jobs` come after their parents, or these were in an earlier call. Returns them."""
        found, given, records = self.found, self._given, self._records
        assessed = []
        for job in jobs:
            assessed.append(job)
            record = records.get(job.id)
            if given and job.id in given:
                reason: str | None = given[job.id]
            elif job.provisional:
                reason = self._check_provisional(job, record.result if record else None)
            elif self._touch:
                reason = take_as_done(job, record, self._graph, self._inventory, found.pending)
            elif job.rule.has_verdicts:
                reason = self._check_with_verdict(job, record)
            elif record and record.result:
                reason = self._check(job, record.result)
            elif job.rule.ward and is_absolved(job, records, found.pending):
                reason = None
            else:
                reason = self._check_unrecorded(job, record)
            if reason is not None:
                found.pending[job] = reason
        if self._dormant or (self._inventory.absent and found.pending):
            self._revive(assessed)
        self._adopt()
        self._dormant.clear()
        return assessed

    def _check(self, job: Job, result: Result) -> str | None:
        pending, inventory = self.found.pending, self._inventory
        waits = bool(pending) and any(parent in pending for parent in job.parents)
        if self._unrecorded and any(parent in self._unrecorded for parent in job.parents):
            self._adopt()  # what they hold is not known until then
        fingerprint = inventory.fingerprint(job, pending if waits else ())
        if fingerprint != result.fingerprint and (
            change := fingerprint.change_since(result.fingerprint)
        ):
            return change
        if job.rule.ward and (repeated := why_repeated(job, result.token, self._records)):
            return repeated
        for path in job.rule.traces:
            if not os.access(path, os.F_OK):
                return f"output {path} is missing"
        return self._check_outputs(job, result) or (MAYBE if waits else None)

    def _check_outputs(self, job: Job, result: Result) -> str:
        recorded, made = result.outputs, self._inventory.made
        if len(recorded) == len(job.outputs):  # the usual case: every stamp still holds
            for path, known in zip(job.outputs, recorded):  # noqa: B905
                if known.path != path or observe(path, known) is not known:
                    break
                made[path] = known
            else:
                return ""
        states = []
        for index, path in enumerate(job.outputs):
            old = recorded[index] if index < len(recorded) else None
            if old is None or old.path != path:
                old = next((state for state in recorded if state.path == path), None)
                if old is None:
                    return f"output {path} is new"
            state = self._inventory.find(path, old)
            if state is None:
                if path not in self._graph.temporary and not self._is_spared(job):
                    return f"output {path} is missing"
                self._inventory.absent.add(path)
                state = old
            elif state.digest != old.digest and (problem := self._replacement(job, old, state)):
                return problem
            made[path] = state
            states.append(state if state.digest == old.digest else old)  # an edit is never ours
        if (outputs := tuple(states)) != result.outputs:
            self._inventory.unsaved[job] = Result(result.fingerprint, outputs, result.token)
        return ""

    def _replacement(self, job: Job, old: FileState, new: FileState) -> str:
        """A person's edit is left alone. Anything else that changed an output makes it stale."""
        for record, state in self._other_outputs.get(new.path, ()):
            if state.digest == new.digest:
                return f"output {new.path} was last made by {record.id}"
        if new.inode == old.inode and new.mtime <= old.mtime:
            return f"output {new.path} is not as it was written, as happens after a power cut"
        own = self._records.get(job.id)
        if own and own.state is not State.DONE and not self._may_adopt:
            return f"output {new.path} changed during a run that was cut short"
        self.found.edited.append(new.path)
        return ""

    def _check_unrecorded(self, job: Job, record: JobRecord | None) -> str | None:
        if record and record.node is not None:
            if record.cause is Cause.SUCCESS:
                return "its last attempt ran beside or after a job that did not succeed"
            ending = record.cause.replace("_", " ") if record.cause else ""
            return f"its last attempt did not succeed{f' ({ending})' * bool(ending)}"
        if not job.outputs:
            return NEVER_RUN
        if self._records and (inherited := self._result_under_other_name(job)):
            self._inventory.unsaved[job] = inherited
            return self._check(job, inherited)
        pending, first = self.found.pending, job.outputs[0]
        if job.parents and any(pending.get(parent) for parent in job.parents):
            return NEVER_RUN
        if first not in self._graph.temporary and not exists(first):
            return NEVER_RUN
        if record and not self._may_adopt:
            return "the last run was cut short before it had recorded this job"
        if any(parent in pending for parent in job.parents):
            return NEVER_RUN
        return self._consider_adoption(job)

    def _check_with_verdict(self, job: Job, record: JobRecord | None) -> str | None:
        """Jobyard's own record counts first. The other runner speaks for what it has done."""
        rule, result = job.rule, record.result if record else None
        if not result and job.outputs and (result := self._result_under_other_name(job)):
            self._inventory.unsaved[job] = result
        if result:
            reason = self._check(job, result)
            if not self._may_adopt or not (rule.defers or (reason and _was_remade(result))):
                return reason
            if (verdict := rule.verdict(job)) or not reason:
                return verdict or reason
        elif record and (
            not self._may_adopt or (record.node is not None and not _has_outputs(job))
        ):
            return self._check_unrecorded(job, record)
        elif verdict := rule.verdict(job):
            return verdict
        outputs = tuple(observe(path) or never_seen(path, 0) for path in job.outputs)
        self._inventory.accept(job, outputs, 0)
        self._inventory.absent.update(state.path for state in outputs if not state.ctime)
        if _has_outputs(job):
            self.found.adopted.append(job)
        return MAYBE if any(parent in self.found.pending for parent in job.parents) else None

    def _check_provisional(self, job: Job, result: Result | None) -> str | None:
        """It stays provisional with no parent to wait for where a deciding file has gone."""
        if not any(parent in self.found.pending for parent in job.parents) and self._is_spared(job):
            if result:
                return self._check_outputs(job, result) or None
            self._inventory.absent.update(path for path in job.outputs if not measure(path))
            return None
        return MAYBE if result else NEVER_RUN

    def _is_spared(self, job: Job) -> bool:
        """The other runner would not make a deleted output again, since nothing needs it."""
        return job.rule.has_verdicts and not job.rule.verdict(job)

    def _consider_adoption(self, job: Job) -> str | None:
        times = {
            path: self._times.get(path) or self._inventory.size_and_time(path)[1]
            for path in job.inputs
        }
        newest = max(times.values(), default=0)
        absent = []
        for path in job.outputs:
            if not (measured := measure(path)):
                if path not in self._graph.temporary:
                    return NEVER_RUN
                absent.append(path)
            elif measured[1] < newest:
                newer = max(times, key=times.__getitem__)
                return f"{NEVER_RUN}, and output {path} is older than input {newer}"
            self._times[path] = measured[1] if measured else newest or 1
        if len(absent) == len(job.outputs):
            self._dormant.add(job)
        self._inventory.absent.update(absent)
        self._unrecorded[job] = None
        return None

    def _revive(self, jobs: Sequence[Job]) -> None:
        """Bring back the makers of deleted temporary files that are needed again."""
        pending = self.found.pending
        vouched: set[Job] = set()  # dormant jobs whose work shows in the outputs of a reader
        for job in reversed(jobs):
            if job in self._dormant and job not in vouched:
                pending[job] = NEVER_RUN
            if pending.get(job):
                for producer, path in self._inventory.absent_producers(job).items():
                    if not pending.get(producer):
                        needed = f"{job.id} needs its temporary output {path}, which was deleted"
                        if path in pipes_of(producer):
                            needed = f"{job.id} reads its pipe"
                        pending[producer] = NEVER_RUN if producer in self._unrecorded else needed
            else:
                vouched.update(job.parents)
        for job in jobs:
            if job not in pending and any(parent in pending for parent in job.parents):
                pending[job] = NEVER_RUN if job in self._unrecorded else MAYBE

    def _adopt(self) -> None:
        for job in self._unrecorded:
            if job in self.found.pending:
                continue
            outputs = tuple(
                observe(path) or never_seen(path, self._times[path]) for path in job.outputs
            )
            self._inventory.accept(job, outputs, 0)
            if job not in self._dormant:
                self.found.adopted.append(job)
        self._unrecorded.clear()

    def _result_under_other_name(self, job: Job) -> Result | None:
        """So that renaming a rule reruns nothing, and hides no change to it either."""
        others = self._other_outputs.get(job.outputs[0], ())
        results = [record.result for record, _ in others if record.result]
        return max(results, key=lambda result: result.token, default=None)

    @cached_property
    def _other_outputs(self) -> Mapping[str, Collection[tuple[JobRecord, FileState]]]:
        """What the jobs outside this graph have made."""
        ours = {job.id for job in self._graph.jobs}
        outputs: dict[str, list[tuple[JobRecord, FileState]]] = {}
        for record in self._records.values():
            if record.result and record.id not in ours:
                for state in record.result.outputs:
                    outputs.setdefault(state.path, []).append((record, state))
        return outputs


def _has_outputs(job: Job) -> bool:
    return bool(job.outputs) and all(map(os.path.exists, job.outputs))


def _was_remade(result: Result) -> bool:
    """Some output is newer than the record of it."""
    return any((measure(old.path) or (0, 0))[1] > old.mtime for old in result.outputs)
