"""One namespace of a cluster, through the official client, as plain JSON."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Final

from jobyard.backends.base import Unavailable
from jobyard.backends.kubernetes_job import TOKEN_LABEL, KubernetesOptions, Object
from jobyard.model.errors import JobyardError

_TIMEOUT: Final = (10, 60)  # to connect, and to read
_PAGE: Final = 500
_WATCH_SECONDS: Final = 300
_OWN_NAMESPACE: Final = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"


class KubernetesError(Unavailable):
    """The API server answered with an error."""

    def __init__(self, status: int, words: str) -> None:
        super().__init__(words)
        self.status = status


class KubernetesApi:
    def __init__(self, options: KubernetesOptions) -> None:
        try:
            from kubernetes import client
        except ImportError:
            remedy = "Install it with: pip install 'jobyard[kubernetes]'"
            raise JobyardError("the Kubernetes client is not installed", remedy) from None
        configuration = client.Configuration()
        usual = _load_identity(options, configuration)
        self.namespace = options.namespace or usual
        configuration.retries = False  # the controller decides what is safe to repeat
        self._client = client.ApiClient(configuration)
        self.host: str = configuration.host
        self.core = client.CoreV1Api(self._client)
        self.batch = client.BatchV1Api(self._client)

    def call(self, method: Callable[..., Any], **arguments: Any) -> Object:
        """Call the API. Raises `Unavailable`, or its subclass `KubernetesError`."""
        with self._faults():
            answer: Object = json.loads(self._request(method, _TIMEOUT, arguments).data)
            return answer

    def pages(self, method: Callable[..., Any], **arguments: Any) -> Iterator[Object]:
        while True:
            yield (page := self.call(method, limit=_PAGE, **arguments))
            if not (more := page["metadata"].get("continue")):
                return
            arguments["_continue"] = more

    def items(self, method: Callable[..., Any], **arguments: Any) -> list[Object]:
        return [item for page in self.pages(method, **arguments) for item in page["items"]]

    def events(self, method: Callable[..., Any], **arguments: Any) -> Iterator[Object]:
        arguments |= {"watch": True, "timeout_seconds": _WATCH_SECONDS}
        with self._faults():
            response = self._request(method, (_TIMEOUT[0], _WATCH_SECONDS + 30), arguments)
            with contextlib.closing(response):
                for event in map(json.loads, response):
                    if event["type"] == "ERROR":
                        raise KubernetesError(event["object"]["code"], event["object"]["message"])
                    yield event

    def close(self) -> None:
        self._client.close()

    def _request(self, method: Callable[..., Any], timeout: object, arguments: Object) -> Any:
        if "namespaced" in method.__name__:
            arguments = arguments | {"namespace": self.namespace}
        response = method(_preload_content=False, _request_timeout=timeout, **arguments)
        if response.status >= 300:
            raise KubernetesError(response.status, _message(response.data))
        return response

    @contextlib.contextmanager
    def _faults(self) -> Iterator[None]:
        from kubernetes.client.exceptions import ApiException
        from kubernetes.config import ConfigException
        from urllib3.exceptions import HTTPError

        try:
            yield
        except ApiException as error:
            raise KubernetesError(error.status or 0, _message(error.body or error.reason)) from None
        except (HTTPError, OSError, ConfigException, json.JSONDecodeError) as error:
            raise Unavailable(f"{self.host}: {error.__cause__ or error}") from None


class PodWatch:
    """Jobyard's pods in the namespace, kept current by one watch on a thread of its own."""

    def __init__(self, api: KubernetesApi) -> None:
        self._api = api
        self._pods: dict[str, dict[str, Object]] = {}  # by token, and then by uid
        self._followed: set[str] = set()  # tokens whose pods are remembered when they are deleted
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._closed = False

    def follow(self, token: str) -> None:
        self._followed.add(token)

    def forget(self, token: str) -> None:
        with self._lock:
            self._followed.discard(token)
            for pod in list(self._pods.get(token, {}).values()):
                if pod.get("deleted"):
                    self._note(pod, deleted=True)

    def refresh(self) -> None:
        """Start afresh if the watch has broken or expired. Raises `Unavailable`."""
        if self._thread and self._thread.is_alive():
            return
        pages = list(
            self._api.pages(self._api.core.list_namespaced_pod, label_selector=TOKEN_LABEL)
        )
        listed = {pod["metadata"]["uid"]: pod for page in pages for pod in page["items"]}
        known = [pod for pods in self._pods.values() for pod in pods.values()]
        for pod in known:
            self._note(pod, deleted=True)
        for pod in listed.values():
            self._note(pod, deleted=False)
        version = pages[-1]["metadata"]["resourceVersion"]
        self._thread = threading.Thread(target=self._watch, args=[version], daemon=True)
        self._thread.start()

    def pods(self, token: str) -> list[Object]:
        """List a token's pods. One that has gone has `deleted`, and is as it was last seen."""
        with self._lock:
            return list(self._pods.get(token, {}).values())

    def close(self) -> None:
        self._closed = True

    def _watch(self, version: str) -> None:
        earliest = 0.0
        with contextlib.suppress(Unavailable):
            while not self._closed and time.monotonic() > earliest:
                earliest = time.monotonic() + 1  # one that ends at once is left to the next poll
                for event in self._api.events(
                    self._api.core.list_namespaced_pod,
                    label_selector=TOKEN_LABEL,
                    resource_version=version,
                    allow_watch_bookmarks=True,
                ):
                    if self._closed:
                        return
                    version = event["object"]["metadata"]["resourceVersion"]
                    if event["type"] != "BOOKMARK":
                        with self._lock:
                            self._note(event["object"], deleted=event["type"] == "DELETED")

    def _note(self, pod: Object, *, deleted: bool) -> None:
        metadata = pod["metadata"]
        token = metadata["labels"][TOKEN_LABEL]
        pods = self._pods.setdefault(token, {})
        metadata.pop("managedFields", None)  # most of a pod's size, with its containers
        pod["spec"] = {"nodeName": pod["spec"].get("nodeName", "")}
        pods[metadata["uid"]] = pod | {"deleted": deleted}
        if deleted and token not in self._followed:
            del pods[metadata["uid"]]
        if not pods:
            del self._pods[token]


def _load_identity(options: KubernetesOptions, configuration: Any) -> str:
    """Load a kubeconfig or the pod's own account, as kubectl does, and return its namespace."""
    from kubernetes import config

    named = options.kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    paths = [os.path.expanduser(path) for path in named.split(os.pathsep)]
    found = os.pathsep.join(filter(os.path.isfile, paths))
    if not found and (options.kubeconfig or "KUBERNETES_SERVICE_HOST" not in os.environ):
        raise JobyardError(
            f"there are no credentials for Kubernetes: {named} does not exist",
            "Set KUBECONFIG or the site's `kubeconfig`, or run inside the cluster.",
        )
    try:
        if not found:
            config.load_incluster_config(configuration)
            with open(_OWN_NAMESPACE) as file:
                return file.read().strip()
        merged = config.kube_config.KubeConfigMerger(found).config
        config.load_kube_config(found, options.context or None, configuration)
        chosen = merged["contexts"].get_with_name(options.context or merged["current-context"])
        return str(chosen["context"].safe_get("namespace") or "default")
    except Exception as error:  # the client lets through whatever a malformed file causes
        words = error if isinstance(error, config.ConfigException | OSError) else "it is malformed"
        remedy = "Check that `kubectl get jobs` works."
        raise JobyardError(
            f"cannot use {found or 'the service account'}: {words}", remedy
        ) from None


def _message(body: str | bytes) -> str:
    try:
        return str(json.loads(body)["message"])
    except (ValueError, LookupError, TypeError):
        return (body.decode(errors="replace") if isinstance(body, bytes) else body).strip()[:500]
