"""Links and folders in a Snakefile, where Snakemake itself sees no dependency."""

from support.snakefiles import forked


def run(project, *arguments):
    project.write("ran")
    reply = forked("jobyard", project.path, "run", "--cores=2", *arguments, env=project.env)
    assert reply.status == 0, reply.text
    return reply.text


def test_an_input_depends_on_the_outputs_that_it_reaches(project):
    project.write(
        "Snakefile",
        """
rule all:
    input: "by_link", "by_folder", "results/table"
rule by_link:
    input: "latest/table"
    output: "by_link"
    shell: "echo link >> ran; cp {input} {output}"
rule by_folder:
    input: "results"
    output: "by_folder"
    run: shell("echo folder >> ran; cat {input}/table > {output}")
rule table:
    input: "source"
    output: "results/table"
    shell: "echo table >> ran; cp {input} {output}"
""",
    )
    (project / "latest").symlink_to("results")
    project.write("source", "first")
    run(project, "results/table")
    for text in "old", "new":
        project.write("source", text)
        run(project)
        assert project.lines("ran")[0] == "table"
        assert project.read("by_link") == project.read("by_folder") == text
    run(project)
    assert not project.lines("ran")
    run(project, "--force", "table")
    assert project.lines("ran") == ["table"]


def test_links_and_requests_keep_temporary_files(project):
    project.write(
        "Snakefile",
        """
rule all:
    input: "link", "copy", "folder"
rule make:
    output: temp("{x}.tmp")
    shell: "echo make >> ran; echo {wildcards.x} > {output}"
rule link:
    input: "a.tmp"
    output: "link"
    shell: "ln -s {input} {output}"
rule copy:
    input: "b.tmp"
    output: "copy"
    shell: "cp {input} {output}"
rule folder:
    output: protected(directory("folder"))
    run: os.symlink("raw", output[0])
""",
    )
    project.write("raw/reads")
    mode = (project / "raw/reads").stat().st_mode
    run(project)
    assert (project.read("link"), (project / "b.tmp").exists()) == ("a\n", False)
    assert (project / "raw/reads").stat().st_mode == mode
    run(project, "b.tmp")
    run(project)
    assert (project / "b.tmp").exists() and not project.lines("ran")
