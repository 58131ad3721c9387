"""A list of plain hosts as a pool. Each host keeps the record of what runs on it."""

from __future__ import annotations

import secrets
import shlex
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from jobyard.backends.base import (
    Busy,
    Node,
    Phase,
    Refused,
    Report,
    Submission,
    Survey,
    Ticket,
    Unavailable,
)
from jobyard.backends.commands import CommandBackend, job_script, ssh_command
from jobyard.backends.ssh_host import Booking, Host, HostOptions, HostState
from jobyard.backends.ssh_transport import SshTransport
from jobyard.backends.transport import NoAnswer, Transport
from jobyard.model.errors import JobyardError
from jobyard.model.outcome import Cause
from jobyard.model.resources import Resources

T = TypeVar("T")

_LOGINS_AT_ONCE = 8  # a jump host drops bursts of more than ten


class SshOptions(Struct, frozen=True):
    hosts: tuple[str | HostOptions, ...] = ()
    transfer_files: bool | None = None  # None: unless every host sees our folder
    work_folder: str = "~/.local/state/jobyard/pool"
    ssh_config: str | None = None

    def each_host(self) -> list[HostOptions]:
        listed: list[HostOptions] = []
        for entry in self.hosts:
            if isinstance(entry, str):  # `-o hosts=a,b`
                listed += map(HostOptions, entry.replace(",", " ").split())
            else:
                listed.append(entry)
        return listed


class SshBackend(CommandBackend[SshOptions]):
    """Runs each job on a host that has room for it. A native id is `HOST:TOKEN`."""

    options_type = SshOptions
    has_queue = False
    has_shells = True
    places_jobs = True
    poll_interval = 2.0
    submit_rate = 20.0

    def __init__(self, options: SshOptions, transport: Transport) -> None:
        super().__init__(options, transport)
        self._hosts: dict[str, Host] = {}
        self._turn = 0

    @cached_property
    def carries_files(self) -> bool:  # type: ignore[override]
        if self.options.transfer_files is not None:
            return self.options.transfer_files
        probe = f"{self.output(['pwd']).rstrip()}/.jobyard-probe-{secrets.token_hex(8)}"
        self.write(probe, "")
        try:
            return not all(self._ask_pool(lambda host: host.sees(probe)))
        finally:
            self.run(["rm", "-f", probe])

    def check(self) -> None:
        self.check_request(Resources(), self.options)
        try:
            self._ask_pool(Host.state)
        except Unavailable as error:
            raise JobyardError(str(error), "Check that `ssh HOST true` works.") from None

    def check_request(self, resources: Resources, options: SshOptions) -> None:
        super().check_request(resources, options)
        if not options.each_host():
            raise JobyardError("the site has no hosts", "List them, as in `-o hosts=one,two`.")

    def submit(self, submission: Submission[SshOptions]) -> list[str]:
        wanted, pool = submission.resources, submission.options.each_host()
        pool = [one for one in pool if one.name not in submission.avoid]
        if wanted.pin:
            pool = [one for one in pool if one.name == wanted.pin.node]
        obstacles, could_fit = [] if pool else ["none is allowed"], False
        self._turn += 1
        for step in range(len(pool)):
            options = pool[(self._turn + step) % len(pool)]
            host = self._host(options.name)
            try:
                size = host.size(options)
                if not _book(wanted, size, ()):
                    obstacles.append(f"{host.name} has only {size}")
                    continue
                booking = _book(wanted, size, host.state().running.values())
                if booking and not (self.carries_files or host.sees(submission.spool)):
                    obstacles.append(f"{host.name} cannot see {submission.spool}")
                    continue
                if booking and self._start(submission, host, booking, size):
                    return [f"{host.name}:{submission.token}"]
                obstacles.append(f"{host.name} is full")
            except NoAnswer as error:
                obstacles.append(str(error))
            could_fit = True
        raise (Busy if could_fit else Refused)(f"no host for {wanted}: {'; '.join(obstacles)}")

    def poll(self, tickets: Sequence[Ticket]) -> Mapping[Ticket, Report]:
        by_host = _by_host(tickets)
        answers = self._ask(by_host, lambda host: self._poll_host(host, by_host[host.name]))
        heard = [answer for answer in answers if not isinstance(answer, NoAnswer)]
        return {ticket: report for answer in heard for ticket, report in answer.items()}

    def cancel(self, tickets: Sequence[Ticket]) -> None:
        by_host = _by_host(tickets)
        self._ask(by_host, lambda host: host.cancel(each.token for each in by_host[host.name]))

    def find(self, token: str, submitted: float, spool: str) -> Mapping[int, str]:
        name = self.read(f"{spool}/{token}.host")
        if not name:
            return {}
        try:
            state = self._host(name).state([token])
            if token in state.running or token in state.ended:
                return {0: f"{name}:{token}"}
            self._host(name).discard(token)
        except NoAnswer as error:
            raise Unavailable(str(error)) from None
        return {}

    def survey(self) -> Survey:
        return self._survey(self.options)

    def nodes_for(self, options: SshOptions, attribute: str = "") -> Sequence[Node]:
        return self._survey(options).nodes

    def _survey(self, options: SshOptions) -> Survey:
        pool = {host.name: host for host in options.each_host()}
        answers = self._ask(pool, lambda host: (host.size(pool[host.name]), host.state()))
        nodes, running = [], 0
        for name, answer in zip(pool, answers, strict=True):
            if isinstance(answer, NoAnswer):
                nodes.append(Node(name, "unreachable", False))
            else:
                size, state = answer
                nodes.append(Node(name, "up", True, size.cores, size.memory, size.gpus))
                running += len(state.running)
        return Survey(tuple(nodes), 0, running)

    def shell_command(
        self, ticket: Ticket, node: str, argv: Sequence[str], *, terminal: bool
    ) -> list[str]:
        host = ticket.native_id.rpartition(":")[0]
        return ssh_command(host, self.options.ssh_config, argv, terminal=terminal)

    def close(self) -> None:
        for host in self._hosts.values():
            host.transport.close()

    def _start(
        self, submission: Submission[SshOptions], host: Host, booking: Booking, size: Resources
    ) -> bool:
        """Start a job on a host, unless it is full. After `NoAnswer` it cannot have started."""
        token, folder = submission.token, host.folder(submission.token)
        # So that `find` need not hear from every host.
        self.write(f"{submission.spool}/{token}.host", host.name)
        script = f"export JOBYARD_NODE={shlex.quote(host.name)}\n{submission.script}"
        if size.gpus:
            script = f"export CUDA_VISIBLE_DEVICES={','.join(booking.gpus)}\n{script}"
        placed = replace(submission, script=script)
        if self.carries_files:
            inputs = [path for transfer in submission.transfers for path in transfer.inputs]
            try:
                self._push(submission.folder, host, f"{folder}/sandbox", inputs)
            except OSError as error:
                host.discard(token)
                raise Refused(str(error)) from None
            placed = replace(placed, folder=f"{folder}/sandbox", spool=folder)
            self.write(_result_note(submission.spool, token), _result_name(submission))
        host.transport.write(f"{folder}/script", job_script(placed))
        try:
            return host.start(token, booking, size, submission.resources.time)
        except NoAnswer as error:
            raise Unavailable(str(error)) from None

    def _poll_host(self, host: Host, tickets: list[Ticket]) -> dict[Ticket, Report]:
        state = host.state(ticket.token for ticket in tickets)
        reports = {}
        for ticket in tickets:
            report = _report(host.name, state, ticket.token)
            if report.phase is Phase.ENDED and ticket.token in state.sandboxes:
                try:
                    self._collect(host, ticket)
                except (OSError, Unavailable) as error:  # the next poll tries again
                    report = Report(Phase.RUNNING, host.name, f"fetching its result: {error}")
            reports[ticket] = report
        return reports

    def _collect(self, host: Host, ticket: Ticket) -> None:
        folder = host.folder(ticket.token)
        if result := self.output(["cat", _result_note(ticket.spool, ticket.token)]):
            self._pull(host, f"{folder}/sandbox", ticket.spool, [result])
        self._pull(host, folder, ticket.spool, ["0.out"])
        host.discard(ticket.token)

    def _push(self, source: str, host: Host, target: str, paths: list[str]) -> None:
        if not isinstance(self.transport, SshTransport):
            host.transport.push(source, target, paths)
            return
        with tempfile.TemporaryDirectory(prefix="jobyard-") as relay:
            self.transport.pull(source, relay, paths)
            host.transport.push(relay, target, paths)

    def _pull(self, host: Host, source: str, target: str, paths: list[str]) -> None:
        if not isinstance(self.transport, SshTransport):
            host.transport.pull(source, target, paths)
            return
        with tempfile.TemporaryDirectory(prefix="jobyard-") as relay:
            self.transport.push(relay, target, host.transport.pull(source, relay, paths))

    def _host(self, name: str) -> Host:
        if name not in self._hosts:
            self._hosts[name] = Host(name, self.options.ssh_config, self.options.work_folder)
        return self._hosts[name]

    def _ask(self, names: Iterable[str], question: Callable[[Host], T]) -> list[T | NoAnswer]:
        def ask(host: Host) -> T | NoAnswer:
            try:
                return question(host)
            except NoAnswer as error:
                return error

        with ThreadPoolExecutor(_LOGINS_AT_ONCE) as threads:
            return list(threads.map(ask, map(self._host, names)))

    def _ask_pool(self, question: Callable[[Host], T]) -> list[T]:
        """The answers of the hosts that are up. Raises `Unavailable` if none is."""
        answers = self._ask({options.name for options in self.options.each_host()}, question)
        if heard := [answer for answer in answers if not isinstance(answer, NoAnswer)]:
            return heard
        raise Unavailable(f"no host answers: {'; '.join(map(str, answers))}")


def _book(wanted: Resources, size: Resources, taken: Iterable[Booking]) -> Booking | None:
    cores, memory, gpus = size.cores, size.memory, list(map(str, range(size.gpus)))
    for other in taken:
        cores, memory = cores - other.cores, memory - other.memory
        gpus = [gpu for gpu in gpus if gpu not in other.gpus]
    if wanted.cores > cores or wanted.memory > memory or wanted.gpus > len(gpus):
        return None
    return Booking(wanted.cores, wanted.memory, tuple(gpus[: wanted.gpus]))


def _result_note(spool: str, token: str) -> str:
    """The file that names the result, which a ticket does not."""
    return f"{spool}/{token}.result-name"


def _result_name(submission: Submission[SshOptions]) -> str:
    return submission.transfers[0].result if submission.transfers else ""


def _by_host(tickets: Iterable[Ticket]) -> dict[str, list[Ticket]]:
    groups = defaultdict(list)
    for ticket in tickets:
        groups[ticket.native_id.rpartition(":")[0]].append(ticket)
    return groups


def _report(node: str, state: HostState, token: str) -> Report:
    if token in state.running:
        return Report(Phase.RUNNING, node)
    if token not in state.ended:
        return Report(Phase.ABSENT)
    status, cause = state.ended[token]
    if cause:
        return Report(Phase.ENDED, node, cause.replace("_", " "), Cause(cause))
    if status == "lost":
        return Report(Phase.ENDED, node, "its processes vanished", Cause.NODE_LOST)
    failure = None if status == "0" else Cause.EXIT_CODE
    return Report(Phase.ENDED, node, f"exit code {status}", failure)
