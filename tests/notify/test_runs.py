"""Notices from real runs, at real servers."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.endings import GATED, await_event, column, events
from support.project import until
from support.servers import MailServer, SilentServer, server_certificate

os.environ.setdefault("CONDOR_CONFIG", os.devnull)


def configure(project, smtp=None, hook=None, **settings):
    project.env["no_proxy"] = "127.0.0.1"
    if smtp:
        settings |= {"mail": "you@example.org", **smtp.smtp_settings}
    if hook:
        settings["urls"] = hook.url
    lines = [f"{name} = {value!r}" for name, value in settings.items()]
    project.write("jobyard.toml", "\n".join(["[notify]", *lines]))


def bodies(smtp):
    return [mail.get_content() for mail in smtp.mails]


def user_log(project):
    """What HTCondor reads in it, by job."""
    htcondor = pytest.importorskip("htcondor2")
    with htcondor.JobEventLog(str(project / "jobs.log")) as log:
        entries = list(log.events(stop_after=0))
    assert len(entries) == project.lines("jobs.log").count("...")
    names = {entry.cluster: entry["LogNotes"] for entry in entries if entry.type.name == "SUBMIT"}
    by_job = {}
    for entry in entries:
        by_job.setdefault(names[entry.cluster], []).append(entry)
    return by_job


def types(entries):
    return " ".join(entry.type.name.removeprefix("JOB_") for entry in entries)


def test_the_event_stream_tells_the_whole_story(project):
    project.workflow('wf.job("flaky", retries=1, shell="echo oops; [ {attempt} = 2 ]")')
    project.run("--events=events")
    project.run("--events=events")
    told = events(project)
    kinds = "run_started submitted started requeued started done run_succeeded"
    assert column(told, "kind") == kinds.split()
    assert len(set(column(told, "id"))) == len(told)
    requeued = told[3]
    assert (requeued["attempt"], requeued["exit_code"]) == (1, 1) and "oops" in requeued["output"]
    assert told[-1]["jobs_done"] == 1


def test_an_event_has_the_time_when_it_happened_not_when_it_was_heard_of(project):
    project.workflow(f'wf.job("long", shell={GATED!r})')
    run = project.start("--events=events")
    until(lambda: project.lines("started"))
    run.kill()
    project.write("go")
    until(lambda: not project.processes())
    ended = time.time()
    project.run("--events=events")
    done = events(project, "long")[-1]
    assert done["kind"] == "done" and done["time"] <= ended


def test_htcondor_reads_every_kind_of_ending(project):
    project.workflow("""
        wf.job("success", shell="true")
        wf.job("failure", shell="exit 7")
        wf.job("signal", shell="kill $$")
        wf.job("requeue", shell="[ {attempt} = 2 ]", retries=1)
        wf.job("hold", shell="[ {attempt} = 2 ]", on_failure="hold")
        wf.job("slow", shell="sleep 600", time="0.1s", max_time="0.1s")
        wf.job("missed", shell="true", not_before=0, start_window=1)
    """)
    project.run("-k", "--user-log=jobs.log", expect=1)
    project.jobyard("release", "hold", "--reason=mended")
    project.jobyard("cancel", "slow", "--reason=hopeless")
    project.run("hold", "--user-log=jobs.log")
    log = user_log(project)
    assert {job: types(entries) for job, entries in log.items()} == {
        "success": "SUBMIT EXECUTE TERMINATED",
        "failure": "SUBMIT EXECUTE TERMINATED",
        "signal": "SUBMIT EXECUTE TERMINATED",
        "requeue": "SUBMIT EXECUTE EVICTED EXECUTE TERMINATED",
        "hold": "SUBMIT EXECUTE HELD RELEASED EXECUTE TERMINATED",
        "slow": "SUBMIT EXECUTE HELD ABORTED",
        "missed": "SUBMIT HELD",
    }
    assert (log["success"][2]["ReturnValue"], log["failure"][2]["ReturnValue"]) == (0, 7)
    assert log["signal"][2]["TerminatedBySignal"] == signal.SIGTERM
    assert log["requeue"][2]["TerminatedAndRequeued"]
    assert (log["hold"][3]["Reason"], log["slow"][3]["Reason"]) == ("mended", "hopeless")
    holds = log["hold"][2], log["slow"][2], log["missed"][1]
    assert [entry["HoldReasonCode"] for entry in holds] == [3, 47, 20]


def test_htcondor_reads_on_after_a_torn_last_event(project):
    project.workflow('wf.job("job", shell="true")')
    project.run("--user-log=jobs.log")
    whole = project.read("jobs.log")
    project.write("jobs.log", whole + whole[whole.index("005 (") :][:90])
    project.run("--user-log=jobs.log", "--force=job")
    assert types(user_log(project)["job"]) == " ".join(["SUBMIT EXECUTE TERMINATED"] * 2)


@pytest.mark.parametrize(
    ("when", "told"),
    [
        ("never", set()),
        ("error", {"bad failed", "run 1 failed"}),
        ("each", {"bad failed", "good done"}),
        ("end", {"run 1 failed"}),
    ],
)
def test_when_chooses_what_is_mailed_and_posted(project, smtp, hook, when, told):
    configure(project, smtp, hook, when=when)
    project.workflow('wf.job("good", shell="true"); wf.job("bad", shell="false")')
    project.run("-k", expect=1)
    for texts in bodies(smtp), column(hook.posts, "message"):
        assert set(re.findall("bad failed|good done|run 1 failed", "".join(texts))) == told


def test_mail_goes_over_starttls_with_a_password_from_the_environment(project, tmp_path):
    authority = tmp_path / "authority.pem"
    with MailServer(server_certificate(authority), "secret") as smtp:
        project.env |= {"SSL_CERT_FILE": str(authority), "JOBYARD_SMTP_PASSWORD": "secret"}
        configure(project, smtp, smtp_user="me")
        project.workflow('wf.job("bad", shell="env > env; echo last words | tr a-z A-Z; exit 7")')
        project.run(expect=1)
    assert "exit code 7" in bodies(smtp)[0] and "LAST WORDS" in bodies(smtp)[0]
    assert "JOBYARD_SMTP_PASSWORD" not in project.read("env")


def test_many_failures_make_a_digest(project, smtp):
    configure(project, smtp)
    project.write("commands.txt", "".join(f"false {n}\n" for n in range(200)))
    project.run("commands.txt", "-k", expect=1)
    assert len(smtp.mails) <= 2 and "200 failed" in smtp.mails[-1]["Subject"]


def test_a_mail_server_that_hangs_delays_no_job(project):
    with SilentServer() as server:
        configure(project, server, when="each", events="events")
        project.workflow("""
            wf.job("first", shell="true")
            wf.job("second", shell="sleep 0.3", after="first")
            wf.job("third", shell="true", after="second")
        """)
        run = project.start()
        await_event(project, "third", "done")
        assert "cannot deliver" not in run.text  # the first send has not even timed out


def test_notices_wait_for_a_dead_mail_server_and_are_then_sent_once(project):
    smtp = MailServer()
    configure(project, smtp)
    project.workflow('wf.job("job", shell="true")')
    assert "kept for the next run" in project.run().stderr
    with smtp:
        project.run()
        project.run()
    assert column(smtp.mails, "Subject") == ["[project] run 1 succeeded: 1 done"]


@pytest.mark.parametrize(
    ("fault", "copies"),
    [
        ("after_the_receipt", 1),
        ("inside_the_commit", 1),
        ("after_the_commit", 1),
        ("after_the_send", 2),
        ("the_store_fails_once", 1),
    ],
)
def test_an_ending_is_resumed_and_the_job_runs_once(project, smtp, hook, fault, copies):
    configure(project, smtp, hook, when="each", events="events")
    project.workflow('wf.job("job", output="out", record="record", shell="echo | tee out >> runs")')
    launcher = Path(__file__).with_name("faulty_controller.py")
    first = subprocess.run(
        [sys.executable, launcher, fault, "run"],
        cwd=project.path,
        env=project.env,
        capture_output=True,
        text=True,
    )
    if fault == "the_store_fails_once":
        assert first.returncode == 0 and "disk is full" in first.stderr, first.stderr
    else:
        assert first.returncode == -signal.SIGKILL, first.stderr
        project.run()
    assert len(project.lines("runs")) == 1 and (project / "record").exists()
    assert column(project.history(), "state") == ["done"]
    ids = [event["id"] for event in events(project) if event["kind"] == "done"]
    assert ids == ids[:1] * copies
    for texts in bodies(smtp), column(hook.posts, "message"):
        assert [ids[0] in text for text in texts] == [True] * copies
    assert len(set(column(smtp.mails, "Message-ID"))) == 1
