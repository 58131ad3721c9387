"""Snakemake's resources as Jobyard's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Final

from jobyard.model.resources import Resources
from jobyard.model.units import MIB
from jobyard.system import machine

MEGABYTE: Final = 10**6
_GPUS: Final = ("gpu", "gpus", "nvidia_gpu")
_UNNAMED: Final = frozenset({"_cores", "_nodes", "mem_mb", *_GPUS})
_JOBS: Final = "--jobs"  # the named resource that keeps to it where the queue cannot


class Budget:
    """What the run offers to a Snakefile's jobs.

    As under Snakemake, a resource holds a job back only if the run offers an amount of it.
    """

    def __init__(self, limits: Mapping[str, int], local_cores: int, most_jobs: int) -> None:
        self.offered = {name: n for name, n in limits.items() if name not in _UNNAMED}
        self._named = sorted(self.offered)
        self.most_jobs = most_jobs if most_jobs < 1 << 30 else 0  # "unlimited" is a number too
        if self.most_jobs:
            self.offered[_JOBS] = most_jobs
        if gpus := _first(limits, *_GPUS):
            self.offered["gpus"] = gpus
        if memory := limits.get("mem_mb"):
            self.offered["memory"] = memory * MEGABYTE
        self._memory = self.offered.get("memory") or machine.memory()
        self._local_cores = local_cores

    def request(
        self, values: Mapping[str, Any], *, on_site: bool, piped: bool, counts: bool
    ) -> Resources:
        """Turn a job's resources into Jobyard's. It `counts` if it is one of `most_jobs`.

        This machine grants no more than it has, and sets no time limit.
        """
        cores = max(values["_cores"], 1)
        if on_site and (cpus := _first(values, "cpus_per_task")) > 0:
            cores = cpus
        memory = _first(values, "mem_mb_per_cpu") * cores or _first(values, "mem_mb")
        memory *= megabyte(on_site=on_site)
        gpus = gpus_of(values)
        named = tuple((name, n) for name in self._named if (n := _first(values, name)))
        if counts and self.most_jobs:
            named = (_JOBS, 1), *named
        if on_site:
            return Resources(cores, memory, gpus, _first(values, "runtime") * 60.0 or None, named)
        if piped and "memory" not in self.offered:  # Snakemake starts them whatever their sum
            memory = 0
        gpus = min(gpus, self.offered.get("gpus", 0))
        return Resources(
            min(cores, self._local_cores), min(memory, self._memory), gpus, None, named
        )


def megabyte(*, on_site: bool) -> int:
    """The bytes in one of `mem_mb`. Snakemake's executors pass it to systems that count in MiB."""
    return MIB if on_site else MEGABYTE


def gpus_of(values: Mapping[str, Any]) -> int:
    """A job's number of GPUs. A model with no number means one."""
    return _first(values, *_GPUS) or int(bool(values.get("gpu_model")) and "gpu" not in values)


def threads_of(values: Mapping[str, Any], cores: int) -> int:
    """The threads of a job that has these cores, which `cpus_per_task` may have made more."""
    return min(cores, max(values["_cores"], 1)) if values.get("cpus_per_task") else cores


def _first(values: Mapping[str, Any], *names: str) -> int:
    """The first of these resources that is a number.

    One may also be text, or not known until the job's inputs exist.
    """
    return next((n for name in names if isinstance(n := values.get(name), int)), 0)
