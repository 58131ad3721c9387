"""Kubernetes: one batch Job for each allocation."""

from __future__ import annotations

import contextlib
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Final

from jobyard.backends import kubernetes_job as manifests
from jobyard.backends import kubernetes_status as status
from jobyard.backends.base import (
    Backend,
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
from jobyard.backends.commands import chunks
from jobyard.backends.kubernetes_api import KubernetesApi, KubernetesError, PodWatch
from jobyard.backends.kubernetes_job import TOKEN_LABEL, KubernetesOptions, NamespaceRules, Object
from jobyard.backends.transport import LocalTransport, Transport
from jobyard.model.errors import JobyardError
from jobyard.model.outcome import Cause
from jobyard.model.resources import Resources

_UNAUTHORIZED, _FORBIDDEN, _NOT_FOUND, _EXISTS, _TOO_MANY = 401, 403, 404, 409, 429
_INVALID: Final = (400, _FORBIDDEN, _NOT_FOUND, 413, 422)
_SELECTED: Final = 100  # tokens in one label selector
_POD_PATIENCE: Final = 5.0  # seconds for a Job to get its pod, before the reason is looked up
_ENFORCED: Final = "pod-security.kubernetes.io/enforce"
_OBSTACLE: Final = re.compile(r"Failed(Create|CreatePodSandBox|Mount|AttachVolume|MapVolume)")
_ONLY_BUSY: Final = re.compile(r"Insufficient|Too many pods|exceeded quota")


class KubernetesBackend(Backend[KubernetesOptions]):
    options_type = KubernetesOptions
    poll_interval = 2.0  # the watch answers, so most polls make no request
    submit_rate = 20.0
    keeps_records = True
    limits_time = False
    reserved_cores = 1
    places_jobs = True

    def __init__(self, options: KubernetesOptions, transport: Transport) -> None:
        super().__init__(options, transport)
        self._stuck: dict[str, dict[str, float]] = {}  # by token: since when, for each obstacle
        self._complained: tuple[float, dict[str, str] | None] = -_POD_PATIENCE, {}

    @cached_property
    def _api(self) -> KubernetesApi:
        return KubernetesApi(self.options)

    @cached_property
    def _watch(self) -> PodWatch:
        return PodWatch(self._api)

    @cached_property
    def _rules(self) -> NamespaceRules:
        """Read what the namespace demands, as far as this account may look."""
        api, cpu_limit, labels = self._api, False, {}
        with _unless_forbidden():
            for ranges in api.items(api.core.list_namespaced_limit_range):
                for limit in ranges["spec"]["limits"]:
                    cpu_limit |= "cpu" in limit.get("default", {}) | limit.get("max", {})
        with _unless_forbidden():
            for quota in api.items(api.core.list_namespaced_resource_quota):
                cpu_limit |= "limits.cpu" in quota["spec"].get("hard", {})
        with _unless_forbidden():
            labels = api.call(api.core.read_namespace, name=api.namespace)["metadata"]["labels"]
        return NamespaceRules(cpu_limit, labels.get(_ENFORCED) == "restricted")

    def check(self) -> None:
        if not isinstance(self.transport, LocalTransport):
            raise JobyardError("Kubernetes is not reached over SSH", "Leave out `host`.")
        api = self._api
        try:
            for listing in api.batch.list_namespaced_job, api.core.list_namespaced_pod:
                api.call(listing, limit=1, label_selector=TOKEN_LABEL)
        except KubernetesError as error:
            if error.status == _UNAUTHORIZED:
                problem, remedy = f"{api.host} rejects your credentials", "Log in again."
                raise JobyardError(problem, remedy) from None
            if error.status == _FORBIDDEN:
                remedy = "Set `namespace` to one of yours, or ask for the `edit` role in it."
                raise JobyardError(str(error), remedy) from None
            raise
        try:
            api.call(api.core.read_namespace, name=api.namespace)
        except KubernetesError as error:  # many accounts may not look
            if error.status == _NOT_FOUND:
                raise JobyardError(str(error), "Create it, or set `namespace`.") from None

    def check_folder(self, folder: str) -> None:
        _check_mounted(folder, self.options)

    def check_request(self, resources: Resources, options: KubernetesOptions) -> None:
        super().check_request(resources, options)
        for key in "kubeconfig", "context", "namespace":
            if getattr(options, key) != getattr(self.options, key):
                raise JobyardError(f"{key} cannot differ by rule", "Give it a site of its own.")
        manifests.check_options(options)
        if self.storage.startswith("s3"):
            manifests.check_credentials(options)

    def submit(self, submission: Submission[KubernetesOptions]) -> list[str]:
        api, name, shared = self._api, manifests.name_of(submission), not self.storage
        if shared:
            _check_mounted(submission.folder, submission.options)
        elif self.storage.startswith("s3"):
            manifests.check_credentials(submission.options)
        secret = manifests.secret_for(submission, shared=shared)
        body = manifests.job_for(submission, self._rules, shared=shared, secret=bool(secret))
        self._watch.follow(submission.token)
        if secret:
            self._create(api.core.create_namespaced_secret, secret)
        try:
            job = self._create(api.batch.create_namespaced_job, body)
        except (Busy, Refused):  # no Job will own the Secret, and the next try has another name
            self._watch.forget(submission.token)
            with contextlib.suppress(Unavailable):
                self._delete_secrets([submission.token] if secret else [])
            raise
        job = job or api.call(api.batch.read_namespaced_job, name=name)
        if status.is_deleted(job):
            raise Unavailable(f"the Job {name} is being deleted")
        if secret:  # so that it goes with its Job, even if no controller ever comes back
            owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name}
            owned = {"metadata": {"ownerReferences": [owner | {"uid": job["metadata"]["uid"]}]}}
            with contextlib.suppress(Unavailable):
                api.call(api.core.patch_namespaced_secret, name=name, body=owned)
        return [name]

    def poll(self, tickets: Sequence[Ticket]) -> Mapping[Ticket, Report]:
        for ticket in tickets:
            self._watch.follow(ticket.token)
        self._watch.refresh()
        pods = {ticket: _main_pod(self._watch.pods(ticket.token)) for ticket in tickets}
        # Only its Job tells why a pod is missing, or was deleted.
        jobs = self._jobs(t.token for t, pod in pods.items() if not pod or status.is_deleted(pod))
        reports = {}
        for ticket, pod in pods.items():
            job = jobs.get(ticket.token)
            if pod and status.has_ended(pod):
                exists = not status.is_deleted(pod) or bool(job and not status.is_deleted(job))
                reports[ticket] = status.final_report(pod, job_exists=exists)
            elif pod:
                reports[ticket] = self._live_report(ticket.token, pod)
            else:
                reports[ticket] = self._report_without_pod(ticket.token, job)
        return reports

    def cancel(self, tickets: Sequence[Ticket]) -> None:
        for selector in _selectors(ticket.token for ticket in tickets):
            self._api.call(
                self._api.batch.delete_collection_namespaced_job,
                label_selector=selector,
                propagation_policy="Background",  # the default leaves the pod running
            )

    def release(self, tickets: Sequence[Ticket]) -> None:
        self.cancel(tickets)
        self._delete_secrets(ticket.token for ticket in tickets)
        for ticket in tickets:
            self._watch.forget(ticket.token)
            self._stuck.pop(ticket.token, None)

    def find(self, token: str, submitted: float, spool: str) -> Mapping[int, str]:
        job = self._jobs([token]).get(token)
        return {0: job["metadata"]["name"]} if job else {}

    def survey(self) -> Survey:
        pods = self._api.items(self._api.core.list_namespaced_pod)
        phases = Counter(pod["status"].get("phase") for pod in pods)
        return Survey(tuple(self.nodes_for(self.options)), phases["Pending"], phases["Running"])

    def nodes_for(self, options: KubernetesOptions, attribute: str = "") -> Sequence[Node]:
        selector = ",".join(f"{key}={value}" for key, value in options.node_selector.items())
        listed = []
        with _unless_forbidden():  # many accounts may not look
            listed = self._api.items(self._api.core.list_node, label_selector=selector)
        return [status.node_of(node, options, attribute) for node in listed]

    def close(self) -> None:
        if "_api" in vars(self):
            self._watch.close()
            self._api.close()

    def _create(self, method: Callable[..., object], body: Object) -> Object | None:
        """Create an object and return it. None if an earlier try has made it."""
        try:
            return self._api.call(method, body=body, field_validation="Strict")
        except KubernetesError as error:
            if error.status == _EXISTS and "already exists" in str(error):
                return None
            if error.status in (_TOO_MANY, _EXISTS) or "exceeded quota" in str(error):
                raise Busy(str(error)) from None
            if error.status in _INVALID:
                raise Refused(str(error)) from None
            raise
        except ValueError as error:  # newer clients check types themselves
            raise Refused(" ".join(str(error).partition(" [type=")[0].split())) from None

    def _delete_secrets(self, tokens: Iterable[str]) -> None:
        for selector in _selectors(tokens):
            with _unless_forbidden():  # then it made none either, or they go with their Jobs
                self._api.call(
                    self._api.core.delete_collection_namespaced_secret, label_selector=selector
                )

    def _jobs(self, tokens: Iterable[str]) -> dict[str, Object]:
        return {
            job["metadata"]["labels"][TOKEN_LABEL]: job
            for selector in _selectors(tokens)
            for job in self._api.items(self._api.batch.list_namespaced_job, label_selector=selector)
        }

    def _live_report(self, token: str, pod: Object) -> Report:
        words, is_final = status.failure_to_start(pod)
        if words:
            if is_final or self._stuck_for(token, "image") > self.options.pull_timeout:
                return Report(Phase.HELD, pod["spec"]["nodeName"], words, Cause.MISSED_START)
            return Report(Phase.QUEUED, pod["spec"]["nodeName"], words)
        if unplaced := status.condition(pod, "PodScheduled", "False"):
            return self._waiting(token, unplaced.get("message", "").partition(" preemption:")[0])
        report = status.live_report(pod)
        if report.phase is Phase.QUEUED and self._stuck_for(token, "creation") > _POD_PATIENCE:
            # Only events tell a volume that does not mount from a large image on its way.
            events = self._complaints()
            words = report.reason if events is None else events.get(pod["metadata"]["uid"], "")
            if words:
                is_late = self._stuck_for(token, "creation") > self.options.start_timeout
                return Report(Phase.HELD if is_late else Phase.QUEUED, report.node, words)
        return report

    def _report_without_pod(self, token: str, job: Object | None) -> Report:
        if job is None:
            return Report(Phase.ABSENT)
        if status.condition(job, "Complete") or status.condition(job, "Failed"):
            return Report(Phase.ABSENT, reason="its pod is gone")
        if self._stuck_for(token, "pod") < _POD_PATIENCE:
            return Report(Phase.QUEUED)
        return self._waiting(token, (self._complaints() or {}).get(job["metadata"]["uid"], ""))

    def _waiting(self, token: str, words: str) -> Report:
        """Report a pod with no node. Unless the cluster is just full, `start_timeout` holds it."""
        if not words or _ONLY_BUSY.search(words):
            self._stuck.get(token, {}).pop("place", None)
        elif self._stuck_for(token, "place") > self.options.start_timeout:
            return Report(Phase.HELD, reason=words)
        return Report(Phase.QUEUED, reason=words)

    def _stuck_for(self, token: str, obstacle: str) -> float:
        now = time.monotonic()
        return now - self._stuck.setdefault(token, {}).setdefault(obstacle, now)

    def _complaints(self) -> dict[str, str] | None:
        """Why Jobs get no pod, and pods no container, by uid. None if we may not list events."""
        if time.monotonic() > self._complained[0] + _POD_PATIENCE:
            found = None
            with _unless_forbidden():
                listing = self._api.core.list_namespaced_event
                found = {
                    event["involvedObject"].get("uid"): f"{event['reason']}: {event['message']}"
                    for event in self._api.items(listing, field_selector="type=Warning")
                    if _OBSTACLE.fullmatch(event.get("reason", ""))
                }
            self._complained = time.monotonic(), found
        return self._complained[1]


@contextlib.contextmanager
def _unless_forbidden() -> Iterator[None]:
    try:
        yield
    except KubernetesError as error:
        if error.status != _FORBIDDEN:
            raise


def _check_mounted(folder: str, options: KubernetesOptions) -> None:
    if not manifests.is_mounted(folder, options):
        raise JobyardError(
            f"its pods can neither write to {folder} nor use an object store",
            'Set storage = "s3://BUCKET/PREFIX", or mount this folder at the same path: '
            'volumes = ["CLAIM:/path"].',
        )


def _main_pod(pods: list[Object]) -> Object | None:
    """Choose the pod that speaks for a Job. A second one may start, and finds the claim taken."""
    return min(
        pods, key=lambda p: (status.has_ended(p), p["metadata"]["creationTimestamp"]), default=None
    )


def _selectors(tokens: Iterable[str]) -> Iterator[str]:
    return (f"{TOKEN_LABEL} in ({','.join(some)})" for some in chunks(tokens, _SELECTED))
