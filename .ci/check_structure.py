"""Check that no files of the source import each other in a circle, and no class name is used twice.

Imports count wherever they stand: in functions and under TYPE_CHECKING too.
"""

import ast
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import grimp

SOURCE = Path(__file__).resolve().parents[1] / "src"


def import_circles() -> Iterator[str]:
    graph = grimp.build_graph("jobyard", cache_dir=None)
    imports = {
        name: sorted(graph.find_modules_directly_imported_by(name))
        for name in sorted(graph.modules)
    }
    while True:
        try:
            TopologicalSorter(imports).prepare()
            return
        except CycleError as error:
            circle = error.args[1][::-1]
        yield "These import each other in a circle: " + " -> ".join(circle)
        imports[circle[0]].remove(circle[1])  # to find the next


def repeated_class_names() -> Iterator[str]:
    places = defaultdict(list)
    for path in sorted(SOURCE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(f"{path.relative_to(SOURCE.parent)}:{node.lineno}")
    for name, found in sorted(places.items()):
        if len(found) > 1:
            yield f"The class name {name} is used more than once: {', '.join(found)}"


if __name__ == "__main__":
    sys.path.insert(0, str(SOURCE))
    sys.exit("\n".join([*import_circles(), *repeated_class_names()]) or None)
