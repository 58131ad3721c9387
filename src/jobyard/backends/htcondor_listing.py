"""Read what HTCondor's ads say of jobs and machines."""

from __future__ import annotations

import re
from typing import Any

from jobyard.backends.base import Node, Phase, Report
from jobyard.model.outcome import Cause, signal_name
from jobyard.model.resources import Resources
from jobyard.model.units import MIB

Ad = dict[str, Any]

_IDLE, _COMPLETED, _HELD = 1, 4, 5
JOB_ATTRIBUTES = (
    "JobyardToken,ClusterId,ProcId,JobStatus,NumShadowStarts,RemoteHost,LastRemoteHost,ExitCode,"
    "ExitBySignal,ExitSignal,HoldReason,HoldReasonCode,RemoveReason,LastVacateTime,"
    "LastRejMatchReason,RequestCpus,RequestMemory,RequestGPUs"
)
_HOLD_CAUSES = {
    12: Cause.MISSING_OUTPUT,
    20: Cause.MISSED_START,
    46: Cause.OUT_OF_TIME,
    47: Cause.OUT_OF_TIME,
}
_POLICY_HOLDS = (3, 21, 26, 34)  # the job's, the machine's, the pool's, and out of resources


def id_of(ad: Ad) -> str:
    return f"{ad['ClusterId']}.{ad['ProcId']}"


def report_of(ad: Ad, in_queue: bool) -> Report:
    """Turn a job's ad into a report. The status decides: other attributes may be out of date."""
    status = ad["JobStatus"]
    node = (ad.get("RemoteHost") or ad.get("LastRemoteHost") or "").rpartition("@")[2]
    if status == _COMPLETED:
        if ad.get("ExitBySignal"):
            signal = signal_name(ad.get("ExitSignal", 0))
            return Report(Phase.ENDED, node, f"killed by {signal}", Cause.SIGNAL)
        code = ad.get("ExitCode")
        return Report(Phase.ENDED, node, f"exit code {code}", Cause.EXIT_CODE if code else None)
    if not in_queue:
        reason = ad.get("RemoveReason", "")
        if "NumShadowStarts" not in reason:
            cause = _cause_in(reason) if "PERIODIC_REMOVE" in reason else Cause.CANCELLED
            return Report(Phase.ENDED, node, reason, cause)
        if ad.get("LastVacateTime"):
            return Report(Phase.ENDED, node, "evicted from its machine", Cause.PREEMPTED)
        return Report(Phase.ENDED, node, "lost contact with its machine", Cause.NODE_LOST)
    if status == _HELD and not ad.get("RemoteHost"):  # with one, it is still being stopped
        reason, code = ad.get("HoldReason", ""), ad.get("HoldReasonCode", 0)
        cause = _cause_in(reason) if code in _POLICY_HOLDS else _HOLD_CAUSES.get(code)
        return Report(Phase.HELD, node, reason, cause)
    if status == _IDLE and not ad.get("NumShadowStarts"):
        return Report(Phase.QUEUED, reason=_why_idle(ad))
    return Report(Phase.RUNNING, node)


def _cause_in(reason: str) -> Cause | None:
    """Guess the limit that was passed from a reason's words, as pools write their own policies."""
    if re.search(r"memory|\bOOM\b", reason, re.I):
        return Cause.OUT_OF_MEMORY
    if re.search(r"(wall|run)\W?(clock)?\W?time|time limit", reason, re.I):
        return Cause.OUT_OF_TIME
    return None


def _why_idle(ad: Ad) -> str:
    rejection = ad.get("LastRejMatchReason", "").strip()
    if not rejection:
        return "waiting for the negotiator to find it a machine"
    cores, memory, gpus = (ad.get(f"Request{name}") for name in ("Cpus", "Memory", "GPUs"))
    cores, memory, gpus = (n if isinstance(n, int) else 0 for n in (cores, memory, gpus))
    wanted = Resources(cores, memory * MIB, gpus)
    return f"{rejection} for {wanted}; `condor_q -better-analyze {id_of(ad)}` says more"


def nodes_of(slots: list[Ad], attribute: str) -> tuple[Node, ...]:
    nodes = sorted((_node(slot, attribute) for slot in slots), key=lambda node: node.usable)
    by_name = {node.name: node for node in nodes}
    return tuple(by_name[name] for name in sorted(by_name))


def _node(slot: Ad, attribute: str) -> Node:
    state = slot.get("State", "")
    cores, memory, gpus = (int(slot.get(f"Total{name}", 0)) for name in ("Cpus", "Memory", "GPUs"))
    usable = state not in ("Owner", "Drained")
    values = (value for name, value in slot.items() if name.lower() == attribute.lower())
    attributes = tuple((attribute, str(value)) for value in values if value is not None)
    return Node(slot["Machine"], state, usable, cores, memory * MIB, gpus, attributes)
