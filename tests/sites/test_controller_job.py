"""`--controller`, as far as it takes no real scheduler."""

import pytest
from support.project import until
from support.site_runs import calls


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--controller", "fkae"], "there is no site 'fkae'"),
        (["--controller", "fake", "-o", "after_flag="], "waits for the one before it"),
        (["--controller", "fake", "--on", "local"], "Leave out --on local"),
        (["--controller", "fake", "--detach"], "Leave out --detach"),
        (["--controller", "fake", "-o", "controller_time=0"], "controller_time cannot be"),
    ],
)
def test_a_controller_that_could_not_work_is_refused(project, queue, arguments, words):
    project.workflow("wf.job('only', shell='true')")
    assert words in project.run(*arguments, expect=2).stderr
    assert not (project / "fake-submit.calls").exists()


def test_with_nothing_to_do_no_job_is_queued(project, queue):
    project.workflow("wf.job('only', output='out', shell='touch out')")
    project.run()
    assert "Nothing to do" in project.run("--controller", "fake").stdout
    assert not (project / "fake-submit.calls").exists()


def test_a_list_from_a_pipe_reaches_the_controllers_job(project, queue):
    project.run("-", "--controller", "fake", "--pilots", "off", stdin="echo ran >>events; false\n")
    until(lambda: not list(project.path.glob(".jobyard/controller-of-*")), pause=0.2)
    assert project.lines("events") == ["ran"] and set(project.states().values()) == {"failed"}


def test_a_saved_checkpoint_is_no_failure_where_no_controller_can_be_queued(project, site):
    project.workflow("wf.job('saves', output='out', checkpoint=True, shell='exit 85')")
    refusal = "case {name} in controller*) exit 1;; esac"
    submit = "submit=" + refusal + "; fake-submit --name {name} {flags} {script}"
    started = project.run(*site, "--submit-all", "-o", submit)
    assert "will wait for the next run" in started.text
    job = until(lambda: (job := project.jobs()["saves"])["cause"] and job, pause=0.2)
    assert (job["state"], job["reason"]) == ("waiting", "it saved a checkpoint")


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_wait_lasts_as_long_as_the_controllers_job_is_queued(project, queue, is_cancelled):
    project.workflow("wf.job('only', shell='true')")
    (queue / "paused").touch()
    project.run("--controller", "fake", "--pilots", "off")
    asked = calls(project, "fake-status")
    waiting = project.start(command="wait")
    until(lambda: calls(project, "fake-status") > asked + 1)
    if is_cancelled:
        (queue / "101.verdict").write_text("cancelled")
    (queue / "paused").unlink()
    waiting.finish(expect=int(is_cancelled))
