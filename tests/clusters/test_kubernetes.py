"""The Kubernetes back end on a real node."""

import json
import os

import pytest
from msgspec.structs import replace
from support.pods import IMAGE, NODE, kubectl, new_namespace, objects

from jobyard.backends.base import Busy, Phase, Refused
from jobyard.backends.kubernetes import KubernetesBackend
from jobyard.backends.kubernetes_api import KubernetesApi, KubernetesError
from jobyard.backends.kubernetes_job import KubernetesOptions
from jobyard.backends.transport import LocalTransport
from jobyard.model.errors import JobyardError
from jobyard.model.outcome import Cause
from jobyard.model.resources import Resources
from jobyard.testing import BackendConformance, eventually


@pytest.fixture(scope="module")
def namespace():
    return new_namespace()


@pytest.fixture
def options(namespace, tmp_path):
    volumes = (str(tmp_path),)
    return KubernetesOptions(namespace=namespace, image=IMAGE, volumes=volumes, overcommit=20)


@pytest.fixture
def make_backend(options):
    return lambda **changes: KubernetesBackend(replace(options, **changes), LocalTransport())


class TestConformance(BackendConformance):
    @pytest.fixture
    def make_backend(self, make_backend):
        return make_backend

    @pytest.fixture
    def work_folder(self, tmp_path):
        return str(tmp_path)


def test_a_repeated_submission_makes_one_job_with_the_options_given(driver, options, monkeypatch):
    monkeypatch.setenv("LAB_KEY", "it's $(SECRET)")
    options = replace(
        options,
        getenv=("LAB_*",),
        environment={"PLAIN": "$(HOME) $$"},
        node_selector={"kubernetes.io/hostname": NODE},
        tolerations=("gpu=true:NoSchedule", "spot"),
        service_account="default",
    )
    script = 'echo "$LAB_KEY, $PLAIN, $(id -u)"'
    (ticket,) = driver.submit(script, options=options, name="Ünder_score[x=1]" * 9)
    again = driver.submission(script, options=options, name="Ünder_score[x=1]" * 9)
    assert driver.backend.submit(replace(again, token=ticket.token)) == [ticket.native_id]
    driver.wait([ticket], Phase.ENDED)
    assert driver.output(ticket) == f"it's $(SECRET), $(HOME) $$, {os.getuid()}\n"

    def ours():
        found = objects("jobs,secrets,pods", options.namespace)
        return [one for one in found if ticket.token in one["metadata"]["labels"].values()]

    job, secret, pod = ours()
    assert secret["metadata"]["ownerReferences"][0]["uid"] == job["metadata"]["uid"]
    assert "SECRET" not in json.dumps([job, pod])
    assert {"key": "spot", "operator": "Exists"} in pod["spec"]["tolerations"]
    driver.backend.release([ticket])
    eventually(lambda: not ours(), lambda: "the Job, its pod and its Secret to go")


def test_what_cannot_start_is_given_up_with_the_reason(driver, options, make_backend):
    driver.backend = make_backend(pull_timeout=0.1, start_timeout=0.1)
    cases = {
        "localhost/absent:1": {"image": "localhost/absent:1"},
        "InvalidImageName": {"image": "No Such"},
        "node affinity/selector": {"node_selector": {"pool": "none"}},
        '"nobody" not found': {"service_account": "nobody"},
        "FailedMount": {"volumes": (*options.volumes, {"mount": "/a", "configMap": {"name": "a"}})},
    }
    tickets = [driver.submit("true", options=replace(options, **c))[0] for c in cases.values()]
    waits = driver.submit("true", resources=Resources(gpus=1))
    reports = driver.wait(tickets, Phase.HELD)
    assert [report.cause for report in reports] == [*[Cause.MISSED_START] * 2, None, None, None]
    assert all(words in one.reason for words, one in zip(cases, reports, strict=True)), reports
    (report,) = driver.wait(waits, Phase.QUEUED)
    assert "Insufficient nvidia.com/gpu" in report.reason


def test_a_pod_meets_the_demands_of_its_namespace(driver, options, make_backend):
    strict = new_namespace()
    kubectl("label", "namespace", strict, "pod-security.kubernetes.io/enforce=restricted")
    limits = {"limits": [{"type": "Container", "default": {"cpu": "10m"}}]}
    ranges = {"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "a"}, "spec": limits}
    kubectl("create", "-n", strict, "-f", "-", stdin=json.dumps(ranges))
    claims = ({"mount": options.volumes[0], "emptyDir": {}},)  # it allows no host path
    own = {"imagePullPolicy": "Never"}
    options = replace(options, namespace=strict, volumes=claims, container_extra=own)
    driver.backend = make_backend(namespace=strict)
    driver.wait(driver.submit("true", options=options), Phase.ENDED)
    (pod,) = objects("pods", strict)
    assert pod["spec"]["containers"][0]["imagePullPolicy"] == "Never"


def test_a_pod_that_fills_its_own_disk_is_not_preempted(driver, options):
    script = "head -c 20000000 /dev/zero >/tmp/large; sleep 600"
    tickets = driver.submit(script, options=replace(options, disk=1 << 20))
    assert driver.wait(tickets, Phase.ENDED)[0].cause is Cause.OUT_OF_DISK


def test_an_eviction_is_a_preemption(driver, namespace):
    (ticket,) = driver.submit("sleep 600")
    driver.wait([ticket], Phase.RUNNING)
    pod = kubectl("get", "pods", "-n", namespace, "-l", f"job-name={ticket.native_id}", "-oname")
    name = pod.strip().removeprefix("pod/")
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    url = f"/api/v1/namespaces/{namespace}/pods/{name}/eviction"
    kubectl("create", "--raw", url, "-f", "-", stdin=json.dumps(eviction))
    (report,) = driver.wait([ticket], Phase.ENDED)
    assert (report.cause, report.node) == (Cause.PREEMPTED, NODE) and "Eviction" in report.reason


@pytest.mark.exclusive  # so that it comes late, when the server has forgotten its first versions
def test_one_watch_answers_polls_and_is_renewed_when_it_expires(driver, monkeypatch):
    requests, expiries = [], []
    real_request, real_events = KubernetesApi._request, KubernetesApi.events

    def request(api, method, timeout, arguments):
        requests.append("watch" if arguments.get("watch") else method.__name__)
        return real_request(api, method, timeout, arguments)

    def events(api, method, **arguments):
        try:  # the first asks for a version that the server has long forgotten
            yield from real_events(
                api, method, **arguments | ({} if expiries else {"resource_version": "1"})
            )
        except KubernetesError as error:
            expiries.append(error.status)
            raise

    monkeypatch.setattr(KubernetesApi, "_request", request)
    monkeypatch.setattr(KubernetesApi, "events", events)
    tickets = driver.submit(driver.gated()) + driver.submit(driver.gated())
    driver.wait(tickets, Phase.RUNNING)
    assert expiries == [410]
    requests.clear()
    driver.open_gate()
    driver.wait(tickets, Phase.ENDED)
    assert requests == []


def test_the_servers_refusals_are_told_apart(driver, options, make_backend):
    with pytest.raises(Refused, match="no such label"):
        driver.submit("true", options=replace(options, labels={"no such label": "x"}))
    with pytest.raises(Refused, match="priorityClasName"):
        driver.submit("true", options=replace(options, extra={"priorityClasName": "x"}))
    with pytest.raises(JobyardError, match="can neither write to /elsewhere"):
        driver.backend.check_folder("/elsewhere")
    with pytest.raises(JobyardError, match='namespaces "absent" not found'):
        make_backend(namespace="absent").check()
    full = new_namespace()
    kubectl("create", "quota", "none", "-n", full, "--hard=count/jobs.batch=0")
    eventually(lambda: objects("quota", full)[0].get("status"), lambda: "the quota to count")
    with pytest.raises(Busy, match="exceeded quota"):
        make_backend(namespace=full).submit(driver.submission("true"))
