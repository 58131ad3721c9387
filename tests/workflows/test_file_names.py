"""One file has one name: links, `..`, and folders that hold outputs."""

import os

import pytest
from support.project import until
from support.steps import ran, write_steps

TABLE = 'step("table", "source", "results/table")\n'
TABLES = TABLE.replace("results/table", "results/{x}")


def reader(path, command="cat {input}", name="read"):
    shell = f"echo {name} >> ran; {command} > {{output}}"
    return f'wf.rule("{name}", input="{path}", output="{name}.out", shell="{shell}")\n'


def link(project, name, target):
    (project / name).parent.mkdir(exist_ok=True)
    (project / name).symlink_to(target)


@pytest.mark.parametrize("maker", [TABLE, TABLES], ids=["fixed", "pattern"])
def test_an_input_that_reaches_an_output_by_another_name_depends_on_its_job(project, maker):
    link(project, "latest", "results")
    link(project, "links/table", "../latest/table")
    link(project, "whole", project / "results")
    names = "latest/table", "links/../results/table", "links/table", "../project/whole/table"
    readers = [f"r{n}" for n in range(len(names))]
    body = "".join(reader(path, name=name) for path, name in zip(names, readers, strict=True))
    write_steps(project, maker + body + f"wf.target({[name + '.out' for name in readers]})")
    for text in "old", "new":
        project.write("source", text)
        first, *rest = ran(project)
        assert (first, sorted(rest)) == ("table", readers)
        assert {project.read(f"{name}.out") for name in readers} == {text}
    assert ran(project) == []
    assert ran(project, "--force", "table") == ["table"]
    project.write("source", "newer")
    assert ran(project, "latest/table") == ["table"]


@pytest.mark.parametrize("output", ["results/table", "results/{x}", r"{x,\\w+}/table"])
def test_an_output_may_be_the_one_behind_the_link(project, tmp_path, output):
    (scratch := tmp_path / "scratch").mkdir()
    link(project, "results", scratch)
    (scratch / "table").write_text("left over")
    body = TABLE.replace("results/table", output) + reader(scratch / "table")
    write_steps(project, body + 'wf.target("read.out", "results/table")')
    project.write("source", "old")
    assert ran(project, "--force", "table") == ["table", "read"]
    project.write("source", "new")
    assert ran(project) == ["table", "read"]
    assert (project.read("read.out"), ran(project)) == ("new", [])


def test_a_pattern_does_not_claim_the_far_end_of_a_link_out_of_the_project(project, tmp_path):
    for name in "a.fq", "a.fq.gz":
        (tmp_path / name).write_text(name)
    link(project, "reads", tmp_path / "a.fq")
    unzip = 'wf.rule("unzip", input="{x}.fq.gz", output="{x}.fq", shell="false")\n'
    write_steps(project, unzip + reader("reads"))
    assert ran(project) == ["read"]


def test_a_link_that_a_job_makes_does_not_turn_its_source_into_an_output(project):
    project.write("raw/reads", "data")
    write_steps(
        project,
        'wf.rule("link", input="raw/reads", output=[directory("linked"), "linked/reads"],'
        ' shell="echo link >> ran; rmdir linked; ln -s raw linked")\n' + reader("linked/reads"),
    )
    assert ran(project) == ["link", "read"]
    assert ran(project) == []
    assert ran(project, "--force", "link") == ["link"]
    project.jobyard("clean", "link")
    assert os.listdir(project / "raw") == ["reads"]


def test_an_output_link_is_not_kept_as_an_edit_when_its_source_changes(project):
    project.write("raw", "data")
    write_steps(
        project,
        'wf.rule("link", input="raw", output="linked", shell="echo link >>ran; ln -s raw linked")\n'
        + reader("linked"),
    )
    assert ran(project) == ["link", "read"]
    project.write("raw", "other data")
    assert ran(project) == ["link", "read"]
    assert not list((project / ".").glob("*.kept-*"))


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ('output="latest/table"', "two outputs are one file"),
        ('output="latest/../results/table"', "two outputs are one file"),
        ('input="latest/own", output="results/own"', "cycle"),
        ('input="loop/x", output="x"', "does not exist"),
    ],
)
def test_what_cannot_work_is_refused(project, other, words):
    project.write("source")
    link(project, "latest", "results")
    link(project, "loop", "loop")
    write_steps(project, TABLE + f'wf.rule("other", {other}, shell="true")')
    assert words in project.run(expect=2).text
    assert not project.lines("ran")


QC = """
wf.rule("qc", input="{s}.in", output=MARK("qc/{s}"), shell="echo qc >> ran; cp {input} {output}")
wf.target("read.out", expand("qc/{s}", s=["a", "b"]) if MARK is str else "all")
wf.rule("all", input=expand("qc/{s}", s=["a", "b"]), output="all", shell="touch all")
"""


@pytest.mark.parametrize("mark", ["str", "temp"])
@pytest.mark.parametrize("folder", ["qc", "above"])
def test_a_folder_depends_on_the_jobs_that_write_in_it(project, mark, folder):
    link(project, "above/batch", "../qc")
    write_steps(
        project, QC.replace("MARK", mark) + reader(folder, "cat $(find -L {input} -type f | sort)")
    )
    project.write("a.in", "1")
    project.write("b.in", "2")
    assert ran(project) == ["qc", "qc", "read"]
    assert project.read("read.out") == "12"
    assert (project / "qc/a").exists() == (mark == "str")
    assert ran(project) == ran(project, "read.out") == []
    project.write("b.in", "3")
    assert ran(project, "read.out") == ["qc"] * (1 if mark == "str" else 2) + ["read"]
    assert project.read("read.out") == "13"
    assert "read" not in ran(project, "--force", "qc")
    project.write("qc/by-hand", "4")
    assert ran(project)[-1] == "read"
    assert (project.read("read.out"), ran(project)) == ("134", [])


def test_a_folder_as_a_target_stands_for_the_outputs_in_it(project):
    project.write("source")
    write_steps(project, TABLE + reader("results/table"))
    assert ran(project, "results") == ["table"]


def test_a_folder_that_no_wanted_job_writes_in_must_be_there(project):
    write_steps(project, TABLES + reader("results"))
    assert "needs the input 'results', which does not exist" in project.run(expect=2).text


def test_outputs_that_come_after_reading_a_folder_are_no_part_of_it(project):
    project.write("data/a", "1")
    write_steps(
        project,
        """
        for name in "one", "two":
            step(name, "data", f"data/{name}", "echo $$ > {output}")
        step("report", "data/one", "data/report")
        wf.rule("last", after="report", output="data/z", shell="echo last >> ran; touch data/z")
        wf.rule("pack", input="data", output="pack", shell="echo pack >> ran; ls data > pack")
    """,
    )
    assert ran(project, "one") == ["one"]
    *before, final = ran(project)
    assert (sorted(before), final) == (["last", "report", "two"], "pack")
    assert before.index("report") < before.index("last")
    assert ran(project) == ran(project, "one") == []
    project.write("data/a", "2")
    assert sorted(ran(project)) == ["last", "one", "pack", "report", "two"]


def test_a_folder_waits_for_jobs_that_are_found_in_mid_run(project):
    write_steps(
        project,
        """
wf.rule("list", output="list", decides=True, shell="echo a b > list")
wf.rule("work", output="work/{x}", shell="echo work >> ran; echo {wildcards.x} > {output}")
parts = lambda w: expand("work/{x}", x=open(wf.outputs_of("list")[0]).read().split())
wf.rule("gather", input=parts, output="gathered", shell="touch {output}")
"""
        + reader("work", "cat {input}/*"),
    )
    assert ran(project) == ["work", "work", "read"]
    assert (project.lines("read.out"), ran(project)) == (["a", "b"], [])


@pytest.mark.parametrize("kind", ["workflow", "submit file"])
def test_linked_subfolders_count(project, kind):
    project.write("run1/a", "1")
    project.write("run2/a", "3")
    link(project, "data/batch1", "../run1")
    for name, target in ("data/up", ".."), ("data/self", "."), ("run1/back", "../data"):
        link(project, name, target)
    write_steps(project, reader("data", "cat data/batch*/a"))
    project.write("job.sh", "#!/bin/sh\necho read >> ran; cat data/batch*/a\n")
    (project / "job.sh").chmod(0o755)
    project.write("job.sub", SUBMIT.format(inputs="data", output="read.out"))
    file = "workflow.py" if kind == "workflow" else "job.sub"
    assert ran(project, file) == ["read"]
    os.utime(project / "run1/a")
    assert ran(project, file) == []
    project.write("run1/a", "2")
    assert ran(project, file) == ["read"]
    link(project, "data/batch2", "../run2")
    assert ran(project, file) == ["read"]
    assert project.read("read.out") == "23"


SUBMIT = """
executable = job.sh
should_transfer_files = NO
transfer_input_files = {inputs}
output = {output}
queue
"""


def test_a_submit_file_does_not_rerun_for_its_own_output_behind_a_link(project):
    project.write("data/a")
    link(project, "logs", "data")
    project.write("job.sh", f"#!/bin/sh\necho read >> {project / 'ran'}; date +%N\n")
    (project / "job.sh").chmod(0o755)
    project.write("job.sub", SUBMIT.format(inputs="data", output="logs/out").replace("NO", "YES"))
    assert ran(project, "job.sub") == ["read"]
    assert ran(project, "job.sub") == []


def test_a_large_graph_goes_by_the_same_links_and_targets(project):
    def write_workflow(*targets):
        many = 'wf.rule("many", output="many/{n}", shell="touch {output}")\n'
        wanted = f'wf.target(expand("many/{{n}}", n=range(1000)), "read.out", {list(targets)})'
        write_steps(project, TABLE + reader("latest/table") + many + wanted)

    def await_shortcut():
        (note := project / ".jobyard/up-to-date").unlink(missing_ok=True)
        until(lambda: ran(project) == [] and note.exists())

    for path in "source", "elsewhere/table", *(f"many/{n}" for n in range(1000)):
        project.write(path, path)
    link(project, "latest", "results")
    write_workflow()
    assert ran(project, "--keep") == ["table", "read"]
    project.jobyard("clean", "table")
    await_shortcut()
    write_workflow("results/table")
    assert ran(project) == ["table"]
    await_shortcut()
    (project / "latest").unlink()
    link(project, "latest", "elsewhere")
    assert ran(project) == ["read"]


def test_a_target_behind_a_link_is_made_again_if_it_goes_in_mid_run(project):
    project.write("source", "data")
    link(project, "latest", "results")
    move = 'step("use", "results/table", "used", "mv {input} {output}")'
    write_steps(project, TABLE + move)
    assert ran(project, "latest/table", "used") == ["table", "use", "table"]
