"""Tests on several nodes, against a scheduler that gives the first partners that it may."""

from itertools import combinations

import pytest

from jobyard.exercise.pairing import Pairings
from jobyard.exercise.records import Sample, Status, Target


def sweep(nodes, sampled, size, fails):
    """Each reported node's sample, and how many jobs that took."""
    targets, trials, rounds = [Target("r", n, node) for n, node in enumerate(sampled)], [], 0
    while targets:
        for target in targets:
            partners = [n for n in nodes if n != target.node and n not in target.avoid][: size - 1]
            status = Status.FAIL if fails({target.node, *partners}) else Status.PASS
            if len(partners) < size - 1:
                status, partners = Status.UNREACHED, []
            trials.append((target, Sample(target.number, target.node, status, partners=partners)))
        targets = Pairings(trials).next_targets(rounds := rounds + 1)
    assert len({target.number for target, _ in trials}) == len(trials)
    return {sample.node: sample for _, sample in Pairings(trials).samples()}, len(trials)


def blamed(samples):
    return {n for n, one in samples.items() if one.status is Status.FAIL and not one.undecided}


@pytest.mark.parametrize(
    "nodes, size, broken", [("abc", 2, 1), ("abcdefgh", 2, 2), ("abcd", 3, 1), ("abcdefgh", 3, 1)]
)
def test_exactly_the_broken_nodes_are_blamed_wherever_they_are(nodes, size, broken):
    for bad in map(set, combinations(nodes, broken)):
        samples, _ = sweep(nodes, nodes, size, bad.intersection)
        assert blamed(samples) == bad
        assert all(samples[node].status is Status.PASS for node in set(nodes) - bad)


def test_a_partner_that_was_not_sampled_is_found_out():
    samples, _ = sweep("abcd", "d", 2, {"a"}.intersection)
    assert blamed(samples) == {"a"} and samples["d"].status is Status.PASS


def test_nobody_is_blamed_without_proof():
    samples, _ = sweep("ab", "ab", 2, {"a"}.intersection)
    assert not blamed(samples) and samples["b"].status is Status.FAIL
    nodes = [f"n{n}" for n in range(100)]
    samples, jobs = sweep(nodes, nodes, 2, lambda _: True)  # the test itself is broken
    assert not blamed(samples) and jobs < 110
