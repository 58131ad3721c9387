"""The cluster back end with shell commands in the place of a scheduler."""

import os
import shlex

import pytest
from support.project import until

from jobyard.backends.base import Busy, Phase, Refused, Report, Ticket, Unavailable
from jobyard.backends.cluster import ClusterBackend
from jobyard.backends.cluster_options import ClusterOptions
from jobyard.backends.transport import LocalTransport, NoAnswer
from jobyard.model.errors import JobyardError
from jobyard.model.outcome import Cause
from jobyard.model.resources import Resources
from jobyard.model.tables import Table, read_table
from jobyard.system.process_id import ProcessId
from jobyard.testing import BackendDriver

PLAIN = {"submit": "sh {script}; echo Submitted 7", "status": "true", "cancel": "true {ids}"}
TICKET = Ticket("tok", 0, "7", 0, "/spool")


def cluster(**settings):
    return ClusterBackend(read_table(Table(settings), ClusterOptions), LocalTransport())


@pytest.fixture
def fake_command(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def install(name, prints, status=0):
        path = tmp_path / name
        record = shlex.quote(f"{path}.arguments")
        path.write_text(
            f'#!/bin/sh\necho "$@" >{record}\necho {shlex.quote(prints)}\nexit {status}'
        )
        path.chmod(0o755)

    return install


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"status": ""}, "no command for status"),
        ({"submit": "qsub"}, "submit has no {script}"),
        ({"submit": "qsub {scirpt}"}, "Did you mean {script}"),
        ({"submit": 'qsub "{script}"'}, "inside quotes"),
        ({"extra": "-V"}, "submit has no {flags}"),
        ({"cancel": "qdel {id}"}, "Did you mean {ids}"),
        ({"time_flag": "-l 'x"}, "time_flag: No closing quotation"),
        ({"id_pattern": "("}, "id_pattern: missing"),
        ({"id_pattern": r"\d+"}, "needs one group"),
        ({"task_variable": "$(id)"}, "task_variable cannot be"),
        ({"synchronous": True}, "cancel has no {name}|unknown placeholder"),
        ({"synchronous": True, "preset": "lsf", "submit": None}, "does not wait"),
    ],
)
def test_bad_options_are_named(settings, problem):
    with pytest.raises(JobyardError, match=problem):
        cluster(**PLAIN | settings).check()


def test_a_rule_may_change_how_jobs_are_submitted_but_not_how_they_are_followed():
    site = cluster(**PLAIN)
    site.check_request(Resources(), cluster(**PLAIN | {"submit": "other {script}"}).options)
    with pytest.raises(JobyardError, match="cannot change `status`"):
        site.check_request(Resources(), cluster(**PLAIN | {"status": "other"}).options)


def test_values_stay_text_and_other_braces_stay_as_they_are(tmp_path):
    submit = "printf '%s\\n' {flags} >flags; sh {script}; echo ${HOME:+x} 7 | awk '{print $2}'"
    extra = ["two words", "$(touch ran)", "{script}"]
    driver = BackendDriver(
        lambda: cluster(**PLAIN | {"submit": submit}, extra=extra), str(tmp_path)
    )
    driver.backend.check()
    folder = tmp_path / "$(touch ran) 'é' {name}"
    (ticket,) = driver.submit("pwd", folder=str(folder))
    assert (ticket.native_id, driver.output(ticket)) == ("7", f"{folder}\n")
    assert (folder / "flags").read_text().splitlines() == extra
    assert not list(tmp_path.rglob("ran"))
    assert driver.find(ticket) == {0: "7"}


@pytest.mark.parametrize(
    ("status", "report"),
    [
        ("echo 7", Report(Phase.RUNNING)),
        ("echo 7 0.5 cut-name r", Report(Phase.RUNNING, reason="0.5 cut-name r")),
        ("echo 7 queued a.tok - no free slot", Report(Phase.QUEUED, reason="no free slot")),
        ("echo 7 out_of_memory - n1", Report(Phase.ENDED, "n1", cause=Cause.OUT_OF_MEMORY)),
        ("echo 7 running a.other", Report(Phase.ABSENT)),
        ("echo 77 running", Report(Phase.ABSENT)),
    ],
)
def test_status_lines(status, report):
    assert cluster(**PLAIN | {"status": status}).poll([TICKET]) == {TICKET: report}


def test_a_failure_early_in_a_pipeline_is_not_an_empty_queue():
    with pytest.raises(Unavailable, match="status command failed"):
        cluster(**PLAIN | {"status": "false | cat"}).poll([TICKET])


def test_a_failed_cancel_is_reported_while_the_job_lives():
    with pytest.raises(Unavailable, match="cancel command failed"):
        cluster(**PLAIN | {"status": "echo 7", "cancel": "false {ids}"}).cancel([TICKET])


@pytest.mark.parametrize(
    ("submit", "status", "error"),
    [
        ("echo too many >&2; false", "true", Busy),
        ("echo no such queue >&2; false", "true", Refused),
        ("echo something odd >&2; false", "false", Unavailable),
        ("echo request timed out >&2; false", "true", Unavailable),
        ("true", "true", Unavailable),
    ],
)
def test_failed_submissions(tmp_path, submit, status, error):
    settings = PLAIN | {"submit": submit, "status": status, "busy_pattern": "too many"}
    with pytest.raises(error):
        BackendDriver(lambda: cluster(**settings), str(tmp_path)).submit("true")


def test_the_pbs_preset_with_imitated_commands(tmp_path, fake_command):
    driver = BackendDriver(lambda: cluster(preset="pbs"), str(tmp_path))
    fake_command("qsub", "7.server.example")
    fake_command("qselect", "7.server.example")
    fake_command("qdel", "")
    fake_command(
        "qstat",
        "Job Id: 7.server.example\n    Job_Name = test.tok\n    job_state = R\n"
        "    exec_host = n4/0*2\n\nJob Id: 8.server.example\n    Job_Name = b\n    job_state = Q",
    )
    driver.backend.check()
    (ticket,) = driver.submit("true", token="tok", resources=Resources(cores=2, time=90))
    arguments = tmp_path / "qsub.arguments"
    assert "-l select=1:ncpus=2 -l walltime=90 -N test.tok" in arguments.read_text()
    assert driver.report(ticket) == Report(Phase.RUNNING, "n4")
    extra = "-l", "place=excl", "-lselect=1:model=rome:ncpus=4"
    options = ClusterOptions(preset="pbs", extra=extra)
    driver.submit("true", resources=Resources(2, 5 << 20, 1), options=options)
    merged = "/dev/null -l select=1:ncpus=4:mem=5mb:ngpus=1:model=rome -l place=excl -N"
    assert merged in arguments.read_text()


def test_the_lsf_preset_with_imitated_commands(tmp_path, fake_command):
    driver = BackendDriver(lambda: cluster(preset="lsf"), str(tmp_path))
    fake_command("bsub", "Job <7> is submitted to default queue <normal>.")
    fake_command("bjobs", "7 RUN test.tok n4\n8 PEND other -")
    fake_command("bkill", "")
    driver.backend.check()
    (ticket,) = driver.submit("true", token="tok", resources=Resources(time=90))
    assert "-W 2 -J test.tok" in (tmp_path / "bsub.arguments").read_text()
    assert driver.report(ticket) == Report(Phase.RUNNING, "n4")
    for reason, cause in [
        ("TERM_MEMLIMIT: job killed after reaching LSF memory usage limit", Cause.OUT_OF_MEMORY),
        ("TERM_RUNLIMIT: job killed after reaching LSF run time limit", Cause.OUT_OF_TIME),
        ("TERM_OWNER: job killed by owner", Cause.CANCELLED),
        ("-", None),
    ]:
        fake_command("bjobs", f"7 EXIT test.tok n4 {reason}")
        assert driver.report(ticket) == Report(Phase.ENDED, "n4", reason.strip("-"), cause)
    fake_command("bjobs", "No job found", status=255)
    assert driver.report(ticket).phase is Phase.ABSENT
    fake_command("bjobs", "LSF is down. Please wait", status=255)
    with pytest.raises(Unavailable, match="LSF is down"):
        driver.report(ticket)


def test_bsub_is_told_to_give_up_at_the_limit_of_pending_jobs(tmp_path, fake_command):
    fake_command("bsub", "")
    (tmp_path / "bsub").write_text(
        '#!/bin/sh\n[ "$LSB_NTRIES" ] && echo Pending job threshold reached >&2; exit 255'
    )
    fake_command("bjobs", "")
    with pytest.raises(Busy):
        BackendDriver(lambda: cluster(preset="lsf"), str(tmp_path)).submit("true")


def test_a_command_that_times_out_leaves_no_child_to_submit_later(tmp_path):
    with pytest.raises(NoAnswer):
        LocalTransport().run(["sh", "-c", f"sleep 600 & echo $! >{tmp_path}/pid; wait"], timeout=1)
    child = ProcessId.of(int((tmp_path / "pid").read_text()))
    until(lambda: not child.is_alive())
