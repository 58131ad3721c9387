import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.notices import Outbox, event, failure
from support.servers import MailServer, SilentServer, wait_for

from jobyard.model.errors import JobyardError
from jobyard.model.event import EventKind

OWNER = "owner@example.org"
_IMPORT_PATH = os.pathsep.join(map(os.path.abspath, sys.path))


def python(code):
    environment = os.environ | {"PYTHONPATH": _IMPORT_PATH}
    return subprocess.check_output(
        [sys.executable, "-c", code], env=environment, text=True, timeout=50
    )


def test_no_channels_want_nothing():
    notifier = Outbox().notifier
    assert notifier.kinds == frozenset()
    assert notifier.route(failure()) == []


@pytest.mark.parametrize(
    ("when", "kinds"),
    [
        ({"when": "never"}, ""),
        ({"when": "error"}, "failed held removed run_failed"),
        ({"when": "each"}, "done failed held removed"),
        ({"when": "end"}, "run_succeeded run_failed"),
        ({"when": ["each", "end"]}, "done failed held removed run_succeeded run_failed"),
        ({}, "failed held removed run_succeeded run_failed"),
    ],
)
def test_when_chooses_the_events(when, kinds):
    notifier = Outbox(mail=OWNER, **when).notifier
    routed = {kind for kind in EventKind if notifier.route(event(kind))}
    assert routed == notifier.kinds == set(kinds.split())


@pytest.mark.parametrize("kind", ["held", "removed"])
def test_what_the_user_did_is_no_error(kind):
    notifier = Outbox(mail=OWNER, events="e.jsonl").notifier
    assert notifier.route(event(kind, by_user=True)) == [f"events:{Path.cwd()}/e.jsonl"]


def test_a_recipient_named_twice_is_told_once():
    assert Outbox(mail=[OWNER, OWNER]).notifier.route(failure()) == [f"mail:{OWNER}"]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"mail": "owner"}, "not a mail address"),
        ({"mail": f"{OWNER}\n"}, "not a mail address"),
        ({"mail": f"{OWNER}, b@example.org"}, "not a mail address"),
        ({"mail": OWNER, "smtp_sender": "a b"}, "smtp_sender"),
        ({"mail": OWNER, "smtp_host": "localhost:25"}, "no port"),
        ({"mail": OWNER, "smtp_port": 70_000}, "smtp_port"),
        ({"mail": OWNER, "smtp_port": 465}, "587"),
        ({"mail": OWNER, "smtp_user": "lab"}, "JOBYARD_SMTP_PASSWORD"),
        ({"mail": OWNER, "smtp_user": "lab", "smtp_starttls": False}, "in clear"),
        ({"smtp_password": "s3cret"}, "unknown setting"),
        ({"when": ["never", "end"]}, "contradicts"),
        ({"when": "often"}, "when cannot be"),
        ({"urls": "nosuch://s3cret"}, r"number 1 \(nosuch://\)"),
        ({"urls": "s3cret"}, "number 1"),
        ({"urls": "${JOBYARD_TEST_UNSET}"}, "JOBYARD_TEST_UNSET is not set"),
        ({"events": "missing/e.jsonl"}, "No such file"),
        ({"user_log": "."}, "not a regular file"),
        ({"events": "a", "user_log": "./a"}, "same file"),
    ],
)
def test_bad_settings(settings, complaint):
    with pytest.raises(JobyardError, match=complaint) as raised:
        Outbox(**settings)
    assert "s3cret" not in str(raised.value)


def test_the_missing_extra_is_named(hook, monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(JobyardError, match=r"jobyard\[apprise\]"):
        Outbox(urls=hook.url)


@pytest.mark.parametrize("setting", ["events", "user_log"])
def test_other_data_is_not_taken_for_a_torn_record(setting):
    Path("results").write_text("100 200\n300 400")
    with pytest.raises(JobyardError, match="holds something else"):
        Outbox(**{setting: "results"})
    assert Path("results").read_text() == "100 200\n300 400"


def test_a_second_notifier_leaves_a_write_in_progress_alone():
    Path("e.jsonl").write_text('{"version":1,"id')
    Outbox(events="e.jsonl").finish()
    assert Path("e.jsonl").read_text() == '{"version":1,"id'


def test_a_channel_that_is_gone_keeps_its_notices_and_warns_once():
    left = Outbox(mail=OWNER).commit(failure(), failure())
    later = Outbox()
    for notice in left:
        later.post([notice])
    assert later.finish() == left
    [problem] = later.notifier.problems()
    assert problem.startswith(f"mail:{OWNER}: no longer configured")


def test_what_a_dead_server_missed_goes_with_the_next_run():
    server = MailServer()
    first = Outbox(mail=OWNER, **server.smtp_settings)
    left = first.finish(failure(), failure())
    refused, kept = first.notifier.problems()
    assert "refused" in refused
    assert "2 notices kept" in kept
    with server:
        second = Outbox(mail=OWNER, **server.smtp_settings)
        second.post(left)
        assert second.finish() == []
    assert [mail["Subject"] for mail in server.mails] == ["[genome] jobs: 2 failed"]


def test_a_hanging_server_delays_no_other_channel(hook):
    with SilentServer() as silent:
        outbox = Outbox(mail=OWNER, urls=hook.url, events="e.jsonl", **silent.smtp_settings)
        outbox.send(failure())
        wait_for(lambda: len(outbox.owed()) == 1)
        outbox.notifier.close(0)
    assert [notice.channel for notice in outbox.owed()] == [f"mail:{OWNER}"]


def test_a_hanging_server_does_not_keep_the_process_alive():
    with SilentServer() as silent:
        settings = {"mail": OWNER, "urls": f"{silent.url}?rto=600", **silent.smtp_settings}
        owed = python(
            "from support.notices import Outbox, failure\n"
            f"outbox = Outbox(**{settings})\n"
            "outbox.send(failure())\n"
            "outbox.notifier.close(0.5)\n"
            "print(len(outbox.owed()))"
        )
    assert owed == "2\n"


def test_a_run_with_only_files_imports_no_network_library():
    loaded = python(
        "import sys\n"
        "from support.notices import Outbox, failure\n"
        "Outbox(events='e.jsonl', user_log='jobs.log').finish(failure())\n"
        "print(*sys.modules)"
    )
    assert not {"smtplib", "ssl", "apprise"} & set(loaded.split())
