"""`jobyard clean` deletes what Jobyard made, and nothing else."""


def names(project):
    return {path.name for path in project.path.iterdir()} - {".jobyard", "workflow.py"}


def test_by_default_only_partial_outputs_go(pipeline):
    pipeline.write("b.bad")
    pipeline.run("-k", expect=1)
    before = names(pipeline)
    assert "Deleted 1 item" in pipeline.jobyard("clean").stdout
    assert not list(pipeline.path.rglob("b.n"))
    assert names(pipeline) == before


def test_the_outputs_of_named_jobs_go_and_are_made_again_when_needed(pipeline):
    pipeline.run()
    assert pipeline.jobyard("clean", "-n", "count").stdout.startswith("a.n\nb.n\nWould delete 2")
    pipeline.jobyard("clean", "a.n")
    assert names(pipeline) == {"a.txt", "b.txt", "b.n", "total"}
    assert "Nothing to do" in pipeline.run().stdout
    assert "Ran 1 job" in pipeline.run("count").stdout


def test_adopted_edited_and_protected_outputs_stay(project):
    project.write("adopted")
    project.write("data/source", "mine")
    project.workflow("""
        for path in "plain", "adopted", "edited", protected("precious"):
            wf.job(path, output=path, shell="touch {output}")
        for path in "folder", "shared":
            wf.job(path, output=directory(path), shell="mkdir {output}; touch {output}/file")
        wf.job("link", output=directory("link"), shell="ln -s data link")
    """)
    project.run("--keep")
    project.write("edited", "mine")
    project.write("shared/notes", "mine")
    assert "Kept as adopted" in project.jobyard("clean", "--outputs").stderr
    assert names(project) == {"adopted", "edited", "precious", "shared", "data"}
    assert project.read("data/source") == "mine"


def test_logs_go_without_making_anything_stale(pipeline):
    pipeline.run()
    pipeline.jobyard("clean", "--logs")
    assert "counting" not in pipeline.jobyard("logs").text
    assert "Nothing to do" in pipeline.run().stdout
