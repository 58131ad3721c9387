"""Replace parts of Snakemake for a moment, to stop it where it would start something."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Final

SHELL: Final = importlib.import_module("snakemake.shell")  # the module, not its class


class Intercepted(SystemExit):
    """Leaves Snakemake, which lets an exit through, where it would start something."""


@contextlib.contextmanager
def replaced(owner: object, **values: object) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


def intercept(*arguments: object, **keywords: object) -> None:
    raise Intercepted(arguments, keywords)
