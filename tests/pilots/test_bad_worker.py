"""Node health among workers that join by themselves."""

import json
import sys

from support.pilot_runs import with_pilots
from support.project import JOBYARD, until


def join_as(project, node, token, cores):
    project.command = ["env", f"JOBYARD_NODE={node}", sys.executable, "-Pm"]
    project.start(
        f"{token}/0", json.dumps({"cores": cores, "by_hand": True}), command="jobyard.pilot"
    )
    project.command = JOBYARD


def test_a_bad_worker_is_paused_and_the_job_that_it_failed_for_good_runs_again(project):
    project.workflow("""
        wf.rule("work", output="out/{n}", retries=1, shell="sh work {output}")
        wf.rule("once", output="once", shell="sh work {output}", priority=1)
        wf.target("once", expand("out/{n}", n=range(12)))
    """)
    # The first job on `good` keeps it busy, so `bad` is the one that is always free.
    project.write(
        "work",
        'echo "$JOBYARD_NODE $1" >>starts\n'
        'if [ "$JOBYARD_NODE" = bad ]; then until [ -e joined ]; do sleep 0.05; done; exit 1; fi\n'
        'touch joined; until [ -e go ]; do sleep 0.05; done; touch "$1"\n',
    )
    run = project.start(*with_pilots("workers"), "-k")
    until(lambda: "Waiting for workers" in run.text)
    join_as(project, "bad", "a1", 4)
    until(lambda: len(project.lines("starts")) == 4)
    join_as(project, "good", "b2", 1)
    until(lambda: sum(job["cause"] == "exit_code" for job in project.jobs().values()) >= 4)
    project.write("go")
    assert "Keeping work off bad" in run.finish()
    starts = project.lines("starts")
    assert starts.index("bad once") < starts.index("good once")
    assert sum(line.startswith("bad") for line in starts) <= 6
