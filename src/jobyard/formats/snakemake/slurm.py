"""Ask Slurm for what Snakemake's Slurm plugin would ask for, given a job's resources."""

from __future__ import annotations

import logging
import math
import os
import re
import shlex
from collections.abc import Callable, Collection, Mapping
from types import SimpleNamespace
from typing import Any, Final

from jobyard.formats.snakemake.resources import gpus_of
from jobyard.model.errors import JobyardError
from jobyard.model.resources import Resources
from jobyard.model.units import MIB

Values = Mapping[str, Any]

_OPTIONS: Final = {  # resources, and the site's options that they set
    "slurm_partition": "partition",
    "slurm_account": "account",
    "slurm_qos": "qos",
    "qos": "qos",
    "constraint": "constraint",
    "reservation": "reservation",
    "gpu_model": "gpu_type",
    "cluster": "cluster",
    "clusters": "cluster",
    "slurm_cluster": "cluster",
}
_LAYOUT: Final = (
    "nodes",
    "tasks",
    "tasks_per_node",
    "tasks_per_gpu",
    "cpus_per_gpu",
    "gres",
    "mpi",
)
DECIDING: Final = frozenset({*_OPTIONS, *_LAYOUT, "slurm_extra"})  # beyond cores, memory and time
_USUAL: Final = re.compile(r"--(nodes=1|ntasks=1|cpus-per-task=.*|gpus=.*\d)")


def options_for(
    values: Values, names: Collection[str], given: Values, site: Values
) -> dict[str, Any]:
    """Turn resources and the plugin's `given` options into options of the site.

    `names` are all of the rule's resources, also those that have no value yet.
    """
    options: dict[str, Any] = {
        option: str(values[name]) for name, option in _OPTIONS.items() if values.get(name)
    }
    if "account" in options:  # of several, the plugin takes the first
        options["account"] = options["account"].replace(",", " ").split()[0]
    for option in "qos", "reservation":
        if value := given.get(f"slurm_{option}"):
            options[option] = value
    extra = _words(str(values.get("slurm_extra") or ""))
    if nodes := given.get("slurm_exclude_failed_nodes"):
        extra.insert(0, f"--exclude={nodes.replace(' ', '')}")
    options["extra"] = (*site["extra"], *extra)
    options["memory_per_cpu"] = site["memory_per_cpu"] or "mem_mb_per_cpu" in names
    return options


def has_own_layout(values: Values) -> bool:
    """Whether the job is more than one task on one node, which is all that `Resources` asks for."""
    flags = _layout(values, Resources(gpus=gpus_of(values)))
    asks_for_cores = any(flag.startswith("--cpus-per-task") for flag in flags)
    is_typed = isinstance(values.get("gpu"), str)
    return is_typed or not asks_for_cores or not all(map(_USUAL.fullmatch, flags))


def layout_options(values: Values, resources: Resources) -> dict[str, Any]:
    """The options that replace Jobyard's own request, if the job `has_own_layout`."""
    if not has_own_layout(values):
        return {}
    flags, megabytes = _layout(values, resources), math.ceil(resources.memory / MIB)
    if values.get("mem_mb_per_cpu"):
        flags.append(f"--mem-per-cpu={math.ceil(megabytes / resources.cores)}")
    elif megabytes:
        flags.append(f"--mem={megabytes}")
    return {"component_extra": (tuple(flags),)}


def partition_chooser(given: Values) -> Callable[[Values], str | None] | None:
    """Give the plugin's own choice of a job's partition, if it has a file that describes them."""
    path = given.get("slurm_partition_config") or os.environ.get("SNAKEMAKE_SLURM_PARTITIONS")
    if not path:
        return None
    try:
        from snakemake_executor_plugin_slurm import partitions

        known = partitions.read_partition_file(path)
    except ImportError:
        remedy = "Install snakemake-executor-plugin-slurm, or do without: Jobyard picks one too."
        raise JobyardError("only Snakemake's plugin can read it", remedy, str(path)) from None
    except Exception as error:
        raise JobyardError(str(error), "Correct this file of partitions.", str(path)) from None
    silent = logging.Logger("partitions", logging.CRITICAL)
    return lambda values: partitions.get_best_partition(
        known, SimpleNamespace(name="", resources=values, threads=values["_cores"]), silent
    )


def _layout(values: Values, resources: Resources) -> list[str]:
    """The plugin's flags for nodes, tasks, CPUs and GPUs."""
    nodes, tasks, per_node, per_gpu, cpus_per_gpu, gres, mpi = map(values.get, _LAYOUT)
    flags = {"nodes": nodes, "gres": gres}
    if on_gpus := values.get("gpu") or "gpu" in str(gres):
        flags["ntasks-per-gpu"] = _positive(tasks if per_gpu is None else per_gpu)
    if mpi and bool(tasks) == bool(per_node):
        raise JobyardError(
            "an MPI job needs either tasks or tasks_per_node", "Give it one of them."
        )
    if mpi or not on_gpus:
        flags |= {"ntasks-per-node": per_node} if mpi and per_node else {"ntasks": tasks or 1}
    if cpus := values.get("cpus_per_task"):
        flags["cpus-per-task"] = _positive(cpus) and resources.cores
    elif on_gpus and cpus_per_gpu:
        flags["cpus-per-gpu"] = _positive(cpus_per_gpu)
    else:
        flags["cpus-per-task"] = resources.cores
    if gpus := resources.gpus or values.get("gpu"):
        flags["gpus"] = f"{model}:{gpus}" if (model := values.get("gpu_model")) else gpus
    return [f"--{name}={value}" for name, value in flags.items() if value]


def _positive(value: object) -> object:
    """With a negative number, a rule asks the plugin to leave the flag out."""
    return None if isinstance(value, int) and value < 1 else value


def _words(extra: str) -> list[str]:
    """Split `slurm_extra` as the plugin's shell would. Snakemake's manual has it quoted twice."""
    try:
        words = shlex.split(os.path.expandvars(extra))
        if len(words) == 1 and extra.strip()[0] in "'\"":
            words = shlex.split(words[0])
    except ValueError as error:
        raise JobyardError(f"slurm_extra: {error}", "Quote as in a shell.") from None
    return [word for word in words if word != "--requeue"]  # Jobyard starts such a job again itself
