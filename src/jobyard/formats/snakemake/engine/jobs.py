"""Facts about one of Snakemake's own jobs, and the file that stands in for hidden outputs."""

from __future__ import annotations

import hashlib
import os
import time
from functools import cache
from typing import Any

from snakemake.io import is_flagged

from jobyard.model.fingerprint import STAND_INS


def job_id(job: Any) -> str:
    if not (values := job.wildcards_dict):
        return str(job.rule.name)
    comma = "\\," if len(values) > 1 else ","
    pairs = (f"{name}={str(values[name]).replace(',', comma)}" for name in _wildcards(job.rule))
    return f"{job.rule.name}[{','.join(pairs)}]"


@cache
def _wildcards(rule: Any) -> list[str]:
    pattern = str(rule.get_some_product())
    return sorted(rule.wildcard_names, key=lambda name: (pattern.find("{" + name), name))


def software_of(rule: Any) -> tuple[str, ...]:
    directives = {
        "CONDA": rule.conda_env,
        "APPTAINER": rule.container_img,
        "ENV_MODULES": rule.env_modules,
    }
    return tuple(name for name, value in directives.items() if value)


def awaited_files(job: Any) -> list[Any]:
    return [path for path in job.input if is_flagged(path, "checkpoint_target")]


def is_hidden(path: Any) -> bool:
    flags = path.flags
    in_place = flags and (flags.get("update") or flags.get("before_update") or path.is_storage)
    return bool(in_place or path == os.devnull)


def stand_in_path(job: Any) -> str:
    return f"{STAND_INS}/{job.rule.name}-{hashlib.sha256(job_id(job).encode()).hexdigest()[:16]}"


def write_stand_in(job: Any) -> None:
    os.makedirs(STAND_INS, exist_ok=True)
    with open(stand_in_path(job), "w") as file:
        file.write(f"{time.time_ns()}\n")
