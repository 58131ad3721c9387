"""Undeclared resources on a site that does not tell its defaults."""

from support.project import until
from support.site_runs import await_events, await_job, calls, gated


def test_jobs_that_are_queued_with_too_little_are_submitted_again(project, site, queue):
    project.workflow(f"""
        wf.rule("big", input="{{n}}.in", output="{{n}}.out", shell='''
            if [ {{wildcards.n}}{{attempt}} = a1 ]; then
                {gated(project, "a")}; echo out_of_memory > "$FAKE_VERDICT"; kill -9 $$
            fi
            touch {{output}}''')
        wf.job("late", output="b.in", local=True, shell={gated(project, "late") + "; touch b.in"!r})
        wf.target("a.out", "b.out")
    """)
    project.write("a.in")
    run = project.start(*site)
    await_events(project, "start a")
    (queue / "paused").touch()
    project.write("late.go")
    await_job(project, "big[n=b]", state="queued")
    project.write("a.go")
    until(lambda: calls(project, "fake-submit") >= 4)
    (queue / "paused").unlink()
    run.finish()
    asks = ["--memory" in line for line in project.lines("fake-submit.calls")]
    assert asks == [False, False, True, True]
    assert [one["cause"] for one in project.history("a.out")] == ["out_of_memory", "success"]
    assert [one["cause"] for one in project.history("b.out")] == ["success"]
    why = project.jobyard("why", "b.out").stdout
    assert "after some ran out" in why and "time: the site's default" in why
