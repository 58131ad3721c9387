"""OAR 2 and 3, through oarsub, oarstat, oardel and oarnodes."""

from __future__ import annotations

import json
import math
import os
import re
import shlex
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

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
from jobyard.backends.commands import CommandBackend, chunks, complaint, job_name, token_in
from jobyard.model.errors import JobyardError
from jobyard.model.outcome import Cause, signal_name
from jobyard.model.resources import Resources
from jobyard.model.tables import Size

Record = dict[str, Any]

_QUEUED = ("Waiting", "toAckReservation")
_FINAL = ("Terminated", "Error")
# After these OAR submits the job again by itself, under a new id.
_FAILED_LAUNCHES = (
    "CANNOT_CREATE_TMP_DIRECTORY",
    "CANNOT_WRITE_NODE_FILE",
    "CANNOT_WRITE_PID_FILE",
    "CPUSET_ERROR",
    "LAUNCHING_OAREXEC_TIMEOUT",
    "PING_CHECKER_NODE_SUSPECTED",
    "PROLOGUE_ERROR",
    "SERVER_PROLOGUE_ERROR",
    "USER_SHELL",
)
_CAUSES = {  # the first that is present wins: a request to kill comes with the others too
    "WALLTIME": Cause.OUT_OF_TIME,
    "BESTEFFORT_KILL": Cause.PREEMPTED,
    **dict.fromkeys(_FAILED_LAUNCHES, Cause.NODE_LOST),
    "EXIT_VALUE_OAREXEC": Cause.NODE_LOST,
    "SSH_TRANSFER_TIMEOUT": Cause.NODE_LOST,
    "FRAG_JOB_REQUEST": Cause.CANCELLED,
}
_RESERVED = re.compile(r"-[nOEdIrCS].*|--(name|std(out|err)|directory|array.*|hold)(=.*)?")
_DOWN = re.compile(r"(not|failed to|n't) connect|connection|timed out|Traceback", re.I)
_LIMIT = re.compile(r"too many|more than \d+ jobs|(limit|max\w*)\b.*\bjobs", re.I)
# OAR 2 answers a broken query with silence. This matches one job, to prove that the query ran.
_NEWEST_JOB = "job_id = (SELECT MAX(job_id) FROM jobs)"
# Without its database oarsub waits for ever, under an account whose processes we cannot kill.
# The shell is what a timeout ends.
_OARSUB = ("sh", "-c", 'cd / && oarsub "$@"; exit $?', "sh")
_NAME_NODE = 'JOBYARD_NODE=$(head -n 1 "${OAR_NODEFILE:-/dev/null}"); export JOBYARD_NODE'
_DAY = 86400


class OarOptions(Struct, frozen=True):
    queue: str = ""
    project: str = ""
    properties: str = ""
    best_effort: bool = False
    types: tuple[str, ...] = ()
    hierarchy: str = "/nodes={nodes}/core={cores}"
    gpu_hierarchy: str = "/nodes={nodes}/gpu={gpus}"
    request: str = ""
    memory_per_core: Size | None = None
    array_size: int = 100
    extra: tuple[str, ...] = ()


class OarBackend(CommandBackend[OarOptions]):
    options_type = OarOptions
    placement_options = ("queue", "project", "properties", "best_effort")
    commands = ("oarsub", "oarstat", "oardel", "oarnodes")
    has_dependencies = True
    places_jobs = True

    def check_request(self, resources: Resources, options: OarOptions) -> None:
        for word in [*options.extra, *options.types]:
            if _RESERVED.fullmatch(word) or word.endswith("idempotent"):
                raise JobyardError(f"Jobyard could not follow a job with '{word}'", "Remove it.")

    def largest_submission(self) -> int:
        return max(1, self.options.array_size)

    def submit(self, submission: Submission[OarOptions]) -> list[str]:
        # OAR passes on no environment.
        script = f"PATH={shlex.quote(self._path)}; export PATH\n{_NAME_NODE}\n{submission.script}"
        index = "$((${OAR_ARRAY_INDEX:-1} - 1))"
        path = self.write_script(replace(submission, script=script), index)
        reply = self.run([*_OARSUB, *_arguments(submission), _command(path)])
        ids = re.findall(r"^OAR_JOB_ID=(\d+)$", reply.stdout, re.M)
        if reply.status == 0 and len(ids) == submission.size:
            return ids
        said = complaint(reply)
        rejected = reply.status not in (0, 127, 137, 143) and reply.stderr  # not missing or killed
        if ids or not rejected or _DOWN.search(said):
            raise Unavailable(said)  # with its server down, OAR fails and keeps the job
        raise Busy(said) if _LIMIT.search(said) else Refused(said)

    def poll(self, tickets: Sequence[Ticket]) -> Mapping[Ticket, Report]:
        reports = dict.fromkeys(tickets, Report(Phase.ABSENT))
        for ticket, (_, job) in self._follow(tickets).items():
            reports[ticket] = _report(job)
        return reports

    def cancel(self, tickets: Sequence[Ticket]) -> None:
        jobs = self._follow(tickets).values()
        for ids in chunks(id for id, job in jobs if job["state"] not in _FINAL):
            self.run(["oardel", *ids])  # it fails when repeated, so its status tells nothing

    def find(self, token: str, submitted: float, spool: str) -> Mapping[int, str]:
        clause = f"job_name LIKE '%.{token}'"
        if self._is_oar3:  # without a span of time it leaves out the jobs that have ended
            span = ", ".join(map(_date, (submitted - _DAY, time.time() + _DAY)))
            query = ["oarstat", "-f", "-J", "--sql", clause]
            jobs = {**self._json(query), **self._json([*query, "--gantt", span])}
        else:
            jobs = self._select(clause)
        return {
            max(int(job.get("array_index") or 1) - 1, 0): id
            for id, job in sorted(jobs.items(), key=lambda item: -int(item[0]))  # the first wins
            if token_in(job.get("name") or "") == token
        }

    def survey(self) -> Survey:
        nodes = tuple(self._nodes(""))
        states = [job["state"] for job in self._json(["oarstat", "-J"]).values()]
        waiting = sum(state in (*_QUEUED, "Hold") for state in states)
        return Survey(nodes, waiting, len(states) - waiting)

    def nodes_for(self, options: OarOptions, attribute: str = "") -> Sequence[Node]:
        """List the nodes. OAR has no partitions, so the property `cluster` stands for them."""
        only = ["--sql", options.properties] if options.properties else []
        return self._nodes(attribute, *only)

    def _nodes(self, attribute: str, *filters: str) -> list[Node]:
        resources = self._json(["oarnodes", "-J", *filters])
        by_node: dict[str, list[Record]] = defaultdict(list)
        for resource in resources.values() if isinstance(resources, dict) else resources:
            if resource.get("network_address"):
                by_node[resource["network_address"]].append(resource)
        return [_node(name, cores, attribute) for name, cores in sorted(by_node.items())]

    @cached_property
    def _is_oar3(self) -> bool:
        version = re.search(r"(\d+)\.\d", self.output(["oarstat", "--version"]))
        if not version:
            raise Unavailable("oarstat did not give its version")
        return int(version[1]) >= 3

    @cached_property
    def _path(self) -> str:
        return self.output(["printenv", "PATH"]).strip()

    def _follow(self, tickets: Sequence[Ticket]) -> dict[Ticket, tuple[str, Record]]:
        """The id and record of each ticket's latest copy, unless OAR knows none."""
        found = {}
        wanted = {ticket: ticket.native_id for ticket in tickets}
        while wanted:
            jobs, asked, wanted = self._records(set(wanted.values())), wanted, {}
            for ticket, id in asked.items():
                if id in jobs and token_in(jobs[id].get("name") or "") == ticket.token:
                    found[ticket] = id, jobs[id]
                    if successor := _successor(jobs[id]):
                        wanted[ticket] = successor
        return found

    def _records(self, ids: Iterable[str]) -> dict[str, Record]:
        jobs: dict[str, Record] = {}
        for some in chunks(sorted(filter(str.isdecimal, ids)), 5000):
            if not self._is_oar3:
                jobs |= self._select(f"job_id IN ({', '.join(some)})")
                continue
            jobs |= self._json(["oarstat", "-f", "-J", *_each("-j", some)])
            if failed := [id for id in some if jobs.get(id, {}).get("state") == "Error"]:
                for event in _events_in(self._json(["oarstat", "-e", "-J", *_each("-j", failed)])):
                    jobs[str(event["job_id"])].setdefault("events", []).append(event)
        return jobs

    def _select(self, clause: str) -> dict[str, Record]:
        jobs = self._json(["oarstat", "-f", "-J", "--sql", f"({clause} OR {_NEWEST_JOB})"])
        if not jobs:
            raise Unavailable("oarstat answered with nothing")
        return dict(jobs)

    def _json(self, argv: list[str]) -> Any:
        text = self.output(argv)
        try:
            return json.loads(text) if text.strip() or self._is_oar3 else {}
        except ValueError:
            raise Unavailable(f"cannot read the answer of {argv[0]}: {text[:80]!r}") from None


def _arguments(submission: Submission[OarOptions]) -> list[str]:
    options = submission.options
    named = {"-q": options.queue, "--project": options.project, "-p": _properties(submission)}
    return [
        *("--name", job_name(submission), "-l", _request(submission.resources, options)),
        # The script picks its folder and output: OAR blames the node for a quote in either.
        *("-d", "/", "-O", "/dev/null", "-E", "/dev/null"),
        *(["--array", str(submission.size)] if submission.size > 1 else []),
        *(word for flag, value in named.items() if value for word in (flag, value)),
        *_each("-t", [*options.types, *(["besteffort"] if options.best_effort else [])]),
        *_each("-a", submission.after),
        *options.extra,
    ]


def _properties(submission: Submission[OarOptions]) -> str:
    own, pin = submission.options.properties, submission.resources.pin
    tests = [*(("!=", name) for name in submission.avoid), *([("=", pin.node)] if pin else [])]
    for _, name in tests:
        if not re.fullmatch(r"[\w.:-]+", name, re.ASCII):
            raise Refused(f"a property cannot name the node {name!r}")
    clauses = [f"network_address {sign} '{name}'" for sign, name in tests]
    return " AND ".join([*clauses, f"({own})"] if own and clauses else clauses) or own


def _each(flag: str, values: Iterable[str]) -> list[str]:
    return [word for value in values for word in (flag, value)]


def _request(resources: Resources, options: OarOptions) -> str:
    request = "+".join(_hierarchy(part, options) for part in (resources, *resources.components))
    request = options.request or request
    if not resources.time:
        return request
    minutes, seconds = divmod(math.ceil(resources.time), 60)
    return f"{request},walltime={minutes // 60}:{minutes % 60:02}:{seconds:02}"


def _hierarchy(part: Resources, options: OarOptions) -> str:
    cores = part.cores
    if options.memory_per_core:
        cores = max(cores, math.ceil(part.memory / options.memory_per_core))
    amounts = {"nodes": part.nodes, "cores": max(cores, 1), "gpus": part.gpus}
    template = options.gpu_hierarchy if part.gpus else options.hierarchy
    return re.sub(r"\{(nodes|cores|gpus)\}", lambda match: str(amounts[match[1]]), template)


def _command(path: str) -> str:
    """Write an ASCII command for a script: it passes through a database and the user's shell."""
    escaped = re.sub(rb"[^\w/.-]", lambda match: b"\\%03o" % match[0][0], os.fsencode(path))
    return f"""/bin/sh -c 'exec /bin/sh "$(printf "{escaped.decode()}")"'"""


def _date(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(moment))


def _events_in(answer: Any) -> list[Record]:
    """OAR 3's events, whether listed or grouped by job."""
    if isinstance(answer, list):
        return answer
    return [{"job_id": id, **event} for id, events in answer.items() for event in events]


def _successor(job: Record) -> str | None:
    for event in job.get("events") or ():
        match = re.search(r"(?:=>|new id =) (\d+)", event.get("description") or "")
        if match and event["type"] == "RESUBMIT_JOB_AUTOMATICALLY":
            return match[1]
    return None


def _report(job: Record) -> Report:
    state, message = job["state"], job.get("message") or ""
    if state in _QUEUED:
        if start := job.get("scheduledStart") or job.get("scheduled_start"):
            message = f"scheduled to start at {time.ctime(int(start))}"
        return Report(Phase.QUEUED, reason=message or state)
    if state == "Hold":
        return Report(Phase.HELD, reason="on hold; oarresume lets it start")
    node = next(iter(job.get("assigned_network_address") or ()), "")
    events = {event["type"]: event for event in job.get("events") or ()}
    may_resubmit = any(events.get(kind, {}).get("to_check") == "YES" for kind in _FAILED_LAUNCHES)
    if state not in _FINAL or may_resubmit:
        return Report(Phase.RUNNING, node)
    status = job.get("exit_code")
    if state == "Terminated" and status is not None:
        code, signal = int(status) >> 8, int(status) & 127
        if signal:
            return Report(Phase.ENDED, node, f"killed by {signal_name(signal)}", Cause.SIGNAL)
        return Report(Phase.ENDED, node, f"exit code {code}", Cause.EXIT_CODE if code else None)
    for kind, cause in _CAUSES.items():
        if kind in events:
            return Report(Phase.ENDED, node, f"{kind}: {events[kind]['description']}", cause)
    return Report(Phase.ENDED, node, "; ".join(filter(None, [state, *events, message])))


def _node(name: str, cores: list[Record], attribute: str) -> Node:
    usable = [each for each in cores if each["state"] == "Alive" and each.get("drain") != "YES"]
    gpus = {each.get("gpu") for each in cores} - {None, "", "NO", "YES"}
    key = "cluster" if attribute == "partition" and attribute not in cores[0] else attribute
    values = sorted({str(each[key]) for each in cores if each.get(key) is not None})
    attributes = tuple((attribute, value) for value in values)
    state = (usable or cores)[0]["state"]
    return Node(name, state, bool(usable), len(cores), 0, len(gpus), attributes)
