"""What is deleted, what is kept, and what is made again."""

import os
import subprocess
import time

import pytest
from support.project import until
from support.steps import ran, write_steps


@pytest.fixture
def steps(project):
    project.write("source", "data")
    return lambda *lines: write_steps(project, "\n".join(lines))


@pytest.mark.parametrize(
    ("output", "command", "file"),
    [
        ('"final"', "ln -s {input} {output}", "final"),
        ('"out/final"', "ln -s $PWD/{input} {output}", "out/final"),
        ('directory("all")', "mkdir -p all/sub; ln -s ../../{input} all/sub/x", "all/sub/x"),
        ('directory("all")', "ln -s work all", "all/cut"),
    ],
)
def test_a_temporary_file_stays_while_an_output_links_to_it(project, steps, output, command, file):
    trim = 'step("trim", "source", temp("work/cut"))'
    other = 'step("other", "work/cut", "other")'
    steps(trim, other, f'step("skip", "work/cut", {output}, "{command}")')
    project.run()
    assert "deletes" not in project.run("other").text  # nor by a run without the link's job
    assert (project.read(file), ran(project)) == ("data", [])
    copy = "mkdir {output}" if "directory" in output else "cp {input} {output}"
    steps(trim, other, f'step("skip", "work/cut", {output}, "{copy}")')
    assert "deletes 1 temporary file" in project.run("-n").text
    assert ran(project) == ["skip"]
    assert not (project / "work/cut").exists()


def test_a_temporary_link_keeps_its_file_no_longer_than_itself(project, steps):
    steps(
        'step("a", "source", temp(directory("a")), "mkdir a; cp source a/x")',
        'step("b", "a/x", temp("b"), "ln -s a/x b")',
        'step("c", "b", "c")',
    )
    project.run()
    assert project.read("c") == "data"
    assert not {"a", "b"} & set(os.listdir(project.path))
    assert ran(project) == []


def test_a_temporary_file_waits_for_a_reader_behind_a_link(project, steps):
    (project / "here").symlink_to(".")
    steps('step("a", "source", temp("a"))', 'step("b", "here/a", "b")')
    assert ran(project) == ["a", "b"]
    assert not (project / "a").exists()
    assert ran(project) == []
    assert ran(project, "--force", "b") == ["a", "b"]


@pytest.mark.parametrize("mark", ["str", "temp"])
def test_a_temporary_folder_stays_for_the_outputs_in_it(project, steps, mark):
    steps(
        f'step("a", "source", [temp(directory("work")), {mark}("work/x")], "cp source work/x")',
        'step("b", "work", "b", "ls work > b")',
        'step("c", ["b", "work/x"], "c", "cat work/x > c")',
    )
    project.run()
    assert (project / "work").exists() == (mark == "str")
    assert (project.read("c"), ran(project)) == ("data", [])


def test_a_temporary_file_that_was_asked_for_stays_until_it_is_deleted(project, steps):
    steps('step("a", "source", temp("a"))', 'step("b", "a", "b")', 'wf.target("b")')
    project.run()
    assert ran(project, "a") == ["a"]
    assert "deletes" not in project.run().text
    assert (project / "a").exists()
    (project / "a").unlink()
    assert ran(project) == []
    assert ran(project, "--force", "b") == ["a", "b"]
    assert not (project / "a").exists()


@pytest.mark.parametrize("reruns", [(), ("--force", "a"), ("--force", "b")])
def test_the_deletion_of_an_existing_result_is_announced(project, steps, reruns):
    steps('step("a", "source", "a")', 'step("b", "a", "b")')
    project.run()
    steps('step("a", "source", temp("a"))', 'step("b", "a", "b")')
    notice = "deletes 1 temporary file that an earlier one made: a."
    assert notice in project.run("-n", *reruns).text
    assert (project / "a").exists()
    assert project.run(*reruns).text.count(notice) == 1
    assert not (project / "a").exists()
    assert "deletes" not in project.run("--force", "b").text


def test_nothing_is_protected_or_deleted_through_a_link(project, steps):
    project.write("raw/reads", "data")
    modes = [(project / name).stat().st_mode for name in ("raw", "raw/reads")]
    steps(
        'step("a", "raw", protected(directory("a")), "ln -s raw a")',
        'step("b", "raw", protected(directory("b")), "mkdir b; ln -s ../raw b/raw")',
        'step("c", "raw", [protected("c/reads"), directory("c")], "rmdir c; ln -s raw c")',
        'step("d", "raw", [temp("d/reads"), directory("d")], "rmdir d; ln -s raw d")',
        'step("e", "raw", temp(directory("e")), "ln -s raw e")',
        'step("f", "raw", ["f/reads", directory("f")], "rmdir f; ln -s raw f; false")',
    )
    project.run("--keep-going", expect=1)
    project.run("d", "--force", "d")
    project.jobyard("clean", "--outputs")
    assert [(project / name).stat().st_mode for name in ("raw", "raw/reads")] == modes
    assert os.listdir(project / "raw") == ["reads"]


def test_a_link_to_a_read_only_source_is_not_taken_for_protected(project, steps):
    (project / "source").chmod(0o444)
    steps('step("a", "source", "a", "ln -s source a")')
    project.run()
    project.jobyard("clean", "a")
    assert not os.path.lexists(project / "a")


@pytest.mark.parametrize("change", ["true", "echo mine >> index/size", "mv notes index"])
def test_a_folder_that_links_to_its_input_is_kept_only_if_it_was_edited(project, change):
    project.write("source", "data")
    project.write("notes")
    os.utime(project / "notes", (0, 0))
    project.workflow("""
        wf.job("index", input="source", output=directory("index"),
               shell="mkdir index; ln -s ../source index; wc -c <source >index/size")
    """)
    project.run()
    made = (project / "index/size").stat().st_mtime
    until(lambda: time.time() > made + (1.1 if "mv" in change else 0.1))
    subprocess.run(change, shell=True, cwd=project.path, check=True)
    project.write("source", "new data")
    project.run()
    assert project.read("index/size") == "8\n"
    assert len(list(project.path.glob("index.kept-*"))) == (change != "true")


CHAIN = 'step("a", "source", "mid/a")', 'step("b", "mid/a", "mid/b")', 'wf.target("c")'


@pytest.mark.parametrize("read", ["mid/b", "mid"])
def test_what_clean_removed_is_made_again_only_when_needed(project, steps, read):
    steps(*CHAIN, f'step("c", "{read}", "c", "cp mid/b c")')
    project.run()
    project.jobyard("clean", "a", "b")
    assert ran(project) == ran(project, "c") == []
    assert "nothing needs it" in project.jobyard("why", "a").text
    assert ran(project, "mid/a") == ["a"]
    assert ran(project, "--force", "c") == ["b", "c"]
    project.jobyard("clean", "--outputs")
    assert ran(project) == ["a", "b", "c"]
    project.jobyard("clean", "b")
    project.write("source", "new")
    assert ran(project) == ["a", "b", "c"]
    (project / "mid/b").unlink()  # by hand, which asks for it to be made again
    assert ran(project) == ["b"]


def test_a_cleaned_output_is_there_for_a_job_that_comes_after_it(project, steps):
    steps(*CHAIN, 'wf.rule("c", after="b", output="c", shell="cp mid/b c")')
    project.run()
    project.jobyard("clean", "b")
    assert ran(project) == []
    assert ran(project, "--force", "c") == ["b"]


def test_a_cleaned_file_that_decides_the_graph_is_made_again_alone(project, steps):
    steps(
        'wf.rule("list", output="list", decides=True, shell="echo list >> ran; echo x > list")',
        'step("part", "source", "parts/{x}")',
        'parts = lambda w: "parts/" + open(wf.outputs_of("list")[0]).read().strip()',
        'step("all", parts, "all"); wf.target("all")',
    )
    project.run()
    project.jobyard("clean", "list", "part")
    assert ran(project) == ["list"]


def test_what_a_job_without_outputs_gathers_counts_as_a_target(project, steps):
    steps(*CHAIN[:2], 'wf.rule("all", input="mid/b"); wf.target("source")')
    project.run("all")
    project.jobyard("clean", "a", "b")
    assert ran(project, "all") == ["a", "b"]
