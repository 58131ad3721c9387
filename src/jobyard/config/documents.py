"""Read a TOML, YAML or JSON file of settings, with errors that name the line."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, Final

from jobyard.model.errors import JobyardError
from jobyard.system.text import read_text, retyping

LARGEST_CONFIG: Final = 64 << 20
DEEPEST_CONFIG: Final = 50
MOST_VALUES: Final = 5_000_000  # YAML aliases can multiply a small file


def read_document(path: str) -> Mapping[str, Any]:
    """Read a TOML, YAML or JSON file, as its ending says."""
    parsers = {".toml": parse_toml, ".yaml": _parse_yaml, ".yml": _parse_yaml, ".json": _parse_json}
    parse = parsers.get(os.path.splitext(path)[1].lower())
    if parse is None:
        remedy = f"For one value, use --set {path}." if "=" in path else ""
        raise JobyardError(
            "its format is unknown", remedy or "Name it .toml, .yaml or .json.", path
        )
    try:
        document = parse(read_text(path, LARGEST_CONFIG), path)
    except RecursionError:
        raise _too_deep(path) from None
    if not isinstance(document, Mapping):
        raise JobyardError("it is not a table of settings", "Give each value a name.", f"{path}:1")
    _check_size(document, path)
    return document


def parse_toml(text: str, path: str) -> Any:
    import tomllib

    try:
        return tomllib.loads(text)
    except RecursionError:
        raise _too_deep(path) from None
    except ValueError as error:
        problem, _, where = str(error).partition(" (at ")
        line = re.search(r"line (\d+)", where)
        number = int(line[1]) if line else text.rstrip().count("\n") + 1
        remedy = retyping(text.split("\n")[number - 1]) or "Correct the TOML; text needs quotes."
        raise JobyardError(problem, remedy, f"{path}:{number}") from None


def _parse_json(text: str, path: str) -> Any:
    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values = dict(pairs)
        if len(values) < len(pairs):
            raise _given_twice(Counter(name for name, _ in pairs).most_common(1)[0][0], path)
        return values

    try:
        return json.loads(text, object_pairs_hook=table) if text.strip() else {}
    except ValueError as error:
        place = f"{path}:{getattr(error, 'lineno', 1)}"
        raise JobyardError(getattr(error, "msg", str(error)), "Correct the JSON.", place) from None


def _parse_yaml(text: str, path: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        """YAML 1.1 would read sample 007 as 7, 1:30 as 90 and the country NO as false."""

    def number(loader: Loader, node: yaml.ScalarNode) -> object:
        plain = re.fullmatch(r"[-+]?(0|[1-9]\d*)", node.value)
        return int(node.value) if plain else node.value

    def switch(loader: Loader, node: yaml.ScalarNode) -> object:
        return node.value if node.value == "NO" else loader.construct_yaml_bool(node)

    def table(loader: Loader, node: yaml.MappingNode) -> object:
        names = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in names:
                    raise _given_twice(key.value, f"{path}:{key.start_mark.line + 1}")
                names.add(key.value)
        check_spellings(loader, [key for key, _ in node.value if key.value != "<<"])
        return loader.construct_yaml_map(node)

    def items(loader: Loader, node: yaml.SequenceNode) -> object:
        check_spellings(loader, [one for one in node.value if one.tag.endswith(":float")])
        return loader.construct_yaml_seq(node)

    def check_spellings(loader: Loader, nodes: list[yaml.Node]) -> None:
        """Refuse names that would become one, as samples 1.1 and 1.10 would."""
        seen: dict[object, str] = {}
        for one in nodes:
            if isinstance(one, yaml.ScalarNode) and not one.tag.endswith(":str"):
                first = seen.setdefault(loader.construct_object(one), one.value)
                if first != one.value:
                    problem = f"YAML takes {first} and {one.value} for the same"
                    remedy = "Put names in quotes, or write a number in one way."
                    raise JobyardError(problem, remedy, f"{path}:{one.start_mark.line + 1}")

    scientific = re.compile(r"[-+]?\d+(\.\d*)?e-\d+$")  # 1e5 could be a name, but hardly 1e-5
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", scientific, list("+-0123456789"))
    Loader.add_constructor("tag:yaml.org,2002:map", table)
    Loader.add_constructor("tag:yaml.org,2002:seq", items)
    Loader.add_constructor("tag:yaml.org,2002:int", number)
    Loader.add_constructor("tag:yaml.org,2002:bool", switch)
    try:
        document = yaml.load(text, Loader)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error)
        mark = getattr(error, "context_mark", None) if "expected ':'" in problem else mark
        line = mark.line if mark else 0
        remedy = retyping("".join(text.split("\n")[line : line + 1]))
        if problem == "but found another document":
            problem, remedy = "a second document starts here", "Delete the ---, or split the file."
        remedy = remedy or "Correct the YAML; indent with spaces."
        raise JobyardError(problem, remedy, f"{path}:{line + 1}") from None
    except (LookupError, AttributeError, TypeError):  # PyYAML's answer to `!!bool maybe`
        raise JobyardError("a value does not fit its !!tag", "Remove the tag.", path) from None
    return {} if document is None else document


def _check_size(document: object, path: str) -> None:
    level, total = [document], 0
    for _ in range(DEEPEST_CONFIG):
        containers = [item for item in level if isinstance(item, Mapping | list)]
        if (total := total + sum(map(len, containers))) > MOST_VALUES:
            raise JobyardError(f"it has over {MOST_VALUES:,} values", "Keep data elsewhere.", path)
        level = [v for c in containers for v in (c.values() if isinstance(c, Mapping) else c)]
        if not level:
            return
    raise _too_deep(path)


def _too_deep(path: str) -> JobyardError:
    return JobyardError(f"it is nested over {DEEPEST_CONFIG} deep", "Flatten it.", path)


def _given_twice(name: str, place: str) -> JobyardError:
    return JobyardError(f"'{name}' is given twice", "Keep one.", place)
