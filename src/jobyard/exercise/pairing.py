"""Find out which node is to blame when a test on several nodes fails.

A node that has been part of a pass is good. One that has failed with only good partners is bad.
The others of a failure are tried again, away from each other, until each is one or the other.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Final

from msgspec import structs

from jobyard.exercise.records import Sample, Status, Target
from jobyard.model.errors import abridge

MOST_ROUNDS: Final = 6
_MOST_BLIND: Final = 4  # tries in a round while nothing has passed, as the test may be broken
_MOST_BLIND_ROUNDS: Final = 3
_FAILED: Final = (Status.FAIL, Status.TIMEOUT)

Trial = tuple[Target, Sample]


class Pairings:
    """What the samples of one test on several nodes prove so far."""

    def __init__(self, trials: Sequence[Trial], taken: Iterable[Target] = ()) -> None:
        """`taken` are other targets, whose numbers new ones may not have."""
        self._trials = trials
        self._failures = [one for one in trials if one[1].status in _FAILED and one[1].partners]
        passes = (sample for _, sample in trials if sample.status is Status.PASS)
        self._good = {node for sample in passes for node in _nodes(sample)}
        self._bad: dict[str, Trial] = {}  # each with the failure that proves it
        for trial in self._failures:
            if len(unproven := _nodes(trial[1]) - self._good) == 1:
                self._bad.setdefault(unproven.pop(), trial)
        self._numbers = Counter[str]()  # the next free one of each resource
        for target in *taken, *(target for target, _ in trials):
            self._numbers[target.resource] = max(self._numbers[target.resource], target.number + 1)

    def next_targets(self, rounds: int) -> list[Target]:
        """The nodes to try again after so many rounds, each with the partners to keep it from."""
        if rounds >= (MOST_ROUNDS if self._good else _MOST_BLIND_ROUNDS):
            return []
        blamed = Counter(node for _, one in self._failures for node in sorted(_nodes(one)))
        doubtful = [node for node, _ in blamed.most_common() if node not in self._good]
        tried = {(target.node, frozenset(target.avoid)) for target, _ in self._trials}
        unsettled = self._unsettled()
        found = []
        for node in reversed(doubtful):  # those that have failed least come first
            others = [one for one in doubtful if one != node]
            if target := unsettled.get(node):
                # With no good node to turn to, excluding all could leave too few.
                avoid = others if self._good else others[:rounds]
                if (node, frozenset(avoid)) not in tried:
                    found.append(
                        structs.replace(self._new(target, node), avoid=tuple(sorted(avoid)))
                    )
        return found if self._good else found[:_MOST_BLIND]

    def samples(self) -> Iterator[Trial]:
        """One sample for each node that was tried or found to be bad."""
        by_node: dict[tuple[str, str], list[Trial]] = {}
        for target, sample in self._trials:
            by_node.setdefault((target.resource, target.node), []).append((target, sample))
        for trials in by_node.values():
            yield trials[0][0], self._conclusion([sample for _, sample in trials])
        for node in self._bad.keys() - {node for _, node in by_node}:
            target = self._new(self._bad[node][0], node)
            yield target, self._proof_against(node, target.number)

    def _unsettled(self) -> dict[str, Target]:
        """The nodes of which nothing is proven, each with a target whose place it shares."""
        found = {}
        for target, sample in self._failures:
            is_explained = not self._bad.keys().isdisjoint(sample.partners)
            for node in () if is_explained or sample.node in self._bad else sample.partners:
                found[node] = target
        own = {target.node: target for target, _ in self._trials}
        found |= {target.node: target for target, _ in self._failures}
        return {
            node: own.get(node, target)
            for node, target in found.items()
            if node not in self._good and node not in self._bad
        }

    def _new(self, like: Target, node: str) -> Target:
        self._numbers[like.resource] += 1
        return structs.replace(like, number=self._numbers[like.resource] - 1, node=node)

    def _conclusion(self, samples: list[Sample]) -> Sample:
        node, failed = samples[0].node, [one for one in samples if one.status in _FAILED]
        if node in self._bad:
            return self._proof_against(node, samples[0].number)
        if unexplained := [one for one in failed if one.partners and _nodes(one) <= self._good]:
            return _undecided(unexplained[-1], "though each has passed with others")
        if passed := [one for one in samples if one.status is Status.PASS]:
            return passed[-1]
        if failed and node in self._good:
            return Sample(samples[0].number, node, Status.PASS, "it passed as another's partner")
        return _undecided(failed[-1], "and any may be at fault") if failed else samples[0]

    def _proof_against(self, node: str, number: int) -> Sample:
        sample = self._bad[node][1]
        partners = sorted(_nodes(sample) - {node})
        reason = f"{sample.reason} (with {abridge(partners)}, which passed without it)"
        return structs.replace(sample, number=number, node=node, reason=reason, partners=partners)


def _nodes(sample: Sample) -> set[str]:
    return {sample.node, *sample.partners}


def _undecided(sample: Sample, why: str) -> Sample:
    reason = f"{sample.reason} (with {abridge(sample.partners) or 'other nodes'}, {why})"
    return structs.replace(sample, reason=reason, undecided=True)
