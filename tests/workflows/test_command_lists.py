"""Lists of commands, and how the command line tells a FILE from a TARGET."""

import subprocess

import pytest
from support.project import JOBYARD


def test_only_new_lines_run(project):
    project.write("commands.txt", "echo a >> ran\n\n# a comment\necho b >> ran\necho b >> ran\n")
    project.run("commands.txt")
    assert sorted(project.lines("ran")) == ["a", "b", "b"]
    project.write("commands.txt", "echo c >> ran\n  echo b >> ran\necho b >> ran\necho a >> ran")
    project.run("commands.txt")
    assert project.lines("ran")[3:] == ["c"]
    assert list(project.states().values()) == ["done"] * 4


def test_a_failed_line_alone_runs_again(project):
    project.write("jobs", "test -e ready\necho {input} >> ran\n")
    assert "command: test -e ready" in project.run("jobs", "-k", expect=1).stderr
    project.write("ready")
    assert "Ran 1 job" in project.run("jobs").stdout
    assert project.lines("ran") == ["{input}"]


def test_standard_input(project):
    project.run("-", stdin="echo a >> ran\ncat >> ran\n")
    project.run("-", stdin="echo a >> ran\necho b >> ran\n")
    assert project.lines("ran") == ["a", "b"]
    assert project.jobyard("why", "stdin").stdout.count("up to date") == 2


def test_a_pipe_is_like_standard_input(project):
    project.workflow("")
    script = '"$@" run <(echo touch made)'
    subprocess.run(["bash", "-c", script, "-", *JOBYARD], cwd=project.path, env=project.env)
    assert (project / "made").exists()
    assert "touch-made" in project.jobyard("graph").stdout


@pytest.mark.parametrize("encoding, newline", [("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_files_as_other_systems_save_them(project, encoding, newline):
    (project / "commands.txt").write_text("touch é\ntouch b\n", encoding, newline=newline)
    jobs = project.json("run", "-n", "commands.txt")["jobs"]
    assert [job["command"] for job in jobs] == ["touch é", "touch b"]


@pytest.mark.parametrize(
    "name, data, message",
    [
        ("list.txt", b"true\necho \\\n  more\n", "list.txt:2: this line ends in a backslash"),
        ("list.txt", b"true\ntouch \xe9\n", "list.txt:2: this is not UTF-8"),
        ("list.txt", b"\x7fELF\0\0", "this is not text"),
        ("table.csv", b"true\n", "jobyard run - < table.csv"),
    ],
)
def test_what_is_no_list_is_refused(project, name, data, message):
    (project / name).write_bytes(data)
    assert message in project.run(name, expect=2).stderr


def test_a_line_that_sets_up_for_the_next_gets_a_warning(project):
    reply = project.run("-n", "-", stdin="cd data && ls\ncd data\nls\n")
    (warning,) = reply.stderr.splitlines()
    assert "standard input:2: `cd data` does not affect other lines" in warning


class TestFileOrTarget:
    @pytest.fixture(autouse=True)
    def workflow(self, project):
        project.workflow("""
            wf.rule("a", input=["source.txt", "data"], output="command-count.txt", shell="true")
            wf.rule("b", output=directory("{x}.parts"), shell="true")
        """)
        project.write("source.txt")
        project.write("data/file")

    @pytest.mark.parametrize(
        "name", ["command-count.txt", "./source.txt", "data/file", "x.parts/one", "a"]
    )
    def test_a_file_that_the_workflow_knows_is_never_run_as_commands(self, project, name):
        project.write(name, "touch harm\n")
        assert "touch harm" not in project.run("-n", name).text

    def test_another_file_is_a_list(self, project):
        project.write("jobs.txt", "touch made\n")
        assert "Taking jobs.txt as a list" in project.run("jobs.txt").stderr
        assert (project / "made").exists()

    def test_a_named_workflow_takes_targets_and_works_in_the_current_folder(self, project):
        project.workflow("wf.rule('c', output='{x}.c', shell='touch {output}')", "flows/other.py")
        project.run("flows/other.py", "1.c")
        project.run("-C", "flows", "other.py", "2.c")
        assert (project / "1.c").exists() and (project / "flows/2.c").exists()
