"""`jobyard status --everywhere`."""

import shutil

from support.faults import Yard
from support.project import Project


def test_a_project_is_listed_while_it_has_work(project, tmp_path):
    (tmp_path / "other").mkdir()
    elsewhere, yard = Project(tmp_path / "other"), Yard(project)
    elsewhere.env = project.env
    assert "no active project" in elsewhere.jobyard("status", "--everywhere").stdout
    yard.workflow("job('a'); job('b', 'a')")
    run = yard.start(running=["a"])
    yard.await_state(a="running")
    [listed] = elsewhere.json("status", "--everywhere")["projects"]
    assert (listed["folder"], listed["controller"]["pid"]) == (str(project.path), run.pid)
    run.kill()
    row = elsewhere.jobyard("status", "--everywhere").stdout.splitlines()[1]
    assert row.split(maxsplit=2) == [str(project.path), "none", "1 running, 1 waiting"]
    yard.open("a")
    project.run()
    assert elsewhere.json("status", "--everywhere") == {"projects": []}
    assert not list((tmp_path / "state/jobyard/projects").iterdir())


def test_a_held_job_keeps_it_listed_until_it_is_deleted(project, tmp_path):
    yard = Yard(project)
    yard.workflow("job('a')")
    run = yard.start(running=["a"])
    project.jobyard("hold", "a")
    run.finish(expect=1)
    assert "1 held" in project.jobyard("status", "--everywhere").stdout
    shutil.rmtree(project / ".jobyard")
    assert project.json("status", "--everywhere") == {"projects": []}
    assert not list((tmp_path / "state/jobyard/projects").iterdir())
