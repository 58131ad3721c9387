"""Serve the queue's clients: read their requests, run their jobs, and send them the news."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from functools import cached_property
from typing import Final

from msgspec import structs

from jobyard.control.claims import Claims
from jobyard.control.completion import Completion
from jobyard.control.queue.connection import ENVIRONMENT, ClientConnection
from jobyard.control.queue.durable_jobs import DurableJobs
from jobyard.control.queue.joined_jobs import JoinedJobs
from jobyard.control.queue.readers import WaitingReaders
from jobyard.control.queue.rules import ClientRule
from jobyard.control.tracker import AttemptTracker
from jobyard.model import queue
from jobyard.model.errors import JobyardError
from jobyard.model.job import LOCAL
from jobyard.model.layout import QUEUE
from jobyard.model.order import Order
from jobyard.model.queue import ClientHello, ClientRequest
from jobyard.model.records import FINAL, JobRecord, Run, RunKind, Source
from jobyard.schedule.capacity import Capacity
from jobyard.schedule.task import Moved, Task
from jobyard.sites.open_sites import OpenSites
from jobyard.store.queue_files import ClientFiles
from jobyard.system import fresh, machine
from jobyard.system.files import remove_quietly
from jobyard.system.hasher import Hasher
from jobyard.system.mailbox import Reader
from jobyard.system.process_id import ProcessId, this_user

_LOOK_AGAIN: Final = 1.0  # seconds between looks for clients that have died


class QueueServer:
    def __init__(
        self,
        attempts: AttemptTracker,
        claims: Claims,
        completion: Completion,
        sites: OpenSites,
        hasher: Hasher,
        *,
        may_adopt: bool,
    ) -> None:
        self.joined = JoinedJobs(attempts, claims)
        self.durable = DurableJobs(attempts, claims, hasher)
        self.readers = WaitingReaders(attempts, claims)
        self._may_adopt = may_adopt
        self._attempts = attempts
        self._store = attempts.store
        self._scheduler = attempts.scheduler
        self._claims = claims
        self._completion = completion
        self._sites = sites
        self._seen: set[int] = set()  # by number, with other users' and those that were declined
        self._clients: dict[ClientConnection, dict[str, ClientRule]] = {}
        self._connected: dict[ClientConnection, None] = {}  # those that have not left
        self._leaving: dict[ClientConnection, None] = {}  # with no job left, until that is stored
        self._waiting: list[ClientConnection] = []  # runs that need the lease for themselves
        self._deferred: dict[int, Run] = {}  # by client: those that have an unreachable site
        self._shares: dict[str, int] = {}  # how many clients each has
        self._widest = 0  # the most cores that a submitted job has been promised here
        self._next_look = 0.0
        attempts.scheduler.sizing.remember(attempts.records.values())

    # What the controller asks

    @property
    def has_work(self) -> bool:
        """Whether more will happen for a client without a person's help."""
        has_runs = any(client.is_run for client in self._connected)
        is_busy = bool(self._deferred) or self.durable.is_busy
        return has_runs or is_busy or self._scheduler.has_work_for_clients

    @property
    def has_clients(self) -> bool:
        """Whether some client is there, and may yet add jobs."""
        return bool(self._connected)

    @property
    def is_asked_to_leave(self) -> bool:
        """Whether a run is waiting for the lease."""
        return any(client.is_alive(server_is_steady=True) for client in self._waiting)

    def forget_waiting_runs(self) -> None:
        """Delete the requests of dead runs. A successor would take those of other hosts as live."""
        while self._waiting:
            self._waiting.pop().files.delete()

    def has_unread(self, numbers: list[int]) -> bool:
        """Whether a client has asked for something that no controller has read."""
        is_new = (n not in self._seen and ClientFiles(n).is_ours() for n in numbers)
        return any(is_new) or any(client.has_unread() for client in self._connected)

    # Requests

    def take_requests(self, numbers: list[int]) -> Iterator[tuple[ClientConnection, ClientRequest]]:
        """Yield what is new from the known clients, and from those with these numbers."""
        self.durable.resume_checks()
        self.readers.resume()
        # A script that is run again takes over the calls of its last run, if that has died.
        has_new = not self._seen.issuperset(numbers)
        if is_time := (now := time.monotonic()) >= self._next_look or has_new:
            self._next_look = now + _LOOK_AGAIN
        for client in list(self._connected):
            is_dead = is_time and not client.is_alive(server_is_steady=self._store.is_steady)
            yield from ((client, request) for request in client.requests.read())
            if is_dead:
                yield client, queue.Bye()
        for number, run in list(self._deferred.items()) if is_time else ():
            if not self._awaits_site(run):
                self._earlier_runs[number] = self._deferred.pop(number)
                self._seen.remove(number)
        for number in numbers:
            if number not in self._seen:
                self._seen.add(number)
                yield from self._connect(ClientFiles(number))
        self.durable.serve_backlogs()

    def apply_request(self, client: ClientConnection, request: ClientRequest) -> None:
        if (rules := self._clients.get(client)) is None:
            return  # it has said goodbye and has died, too
        if type(request) is queue.QueuedRule:
            rule = rules[request.key or request.name] = ClientRule(request, client, self._sites)
            if client.hello.kind is RunKind.SUBMIT and rule.runs_on == LOCAL:
                self._widest = max(self._widest, min(rule.resources.cores, client.hello.cores))
            if (name := rule.runs_on) != LOCAL and name not in client.run.sites:
                self._change_run(client, sites={**client.run.sites, name: self._sites.tables[name]})
        elif type(request) is queue.AddJobs:
            for earlier in self.durable.add(client, request, rules):
                self._dismiss_if_done(earlier)
        elif type(request) is queue.CancelJobs:
            self.durable.cancel(client, request)
        elif type(request) is queue.DeclaredJobs:
            self.joined.declare(client, request, rules)
        elif type(request) is queue.SeenJobs:
            self.joined.tell_begun(client, request)
        elif type(request) is queue.RunProgress:
            self.joined.take_progress(client, request)
            self._store.save_rows(request.rows)
            if request.run:
                changes = {name: getattr(request.run, name) for name in _OF_THE_CLIENT}
                self._change_run(client, **changes)
        elif type(request) is queue.Halt:
            for task in self.joined.halt(client, request):
                if request.at_once and (allocation := self._attempts.allocation_of(task)):
                    self._sites.stop(allocation, task.record.token, at_once=True)
        elif type(request) is queue.Bye and not client.has_left:
            client.has_left = True
            del self._connected[client]
            self.joined.forget(client)
            self._dismiss_if_done(client)

    # The scheduler's instructions

    def writer_for(self, task: Task) -> JobRecord | None:
        """Find another run's job that is writing one of this job's inputs."""
        find, inputs, parents = self.readers.writer_for, task.job.inputs, task.record.parents
        if not task.client:
            return None if task.group else find(task, inputs, parents)
        if not _client_of(task).is_run:
            return find(task, inputs, ()) if inputs else None
        work = self.joined.work_of(task)
        return find(task, work.inputs, parents) if work else None

    def check(self, task: Task) -> None:
        self._jobs_of(task).check(task)

    def build_order(self, task: Task, *, copies: bool) -> tuple[Order, int]:
        """Describe the next attempt of a client's job. Also returns the number of its run."""
        client = _client_of(task)
        if client.is_run:
            order = self.joined.build_order(task)
        else:
            order = self.durable.build_order(task, copies=copies)
        site = self._sites.batch.get(task.site)
        if not site or site.client.passes_environment:
            order.executable.environment_file = client.environment_file(is_local=not site)
        return order, client.run.number

    def moved(self, move: Moved) -> None:
        record = move.task.record
        setback = self._completion.setbacks.get(record.id) if move.outcome else None
        self._claims.note_result(record)
        self.readers.moved(record)
        self.joined.moved(move, setback)
        for client in self.durable.moved(move):
            self._dismiss_if_done(client)

    def committed(self) -> None:
        """Act on what the store now has."""
        written, changed = self._completion.take_file_news()
        self.joined.delete_spent()
        for client in self._connected:
            if client.is_run and (written or changed):
                client.tell(queue.FileNews(written, changed))
            client.send_news()
        while self._leaving:
            self._leaving.popitem()[0].files.delete()

    def close(self) -> None:
        """Delete the files of variables that no attempt needs. A successor writes its own."""
        needed = {one.order.executable.environment_file for one in self._attempts.open.values()}
        for name in fresh.listdir(QUEUE) if self._store.holds_lease else ():
            if name.endswith(ENVIRONMENT) and f"{QUEUE}/{name}" not in needed:
                remove_quietly(f"{QUEUE}/{name}")

    # Coming and going

    def _connect(self, files: ClientFiles) -> Iterator[tuple[ClientConnection, ClientRequest]]:
        if not files.is_ours():
            return
        reader: Reader[ClientRequest] = Reader(files.requests, ClientRequest)
        try:
            requests = reader.read()
        except JobyardError as error:  # it stays for a controller that can read it
            self._attempts.notice(f"Leaving a client's jobs alone, as {error}")
            return
        if not (hello := next((one for one in requests[:2] if type(one) is ClientHello), None)):
            if reader.damage or reader.torn:
                self._attempts.notice(f"{files.requests} is damaged, so its jobs cannot run.")
            return
        run = self._earlier_runs.pop(files.number, None)
        if run and self._awaits_site(run):
            self._deferred[files.number] = run
            return
        client = ClientConnection(files, reader, hello, run or self._new_run(files, hello))
        is_alive = client.is_alive(server_is_steady=True)
        if hello.kind is RunKind.CONTROLLER and not is_alive:
            files.delete()
        elif hello.kind is RunKind.CONTROLLER:
            self._waiting.append(client)
        elif obstacle := _obstacle(hello, is_new=not run):
            client.tell(queue.ClientWelcome(0, obstacle=obstacle))
            client.send_news()
        else:
            self._clients[client], self._connected[client] = {}, None
            self._change_run(client, number=client.run.number or self._store.new_run_number())
            self._add_share(client)
            client.tell(queue.ClientWelcome(client.run.number, self._may_adopt))
            yield from ((client, request) for request in requests)
            if not is_alive:
                yield from ((client, request) for request in (*reader.read(), queue.Bye()))

    def _awaits_site(self, run: Run) -> bool:
        """Whether a client has an unreachable site, and unfinished jobs."""
        if self._sites.unreachable.keys().isdisjoint(run.sites):
            return False
        records = self._attempts.records.values()
        return any(one.run == run.number and one.state not in FINAL for one in records)

    def _new_run(self, files: ClientFiles, hello: ClientHello) -> Run:
        return Run(
            0,
            time.time(),
            Source(),
            kind=hello.kind,
            client=files.number,
            command=hello.command,
            process=hello.process,
            user=this_user(),
        )

    def _change_run(self, client: ClientConnection, **changes: object) -> None:
        client.run = structs.replace(client.run, **changes)
        self._store.save_run(client.run)

    def _add_share(self, client: ClientConnection) -> None:
        hello = client.hello
        self._shares[client.share] = self._shares.get(client.share, 0) + 1
        offer = Capacity(hello.cores, hello.memory, hello.gpus, hello.named, {}, hello.lent_cores)
        if hello.kind is RunKind.SUBMIT and offer.cores:
            self._widest *= self._shares[client.share] > 1
            offer.cores = max(offer.cores, self._widest)
        was_shared = bool(self._scheduler.selector.shares)
        self._scheduler.add_share(client.share, offer, machine.cores())
        if self._scheduler.selector.shares and not was_shared:
            self._sites[LOCAL].take_back()  # the jobs that were sent ahead know of no shares
        for site in self._sites.batch.values():
            site.keep_pilots(True)
        self._attempts.live_runs.add(client.run.number)

    def _dismiss_if_done(self, client: ClientConnection) -> None:
        if not client.has_left or client.unfinished or client not in self._clients:
            return
        del self._clients[client]
        self._leaving[client] = None
        self._attempts.live_runs.discard(client.run.number)
        if client.run.ended is None:
            status = None if client.is_run else int(client.has_failures)
            self._change_run(client, ended=time.time(), exit_status=status)
        self._shares[client.share] -= 1
        if not self._shares[client.share]:
            del self._shares[client.share]
            self._scheduler.remove_share(client.share)

    def _jobs_of(self, task: Task) -> JoinedJobs | DurableJobs:
        return self.joined if _client_of(task).is_run else self.durable

    @cached_property
    def _earlier_runs(self) -> dict[int, Run]:
        """The runs of the clients that earlier controllers have served, by the client."""
        runs = self._store.read("runs", Run, "WHERE instr(record, ?)", b'"client":')
        return {run.client: run for run in runs if run.client}


_OF_THE_CLIENT: Final = ("source", "capacity", "on", "disk", "definition", "ended", "exit_status")


def _client_of(task: Task) -> ClientConnection:
    assert isinstance(task.job.rule, ClientRule)
    return task.job.rule.client


def _obstacle(hello: ClientHello, *, is_new: bool) -> str:
    """Why this controller cannot serve a client, if it cannot."""
    if hello.python not in ("", sys.prefix):
        return f"it runs under another Python, in {sys.prefix}"
    process = ProcessId.parse(hello.process)
    if is_new and hello.needs_this_machine and not (process and process.is_local):
        return "it would run this machine's jobs on another"
    return ""
