"""Whole runs on a real Kubernetes node: on a shared volume, and through a real S3 server alone."""

import os
import sys

import pytest
from support.pilot_runs import PilotRuns
from support.pods import IMAGE, JOBYARD, NODE, PYTHON, configure, kubectl, new_namespace, objects
from support.project import Project, until
from support.site_runs import (
    BOOKS,
    PATIENCE,
    WORDCOUNT,
    SiteFaults,
    SiteRuns,
    await_events,
    await_job,
    causes,
    gated,
    ran_once,
)
from support.sweeps import SCRIPT, statuses, sweep

STORAGE = {
    "storage": f"s3://{os.environ['TESTBED_S3_BUCKET']}/runs",
    "environment": {"AWS_ENDPOINT_URL": os.environ["AWS_ENDPOINT_URL_IN_PODS"]},
}
ROLE = {
    "jobs": "create,get,list,deletecollection",
    "pods": "list,watch",
    "secrets": "create,patch,deletecollection",
}
STAGED = {**STORAGE, "user": 1234, "staging_image": IMAGE, "staging_volumes": JOBYARD}


@pytest.fixture
def namespace():
    return new_namespace()


@pytest.fixture
def site(project, namespace):
    return configure(project, namespace, volumes=[str(project.path), *JOBYARD])


def assert_cleaned_up(namespace):
    until(lambda: not objects("jobs,secrets,pods", namespace), PATIENCE, 0.5)


def test_word_count_is_the_same_here_on_a_volume_and_through_s3(tmp_path, namespace):
    """The shell jobs have neither Python nor bash."""
    projects = {}
    for name in "here", "volume", "s3":
        (tmp_path / name).mkdir()
        project = projects[name] = Project(tmp_path / name)
        for book, text in BOOKS.items():
            project.write(f"books/{book}.txt", text)
        project.write("scripts/unused.sh")
    here, volume, s3 = projects.values()
    mounted = [str(volume.path)]
    sites = {
        here: [],
        volume: configure(
            volume, namespace, {"top": {"volumes": mounted + PYTHON}}, volumes=mounted
        ),
        s3: configure(s3, namespace, {"top": {"volumes": PYTHON}}, **STAGED),
    }
    for run in [one.start(WORDCOUNT, "--set", "data=books", *on) for one, on in sites.items()]:
        run.finish(seconds=PATIENCE)
    assert here.read("top.tsv") == "three\t3\ntwo\t3\nfour\t1\none\t1\n"
    for project in volume, s3:
        assert project.read("top.tsv") == here.read("top.tsv")
        jobs = [(job["state"], job["attempts"], job["node"]) for job in project.jobs().values()]
        assert jobs == [("done", 1, NODE)] * 5
        assert (
            "Nothing to do" in project.run(WORDCOUNT, "--set", "data=books", *sites[project]).text
        )
    assert len(list(volume.path.glob("counts/*"))) == 2 and not list(s3.path.glob("counts/*"))
    secret = os.environ["AWS_SECRET_ACCESS_KEY"].encode()
    assert not [
        path for path in s3.path.rglob("*") if path.is_file() and secret in path.read_bytes()
    ]
    assert_cleaned_up(namespace)


def test_a_killed_controller_costs_no_work(project, site, namespace):
    SiteFaults().test_a_killed_controller_costs_no_work(project, site)
    assert_cleaned_up(namespace)


def test_a_group_a_pipeline_and_a_graph_that_grows_need_only_busybox(project, namespace):
    site = configure(project, namespace, volumes=[str(project.path)])
    SiteRuns().test_a_group_a_pipeline_and_a_graph_that_grows(project, site)


def test_a_controller_in_a_pod_needs_only_the_documented_role(project, namespace):
    kubectl("create", "serviceaccount", "-n", namespace, "controller")
    for kind, verbs in ROLE.items():
        kubectl("create", "role", "-n", namespace, kind, f"--resource={kind}", f"--verb={verbs}")
        account = f"--serviceaccount={namespace}:controller"
        kubectl("create", "rolebinding", "-n", namespace, kind, f"--role={kind}", account)
    options = f"-o image={IMAGE} -o volumes={project.path} -o overcommit=20 -o getenv=KEY"
    inner = f"KEY=sesame {sys.executable} -m jobyard run -C inner --on kubernetes {options}"
    project.workflow(f"wf.job('controller', shell='{inner} --pilots off')")
    project.workflow("wf.job('only', output='key', shell='echo $KEY >key')", "inner/workflow.py")
    volumes = [str(project.path), *JOBYARD]
    site = configure(project, namespace, volumes=volumes, service_account="controller")
    project.run(*site, seconds=PATIENCE)
    assert project.read("inner/key") == "sesame\n"
    assert_cleaned_up(namespace)


@pytest.mark.parametrize("options", [{}, STAGED], ids=["volume", "s3"])
def test_each_fault_gets_its_cause(project, namespace, options):
    hog = "dd if=/dev/zero of=/dev/null bs=48M count=1"
    project.workflow(f"""
        wf.job("deleted", shell={gated(project, "deleted")!r})
        wf.job("cancelled", shell={gated(project, "cancelled")!r}, retries=2)
        wf.job("hog", shell={hog!r}, memory="40M")
        wf.job("slow", shell="echo began; sleep 600", time="2s", max_time="2s")
        wf.job("unpulled", shell="true", container="docker://localhost/absent:1")
    """)
    options = options | {"volumes": [str(project.path)], "user": os.getuid(), "pull_timeout": "1s"}
    run = project.start(*configure(project, namespace, **options), "-k")
    await_events(project, "start deleted", "start cancelled")
    deleted, cancelled = (await_job(project, n)["native_id"] for n in ("deleted", "cancelled"))
    kubectl("delete", "pods", "-n", namespace, "-l", f"job-name={deleted}", "--wait=false")
    kubectl("delete", "job", "-n", namespace, cancelled, "--wait=false")
    await_events(project, "start deleted", "start deleted")
    project.write("deleted.go")
    assert "localhost/absent:1" in run.finish(1, PATIENCE)
    assert {name: (state, causes(project, name)) for name, state in project.states().items()} == {
        "deleted": ("done", ["preempted", "success"]),
        "cancelled": ("cancelled", ["cancelled"]),
        "hog": ("done", ["out_of_memory", "success"]),
        "slow": ("held", ["out_of_time"]),
        "unpulled": ("failed", ["missed_start"]),
    }
    assert project.jobyard("logs", "slow").stdout.startswith("began\n")
    assert_cleaned_up(namespace)


@pytest.mark.parametrize("options", [{}, STAGED], ids=["volume", "s3"])
def test_a_sweep_tests_the_node(project, namespace, options):
    project.write("mine/own/run.sh", SCRIPT)
    project.write("mine/own/greeting", "hello")
    volumes = PYTHON if options else [*PYTHON, str(project.path)]
    site = configure(project, namespace, volumes=volumes, **options)[:2]
    tests = ["scratch", "transfer", "software", "own", *([] if options else ["shared"])]
    flags = "-t", "mine", "--by", "kubernetes.io/os", "--require", "absent"
    report = sweep(project, *tests, *site, *flags, expect=1)
    expected = {("linux", test): "fail" if test == "software" else "pass" for test in tests}
    assert statuses(report) == expected, report
    (own,) = (cell for cell in report["results"] if cell["test"] == "own")
    assert f"hello from {NODE}, as linux 0" in own["output"]
    assert_cleaned_up(namespace)


@pytest.mark.exclusive
def test_an_s3_outage_during_a_stage_out_reruns_nothing(project, namespace, as_root):
    """The image has Jobyard, so there is no staging container."""
    project.workflow(f"wf.job('only', output='a', shell={gated(project, 'only') + '; seq 9 >a'!r})")
    site = configure(project, namespace, volumes=[str(project.path), *JOBYARD], **STORAGE)
    run = project.start(*site)
    job = await_job(project, "only", state="running")["native_id"]
    as_root("down")
    try:
        project.write("only.go")
        until(lambda: "trying again" in kubectl("logs", "-n", namespace, f"job/{job}"), PATIENCE, 1)
        until(lambda: "No answer from pods" in run.text, PATIENCE)
        assert project.states() == {"only": "running"} and not (project / "a").exists()
    finally:
        as_root("up")
    run.finish(seconds=PATIENCE)
    assert ran_once(project, "only") and project.lines("a") == list("123456789")


class TestPilots(PilotRuns):
    @pytest.fixture
    def site(self, site):
        return [*site[:2], "-o", "listen=off"]
