"""Say in words why a job will run, or what it waits for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from msgspec import Struct

from jobyard.control.planning import Plan, foreseen_resources
from jobyard.control.tracker import AttemptTracker
from jobyard.model.errors import abridge
from jobyard.model.job import LOCAL, Job
from jobyard.model.provenance import without_secret_change
from jobyard.model.question import Question
from jobyard.model.records import FINAL, IN_FLIGHT, JobRecord, State
from jobyard.queries.amounts import Amounts, BriefAttempt
from jobyard.queries.view import RecordWithoutResult, StateView
from jobyard.queries.waits import TROUBLE, Waits
from jobyard.schedule.periodic import moment
from jobyard.system.observe import measure


class Explanation(Struct):
    id: str
    state: State
    will_run: bool
    reason: str  # why it must run, or that it need not
    waits_for: list[str]  # ids of jobs
    wait: str  # what is happening to it now
    question: Question | None = None  # what a run would stop to ask about it
    resources: dict[str, str] = {}  # by name, an amount and where it comes from


def explain_stored(view: StateView, records: list[JobRecord]) -> list[Explanation]:
    """Explain jobs from their records alone, as those must be that are in no workflow."""
    waits = Waits(view.runs, view.open_attempts().values(), view.allocations(), view.unjudged)
    rows = {row for record in records for row in record.parents}
    parents = {one.row: one for one in view.store.read_keys("jobs", RecordWithoutResult, rows)}
    found = []
    for record in records:
        run, is_done = view.runs.of(record.run), record.state is State.DONE
        reason = f"run {run.number} (`{run.command}`) asked for it" if run else "it was asked for"
        blockers = [parents[row] for row in record.parents if row in parents]
        blockers = [one for one in blockers if one.state is not State.DONE and not is_done]
        wait = "" if is_done else waits.describe(record, [f"{b.id} ({b.state})" for b in blockers])
        will_run = not is_done and not (record.state in FINAL and run and run.is_durable)
        ids, reason = [one.id for one in blockers], "it is done; " * is_done + reason
        found.append(Explanation(record.id, record.state, will_run, reason, ids, wait))
    return found


class Explainer:
    def __init__(self, view: StateView, plan: Plan, tracker: AttemptTracker | None = None) -> None:
        """`tracker` is the one that the plan was made with, if that is not the view's."""
        self._view = view
        self._plan = plan
        self._attempts = tracker or view.tracker
        self._standby = plan.assessment.on_standby(plan.graph, plan.inventory)
        under_way = self._attempts.open.values()
        self._waits = Waits(view.runs, under_way, view.allocations(), view.unjudged)
        self._held_up: dict[object, list[Job]] = {}  # by group or pipeline
        self._briefs: dict[int, BriefAttempt] = {}  # by token

    def explain_all(self, jobs: list[Job], peers: Iterable[JobRecord] = ()) -> list[Explanation]:
        """Explain jobs with their resources. `peers` are their rules' records, if ours are few."""
        records = self._attempts.records
        amounts = Amounts(self._view, self._plan, records, peers or records.values())
        known = [records[job.id] for job in jobs if job.id in records]
        results = (
            one.result for one in (*known, *self._plan.assessor.others.taken.values()) if one
        )
        tokens = {one.token for one in (*known, *results) if one}
        briefs = self._view.store.read_keys("attempts", BriefAttempt, tokens)
        self._briefs = {one.order.token: one for one in briefs}
        found = list(map(self._explain, jobs))
        for job, one in zip(jobs, found, strict=True):
            one.resources = amounts.describe(job, self._briefs)
        return found

    def _explain(self, job: Job) -> Explanation:
        pending, record = self._plan.assessment.pending, self._attempts.records.get(job.id)
        if question := self._plan.questions.open.get(job):
            wait = "a run stops to ask; give it --keep or --remake"
            return Explanation(job.id, State.WAITING, False, question.detail, [], wait, question)
        if reason := self._standby.get(job):
            return Explanation(job.id, State.DONE, False, reason, [], "")
        if job not in pending:
            return Explanation(job.id, State.DONE, False, self._up_to_date(job, record), [], "")
        blockers = self._blockers(job)
        state = record.state if record and record.state is not State.DONE else State.WAITING
        reason = self._plan.assessment.reason(job)
        wait = self._wait(job, record, blockers)
        return Explanation(job.id, state, True, reason, [one.id for one in blockers], wait)

    def _blockers(self, job: Job) -> list[Job]:
        """Its own unfinished parents; or what holds up the jobs that it is handed out with."""
        pending, run = self._plan.assessment.pending, self._view.run
        pipeline = self._plan.graph.pipelines.get(job, ())
        if own := [
            parent for parent in job.awaited if parent in pending and parent not in pipeline
        ]:
            return own
        is_grouped = job.rule.group and run and (job.rule.site or run.on) != LOCAL
        group = job.rule.group_of(job) if is_grouped else None
        if (key := (group, pipeline)) not in self._held_up:
            mates = () if group is None else self._groups[group]
            self._held_up[key] = self._hold_up([*pipeline, *mates])
        return [one for one in self._held_up[key] if one is not job]

    def _hold_up(self, jobs: Iterable[Job]) -> list[Job]:
        """What jobs that start together wait for: those of them in trouble, or else parents."""
        pending, records = self._plan.assessment.pending, self._attempts.records
        together = dict.fromkeys(jobs)
        stuck = [job for job in together if job.id in records and records[job.id].state in TROUBLE]
        outside = (p for job in together for p in job.awaited if p in pending and p not in together)
        return stuck or list(dict.fromkeys(outside))

    @cached_property
    def _groups(self) -> dict[str, list[Job]]:
        found = defaultdict(list)
        for job in self._plan.assessment.pending:
            if job.rule.group:
                found[job.rule.group_of(job)].append(job)
        return found

    def _up_to_date(self, job: Job, record: JobRecord | None) -> str:
        text = "it is up to date"
        if other := self._plan.assessor.others.taken.get(job):
            record = JobRecord(0, job.id, job.rule.name, result=other.result)
        if absent := [path for path in job.outputs if path in self._plan.inventory.absent]:
            kind = "temporary" if self._plan.graph.temporary.issuperset(absent) else "output"
            text += f"; its {kind} {abridge(absent)} was deleted, and nothing needs it"
        if record and record.result and record.result.kept:
            text += "; it was kept with --keep"
        if not record or not record.result or not record.result.token:
            return text + "; its outputs were adopted, not made"
        if attempt := self._briefs.get(record.result.token):
            if origin := attempt.origin:
                text += (
                    f"; its outputs are from the cache, made by {origin.user} in {origin.project}"
                )
            elif attempt.started:
                reason = without_secret_change(attempt.order.reason)
                because = f", because {reason}" if reason else ""
                text += f"; it last ran at {moment(attempt.started)}{because}".replace(
                    "it has never run", "it had never run"
                )
        return text

    def _wait(self, job: Job, record: JobRecord | None, blockers: list[Job]) -> str:
        if record and record.state in IN_FLIGHT:
            return self._waits.flight(record, ended=self._attempts.has_receipt(record.token))
        wait = self._waits.obstacle(record, list(map(self._with_state, blockers)))
        if job.rule.buffer and not blockers and (not record or record.state is not State.HELD):
            return self._admission(job, record, wait)
        return wait or self._lack(job)

    def _admission(self, job: Job, record: JobRecord | None, wait: str) -> str:
        from jobyard.buffers.pool_admin import describe_admission

        if record and record.undelivered:
            return f"{wait or self._lack(job)}; only its stage-out is left"
        size = self._plan.inventory.input_size(job)
        answer = describe_admission(job, foreseen_resources(self._plan, job), size)
        if not wait and record and record.reason.startswith("exceeds a limit"):
            return record.reason  # the run knows the job's account
        if not wait and answer.endswith(("staged in", "node")):
            return f"{answer}; {self._lack(job)}"
        return f"{wait}; {answer}" if wait else answer

    def _lack(self, job: Job) -> str:
        record = self._attempts.records[job.id]
        return self._waits.lack(record, self._disk_used if record.turn else None)

    def _with_state(self, job: Job) -> str:
        record = self._attempts.records.get(job.id)
        known = record and record.state is not State.DONE
        return f"{job.id} ({record.state if record and known else State.WAITING})"

    @cached_property
    def _disk_used(self) -> int:
        return sum([(measure(path) or (0,))[0] for path in self._plan.graph.temporary])
