"""Find the inherited environment variables that a command or a script names."""

from __future__ import annotations

import os
from collections.abc import Iterable
from types import FunctionType
from typing import Final

from jobyard.formats.describe import is_users_value, outside_values
from jobyard.formats.function_imports import nested_code, reachable
from jobyard.formats.name_use import use_by
from jobyard.formats.user_code import is_users
from jobyard.model.fingerprint import variable_conditions, variable_digest
from jobyard.model.job import NO_CONDITIONS
from jobyard.plan.references.variables import is_users_variable, names_read

_LONGEST_TABLE: Final = 200  # items; a longer one holds data, not the names of variables


def conditions_of_code(code: str) -> dict[str, str]:
    """Make a result depend on the variables that this code names, and gets from here."""
    if "$" not in code and "env" not in code and "ENV" not in code:
        return NO_CONDITIONS
    return variable_conditions(user_values(names_read(code))) or NO_CONDITIONS


def conditions_of_function(function: object, params: object) -> dict[str, str]:
    """Do so for the variables that a function and its helpers read, or name in commands."""
    return variable_conditions(user_values(names_in_function([function, params])))


def names_in_function(function: object) -> list[str]:
    """List the variables that a function may read, itself or through its helpers.

    Once any of them looks at the environment, each word that they have or name may be the key.
    """
    values: list[object] = []
    reads = False
    for one in reachable(function, _LONGEST_TABLE):
        if isinstance(one, FunctionType) and is_users(one.__code__.co_filename):
            use = use_by(one)
            lookups = {"environ", "environb", "getenv"} - (use.filled - use.read if use else set())
            for code in nested_code(one.__code__):
                reads |= not lookups.isdisjoint(code.co_names)
                values += code.co_consts
            values += (value for _, value in outside_values(one) if isinstance(value, str))
        elif isinstance(one, type) and is_users_value(one):
            values += (value for value in vars(one).values() if isinstance(value, str))
        elif one is os.environ or one is os.getenv:
            reads = True
        elif isinstance(one, list | tuple | set | frozenset | dict):
            items = [*one, *(one.values() if isinstance(one, dict) else ())]
            values += (item for item in items if isinstance(item, str))
    values += [item for one in values if isinstance(one, tuple | frozenset) for item in one]
    texts = {one for one in values if isinstance(one, str) and (reads or "$" in one)}
    names = ([text] if text.isidentifier() else names_read(text) for text in texts)
    return sorted(set[str]().union(*names))


def user_values(names: Iterable[str]) -> dict[str, str]:
    """Give the values of those that are set, other than by a login or a scheduler."""
    return {
        name: os.environ[name]
        for name in sorted(names)
        if name in os.environ and is_users_variable(name)
    }


def digest_of_environment() -> str:
    """Stand for the variables that a job may depend on, and for where programs are found."""
    values = user_values(os.environ) | {"PATH": os.environ.get("PATH", "")}
    return variable_digest("", repr(values))
