"""Any batch system, through the user's own commands to submit, list and cancel."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence

from jobyard.backends.base import (
    Busy,
    Phase,
    Refused,
    Report,
    Submission,
    Survey,
    Ticket,
    Unavailable,
)
from jobyard.backends.cluster_options import (
    ClusterOptions,
    check_options,
    submit_values,
    with_one_select,
)
from jobyard.backends.cluster_waiters import Waiters
from jobyard.backends.commands import CommandBackend, bash, chunks, complaint, script_path, token_in
from jobyard.backends.templates import check_gpus, fill, request_flags, task_script
from jobyard.backends.transport import Reply, Transport
from jobyard.model.errors import JobyardError
from jobyard.model.outcome import Cause
from jobyard.model.resources import Resources

_NO_ANSWER = re.compile(r"timed? ?out|connect|communicat|commlib|not responding", re.IGNORECASE)
_LAST_WORD = r"(\S+)\s*\Z"
_STATES: dict[str, tuple[Phase, Cause | None]] = {
    **{cause: (Phase.ENDED, cause) for cause in Cause},
    **{phase: (phase, None) for phase in Phase},
}
# A ticket does not tell which rule it came from.
_SITE_WIDE = ("preset", "status", "cancel", "find", "synchronous", "id_pattern", "task_id")
_PRESET_COMMANDS = {
    "gridengine": ("qsub", "qstat", "qdel"),
    "pbs": ("qsub", "qselect", "qstat", "qdel"),
    "lsf": ("bsub", "bjobs", "bkill"),
}

Jobs = dict[str, tuple[str | None, Report]]  # by native id: the token if it shows, and the state


class ClusterBackend(CommandBackend[ClusterOptions]):
    options_type = ClusterOptions
    passes_environment = True

    def __init__(self, options: ClusterOptions, transport: Transport) -> None:
        super().__init__(options, transport)
        self._site = options.completed()
        self._waiters = Waiters(self, self._site.cancel or "") if options.synchronous else None
        self._asks_by_id = "{id}" in (self._site.status or "").replace("${id}", "")
        self.has_dependencies = bool(self._site.after_flag) and not options.synchronous
        self.commands = ("bash", *_PRESET_COMMANDS.get(options.preset, ()))

    def check(self) -> None:
        check_options(self._site)
        super().check()

    def check_request(self, resources: Resources, options: ClusterOptions) -> None:
        super().check_request(resources, options)
        for name in _SITE_WIDE:
            if getattr(options, name) != getattr(self.options, name):
                raise JobyardError(f"a rule cannot change `{name}`", "Give it a site of its own.")
        check_options(options := options.completed())
        check_gpus(options, resources, options.submit or "")

    def largest_submission(self) -> int:
        has_arrays = self._site.array_flag and not self._waiters
        return max(1, self._site.largest_array) if has_arrays else 1

    def submit(self, submission: Submission[ClusterOptions]) -> list[str]:
        options = submission.options.completed()
        parents = [self._split(native_id)[0] for native_id in submission.after]
        flags = request_flags(options, submission.resources, parents)
        if options.preset == "pbs":
            flags = with_one_select(flags)
        if submission.size > 1:
            flags += shlex.split(fill(options.array_flag or "", {"size": submission.size}))
        command = fill(options.submit or "", submit_values(submission, flags))
        command = f"cd {shlex.quote(submission.folder)} || exit\n{command}"
        if self._waiters:
            return [self._waiters.start(submission, command)]

        self.write(script_path(submission), task_script(options, submission), executable=True)
        # The answer goes through a file, so that `find` has it if the controller dies meanwhile.
        answer = shlex.quote(_answer_path(submission.spool, submission.token))
        reply = self.run(
            bash(
                f"(\n{command}\n) >{answer}.part; status=$?\n"
                f"text=$(cat {answer}.part); rm -f {answer}.part\n"
                f"[ $status != 0 ] || printf '%s\\n' {submission.size} \"$text\" >{answer}\n"
                "printf '%s\\n' \"$text\"; exit $status"
            )
        )
        if reply.status != 0:
            raise self._failure(reply, submission.token, options.busy_pattern)
        if not (ids := self._ids_in(reply.stdout, submission.size)):
            raise Unavailable(f"id_pattern finds no job id in {reply.stdout.strip()!r}")
        return ids

    def _failure(self, reply: Reply, token: str, busy_pattern: str | None) -> Exception:
        words = complaint(reply)
        if busy_pattern and re.search(busy_pattern, words):
            return Busy(words)
        killed = reply.status < 0 or 128 < reply.status < 160
        if killed or _NO_ANSWER.search(words) or self._named(token):
            return Unavailable(f"the submit command failed: {words}")
        return Refused(words)

    def poll(self, tickets: Sequence[Ticket]) -> Mapping[Ticket, Report]:
        if self._waiters:
            return self._waiters.poll(tickets)
        if self._asks_by_id:
            return {ticket: self._report_of(ticket.native_id) for ticket in tickets}
        jobs, absent = self._jobs(), Report(Phase.ABSENT)
        reports = {}
        for ticket in tickets:
            token, report = jobs.get(ticket.native_id, (None, absent))
            reports[ticket] = report if token in (None, ticket.token) else absent
        return reports

    def cancel(self, tickets: Sequence[Ticket]) -> None:
        live = self._live(tickets)  # an id may have passed to another job
        if self._waiters:
            replies = [self._waiters.cancel(ticket, phase) for ticket, phase in live.items()]
        else:
            batches = chunks(ticket.native_id for ticket in live)
            replies = [self.run(bash(fill(self._site.cancel or "", {"ids": b}))) for b in batches]
        failures = [reply for reply in replies if reply.status != 0]
        if failures and self._live(list(live)):  # it also fails when a job has just ended
            raise Unavailable(f"the cancel command failed: {complaint(failures[0])}")

    def find(self, token: str, submitted: float, spool: str) -> Mapping[int, str]:
        if self._waiters:
            return self._waiters.find(token, spool)
        size, _, answer = self.read(_answer_path(spool, token)).partition("\n")
        if size.isdigit() and (ids := self._ids_in(answer, int(size))):
            return dict(enumerate(ids))
        ids = self._named(token)
        if self._site.find:
            ids = self._ask("find", fill(self._site.find, {"token": token})).split() + ids
        return {self._split(native_id)[1]: native_id for native_id in ids}

    def survey(self) -> Survey:
        return Survey()  # the status command need not show other users' jobs

    def _live(self, tickets: Sequence[Ticket]) -> dict[Ticket, Phase]:
        over = (Phase.ENDED, Phase.ABSENT)
        return {ticket: r.phase for ticket, r in self.poll(tickets).items() if r.phase not in over}

    def _named(self, token: str) -> list[str]:
        return [native_id for native_id, (owner, _) in self._jobs().items() if owner == token]

    def _report_of(self, native_id: str) -> Report:
        state = self._ask("status", fill(self._site.status or "", {"id": native_id})).strip()
        if not (known := _STATES.get(state.lower())):
            raise Unavailable(f"the status command printed {state!r}, which is no state")
        return Report(known[0], cause=known[1])

    def _jobs(self) -> Jobs:
        if self._asks_by_id:
            return {}
        return _read_status(self._ask("status", self._site.status or "").splitlines())

    def _ask(self, option: str, command: str) -> str:
        reply = self.run(bash(command))
        if reply.status != 0:
            raise Unavailable(f"the {option} command failed: {complaint(reply)}")
        return reply.stdout

    def _ids_in(self, answer: str, size: int) -> list[str]:
        found = re.findall(self._site.id_pattern or _LAST_WORD, answer, re.MULTILINE)[-1:]
        if size == 1 or not found:
            return found
        task_id = (self._site.task_id or "").replace("{id}", found[0])
        return [task_id.replace("{task}", str(task)) for task in range(1, size + 1)]

    def _split(self, native_id: str) -> tuple[str, int]:
        """The id of the whole job, and the member's index."""
        pattern = re.escape(self._site.task_id or "")
        pattern = pattern.replace(r"\{id\}", "(?P<id>.+)").replace(r"\{task\}", r"(?P<task>\d+)")
        match = self._site.array_flag and re.fullmatch(pattern, native_id)
        return (match["id"], int(match["task"]) - 1) if match else (native_id, 0)


def _answer_path(spool: str, token: str) -> str:
    return f"{spool}/{token}.answer"


def _read_status(lines: Iterable[str]) -> Jobs:
    """Parse lines of `ID [STATE [NAME [NODE [REASON]]]]`, with `-` for a gap."""
    jobs: Jobs = {}
    for line in lines:
        words = ["" if word == "-" else word for word in line.strip().split(maxsplit=4)]
        native_id, state, name, node, reason = words + [""] * (5 - len(words))
        if known := _STATES.get(state.lower()):
            report = Report(known[0], node, reason, known[1])
            jobs[native_id] = (token_in(name) if name else None, report)
        else:  # not our format, so it tells only that the job exists
            jobs[native_id] = (None, Report(Phase.RUNNING, reason=" ".join(line.split()[1:])))
    return jobs
