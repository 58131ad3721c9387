"""`--set-resources RULE:KEY=VALUE`: replace what a rule asks for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Final

from jobyard.config.resources import READERS, check_tasks, whole_number
from jobyard.model.errors import JobyardError, near_miss, suggest
from jobyard.model.job import Blueprint

FLAG: Final = "--set-resources"
KEYS: Final = ("cores", "memory", "time", "gpus", "nodes", "tasks")
_MEANT: Final = {"mem": "memory", "mem_mb": "memory", "runtime": "time", "threads": "cores"}


def set_resources(blueprint: Blueprint, texts: Sequence[str]) -> None:
    """Give the rules the amounts in `texts`. A format that reads them itself has done so."""
    if not texts or blueprint.sets_resources:
        return
    rules = dict.fromkeys([*blueprint.rules, *(job.rule for job in blueprint.jobs)])
    changes: dict[str, dict[str, float]] = {rule.name: {} for rule in rules}
    for name, key, value in assignments(texts):
        check_rule(name, list(changes))
        changes[name][key] = amount_of(key, value)
    for rule in rules:
        if values := changes[rule.name]:
            try:
                rule.replace_resources(values)
                check_tasks(rule.resources.cores, rule.resources.tasks)
            except JobyardError as error:
                raise error.at(FLAG) from None
            rule.set_resources = values.keys()


def assignments(texts: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    """Split each text into a rule, a key and a value."""
    for text in texts:
        left, _, value = text.partition("=")
        rule, _, key = left.rpartition(":")
        if not all(parts := (rule.strip(), key.strip(), value.strip())):
            raise JobyardError(f"'{text}' is not RULE:KEY=VALUE", "Write align:memory=8G.", FLAG)
        yield parts


def check_rule(name: str, names: Sequence[str]) -> None:
    if name not in names:
        raise JobyardError(f"there is no rule '{name}'", suggest(name, names), FLAG)


def amount_of(key: str, value: str) -> float:
    """Read the value of one of the `KEYS`, or else of a named resource."""
    if key not in KEYS and (meant := _MEANT.get(key) or near_miss(key, KEYS)):
        raise JobyardError(f"there is no resource '{key}'", f"Did you mean '{meant}'?", FLAG)
    try:
        amount: float = READERS[key](value) if key in KEYS else whole_number(value)
    except JobyardError as error:
        raise JobyardError(f"{key}: {error.problem}", error.remedy, FLAG) from None
    return amount
