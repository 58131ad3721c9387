import pytest
from support.notices import Outbox, event, failure
from support.servers import MailServer, server_certificate, wait_for

from jobyard.model.outcome import Cause, Outcome

OWNER = "owner@example.org"
PASSWORD = "correct horse"


def mailing(server, **settings):
    return Outbox(**{"mail": OWNER} | server.smtp_settings | settings)


def test_a_failure_is_told_in_full(smtp):
    outcome = Outcome(Cause.SIGNAL, signal=11, core_file="/w/core", wall=90, peak_memory=1 << 30)
    failed = failure(outcome=outcome, node="n07", command="bwa mem", output="\x1b[31mdéjà\n.\nvu")
    assert mailing(smtp, smtp_sender="lab@example.org").finish(failed) == []
    [mail] = smtp.mails
    assert mail["Subject"] == "[genome] align[n=1] failed (killed by SIGSEGV)"
    assert (mail["From"], mail["To"]) == ("Jobyard <lab@example.org>", OWNER)
    for fact in failed.id, "/w/core", "n07", "bwa mem", "1m30s", "1G", "    déjà", "    vu":
        assert fact in mail.get_content()


def test_the_message_id_depends_on_the_events_and_the_project(smtp):
    failed = failure()
    for title, each in ("a", failed), ("a", failed), ("a", failure()), ("b", failed):
        mailing(smtp, title=title).finish(each)
    first, again, *others = (mail["Message-ID"] for mail in smtp.mails)
    assert first == again
    assert len({first, *others}) == 3


def test_a_refused_mail_is_repeated_as_it_was(smtp):
    smtp.refusals = 2
    outbox = mailing(smtp, interval=0)
    outbox.send(failure(job="first"))
    wait_for(lambda: smtp.refused)
    outbox.send(failure(job="second"))
    wait_for(lambda: not outbox.owed())
    assert [mail["Subject"].split()[1] for mail in smtp.mails] == ["first", "second"]
    assert {mail["Message-ID"] for mail in smtp.refused} == {smtp.mails[0]["Message-ID"]}
    [problem] = outbox.notifier.problems()
    assert "451 Try again later" in problem
    assert outbox.finish() == []


@pytest.mark.parametrize(
    "text", ["a\r\nBcc: b@example.org", "a\u2028Bcc: b", "=?utf-8?q?a=0D=0ABcc:_b?=", "\udcff"]
)
def test_text_cannot_add_a_header(smtp, text):
    mailing(smtp).finish(failure())
    assert mailing(smtp, title=text).finish(failure(job=text)) == []
    plain, odd = smtp.mails
    assert odd.keys() == plain.keys()


def test_a_bad_mailbox_does_not_affect_another(smtp):
    smtp.unknown_addresses.add("gone@example.org")
    outbox = mailing(smtp, mail=["gone@example.org", OWNER])
    assert [notice.channel for notice in outbox.finish(failure())] == ["mail:gone@example.org"]
    assert [mail["To"] for mail in smtp.mails] == [OWNER]
    assert "550 No such mailbox" in outbox.notifier.problems()[0]


def test_ten_thousand_failures_make_two_short_mails(smtp):
    outbox = mailing(smtp)
    outbox.send(failure())
    wait_for(lambda: smtp.mails)
    starved = Outcome(Cause.OUT_OF_MEMORY)
    for n in range(9_000):
        outbox.send(failure(job=f"align[n={n}]", output="noise " * 500))
    for n in range(999):
        outbox.send(failure(rule="sort", outcome=starved if n else None))
    assert outbox.finish(event("run_failed", counts={"done": 5, "failed": 10_000})) == []
    _, digest = smtp.mails
    assert digest["Subject"] == "[genome] run 1 failed: 5 done, 10,000 failed"
    body = digest.get_content()
    assert "9,000  align failed (exit code 3)" in body
    assert "998  sort failed (out of memory)" in body
    assert "align[n=0] failed" in body
    assert "9,995 more" in body
    assert len(body) < 5_000


def test_a_digest_is_bounded_and_puts_trouble_first(smtp):
    done = [event("done", rule=f"rule{n // 2}") for n in range(2000)]
    mailing(smtp, when="each").finish(*done, failure(output="line\n" * 10_000))
    [mail] = smtp.mails
    body = mail.get_content()
    assert mail["Subject"] == "[genome] jobs: 2,000 done, 1 failed"
    assert body.index("align failed") < body.index("rule0 done")
    assert "1,978  with other rules or causes" in body
    assert "last output" in body
    assert len(body) < 5_000


def test_only_the_first_failure_of_a_run_skips_the_interval(smtp):
    outbox = mailing(smtp, when="each", interval="1d")
    for each in event("done"), failure():
        outbox.send(each)
        wait_for(lambda: not outbox.owed())
    outbox.send(failure())
    outbox.send(failure())
    outbox.send(failure(run=2))
    wait_for(lambda: not outbox.owed())
    assert len(smtp.mails) == 3
    assert outbox.finish() == []


def test_a_digest_goes_when_the_interval_is_over(smtp):
    outbox = mailing(smtp, interval="200ms")
    for _ in range(2):
        outbox.send(failure(), failure())
        wait_for(lambda: not outbox.owed())
    assert [mail["Subject"] for mail in smtp.mails] == ["[genome] jobs: 2 failed"] * 2
    assert outbox.finish() == []


@pytest.fixture
def authority(tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    monkeypatch.setenv("JOBYARD_SMTP_PASSWORD", PASSWORD)
    return tmp_path / "authority.pem"


def test_starttls_and_a_password(authority):
    with MailServer(server_certificate(authority), PASSWORD) as server:
        assert mailing(server, smtp_user="lab@example.org").finish(failure()) == []
    assert server.logins == [("lab@example.org", PASSWORD)]
    assert [mail["From"] for mail in server.mails] == ["Jobyard <lab@example.org>"]


def test_a_wrong_password_is_reported_and_not_shown(authority):
    with MailServer(server_certificate(authority), "another") as server:
        outbox = mailing(server, smtp_user="lab")
        assert len(outbox.finish(failure())) == 1
    problems = " ".join(outbox.notifier.problems())
    assert "login refused" in problems
    assert PASSWORD not in problems


@pytest.mark.parametrize("fault", ["no STARTTLS", "unknown authority", "another name"])
def test_the_password_goes_only_to_a_verified_server(authority, fault):
    tls = server_certificate(authority, "mail.example.org")
    if fault == "unknown authority":
        tls = server_certificate(authority.with_name("other.pem"))
    with MailServer(None if fault == "no STARTTLS" else tls, PASSWORD) as server:
        outbox = mailing(server, smtp_user="lab")
        assert len(outbox.finish(failure())) == 1
    assert server.logins == server.mails == []
    complaint = "STARTTLS" if fault == "no STARTTLS" else "certificate verify failed"
    assert complaint in outbox.notifier.problems()[0]
