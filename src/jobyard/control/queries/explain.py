"""Say in words why a job will run, or what it waits for."""

from __future__ import annotations

import time
from typing import Final

from msgspec import Struct

from jobyard.control.planning import Plan, foreseen_resources, input_size
from jobyard.control.queries.view import View
from jobyard.model.errors import abridge, count
from jobyard.model.job import LOCAL, Job
from jobyard.model.records import IN_FLIGHT, Allocation, Attempt, JobRecord, Run, State
from jobyard.model.resources import describe_amount
from jobyard.model.units import format_duration, format_size
from jobyard.schedule.periodic import moment
from jobyard.worker.observe import measure

_STUCK: Final = (State.HELD, State.FAILED, State.CANCELLED)


class Explanation(Struct):
    id: str
    state: State
    will_run: bool
    reason: str  # why it must run, or that it need not
    waits_for: list[str]  # ids of jobs
    wait: str  # what is happening to it now


def describe_flight(
    record: JobRecord, attempt: Attempt, allocation: Allocation, *, ended: bool
) -> str:
    if attempt.started:
        elapsed = format_duration(max(0, time.time() - attempt.started))
        text = f"attempt {record.attempts} has been running on {attempt.node} for {elapsed}"
    elif not allocation.direct:
        text = "it is next in line at its worker"
    else:
        text = f"it is queued on {allocation.site} as {allocation.native_id or 'a new job'}"
    if ended:
        text = f"attempt {record.attempts} has ended on {attempt.node}"
    stopping = f"it is being stopped ({record.reason})" if record.intent else record.reason
    if attempt.order.staging:
        from jobyard.control.buffers.pools import describe_progress

        stopping = describe_progress(attempt.order.staging) or stopping
    return "; ".join(filter(None, (text, stopping, allocation.reason)))


def describe_wait(record: JobRecord | None, blockers: list[str], live_run: Run | None) -> str:
    """What the store alone can tell. Nothing if the job lacks only resources or its turn."""
    if record and record.state is State.HELD:
        return f"it is held ({record.reason}); `jobyard release` lets it go"
    if record and record.state in (State.FAILED, State.CANCELLED):
        ended = "failed" if record.state is State.FAILED else "was cancelled"
        return f"it {ended} ({record.reason}); the next run starts it again"
    if blockers:
        return f"it waits for {abridge(blockers, 5)}"
    if not live_run or not record or not record.planned:
        return "it waits for `jobyard run`"
    if record.state is State.DONE:
        return "it waits for the next `jobyard run`"
    if live_run.note:
        return f"nothing new starts, because {live_run.note}"
    if record.not_before > time.time() or record.reason.startswith("it may not start"):
        return record.reason
    return ""


class Explainer:
    def __init__(self, view: View, plan: Plan) -> None:
        self._view = view
        self._plan = plan
        self._books = view.books
        self._standby = plan.assessment.on_standby(plan.graph, plan.inventory)

    def explain(self, job: Job) -> Explanation:
        pending, record = self._plan.assessment.pending, self._books.records.get(job.id)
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
        pending, records = self._plan.assessment.pending, self._books.records
        band = self._plan.graph.pipelines.get(job, (job,))
        own = [parent for parent in job.awaited if parent in pending and parent not in band]
        run = self._view.run
        if not own and job.rule.group and run and (job.rule.site or run.on) != LOCAL:
            name = job.rule.group_of(job)
            band += tuple(j for j in pending if j.rule.group and j.rule.group_of(j) == name)
        others = dict.fromkeys(one for one in band if one is not job)
        stuck = [j for j in others if j.id in records and records[j.id].state in _STUCK]
        outside = (p for one in others for p in one.awaited if p in pending and p not in band)
        return own or stuck or list(dict.fromkeys(outside))

    def _up_to_date(self, job: Job, record: JobRecord | None) -> str:
        text = "it is up to date"
        if absent := [path for path in job.outputs if path in self._plan.inventory.absent]:
            text += f"; its temporary {abridge(absent)} was deleted, and nothing needs it"
        if not record or not record.result or not record.result.token:
            return text + "; its outputs were adopted, not made"
        for attempt in self._view.attempts(job.id):
            if attempt.order.token == record.result.token and attempt.started:
                because = f", because {attempt.order.reason}" if attempt.order.reason else ""
                text += f"; it last ran at {moment(attempt.started)}{because}".replace(
                    "it has never run", "it had never run"
                )
        return text

    def _wait(self, job: Job, record: JobRecord | None, blockers: list[Job]) -> str:
        if record and record.state in IN_FLIGHT:
            return self._in_flight(record)
        run = self._view.run if self._view.controller else None
        wait = describe_wait(record, list(map(self._with_state, blockers)), run)
        if job.rule.buffer and not blockers and (not record or record.state is not State.HELD):
            return self._admission(job, record, wait)
        return wait or self._lack(job)

    def _admission(self, job: Job, record: JobRecord | None, wait: str) -> str:
        from jobyard.control.buffers.pools import describe_admission

        if record and record.undelivered:
            return f"{wait or self._lack(job)}; only its stage-out is left"
        size = input_size(self._plan.inventory, job)
        answer = describe_admission(job, foreseen_resources(self._plan, job), size)
        if not wait and record and record.reason.startswith("exceeds a limit"):
            return record.reason  # the run knows the job's account
        if not wait and answer.endswith(("staged in", "node")):
            return f"{answer}; {self._lack(job)}"
        return f"{wait}; {answer}" if wait else answer

    def _lack(self, job: Job) -> str:
        run = self._view.run
        assert run
        return run.site_notes.get(job.rule.site or run.on) or self._shortage(job, run)

    def _in_flight(self, record: JobRecord) -> str:
        attempt = self._books.open[record.token]
        allocation = self._books.links[attempt.allocation].allocation
        ended = self._books.settlement.has_receipt(record.token)
        return describe_flight(record, attempt, allocation, ended=ended)

    def _with_state(self, job: Job) -> str:
        record = self._books.records.get(job.id)
        known = record and record.state is not State.DONE
        return f"{job.id} ({record.state if record and known else State.WAITING})"

    def _shortage(self, job: Job, run: Run) -> str:
        scheduler, capacity = self._books.scheduler, run.capacity
        for name, amount in scheduler.capacity.demand(
            job.rule.site or run.on, foreseen_resources(self._plan, job)
        ):
            holders = [task for task in scheduler.in_flight if name in dict(task.demand)]
            used = sum(dict(task.demand)[name] for task in holders)
            if used + amount > capacity.get(name, 0):
                return (
                    f"it waits for resources: it needs {describe_amount(name, amount)}, and of the "
                    f"run's {describe_amount(name, capacity.get(name, 0))} too much is taken by "
                    f"{abridge(task.job.id for task in holders)}"
                )
        if run.disk is not None and self._books.records[job.id].turn:
            return self._lack_of_room(run.disk)
        if (job.rule.site or run.on) != LOCAL:
            return f"it waits for a pilot or a place on {job.rule.site or run.on}{self._pilots()}"
        return "it waits its turn: the free resources are kept for a job that comes before it"

    def _lack_of_room(self, budget: int) -> str:
        used = sum([(measure(path) or (0,))[0] for path in self._plan.graph.temporary])
        running = abridge(task.job.id for task in self._books.scheduler.in_flight)
        return (
            f"it waits for disk space: temporary files take {format_size(used)} of the budget of "
            f"{format_size(budget)}, and the rest is kept for jobs that come before it"
            f"{f', such as {running}' * bool(running)}"
        )

    def _pilots(self) -> str:
        pilots = [link for link in self._books.links.values() if not link.allocation.direct]
        pilots = [link for link in pilots if link.allocation.site != LOCAL]
        queued = [link.allocation for link in pilots if not link.offer]
        reasons = abridge(dict.fromkeys(one.reason for one in queued if one.reason))
        if not pilots:
            return ""
        running = count(len(pilots) - len(queued), "pilot")
        return f"; {running} running and {len(queued)} queued{f' ({reasons})' * bool(reasons)}"
