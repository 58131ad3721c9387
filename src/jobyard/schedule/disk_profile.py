"""The bytes on the disk at each turn of a sequence of jobs."""

from __future__ import annotations


class DiskProfile:
    """A tree of the changes from turn to turn, in which each node knows its highest prefix."""

    def __init__(self, turns: int) -> None:
        self._first = 1 << turns.bit_length()
        self._sums, self._peaks = [0] * 2 * self._first, [0] * 2 * self._first
        self._changed: set[int] = set()

    def add(self, start: int, end: int, amount: int) -> None:
        """Add an amount to the turns from `start` up to `end`."""
        for node, change in (self._first + start, amount), (self._first + end, -amount):
            self._peaks[node] = self._sums[node] = self._sums[node] + change
            self._changed.add(node >> 1)

    def peak(self) -> int:
        sums, peaks, nodes = self._sums, self._peaks, self._changed
        while nodes and 0 not in nodes:
            for node in nodes:
                left = 2 * node
                sums[node] = sums[left] + sums[left + 1]
                early, late = peaks[left], sums[left] + peaks[left + 1]
                peaks[node] = early if early > late else late
            nodes = {node >> 1 for node in nodes}
        self._changed = set()
        return peaks[1]
