"""The options of a Kubernetes site, and the Job and Secret that a submission becomes."""

from __future__ import annotations

import fnmatch
import math
import os
import re
import sys
from base64 import b64encode
from pathlib import PurePosixPath
from typing import Annotated, Any, Final

from msgspec import Meta, Struct

from jobyard.backends import containers
from jobyard.backends.base import Submission
from jobyard.backends.commands import job_script, safe_name
from jobyard.backends.transport import clean_environment
from jobyard.model.errors import JobyardError
from jobyard.model.tables import Duration, Size

Object = dict[str, Any]

TOKEN_LABEL: Final = "jobyard/token"
JOB, STAGING = "job", "staging"  # the containers' names
_WORK: Final = "/jobyard"
_KEPT: Final = 7 * 86400  # seconds for which a finished Job stays if no controller collects it
_STORAGE_VARIABLES: Final = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    *("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
)
_OURS: Final = ("containers", "volumes", "restartPolicy", "nodeName", "activeDeadlineSeconds")
_OURS_IN_CONTAINERS: Final = (
    *("name", "image", "command", "args", "workingDir", "env", "envFrom", "volumeMounts"),
)
_RESTRICTED: Final = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "runAsNonRoot": True,
    "seccompProfile": {"type": "RuntimeDefault"},
}
_REQUIRED: Final = "requiredDuringSchedulingIgnoredDuringExecution"
_VOLUME: Final = re.compile(r"(?P<source>[^:]+)(:(?P<mount>/[^:]*))?(:(?P<mode>ro|rw))?")
_TOLERATION: Final = re.compile(r"(?P<key>[^=:]+)(=(?P<value>[^:]*))?(:(?P<effect>\w+))?")


class KubernetesOptions(Struct, frozen=True, kw_only=True):
    kubeconfig: str = ""
    context: str = ""
    namespace: str = ""
    image: str = f"python:{sys.version_info.major}.{sys.version_info.minor}-slim"
    staging_image: str = ""
    pull_secrets: tuple[str, ...] = ()
    service_account: str = ""
    user: int | str = ""
    volumes: tuple[str | Object, ...] = ()
    staging_volumes: tuple[str | Object, ...] = ()
    node_selector: dict[str, str] = {}
    tolerations: tuple[str | Object, ...] = ()
    gpu_resource: str = "nvidia.com/gpu"
    disk: Size = Size(0)
    overcommit: Annotated[float, Meta(ge=1, le=1000)] = 1.0
    getenv: tuple[str, ...] | None = None
    environment: dict[str, str | int | float] = {}
    labels: dict[str, str] = {}
    extra: Object = {}
    container_extra: Object = {}
    pull_timeout: Duration = Duration(120)
    start_timeout: Duration = Duration(900)


class NamespaceRules(Struct, frozen=True):
    """What a namespace demands of each container."""

    cpu_limit: bool = False  # a quota counts it, or a default could be below the request
    is_restricted: bool = False  # by the Pod Security Standard of that name


def check_options(options: KubernetesOptions) -> None:
    _volumes(options.volumes + options.staging_volumes, "")
    _security(options, shared=True)
    for toleration in options.tolerations:
        _toleration(toleration)
    for key in options.extra.keys() & _OURS:
        raise JobyardError(f"extra cannot set {key}", "Jobyard sets that itself.")
    for key in options.container_extra.keys() & _OURS_IN_CONTAINERS:
        raise JobyardError(f"container_extra cannot set {key}", "Jobyard sets that itself.")
    for name in options.getenv or ():
        if "*" not in name and name not in os.environ:
            raise JobyardError(f"getenv names {name}, which is not set", "Export it first.")


def check_credentials(options: KubernetesOptions) -> None:
    """Refuse to give pods, unasked, storage credentials that will expire under them."""
    is_passed = options.getenv is None and not options.service_account
    if is_passed and os.environ.get("AWS_SESSION_TOKEN"):
        raise JobyardError(
            "AWS_SESSION_TOKEN will expire, and a job that outlives it could not store its results",
            "Set `service_account` to one with a role, or use a key that lasts. "
            'If the whole run will end in time, set getenv = ["AWS_*"].',
        )


def is_mounted(folder: str, options: KubernetesOptions) -> bool:
    mounts = _volumes(options.volumes, "")[1]
    holders = [one for one in mounts if PurePosixPath(folder).is_relative_to(one["mountPath"])]
    return bool(holders) and not max(holders, key=lambda one: len(one["mountPath"]))["readOnly"]


def tolerates(options: KubernetesOptions, taint: Object) -> bool:
    return taint["effect"] == "PreferNoSchedule" or any(
        one.get("key") in (None, "", taint["key"])
        and one.get("effect") in (None, "", taint["effect"])
        and (one.get("operator") == "Exists" or one.get("value", "") == taint.get("value", ""))
        for one in map(_toleration, options.tolerations)
    )


def name_of(submission: Submission[Any]) -> str:
    """Name a submission's Job, always alike, so that the API server refuses a second copy."""
    readable = safe_name(submission.name.replace("_", "-"), 62 - len(submission.token))
    return f"{readable.lower()}-{submission.token}"


def secret_for(submission: Submission[KubernetesOptions], *, shared: bool) -> Object | None:
    options, ours = submission.options, clean_environment()
    patterns = options.getenv
    if patterns is None:  # a service account is taken to bring its own credentials
        patterns = () if shared or options.service_account else _STORAGE_VARIABLES
    names = {name for pattern in patterns for name in fnmatch.filter(ours, pattern)}
    data = {
        name: b64encode(os.fsencode(ours[name])).decode()
        for name in sorted(names - options.environment.keys())
        if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)
    }
    secret = {"apiVersion": "v1", "kind": "Secret", "immutable": True, "data": data}
    return secret | {"metadata": _metadata(submission)} if data else None


def job_for(
    submission: Submission[KubernetesOptions], rules: NamespaceRules, *, shared: bool, secret: bool
) -> Object:
    options, metadata = submission.options, _metadata(submission)
    volumes, mounts = _volumes(options.volumes, "volume")
    if not shared:
        volumes.append({"name": "work", "emptyDir": {}})
        mounts.append({"name": "work", "mountPath": _WORK})
    variables = _environment(options)
    if not shared:
        variables.append({"name": containers.WORK_FOLDER, "value": _WORK})
    common: Object = {
        "volumeMounts": mounts,
        "workingDir": "/" if shared else _WORK,
        "env": variables,
        "envFrom": [{"secretRef": {"name": metadata["name"]}}] if secret else [],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    command = _command(job_script(submission) if shared else submission.script)
    job = common | {"name": JOB, "image": options.image, "command": command}
    job["resources"] = _resources(submission)
    members = [job]
    if options.staging_image and not shared:
        own_volumes, own_mounts = _volumes(options.staging_volumes, "staging")
        volumes += own_volumes
        job["command"] = _command(containers.GUEST)
        staging = {
            "name": STAGING,
            "image": options.staging_image,
            "command": command,
            "env": [*common["env"], {"name": containers.HAS_GUEST, "value": "1"}],
            "volumeMounts": list({one["mountPath"]: one for one in mounts + own_mounts}.values()),
            "resources": {"requests": {"cpu": _cpu(0.1, options), "memory": "128Mi"}},
        }
        members.append(common | staging)
    pod: Object = {
        "restartPolicy": "Never",
        "containers": [_conforming(one, submission, rules) for one in members],
        "volumes": volumes,
        "nodeSelector": options.node_selector,
        "tolerations": list(map(_toleration, options.tolerations)),
        "imagePullSecrets": [{"name": name} for name in options.pull_secrets],
        "serviceAccountName": options.service_account,
        "securityContext": _security(options, shared=shared),
        "enableServiceLinks": False,
    }
    # The script keeps the limit. This is a backstop, which a stage-out that waits must not meet.
    if shared and (limit := submission.resources.time):
        pod["activeDeadlineSeconds"] = math.ceil(limit + options.start_timeout)
    # An autoscaler would otherwise evict hours of work to empty a node.
    notes = metadata["annotations"] | {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
    template = {
        "metadata": {"labels": metadata["labels"], "annotations": notes},
        "spec": _placed(_merged(pod, options.extra), submission),
    }
    spec = {"backoffLimit": 0, "ttlSecondsAfterFinished": _KEPT, "template": template}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def _conforming(
    container: Object, submission: Submission[KubernetesOptions], rules: NamespaceRules
) -> Object:
    """Add to a container what its namespace demands, and then the user's own fields."""
    if rules.cpu_limit:
        cores = max(1, submission.resources.cores) if container["name"] == JOB else 1
        container = _merged(container, {"resources": {"limits": {"cpu": str(cores)}}})
    if rules.is_restricted:
        container = container | {"securityContext": _RESTRICTED}
    whole: Object = _merged(container, submission.options.container_extra)
    return whole


def _placed(pod: Object, submission: Submission[KubernetesOptions]) -> Object:
    """Pin a pod to a node, or keep it off some, by affinity.

    `nodeName` would skip the scheduler, and fail a pod that does not fit at once.
    """
    pin = submission.resources.pin
    rules = [("In", pin.node)] if pin else [("NotIn", node) for node in submission.avoid]
    if not rules:
        return pod
    fields = [{"key": "metadata.name", "operator": how, "values": [node]} for how, node in rules]
    given = pod.get("affinity", {}).get("nodeAffinity", {}).get(_REQUIRED, {})
    terms = [
        term | {"matchFields": [*term.get("matchFields", ()), *fields]}
        for term in given.get("nodeSelectorTerms") or [{}]
    ]
    placed: Object = _merged(
        pod, {"affinity": {"nodeAffinity": {_REQUIRED: {"nodeSelectorTerms": terms}}}}
    )
    return placed


def _metadata(submission: Submission[KubernetesOptions]) -> Object:
    ours = {"app.kubernetes.io/managed-by": "jobyard", TOKEN_LABEL: submission.token}
    return {
        "name": name_of(submission),
        "labels": submission.options.labels | ours,
        "annotations": {"jobyard/name": submission.name[:4096]},
    }


def _command(script: str) -> list[str]:
    return list(map(_literal, containers.container_command(script)))


def _literal(text: str) -> str:
    """Escape text for Kubernetes, which expands `$(NAME)` and turns `$$` into `$`."""
    return text.replace("$", "$$")


def _environment(options: KubernetesOptions) -> list[Object]:
    given = options.environment | {"JOBYARD_INDEX": 0}
    return [
        *({"name": name, "value": _literal(str(value))} for name, value in given.items()),
        {"name": "JOBYARD_NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
    ]


def _resources(submission: Submission[KubernetesOptions]) -> Object:
    wanted, options = submission.resources, submission.options
    amounts = {
        "memory": wanted.memory,
        "ephemeral-storage": options.disk,
        options.gpu_resource: wanted.gpus,
    }
    limits = {name: str(int(amount)) for name, amount in amounts.items() if amount}
    return {"requests": limits | {"cpu": _cpu(wanted.cores, options)}, "limits": limits}


def _cpu(cores: float, options: KubernetesOptions) -> str:
    return f"{math.ceil(cores * 1000 / options.overcommit)}m"


def _security(options: KubernetesOptions, *, shared: bool) -> Object:
    """Choose the pod's user. What a job writes on a shared volume must be ours to delete."""
    user = str(options.user).lower() or (f"{os.getuid()}:{os.getgid()}" if shared else "image")
    if user == "image":
        return {}
    if not re.fullmatch(r"\d{1,10}(:\d{1,10})?", user):
        raise JobyardError(f"user cannot be '{options.user}'", "Give UID, UID:GID or image.")
    return dict(zip(("runAsUser", "runAsGroup"), map(int, user.split(":")), strict=False))


def _volumes(given: tuple[str | Object, ...], prefix: str) -> tuple[list[Object], list[Object]]:
    """The pod's volumes, and a container's mounts."""
    volumes: list[Object] = []
    mounts = []
    for one in given:
        source = _short_volume(one) if isinstance(one, str) else dict(one)
        mount = {
            "mountPath": source.pop("mount", None),
            "readOnly": source.pop("read_only", False),
            "subPath": source.pop("sub_path", ""),
        }
        if not str(mount["mountPath"]).startswith("/") or len(source) != 1:
            raise JobyardError(
                f"the volume {one!r} needs one source, and an absolute path to be mounted at",
                'Write "CLAIM:/path", "/host/path", or {mount = "/path", nfs = {...}}.',
            )
        # A pod that lists one claim twice never starts.
        name = next((v["name"] for v in volumes if source.items() <= v.items()), "")
        if not name:
            volumes.append(source | {"name": (name := f"{prefix}-{len(volumes)}")})
        mounts.append(mount | {"name": name})
    return volumes, mounts


def _short_volume(text: str) -> Object:
    if not (parts := _VOLUME.fullmatch(text)):
        return {}
    source = parts["source"]
    volume = {"mount": parts["mount"] or source, "read_only": parts["mode"] == "ro"}
    if source.startswith("/"):
        return volume | {"hostPath": {"path": source}}
    return volume | {"persistentVolumeClaim": {"claimName": source}}


def _toleration(given: str | Object) -> Object:
    if not isinstance(given, str):
        return given
    if not (parts := _TOLERATION.fullmatch(given)):
        raise JobyardError(f"cannot read the toleration '{given}'", "Write KEY[=VALUE][:EFFECT].")
    stated = {name: value for name, value in parts.groupdict().items() if value is not None}
    return stated | {"operator": "Equal" if "value" in stated else "Exists"}


def _merged(ours: Any, theirs: Any) -> Any:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours | {key: _merged(ours.get(key), value) for key, value in theirs.items()}
    return theirs
