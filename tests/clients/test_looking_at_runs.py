"""What `status` and `why` say where several runs share a folder."""

import pytest
from support.project import until


def test_every_run_is_listed_and_any_of_their_jobs_is_explained(project, gates):
    gates.workflow("a.py", "job('a1', priority=1); job('a2')")
    gates.workflow("b.py", "job('b1'); job('b2', 'b1')")
    gates.start("a.py", "-j1", running=["a1"])
    gates.start("b.py", "-j8", running=["b1"])
    name = project.jobyard("submit", "--after", "b2", "true").stdout.strip()
    until(lambda: name in project.states())

    status = project.json("status")
    runs = [
        (run["command"], run["counts"]["running"], run["counts"]["waiting"])
        for run in status["runs"]
    ]
    assert runs == [
        ("jobyard run a.py -j1", 1, 1),
        ("jobyard run b.py -j8", 1, 1),
        ("jobyard submit --after b2 true", 0, 1),
    ]
    assert {job["id"]: job["run"] for job in status["jobs"]} == {
        "a1": 1,
        "a2": 1,
        "b1": 2,
        "b2": 2,
        name: 3,
    }
    assert "  2  1 running, 1 waiting  jobyard run b.py -j8\n" in project.jobyard("status").stdout

    waits = {job["id"]: job["wait"] for job in project.json("why", "*")["jobs"]}
    assert waits.keys() == project.states().keys()
    assert "0 of 1 cores of the first run free; ahead of it: a1 (under way)" in waits["a2"]
    assert waits["b2"] == "it waits for b1 (running)" and waits[name] == "it waits for b2 (waiting)"
    assert "a2: it has never run" in project.jobyard("why", "a2").stdout


def test_submitted_jobs_are_never_sent_to_jobyard_run(project, gates):
    def submit(*words):
        return project.jobyard("submit", "--resource", "db=1", *words).stdout.strip()

    def why(name):
        return project.jobyard("why", name).stdout

    bad = submit("false")
    gates.await_states(**{bad: "failed"})
    assert "runs only if it is submitted again" in why(bad)
    first = submit("gate", "first")
    gates.await_starts("first")
    second = submit("gate", "second")
    until(lambda: second in project.states() and f"ahead of it: {first} (under way)" in why(second))
    gates.kill_controller()
    assert "a controller, which `jobyard wait` starts" in why(second)
    assert "jobyard run" not in project.jobyard("status").stdout
    assert "jobyard run" not in project.jobyard("report", "-o", "-").stdout.partition("<script")[0]
    assert "no job, rule or output" in project.jobyard("why", "other", expect=2).stderr


@pytest.mark.parametrize(
    "setting",
    [
        "--set api_key=SESAME",
        "--set=db.password=SESAME",
        "--set secrets.ours=SESAME",
        '--set db={"token":"SESAME"}',
        "--set db=postgres://me:SESAME@127.0.0.1/db",
    ],
)
def test_a_secret_on_the_command_line_is_not_shown(project, setting):
    project.workflow("""
        used = [wf.config.get(name) for name in ("api_key", "db", "secrets", "max_tokens")]
        wf.job("a", shell="true")
    """)
    project.run(*setting.split(), "--set", "max_tokens=77")
    project.jobyard("report", "-o", "report.html")
    assert "max_tokens=77" in project.read("report.html")
    assert "SESAME" not in project.read("report.html") + project.jobyard("status", "--json").text
