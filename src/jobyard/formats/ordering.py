"""Make the order of a value's items count, where the code that built it has fixed that order."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from functools import cache
from typing import Final

from jobyard.formats.describe import describe

_ARBITRARY: Final = frozenset({"set", "frozenset", "listdir", "scandir", "iterdir", "walk"})
_GLOBS: Final = frozenset({"glob", "iglob", "rglob"})
_INDIFFERENT: Final = frozenset({"sorted", "len", "min", "max", "any", "all"})
_DEEPEST: Final = 50


def key_order(value: object) -> str:
    """Describe the order of the keys of every dict in a value; nothing if there is no choice."""
    orders, level = [], [value]
    for _ in range(_DEEPEST):
        nested = {id(one): one for one in level if isinstance(one, Mapping | list | tuple)}
        tables = [_table(one) for one in nested.values() if isinstance(one, Mapping)]
        orders += [list(table) for table in tables if len(table) > 1]
        level = [item for table in tables for item in table.values()]
        level += [item for one in nested.values() if not isinstance(one, Mapping) for item in one]
        if not level:
            break
    return describe(orders) if orders else ""


@cache
def has_arbitrary_order(source: str, *also: str) -> bool:
    """Say whether Python code goes through a set or a folder's names without sorting them.

    The order of its lists and dicts may then differ from run to run. `also` names more functions
    that give such an order.
    """
    try:
        nodes: list[ast.AST] = [ast.parse(source)]
    except (SyntaxError, ValueError):
        return False
    while nodes:
        node = nodes.pop()
        called = node.func if isinstance(node, ast.Call) else None
        name = getattr(called, "id", None) or getattr(called, "attr", "")
        if isinstance(node, ast.Set | ast.SetComp) or name in {*_ARBITRARY, *_GLOBS, *also}:
            return True
        if name not in _INDIFFERENT and not isinstance(node, ast.Compare):
            nodes += ast.iter_child_nodes(node)
    return False


def _table(mapping: Mapping[object, object]) -> dict[object, object]:
    return {key: mapping[key] for key in mapping}  # a value may hide the method `items`
