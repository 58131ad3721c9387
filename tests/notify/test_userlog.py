import os
from pathlib import Path

import pytest
from support.notices import NOON, Outbox, event, failure

from jobyard.model.outcome import Cause, Outcome

os.environ.setdefault("CONDOR_CONFIG", os.devnull)
htcondor = pytest.importorskip("htcondor2")


def logged(*events):
    """All that HTCondor reads in the log, after these events are added."""
    assert Outbox(user_log="jobs.log").finish(*events) == []
    with htcondor.JobEventLog(os.path.abspath("jobs.log")) as log:
        return list(log.events(stop_after=0))


def types(entries):
    return [entry.type.name for entry in entries]


def test_the_life_of_a_job():
    used = Outcome(Cause.SUCCESS, exit_code=0, user_cpu=90061, system_cpu=2)
    job = {"serial": 1_234_567}
    entries = logged(
        event("run_started"),
        event("submitted", **job),
        event("held", reason="wait for me", by_user=True, **job),
        event("released", reason="go on", by_user=True, **job),
        event("started", node="n07", **job),
        event("done", outcome=used, **job),
        event("run_succeeded"),
    )
    assert types(entries) == ["SUBMIT", "JOB_HELD", "JOB_RELEASED", "EXECUTE", "JOB_TERMINATED"]
    assert {(e.cluster, e.proc, e.timestamp) for e in entries} == {(1_234_567, 0, NOON)}
    submit, held, released, execute, ended = entries
    assert submit["LogNotes"] == "align[n=1]"
    assert (held["HoldReason"], held["HoldReasonCode"]) == ("wait for me", 1)
    assert released["Reason"] == "go on"
    assert execute["SlotName"] == "n07"
    assert (ended["TerminatedNormally"], ended["ReturnValue"]) == (True, 0)
    assert ended["RunRemoteUsage"] == "Usr 1 01:01:01, Sys 0 00:00:02"


@pytest.mark.parametrize("kind", ["done", "failed"])
def test_an_exit_code_is_kept(kind):
    [entry] = logged(event(kind, outcome=Outcome(Cause.EXIT_CODE, exit_code=3)))
    assert (entry["TerminatedNormally"], entry["ReturnValue"]) == (True, 3)


@pytest.mark.parametrize("core", [None, "/scratch/my run/core.77"])
def test_a_signal(core):
    [entry] = logged(failure(outcome=Outcome(Cause.SIGNAL, signal=11, core_file=core)))
    assert (entry["TerminatedNormally"], entry["TerminatedBySignal"]) == (False, 11)
    assert entry.get("CoreFile") == core
    assert "ReturnValue" not in entry


@pytest.mark.parametrize(
    ("outcome", "reason"),
    [
        (Outcome(Cause.MISSING_OUTPUT, exit_code=0, detail="a.bam"), "missing output: a.bam"),
        (Outcome(Cause.NODE_LOST), "node lost"),
        (None, "failed"),
    ],
)
def test_a_failure_with_no_bad_status_is_an_abort(outcome, reason):
    [entry] = logged(failure(outcome=outcome))
    assert (entry.type.name, entry["Reason"]) == ("JOB_ABORTED", reason)


def test_removal():
    [entry] = logged(event("removed", reason="wrong input", by_user=True))
    assert (entry.type.name, entry["Reason"]) == ("JOB_ABORTED", "wrong input")


def test_requeues():
    exited, killed, preempted, bare = entries = logged(
        event("requeued", outcome=Outcome(Cause.EXIT_CODE, exit_code=3), reason="retry 1 of 2"),
        event("requeued", outcome=Outcome(Cause.SIGNAL, signal=6, core_file="/tmp/core")),
        event("requeued", outcome=Outcome(Cause.PREEMPTED, signal=15)),
        event("requeued"),
    )
    assert set(types(entries)) == {"JOB_EVICTED"}
    assert [entry["TerminatedAndRequeued"] for entry in entries] == [True, True, False, False]
    assert (exited["ReturnValue"], exited["Reason"]) == (3, "retry 1 of 2")
    assert (killed["TerminatedBySignal"], killed["CoreFile"]) == (6, "/tmp/core")
    assert "ReturnValue" not in preempted
    assert "ReturnValue" not in bare


def test_hold_codes():
    codes = {"exit_code": 3, "missing_output": 12, "missed_start": 20}
    codes |= {"out_of_memory": 34, "out_of_time": 47}
    entries = logged(*(event("held", outcome=Outcome(Cause(c))) for c in codes), event("held"))
    assert [entry["HoldReasonCode"] for entry in entries] == [*codes.values(), 3]


def test_no_text_breaks_the_framing():
    texts = ["...", "a\n...\n005 (009.000.000) b", "\r...\r", "\0", " ", "é\udcff", "y" * 20_000]
    texts += ["x" * length + "..." for length in range(490, 515)]  # split by a 512-byte read
    kinds = ["submitted", "started", "requeued", "held", "released", "failed", "removed"]
    outcomes = [Outcome(Cause.NODE_LOST), Outcome(Cause.SIGNAL, signal=6)]
    events = []
    for text in texts:
        for outcome in outcomes:
            outcome = Outcome(outcome.cause, signal=outcome.signal, core_file=text)
            fields = {"job": text, "node": text, "reason": text, "outcome": outcome}
            events += [event(k, serial=len(events) + n, **fields) for n, k in enumerate(kinds, 1)]
    assert [entry.cluster for entry in logged(*events)] == [each.serial for each in events]


@pytest.mark.parametrize("earlier", [0, 1])
def test_an_event_torn_at_any_byte_is_replaced(earlier):
    path, last = Path("jobs.log"), event("removed", reason="...")
    logged(*[event("submitted")] * earlier)
    start = path.stat().st_size
    logged(last)
    whole = path.read_bytes()
    for size in range(start, len(whole)):
        path.write_bytes(whole[:size])
        assert types(logged(last)) == ["SUBMIT"] * earlier + ["JOB_ABORTED"]
        assert path.read_bytes() == whole
