"""What the status of a pod says of its job, and that of a node."""

from __future__ import annotations

import re
from typing import Final

from jobyard.backends.base import Node, Phase, Report
from jobyard.backends.containers import NO_GATE
from jobyard.backends.kubernetes_job import JOB, STAGING, KubernetesOptions, Object, tolerates
from jobyard.model.outcome import Cause

_NEVER_STARTS: Final = ("InvalidImageName", "ErrImageNeverPull")
_FAILS_TO_START: Final = (
    *("ErrImagePull", "ImagePullBackOff", "ImageInspectError", "RegistryUnavailable"),
    *("CreateContainerConfigError", "CreateContainerError", *_NEVER_STARTS),
)
# Another eviction for the disk says that "the node was low" on it.
_OWN_DISK: Final = re.compile(r"exceeds the (total )?limit|exceeded its local ephemeral storage")
_OVER: Final = ("Succeeded", "Failed")
_NODE_FAILED: Final = ("DeletionByTaintManager", "DeletionByPodGC")


def has_ended(pod: Object) -> bool:
    return bool(pod["deleted"]) or pod["status"].get("phase") in _OVER


def is_deleted(thing: Object) -> bool:
    return bool(thing.get("deleted") or thing["metadata"].get("deletionTimestamp"))


def condition(thing: Object, kind: str, status: str = "True") -> Object:
    conditions = thing.get("status", {}).get("conditions") or ()
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, status)), {})


def failure_to_start(pod: Object) -> tuple[str, bool]:
    """Why a container does not start, which never fails its Job, and whether that is final."""
    for container in pod["status"].get("containerStatuses") or ():
        waiting = container["state"].get("waiting", {})
        if waiting.get("reason") in _FAILS_TO_START:
            words = f"the image {container['image']} does not start: {_words(waiting)}"
            return words, waiting["reason"] in _NEVER_STARTS
    return "", False


def live_report(pod: Object) -> Report:
    node, states = pod["spec"]["nodeName"], _states(pod)
    job, staging = (states.get(name, {}).get("terminated", {}) for name in (JOB, STAGING))
    # Either container would wait for the other in vain.
    if STAGING in states and (job.get("reason") == "StartError" or job.get("exitCode") == NO_GATE):
        return Report(Phase.HELD, node, _words(job), Cause.MISSED_START)
    if staging.get("exitCode", 0) >= 128 and not job and not is_deleted(pod):
        cause = Cause.MISSED_START if staging.get("reason") == "StartError" else Cause.NODE_LOST
        return Report(Phase.HELD, node, f"its staging container ended: {_words(staging)}", cause)
    if "waiting" in states.get(JOB, {"waiting": {}}) or "waiting" in states.get(STAGING, {}):
        waits = (state["waiting"] for state in states.values() if "waiting" in state)
        return Report(Phase.QUEUED, node, _words(next(waits, {})))
    return Report(Phase.RUNNING, node)


def final_report(pod: Object, *, job_exists: bool) -> Report:
    status, node = pod["status"], pod["spec"]["nodeName"]
    endings = {name: state.get("terminated", {}) for name, state in _states(pod).items()}
    failed = next((e for e in map(endings.get, (STAGING, JOB)) if e and e["exitCode"]), None)
    if endings.get(JOB, {}).get("reason") == "OOMKilled":  # even with exit code 0
        cause, words = Cause.OUT_OF_MEMORY, "Kubernetes says OOMKilled"
    elif status.get("reason") == "Evicted" and _OWN_DISK.search(status.get("message", "")):
        cause, words = Cause.OUT_OF_DISK, f"{_words(status)} Raise the site's `disk` for this rule"
    elif not job_exists:
        cause, words = Cause.CANCELLED, "its Job was deleted"
    elif disruption := condition(pod, "DisruptionTarget"):
        lost = disruption.get("reason") in _NODE_FAILED
        cause, words = Cause.NODE_LOST if lost else Cause.PREEMPTED, _words(disruption)
    elif status.get("reason") == "DeadlineExceeded":
        cause, words = Cause.OUT_OF_TIME, _words(status)
    elif status.get("reason"):  # the kubelet threw it out, or never let it in
        cause = Cause.PREEMPTED if status["reason"] == "Evicted" else Cause.NODE_LOST
        words = _words(status)
    elif is_deleted(pod):
        cause, words = Cause.PREEMPTED, "its pod was deleted"
        if node and status.get("phase") not in _OVER:  # by force, so its heartbeat must decide
            return Report(Phase.ABSENT, node, words)
    elif failed:
        cause = Cause.MISSED_START if failed.get("reason") == "StartError" else Cause.EXIT_CODE
        words = f"exit code {failed['exitCode']}, {_words(failed)}"
    else:
        cause, words = Cause.SUCCESS, ""
    return Report(Phase.ENDED, node, words, cause)


def node_of(node: Object, options: KubernetesOptions, attribute: str) -> Node:
    from kubernetes.utils import parse_quantity

    metadata, spec = node["metadata"], node["spec"]
    if not condition(node, "Ready"):
        state = "NotReady"
    elif spec.get("unschedulable"):
        state = "Cordoned"
    elif all(tolerates(options, taint) for taint in spec.get("taints", ())):
        state = "Ready"
    else:
        state = "Tainted"
    has = node["status"].get("allocatable", {})
    cores, memory, gpus = (
        parse_quantity(has.get(name, 0)) for name in ("cpu", "memory", options.gpu_resource)
    )
    labels = tuple(label for label in metadata.get("labels", {}).items() if label[0] == attribute)
    usable = state == "Ready"
    return Node(metadata["name"], state, usable, int(cores), int(memory), int(gpus), labels)


def _states(pod: Object) -> dict[str, Object]:
    return {one["name"]: one["state"] for one in pod["status"].get("containerStatuses") or ()}


def _words(facts: Object) -> str:
    return ": ".join(facts[key].strip() for key in ("reason", "message") if facts.get(key))
