"""This machine: an allocation is a detached process."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

from msgspec import Struct

from jobyard.backends.base import (
    Backend,
    Node,
    Phase,
    Refused,
    Report,
    Submission,
    Survey,
    Ticket,
)
from jobyard.backends.transport import Transport
from jobyard.model.errors import JobyardError
from jobyard.model.layout import Spool
from jobyard.model.outcome import Cause
from jobyard.model.resources import Resources
from jobyard.system import claim, machine, processes
from jobyard.system.process_id import ProcessId


class LocalOptions(Struct, frozen=True):
    pass


def worker_submission(allocation: str) -> Submission[LocalOptions]:
    """Make the submission that starts an allocation's worker on this machine."""
    # -P keeps a project's own `signal.py` or `select.py` from standing in for Python's.
    script = "exec " + shlex.join([sys.executable, "-P", "-m", "jobyard.worker", allocation])
    spool, here = Spool(allocation), os.getcwd()
    folder = os.path.join(here, spool.folder)
    return Submission(spool.token, "", script, 1, Resources(), LocalOptions(), here, folder)


class LocalBackend(Backend[LocalOptions]):
    options_type = LocalOptions

    def __init__(self, options: LocalOptions, transport: Transport) -> None:
        super().__init__(options, transport)
        self._children: list[subprocess.Popen[bytes]] = []

    def check(self) -> None:
        if not shutil.which("bash"):
            raise JobyardError("bash is not on the PATH", "Install it: jobs run under it.")

    def submit(self, submission: Submission[LocalOptions]) -> list[str]:
        environment = processes.inherited_environment()
        environment.pop(b"JOBYARD_SMTP_PASSWORD", None)
        environment[b"JOBYARD_INDEX"] = b"0"
        environment[processes.WORKER_MARK.encode()] = f"{submission.token}/0".encode()
        try:
            with open(os.path.join(submission.spool, "0.out"), "ab") as output:
                child = subprocess.Popen(
                    ["bash", "-c", submission.script],  # unlike dash, it passes on functions
                    cwd=submission.folder,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
        except OSError as error:
            raise Refused(f"cannot start a worker: {error}") from None
        self._children.append(child)
        return [str(ProcessId.of(child.pid))]

    def poll(self, tickets: Sequence[Ticket]) -> Mapping[Ticket, Report]:
        self._children = [child for child in self._children if child.poll() is None]
        reports = {}
        for ticket in tickets:
            spool = Spool(f"{ticket.token}/{ticket.index}")
            worker = ProcessId.parse(ticket.native_id) or ProcessId.parse(
                claim.owner(spool)  # found while it was empty
            )
            alive = claim.is_alive(worker, spool) if worker else False
            if alive or (alive is False and self._kill_survivors(ticket)):
                reports[ticket] = Report(Phase.RUNNING)
            elif alive is False:
                reports[ticket] = Report(Phase.ENDED, "", "its worker died", Cause.NODE_LOST)
        return reports

    def cancel(self, tickets: Sequence[Ticket]) -> None:
        for ticket in tickets:
            if (worker := ProcessId.parse(ticket.native_id)) and worker.is_alive():
                processes.send([worker.pid], signal.SIGTERM)

    def find(self, token: str, submitted: float, spool: str) -> Mapping[int, str]:
        files = Spool(f"{token}/0")
        return {0: claim.owner(files) or "unknown"} if os.path.exists(files.claim) else {}

    def survey(self) -> Survey:
        size = machine.cores(), machine.memory(), len(machine.gpus())
        return Survey((Node(os.uname().nodename, "up", True, *size),))

    def close(self) -> None:
        for child in self._children:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(0.2)

    @staticmethod
    def _kill_survivors(ticket: Ticket) -> bool:
        """Kill a dead worker's jobs before they rerun, as nothing can learn how they end."""
        slots = os.path.join(os.path.realpath(ticket.spool), f"{ticket.index}.slot")
        found = processes.survivors(f"{ticket.token}/{ticket.index}", slots)
        processes.send(found, signal.SIGKILL)
        return bool(found)
