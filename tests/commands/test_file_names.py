"""Every command that takes a job takes a file."""


def test_a_file_names_its_job_whether_that_is_done_has_failed_or_never_started(pipeline):
    pipeline.write("b.bad")
    pipeline.run("-k", expect=1)
    for path, job in ("a.n", "count[x=a]"), ("./b.n", "count[x=b]"), ("total", "total"):
        assert [one["id"] for one in pipeline.json("status", path)["jobs"]] == [job]
    pipeline.write("workflow.py", pipeline.read("workflow.py").replace('t="total"', 't="sum"'))
    assert "Held 1 job: total" in pipeline.jobyard("hold", "sum").text
    assert "No attempt" in pipeline.jobyard("logs", "sum").text
    assert pipeline.history("sum") == []
    assert "Released 1 job" in pipeline.jobyard("release", pipeline / "sum").text
    assert "matches 'a.txt'" in pipeline.jobyard("cancel", "a.txt", expect=2).text


def test_a_link_or_a_file_in_an_output_folder_names_the_job_but_not_for_deleting(project):
    project.workflow('wf.rule("unpack", output=directory("d"), shell="mkdir d; echo hi; >d/f")')
    project.run()
    (project / "latest").symlink_to("d/f")
    for path in "d/f", "latest":
        assert project.jobyard("logs", path).stdout == "hi\n"
        assert len(project.history(path)) == 1
        project.jobyard("clean", path, expect=2)
    assert project.json("run", "-n", "--force", "d/f")["counts"]["waiting"] == 1
