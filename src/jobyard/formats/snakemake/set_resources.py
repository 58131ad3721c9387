"""Jobyard's `--set-resources` in Snakemake's words, so that a job's command sees the amounts."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil

from jobyard.formats.set_resources import FLAG, amount_of, assignments
from jobyard.formats.snakemake.resources import megabyte
from jobyard.model.errors import JobyardError


def translate(texts: Sequence[str], *, on_site: bool) -> tuple[list[str], list[str]]:
    """Give the values for Snakemake's `--set-threads` and for its `--set-resources`."""
    threads, resources = list[str](), list[str]()
    for rule, key, value in assignments(texts):
        if key in ("cores", "threads"):
            threads.append(f"{rule}={amount_of('cores', value)}")
        elif key == "memory":  # an amount for each CPU would come first
            megabytes = ceil(amount_of(key, value) / megabyte(on_site=on_site))
            resources += f"{rule}:mem_mb={megabytes}", f"{rule}:mem_mb_per_cpu=0"
        elif key == "time":
            resources.append(f"{rule}:runtime={ceil(amount_of(key, value) / 60)}")
        elif key == "gpus":
            if (gpus := amount_of(key, value)) % 1:
                raise JobyardError("Snakemake has no fractions of a GPU", "Give a whole one.", FLAG)
            resources.append(f"{rule}:gpu={gpus}")
        else:
            resources.append(f"{rule}:{key}={value}")
    return threads, resources
