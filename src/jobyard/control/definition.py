"""Keep the text and the configuration of a run's workflow, for provenance."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, Final

from jobyard.model.job import Blueprint
from jobyard.model.provenance import HIDDEN, WorkflowVersion, is_secret, without_passwords
from jobyard.model.records import Source
from jobyard.model.version import VERSION
from jobyard.store.store import Store
from jobyard.system.digests import hash_bytes

_LARGEST_FILE: Final = 1 << 20  # a larger one was generated, as a long list of commands is
_LONGEST_VALUE: Final = 10_000  # characters


def record_definition(store: Store, source: Source, blueprint: Blueprint) -> WorkflowVersion:
    """Stage each text under its digest, so that many runs of one workflow keep it once."""

    def keep(content: bytes) -> str:
        store.save_text(digest := hash_bytes(content), content)
        return digest

    texts = blueprint.texts or dict(_read(source.file, *source.more_files))
    files = {path: keep(text) for path, text in texts.items() if 0 < len(text) <= _LARGEST_FILE}
    config = dict(_settings(blueprint.config, ""))
    return WorkflowVersion(VERSION, files, keep(json.dumps(config).encode()) if config else "")


def _read(*paths: str) -> Iterator[tuple[str, bytes]]:
    for path in paths:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            yield path, file.read(_LARGEST_FILE + 1)


def _settings(config: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, object]]:
    """Flatten a configuration. Provenance is for publishing, so what may be a secret is hidden."""
    for key, value in config.items():
        name = f"{prefix}{key}"
        if is_secret(name, value):
            yield name, HIDDEN
        elif isinstance(value, Mapping) and value and prefix.count(".") < 20:
            yield from _settings(value, name + ".")
        else:
            yield name, _plain(value)


def _plain(value: object) -> object:
    try:
        text = json.dumps(value, default=str, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        return f"({type(value).__name__})" if not isinstance(value, float) else str(value)
    if len(text) > _LONGEST_VALUE:
        return f"({len(text):,} characters)"
    return json.loads(without_passwords(text), object_hook=_without_secrets)


def _without_secrets(table: dict[str, object]) -> dict[str, object]:
    return {name: HIDDEN if is_secret(name, one) else one for name, one in table.items()}
