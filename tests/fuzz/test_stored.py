"""What Jobyard writes for itself, after a crash, a bad disk or an editor has been at it."""

import io
import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support.fuzzing import answered_or_refused, bounded, damaged_json, fuzz, spoiled

from jobyard.channel import connection, protocol
from jobyard.exercise import folders, history, records
from jobyard.model import messages
from jobyard.model.order import Executable, Order
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.pool_ledger import BufferPhase, Entry, Ledger, Owner
from jobyard.model.resources import Resources
from jobyard.model.standing import Fact, NodeFinding
from jobyard.pools.ledger_file import LedgerFile
from jobyard.sites.node_standing import due_for_test, standings
from jobyard.store.node_facts import NodeFacts
from jobyard.system.mailbox import Reader, cksum, frame

ORDER = Order(
    1, "é[a=1]", "é", 1, Executable("echo '\n'", argument=b"\0"), Resources(2), outputs=("a",)
)
MESSAGES = [
    messages.Header(1),
    messages.WorkerSettings(cores=2),
    messages.Orders([ORDER]),
    messages.Stop([1]),
    messages.Started(1, 5.0, kept=(("a", "b"),)),
    messages.Receipt(1, Outcome(Cause.EXIT_CODE, 1), (), messages.LogSpan("0.log", 0, 5)),
    messages.Left(),
]
ANY_MESSAGE = messages.Instruction | messages.Entry
FRAMES = [
    protocol.Hello("1.1", "a/0"),
    protocol.LineChunk(b"a\n", more=True),
    protocol.FileRequest(1, ["é"]),
    protocol.TreeFile(b"a", 0o644, 5, 10**18),
    protocol.End(),
]
LEDGER = Ledger(
    entries={"k": Entry("k", 5, Owner("u"), BufferPhase.RUNNING, uses=("g",))},
    spent=[(Owner("u"), 2.0)],
)
FACTS = [
    Fact("n1", finding, 4e9, "rule", "job") for finding in (*[NodeFinding.FAILED] * 3, *NodeFinding)
]
SAMPLE = records.Sample(0, "n1", records.Status.PASS, seconds=1.0)
RESULT = records.SweepResult("s", "local", 1.0, 2.0, [records.Cell.of("n1", "cpu", [SAMPLE])], [])
DEEP = '{"format": 1, "unknown": ' + "[" * 100_000
EDITS = st.lists(
    st.tuples(st.integers(0, 999), st.integers(0, 9), st.binary(max_size=4)), max_size=3
)


def plain(value):
    return json.loads(msgspec.json.encode(value))


def save(path, text):
    """In Latin-1, so that some of it is not UTF-8."""
    path.write_text(text, encoding="latin-1", errors="replace")


def in_pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@fuzz(200)
@given(st.lists(st.tuples(st.sampled_from(MESSAGES), EDITS), max_size=5), st.integers(40, 400))
def test_a_mailbox_gives_each_whole_line_and_invents_none(lines, size):
    data, whole = b"", []
    for message, edits in lines:
        line = frame(message)[:-1]
        for place, length, new in edits:
            place %= len(line) + 1
            line = line[:place] + new + line[place + length :]
        data += line + b"\n"
        parts = (part.rpartition(b"\0")[2] + b"\n" for part in line.split(b"\n"))
        whole += (message for part in parts if part == frame(message))
    reader, read = Reader("journal", ANY_MESSAGE), []
    with open("journal", "wb", buffering=0) as file, bounded():
        for piece in in_pieces(data, size):
            file.write(piece)
            os.utime("journal", (0, 0))  # or zeros would be waited for
            read += reader.read()
    assert read == whole and reader.offset == len(data)


@fuzz(200)
@given(st.one_of([damaged_json(plain(message)) for message in MESSAGES]))
@example(DEEP)
def test_nonsense_with_a_right_checksum_costs_only_its_line(text):
    body = text.replace("\n", " ").encode()
    Path("journal").write_bytes(b"%d %s\n" % (cksum(body), body) + frame(messages.Close()))
    with answered_or_refused():
        *first, last = (reader := Reader("journal", ANY_MESSAGE)).read()
        assert last == messages.Close() and len(first) + len(reader.damage) == 1


def frames_in(pieces):
    pieces, found = list(map(io.BytesIO, pieces)), []

    def recv(size):
        return next(filter(None, (piece.read(size) for piece in pieces)), b"")

    end = connection.SocketConnection(SimpleNamespace(recv=recv))
    with bounded(), pytest.raises((protocol.ConnectionLost, protocol.ProtocolError)):
        while True:
            found.append(end.receive())
    return found


@fuzz(200)
@given(st.lists(st.sampled_from(FRAMES), max_size=4), st.integers(1, 50), EDITS)
def test_frames_arrive_however_they_are_cut_until_the_first_bad_one(frames, size, edits):
    good, bad = b"".join(map(connection.pack, frames)), b"".join(map(connection.pack, FRAMES))
    assert frames_in(in_pieces(good, size)) == frames
    for place, length, new in edits:
        bad = bad[: place % len(bad)] + new + bad[place % len(bad) + length :]
    assert frames_in(in_pieces(good + bad, size))[: len(frames)] == frames


@fuzz(200)
@given(damaged_json(plain(LEDGER)))
@example(DEEP)
def test_a_damaged_ledger_gives_way_to_the_one_before(text):
    file = LedgerFile("pool")
    os.makedirs(file.folder, exist_ok=True)
    Path(file.folder, "1").write_bytes(msgspec.json.encode(LEDGER))
    save(Path(file.folder, "2"), text)
    with answered_or_refused():
        ledger = file.read()
        assert ledger == LEDGER or set(ledger.entries) == set(json.loads(text).get("entries", ()))


@fuzz(200)
@given(damaged_json({"format": 1, "facts": plain(FACTS[:5])}))
@example(DEEP)
@example('{"facts": [{"node": "é"}]}')
def test_a_damaged_page_of_facts_does_not_hide_a_decision(text):
    if not os.path.exists((facts := NodeFacts("site")).folder):
        facts.add([Fact("kept", NodeFinding.EXCLUDED, time.time())])
    save(Path(facts.folder, "0.json"), text)
    with answered_or_refused():
        assert {one.node: one.standing for one in standings()}["kept"] == "excluded"
        assert "kept" not in due_for_test("site", 600)


@fuzz(150)
@given(damaged_json(plain(RESULT)))
@example(DEEP)
def test_a_damaged_result_does_not_hide_the_sweeps_before_it(text):
    for name, result in ("2030-01-01_00-00", json.dumps(plain(RESULT))), ("2030-01-01_00-01", text):
        os.makedirs(f"working/{name}", exist_ok=True)
        save(Path("working", name, records.RESULT), result)
    with answered_or_refused():
        assert history.latest_report(site="local") and history.last_tested("working", "local")


@fuzz(100)
@given(spoiled(["2030-01-01_00-00", "2030-01-01_00-00_2"]))
def test_a_flush_deletes_no_folder_that_is_not_a_sweep(name):
    os.makedirs(folder := "working/" + name.replace("\0", "")[:40].replace(".", "_"), exist_ok=True)
    with bounded():
        assert folders.flush("working", None) == ([], [])
    os.rmdir(folder)
