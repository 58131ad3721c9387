"""When and where attempts ran, in a bounded number of bars, and the chain that ended last."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from heapq import heappop, heappush
from typing import Final

from msgspec import Struct

from jobyard.model.records import State
from jobyard.web.snapshot import Snapshot

MOST_BARS: Final = 2500
MOST_NODES: Final = 40
_MOST_LANES: Final = 80  # over all nodes
_TICKS: Final = (0.01, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800)
_HOURLY_TICKS: Final = (1, 2, 3, 6, 12, 24, 48, 168, 720, 8760)


class Bar(Struct, gc=False):
    """An attempt, or several, on the timeline. Times are seconds from the timeline's start."""

    job: str
    rule: str
    start: float
    end: float
    wasted: bool = False  # it ended without finishing its job
    lane: int = 0
    attempts: int = 1  # more where several are too short to tell apart


class Track(Struct):
    name: str
    lanes: int
    bars: list[Bar]


class PathStep(Struct, gc=False):
    bar: Bar  # from the job's first start to its last end
    waited: float  # since the step before

    @property
    def seconds(self) -> float:
        return self.bar.end - self.bar.start


class Timeline:
    def __init__(self, snapshot: Snapshot) -> None:
        attempts = sorted(snapshot.latest, key=lambda one: one.started or 0)
        self.began = began = (attempts[0].started or 0) if attempts else 0
        self.runs = sorted({one.run for one in attempts if one.run})
        by_node = defaultdict(list)
        by_job: dict[str, Bar] = {}
        for one in attempts:
            start, end = (one.started or 0) - began, snapshot.end_of(one) - began
            wasted = one.cause is not None and one.state is not State.DONE
            by_node[one.node or "unknown"].append(Bar(one.job, one.rule, start, end, wasted))
            by_job.setdefault(one.job, Bar(one.job, one.rule, start, end)).end = end
        self.span = max([bar.end for bar in by_job.values()] + [0.01])
        self.path = _critical_path(snapshot, by_job)
        self.on_path = {step.bar.job for step in self.path}
        self.rules = list(dict.fromkeys([one.rule for one in attempts]))
        self.has_waste = any(bar.wasted for bars in by_node.values() for bar in bars)
        self.is_merged = len(attempts) > MOST_BARS
        self.tracks = self._tracks(_fold(by_node))
        self.critical = self._merged([step.bar for step in self.path], self.span / 500)

    @property
    def ticks(self) -> list[float]:
        steps = (*_TICKS, *(hours * 3600 for hours in _HOURLY_TICKS))
        step = next((step for step in steps if self.span / step <= 7), self.span)
        return [step * number for number in range(int(self.span * 0.96 / step) + 1)]

    def _tracks(self, by_node: dict[str, list[Bar]]) -> list[Track]:
        most = min(32, _MOST_LANES // max(1, len(by_node)))
        tracks = [Track(name, _assign_lanes(bars, most), bars) for name, bars in by_node.items()]
        grain = self.span * sum(track.lanes for track in tracks) / MOST_BARS
        for track in tracks:
            if self.is_merged:
                track.bars = self._merged(track.bars, max(grain, self.span / 500))
            track.bars.sort(key=lambda bar: (bar.wasted, bar.job in self.on_path))  # these on top
        return tracks

    @staticmethod
    def _merged(bars: Iterable[Bar], grain: float) -> list[Bar]:
        """Merge the bars that start in the same `grain` of a lane, in the longest one's colour."""
        cells = defaultdict(list)
        for bar in bars:
            cells[bar.lane, bar.wasted, bar.start // grain].append(bar)
        merged = []
        for (lane, wasted, _), group in cells.items():
            longest = max(group, key=lambda bar: bar.end - bar.start)
            start, end = group[0].start, max([bar.end for bar in group])
            merged.append(Bar(longest.job, longest.rule, start, end, wasted, lane, len(group)))
        return merged


def _fold(by_node: dict[str, list[Bar]]) -> dict[str, list[Bar]]:
    """Limit the tracks to `MOST_NODES`. The nodes that wasted the fewest attempts share one."""
    wasted = Counter({node: sum([bar.wasted for bar in bars]) for node, bars in by_node.items()})
    own = dict(wasted.most_common(MOST_NODES - (len(by_node) > MOST_NODES)))
    tracks = {node: by_node[node] for node in sorted(own, key=_naturally)}
    if rest := [bar for node, bars in by_node.items() if node not in own for bar in bars]:
        tracks[f"{len(by_node) - len(own):,} other nodes"] = sorted(rest, key=lambda b: b.start)
    return tracks


def _naturally(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


def _assign_lanes(bars: list[Bar], most: int) -> int:
    """Put each bar in the first free lane, and count the lanes. Past `most`, bars overlap."""
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    for bar in bars:
        while busy and busy[0][0] <= bar.start + 0.002:  # times are rounded
            heappush(free, heappop(busy)[1])
        lane = heappop(free) if free else len(busy)
        heappush(busy, (bar.end, lane))
        bar.lane = lane % most
    return min(most, len(busy) + len(free))


def _critical_path(snapshot: Snapshot, by_job: dict[str, Bar]) -> list[PathStep]:
    """Follow the job that ended last back through whichever parent ended last."""
    steps = []
    unseen = dict(by_job)
    bar = max(unseen.values(), key=lambda one: (one.end, -one.start), default=None)
    while bar:
        del unseen[bar.job]
        parents = snapshot.parents(snapshot.jobs[bar.job]) if bar.job in snapshot.jobs else []
        ran = [unseen[parent.id] for parent in parents if parent.id in unseen]
        before = max(ran, key=lambda one: one.end, default=None)
        steps.append(PathStep(bar, max(0.0, bar.start - (before.end if before else 0.0))))
        bar = before
    return steps[::-1]
