"""Run the jobs of `submit` and `Executor`, which are plain data and need no client to be there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Final

from msgspec import Struct

from jobyard.control.claims import Claim, Claims
from jobyard.control.orders import OrderBuilder
from jobyard.control.planning import Plan, make_plan
from jobyard.control.queue.calls import (
    Backlog,
    CallDetails,
    is_hold_wanted,
    is_reusable,
    news_of_call,
)
from jobyard.control.queue.connection import ClientConnection
from jobyard.control.queue.rules import ClientRule
from jobyard.control.tracker import AttemptTracker
from jobyard.formats.template import Details
from jobyard.model.errors import JobyardError, suggest
from jobyard.model.job import LOCAL, Job, Rule
from jobyard.model.messages import Stop
from jobyard.model.order import Order
from jobyard.model.queue import AddJobs, CallNews, CancelJobs, NewJob, QueueAnswer
from jobyard.model.records import FINAL, IN_FLIGHT, JobRecord, RunKind, State
from jobyard.plan.graph import Graph
from jobyard.schedule.task import Moved, Task
from jobyard.store.queue_files import stopped_jobs
from jobyard.system.hasher import Hasher, HashRequest
from jobyard.system.observe import exists

_NOTABLE: Final = (State.RUNNING, State.HELD)
_CANCELLED: Final = "cancelled by its client"
_SHOWN: Final = 10  # of a sweep's common parents, in each job's record
_NO_NAMES: Final = Details({}, {}, {}, {})  # a submitted job's files have no names


class _Follower(Struct, gc=False):
    """A client that wants an unfinished job, and any others that do."""

    client: ClientConnection
    next: _Follower | None = None


class DurableJobs:
    def __init__(self, attempts: AttemptTracker, claims: Claims, hasher: Hasher) -> None:
        self._attempts = attempts
        self._records = attempts.records
        self._scheduler = attempts.scheduler
        self._claims = claims
        self._hasher = hasher
        self._followers: dict[str, _Follower] = {}
        self._writing: dict[str, Claim] = {}
        self._parents = claims.parents
        self._children: defaultdict[int, list[Task]] = defaultdict(list)  # by the row they await
        self._awaiting_digests: dict[Task, HashRequest] = {}
        self._backlogs: defaultdict[Rule, Backlog] = defaultdict(Backlog)
        self._unwanted: set[Task] = set()  # to be cancelled if their worker gives them back
        self._stopped = stopped_jobs()

    @property
    def is_busy(self) -> bool:
        return bool(self._awaiting_digests) or any(one.calls for one in self._backlogs.values())

    def add(
        self, client: ClientConnection, request: AddJobs, rules: dict[str, ClientRule]
    ) -> set[ClientConnection]:
        """Take in jobs, or record that they are refused: their client may not be there to hear.

        Returns the clients from which it has taken some over.
        """
        run, relieved = client.run.number, set[ClientConnection]()
        known = self._records.get(request.jobs[0].id) if request.jobs else None
        answer, common = QueueAnswer(request.serial), list[JobRecord]()
        try:
            for name in {job.rule for job in request.jobs}:
                rules[name].check(self._scheduler)
            if client.hello.kind is not RunKind.SUBMIT:
                parents = self._named(request.jobs)
            elif known and known.run >= run:
                common, parents = self._stored_parents(request.jobs)
            else:
                common, parents = self._find_parents(request.jobs)
        except JobyardError as error:
            answer.problem, answer.remedy = error.problem, error.remedy
            for job in request.jobs:
                self._refuse(client, job, error.problem)
        else:
            for job, names in zip(request.jobs, parents, strict=True):
                if job.id in self._followers:
                    relieved.update(self._take_over(job.id))
                self._add(client, job, rules[job.rule], names, common)
            if common and not known:
                rows = tuple([parent.row for parent in common])
                self._records.change(self._records[request.jobs[0].id], common_parents=rows)
        if request.serial:
            client.tell(answer)
        return relieved

    def cancel(self, client: ClientConnection, request: CancelJobs) -> None:
        for job_id in request.ids:
            follower = self._followers.get(job_id)
            if not follower or self._records[job_id].run > client.run.number:
                continue
            if any(one is not client and not one.has_left for one in _clients(follower)):
                continue
            task = self._attempts.task_for(self._records[job_id])  # it may be in a backlog
            state = task.record.state
            worker = self._attempts.allocation_of(task) if task.site == LOCAL else None
            if request.only_waiting and state is State.QUEUED and worker:
                self._unwanted.add(task)  # only its worker knows whether it has started
                worker.inbox.add(Stop([task.record.token], only_waiting=True))
            elif not (request.only_waiting and state is State.RUNNING):
                self._scheduler.stop(task, State.CANCELLED, _CANCELLED, by_user=True)

    def check(self, task: Task, *, has_waited: bool = False) -> None:
        """Answer a `Check`, unless the job has to wait for others or for its inputs' digests."""
        job, scheduler = task.job, self._scheduler
        parents: list[JobRecord] = []
        for some in self._parents.get(task, ()):
            while some and some[-1].state is State.DONE:
                some.pop()
            parents = parents or some
        if not scheduler.wants_answer(task):
            return
        if task in self._unwanted:
            scheduler.stop(task, State.CANCELLED, _CANCELLED, by_user=True)
            return
        if parents and parents[-1].state in FINAL:
            reason = f"it comes after {parents[-1].id}, which is {parents[-1].state}"
            scheduler.stop(task, State.CANCELLED, reason, by_user=False)
            return
        if parents:
            self._children[parents[-1].row].append(task)
            self._records.change(task.record, reason=f"it comes after {parents[-1].id}")
            return
        if self._parents.pop(task, None) is not None:
            self._records.change(task.record, reason="")
        size = 0
        if job.inputs:
            inventory = self._plan.inventory
            try:
                inventory.look_again()
                with inventory.fresh_view([job]):
                    if not has_waited and (unread := inventory.unread_sources(job)):
                        self._awaiting_digests[task] = self._hasher.start(unread)
                        return
                    if missing := [path for path in job.inputs if not inventory.state_of(path)]:
                        raise JobyardError(f"its input {missing[0]} is missing")
                    size = inventory.input_size(job)
            except JobyardError as error:
                scheduler.refuse(task, error.problem)
                return
        scheduler.ready(task, lambda _: job.rule.resources, 0, size)

    def resume_checks(self) -> None:
        for task in [task for task, reading in self._awaiting_digests.items() if reading.is_over()]:
            del self._awaiting_digests[task]
            self.check(task, has_waited=True)

    def serve_backlogs(self) -> None:
        for rule, backlog in list(self._backlogs.items()):
            assert isinstance(rule, ClientRule)
            for record, details in backlog.take_due():
                if rule.client in _clients(self._followers.get(record.id)):  # it is still wanted
                    task = self._serve(Job(record.id, rule, details=details), record)
                    backlog.waiting.update([task] * (record.state is State.WAITING))
            if not backlog.calls and not backlog.waiting:
                del self._backlogs[rule]

    def build_order(self, task: Task, *, copies: bool) -> Order:
        if task.job.inputs or copies:
            self._plan.inventory.look_again()
            self._orders.backups.move_out_of_folders(task.job)
        order = self._orders.build_order(task, copies=copies)
        if isinstance(rule := task.job.rule, ClientRule) and rule.executable:
            task.job.details.complete(order, rule.executable, self._records, copies)
        return order

    def moved(self, move: Moved) -> list[ClientConnection]:
        """Pass a move on to the job's clients, and to the jobs that come after it.

        Returns the clients, if the job has ended.
        """
        record, state = move.task.record, move.state
        if state is not State.WAITING:
            self._stop_counting(move.task)
        if state in (State.QUEUED, State.WAITING):
            return []
        self._unwanted.discard(task := move.task)
        call = task.job.details if type(task.job.details) is CallDetails else None
        if call and state in FINAL and isinstance(rule := task.job.rule, ClientRule):
            assert rule.executable
            call.note_end(record, rule.executable)
        if call and state is record.state is State.HELD and not is_hold_wanted(record, task.policy):
            self._scheduler.reopen(task)
            self._scheduler.refuse(task, move.reason)
            return []
        for client in (clients := _clients(self._followers.get(record.id))):
            client.unfinished -= state in FINAL
            client.has_failures |= state in FINAL and state is not State.DONE
            if client.hello.kind is RunKind.EXECUTOR:
                client.tell(news_of_call(record, state, move.reason))
        if state not in FINAL:
            return []
        if clients:
            del self._followers[record.id]
            self._parents.pop(move.task, None)
            self._scheduler.drop(move.task)
            for path in move.task.job.inputs:
                self._claims.inputs[path] -= 1
            if claim := self._writing.pop(record.id, None):
                self._claims.remove(claim)
        for made in record.result.outputs if record.result and "_plan" in vars(self) else ():
            self._plan.inventory.note_change(made)  # so that its readers do not hash it again
        for child in self._children.pop(record.row, ()):
            self.check(child)
        return clients

    def _stop_counting(self, task: Task) -> None:
        if backlog := self._backlogs.get(task.job.rule):
            backlog.waiting.discard(task)

    def _take_over(self, job_id: str) -> list[ClientConnection]:
        """Drop the clients of a job that is not out, if all have left, and return them.

        It then runs with the resources and in the share of the client that adds it next.
        """
        clients = _clients(self._followers[job_id])
        if self._records[job_id].state in IN_FLIGHT or not all(one.has_left for one in clients):
            return []
        del self._followers[job_id]
        if task := self._scheduler.tasks.get(job_id):
            self._parents.pop(task, None)
            self._stop_counting(task)
            self._scheduler.drop(task)
        for client in clients:
            client.unfinished -= 1
        return clients

    def _add(
        self,
        client: ClientConnection,
        queued: NewJob,
        rule: ClientRule,
        parents: list[str],
        common: list[JobRecord],
    ) -> None:
        records, scheduler, run = self._records, self._scheduler, client.run.number
        record = records.get_or_add(queued.id, rule.name)
        is_over = record.state is State.DONE or (record.state in FINAL and record.run >= run)
        if record.state is State.DONE and record.run < run and rule.executable:
            is_over = is_reusable(record, rule.executable, [records[name] for name in parents])
        stopped = self._stopped.get(record.id)
        if stopped and (record.run >= run or client.files.number > stopped.last_client):
            stopped = None  # the store has not lost it, or the job is asked for anew
        if record.run < run or not record.planned:
            shown = [one.row for one in common[-_SHOWN:]]
            rows = tuple([records[name].row for name in parents] + shown)
            records.change(record, run=max(run, record.run), planned=True, parents=rows)
        if client.hello.kind is RunKind.EXECUTOR and (is_over or record.state in _NOTABLE):
            client.tell(news_of_call(record, record.state, record.reason))
        if is_over:
            client.has_failures |= record.state is not State.DONE
            return
        client.unfinished += 1
        is_shared = record.id in self._followers
        self._followers[record.id] = _Follower(client, self._followers.get(record.id))
        if is_shared:
            return
        if queued.outputs:
            self._writing[record.id] = Claim(record.id, queued.outputs, record.id, client.run)
            self._claims.add(self._writing[record.id])
            self._claims.note_due(record, queued.outputs)
            if record.state not in IN_FLIGHT:
                self._claims.fetch_result(record, queued.outputs)
        if rule.executable and not parents and not stopped and record.state is State.WAITING:
            self._backlogs[rule].calls.append((record, CallDetails.of(queued)))
            return
        details = _NO_NAMES if rule.executable is None else CallDetails.of(queued)
        job = Job(record.id, rule, queued.inputs, queued.outputs, queued.wildcards, details)
        task = self._serve(job, record)
        for path in job.inputs:
            self._claims.inputs[path] += 1
        if parents or common:
            self._parents[task] = [records[name] for name in parents], common
        if record.state in FINAL:
            scheduler.reopen(task)
        if stopped:
            scheduler.stop(task, stopped.state, stopped.reason, by_user=True)

    def _serve(self, job: Job, record: JobRecord) -> Task:
        assert isinstance(job.rule, ClientRule)
        task = job.rule.serve(job, record, self._scheduler)
        task.reason = "it was submitted"
        return task

    def _refuse(self, client: ClientConnection, job: NewJob, problem: str) -> None:
        record, client.has_failures = self._records.get_or_add(job.id, job.rule), True
        if record.state is State.WAITING and job.id not in self._followers:
            self._records.change(record, run=client.run.number, planned=False)
            self._scheduler.refuse(self._attempts.task_for(record), problem)
        if client.hello.kind is RunKind.EXECUTOR:
            client.tell(CallNews(job.id, State.FAILED, problem))

    def _named(self, jobs: Sequence[NewJob]) -> list[list[str]]:
        """Find the ids of the jobs that each is said to come after."""
        found: list[list[str]] = []
        earlier: set[str] = set()
        for job in jobs:
            found.append(parents := [])
            for name in job.after:
                is_id = name in earlier or name in self._records
                parents += [name] if is_id else self._jobs_of_rule(name)
            earlier.add(job.id)
        return found

    def _find_parents(self, jobs: Sequence[NewJob]) -> tuple[list[JobRecord], list[list[str]]]:
        """Find the jobs that all of a submission come after, and the ids of the others of each.

        One sweep after another would otherwise cost the product of their sizes.
        """
        first = jobs[0]
        shared = set(first.inputs).intersection(*(job.inputs for job in jobs))
        files = [(j.id, [p for p in j.inputs if p not in shared], j.outputs) for j in jobs]
        common, *own = self._claims.parents_by_files([(first.id, sorted(shared), ()), *files])
        common += self._named([first])[0]
        for job, parents in zip(jobs, own, strict=True):
            for path in () if common or parents else job.inputs:
                if not exists(path):
                    remedy = "Submit the job that makes it first, with --output or as --after."
                    raise JobyardError(f"the input {path} of {job.id} is missing", remedy)
        for name in {*common, *chain.from_iterable(own)} & self._records.keys():
            self._claims.note_due(self._records[name])
        return [self._records[name] for name in dict.fromkeys(common)], own

    def _jobs_of_rule(self, name: str) -> list[str]:
        records = self._records.values()
        if found := [record for record in records if record.rule == name]:
            return [one.id for one in [one for one in found if one.planned] or found]
        known = dict.fromkeys(record.rule for record in records)
        raise JobyardError(f"there is no job or rule '{name}' to come after", suggest(name, known))

    def _stored_parents(self, jobs: Sequence[NewJob]) -> tuple[list[JobRecord], list[list[str]]]:
        """The parents that an earlier controller found, when other runs may have been going on."""
        rows = [record.parents if (record := self._records.get(job.id)) else () for job in jobs]
        by_row, common = self._by_row, self._records[jobs[0].id].common_parents
        own = [[by_row[row].id for row in some if row in by_row] for some in rows]
        return [by_row[row] for row in common if row in by_row], own

    @cached_property
    def _by_row(self) -> dict[int, JobRecord]:
        return {record.row: record for record in self._records.values()}

    @cached_property
    def _plan(self) -> Plan:
        """A plan of no jobs, to which every input is a source."""
        graph = Graph([], {}, set())
        return make_plan(graph, self._attempts, may_adopt=False, hasher=self._hasher)

    @cached_property
    def _orders(self) -> OrderBuilder:
        return OrderBuilder(self._plan, self._attempts)


def _clients(follower: _Follower | None) -> list[ClientConnection]:
    clients = []
    while follower:
        clients.append(follower.client)
        follower = follower.next
    return clients
