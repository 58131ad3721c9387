"""`env`, `modules`, `conda` and `container`, as users write them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from hashlib import sha256
from typing import Final

from jobyard.config.lists import flatten
from jobyard.formats.paths import as_text
from jobyard.model.errors import JobyardError
from jobyard.model.files import FileState, normal_path
from jobyard.model.software import IMAGE, Software
from jobyard.system.observe import observe
from jobyard.system.text import check_name, plain, read_text

_LARGEST_DEFINITION: Final = 16 << 20
_DEFINITIONS: Final = (".yaml", ".yml", ".txt", ".lock")
# What does not change the packages. `# [linux]` is a selector, and does.
_INCIDENTAL: Final = re.compile(r"(?:^|\s)#(?!\s*\[).*|^(?:name|prefix):.*")
_IMAGE_FILE: Final = re.compile(r"(?:(?:oci|docker)-archive:)(.+)|((?!\w+://).*\.(?:sif|simg|img))")
_seen_images: dict[str, FileState] = {}  # many rules may name one large file


def read_software(
    env: object = None, modules: object = None, conda: object = None, container: object = None
) -> Software | None:
    """Make a `Rule.software`.

    It reads the files that the keywords name, so call it before each run.
    """
    software = Software(_variables(env), _modules(modules))
    software.described = {
        f"env {name}": _digest(value) for name, value in software.variables.items()
    }
    if software.modules:
        software.described["software modules"] = " ".join(software.modules)
    if conda is not None:
        software.conda = described = normal_path(_name(conda, "conda", "envs/align.yaml"))
        if software.conda.lower().endswith(_DEFINITIONS):
            software.definition, described = _definition(software.conda)
        software.described["software conda"] = described
    if container is not None:
        software.container = _name(container, "container", "docker://debian:12")
        if match := _IMAGE_FILE.fullmatch(software.container):
            software.image_file = match[1] or match[2]
        software.described[IMAGE] = _describe_image(software.container, software.image_file)
    return software if software.described else None


def _variables(env: object) -> dict[str, str]:
    if not isinstance(env, Mapping | None):
        raise JobyardError("env must map names to values", 'Write it like {"LC_ALL": "C"}.')
    variables = {}
    for name, value in (env or {}).items():
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            remedy = "Use letters, digits and underscores."
            raise JobyardError(f"env: {name!r} is not a variable's name", remedy)
        if not isinstance(value, str | int | float | os.PathLike):
            raise JobyardError(f"env: {name} cannot be {value!r}", "Give text, a number or a path.")
        text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        variables[plain(name)] = plain(check_name(text))
    return variables


def _modules(modules: object) -> tuple[str, ...]:
    items = () if modules is None else flatten(modules)
    words = [word for item in items for word in _name(item, "modules", "gcc/13").split()]
    for word in words:
        if not re.fullmatch(r"[\w/][\w./+@:,=~-]*", word):  # `module` evaluates what it prints
            raise JobyardError(f"'{word}' is not a module's name", 'Write it like ["gcc/13"].')
    return tuple(words)


def _name(value: object, keyword: str, example: str) -> str:
    text = as_text(value).strip() if value and isinstance(value, str | os.PathLike) else ""
    if not text or text[0] == "-" or not text.isprintable():
        raise JobyardError(f"{keyword} cannot be {value!r}", f'Write it like "{example}".')
    return plain(text)


def _definition(path: str) -> tuple[bytes, str]:
    if not os.path.isfile(path):
        remedy = "Give its path from the folder that you run in."
        raise JobyardError(f"there is no conda environment file '{path}'", remedy)
    text = read_text(path, _LARGEST_DEFINITION)
    lines = [_INCIDENTAL.sub("", line).rstrip() for line in text.split("\n")]
    if not any(lines):
        raise JobyardError("it lists no packages", "Add some.", path)
    return text.encode(), _digest("\n".join(filter(None, lines)))


def _describe_image(name: str, path: str) -> str:
    """Describe an image: a file by its contents, and anything else by its name."""
    if not path:
        return name
    if state := observe(path, _seen_images.get(path)):
        _seen_images[path] = state
        return state.digest
    if os.path.isabs(path):  # the nodes may have what this machine lacks
        return name
    raise JobyardError(f"there is no image '{path}'", "Build it first, or name a registry's image.")


def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]
