import json
import shutil
from pathlib import Path

import pytest
from support.notices import NOON, Outbox, event, failure
from support.servers import wait_for

from jobyard.model.outcome import Cause, Outcome


def records(path="events.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_records_are_flat_and_versioned():
    outcome = Outcome(Cause.SUCCESS, exit_code=0, wall=2.5, peak_memory=1024)
    done = event("done", id="a", attempt=2, node="n1", outcome=outcome)
    ended = event("run_succeeded", id="b", counts={"done": 1, "failed": 0})
    assert Outbox(events="events.jsonl").finish(done, ended) == []
    common = {"version": 1, "time": NOON, "run": 1}
    assert records() == [
        common
        | {"id": "a", "kind": "done", "job": "align[n=1]", "rule": "align", "serial": 1}
        | {"attempt": 2, "node": "n1", "cause": "success", "exit_code": 0, "wall": 2.5}
        | {"user_cpu": 0, "system_cpu": 0, "suspended": 0, "peak_memory": 1024},
        common | {"id": "b", "kind": "run_succeeded", "jobs_done": 1, "jobs_failed": 0},
    ]


def test_any_text_stays_on_its_line():
    text = "a\nb\r\u2028\0é\udcff"
    Outbox(events="events.jsonl").finish(failure(output=text))
    assert [record["output"] for record in records()] == [text]


def test_order_holds_across_many_posts():
    outbox = Outbox(events="events.jsonl")
    events = [failure(run=n // 50) for n in range(2000)]
    for each in events:
        outbox.send(each)
    assert outbox.finish() == []
    assert [record["id"] for record in records()] == [each.id for each in events]


@pytest.mark.parametrize("kept", [1, 5, 40, 20_000, -1])
@pytest.mark.parametrize("zeros", [0, 100])
def test_a_torn_line_is_replaced(kept, zeros):
    first, second = event("started"), failure(output="x" * 30_000)
    Outbox(events="events.jsonl").finish(first, second)
    path = Path("events.jsonl")
    whole = path.read_bytes()
    one, two = whole.splitlines(keepends=True)
    path.write_bytes(one + two[:kept] + bytes(zeros))
    assert Outbox(events="events.jsonl").finish(second) == []
    assert path.read_bytes() == whole


def test_a_file_that_is_no_longer_configured_gets_its_backlog():
    Path("logs").mkdir()
    left = Outbox(events="logs/a:b.jsonl").commit(failure(id="old"))
    shutil.rmtree("logs")
    later = Outbox()
    later.post(left)
    assert later.finish(failure(id="new")) == []
    assert [record["id"] for record in records("logs/a:b.jsonl")] == ["old"]


def test_writing_resumes_once_the_file_can_be_written():
    outbox, path = Outbox(events="events.jsonl"), Path("events.jsonl")
    path.unlink()
    path.mkdir()
    outbox.send(failure(id="a"))
    assert "not a regular file" in wait_for(outbox.notifier.problems)[0]
    assert len(outbox.owed()) == 1
    path.rmdir()
    assert outbox.finish(failure(id="b")) == []
    assert [record["id"] for record in records()] == ["a", "b"]
