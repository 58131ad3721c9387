"""One job of a script, as the script sees it: its variables, and the `%` symbols in file names."""

from __future__ import annotations

import os
import re
from shlex import quote
from typing import Final

from msgspec import Struct

from jobyard.formats.batch.request import ScriptRequest
from jobyard.model.resources import Resources
from jobyard.model.units import MIB

_NO_TASK: Final = 4294967294  # what Slurm puts for %a outside an array
_SLURM_SYMBOL: Final = re.compile(r"%(\d{0,2})([%AabjJNnstux])")
_OAR_SYMBOL: Final = re.compile(r"%()(jobid|jobname)%")
_HOST: Final = '"$(uname -n | cut -d. -f1)"'


class Member(Struct, frozen=True):
    """One task of a script's array, or its only job.

    Its methods return shell words, since some values are known only on the node.
    """

    request: ScriptRequest
    array_id: int
    position: int  # in the array
    is_native: bool = False  # it has an allocation to itself, from the scheduler of its dialect
    number: int = 0  # the job id that Jobyard gives this attempt
    restarts: int = 0
    path: str = ""  # of the script

    @property
    def task(self) -> int | None:
        return self.request.tasks[self.position] if self.request.tasks else None

    @property
    def job_id(self) -> str:
        if self.is_native:
            return '"$SLURM_JOB_ID"' if self.request.scheduler == "slurm" else '"$OAR_JOB_ID"'
        return str(self.number)

    def misleading_variables(self) -> list[str]:
        """The variables to unset, as they describe Jobyard's own submission and not this job."""
        names = ["${!SLURM_ARRAY_@}", "SLURM_RESTART_COUNT"]
        if not self.request.counts_tasks:  # with these, `srun -N1` would start them all
            names += "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SRUN_CPUS_PER_TASK"
        return names

    def for_stand_ins(self, resources: Resources) -> dict[str, str]:
        """What `shell/stand_in.sh` is told of the job."""
        own = self.request.resources
        parts = (f"{one.nodes}:{one.nodes * one.tasks}" for one in (own, *own.components))
        if self.is_native:
            return {"NATIVE": "1", "NODE": '"${SLURMD_NODENAME:-}"'}
        return {
            "NATIVE": "0",
            "NODES": self._hosts,
            "PARTS": quote(" ".join(parts)),
            "CORES": str(resources.nodes * resources.cores),
            "TIME": str(round(resources.time or 0)),
            "ORIGINAL": '"$PWD"/' * (self.path[:1] != "/") + quote(self.path),
        }

    def reuses_number(self, pattern: str) -> bool:
        """Whether a log's name has a job id that, unlike Slurm's, may have been used before."""
        symbols = {match[2] for match in _SLURM_SYMBOL.finditer(pattern)}
        if symbols & {"j", "J"} or ("A" in symbols and self.task is None):
            return not self.is_native
        return {"A", "a"} <= symbols

    @property
    def _hosts(self) -> str:
        """The list of nodes, which names this machine once for each."""
        nodes = self.request.resources.nodes
        return _HOST + f'"$(printf ,{_HOST}%.0s {{2..{nodes}}})"' * (nodes > 1)

    def variables(self, resources: Resources, code: str) -> dict[str, str]:
        """The scheduler's variables for this job.

        Those that would mislead MPI libraries are set only if `code` names them.
        """
        of_scheduler = self._of_slurm if self.request.scheduler == "slurm" else self._of_oar
        usual, rare = of_scheduler(resources)
        return usual | {name: word for name, word in rare.items() if name in code}

    def array_variables(self) -> dict[str, str]:
        """The variables that describe the whole array, and so change when it grows."""
        if not (tasks := self.request.tasks) or self.request.scheduler != "slurm":
            return {}
        step = tasks[1] - tasks[0] if len(tasks) > 1 else 1
        values = {"COUNT": len(tasks), "MIN": tasks[0], "MAX": tasks[-1], "STEP": step}
        return {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in values.items()}

    def directive_symbols(self) -> dict[str, str]:
        """The value of each `%` symbol in burst buffer directives, as plain text."""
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
        """Fill in the `%` symbols of a stream's file name."""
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
        """Slurm's variables: those that are always set, and those set only if named."""
        usual = {"SLURM_JOB_NAME": quote(self.request.name), "SLURM_SUBMIT_DIR": '"$PWD"'}
        if self.task is not None:
            usual["SLURM_ARRAY_JOB_ID"] = str(self.array_id)
            usual["SLURM_ARRAY_TASK_ID"] = str(self.task)
            usual |= self.array_variables()
        if self.restarts:
            usual["SLURM_RESTART_COUNT"] = str(self.restarts)
        if not self.request.inherits:  # srun then passes on no more than sbatch did
            names = [*self.request.passed, *self.request.exports]
            usual["SLURM_EXPORT_ENV"] = ",".join(names) or "NONE"
        if self.is_native:
            return usual, {}
        usual["TMPDIR"] = '"${TMPDIR:-/tmp}"'  # or `cd $TMPDIR` would go to the home folder
        own = self.request.resources
        node = own if own.nodes > 1 or own.components else resources
        tasks, times = own.nodes * own.tasks, f"(x{own.nodes})" * (own.nodes > 1)
        usual |= {
            "SLURM_JOB_ID": self.job_id,
            "SLURM_CPUS_PER_TASK": str(own.cores // own.tasks),
            "SLURM_CPUS_ON_NODE": str(node.cores),
            "SLURM_JOB_CPUS_PER_NODE": quote(f"{node.cores}{times}"),
            "SLURM_JOB_NUM_NODES": str(own.nodes),
        }
        rare = {
            "SLURM_JOBID": self.job_id,
            "SLURM_NNODES": str(own.nodes),
            **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), self._hosts),
            "SLURMD_NODENAME": _HOST,
            **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0"),
            "SLURM_TASKS_PER_NODE": quote(f"{own.tasks}{times}"),
            "SLURM_SUBMIT_HOST": quote(os.uname().nodename),
            "SLURM_JOB_USER": '"$(id -un)"',
            "SLURM_GPUS_ON_NODE": str(node.gpus),
            "SLURM_HET_SIZE": str(1 + len(own.components)),
        }
        for name, value in self.request.placement_variables().items():
            first, is_list, _ = value.partition(",")  # a pilot knows which partition it got
            rare[name] = f"${{{name}:-{quote(first)}}}" if is_list else quote(value)
        if self.request.counts_tasks:
            usual |= {"SLURM_NTASKS": str(tasks), "SLURM_NTASKS_PER_NODE": str(own.tasks)}
            rare["SLURM_NPROCS"] = str(tasks)
        if node.memory:
            usual["SLURM_MEM_PER_NODE"] = str(node.memory // MIB)
            rare["SLURM_MEM_PER_CPU"] = str(node.memory // MIB // node.cores)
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
