"""Shell completion, asked for as bash asks."""

import pytest


def completions(project, line):
    words = ["jobyard", *line.split(" ")]
    plain = project.env
    project.env = plain | {
        "_JOBYARD_COMPLETE": "bash_complete",
        "COMP_WORDS": " ".join(words),
        "COMP_CWORD": str(len(words) - 1),
    }
    reply = project.jobyard()
    project.env = plain
    assert not reply.stderr
    return [line.partition(",")[2] for line in reply.stdout.split()]


@pytest.mark.parametrize(
    "line, expected", [("gr", ["graph"]), ("run --dry", ["--dry-run"]), ("why ", [])]
)
def test_before_any_run(project, line, expected):
    assert completions(project, line) == expected
    assert not list(project.path.iterdir())


def test_jobs_and_rules(project):
    project.workflow("wf.rule('a', output='{x}', shell='touch {output}')", "sub/workflow.py")
    project.run("-C", "sub", "1")
    assert completions(project, "logs -C sub a") == ["a", "a[x=1]"]
