"""What the one-node testbed cannot stage, and mistakes that are caught without a cluster."""

from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from jobyard.backends import kubernetes_status as status
from jobyard.backends.base import Busy, Phase, Refused, Submission
from jobyard.backends.kubernetes import KubernetesBackend
from jobyard.backends.kubernetes_api import KubernetesError
from jobyard.backends.kubernetes_job import KubernetesOptions, NamespaceRules, job_for
from jobyard.backends.transport import LocalTransport
from jobyard.model.errors import JobyardError
from jobyard.model.outcome import Cause
from jobyard.model.resources import Resources

NODE_IS_FULL = "The node was low on resource: ephemeral-storage."
POD_IS_FULL = "Pod ephemeral local storage usage exceeds the total limit of containers 8Mi."


def pod(phase, deleted=False, **facts):
    spec = {"nodeName": "n1"}
    return {"metadata": {}, "spec": spec, "status": {"phase": phase, **facts}, "deleted": deleted}


def disrupted(reason):
    return [{"type": "DisruptionTarget", "status": "True", "reason": reason}]


def ended(name, code, reason):
    return {"name": name, "state": {"terminated": {"exitCode": code, "reason": reason}}}


@pytest.mark.parametrize(
    ("seen", "phase", "cause"),
    [
        (pod("Failed", conditions=disrupted("DeletionByPodGC")), Phase.ENDED, Cause.NODE_LOST),
        (pod("Failed", reason="OutOfcpu"), Phase.ENDED, Cause.NODE_LOST),
        (pod("Failed", reason="Evicted"), Phase.ENDED, Cause.PREEMPTED),
        (pod("Failed", reason="Evicted", message=NODE_IS_FULL), Phase.ENDED, Cause.PREEMPTED),
        (pod("Failed", reason="Evicted", message=POD_IS_FULL), Phase.ENDED, Cause.OUT_OF_DISK),
        (pod("Failed", reason="DeadlineExceeded"), Phase.ENDED, Cause.OUT_OF_TIME),
        (pod("Running", deleted=True), Phase.ABSENT, None),
    ],
)
def test_a_pods_end_has_a_cause(seen, phase, cause):
    report = status.final_report(seen, job_exists=True)
    assert (report.phase, report.cause) == (phase, cause)


@pytest.mark.parametrize(
    ("name", "code", "reason", "phase"),
    [
        ("job", 137, "OOMKilled", Phase.RUNNING),  # its log is still being stored
        ("job", 128, "StartError", Phase.HELD),
        ("staging", 137, "Error", Phase.HELD),
    ],
)
def test_no_container_waits_for_the_other_in_vain(name, code, reason, phase):
    other = {"name": ({"job", "staging"} - {name}).pop(), "state": {"running": {}}}
    seen = pod("Running", containerStatuses=[ended(name, code, reason), other])
    assert status.live_report(seen).phase is phase


def test_claims_gpus_and_avoided_nodes_reach_the_pod():
    zone = {"matchExpressions": [{"key": "zone", "operator": "Exists"}]}
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    options = KubernetesOptions(
        volumes=("data:/a", "data:/b:ro", {"mount": "/c", "nfs": {"server": "s", "path": "/"}}),
        extra={"affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": [zone]}}}},
    )
    submission = Submission("t", "n", "true", 1, Resources(2, 1 << 30, 1), options, "/a", "/a/s")
    job = job_for(
        replace(submission, avoid=("n1", "n2")), NamespaceRules(), shared=True, secret=False
    )
    spec = job["spec"]["template"]["spec"]
    (container,) = spec["containers"]
    assert [next(iter(volume)) for volume in spec["volumes"]] == ["persistentVolumeClaim", "nfs"]
    assert [mount["readOnly"] for mount in container["volumeMounts"]] == [False, True, False]
    assert container["resources"]["limits"] == {"memory": str(1 << 30), "nvidia.com/gpu": "1"}
    (term,) = spec["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"]
    assert [field["values"] for field in term.pop("matchFields")] == [["n1"], ["n2"]]
    assert term == zone


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"volumes": ("claim",)}, "an absolute path"),
        ({"volumes": ({"mount": "/a"},)}, "one source"),
        ({"tolerations": ("a:b:c",)}, "cannot read the toleration"),
        ({"user": "root"}, "UID:GID"),
        ({"getenv": ("NOT_SET_ANYWHERE",)}, "is not set"),
        ({"extra": {"containers": []}}, "extra cannot set containers"),
        ({"container_extra": {"command": []}}, "container_extra cannot set command"),
        ({"namespace": "other"}, "cannot differ by rule"),
    ],
)
def test_a_bad_option_is_named(changes, words):
    backend = KubernetesBackend(KubernetesOptions(), LocalTransport())
    with pytest.raises(JobyardError, match=words):
        backend.check_request(Resources(), KubernetesOptions(**changes))


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("other", "there are no credentials for Kubernetes"),
        ("config", "cannot use config"),
        ("without/kubernetes.py", "pip install 'jobyard[kubernetes]'"),
    ],
)
def test_what_is_missing_is_named_before_anything_is_submitted(project, file, words):
    project.workflow("wf.job('only', shell='true')")
    project.write(file, "raise ImportError")
    project.env.pop("KUBERNETES_SERVICE_HOST", None)
    path = f"without:{project.env.get('PYTHONPATH', '')}".rstrip(":")
    project.env |= {"KUBECONFIG": "config", "PYTHONPATH": path}
    assert words in project.run("--on", "kubernetes", expect=2).stderr


@pytest.mark.parametrize(("words", "error"), [("exceeded quota", Busy), ("not allowed", Refused)])
def test_a_job_that_is_turned_down_leaves_no_secret(words, error):
    options = KubernetesOptions(volumes=("/a",), getenv=("PATH",))
    backend, api = KubernetesBackend(options, LocalTransport()), Mock()
    vars(backend).update(_api=api, _watch=Mock(), _rules=NamespaceRules())
    api.call = lambda method, **request: method(**request)
    api.batch.create_namespaced_job.side_effect = KubernetesError(403, words)
    with pytest.raises(error):
        backend.submit(Submission("t", "n", "true", 1, Resources(), options, "/a", "/a/s"))
    api.core.create_namespaced_secret.assert_called_once()
    delete = api.core.delete_collection_namespaced_secret
    delete.assert_called_once_with(label_selector="jobyard/token in (t)")


def test_a_session_token_goes_to_pods_only_when_asked_for(project):
    project.workflow("wf.job('only', shell='true')")
    project.env |= {"AWS_SESSION_TOKEN": "soon over", "KUBECONFIG": "config"}
    site = "--on", "kubernetes", "-o", "storage=s3://bucket/runs", "-n"
    assert "AWS_SESSION_TOKEN will expire" in project.run(*site, expect=2).stderr
    project.run(*site, "-o", "getenv=AWS_*")
