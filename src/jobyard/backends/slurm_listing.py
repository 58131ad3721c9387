"""Read the tables that squeue, sacct and sinfo print."""

from __future__ import annotations

import re
from collections.abc import Iterator

from msgspec.structs import replace

from jobyard.backends.base import Node, Phase, Report, Ticket
from jobyard.backends.commands import token_in
from jobyard.model.outcome import Cause
from jobyard.model.units import MIB

# Slurm escapes no `|`. Our names hold none, and free text comes last.
SQUEUE_FORMAT = "%i|%T|%N|%Q|%P|%j|%r"
SACCT_FORMAT = "JobID,State,NodeList,JobName"
SINFO_FORMAT = "NodeList:|,StateLong:|,CPUs:|,Memory:|,Partition:|,Gres:|,Features:"

_ID = re.compile(r"(\d+)(?:\+\d+|_(\d+)|_\[([\d,-]+)(?:%\d+)?\])?")
_ENDINGS = {
    "COMPLETED": Cause.SUCCESS,
    "FAILED": None,  # the script, or its launch
    "CANCELLED": Cause.CANCELLED,
    "TIMEOUT": Cause.OUT_OF_TIME,
    "OUT_OF_MEMORY": Cause.OUT_OF_MEMORY,
    "NODE_FAIL": Cause.NODE_LOST,
    "BOOT_FAIL": Cause.NODE_LOST,
    "PREEMPTED": Cause.PREEMPTED,
    "DEADLINE": Cause.MISSED_START,
}
# Slurm leaves such a job in STAGE_OUT for ever, or, with TeardownFailure, calls it completed.
_NOT_STAGED_OUT = re.compile(
    r"burst_buffer/\w+: *(JobHeldAdmin: *)?\w*(data_out|post_run)\w*(:| failed)"
    r"|BurstBufferOperation"
)
_WAITING = {"PENDING", "REQUEUED", "REQUEUE_FED"}
_HELD = {"REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
# Slurm accepts these requests and leaves them pending for ever. InvalidAccount is not among
# them, because clusters without accounting can show it for jobs that then run.
_IMPOSSIBLE = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|MaxMemPerLimit|DependencyNeverSatisfied"
    r"|InvalidQOS|(Account|QOS)NotAllowed|QOSMin.*|(QOS|Assoc)Max.*Per(Job|Node)(Limit)?"
)
# Of the components of a heterogeneous job, the one that speaks for all comes first.
_PRECEDENCE = (Phase.RUNNING, Phase.HELD, Phase.QUEUED, Phase.ENDED)
_USABLE = re.compile(r"(idle|mixed|allocated|completing|planned|blocked)[+~#%!-]?")


class JobListing:
    """Reports by token and native id."""

    def __init__(self) -> None:
        self._reports: dict[str, dict[str, Report]] = {}

    def get(self, ticket: Ticket) -> Report | None:
        return self.of(ticket.token).get(ticket.native_id)

    def of(self, token: str) -> dict[str, Report]:
        return self._reports.get(token, {})

    def update(self, other: JobListing) -> None:
        for token, reports in other._reports.items():
            self._reports.setdefault(token, {}).update(reports)

    def add(self, printed_id: str, name: str, report: Report) -> None:
        reports = self._reports.setdefault(token_in(name), {})
        for native_id in _members(printed_id):
            rival = reports.get(native_id, report) if "+" in printed_id else report
            reports[native_id] = min(rival, report, key=_rank)


def read_squeue(text: str) -> JobListing:
    listing = JobListing()
    for printed_id, state, nodes, priority, partitions, name, reason in read_rows(text, 7):
        reason = "" if reason == "None" else reason
        if state in ("STAGE_OUT", "COMPLETED") and _NOT_STAGED_OUT.search(reason):
            report = Report(Phase.ENDED, nodes, reason, Cause.STAGE_OUT)
        elif state in _ENDINGS:
            words = f"{state} ({reason})" if reason else state
            report = Report(Phase.ENDED, nodes, words, _ENDINGS[state])
        elif state in _HELD:
            report = Report(Phase.HELD, reason=reason or state)
        elif state in _WAITING:
            # With several partitions, the reason is that of whichever Slurm tried last.
            hopeless = _IMPOSSIBLE.fullmatch(reason) and "," not in partitions
            held = hopeless or priority == "0"
            report = Report(Phase.HELD if held else Phase.QUEUED, reason=reason)
        else:  # in any other state, also one that a later Slurm adds, processes may exist
            report = Report(Phase.RUNNING, nodes, "" if state == "RUNNING" else state)
        listing.add(printed_id, name, report)
    return listing


def read_sacct(text: str) -> JobListing:
    """Parse sacct's endings only: a job that slurmctld has lost stays RUNNING there for ever."""
    listing = JobListing()
    for printed_id, words, nodes, name in read_rows(text, 4):
        if (state := words.partition(" ")[0]) in _ENDINGS:  # as in "CANCELLED by 1001"
            node = "" if nodes == "None assigned" else nodes
            listing.add(printed_id, name, Report(Phase.ENDED, node, words, _ENDINGS[state]))
    return listing


def read_sinfo(text: str) -> list[Node]:
    """Parse sinfo's rows, one for each partition of a node. The default partition comes first."""
    nodes: dict[str, Node] = {}
    rows = sorted(read_rows(text, 7), key=lambda row: not row[4].endswith("*"))
    for name, state, cores, memory, partition, gres, features in rows:
        if cores.isdigit() and memory.isdigit():
            usable = bool(_USABLE.fullmatch(state))
            named = [("feature", one) for one in features.split(",") if one not in ("", "(null)")]
            known = nodes[name].attributes if name in nodes else named
            attributes = *known, ("partition", partition.removesuffix("*"))
            on_request = nodes[name].on_request if name in nodes else not partition.endswith("*")
            size = int(cores), int(memory) * MIB, gpus_in(gres)
            nodes[name] = Node(name, state, usable, *size, attributes, on_request)
    return list(nodes.values())


def gpus_in(gres: str, gpu_type: str = "") -> int:
    """Count the GPUs in a node's generic resources, such as `gpu:a100:4(S:0-1)`."""
    kind = f":{re.escape(gpu_type)}" if gpu_type else ""
    return sum(map(int, re.findall(rf"\bgpu{kind}(?::[^:,(]+)*:(\d+)(?=[,(]|$)", gres)))


def read_rows(text: str, width: int) -> Iterator[list[str]]:
    rows = (line.split("|", width - 1) for line in text.splitlines())
    return ([field.strip() for field in row] for row in rows if len(row) == width)


def as_reserved(node: Node) -> Node:
    """A node as the jobs of its reservation find it."""
    is_up = re.fullmatch(r"(reserved|maint)[+~#%!-]?|(idle|mixed|allocated)\$", node.state)
    return replace(node, usable=node.usable or bool(is_up), on_request=False)


def _members(printed_id: str) -> list[str]:
    """Native ids from `7`, `7+1` (a component), `7_3` or `7_[0-5,9%2]`."""
    if not (match := _ID.fullmatch(printed_id)):
        return []
    job, task, ranges = match.groups()
    if not (tasks := task or ranges):
        return [job]
    spans = re.findall(r"(\d+)(?:-(\d+))?", tasks)
    return [f"{job}_{n}" for low, high in spans for n in range(int(low), int(high or low) + 1)]


def _rank(report: Report) -> tuple[int, bool]:
    # When one component ends, Slurm completes or cancels the others.
    return _PRECEDENCE.index(report.phase), report.cause in (Cause.SUCCESS, Cause.CANCELLED)
