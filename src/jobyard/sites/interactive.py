"""Hold an allocation for a person to work in.

It is submitted like any other, with a script that only waits, and entered by the site's own
command. The script ends by itself when our heartbeat stops, so a killed client leaves nothing.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from shlex import quote
from typing import Any, Final

from jobyard.backends.base import Backend, Busy, Phase, Refused, Submission, Ticket, Unavailable
from jobyard.backends.commands import ssh_command
from jobyard.model import layout
from jobyard.model.errors import JobyardError
from jobyard.model.order import Order
from jobyard.sites.connection import Connection
from jobyard.sites.settings import SiteSettings
from jobyard.system import fresh

_BEAT: Final = 20  # seconds
_LONGEST_PAUSE: Final = 15.0  # between questions to the scheduler
_WAIT: Final = """
unset TERM
(umask 077; export -p >{folder}/draft) && mv {folder}/draft {folder}/variables || exit
last= silent=0
while [ $silent -lt 9 ] && now=$(cat {folder}/beat); do
    if [ "$now" = "$last" ]; then silent=$((silent + 1)); else last=$now silent=0; fi
    sleep {beat}
done
"""


def check_site(settings: SiteSettings) -> None:
    if not settings.backend_class.has_shells or settings.common.storage:
        problem = f"the site '{settings.name}' cannot open a shell in an allocation"
        raise JobyardError(problem, "Leave out --on, for one on this machine.")


@contextlib.contextmanager
def allocation(
    settings: SiteSettings, order: Order, folder: str, report: Callable[[str], None]
) -> Iterator[list[str]]:
    """Wait for an allocation of an order's size. Gives the command that runs `open` there."""
    settings.check_request(order.rule, order.resources)
    own, options = settings.for_rule(order.rule)
    token, here = layout.allocation_token(time.time_ns() // 1000), os.getcwd()
    script = _WAIT.format(folder=quote(folder), beat=_BEAT)
    submission = Submission(
        token, f"shell-{order.rule}", script, 1, order.resources, options, here, folder
    )
    lines = (
        f". {quote(folder)}/variables; rm {quote(folder)}/variables",
        f"cd {quote(here)}",
        "set -e",
        *own.preamble,
    )
    Path(folder, "arrive").write_text(
        "\n".join([*lines, f"cd {quote(here)}", f". {quote(folder)}/open\n"])
    )
    with contextlib.closing(Connection(settings)) as connection, _heartbeat(folder):
        backend = connection.backend
        try:
            if connection.open().is_remote or backend.carries_files:
                problem = f"the nodes of '{settings.name}' do not see this folder"
                raise JobyardError(problem, "Leave out --on, for a shell on this machine.")
            ticket = Ticket(token, 0, backend.submit(submission)[0], time.time(), folder)
        except (Busy, Refused, Unavailable) as error:
            raise JobyardError(f"site '{settings.name}' gave no allocation: {error}") from None
        try:
            report(f"Waiting for {order.resources} on {settings.name}, as {ticket.native_id}.")
            node = _await_start(backend, ticket)
            words = ["bash", "--norc", f"{folder}/arrive"]
            terminal = os.isatty(0) and os.isatty(1)
            command = backend.shell_command(ticket, node, words, terminal=terminal)
            if host := settings.common.host:
                command = ssh_command(host, settings.common.ssh_config, command, terminal=terminal)
            yield command
        finally:
            with contextlib.suppress(Unavailable):  # it then ends when the heartbeat has stopped
                backend.cancel([ticket])


def _await_start(backend: Backend[Any], ticket: Ticket) -> str:
    """Wait until the allocation's script is running. Returns its node."""
    pause = 0.5
    while True:
        time.sleep(pause)
        pause = min(pause * 1.3, _LONGEST_PAUSE)
        try:
            report = backend.poll([ticket]).get(ticket)
        except Unavailable:
            continue
        if not report or report.phase is Phase.QUEUED:
            continue
        if report.phase is not Phase.RUNNING:
            problem = f"the allocation {ticket.native_id} is {report.phase}, and never started"
            raise JobyardError(problem, report.reason)
        if fresh.exists(f"{ticket.spool}/variables"):
            return report.node


@contextlib.contextmanager
def _heartbeat(folder: str) -> Iterator[None]:
    def write() -> None:
        with contextlib.suppress(OSError):
            Path(folder, "beat").write_text(str(time.time()))

    def beat() -> None:
        while not over.wait(_BEAT):
            write()

    over = threading.Event()
    write()
    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        over.set()
