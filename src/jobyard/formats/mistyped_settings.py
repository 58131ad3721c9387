"""Refuse a `--set` key that nothing reads, and that nearly matches a known one."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, Final

from jobyard.formats.config import split_setting
from jobyard.model.errors import JobyardError, near_miss

# Judged by the text of the code, since a job's own code reads its settings only when it runs.
_NAMED: Final = re.compile(r"""["'\[]([\w-]++)(?=["'\]])|(?:params\.|config\$)(\w+)""")
_ASKED_FOR: Final = re.compile(
    r"""config(?:\[|\.(?:get|setdefault|pop)\()\s*["']([\w-]++)["']"""
    r"""|["']([\w-]++)["'] (?:not )?in (?:\w+\.)?config\b(?!\[)"""
)


def refuse_mistyped(settings: Iterable[str], known: Mapping[Any, Any], code: str) -> None:
    """Raise for the first setting that looks mistyped.

    `known` is the configuration without the settings, and `code` all that could read it.
    """
    named = set(map("".join, _NAMED.findall(code)))
    known = {**dict.fromkeys(map("".join, _ASKED_FOR.findall(code))), **known}
    inner = {  # `seed` for `align.seed`
        name: f"{outer}.{name}"
        for outer, table in known.items()
        for name in (table if isinstance(table, Mapping) else ())
        if name not in known
    }
    for setting in settings:
        key = split_setting(setting, "--set")[0]
        if meant := _meant(key.split("."), known, named) or inner.get(key):
            raise JobyardError(
                f"nothing reads the setting '{key}'",
                f"Did you mean '{meant}'? If not, give '{key}' a value in a config file too.",
                "--set",
            )


def _meant(parts: list[str], table: Mapping[Any, Any], named: set[str]) -> str | None:
    """The known key that a dotted key nearly matches, if nothing reads it as it is."""
    for depth, part in enumerate(parts):
        if part in table:
            if not isinstance(table := table[part], Mapping):
                return None
            continue
        # The keys of an inner table may be data, such as samples, to which any can be added.
        rivals = [str(name) for name in table if not depth or name in named]
        if near := near_miss(part, rivals):
            return None if part in named else ".".join([*parts[:depth], near, *parts[depth + 1 :]])
        break
    return None
