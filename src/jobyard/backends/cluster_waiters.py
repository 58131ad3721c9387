"""Follow jobs whose submit command waits for their end, like `qsub -sync y`.

Each command runs under a detached shell, the waiter, that outlives the controller. All that is
known lies in the spool, in files named after the token: `.waiter` (host, pid and job name), `.log`
(what the command printed), `.exit` (its status), `.ended` (from the job) and `.cancelled`.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from typing import Any

from jobyard.backends.base import Phase, Report, Submission, Ticket, Unavailable
from jobyard.backends.commands import CommandBackend, bash, job_name, script_path
from jobyard.backends.templates import fill, task_script
from jobyard.backends.transport import Reply
from jobyard.model.outcome import Cause

# Processes are listed first, so a waiter that is not among them has written all that it will.
_INSPECT = r"""
here=$(uname -n)
processes=$(ps -ww -u "$(id -u)" -o args=) || exit
inspect() {
    local base=$2/$3 facts= host=
    [ -e "$base.waiter" ] && read -r host _ <"$base.waiter" && facts+=" known"
    [[ $host = "$here" && $processes = *"waiter-$3"* ]] && facts+=" waiting"
    [ -e "$2/0.out" ] && facts+=" started"
    [ -e "$base.ended" ] && facts+=" ended"
    [ -e "$base.cancelled" ] && facts+=" cancelled"
    if [ -s "$base.exit" ]; then
        echo "job $1|$facts|$(<"$base.exit")|$(tail -n 3 "$base.log" | tr '\n' ' ')"
    else
        echo "job $1|$facts||"
    fi
}
"""


class Waiters:
    def __init__(self, backend: CommandBackend[Any], cancel: str) -> None:
        self._backend = backend
        self._cancel = cancel

    def start(self, submission: Submission[Any], command: str) -> str:
        base = shlex.quote(f"{submission.spool}/{submission.token}")
        script = task_script(submission.options, submission, epilogue=f"touch {base}.ended")
        self._backend.write(script_path(submission), script, executable=True)
        waiter = [*bash(f"(\n{command}\n); echo $? >{base}.exit"), f"waiter-{submission.token}"]
        launch = (
            f"rm -f {base}.exit; set -m\n"  # -m: out of reach of signals to our process group
            f"nohup {shlex.join(waiter)} </dev/null >{base}.log 2>&1 &\n"
            f'echo "$(uname -n) $! {job_name(submission)}" >{base}.waiter'
        )
        self._backend.output(bash(launch))
        if not (found := self.find(submission.token, submission.spool)):
            raise Unavailable("the submit command was started, but left no record")
        return found[0]

    def poll(self, tickets: Sequence[Ticket]) -> dict[Ticket, Report]:
        calls = (shlex.join(["inspect", str(n), t.spool, t.token]) for n, t in enumerate(tickets))
        text = self._backend.output(["bash", "-s"], stdin=_INSPECT + "\n".join(calls) + "\n")
        rows = re.findall(r"^job (\d+)\|(.*?)\|(\d*)\|(.*)$", text, re.MULTILINE)
        return {
            tickets[int(n)]: _report(tickets[int(n)], facts.split(), status, words.strip())
            for n, facts, status, words in rows
        }

    def cancel(self, ticket: Ticket, phase: Phase) -> Reply:
        name = self._record(ticket.token, ticket.spool)[-1:]
        refused = phase is Phase.HELD  # so the scheduler has nothing to cancel
        command = ":" if refused else fill(self._cancel, {"name": name, "token": ticket.token})
        mark = shlex.quote(f"{ticket.spool}/{ticket.token}.cancelled")
        # Just after `start`, the scheduler may not have heard of the job yet.
        return self._backend.run(
            bash(f"cancel() (\n{command}\n)\n{{ cancel || {{ sleep 2; cancel; }}; }} && : >{mark}")
        )

    def find(self, token: str, spool: str) -> dict[int, str]:
        record = self._record(token, spool)
        return {0: ":".join(record[:2])} if record else {}

    def _record(self, token: str, spool: str) -> list[str]:
        return self._backend.read(f"{spool}/{token}.waiter").split()


def _report(ticket: Ticket, facts: list[str], status: str, words: str) -> Report:
    if "known" not in facts:
        return Report(Phase.ABSENT)
    if "waiting" in facts and not status:
        return Report(Phase.RUNNING if "started" in facts else Phase.QUEUED)
    if "ended" in facts:
        return Report(Phase.ENDED, reason=words)
    if "cancelled" in facts:
        return Report(Phase.ENDED, reason=words, cause=Cause.CANCELLED)
    if not status:  # silence is no proof of an end
        return Report(
            Phase.RUNNING,
            reason=f"its submit command ({ticket.native_id}) is gone or on another host; if the"
            f" job is gone too, create {ticket.spool}/{ticket.token}.ended",
        )
    refused = status != "0" and "started" not in facts
    return Report(Phase.HELD if refused else Phase.ENDED, reason=words or f"exit code {status}")
