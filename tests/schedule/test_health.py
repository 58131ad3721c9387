"""Who is blamed for a failure: the node, or the job."""

from jobyard.model.standing import LIFETIME, TEST, Fact, NodeFinding, Standing
from jobyard.schedule.health import BadNodes, NodeHealth

NODES = "a", "b", "c"
PAUSE = 600


def fail(health, job, node, now=1.0, kind="work"):
    return health.failed(job, kind, node, "exit code 1", now)


def succeed(health, job, node, now=2.0, kind="work"):
    health.succeeded(job, kind, node, now - 0.1, now)


def with_bad_node(kinds=("work",) * 3):
    health = NodeHealth(PAUSE)
    for job, kind in enumerate(kinds):
        fail(health, str(job), "a", kind=kind)
    for job, kind in enumerate(kinds):
        succeed(health, str(job), "b", kind=kind)
    return health


def test_a_node_that_fails_everything_is_avoided_at_three_and_blamed_on_proof():
    health = NodeHealth(PAUSE)
    for job in "01234":
        assert health.bad_nodes(1).all == (("a",) if job > "2" else ())
        assert not fail(health, job, "a")
    assert not health.learned
    for job in "012":
        assert health.standing("a") is Standing.GOOD
        succeed(health, job, "b")
    assert health.bad_nodes(2) == BadNodes(suspect=("a",))
    assert [fact.job for fact in health.histories["a"].evidence] == ["0", "1", "2"]
    assert health.refunds == [("3", "a"), ("4", "a")]
    assert fail(health, "5", "a", 3)
    assert not fail(health, "5", "a", 4), "where it is the only node, a bad job must still end"


def test_jobs_that_fail_everywhere_blame_no_node():
    health = NodeHealth(PAUSE)
    for node in NODES:
        for job in "0123":
            assert not fail(health, job, node)
    assert health.bad_nodes(2).all == () and not health.learned and not health.refunds


def test_a_rule_that_fails_everywhere_does_not_empty_the_pool():
    health = NodeHealth(PAUSE)
    for job in range(9):
        fail(health, str(job), NODES[job % 3])
    assert health.bad_nodes(2).avoided_by_job(NODES) == ()
    assert health.bad_nodes(2 + PAUSE).all == ()


def test_flaky_jobs_do_not_add_up_against_a_node_that_also_succeeds():
    health = NodeHealth(PAUSE)
    for n in range(0, 100, 4):
        kind = f"rule{n}" if n % 8 else "work"
        fail(health, f"flaky{n}", "a", n + 1, kind)
        order = [(f"flaky{n}", "b", kind), (f"steady{n}", "a", "work")][:: 1 if n % 3 else -1]
        for later, (job, node, its_kind) in enumerate(order, 2):
            succeed(health, job, node, n + later, its_kind)
        assert health.standing("a") is Standing.GOOD


def test_probes_back_off_and_only_the_kind_that_failed_readmits():
    health = with_bad_node()
    assert [health.due_for_probe(t) for t in (PAUSE, PAUSE + 2)] == [[], ["a"]]
    assert fail(health, "probe", "a", 1000)
    assert [health.due_for_probe(1000 + n * PAUSE) for n in (1.9, 2)] == [[], ["a"]]
    succeed(health, "other", "a", 3000, kind="other")
    health.succeeded("began long ago", "work", "a", 0, 3000)
    assert health.standing("a") is Standing.SUSPECT
    succeed(health, "probe", "a", 3001)
    assert health.standing("a") is Standing.GOOD

    later = NodeHealth(PAUSE)
    later.know(health.learned[:-1], 3002)
    assert later.standing("a") is Standing.SUSPECT
    later.know(health.learned, 3002)
    assert not later.histories


def test_any_job_readmits_a_node_that_failed_all_kinds_but_not_one_that_failed_a_test():
    health = with_bad_node(("x", "y", "z"))
    health.know([Fact("c", NodeFinding.FAILED_PROBE, 1, f"{TEST}gpu")], 2)
    assert health.bad_nodes(2).suspect == ("c", "a")
    for node in "ac":
        succeed(health, "new", node, 3, kind="new")
    assert health.bad_nodes(3).suspect == ("c",)


def test_evidence_ages_out_and_decisions_stand():
    facts = with_bad_node().learned
    health = NodeHealth(PAUSE)
    decisions = Fact("a", NodeFinding.ADMITTED, 0), Fact("c", NodeFinding.EXCLUDED, 0)
    health.know([*decisions, *facts, Fact("c", NodeFinding.PASSED, 5, "work")], 10)
    assert health.bad_nodes(10) == BadNodes(excluded=("c",))
    health.know([decisions[1], *facts], LIFETIME + 10)
    assert health.bad_nodes(LIFETIME + 10) == BadNodes(excluded=("c",))


def test_enough_nodes_are_spared_and_never_one_that_a_person_excluded():
    bad_nodes = BadNodes(("a",), ("b",), ("c",))
    assert bad_nodes.avoided_by_job("abcde", own=("d", "e")) == ("a", "b", "d", "e")
    assert bad_nodes.avoided_by_job("abcd", needed=2) == ("a", "b")
    assert bad_nodes.avoided_by_job("ab") == ("a", "c")
    assert bad_nodes.avoided_by_job("a") == ("a", "b", "c")
