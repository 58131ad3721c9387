"""The ledger and the revocation rule, with no files but the ledger's own."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from jobyard.model.buffer import Persistent, parse_amount
from jobyard.model.errors import JobyardError
from jobyard.model.pool import Pool
from jobyard.model.pool_ledger import BufferPhase, Entry, Ledger, Owner, SpaceAnswer
from jobyard.pools.ledger_file import LedgerFile
from jobyard.schedule.admission import admit

POOL = Pool(name="p", path="", capacity=100, granularity=5, user_limits={"b": 60})
NEXT = {BufferPhase.STAGING_IN: BufferPhase.STAGED_IN, BufferPhase.STAGED_IN: BufferPhase.RUNNING}


def request(key, size, expected=0.0, user="a", **fields):
    size = POOL.rounded(size)
    return Entry(key, size, Owner(user), job=key, expected=expected, turn=expected, **fields)


def ask(ledger, entry, pool=POOL, now=0.0):
    return admit(ledger, pool, entry, pool.capacity, now, lambda _: False)


def held(ledger, user=None):
    return sum(one.size for one in ledger.holders() if user in (None, one.owner.user))


def ask_and_check(ledger, entry):
    before = {key: structs.replace(one) for key, one in ledger.entries.items()}
    answer = ask(ledger, entry)
    assert held(ledger) <= 100 and held(ledger, "b") <= 60
    revoked = [
        old
        for key, old in before.items()
        if old.state is not BufferPhase.TEARDOWN
        and key in ledger.entries
        and ledger.entries[key].state is BufferPhase.TEARDOWN
    ]
    if revoked:
        assert answer.reply is SpaceAnswer.SPACE
        assert all(one.state is BufferPhase.STAGED_IN and not one.name for one in revoked)
        earliest = min(revoked, key=lambda one: (one.expected, one.key))
        assert earliest.expected > entry.expected
        spared = [
            one for one in ledger.holders() if one.state is BufferPhase.STAGED_IN and not one.name
        ]
        assert all(one.expected <= earliest.expected for one in spared)
        leaving = sum(one.size for one in ledger.holders() if one.state is BufferPhase.TEARDOWN)
        assert leaving - earliest.size < answer.short <= leaving  # enough, and no more
        assert held(ledger) - leaving + ledger.need(POOL, entry) <= 100
    again = {key: structs.replace(one) for key, one in ledger.entries.items()}
    assert ask(ledger, entry).reply is answer.reply and ledger.entries == again
    return answer


def advance(ledger, entry):
    if entry.state in NEXT:
        for made in ledger.holders():
            if made.work == entry.key:
                made.state = BufferPhase.STAGED_IN
        entry.state = NEXT[entry.state]
    else:
        ledger.release(entry.key, 0.0)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(st.integers(1, 110), st.integers(0, 50), st.sampled_from("ab"), st.booleans()),
        max_size=12,
    ),
    st.lists(st.integers(0, 100), max_size=60),
)
def test_no_order_of_events_overbooks_revokes_wrongly_or_deadlocks(wanted, moves):
    ledger, genome = Ledger(), (Persistent("genome", 8, shared=True),)
    waiting = [
        request(str(n), size, when, user, creates=genome * makes, uses=("genome",) * makes)
        for n, (size, when, user, makes) in enumerate(wanted)
    ]

    def offer(entry):
        answer = ask_and_check(ledger, entry)
        if answer.reply is SpaceAnswer.START or answer.final:
            waiting.remove(entry)
        return answer

    def jobs():
        return [one for one in ledger.holders() if not one.name]

    for move in moves:
        if move % 2 and waiting:
            offer(waiting[move % len(waiting)])
        elif jobs():
            entry = jobs()[move % len(jobs())]
            if entry.state is not BufferPhase.STAGED_IN or move % 3 == 0:
                advance(ledger, entry)
    for _ in range(len(waiting) + 1):
        while jobs():
            advance(ledger, jobs()[0])
        for entry in list(waiting):
            offer(entry)
    for entry in waiting:  # only the persistent buffer can be in the way now
        assert ask(ledger, entry).stuck and entry.size > (50 if entry.owner.user == "b" else 90)
    assert held(ledger) in (0, 10)


def test_a_large_request_keeps_its_turn_unless_its_run_falls_silent():
    ledger = Ledger()
    assert ask(ledger, request("first", 30)).reply is SpaceAnswer.START
    assert str(ask(ledger, request("large", 86, 1))) == (
        "not enough space now: it needs 90B, and p has 70B free"
    )
    assert "it comes after large" in str(ask(ledger, request("small", 5, 2)))
    assert ask(ledger, request("small", 5, 2), now=61).reply is SpaceAnswer.START


def test_limits_lists_and_accounts():
    ledger = Ledger()
    ask(ledger, request("one", 50, user="b"), now=1800)
    answer = ask(ledger, request("two", 20, user="b"), now=1800)
    assert str(answer) == "exceeds a limit: it needs 20B, and user b has 50B of 60B in p"
    assert ask(ledger, request("other", 50, 1), now=1800).reply is SpaceAnswer.START
    ledger.release("one", 3600)
    assert ledger.byte_hours(5400) == {Owner("b"): 25, Owner("a"): 50}
    charged = Entry("x", 20, Owner("a", "lab"))
    for pool, words in {
        "account_limit": (10, "the account lab may have 10B"),
        "deny_users": (("a",), "a may not use"),
        "allow_users": (("b",), "a may not use"),
    }.items():
        answer = ask(Ledger(), charged, structs.replace(POOL, **{pool: words[0]}))
        assert answer.final and words[1] in str(answer)
    ask(ledger, request("maker", 0, user="b", creates=(Persistent("mine", 5),)))
    assert "belongs to b" in str(ask(ledger, request("reader", 0, uses=("mine",))))
    assert parse_amount("1.5G") == (3 << 29, 0) and parse_amount("2gb / Node") == (0, 2 * 10**9)


def test_racing_writers_lose_nothing_and_a_torn_version_is_passed_over(tmp_path):
    file = LedgerFile(str(tmp_path))

    def add(key):
        file.update(lambda ledger: ledger.entries.setdefault(key, request(key, 1)))

    def overtaken(ledger):
        """Its next number is taken and pruned again before it writes."""
        for key in "abcd" if "a" not in ledger.entries else "":
            add(key)
        ledger.entries["slow"] = request("slow", 1)

    add("first")
    file.update(overtaken)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(add, map(str, range(80))))
    assert len(file.read().entries) == 86
    add("last")
    versions = sorted(map(int, os.listdir(file.folder)))
    assert len(versions) == 2
    newest = tmp_path / ".jobyard-ledger" / str(versions[-1])
    newest.write_bytes(b"\0" * 50)
    assert len(file.read().entries) == 86
    newest.write_text('{"format": 2}')
    with pytest.raises(JobyardError, match="newer Jobyard"):
        file.read()


def test_the_results_of_a_run_that_has_gone_are_named_and_stop_only_what_they_must():
    ledger = Ledger()
    ask(ledger, request("left", 60, folder="/old"))
    ledger.entries["left"].state = BufferPhase.RUNNING
    answer = ask(ledger, large := request("large", 50, 1))
    assert not answer.stuck and "jobs in /old use the pool too" in answer.detail
    small = admit(ledger, POOL, request("small", 10, 2), 100, 0.0, lambda one: one.key == "left")
    answer = admit(ledger, POOL, large, 100, 0.0, lambda one: one.key == "left")
    assert small.reply is SpaceAnswer.START
    assert answer.stuck and "left (its run has gone; `jobyard run` in /old" in answer.detail
