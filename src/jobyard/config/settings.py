"""`jobyard.toml`, from the user's configuration folder and then from the project's."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any, Final

from msgspec import Struct, field

from jobyard.model.errors import JobyardError, suggest
from jobyard.model.tables import Table

FILE_NAME: Final = "jobyard.toml"
_SECTIONS: Final = ("policy", "hooks", "notify", "sites", "pools", "cache")
_HOOKS: Final = ("start", "success", "failure")


class Settings(Struct):
    policy: dict[str, Any] = {}  # fields of `Policy`
    hooks: dict[str, str] = {}
    notify: Table = field(default_factory=Table)
    sites: dict[str, Table] = {}
    pools: dict[str, Table] = {}
    cache: dict[str, Any] = {}  # fields of `CacheSettings`


def read_settings() -> Settings:
    settings = Settings()
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    for path in os.path.join(home, "jobyard", FILE_NAME), FILE_NAME:
        if os.path.exists(path):
            _read_file(path, settings)
    return settings


def _read_file(path: str, settings: Settings) -> None:
    from jobyard.config.cache import read_cache_setting
    from jobyard.config.documents import LARGEST_CONFIG, parse_toml
    from jobyard.config.policy import read_policy
    from jobyard.system.text import read_text

    text = read_text(path, LARGEST_CONFIG)
    lines = _Lines(text, path)
    for key, values in parse_toml(text, path).items():
        if (section := key.lower()) not in _SECTIONS:
            raise JobyardError(f"unknown table '{key}'", suggest(key, _SECTIONS), lines.place(key))
        is_short = section == "cache" and isinstance(values, str)
        table = lines.table({"location": values} if is_short else values, key)
        if section == "notify":
            settings.notify = settings.notify.overridden_by(table)
            continue
        if section == "pools":
            for name, options in table.items():
                pool = lines.named_table(options, key, name)
                for word in [word for word in pool if word.lower() == "commands"]:
                    pool["commands"] = lines.table(pool.pop(word), key, name, word)
                settings.pools[name] = settings.pools.get(name, Table()).overridden_by(pool)
            continue
        if section == "sites":
            for name, options in table.items():
                site = lines.named_table(options, key, name)
                if isinstance(rules := site.get("rules"), Mapping):
                    site["rules"] = {
                        r: lines.table(v, key, name, "rules", r) for r, v in rules.items()
                    }
                settings.sites[name] = settings.sites.get(name, Table()).overridden_by(site)
            continue
        for name, value in table.items():
            try:
                if section == "policy":
                    settings.policy |= read_policy({name: value})
                elif section == "cache":
                    settings.cache |= read_cache_setting(name, value)
                else:
                    settings.hooks |= _read_hook(name, value)
            except JobyardError as error:
                raise error.at(table.place_of(name)) from None


def _read_hook(name: str, command: object) -> dict[str, str]:
    if name.lower() not in _HOOKS:
        raise JobyardError(f"unknown hook '{name}'", suggest(name, _HOOKS))
    if not isinstance(command, str):
        raise JobyardError(f"the hook '{name}' is not text", "Give a shell command.")
    return {name.lower(): command}


class _Lines:
    """Finds the line of a key, which the TOML parser does not keep."""

    def __init__(self, text: str, path: str) -> None:
        self._path = path
        self._lines: dict[tuple[str, ...], int] = {}
        table: tuple[str, ...] = ()
        for number, line in enumerate(text.split("\n"), 1):
            if match := re.match(r"\s*+(\[++)?([^=\[\]#]{1,1000}+)(?(1)\]|=)", line):
                keys = tuple(part.strip().strip("'\"") for part in match[2].split("."))
                table = keys if match[1] else table
                keys = keys if match[1] else table + keys
                for length in range(1, len(keys) + 1):
                    self._lines.setdefault(keys[:length], number)

    def place(self, *keys: str) -> str:
        while keys and keys not in self._lines:
            keys = keys[:-1]
        return f"{self._path}:{self._lines.get(keys, 1)}"

    def named_table(self, values: object, section: str, name: str) -> Table:
        if not isinstance(values, Mapping):
            problem = f"'{name}' is set for no {section.lower()[:-1]} in particular"
            remedy = f"Write [{section}.NAME] above it, with a name of your own."
            raise JobyardError(problem, remedy, self.place(section, name))
        return self.table(values, section, name)

    def table(self, values: object, *keys: str) -> Table:
        if not isinstance(values, Mapping):
            remedy = f"Write [{'.'.join(keys)}] above its settings."
            raise JobyardError(f"'{keys[-1]}' must be a table", remedy, self.place(*keys))
        return Table(values, self.place(*keys), {key: self.place(*keys, key) for key in values})
