"""Group a site's nodes into resources, and choose the ones to test."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Mapping
from fractions import Fraction
from random import Random
from typing import Final
from zlib import crc32

from jobyard.backends.base import Node
from jobyard.exercise.records import Target

BY_NODE: Final = ("node", "host", "machine")
_UNSAFE: Final = re.compile(r"[^\w.+@-]|^[.-]", re.ASCII)
_LONGEST_NAME: Final = 100


def resources_of(nodes: Iterable[Node], by: str, usual: str) -> dict[str, list[Node]]:
    """Group the nodes by the attribute `by`.

    Without it, the `usual` attribute groups them, and a node that lacks that stands alone.
    """
    resources: dict[str, list[Node]] = {}
    for node in nodes:
        values = [value for name, value in node.attributes if name.lower() == (by or usual).lower()]
        if by.lower() in BY_NODE or not (by or values):
            values = [node.name]
        for value in values:
            resources.setdefault(value, []).append(node)
    return dict(sorted(resources.items()))


def choose(
    resources: Mapping[str, list[Node]],
    attribute: str,
    fraction: Fraction,
    last_tested: Mapping[str, float],
    urgent: Collection[str] = (),
) -> list[Target]:
    """Choose a fraction of each resource's nodes.

    Usable nodes come first: the `urgent`, and then the least recently tested.
    """
    targets, random = [], Random()
    for resource, nodes in resources.items():
        ranked = sorted(
            nodes,
            key=lambda n: (
                not n.usable,
                n.name not in urgent,
                last_tested.get(n.name, 0),
                random.random(),
            ),
        )
        for number, node in enumerate(ranked[: math.ceil(len(nodes) * fraction)]):
            named = (attribute, resource) in node.attributes
            obstacle = "" if node.usable else f"its state is {node.state}"
            targets.append(
                Target(resource, number, node.name, attribute * named, node.gpus, obstacle)
            )
    return targets


def safe_name(resource: str) -> str:
    """Make a resource's name safe in a path, a macro or an expression, as nodes choose it."""
    safe = _UNSAFE.sub("_", resource)[:_LONGEST_NAME]
    return safe if safe == resource and safe else f"{safe}-{crc32(resource.encode()):08x}"


def sample_folder(target: Target) -> str:
    """The folder for a sample's results, relative to the test's own."""
    return f"results/{safe_name(target.resource)}/sample_{target.number:03}"
