"""Run the jobs of runs that have joined, by the orders that they write.

A job that is also in the graph of the controller's own run is left to that, until it halts.
"""

from __future__ import annotations

from collections.abc import Mapping

from msgspec import structs

from jobyard.control.claims import Claim, Claims
from jobyard.control.clean_up import delete_temporary
from jobyard.control.orders import note_estimates
from jobyard.control.queue.connection import ClientConnection
from jobyard.control.queue.rules import ClientRule
from jobyard.control.tracker import AttemptTracker
from jobyard.model.errors import JobyardError
from jobyard.model.files import is_url
from jobyard.model.fingerprint import Fingerprint
from jobyard.model.job import Job
from jobyard.model.order import Order
from jobyard.model.queue import (
    DeclaredJobs,
    Halt,
    Halted,
    JobFinding,
    JobNews,
    QueueAnswer,
    ReadyJob,
    RunProgress,
    SeenJobs,
    SiteFailed,
)
from jobyard.model.records import FINAL, IN_FLIGHT, Attempt, JobRecord, State
from jobyard.schedule.task import Moved, Task
from jobyard.system.observe import is_unchanged


class _Wanted(Claim, eq=False, gc=False, kw_only=True):
    client: ClientConnection
    name: str  # the client's id for it
    rule: ClientRule
    ready: ReadyJob | None = None


class JoinedJobs:
    def __init__(self, attempts: AttemptTracker, claims: Claims) -> None:
        self._attempts = attempts
        self._records = attempts.records
        self._scheduler = attempts.scheduler
        self._claims = claims
        self._wanted: dict[ClientConnection, dict[str, _Wanted]] = {}  # by the client's ids
        # The temporary files that some runs are done with: the job and token that made each.
        self._spent: dict[str, tuple[_Wanted, int]] = {}
        self._spent_by: dict[str, set[ClientConnection]] = {}
        self._to_review: set[str] = set()  # of those
        self._kept: dict[str, str] = {}  # what our own run is done with, to its job

    # Requests

    def declare(
        self, client: ClientConnection, request: DeclaredJobs, rules: Mapping[str, ClientRule]
    ) -> None:
        run, wanted = client.run.number, self._wanted.setdefault(client, {})
        try:
            for name in {job.rule for job in request.jobs}:
                rules[name].check(self._scheduler)
            ids = self._claims.ids_for(request.jobs, run)
        except JobyardError as error:
            client.tell(QueueAnswer(request.serial, error.problem, error.remedy))
            return
        known = []
        for job, job_id in zip(request.jobs, ids, strict=True):
            if one := wanted.get(job.id):  # it was provisional
                one.definition, one.rule = job.definition, rules[job.rule]
                continue
            wanted[job.id] = _Wanted(
                job_id,
                job.outputs,
                job.definition,
                client.run,
                client=client,
                name=job.id,
                rule=rules[job.rule],
            )
            self._claims.add(wanted[job.id])
            is_new = job_id not in self._records
            record = self._records.get_or_add(job_id, rules[job.rule].name)
            if not is_new or job_id != job.id:
                known.append(news := JobNews(job.id, record.state, record.reason, record))
                if record.run >= run:  # it may have moved while no controller could say so
                    client.tell(news)
            # An earlier run's failure is not this one's, which `_take_finding` sees to.
            latest = record.run if record.state in FINAL else max(record.run, run)
            self._records.change(record, planned=True, run=latest)
        client.tell(QueueAnswer(request.serial, jobs=known))

    def tell_begun(self, client: ClientConnection, request: SeenJobs) -> None:
        wanted = self._wanted.get(client, {})
        begun = [
            name
            for name, token in request.tokens.items()
            if name in wanted and self._records[wanted[name].id].token > token
        ]
        client.tell(QueueAnswer(request.serial, begun=begun))

    def take_progress(self, client: ClientConnection, progress: RunProgress) -> None:
        wanted = self._wanted.get(client, {})
        for finding in progress.findings:
            if one := wanted.get(finding.id):
                self._take_finding(one, finding, wanted)
        for ready in progress.ready:
            one = wanted.get(ready.order.job)
            if one and not client.is_halted:
                one.ready, one.is_pending = ready, True
                self._review(one.id)
        for path, (name, token) in progress.spent.items():
            if name in wanted:
                self._spent[path] = wanted[name], token
                self._spent_by.setdefault(path, set()).add(client)
                self._to_review.add(path)

    def halt(self, client: ClientConnection, request: Halt) -> list[Task]:
        """Start no more of a run's jobs. Returns those that are being stopped for it."""
        client.is_halted, awaited, stopped = True, [], []
        for one in self._wanted.get(client, {}).values():
            if not one.is_pending:
                continue
            one.ready, one.is_pending = None, False
            self._review(one.id)
            self._pass_on(one)
        by_others = self._claims.awaited()
        for task in list(self._scheduler.in_flight):
            ours = [one for one in self._wants(task.job.id) if one.client is client]
            is_shared = task.job.id in by_others or (task.is_own and not self._scheduler.halted)
            if ours and request.cancels and not is_shared and task.record.run <= client.run.number:
                self._scheduler.stop(task, State.CANCELLED, "interrupted", by_user=True)
                stopped.append(task)
            if ours and not (request.cancels and is_shared):
                awaited.append(ours[0].name)
        client.tell(Halted(awaited))
        return stopped

    def stop_runs(self, tasks: list[Task], error: JobyardError) -> list[Task]:
        """Stop the runs that have ordered these jobs. Returns the jobs that are of no run."""
        others = [task for task in tasks if not _is_joined(task)]
        for client in {task.job.details.client for task in tasks if _is_joined(task)}:
            client.tell(SiteFailed(error.problem, error.remedy))
            self.halt(client, Halt())
        return others

    def forget(self, client: ClientConnection) -> None:
        """Drop a run that has ended or died. Those of its jobs that are out go on."""
        for one in self._wanted.pop(client, {}).values():
            self._claims.remove(one)
            if one.id in self._scheduler.tasks:
                self._review(one.id)
            self._pass_on(one)
        self._to_review.update(self._spent, self._kept)

    # The scheduler's instructions

    def check(self, task: Task) -> None:
        """Answer a `Check`, unless no run has sent an order yet."""
        one = self._with_order(task.record)
        if one and one.ready and self._scheduler.wants_answer(task):
            ready, asked = one.ready, one.ready.order.resources
            self._records.change(task.record, asks=asked)
            task.job.details, task.priority, task.rank = one, ready.priority, ready.rank
            self._scheduler.ready(
                task, lambda n: ready.declared if n == 1 else asked, 0, ready.input_size
            )

    def work_of(self, task: Task) -> Fingerprint | None:
        """What the job's next attempt is made from, once a run has ordered it."""
        one = (
            task.job.details if task in self._scheduler.in_flight else self._with_order(task.record)
        )
        return one.ready.order.fingerprint if one and one.ready else None

    def build_order(self, task: Task) -> Order:
        one: _Wanted = task.job.details
        assert one.ready
        sent, record = one.ready.order, task.record
        if sent.conditions.checkpoint_folder and sent.fingerprint:
            saved = sent.conditions.checkpoint_folder, sent.fingerprint
            self._records.change(record, checkpoint=saved)
        if sent.on_exit.record_file != record.record_file:
            self._records.change(record, record_file=sent.on_exit.record_file)
        gpus = task.gpus or (() if sent.conditions.gpus is not None else None)
        order = structs.replace(
            sent,
            token=self._records.new_token(),
            job=record.id,
            number=record.attempts,
            executable=structs.replace(sent.executable),
            resources=task.resources,
            conditions=structs.replace(sent.conditions, gpus=gpus, needs=task.needs),
        )
        if task.estimates:
            note_estimates(order, task)
        return order

    def moved(self, move: Moved, setback: Attempt | None) -> None:
        """Pass a move on to the runs that want the job."""
        record = move.task.record
        if move.state is State.QUEUED:
            return
        if (
            move.task.client and move.state in FINAL
        ):  # a submitted job may have been the last reader
            self._to_review.update(
                path for path in move.task.job.inputs if path in self._kept or path in self._spent
            )
        for one in self._wants(record.id):
            if move.state in (State.HELD, State.FAILED, State.CANCELLED):
                one.ready = None
            one.client.tell(
                JobNews(one.name, move.state, move.reason, record, move.outcome, setback)
            )
        if move.state not in IN_FLIGHT and (self._wants(record.id) or _is_joined(move.task)):
            self._review(record.id)

    # The controller's own run

    def take_over_from_own_run(self) -> None:
        """Go on with the jobs that the controller's own run has in common with others."""
        for wanted in self._wanted.values():
            for one in wanted.values():
                if one.is_pending:
                    self._review(one.id)

    def keeps(self, path: str, job_id: str) -> bool:
        """Whether a client may still read a temporary file that our own run is done with."""
        if is_kept := self._is_needed(path, job_id):
            self._kept[path] = job_id
        return is_kept

    def delete_spent(self) -> None:
        """Delete the temporary files that every run is done with."""
        paths, self._to_review = self._to_review, set()
        for path in paths:
            one, token = self._spent.get(path, (None, 0))
            job_id = one.id if one else self._kept[path]
            if self._is_needed(path, job_id):
                continue
            for table in self._spent, self._spent_by, self._kept:
                table.pop(path, None)
            record = self._records[job_id]
            made = record.result.outputs if record.result and record.result.token == token else ()
            state = next((one for one in made if one.path == path), None)
            if self._claims.own_job(job_id):
                self._scheduler.dependencies.sweep([path])
            elif state and path not in record.requested and (is_url(path) or is_unchanged(state)):
                delete_temporary(path, self._attempts.store, self._attempts.notice)

    def _is_needed(self, path: str, job_id: str) -> bool:
        done = self._spent_by.get(path, ())
        is_wanted = any(one.client not in done for one in self._wants(job_id))
        return is_wanted or self._claims.inputs[path] > 0

    def _take_finding(self, one: _Wanted, found: JobFinding, wanted: Mapping[str, _Wanted]) -> None:
        records, scheduler, run = self._records, self._scheduler, one.client.run.number
        record, task = records[one.id], scheduler.tasks.get(one.id)
        rows = tuple([records[wanted[name].id].row for name in found.parents if name in wanted])
        records.change(record, parents=rows)
        one.is_pending = found.state is State.WAITING and not one.client.is_halted
        if record.state in IN_FLIGHT or record.token > found.token:
            self._review(one.id)
            return
        self._claims.fetch_result(record, one.outputs)
        requested = tuple(
            {*record.requested, *found.requested} if self._is_shared(one) else found.requested
        )
        records.change(record, forced=found.forced, memos=found.memos or {}, requested=requested)
        if found.result and found.result != record.result:
            records.change(record, result=found.result)
        is_ours = task is not None and task.is_own and not scheduler.halted
        is_stale = record.state in FINAL and record.run < run
        if found.state is State.DONE:
            if record.state is not State.DONE and not is_ours and not self._with_order(record):
                scheduler.mark_done(self._attempts.task_for(record))
        elif is_stale and not (is_ours and record.state is State.DONE):
            scheduler.reopen(self._attempts.task_for(record))
        records.change(record, run=max(run, record.run))
        if one.id != one.name:
            self._claims.note_due(record, one.outputs)
        if found.state is State.FAILED and record.state is State.WAITING and not is_ours:
            scheduler.refuse(self._attempts.task_for(record), found.reason)
        self._review(one.id)

    def _review(self, job_id: str) -> None:
        """Bring the scheduler into line with what the joined runs want of a job."""
        scheduler, record = self._scheduler, self._records[job_id]
        task, ordered = scheduler.tasks.get(job_id), self._with_order(record)
        wanted = ordered or next((one for one in self._wants(job_id) if one.is_pending), None)
        is_ours = task and task.is_own and record.state is not State.DONE
        if is_ours and (not scheduler.halted or record.state in IN_FLIGHT):
            return
        if record.state in IN_FLIGHT:
            if wanted and task and task.is_orphan:
                self._serve(wanted, record)
            elif task and _is_joined(task) and not self._wants(job_id):
                scheduler.drop(task)  # as when a controller dies, the next run sees to its end
        elif not wanted or (record.state is State.DONE and not ordered):
            if task and _is_joined(task):
                scheduler.drop(task)
        else:
            if not (task and task.job.rule is wanted.rule and task.client):
                task = self._serve(wanted, record)
            elif task.ticket or task in scheduler.sleeping:
                if task.job.details is not ordered:
                    scheduler.sleeping.discard(task)
                    scheduler.recall(task)
            elif task.checking and ordered:
                task.checking = False
                scheduler.advance(task)
            if record.state is State.DONE:
                scheduler.reopen(task)

    def _pass_on(self, one: _Wanted) -> None:
        """Have an unfinished job that a run has given up count as another's that still wants it."""
        record, run = self._records[one.id], one.client.run
        if record.state in FINAL or record.run != run.number:
            return
        others = [w.client.run.number for w in self._wants(one.id) if not w.client.is_halted]
        if others or self._claims.own_job(one.id):
            self._records.change(record, run=max(others, default=0))
        elif not run.is_workflow and record.state is State.WAITING:  # the run was refused
            self._records.change(record, planned=False)

    def _serve(self, one: _Wanted, record: JobRecord) -> Task:
        job = Job(record.id, one.rule, outputs=one.outputs, details=one)
        return one.rule.serve(job, record, self._scheduler)

    def _with_order(self, record: JobRecord) -> _Wanted | None:
        """A run that has ordered the job's next attempt."""
        wants = () if record.state in IN_FLIGHT else self._wants(record.id)
        return next((one for one in wants if one.ready and record.token <= one.ready.token), None)

    def _wants(self, job_id: str) -> list[_Wanted]:
        return [one for one in self._claims.by_id.get(job_id, ()) if type(one) is _Wanted]

    def _is_shared(self, one: _Wanted) -> bool:
        return len(self._wants(one.id)) > 1 or bool(self._claims.own_job(one.id))


def _is_joined(task: Task) -> bool:
    return bool(task.client) and type(task.job.details) is _Wanted
