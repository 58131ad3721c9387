"""Snakemake's resources as Jobyard's."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import Any, Final

from jobyard.model.errors import JobyardError
from jobyard.model.resources import Resources
from jobyard.worker import machine

MEGABYTE: Final = 10**6
_GPUS: Final = ("gpu", "gpus", "nvidia_gpu")
_UNNAMED: Final = frozenset({"_cores", "_nodes", "mem_mb", *_GPUS})

# The resources of Snakemake's Slurm executor, as options of the site and as flags of sbatch.
_SLURM_OPTIONS: Final = {
    "slurm_partition": "partition",
    "slurm_account": "account",
    "slurm_qos": "qos",
    "qos": "qos",
    "constraint": "constraint",
    "reservation": "reservation",
    "gpu_model": "gpu_type",
}
_SLURM_FLAGS: Final = ("nodes", "tasks", "tasks_per_node", "tasks_per_gpu", "cpus_per_task", "gres")


def is_for_slurm(name: str) -> bool:
    return name in _SLURM_OPTIONS or name in _SLURM_FLAGS or name.startswith(("slurm_", "cluster"))


def slurm_options(values: Mapping[str, Any], site: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a rule's that differ from the site's."""
    options: dict[str, Any] = {}
    extra = []
    for name, value in sorted(values.items()):
        if name in _SLURM_OPTIONS:
            options[_SLURM_OPTIONS[name]] = str(value)
        elif name in _SLURM_FLAGS:
            extra.append(f"--{'n' * name.startswith('tasks')}{name.replace('_', '-')}={value}")
        elif name == "slurm_extra":  # Snakemake's manual has it quoted twice
            extra += shlex.split(value[1:-1] if value[:1] == value[-1:] == "'" else value)
        else:
            remedy = "Remove it, and set the site's options for this rule in jobyard.toml."
            raise JobyardError(f"Jobyard cannot honour the resource {name}", remedy)
    if extra:
        options["extra"] = [*site["extra"], *extra]
    return {key: value for key, value in options.items() if value != site[key]}


class Budget:
    """As under Snakemake, a resource holds a job back only if the run offers an amount of it."""

    def __init__(self, limits: Mapping[str, int], local_cores: int) -> None:
        self.offered = {name: n for name, n in limits.items() if name not in _UNNAMED}
        self._named = sorted(self.offered)
        if gpus := _first(limits, *_GPUS):
            self.offered["gpus"] = gpus
        if memory := limits.get("mem_mb"):
            self.offered["memory"] = memory * MEGABYTE
        self._memory = self.offered.get("memory") or machine.memory()
        self._local_cores = local_cores

    def request(self, values: Mapping[str, Any], *, on_site: bool, piped: bool) -> Resources:
        """This machine grants no more than it has, and sets no time limit."""
        cores = max(values["_cores"], 1)
        memory = (_first(values, "mem_mb_per_cpu") * cores or _first(values, "mem_mb")) * MEGABYTE
        gpus = _first(values, *_GPUS)
        named = tuple((name, n) for name in self._named if (n := _first(values, name)))
        if on_site:
            return Resources(cores, memory, gpus, _first(values, "runtime") * 60.0 or None, named)
        if piped and "memory" not in self.offered:  # Snakemake starts them whatever their sum
            memory = 0
        gpus = min(gpus, self.offered.get("gpus", 0))
        return Resources(
            min(cores, self._local_cores), min(memory, self._memory), gpus, None, named
        )


def _first(values: Mapping[str, Any], *names: str) -> int:
    """A resource may also be text, or not known until the job's inputs exist."""
    return next((n for name in names if isinstance(n := values.get(name), int)), 0)
