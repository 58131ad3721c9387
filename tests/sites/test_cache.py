"""The shared cache, for jobs that belong on a site."""

from support.site_runs import calls


def test_a_hit_is_not_submitted_but_the_job_is_if_its_entry_fails(project, site, tmp_path):
    project.workflow("""
        wf.job("a", output="a", shell="echo $FAKE_TASK > a", cores=64, cache=True, group="g")
    """)
    flags = *site, "--cache", tmp_path / "cache"
    for submissions in 1, 1, 2:
        if submissions == 2:
            next(tmp_path.glob("cache/entries/*/*/0")).unlink()
        project.run(*flags)
        assert (calls(project, "fake-submit"), project.read("a")) == (submissions, "1\n")
        (project / "a").unlink()
