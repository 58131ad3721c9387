"""The dashboard beside a scheduler."""

import re

from support.endings import GATED
from support.pages import Dashboard
from support.pilot_runs import with_pilots
from support.project import until


def test_it_shows_pilots_and_never_calls_the_scheduler(project, queue):
    project.workflow(f"""
        wf.job("short", shell={GATED!r}, time="1m")
        wf.job("long", shell={GATED!r}, time="9h")
    """)
    run = project.start(*with_pilots("fake"))
    until(lambda: set(project.states().values()) == {"running"})
    run.kill()
    for verb in "submit", "status", "cancel":  # a call that is under way must not count
        wrapper = project.read(f"bin/fake-{verb}")
        project.write(
            f"bin/fake-{verb}", wrapper.replace("\n", '\ntest -z "$WEB" || touch "$WEB"\n', 1)
        )
    project.env["WEB"] = str(project / "called")
    web = Dashboard(project)
    pilots = " ".join(re.sub("<.*?>", " ", web.get("/sections")["pilots"]).split())
    assert re.search(r"Reason fake \S+ running \S+ 1 of \d", pilots), pilots
    assert "never calls a scheduler" in web.steer("cancel", "long")[1]
    assert "being stopped" in web.get("/job", id="long") and not (project / "called").exists()
    project.jobyard("cancel", "long")
    assert project.states() == {"short": "running", "long": "cancelled"}
    assert (project / "called").exists()
