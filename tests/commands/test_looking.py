"""`status`, `why`, `logs` and `graph`: before, during and after a run."""

import pytest
from support.project import until


def test_before_any_run(pipeline):
    assert "Nothing has run" in pipeline.jobyard("status").stdout
    assert "nothing has run" in pipeline.jobyard("logs", expect=2).stderr
    assert "total: it has never run" in pipeline.jobyard("why", "total").stdout
    assert "Nothing to delete" in pipeline.jobyard("clean").stdout
    assert not (pipeline / ".jobyard").exists()


def test_from_a_second_shell(pipeline):
    pipeline.write("a.wait")
    pipeline.write("b.wait")
    run = pipeline.start("-v", "-j", 1)
    until(lambda: "started" in run.text)
    first, second = ("a", "b") if "started count[x=a]" in run.text else ("b", "a")
    running = f"count[x={first}]"
    follower = pipeline.start("-f", "count", command="logs")
    until(lambda: f"counting {first}" in follower.text)

    assert pipeline.states()[running] == "running"
    assert f"The controller is process {run.pid}" in pipeline.jobyard("status").stdout
    assert pipeline.jobyard("logs", running).stdout == f"counting {first}\n"
    waits = {job["id"]: job["wait"] for job in pipeline.json("why", "*")["jobs"]}
    assert "has been running" in waits[running]
    assert "it needs 1 core" in waits[f"count[x={second}]"]
    assert f"{running} (running)" in waits["total"]
    assert f"{running}: it is running already" in pipeline.run("-n").stdout
    assert len(pipeline.json("graph")["nodes"]) == 3
    assert "Nothing to delete" in pipeline.jobyard("clean").stdout
    assert str(run.pid) in pipeline.jobyard("clean", "--outputs", expect=2).stderr

    (pipeline / "a.wait").unlink()
    (pipeline / "b.wait").unlink()
    run.finish()
    lines = [line for line in follower.finish().splitlines() if not line.startswith("==>")]
    assert sorted(lines) == ["counted", "counted", "counting a", "counting b"]
    assert pipeline.read("total") == "2\n1\n"


def test_after_a_failure(pipeline):
    pipeline.write("b.bad")
    pipeline.run("-k", "--retries", 0, expect=1)
    status = pipeline.json("status")
    assert {state: n for state, n in status["counts"].items() if n} == {
        "done": 1,
        "failed": 1,
        "waiting": 1,
    }
    (failed,) = pipeline.json("status", "*=b]")["jobs"]
    assert (failed["rule"], failed["attempts"], failed["cause"]) == ("count", 1, "exit_code")
    assert pipeline.jobyard("logs", "count[x=b]").stdout == "counting b\nit broke\n"
    assert pipeline.jobyard("logs", "count").stdout.count("==> count[") == 2
    assert "did not succeed" in pipeline.jobyard("why", "b.n").stdout
    assert "count[x=b] (failed)" in pipeline.jobyard("why", "total").stdout
    for command in "status", "why", "logs", "clean":
        assert "Did you mean 'total'?" in pipeline.jobyard(command, "totl", expect=2).stderr


def test_why_after_a_run(pipeline):
    pipeline.run()
    pipeline.write("a.txt", "new")
    pipeline.write("c.txt")
    answers = {
        "./a.n": "count[x=a]: input a.txt changed",
        "b.n": "count[x=b]: it is up to date",
        "c.n": "count[x=c]: it has never run",
        "total": "total: it reruns if count[x=a] has a new result",
        "a.txt": "a.txt is a source: no job makes it. It is read by count[x=a].",
    }
    for name, answer in answers.items():
        assert pipeline.jobyard("why", name).stdout.startswith(answer)


def test_the_workflow_is_loaded_as_the_last_run_loaded_it(project):
    project.workflow(
        "print('noise'); wf.job('say', params=wf.config, shell='echo {params.word}')", "flow.py"
    )
    project.run("flow.py", "--set", "word=a")
    assert project.json("graph")["nodes"] == [{"id": "say", "jobs": 1}]
    assert "up to date" in project.jobyard("why", "say").stdout
    assert "from 'a' to 'b'" in project.jobyard("why", "say", "--set", "word=b").stdout


@pytest.mark.parametrize(
    "arguments, lines",
    [
        ((), ['  n0 [label="count[x=a]"];', "  n0 -> n2;", "  n1 -> n2;"]),
        (("--rules",), ['  n0 [label="count (2)"];', "  n0 -> n1;"]),
        (("--format", "mermaid"), ["flowchart TD", '  n2["total"]', "  n0 --> n2"]),
        (('"<\\.n',), [r'  n0 [label="count[x=\"<\\]"];']),
        (('"<\\.n', "--format", "mermaid"), ['  n0["count[x=#34;#60;#92;]"]']),
    ],
)
def test_graph(pipeline, arguments, lines):
    pipeline.write('"<\\.txt')
    assert set(lines) <= set(pipeline.jobyard("graph", *arguments).stdout.splitlines())


def test_why_says_the_same_of_one_job_as_of_all(project):
    """One job is explained from its own part of the graph, where that is safe."""
    project.workflow("""
        copy = "cp {input} {output}"
        wf.rule("first", input="{x}.in", output="{x}.mid", shell=copy)
        check = "test ! -e {wildcards.x}.bad; "
        wf.rule("second", input="{x}.mid", output="{x}.out", shell=check + copy)
        wf.job("spent", input="a.in", output=temp("tmp"), shell=copy)
        wf.job("left", input="tmp", output="left", shell=copy)
        wf.job("right", input="tmp", output="right", shell=copy)
        wf.target(expand("{x}.out", x=list("abcd")), "left", "right")
    """)
    for name in "a.in", "b.in", "c.in", "d.in", "d.bad":
        project.write(name)
    project.run("-k", expect=1)
    project.jobyard("clean", "c.mid")
    project.write("b.in", "new")
    (project / "left").unlink()
    every = {job["id"]: job for job in project.json("why", "*")["jobs"]}
    assert "reruns if spent" in every["right"]["reason"]
    assert not every["first[x=c]"]["will_run"]
    for name in "first[x=c]", "spent", "right", *(f"second[x={x}]" for x in "abcd"):
        assert project.json("why", name)["jobs"] == [every[name]]
    assert project.json("why", "b.mid")["jobs"] == [every["first[x=b]"]]


def test_logs_as_json_keep_characters_that_span_two_reads(project):
    text = "a" * ((1 << 20) - 1) + 'é"\n'
    project.write("text", text)
    project.run("-", stdin="cat text; printf '\\303'\ntrue")
    assert [one["output"] for one in project.json("logs")["logs"]] == [text + "\ufffd", ""]


def test_a_rare_failure_is_not_crowded_out(project):
    commands = [f"ls missing{n}" for n in range(21)] + ["false"]
    told = project.run("-", "-k", "-j", 1, stdin="\n".join(commands), expect=1).stderr
    assert "exit code 1" in told and "exit code 1" in project.jobyard("status").stdout
