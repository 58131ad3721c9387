"""Lay the rules out in columns, so that work flows from left to right."""

from __future__ import annotations

from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from statistics import fmean
from typing import Final

from msgspec import Struct

from jobyard.web.snapshot import Snapshot

MOST_RULES: Final = 80
_LONGEST_LABEL: Final = 24
_LETTER: Final = 7.9  # pixels, as are the rest
_BOX_HEIGHT: Final = 50
_ACROSS: Final = 44
_DOWN: Final = 12


class Box(Struct, eq=False):
    """A rule's box. One without a rule keeps room for an arrow that passes its column."""

    rule: str = ""
    x: float = 0
    y: float = 0
    width: float = 0
    height: float = 0

    @property
    def middle(self) -> float:
        return self.y + self.height / 2


class RuleGraph(Struct):
    boxes: list[Box]
    arrows: list[str]  # SVG paths
    loops: list[tuple[str, str]]  # links that lead back, and so are not drawn
    width: float
    height: float


def shortened(rule: str) -> str:
    """A box's label. A long name loses its middle, since names tend to differ at their ends."""
    half = _LONGEST_LABEL // 2 - 1
    return rule if len(rule) <= _LONGEST_LABEL else f"{rule[:half]}…{rule[-half:]}"


def draw_rules(snapshot: Snapshot) -> RuleGraph | None:
    if not 1 < len(snapshot.by_rule) <= MOST_RULES:
        return None
    needs = {
        rule: list(dict.fromkeys(one.rule for job in jobs for one in snapshot.parents(job)))
        for rule, jobs in snapshot.by_rule.items()
    }
    return lay_out(needs) if any(needs.values()) else None


def lay_out(needs: dict[str, list[str]]) -> RuleGraph:
    order, loops = _without_loops(needs)
    depth: dict[str, int] = {}
    for rule in order:
        depth[rule] = max((depth[parent] + 1 for parent in needs[rule]), default=0)
    columns: list[list[Box]] = [[] for _ in range(max(depth.values()) + 1)]
    boxes = {rule: Box(rule, height=_BOX_HEIGHT) for rule in needs}
    ways: dict[tuple[str, int], Box] = {}  # arrows from one rule share their way
    routes = []
    for rule, box in boxes.items():
        columns[depth[rule]].append(box)
        for parent in needs[rule]:
            passed = range(depth[parent] + 1, depth[rule])
            between = [ways.setdefault((parent, column), Box()) for column in passed]
            routes.append([boxes[parent], *between, box])
    for (_, column), way in ways.items():
        columns[column].append(way)
    width, height = _place(columns, routes)
    return RuleGraph(list(boxes.values()), list(map(_path, routes)), loops, width, height)


def _without_loops(needs: dict[str, list[str]]) -> tuple[list[str], list[tuple[str, str]]]:
    """Remove from `needs` the links that form cycles, and return the rules' order and them.

    Jobs never form a cycle, but their rules may.
    """
    loops: list[tuple[str, str]] = []
    position = {rule: index for index, rule in enumerate(needs)}
    while True:
        try:
            return list(TopologicalSorter(needs).static_order()), loops
        except CycleError as error:
            parent, child = min(pairwise(error.args[1]), key=lambda link: position[link[1]])
            needs[child].remove(parent)
            loops.append((parent, child))


def _place(columns: list[list[Box]], routes: list[list[Box]]) -> tuple[float, float]:
    """Position the boxes, and return the graph's width and height.

    Each box goes near the mean height of those that lead to it, so that few arrows cross.
    """
    before = defaultdict(list)
    for route in routes:
        for earlier, later in pairwise(route):
            before[later].append(earlier)
    heights = [sum(box.height + _DOWN for box in column) - _DOWN for column in columns]
    x, tallest = 0.0, max(heights)
    for column, height in zip(columns, heights, strict=True):
        column.sort(key=lambda box: fmean([one.middle for one in before[box]] or [0]))
        letters = min(_LONGEST_LABEL, max(len(box.rule) for box in column))
        width, y = round(max(12, letters) * _LETTER + 22), (tallest - height) / 2
        for box in column:
            box.x, box.y, box.width = x, y, width
            y += box.height + _DOWN
        x += width + _ACROSS
    return x - _ACROSS, tallest


def _path(route: list[Box]) -> str:
    path = f"M{route[0].x + route[0].width:g} {route[0].middle:g}"
    for earlier, box in pairwise(route):
        bend = box.x - _ACROSS / 2
        path += f"C{bend:g} {earlier.middle:g} {bend:g} {box.middle:g} {box.x:g} {box.middle:g}"
        path += "" if box.rule else f"h{box.width:g}"
    return path
