"""`Executor` on a site."""

from support.scripts import run_script


def test_max_workers_limits_the_calls_that_are_out(project, queue):
    script = """
        def call(_):
            note("start"), time.sleep(0.5), note("end")

        with Executor(1, **SITE) as pool:
            list(pool.map(call, range(2)))
    """
    run_script(project, script, {"on": "fake", "site_options": {"pilots": "off"}})
    assert project.lines("bodies") == ["start", "end"] * 2
