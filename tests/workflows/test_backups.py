"""An old output that was kept is never lost, and no job takes it for one more input."""

import pytest

PART = """
    wf.job("part", output=directory("out/parts/a"),
           shell="mkdir {output}; cat source >{output}/n", input="source")
"""
READERS = {
    "pattern": 'input="out/parts/a", shell="echo sum >>ran; cat out/parts/*/n >sum"',
    "pattern of folders": 'input="out/parts/a", '
    'shell="echo sum >>ran; find out/parts/* -name n | xargs cat >sum"',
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
    return [path.read_text() for path in project.path.glob(".kept-*/**/a.kept-*/notes")]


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


@pytest.mark.parametrize(
    "rules",
    [
        'wf.job("sum", input=".", output="sum", shell="touch sum")',
        'wf.job("sum", input="out", output="sum", shell="touch sum"); '
        'wf.job("compare", input=["sum", BACKUP + "/n"], output="same", shell="touch same")',
    ],
    ids=["it reads the whole project", "another job has it as its input"],
)
def test_a_job_fails_if_moving_it_would_not_do(project, rules):
    build_and_edit(project, READERS["folder"])
    project.run("part", "--force", "part")
    (backup,) = (path.relative_to(project.path) for path in project.path.glob("out/*/a.kept-*"))
    project.workflow(f"{PART}    BACKUP = '{backup}'; {rules}")
    assert f"{backup.name}, an old output that was kept" in project.run(expect=1).text
    assert (project / backup).exists()


def test_another_project_s_is_left_alone(project):
    project.write(backup := "../other/a.kept-20260101-120000", "theirs")
    project.workflow('wf.job("sum", output="sum", shell="cat ../other/* > sum")')
    assert backup in project.run(expect=1).text and project.read(backup) == "theirs"


@pytest.mark.parametrize(
    "rule, text",
    [
        ('shell="cat out/*/*.kept-*/n > list"', "old\n"),
        ("""shell=f"echo {' '.join(glob_wildcards('out/parts/{s}/n').s)} > list" """, "a\n"),
    ],
)
def test_a_pattern_finds_them_only_if_it_asks_for_them(project, rule, text):
    build_and_edit(project, READERS["folder"])
    project.run("part", "--force", "part")
    project.workflow(PART + f'    wf.job("list", output="list", {rule})')
    project.run()
    assert project.read("list") == text


SUM = "find out/ -name n | xargs cat >sum"


def test_one_is_moved_for_another_workflow_that_reads_the_folder(project):
    build_and_edit(project, READERS["folder"])
    project.run("part", "--force", "part")
    project.workflow(f'wf.job("other", input="out", output="sum", shell="{SUM}")', "other.py")
    assert "out of the way of other" in project.run("other.py").text
    assert project.read("sum") == "old\n" and notes(project) == ["mine"]


def test_one_is_moved_for_a_submitted_job_that_reads_the_folder(project):
    def make_and_sum():
        make = "mkdir out/a; echo made >out/a/n"
        project.jobyard("submit", "--output", "out/a/", "--", "sh", "-c", make)
        project.jobyard("submit", "--input", "out", "--", "sh", "-c", SUM)
        project.jobyard("wait")
        assert project.read("sum") == "made\n"

    make_and_sum()
    project.write("out/a/notes", "mine")
    make_and_sum()
    assert notes(project) == ["mine"]


def test_another_project_s_folder_is_read_as_it_is(project):
    project.write(backup := "../other/a.kept-20260101-120000", "theirs")
    project.workflow('wf.job("pack", input="../other", output="list", shell="ls {input} > list")')
    project.run()
    assert project.read(backup) == "theirs" and "a.kept-" in project.read("list")
