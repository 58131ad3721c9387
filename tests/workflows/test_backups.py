"""An old output that was kept is never lost, and no job takes it for one more input."""

import pytest

PART = """
    wf.job("part", output=directory("out/parts/a"),
           shell="mkdir {output}; cat source >{output}/n", input="source")
"""
READERS = {
    "pattern": 'input="out/parts/a", shell="echo sum >>ran; cat out/parts/*/n >sum"',
    "folder": 'input="out/parts", shell="echo sum >>ran; find {input}/ -name n | xargs cat >sum"',
    "above": 'input="out", shell="echo sum >>ran; find {input}/ -name n | xargs cat >sum"',
    "link": 'input="latest", shell="echo sum >>ran; find {input}/ -name n | xargs cat >sum"',
}


def build_and_edit(project, reader):
    project.write("source", "old\n")
    (project / "latest").symlink_to("out/parts")
    project.workflow(PART + f'    wf.job("sum", output="sum", {reader})')
    project.run()
    project.write("out/parts/a/notes", "mine")


def notes(project):
    return [path.read_text() for path in project.path.glob("**/*.kept-*/**/a.kept-*/notes")]


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
class TestABackupThatAJobWouldRead:
    def test_is_moved_out_of_its_way(self, project, reader):
        build_and_edit(project, reader)
        project.write("source", "new\n")
        assert "out of the way of sum" in project.run().text
        assert project.read("sum") == "new\n" and notes(project) == ["mine"]
        assert "Nothing to do" in project.run().text

    def test_reruns_nothing(self, project, reader):
        build_and_edit(project, reader)
        project.run("--force", "part")
        assert project.lines("ran") == ["sum"] and notes(project) == ["mine"]

    def test_is_moved_if_an_earlier_run_has_left_it(self, project, reader):
        build_and_edit(project, reader)
        project.write("source", "new\n")
        project.run("part")
        project.run("-n")
        project.jobyard("shell", "sum", "--", "true")
        assert notes(project) == []
        project.run()
        assert project.read("sum") == "new\n" and notes(project) == ["mine"]


def test_it_moves_on_when_a_job_comes_to_read_the_folder_above(project):
    build_and_edit(project, READERS["folder"])
    project.run("--force", "part")
    project.workflow(PART + f'    wf.job("sum", output="sum", {READERS["above"]})')
    project.run()
    assert project.read("sum") == "old\n" and notes(project) == ["mine"]


def test_a_job_that_reads_the_whole_project_fails_instead(project):
    build_and_edit(project, 'input="out/parts/a", shell="cat */*/*/n >sum"')
    project.write("source", "new\n")
    text = project.run(expect=1).text
    (backup,) = project.path.glob("out/parts/a.kept-*")
    assert f"an old output that was kept, out/parts/{backup.name}" in text
    assert not list(project.path.parent.glob("*.kept-*"))


def test_a_pattern_may_ask_for_them(project):
    build_and_edit(project, READERS["folder"])
    project.run("part", "--force", "part")
    project.workflow(PART + '    wf.job("list", output="list", shell="cat out/*/*.kept-*/n >list")')
    project.run()
    assert project.read("list") == "old\n"
