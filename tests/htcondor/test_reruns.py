"""What runs again when a file changes its shape, or a node is forced."""

import pytest

NOTE = "executable = note.sh\narguments = $(n)\n"


@pytest.fixture
def ran(project):
    """Write a file, run it, and return what its jobs and scripts have noted."""
    project.write("note.sh", '#!/bin/sh\necho $1 >> notes; test "${1#bad}" = $1')
    project.write("one.sub", NOTE + "queue")
    project.write("two.sub", NOTE + "queue 2")

    def run(name, text, *options, expect=0):
        (project / "notes").unlink(missing_ok=True)
        project.write(name, text)
        project.run(name, *options, expect=expect)
        return " ".join(sorted(project.lines("notes")))

    return run


def node(word, file="one.sub", name="A"):
    return f'JOB {name} {file}\nVARS {name} n="{word}"\n'


PRE, POST = "SCRIPT PRE A note.sh pre\n", "SCRIPT POST A note.sh post\n"


@pytest.mark.parametrize(
    ("other", "notes"),
    [
        (node("new") + POST, "new post"),
        (node("new") + PRE, "new pre"),
        (node("new", "two.sub"), "new new"),
        (node("new", "two.sub") + "RETRY A 1", "new new"),
    ],
    ids=["post", "pre", "processes", "retry"],
)
def test_a_node_that_changes_its_form_runs_each_time(ran, other, notes):
    for _ in range(2):
        assert ran("f.dag", node("old")) == "old"
        assert ran("f.dag", other) == notes
    assert ran("f.dag", other) == ""


def test_a_node_runs_again_after_its_other_form_has_failed(ran):
    ran("f.dag", node("old"))
    ran("f.dag", node("bad", "two.sub"), expect=1)
    assert ran("f.dag", node("old")) == "old"


def test_an_accepted_failure_lasts_until_the_job_changes(ran):
    assert ran("f.dag", node("bad") + POST) == "bad post"
    assert ran("f.dag", node("bad") + POST) == ""
    assert ran("f.dag", node("good") + POST) == "good post"
    skip = node("job") + "PRE_SKIP A 1\n"
    assert ran("f.dag", skip + "SCRIPT PRE A note.sh bad") == "bad"
    assert ran("f.dag", skip + "SCRIPT PRE A note.sh bad") == ""
    assert ran("f.dag", skip + PRE) == "job pre"


def test_a_new_node_of_a_finished_subdag_runs(project, ran):
    project.write("in.dag", node("a"))
    ran("f.dag", "SUBDAG EXTERNAL S in.dag")
    project.write("in.dag", node("a") + node("b", name="B"))
    assert ran("f.dag", "SUBDAG EXTERNAL S in.dag") == "b"


@pytest.mark.parametrize(
    ("text", "forced", "notes"),
    [
        (node("a") + PRE + POST, "A", "a post pre"),
        (node("bad") + POST, "A", "bad post"),
        (node("a", "two.sub"), "A", "a a"),
        (node("a", "two.sub") + PRE + POST, "A[job]", "a a post"),
        (node("a") + POST, "post", "post"),
        ("SUBDAG EXTERNAL A in.dag\n", "A", "in post"),
        ("SUBDAG EXTERNAL A in.dag\nPARENT Z CHILD A\n", "A", "in post"),
        ("SUBDAG EXTERNAL A in.dag\n" + PRE, "A", "in post pre"),
        ("SUBDAG EXTERNAL A in.dag\n", "A+A", "in post"),
    ],
)
def test_forcing_a_node_forces_its_parts(project, ran, text, forced, notes):
    project.write("in.dag", node("in") + POST)
    text = node("z", name="Z") + text
    ran("f.dag", text)
    assert ran("f.dag", text, "--force", forced) == notes
    assert ran("f.dag", text) == ""


@pytest.mark.parametrize("in_dag", [False, True])
def test_results_follow_their_items(project, ran, in_dag):
    def queue(items):
        project.write("l.sub", text := f"{NOTE}output = out.$(n)\nqueue n in {items}")
        return ran("f.dag", "JOB A l.sub\nRETRY A 1") if in_dag else ran("l.sub", text)

    assert queue("b c d") == "b c d"
    assert queue("a b c d") == "a"
    assert queue("d c b a") == ""
    assert queue("c c a") == "c"
    assert queue("c c a") == ""
    assert set(project.states().values()) == {"done"}


def test_a_result_that_may_have_been_overwritten_does_not_move(ran):
    text = "executable = note.sh\narguments = {}$(n)\nqueue n in {}"
    ran("l.sub", text.format("slow", "a b"))
    ran("l.sub", text.format("fast", "b"))
    assert ran("l.sub", text.format("slow", "b")) == "slowb"


def test_a_job_that_reads_its_ad_keeps_no_other_number(project, ran):
    project.write("note.sh", "#!/bin/sh\necho $1 >> notes; grep ProcId $_CONDOR_JOB_AD")
    ran("l.sub", NOTE + "queue n in b")
    assert ran("l.sub", NOTE + "queue n in a b") == "a b"


@pytest.mark.parametrize(
    ("name", "text", "notes"),
    [
        ("job.sub", "n = x\n" + NOTE + "queue", "x"),
        ("f.dag", node("x") + PRE, "pre x"),
    ],
    ids=["submit", "dag"],
)
def test_a_file_that_is_moved_reruns_nothing(ran, name, text, notes):
    assert ran(f"p/{name}", text) == notes
    assert ran(f"q/{name}", text) == ""
