"""Snakefiles. Snakemake parses them and builds the graph; `engine` alone talks to it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Final

from jobyard.model.errors import JobyardError

_DEFAULT_FILES: Final = ("Snakefile", "snakefile", "workflow/Snakefile", "workflow/snakefile")


class UnknownTarget(JobyardError):
    """No rule of the Snakefile makes it, or there is no Snakemake to ask."""


def find_snakefile(
    arguments: Sequence[str], *, by_default: bool
) -> tuple[str, tuple[str, ...]] | None:
    """The Snakefile that a command line names, or else means `by_default`; and the targets."""
    first = arguments[0] if arguments else ""
    if is_snakefile(first):
        return first, tuple(arguments[1:])
    files = filter(os.path.isfile, _DEFAULT_FILES if by_default else ())
    return next(((file, tuple(arguments)) for file in files), None)


def is_snakefile(path: str) -> bool:
    """Snakefile, Snakefile.old, Snakefile_2, qc.smk and qc.snakefile, in any letter case."""
    name = os.path.basename(path).lower()
    if name.endswith((".smk", ".snakefile", ".snake")):
        return True
    return name.startswith("snakefile") and not name.endswith((".py", ".txt"))
