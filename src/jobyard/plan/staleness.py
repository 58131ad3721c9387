"""Decide which jobs must run, and why. Looks at files and changes none."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Final

from msgspec import Struct, structs

from jobyard.model.errors import abridge
from jobyard.model.files import DIRECTORY, FileState
from jobyard.model.fingerprint import is_stand_in
from jobyard.model.job import Job
from jobyard.model.outcome import Cause
from jobyard.model.question import Topic
from jobyard.model.records import IN_FLIGHT, JobRecord, OtherResult, Result, State
from jobyard.plan.finalizers import is_accepted, is_blocked, why_repeated
from jobyard.plan.graph import Graph, mark_of
from jobyard.plan.inventory import Inventory, never_seen
from jobyard.plan.lost_sources import LostSources
from jobyard.plan.pipes import pipes_of
from jobyard.plan.questions import Questions
from jobyard.plan.renumbering import moved_results
from jobyard.plan.results import OtherResults
from jobyard.plan.touch import take_as_done
from jobyard.system.fresh import View
from jobyard.system.observe import exists, measure, observe

FORCED: Final = "it was forced"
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
                        name = f"the temporary {path}" if path in graph.temporary else path
                        found[maker] = f"it reruns if {job.id} does, to make {name}"
        return found


def awaited_by(job: Job) -> str:
    return abridge(parent.id for parent in job.awaited)


class Assessor:
    def __init__(
        self,
        graph: Graph,
        records: Mapping[str, JobRecord],
        others: OtherResults,
        inventory: Inventory,
        questions: Questions,
        *,
        given: Mapping[str, str],
        find_begun: Callable[[Sequence[Job]], Mapping[str, str]],
        may_adopt: bool,
        touch: bool = False,
    ) -> None:
        """`given` holds reasons that are known already, by id, and `find_begun` gives those of jobs
        that were started while their files were looked at. `may_adopt` is false where a crash may
        have lost the record that an output is partial."""
        self._graph = graph
        self._records = records
        self._inventory = inventory
        self._questions = questions
        self._given = given
        self._find_begun = find_begun
        self._may_adopt = may_adopt
        self._touch = touch
        self.found = Assessment()
        self.others = others
        self.lost_sources = LostSources(graph, others, inventory, questions)
        self._has_others = others.exist()
        self._changed: set[Job] = set()  # whose fingerprints differ from those of their results
        # Links that a parent may yet change back, each with the reason to rerun if it does not.
        self._changed_links: dict[Job, list[tuple[FileState, str]]] = {}
        self._unrecorded: dict[Job, None] = {}  # whose outputs can be adopted
        self._dormant: set[Job] = set()  # those of them whose outputs, all temporary, are absent
        self._times: dict[str, int] = {}  # of their outputs
        self._moved: dict[str, dict[str, OtherResult | None]] = {}  # by the first of the peers

    def assess(self, jobs: Iterable[Job]) -> list[Job]:
        """Find which of these jobs must run, and return them all.

        Each comes after its parents, or these were in an earlier call.
        """
        found, given, records = self.found, self._given, self._records
        assessed = []
        for job in jobs:
            assessed.append(job)
            record = records.get(job.id)
            result = record.result if record else None
            if (not result.is_of(job.outputs) if result else records) and job.outputs:
                record = self._record_for_outputs(job, record)
            elif job.rule.peers:
                record = self._record_among_peers(job, record)
            if given and job.id in given:
                reason: str | None = given[job.id]
            elif record and record.forced and not self._touch:
                reason = record.forced
            elif job.provisional:
                reason = self._check_provisional(job, record.result if record else None)
            elif self._touch:
                reason = take_as_done(job, record, self._graph, self._inventory, found.pending)
            elif job.rule.has_verdicts:
                reason = self._check_with_verdict(job, record)
            elif record and record.result:
                reason = self._check(job, record.result)
            elif job.rule.coverage and is_accepted(job, records, found.pending):
                reason = self._check_accepted(job, record) or None
            else:
                reason = self._check_unrecorded(job, record)
            if reason is not None:
                found.pending[job] = reason
        if self._dormant or (self._inventory.absent and found.pending):
            self._revive(assessed)
        if begun := self._find_begun(assessed):
            self._distrust(assessed, begun)
        self._questions.withdraw(found.pending)
        if self._has_others:
            self.lost_sources.ask_about_unmakeable(assessed, found.pending, self._will_differ)
        if not self._questions.open:  # reading all outputs takes long, and the run is to stop
            self._adopt()
        self._dormant.clear()
        return assessed

    def check_again(self, job: Job, result: Result) -> str:
        """Why a job must run, now that its parents are done. This may raise a question."""
        fingerprint = self._inventory.fingerprint(job)
        change = self._inventory.change_since(job, fingerprint, result)
        if change and (loss := self.lost_sources.loss(job, fingerprint, result.fingerprint)):
            return self.lost_sources.ask_to_replace(job, result, fingerprint, loss)
        return change or self._check_links(job)

    def _check_links(self, job: Job) -> str:
        """Judge the changed outputs that are links, now that what they lead to has been made."""
        for old, problem in self._changed_links.pop(job, ()):
            if not (new := observe(old.path, old, View())):
                return f"output {old.path} is missing"
            if new.digest != old.digest:
                if problem:
                    return problem
                self.found.edited.append(old.path)
            self._inventory.made[old.path] = new
        return ""

    def _check(self, job: Job, result: Result) -> str | None:
        pending, inventory = self.found.pending, self._inventory
        waits = bool(pending) and any(parent in pending for parent in job.parents)
        if self._unrecorded and any(parent in self._unrecorded for parent in job.parents):
            self._adopt()  # what they hold is not known until then
        fingerprint = inventory.fingerprint(job, pending if waits else ())
        if fingerprint != result.fingerprint:
            if job in self._graph.folders and not waits:
                old = inventory.with_folders_as_read(job, result.fingerprint)
                if old is not result.fingerprint:
                    result = inventory.unsaved[job] = structs.replace(result, fingerprint=old)
            if change := inventory.change_since(job, fingerprint, result):
                loss = self.lost_sources.loss(job, fingerprint, result.fingerprint)
                if not loss or self._check_outputs(job, result):
                    self._changed.add(job)
                    return change
                reason = self.lost_sources.ask_to_replace(job, result, fingerprint, loss)
                return reason or (MAYBE if waits else None)
            if (whole := result.fingerprint.completed_from(fingerprint)) != result.fingerprint:
                result = inventory.unsaved[job] = structs.replace(result, fingerprint=whole)
        if job.rule.coverage and (repeated := why_repeated(job, result.token, self._records)):
            return repeated
        if job.rule.rivals and (rival := self.others.later_rival(job, result.token)):
            return f"{rival} has run in its place since"
        for path in job.rule.traces:
            if not exists(path, inventory.view):
                return f"output {path} is missing"
        reason = self._check_outputs(job, result)
        if not reason and fingerprint.programs != result.fingerprint.programs:
            reason = self._questions.ask_about_programs(job, result, fingerprint)
        return reason or (MAYBE if waits else None)

    def _check_accepted(self, job: Job, record: JobRecord | None) -> str:
        """Say how a job has changed since the failure that a finalizer has accepted."""
        if not record or not record.failed_as or is_blocked(job, self._records):
            return ""
        new = self._inventory.fingerprint(job)
        return new.change_since(structs.replace(record.failed_as, after=new.after))

    def _check_outputs(self, job: Job, result: Result) -> str:
        recorded, made, view = result.outputs, self._inventory.made, self._inventory.view
        seen = None  # the last that was looked at, which is not read again
        if len(recorded) == len(job.outputs):  # the usual case: every stamp still holds
            for path, known in zip(job.outputs, recorded):  # noqa: B905
                if known.path != path or (seen := observe(path, known, view)) is not known:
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
            state = seen if seen and seen.path == path else self._inventory.find(path, old)
            if state is None:
                if path in result.cleaned and path not in self._wanted:
                    self._graph.cleaned.add(path)
                elif path not in self._graph.temporary and not self._is_spared(job):
                    return f"output {path} is missing"
                self._inventory.absent.add(path)
                state = old
            elif state.digest != old.digest:
                problem = self._check_changed_output(job, old, state)
                if os.path.islink(path) and any(one in self.found.pending for one in job.parents):
                    self._changed_links.setdefault(job, []).append((old, problem))
                elif problem:
                    return problem
                elif not is_stand_in(path):
                    self.found.edited.append(path)
            made[path] = state
            states.append(state if state.digest == old.digest else old)  # an edit is never ours
        if (outputs := tuple(states)) != result.outputs:
            self._inventory.unsaved[job] = structs.replace(result, outputs=outputs)
        return ""

    def _check_changed_output(self, job: Job, old: FileState, new: FileState) -> str:
        """Say why a changed output makes its job stale, if it does.

        A person's edit is left alone. Anything else that changed an output makes it stale.
        """
        for other in self.others.of_path(new.path):
            if any(s.path == new.path and s.digest == new.digest for s in other.result.outputs):
                return f"output {new.path} was last made by {other.job}"
        if new.inode == old.inode and new.mtime <= old.mtime:
            return f"output {new.path} is not as it was written, as happens after a power cut"
        own = self._records.get(job.id)
        if own and own.state is not State.DONE and not self._may_adopt:
            return f"output {new.path} changed during a run that was cut short"
        return ""

    def _check_unrecorded(self, job: Job, record: JobRecord | None) -> str | None:
        if record and record.node is not None:
            if record.cause is Cause.SUCCESS:
                return (
                    "its last attempt did not count, since what it read changed or was not finished"
                )
            ending = record.cause.replace("_", " ") if record.cause else ""
            return f"its last attempt did not succeed{f' ({ending})' * bool(ending)}"
        if not job.outputs:
            return NEVER_RUN
        pending, first = self.found.pending, job.outputs[0]
        if job.parents and any(pending.get(parent) for parent in job.parents):
            return NEVER_RUN
        if first not in self._graph.temporary and not exists(first, self._inventory.view):
            return NEVER_RUN
        if record and not self._may_adopt:
            return "the last run was cut short before it had recorded this job"
        if any(parent in pending for parent in job.parents):
            return NEVER_RUN
        return self._consider_adoption(job)

    def _check_with_verdict(self, job: Job, record: JobRecord | None) -> str | None:
        """Say why a job that another runner also knows must run.

        Jobyard's own record counts first. The other runner speaks for what it has done.
        """
        rule, result = job.rule, record.result if record else None
        if result:
            edited = len(self.found.edited)
            reason = self._check(job, result)
            differs = reason or len(self.found.edited) > edited
            is_remade = differs and (rule.defers or _was_remade(result)) and rule.has_made(job)
            if not (is_remade or (rule.defers and self._may_adopt)):
                return reason
            if is_remade:
                del self.found.edited[edited:]
            if verdict := rule.verdict(job):
                return verdict
            if not is_remade and not (reason and rule.leaves_to_runner):
                return reason
        elif record and (
            not self._may_adopt or (record.node is not None and not rule.has_made(job))
        ):
            return self._check_unrecorded(job, record)
        elif verdict := rule.verdict(job) or (
            "" if rule.is_vouched_for(job) else self._ask_to_adopt(job)
        ):
            return verdict
        outputs = tuple(self._inventory.find(p, None) or never_seen(p, 0) for p in job.outputs)
        self._inventory.accept(job, outputs, 0)
        self._inventory.absent.update(state.path for state in outputs if not state.ctime)
        if _has_outputs(job) and job not in self._questions.open:
            self.found.adopted.append(job)
        return MAYBE if any(parent in self.found.pending for parent in job.parents) else None

    def _check_provisional(self, job: Job, result: Result | None) -> str | None:
        """Say why a provisional job must run.

        Where a deciding file has gone, it stays provisional with no parent to wait for.
        """
        if not any(parent in self.found.pending for parent in job.parents) and self._is_spared(job):
            if result:
                return self._check_outputs(job, result) or None
            view = self._inventory.view
            self._inventory.absent.update(p for p in job.outputs if not exists(p, view))
            return None
        return MAYBE if result else NEVER_RUN

    @cached_property
    def _wanted(self) -> set[str]:
        """The outputs that are made again although they were cleaned away.

        Those are the targets, what a job such as `all` only gathers, and output folders within
        an input, whose digest needs their files.
        """
        graph = self._graph
        inputs = {one for folders in graph.folders.values() for one in folders.values()}
        read = (path for one in inputs for path in one.outputs.values())
        folders = (path for path in read if mark_of(graph.producers[path], path) & DIRECTORY)
        gathered = (graph.outputs_read_by(job) for job in graph.jobs if not job.outputs)
        return graph.targets().union(folders, *gathered) - graph.temporary

    def _is_spared(self, job: Job) -> bool:
        """Whether the other runner would leave a deleted output unmade, since nothing needs it."""
        return job.rule.has_verdicts and not job.rule.verdict(job)

    def _consider_adoption(self, job: Job) -> str | None:
        times = {
            path: self._times.get(path) or self._inventory.size_and_time(path)[1]
            for path in job.inputs
        }
        newest = max(times.values(), default=0)
        absent = []
        for path in job.outputs:
            if not (measured := measure(path, self._inventory.view)):
                if path not in self._graph.temporary:
                    return NEVER_RUN
                absent.append(path)
            elif measured[1] < newest:
                newer = max(times, key=times.__getitem__)
                return f"{NEVER_RUN}, and output {path} is older than input {newer}"
            self._times[path] = measured[1] if measured else newest or 1
        if len(absent) == len(job.outputs):
            self._dormant.add(job)
        elif reason := self._ask_to_adopt(job):
            return reason
        self._inventory.absent.update(absent)
        self._unrecorded[job] = None
        return None

    def _ask_to_adopt(self, job: Job) -> str:
        detail = f"{abridge(job.real_outputs)} has no record"
        return self._questions.ask(job, Topic.NO_RECORD, detail)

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
                        kind = "temporary output" if path in self._graph.temporary else "output"
                        needed = f"{job.id} needs its {kind} {path}, which was deleted"
                        if path in pipes_of(producer):
                            needed = f"{job.id} reads its pipe"
                        pending[producer] = NEVER_RUN if producer in self._unrecorded else needed
            else:
                vouched.update(job.parents)
        self._follow_parents(jobs)

    def _distrust(self, jobs: Sequence[Job], reasons: Mapping[str, str]) -> None:
        """Take back what was found of jobs whose outputs were being written."""
        found = self.found
        begun = {job: reasons[job.id] for job in jobs if job.id in reasons}
        found.pending.update(begun)
        written = {path for job in begun for path in job.outputs}
        found.edited = [path for path in found.edited if path not in written]
        found.adopted = [job for job in found.adopted if job not in begun]
        self._follow_parents(jobs)

    def _follow_parents(self, jobs: Sequence[Job]) -> None:
        """Have the jobs wait whose parents have turned out to run."""
        pending = self.found.pending
        for job in jobs:
            if job not in pending and any(parent in pending for parent in job.parents):
                pending[job] = NEVER_RUN if job in self._unrecorded else MAYBE

    def _adopt(self) -> None:
        adopted = (job for job in self._unrecorded if job not in self.found.pending)
        self._inventory.hash_ahead(adopted, adopts=True)
        for job in self._unrecorded:
            if job in self.found.pending:
                continue
            outputs = tuple(
                self._inventory.find(path, None) or never_seen(path, self._times[path])
                for path in job.outputs
            )
            self._inventory.accept(job, outputs, 0)
            if job not in self._dormant and job not in self._questions.open:
                self.found.adopted.append(job)
        self._unrecorded.clear()

    def _record_for_outputs(self, job: Job, record: JobRecord | None) -> JobRecord | None:
        """The job's record as it will be with the result of its present outputs, if there is one.

        So renaming a rule or going back to a configuration reruns nothing, and hides no change.
        """
        if record and record.state in IN_FLIGHT:
            return record
        other = self.others.of_job(job)
        has_failed = record and not record.result and record.node is not None
        if other and has_failed and not self._is_intact(job, other.result):
            other = None
        if not other and not (record and record.result):
            return record
        return self._take(job, record, other)

    def _record_among_peers(self, job: Job, record: JobRecord | None) -> JobRecord | None:
        """The job's record as it will be with the result that its work had under another number."""
        peers = job.rule.peers
        if (moved := self._moved.get(peers[0].id)) is None:
            moved = self._moved[peers[0].id] = moved_results(peers, self._records)
        return self._take(job, record, moved.pop(job.id)) if job.id in moved else record

    def _take(self, job: Job, record: JobRecord | None, other: OtherResult | None) -> JobRecord:
        self.others.taken[job] = other
        if other:
            self._inventory.unsaved[job] = other.result
        record = record or JobRecord(0, job.id, job.rule.name)
        return structs.replace(record, result=other.result if other else None, node=None)

    def _is_intact(self, job: Job, result: Result) -> bool:
        return result.is_of(job.outputs) and all(
            found.digest == old.digest
            if (found := self._inventory.find(old.path, old))
            else old.path in self._graph.temporary
            for old in result.outputs
        )

    def _will_differ(self, job: Job) -> bool:
        """Whether it, or a job before it, reruns for a change, and not only to restore a file."""
        stack, seen = [job], {job}
        while stack and stack[-1] not in self._changed:
            parents = {one for one in stack.pop().parents if one in self.found.pending} - seen
            seen |= parents
            stack += parents
        return bool(stack)


def _has_outputs(job: Job) -> bool:
    return bool(job.outputs) and all(map(os.path.exists, job.outputs))


def _was_remade(result: Result) -> bool:
    """Whether some output is newer than the record of it."""
    return any((measure(old.path) or (0, 0))[1] > old.mtime for old in result.outputs)
