"""Carry out a run while another process holds the lease.

The run plans as ever, on a copy of the store, and its own scheduler follows its graph. But it
starts nothing: it sends each order to the controller, whose news moves its jobs.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Final

import msgspec
from msgspec import Raw, structs

from jobyard.control.claims import definition_of
from jobyard.control.controller import TICK, Controller
from jobyard.control.interventions import INTERRUPTED
from jobyard.control.options import Options, Reporter
from jobyard.control.planning import capacity_for, policy_of
from jobyard.control.queue.client import QueueClient, hello_from_here
from jobyard.formats import pickling
from jobyard.model import queue
from jobyard.model.errors import JobyardError
from jobyard.model.fingerprint import Fingerprint
from jobyard.model.job import LOCAL, Job, Rule
from jobyard.model.messages import Message
from jobyard.model.order import Parent
from jobyard.model.policy import Policy
from jobyard.model.queue import JobFinding, JobNews, News
from jobyard.model.records import IN_FLIGHT, JobRecord, RunKind, State
from jobyard.notify.notifier import Notifier
from jobyard.plan.graph import Graph
from jobyard.schedule.follower import FollowingScheduler
from jobyard.schedule.task import Task
from jobyard.store.lease import Lease
from jobyard.store.store import SHARED_TABLES, Store
from jobyard.system.process_id import this_user

_PATIENCE: Final = 5.0  # seconds to wait for the controller to greet the run, or to store its end
_UNDER_WAY: Final = "it was under way when the run began"
# What only the controller changes of a record.
_THE_CONTROLLERS: Final = (
    *("node", "native_id", "cause", "exit_status", "result", "previous", "seconds", "forced"),
    *("overrides", "failures", "forgiven", "checkpoint", "same_since", "by_user", "since", "usage"),
)


class CannotJoin(JobyardError):
    """The run needs the lease for itself, for the reason that this gives, if any."""


def obstacle_to_joining(rules: Iterable[Rule], graph: Graph, options: Options) -> str:
    """Name what a run uses that takes a controller of its own, if there is anything."""
    rules, sites = set(rules), options.sites.values()
    uses = {
        "--submit-all": options.submit_all,
        "a disk budget": options.minds_disk,
        "the cache": options.cache.location and any(rule.cache for rule in rules),
        "pipes": graph.pipelines,
        "groups": any(rule.group for rule in rules),
        "site options that differ by job": any(rule.site_options_vary for rule in rules),
        "buffers": any(rule.buffer for rule in rules),
        "POST scripts or retries of a DAG": any(rule.coverage for rule in rules),
        "a site that may not share this folder": not all(site.is_direct for site in sites),
    }
    return next((f"it uses {name}" for name, is_used in uses.items() if is_used), "")


class _StoreCopy(Store):
    """A joined run's copy of the store, whose changes go to the controller."""

    own_number = 0  # of its run, which the controller has chosen

    def new_run_number(self) -> int:
        return self.own_number


class JoinedController(Controller):
    scheduler: FollowingScheduler
    scheduler_type = FollowingScheduler

    def __init__(
        self,
        store: Store,
        client: QueueClient,
        options: Options,
        policy: Policy,
        reporter: Reporter,
        notifier: Notifier | None,
    ) -> None:
        store.delete_notices(range(store.last_key("outbox") + 1))  # the controller sends those
        store.commit()
        super().__init__(store, capacity_for(options), options, reporter, notifier)
        assert client.welcome
        self.was_cut_short, self.may_adopt = False, client.welcome.may_adopt
        self.admission = self
        self._client = client
        self._options = options
        self._policy = policy
        self._keys: dict[Rule, str] = {}
        self._described: dict[tuple[str, str, bytes], str] = {}  # keys, by name, site and policy
        self._definitions: dict[str, str] = {}  # of the jobs that the controller knows of
        self._findings: dict[str, JobFinding] = {}  # as the controller has them
        self._ordered: dict[str, Fingerprint] = {}
        self._running: dict[str, str] = {}  # the node of each that began before we ordered it
        self._ids: dict[int, str] = {}  # by row
        self._aliased: list[JobRecord] = []  # their records there lack even what is unchanged here
        self._progress = queue.RunProgress()
        self._news: list[News] = []
        self._serial = 0
        self._halt: queue.Halt | None = None

    @classmethod
    @contextlib.contextmanager
    def join(
        cls, options: Options, policy: Policy, reporter: Reporter, notifier: Notifier | None
    ) -> Iterator[JoinedController]:
        """Become a client of the controller that is running. Raises `CannotJoin` if none serves."""
        client, capacity = QueueClient(), capacity_for(options)
        client.open(
            structs.replace(
                hello_from_here(RunKind.JOINED),
                command=options.command,
                cores=capacity.cores,
                memory=capacity.memory,
                gpus=capacity.gpus,
                named=dict(capacity.named),
                needs_this_machine=options.on == LOCAL,
            )
        )
        try:
            _await_welcome(client)
        except BaseException:
            client.retract()
            raise
        with contextlib.closing(client), _StoreCopy.snapshot() as store:
            assert client.welcome and isinstance(store, _StoreCopy)
            store.own_number = client.welcome.run
            controller = cls(store, client, options, policy, reporter, notifier)
            with contextlib.closing(controller):
                yield controller

    # Planning

    def admit(self, jobs: Sequence[Job], graph: Graph) -> Mapping[str, str]:
        """Declare jobs to the controller, and bring their records up to date."""
        if obstacle := obstacle_to_joining((job.rule for job in jobs), graph, self._options):
            problem = f"the run has joined another, and has grown so that {obstacle}"
            raise JobyardError(problem, "Run it again when the other has ended.")
        requests: list[Message] = []
        declared = []
        for job in jobs:
            if job.rule not in self._keys:
                requests += self._describe(job.rule)
            if self._definitions.get(job.id) != (definition := definition_of(job)):
                self._definitions[job.id] = definition
                sources = tuple([path for path in job.inputs if path not in graph.producers])
                key = self._keys[job.rule]
                declared.append(queue.DeclaredJob(job.id, key, job.outputs, sources, definition))
        if requests:
            self._client.send(*requests)
        if declared:
            self._serial += 1
            self._client.send(queue.DeclaredJobs(declared, self._serial))
            for news in self._await_answer().jobs:
                self._take_record(news)
        return {job.id: _UNDER_WAY for job in jobs if job.id in self._running}

    def begun_since_admitted(self, jobs: Sequence[Job]) -> Mapping[str, str]:
        self._serial += 1
        tokens = {job.id: one.token if (one := self.records.get(job.id)) else 0 for job in jobs}
        self._client.send(queue.SeenJobs(tokens, self._serial))
        return dict.fromkeys(self._await_answer().begun, _UNDER_WAY)

    def _describe(self, rule: Rule) -> Iterator[queue.QueuedRule]:
        """Give a rule its key, and describe it unless the controller has its like.

        A name is not enough: the processes of one submit file may each have their own policy.
        """
        site, policy = rule.site or self._options.on, pickling.dumps(policy_of(rule, self._policy))
        if (kind := (rule.name, site, policy)) not in self._described:
            key = self._described[kind] = str(len(self._described))
            settings = self._options.sites.get(site)
            options = settings.table_for(rule.name) if settings else {}
            yield queue.QueuedRule(rule.name, site, options, pickled_policy=policy, key=key)
        self._keys[rule] = self._described[kind]

    def _await_answer(self) -> queue.QueueAnswer:
        while True:
            self._news += self._client.read_news()
            for index, news in enumerate(self._news):
                if type(news) is queue.QueueAnswer and news.serial == self._serial:
                    if news.problem:
                        raise JobyardError(news.problem, news.remedy)
                    del self._news[index]
                    return news
            self._client.ensure_controller()
            self.wakeups.wait(TICK)

    def _take_record(self, news: JobNews) -> None:
        """Take the controller's record of a job that is not yet planned."""
        record, theirs = self.records.get_or_add(news.id, news.record.rule), news.record
        if theirs.id != news.id:
            self.records.displace(record, ())
            self._aliased.append(record)
        self._copy(theirs, record, is_out=news.state in IN_FLIGHT)
        record.state = State.WAITING if news.state in IN_FLIGHT else news.state
        record.reason, record.intent = "" if news.state in IN_FLIGHT else news.reason, None
        record.attempts, record.in_series = theirs.attempts, theirs.in_series
        record.requested, record.memos = theirs.requested, theirs.memos
        if news.state in IN_FLIGHT:
            self._running[news.id] = theirs.node or ""

    @staticmethod
    def _copy(theirs: JobRecord, record: JobRecord, *, is_out: bool = False) -> None:
        for name in _THE_CONTROLLERS:
            setattr(record, name, getattr(theirs, name))
        record.token = theirs.token - is_out  # that of the last attempt known to have ended

    # The event loop

    def run_until(self, is_finished: Callable[[], bool], *, dispatches: bool = True) -> None:
        scheduler = self.scheduler
        while True:
            scheduler.tick(time.time())
            while self.wakeups.signals:
                self.interventions.apply_signal(self.wakeups.signals.pop(0))
            if execution := self.execution:
                execution.plan.inventory.look_again()
                execution.resume_checks()
            news, self._news = [*self._news, *self._client.read_news()], []
            for one in news:
                self._take_news(one)
                self._apply_instructions()
            scheduler.dispatch()
            self._apply_instructions()
            self.commit()
            self.source_hasher.report_progress()
            self.reporter.tick()
            if is_finished():
                return
            self._client.ensure_controller()
            self.wakeups.wait(TICK)

    def commit(self, *, durable: bool = False) -> bool:
        """Send the controller what has changed here."""
        store = self.store
        self._discard_spent()
        progress, self._progress = self._progress, queue.RunProgress()
        while self.execution and self._aliased:
            self.records.save(self._aliased.pop())
        for record in store.staged("jobs").values() if self.execution else ():
            found = self._finding(record) if record.id in self._definitions else None
            if found and found != self._findings.get(record.id):
                self._findings[record.id] = found
                progress.findings.append(found)
        for table in SHARED_TABLES:
            if rows := store.staged(table):
                progress.rows[table] = {k: Raw(msgspec.json.encode(v)) for k, v in rows.items()}
        progress.run = store.run if store.staged("runs") else None
        store.commit()
        if progress != queue.RunProgress():
            self._client.send(progress)
        if self.scheduler.halted:
            cancels = self.interventions.exit_status == INTERRUPTED
            if (halt := queue.Halt(cancels, self.interventions.is_killing)) != self._halt:
                self._client.send(halt)
                self._halt = halt
        self.notices.committed()
        return True

    def finish(self) -> None:
        super().finish()
        self._client.close()
        deadline = time.monotonic() + _PATIENCE
        with contextlib.suppress(JobyardError):  # it is done with us
            while self._client.is_queued and time.monotonic() < deadline:
                self._client.ensure_controller()
                time.sleep(0.02)

    def wind_down(self) -> None:
        self.commit()

    def start(self, task: Task, parents: tuple[Parent, ...] = ()) -> None:
        assert self.execution
        try:
            order = self.execution.orders.build_order(task, may_share=self._may_share(task))
        except (JobyardError, OSError) as error:
            self._could_not_start(task, error)
            return
        assert order.fingerprint
        self._ordered[order.job] = order.fingerprint
        declared = task.declared or task.resources
        self._progress.ready.append(
            queue.ReadyJob(
                task.record.token, order, declared, task.priority, task.rank, task.input_size or 0
            )
        )
        if (node := self._running.get(order.job)) is not None:
            self.scheduler.started(task, time.time(), node)

    def _may_share(self, task: Task) -> bool:
        """Whether a job might run in a pilot."""
        site, asked = self._options.sites.get(task.site), task.resources
        if not site or not site.most_pilots or asked.nodes > 1 or asked.components:
            return False
        return not site.for_rule(task.job.rule.name)[0].alone

    def _stop(self, task: Task) -> None:
        """Do nothing: only Ctrl-C stops a job here, and `commit` passes that on."""

    def _delete_temporary(self, path: str) -> bool:
        assert self.execution
        job = self.execution.plan.graph.producers[path]
        self._progress.spent[path] = job.id, self.records[job.id].token
        return True

    def _finding(self, record: JobRecord) -> JobFinding | None:
        state = State.WAITING if record.state in (*IN_FLIGHT, State.HELD) else record.state
        if state is State.CANCELLED:
            return None
        if len(self._ids) != len(self.records):
            self._ids = {one.row: one.id for one in self.records.values()}
        return JobFinding(
            record.id,
            record.token,
            state,
            record.reason if state is State.FAILED else "",
            record.result,
            record.forced,
            record.requested,
            record.memos,
            tuple([self._ids[row] for row in record.parents]),
        )

    # News

    def _take_news(self, news: News) -> None:
        execution = self.execution
        if type(news) is JobNews:
            self._follow(news)
        elif type(news) is queue.FileNews and execution:
            for path in news.written:
                self.store.save_written(path)
                execution.plan.inventory.finder.note_written(path)
            for state in news.changed:
                execution.plan.inventory.note_change(state)
        elif type(news) is queue.SiteFailed:
            raise JobyardError(news.problem, news.remedy)
        elif type(news) is queue.Halted:
            awaited = set(news.awaited)
            for task in [task for task in self.scheduler.in_flight if task.job.id not in awaited]:
                task.record.intent = None
                self.scheduler.returned(task)

    def _follow(self, news: JobNews) -> None:
        """Move a job as the controller has."""
        scheduler, state, theirs = self.scheduler, news.state, news.record
        record, task = self.records[news.id], scheduler.tasks.get(news.id)
        if state in IN_FLIGHT:
            if state is State.RUNNING and theirs.token > record.token:
                self._running[news.id] = theirs.node or ""
                if task and record.state is State.QUEUED:
                    scheduler.started(task, time.time(), theirs.node or "")
            return
        is_new = theirs.token > record.token  # an attempt has ended
        is_going = record.state in (*IN_FLIGHT, State.WAITING, State.DONE)
        if theirs.token < record.token or (not is_new and is_going and state in _GOING):
            return
        self._running.pop(news.id, None)
        if task and record.state is State.QUEUED and state is State.DONE:
            scheduler.started(task, time.time(), theirs.node or "")
        self._copy(theirs, record)
        result = theirs.result if state is State.DONE else None
        if result and self.execution:
            self.execution.note_result(task.job if task else None, result)
        if not task or record.state is State.DONE:
            return
        if news.setback:
            self.completion.setbacks[news.id] = news.setback
        ordered = self._ordered.pop(news.id, None) if task in scheduler.in_flight else None
        if result and ordered and not ordered.change_since(result.fingerprint):
            self.completion.successes += 1
            self.completion.setbacks.pop(news.id, None)
        elif state is State.DONE:  # by another's order, so it is checked again
            state, task.reason = State.WAITING, "" if result else task.reason
        scheduler.follow(task, state, news.reason, news.outcome)
        record.attempts = theirs.attempts
        if state is not State.WAITING and (found := self._finding(record)):
            self._findings[news.id] = found


_GOING: Final = (State.WAITING, State.DONE)


def _await_welcome(client: QueueClient) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not client.read_news() or not client.welcome:
        is_ours = client.find_controller() and Lease.holder_user() == this_user()
        if not is_ours or time.monotonic() > deadline:
            raise CannotJoin("")
        client.wake_controller()
        time.sleep(0.02)
    if client.welcome.obstacle:
        raise CannotJoin(client.welcome.obstacle)
