"""Search for an order of jobs, one at a time, that keeps few temporary bytes on the disk.

The best order is NP-hard to find. The search tries the same orders whatever the budget, so the
smallest peak that it reports is one that it finds again.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from heapq import heapify, heappop, heappush
from random import Random
from typing import Final, NamedTuple

_EFFORT: Final = 300_000  # jobs and edges visited while improving the best order
_MOST_TRIES: Final = 400
_AMPLE: Final = 4  # a budget of so many times the peak would gain little from a better order


class JobSequence(NamedTuple):
    peak: int
    order: list[int]
    peak_at: int  # the place in `order` at which the peak is first reached


class SequenceSearch:
    """Searches for a sequence, over jobs and files that are given as numbers.

    A job's parents have lower numbers than it has. A job adds `grows` bytes when it starts. A file
    goes when all that have it in `uses` are done.
    """

    def __init__(
        self,
        parents: Sequence[Sequence[int]],
        grows: Sequence[int],
        uses: Sequence[Sequence[int]],
        sizes: Sequence[int],
        present: int,
    ) -> None:
        self._parents, self._grows, self._uses = parents, grows, uses
        self._sizes, self._present = sizes, present
        self._jobs = range(len(parents))
        self._children: list[list[int]] = [[] for _ in parents]
        self._users = [0] * len(sizes)
        self._user_sums = [0] * len(sizes)  # so that the last user is known without a search
        for job in self._jobs:
            for parent in parents[job]:
                self._children[parent].append(job)
            for file in uses[job]:
                self._users[file] += 1
                self._user_sums[file] += job
        self._touched = [sum([sizes[file] for file in files]) for files in uses]
        self._floor = max(present, max(self._touched, default=0))  # no order does better

    def solve(self, earlier: Sequence[int], budget: int) -> JobSequence:
        """Find a sequence for the budget. `earlier` ranks the jobs as a former plan did."""
        best: JobSequence | None = None
        for keys in self._rankings(earlier):
            sequence = self._follow(keys)
            if best is None or sequence.peak < best.peak:
                best = sequence
            if best.peak <= max(budget // _AMPLE, self._floor):
                break
        assert best
        return self._improve(best, max(budget, self._floor))

    def solve_for_cores(self, earlier: Sequence[int], cores: int) -> JobSequence:
        """Find the sequence with the lowest peak on busy cores, for a run with no budget."""
        sequences = [self._follow(keys) for keys in self._rankings(earlier)]
        sequences.append(self._improve(min(sequences), self._floor))
        return min(sequences, key=lambda one: (self._peak_in_waves(one.order, cores), one.peak))

    def _peak_in_waves(self, order: list[int], cores: int) -> int:
        """Estimate the peak with all cores busy, as if all jobs took equally long."""
        places = {job: place for place, job in enumerate(order)}
        users, blockers = self._users.copy(), list(map(len, self._parents))
        ready = [place for place, job in enumerate(order) if not blockers[job]]
        live = peak = self._present
        while ready:
            wave = [order[heappop(ready)] for _ in range(min(cores, len(ready)))]
            live += sum([self._grows[job] for job in wave])
            peak = max(peak, live)
            for job in wave:
                for file in self._uses[job]:
                    users[file] -= 1
                    live -= 0 if users[file] else self._sizes[file]
                for child in self._children[job]:
                    blockers[child] -= 1
                    if not blockers[child]:
                        heappush(ready, places[child])
        return peak

    def _rankings(self, earlier: Sequence[int]) -> Iterator[Sequence[float]]:
        shares = [
            size / max(1, users) for size, users in zip(self._sizes, self._users, strict=True)
        ]
        yield self._depth_first(self._branch_keys())
        yield self._depth_first(self._jobs)
        yield [self._grows[j] - sum([shares[file] for file in self._uses[j]]) for j in self._jobs]
        yield [self._grows[job] - self._touched[job] for job in self._jobs]
        yield self._jobs
        if any(earlier):
            yield earlier

    def _branch_keys(self) -> list[float]:
        """Rank first the branches that need most room beyond what they leave: best on a tree."""
        keys: list[float] = []
        leaves: list[float] = []
        peaks: list[float] = []
        for job in self._jobs:
            held = peak = 0.0
            for parent in sorted(self._parents[job], key=keys.__getitem__):
                peak = max(peak, held + peaks[parent])
                held += leaves[parent]
            peaks.append(max(peak, held + self._grows[job]))
            leaves.append(self._grows[job] / max(1, len(self._children[job])))
            keys.append(leaves[job] - peaks[job])
        return keys

    def _depth_first(self, keys: Sequence[float]) -> list[int]:
        """Each job's place when one branch is finished before the next is opened."""
        places, opened, placed = [-1] * len(keys), [False] * len(keys), 0
        ends = [job for job in self._jobs if not self._children[job]]
        stack = sorted(ends, key=keys.__getitem__)[::-1]
        while stack:
            job = stack[-1]
            if not opened[job]:
                opened[job] = True
                stack += sorted(self._parents[job], key=keys.__getitem__)[::-1]
            elif places[stack.pop()] < 0:
                places[job], placed = placed, placed + 1
        return places

    def _follow(self, keys: Sequence[float]) -> JobSequence:
        """Take the ready job with the lowest key, but first any that frees as much as it adds."""
        grows, sizes, uses, children = self._grows, self._sizes, self._uses, self._children
        users, user_sums = self._users.copy(), self._user_sums.copy()
        blockers = list(map(len, self._parents))  # -1 once it is in the order
        frees = [0] * len(grows)
        for file, count in enumerate(users):
            if count == 1:
                frees[user_sums[file]] += sizes[file]
        ready = [(keys[job], job) for job in self._jobs if not blockers[job]]
        gainful = [(grows[job], key, job) for key, job in ready if frees[job] >= grows[job]]
        heapify(ready)
        heapify(gainful)
        live = peak = self._present
        order: list[int] = []
        peak_at = 0
        while ready:
            harmless = gainful and live + gainful[0][0] <= max(peak, self._floor)
            job = heappop(gainful)[2] if harmless else heappop(ready)[1]
            if blockers[job]:
                continue
            blockers[job] = -1
            live += grows[job]
            if live > peak:
                peak, peak_at = live, len(order)
            order.append(job)
            live -= frees[job]
            for file in uses[job]:
                users[file] -= 1
                user_sums[file] -= job
                if users[file] == 1:
                    last = user_sums[file]
                    frees[last] += sizes[file]
                    if not blockers[last] and frees[last] >= grows[last]:
                        heappush(gainful, (grows[last], keys[last], last))
            for child in children[job]:
                blockers[child] -= 1
                if not blockers[child]:
                    heappush(ready, (keys[child], child))
                    if frees[child] >= grows[child]:
                        heappush(gainful, (grows[child], keys[child], child))
        return JobSequence(peak, order, peak_at)

    def _improve(self, sequence: JobSequence, enough: int) -> JobSequence:
        """Move a job across the peak with all that it takes along, and keep what is no worse."""
        work = len(self._jobs) + sum(map(len, self._parents)) + sum(map(len, self._uses))
        random = Random(0)
        for _ in range(min(_MOST_TRIES, _EFFORT // max(1, work))):
            if sequence.peak <= enough:
                break
            keys = [0.0] * len(sequence.order)
            for place, job in enumerate(sequence.order):
                keys[job] = place
            job = random.choice(sequence.order)
            later = keys[job] <= sequence.peak_at
            goal = random.uniform(sequence.peak_at, len(keys) if later else -1)
            moving = [job]
            while moving:
                job = moving.pop()
                if (keys[job] < goal) == later and keys[job] != goal:
                    keys[job] = goal
                    moving += self._children[job] if later else self._parents[job]
            if (tried := self._follow(keys)).peak <= sequence.peak:
                sequence = tried
        return sequence
