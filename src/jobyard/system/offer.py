"""Find out what an allocation has been given, from what its scheduler leaves in the environment."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections import Counter
from collections.abc import Mapping
from typing import Final

from jobyard.model.errors import JobyardError
from jobyard.model.messages import Offer
from jobyard.model.units import MIB, parse_duration
from jobyard.system import machine

_NODE_FILES: Final = ("OAR_NODEFILE", "PBS_NODEFILE", "LSB_DJOB_HOSTFILE")  # a line for each core
_LAST_MINUTE: Final = 60.0  # seconds kept for stopping jobs and writing their receipts


def find_offer(cores: int = 0, memory: int = 0, seconds: float = 0.0) -> Offer:
    """Work out the cores, memory, GPUs and time that this allocation has.

    The arguments are what was asked for, where that is known; they take precedence.
    """
    environment, advertised = os.environ, _machine_ad()
    cores = cores or _cores(environment, advertised) or machine.cores()
    megabytes = (
        _number(environment.get("SLURM_MEM_PER_NODE"))
        or _number(environment.get("SLURM_MEM_PER_CPU")) * cores
        or _number(advertised.get("Memory"))
    )
    memory = memory or megabytes * MIB or machine.memory()
    left = min(filter(None, (seconds, _time_left(environment, ask=not seconds))), default=0.0)
    left -= min(_LAST_MINUTE, left / 10)
    # Slurm leaves the variable unset for a job that has no GPU, even on a node that has some.
    hidden = "SLURM_JOB_ID" in environment and "CUDA_VISIBLE_DEVICES" not in environment
    gpus = () if hidden else machine.gpus()
    return Offer(cores, memory, gpus, left or None, time.time() + left if left else None)


def widen_to_grant(offer: Offer, headroom: int) -> None:
    """Have a pilot of ours offer what Slurm gave it, which may be a whole node."""
    granted = find_offer(seconds=1)
    offer.cores = max(offer.cores, granted.cores)
    offer.memory = max(offer.memory, granted.memory - headroom)


def slurm_job() -> str:
    """The id of the Slurm job that this process is in, if any, and whose id that is."""
    job, cluster = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_CLUSTER_NAME", "")
    return f"{job} {slurm_owner(cluster)}" if job else ""


def slurm_owner(cluster: str) -> str:
    return f"{os.getuid()}@{cluster.lower()}"


def listed_nodes() -> dict[str, int]:
    """The cores on each node, where the scheduler lists them in a file."""
    for variable in _NODE_FILES:
        with contextlib.suppress(KeyError, OSError), open(os.environ[variable]) as file:
            # OpenPBS writes a line for each MPI process, which may have many cores.
            least = _number(os.environ.get("NCPUS")) if variable == "PBS_NODEFILE" else 0
            return {node: max(n, least) for node, n in Counter(file.read().split()).items()}
    with contextlib.suppress(KeyError, OSError), open(os.environ["PE_HOSTFILE"]) as file:
        return {row[0]: _number(row[1]) for row in map(str.split, file) if len(row) > 1}
    return {}


def _cores(environment: Mapping[str, str], advertised: Mapping[str, str]) -> int:
    return (
        _number(environment.get("SLURM_CPUS_ON_NODE"))
        or _number(advertised.get("Cpus"))
        or next(iter(listed_nodes().values()), 0)
        or _number(environment.get("NSLOTS"))
    )


def _time_left(environment: Mapping[str, str], *, ask: bool) -> float:
    """The seconds that the allocation has left; 0 if no limit can be found."""
    if end := _number(environment.get("SLURM_JOB_END_TIME")):
        return max(1.0, end - time.time())
    if ask and (job := environment.get("SLURM_JOB_ID")):
        with contextlib.suppress(JobyardError):
            text = _ask("squeue", "-h", "-j", job, "-o", "%L").strip()
            return parse_duration(f"0:{text}" if text.count(":") == 1 else text)
    limit = _number(environment.get("OAR_JOB_WALLTIME_SECONDS") or environment.get("PBS_WALLTIME"))
    if ask and not limit and (job := environment.get("PBS_JOBID")):  # only Torque sets a variable
        stated = re.search(r"Resource_List\.walltime = (\d+:\d\d:\d\d)", _ask("qstat", "-f", job))
        limit = round(parse_duration(stated[1])) if stated else 0
    for variable in _NODE_FILES if limit else ():
        with contextlib.suppress(KeyError, OSError):  # the file was written when the job began
            return max(1.0, limit - max(0.0, time.time() - os.path.getmtime(environment[variable])))
    return limit


def _ask(*argv: str) -> str:
    """What a scheduler's command prints. Nothing if this node lacks it, or it hangs."""
    import subprocess

    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(argv, capture_output=True, text=True, timeout=30).stdout
    return ""


def _machine_ad() -> dict[str, str]:
    with contextlib.suppress(KeyError, OSError), open(os.environ["_CONDOR_MACHINE_AD"]) as file:
        return dict(re.findall(r"^(Cpus|Memory) = (\d+)$", file.read(), re.MULTILINE))
    return {}


def _number(text: str | None) -> int:
    return int(text) if text and text.isdecimal() else 0
