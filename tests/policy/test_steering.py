"""`hold`, `release` and `cancel`."""

import pytest
from support.endings import GATED, await_event, column, events, is_alive, outcomes
from support.project import until

SWEEP = f"""
    wf.job("gate", shell={GATED!r})
    wf.rule("fit", output="fit/{{n}}", shell="touch {{output}}", after="gate")
    wf.rule("plot", output="plot/{{n}}", shell="touch {{output}}", after="gate")
    wf.target(expand("{{kind}}/{{n}}", kind=["fit", "plot"], n=[1, 2]))
"""
FITS, PLOTS = {"fit[n=1]", "fit[n=2]"}, {"plot[n=1]", "plot[n=2]"}
either_way = pytest.mark.parametrize("controller", [True, False], ids=["live", "no controller"])


def those(project, state):
    return {name for name, found in project.states().items() if found == state}


def begin(project, controller, *flags):
    run = project.start(*flags)
    until(lambda: project.lines("started"))
    if not controller:
        run.kill()
    return run


@either_way
def test_jobs_are_chosen_by_id_rule_pattern_or_all(project, controller):
    project.workflow(SWEEP)
    run = begin(project, controller)
    project.jobyard("hold", "fit", "plot[n=1]", "--reason", "bad calibration")
    assert those(project, "held") == FITS | {"plot[n=1]"}
    assert "bad calibration" in project.jobyard("why", "fit/1").stdout
    project.jobyard("release", "*[n=1]")
    assert those(project, "held") == {"fit[n=2]"}
    project.jobyard("cancel", "pl?t")
    assert those(project, "cancelled") == PLOTS
    assert "Cancelled 3 jobs" in project.jobyard("cancel", "--all").stdout
    if controller:
        run.finish(expect=1)
    assert those(project, "cancelled") == FITS | PLOTS | {"gate"}
    assert column(project.history(), "job", "cause") == [("gate", "cancelled")]
    project.write("go")
    project.run()
    assert those(project, "done") == FITS | PLOTS | {"gate"}


@either_way
def test_a_hold_stops_a_running_job_and_a_release_starts_it_afresh(project, controller):
    project.workflow(f"""
        wf.job("long", output="out", shell="echo $$ > pid; echo {{attempt}} >> out; {GATED}")
    """)
    run = begin(project, controller, "--events=events")
    project.jobyard("hold", "--all", "--reason=maintenance")
    if controller:
        run.finish(expect=1)
    assert not is_alive(project.read("pid")) and not (project / "out").exists()
    held = events(project, "long")[-1]
    assert (held["kind"], held["reason"], held["by_user"]) == ("held", "maintenance", True)
    assert "jobyard release long" in project.run(expect=1).stderr
    assert "`jobyard run` starts them" in project.jobyard("release", "--all").stdout
    project.write("go")
    project.run()
    assert project.read("out") == "2\n"


def test_a_release_counts_while_the_hold_is_still_stopping_the_job(project):
    project.workflow(f"""wf.job("stubborn", shell="trap '' TERM; {GATED}; [ {{attempt}} = 2 ]")""")
    run = begin(project, True, "--grace=10m")
    project.jobyard("hold", "stubborn")
    assert "Released 1 job" in project.jobyard("release", "stubborn").stdout
    project.write("go")
    run.finish()
    assert column(project.history(), "cause") == ["cancelled", "success"]


def test_others_go_on_past_a_held_job_and_a_release_changes_its_resources(project):
    project.workflow("""
        wf.job("picky", shell="[ {cores} = 2 ]", memory="10M", on_failure="hold", priority=1)
        wf.job("dependant", shell="true", after="picky")
        wf.job("independent", shell="true")
    """)
    assert "jobyard release picky" in project.run("-j1", expect=1).stderr
    assert project.states() == {"picky": "held", "dependant": "waiting", "independent": "done"}
    project.jobyard("release", "picky", "--cores=2", "--memory=1G", "--time=2h")
    assert "needs 2 cores, but the run has 1 core" in project.run("-j1", expect=1).stderr
    project.jobyard("release", "picky")
    project.run("-j2")
    assert column(project.history("picky"), "cores", "memory", "time")[-1] == (2, 1 << 30, 7200)


def test_wait_keeps_the_run_for_a_release_which_renews_the_retries(project):
    project.workflow('wf.job("flaky", shell="[ {attempt} = 6 ]", retries=1, on_failure="hold")')
    run = project.start("--wait", "--events=events")
    for times in 1, 2:
        await_event(project, "flaky", "held", times)
        project.jobyard("release", "flaky")
    assert "Waiting for `jobyard release`" in run.finish()
    assert outcomes(project) == {"flaky": ("done", 6)}
    by_user = [(event["kind"], "by_user" in event) for event in events(project, "flaky")]
    assert by_user.count(("held", False)) == by_user.count(("released", True)) == 2


def test_requests_that_make_no_sense_change_nothing(project):
    project.workflow('wf.job("fine", shell="true")')
    assert "nothing has run" in project.jobyard("hold", "--all", expect=2).stderr
    project.run()
    assert "Nothing to hold: fine is done" in project.jobyard("hold", "fine").stdout
    assert "Did you mean 'fine'?" in project.jobyard("cancel", "fien", expect=2).stderr
    assert "--all" in project.jobyard("release", expect=2).stderr
    assert "not a size" in project.jobyard("release", "fine", "--memory=lots", expect=2).stderr
    assert project.states() == {"fine": "done"}
