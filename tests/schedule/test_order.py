"""Which job goes first, on one core. Each pair is declared in the order that must not win."""

import pytest

NOTE = "note = 'echo $JOBYARD_JOB >> order; '\n"


@pytest.fixture
def order(project):
    def run(body, *arguments):
        project.workflow(body)
        header, rest = project.read("workflow.py").split("\n", 1)
        project.write("workflow.py", f"{header}\n{NOTE}{rest}")
        project.write("order")
        project.run("-j1", *arguments)
        return project.lines("order")

    return run


def test_priority_comes_before_the_critical_path_and_is_inherited_by_parents(order):
    assert order("""
        wf.job("last", shell=note, time="9h", priority=-1)
        wf.job("long", shell=note, time="5h")
        wf.job("parent", shell=note, time="1m")
        wf.job("urgent", shell=note, time="1m", priority=5, after="parent")
    """) == ["parent", "urgent", "long", "last"]


def test_the_longest_chain_of_declared_times_goes_first(order):
    assert order("""
        wf.job("short", shell=note, time="10m")
        wf.job("long", shell=note, time="50m")
        wf.job("head", shell=note, time="1m")
        wf.job("tail", shell=note, time="60m", after="head")
    """) == ["head", "tail", "long", "short"]


def test_remembered_times_replace_declared_ones(order, project):
    body = """
        wf.job("quick", shell=note, time="9h")
        wf.job("slow", shell=note + "sleep 1", time="1h")
    """
    assert order(body) == ["quick", "slow"]
    walls = {attempt["job"]: attempt["wall"] for attempt in project.history()}
    assert order(body, "--force", "*") == sorted(walls, key=walls.get, reverse=True)


def test_then_temporary_bytes_freed_and_then_input_size(order, project):
    project.write("small", "x" * 1000)
    project.write("large", "x" * 9000)
    assert order("""
        wf.job("make", output=[temp("t1"), temp("t2")], time="1h",
               shell="seq 3 > t1; seq 30 > t2")
        for name in "small", "large", "t1", "t2":
            wf.job(f"reads_{name}", input=name, shell=note, time="1m")
    """) == ["reads_t2", "reads_t1", "reads_large", "reads_small"]
