"""Snakefiles. Snakemake parses them and builds the graph; `engine` alone talks to it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Final

_DEFAULT_FILES: Final = ("Snakefile", "snakefile", "workflow/Snakefile", "workflow/snakefile")
_OTHER_WORKFLOWS: Final = (
    ".py",
    ".sub",
    ".submit",
    ".condor",
    ".dag",
    ".sbatch",
    ".slurm",
    ".oar",
    ".sh",
)


def find_snakefile(
    arguments: Sequence[str], *, has_other_default: bool
) -> tuple[str, tuple[str, ...]] | None:
    """The Snakefile that a command line means, if any, and the targets."""
    first = arguments[0] if arguments else ""
    if is_snakefile(first):
        return first, tuple(arguments[1:])
    is_list = os.path.splitext(os.path.basename(first))[0] == "commands" or first.startswith(
        "/dev/"
    )
    is_other = os.path.exists(first) and (is_list or first.lower().endswith(_OTHER_WORKFLOWS))
    if has_other_default or is_other or first == "-":
        return None
    return next(((file, tuple(arguments)) for file in _DEFAULT_FILES if os.path.isfile(file)), None)


def is_snakefile(path: str) -> bool:
    """Snakefile, Snakefile.old, Snakefile_2, qc.smk and qc.snakefile, in any letter case."""
    name = os.path.basename(path).lower()
    if name.endswith((".smk", ".snakefile", ".snake")):
        return True
    return name.startswith("snakefile") and not name.endswith((".py", ".txt"))
