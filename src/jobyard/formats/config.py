"""A workflow's configuration, from `--config` files and `--set` values."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from jobyard.config.documents import DEEPEST_CONFIG, read_document
from jobyard.model.errors import JobyardError, closest


class MissingSetting(JobyardError, KeyError):
    pass


class Config(dict[str, Any]):
    """A dict whose missing keys say how to set them."""

    prefix = ""

    def __missing__(self, key: str) -> Any:
        name, near = f"{self.prefix}{key}", closest(str(key), map(str, self))
        hint = f" There is one named '{near}'." if near else ""
        raise MissingSetting(
            f"the setting '{name}' has no value",
            f"Give it with --set {name}=VALUE or in a --config file.{hint}",
        )

    def merge(self, other: Mapping[Any, Any]) -> None:
        for key, value in other.items():
            if isinstance(value, Mapping):
                if not isinstance(self.get(key), Config):
                    self[key] = Config()
                    self[key].prefix = f"{self.prefix}{key}."
                self[key].merge(value)
            else:
                self[key] = value


def read_config(files: Iterable[str], settings: Iterable[str]) -> Config:
    """Read the configuration. Later files override earlier ones, and settings override them all."""
    config = Config()
    for path in files:
        config.merge(read_document(path))
    for setting in settings:
        key, value = split_setting(setting, "--set")
        nested: Any = _typed(value)
        if key.count(".") > DEEPEST_CONFIG:
            raise JobyardError(f"--set nests over {DEEPEST_CONFIG} deep", "Use fewer dots.")
        for part in reversed(_keys_in(config, key.split("."))):
            nested = {part: nested}
        config.merge(nested)
    return config


def _keys_in(table: object, parts: list[str]) -> list[object]:
    """Give the keys that the parts of a dotted name mean. YAML's may be numbers."""
    if not parts or not isinstance(table, Config):
        return [*parts]
    key = (
        parts[0] if parts[0] in table else next((k for k in table if str(k) == parts[0]), parts[0])
    )
    return [key, *_keys_in(table.get(key), parts[1:])]


def split_setting(setting: str, flag: str) -> tuple[str, str]:
    key, equals, value = setting.partition("=")
    if not equals or not key.strip():
        raise JobyardError(
            f"{flag} {setting} is not a name and a value", f"Write {flag} NAME=VALUE."
        )
    return key.strip(), value


def _typed(text: str) -> object:
    """Read a value as a number, boolean, list or table, where nothing is lost.

    So `007` and `1.10` stay text.
    """
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    if isinstance(value, int | float):
        scientific = re.fullmatch(r"-?[\d.]+e-\d+", text)
        return value if str(value) == text or scientific else text
    return text if value is None else value
