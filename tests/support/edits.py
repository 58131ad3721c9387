"""Edit a project while its jobs are on a site."""

from support.site_runs import PATIENCE, await_events, gated


def edits_never_reach_the_record(project, *site):
    """An input changes under a job that runs, and a module under one that has yet to."""
    command = f"cat in > first; {gated(project, 'first')}"
    project.write("in", "old ")
    project.write("own.py", "def word(): return 'planned'")
    project.workflow(f"""
        from own import word
        wf.job("first", input="in", output="first", shell={command!r})
        @wf.job("second", input="first", output="second")
        def second(job):
            job.output[0].write_text(job.input[0].read_text() + word())
    """)
    run = project.start("second", *site)
    await_events(project, "start first")
    project.write("in", "new ")
    project.write("own.py", "def word(): return 'work in progress'")
    project.write("first.go")
    assert "first must run again: in changed" in run.finish(seconds=PATIENCE)
    assert project.read("second") == "new planned"
