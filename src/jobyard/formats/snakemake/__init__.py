"""Snakefiles. Snakemake parses them and builds the graph; `engine` alone talks to it."""

from __future__ import annotations

import os
from typing import Final

from jobyard.model.errors import JobyardError

_DEFAULT_FILES: Final = ("Snakefile", "snakefile", "workflow/Snakefile", "workflow/snakefile")


class UnknownTarget(JobyardError):
    """No rule of the Snakefile makes it, or there is no Snakemake to ask."""


def default_snakefile() -> str:
    """The one that Snakemake would take in this folder, if any."""
    return next(filter(os.path.isfile, _DEFAULT_FILES), "")
