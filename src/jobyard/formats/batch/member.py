"""One job of a script, as the script sees it: its variables, and the `%` symbols in file names."""

from __future__ import annotations

import os
import re
from shlex import quote
from typing import Final

from msgspec import Struct

from jobyard.formats.batch.request import Request
from jobyard.model.resources import Resources
from jobyard.model.units import MIB

_NO_TASK: Final = 4294967294  # what Slurm puts for %a outside an array
_SLURM_SYMBOL: Final = re.compile(r"%(\d{0,2})([%AabjJNnstux])")
_OAR_SYMBOL: Final = re.compile(r"%()(jobid|jobname)%")
_HOST: Final = '"$(uname -n | cut -d. -f1)"'


class Member(Struct, frozen=True):
    """Methods give words for the shell, since some values are known only on the node."""

    request: Request
    array_id: int
    position: int  # in the array
    is_native: bool  # it has an allocation to itself, from the scheduler that it was written for

    @property
    def task(self) -> int | None:
        return self.request.tasks[self.position] if self.request.tasks else None

    @property
    def job_id(self) -> str:
        if self.is_native:
            return '"$SLURM_JOB_ID"' if self.request.scheduler == "slurm" else '"$OAR_JOB_ID"'
        return str(self.array_id + (self.task or 0))

    def variables(self, resources: Resources, code: str) -> dict[str, str]:
        """`code` is searched for the names that would mislead MPI libraries if always set."""
        of_scheduler = self._of_slurm if self.request.scheduler == "slurm" else self._of_oar
        usual, rare = of_scheduler(resources)
        return usual | {name: word for name, word in rare.items() if name in code}

    def array_variables(self) -> dict[str, str]:
        """Those that describe the whole array, and so change when it grows."""
        if not (tasks := self.request.tasks) or self.request.scheduler != "slurm":
            return {}
        step = tasks[1] - tasks[0] if len(tasks) > 1 else 1
        values = {"COUNT": len(tasks), "MIN": tasks[0], "MAX": tasks[-1], "STEP": step}
        return {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in values.items()}

    def directive_symbols(self) -> dict[str, str]:
        """Plain values, for burst buffer directives."""
        from getpass import getuser

        task = _NO_TASK if self.task is None else self.task
        return {
            "%": "%",
            "A": str(self.array_id),
            "a": str(task),
            "b": str(task % 10),
            "d": os.path.abspath(self.request.folder),
            "x": self.request.name,
            "j": str(self.array_id + (self.task or 0)),
            "u": getuser(),
        }

    def file_name(self, pattern: str) -> str:
        for_slurm = self.request.scheduler == "slurm"
        if for_slurm and "\\" in pattern:  # it switches the symbols off
            return quote(pattern.replace("\\", ""))
        first, *rest = (_SLURM_SYMBOL if for_slurm else _OAR_SYMBOL).split(pattern)
        words = [first and quote(first)]
        for width, symbol, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            word = self._symbol(symbol)
            if width and symbol in "AabjJnt":
                word = f'"$(printf %0{min(int(width), 10)}d {word})"'
            words += word, text and quote(text)
        return "".join(words)

    def _symbol(self, symbol: str) -> str:
        task = _NO_TASK if self.task is None else self.task
        name = quote(self.request.name)
        return {
            "%": "%",
            "a": str(task),
            "b": str(task % 10),
            "x": name,
            "jobname": name,
            "N": _HOST,
            "n": "0",
            "t": "0",
            "s": "batch",
            "u": '"$(id -un)"',
            "A": self.job_id if self.task is None else str(self.array_id),
        }.get(symbol, self.job_id)

    def _of_slurm(self, resources: Resources) -> tuple[dict[str, str], dict[str, str]]:
        usual = {"SLURM_JOB_NAME": quote(self.request.name), "SLURM_SUBMIT_DIR": '"$PWD"'}
        if self.task is not None:
            usual["SLURM_ARRAY_JOB_ID"] = str(self.array_id)
            usual["SLURM_ARRAY_TASK_ID"] = str(self.task)
            usual |= self.array_variables()
        if self.is_native:
            return usual, {}
        own = self.request.resources
        tasks = own.nodes * own.tasks
        usual |= {
            "SLURM_JOB_ID": self.job_id,
            "SLURM_CPUS_PER_TASK": str(own.cores // own.tasks),
            "SLURM_CPUS_ON_NODE": str(resources.cores),
            "SLURM_JOB_CPUS_PER_NODE": str(resources.cores),
            "SLURM_JOB_NUM_NODES": "1",
            "SLURM_NTASKS": str(tasks),
            "SLURM_NTASKS_PER_NODE": str(tasks),
        }
        rare = {
            "SLURM_JOBID": self.job_id,
            "SLURM_NPROCS": str(tasks),
            "SLURM_NNODES": "1",
            **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURMD_NODENAME"), _HOST),
            **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0"),
            "SLURM_TASKS_PER_NODE": str(tasks),
            "SLURM_SUBMIT_HOST": quote(os.uname().nodename),
            "SLURM_JOB_USER": '"$(id -un)"',
            "SLURM_GPUS_ON_NODE": str(resources.gpus),
            "SLURM_HET_SIZE": str(1 + len(own.components)),
        }
        if resources.memory:
            usual["SLURM_MEM_PER_NODE"] = str(resources.memory // MIB)
            rare["SLURM_MEM_PER_CPU"] = str(resources.memory // MIB // resources.cores)
        return usual, rare

    def _of_oar(self, resources: Resources) -> tuple[dict[str, str], dict[str, str]]:
        usual = {
            "OAR_JOB_NAME": quote(self.request.name),
            "OAR_ARRAY_ID": str(self.array_id),
            "OAR_ARRAY_INDEX": str(self.task or 1),
        }
        rare = {
            **dict.fromkeys(("OAR_WORKDIR", "OAR_O_WORKDIR", "OAR_WORKING_DIRECTORY"), '"$PWD"'),
            "OAR_ARRAYID": str(self.array_id),
            "OAR_ARRAYINDEX": str(self.task or 1),
        }
        if not self.is_native:
            usual["OAR_JOB_ID"] = rare["OAR_JOBID"] = self.job_id
            rare["OAR_USER"] = '"$(id -un)"'
            rare["OAR_JOB_WALLTIME_SECONDS"] = str(round(resources.time or 0))
        return usual, rare
