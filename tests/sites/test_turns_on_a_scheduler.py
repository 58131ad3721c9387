"""A colleague's jobs on a scheduler are waited for, and their results taken."""

import pytest
from support.project import until
from support.users import as_user, shared_project


@pytest.fixture
def project():
    with shared_project() as project:
        project.path.parent.chmod(0o777)  # for the scheduler's files
        yield project


@pytest.fixture
def tmp_path(project):
    return project.path.parent


def test_a_handed_over_graph_is_left_to_its_user_until_it_has_ended(project, queue, site):
    queue.chmod(0o777)
    ann, bob = as_user(project, 64101, "022"), as_user(project, 64102, "022")
    project.workflow("""
        wf.job("a", output="a", shell="id -u > a", env={"TOKEN": "not real"})
        wf.job("b", input="a", output="b", shell="until [ -e go ]; do sleep 0.1; done; id -u >b")
        wf.job("c", input="b", output="c", shell="id -u > c")
    """)
    ann.run("b", *site, "--submit-all")
    until(lambda: bob.states() == {"a": "done", "b": "running"})
    folders = []
    for _ in range(2):  # a try for a turn leaves nothing new behind
        assert "64101 still has jobs under way" in bob.jobyard("cancel", "b", expect=2).text
        folders.append(sorted((project / ".jobyard/allocations").iterdir()))
    assert folders[0] == folders[1]
    project.write("go")
    until(lambda: bob.states() == {"a": "done", "b": "done"})
    (queue / "fake-status").unlink()  # Bob has no need of Ann's scheduler
    bob.run()
    assert [int(project.read(name)) for name in "abc"] == [64101, 64101, 64102]
