"""Keep the jobs that share a pilot from misleading, delaying or failing each other."""

from __future__ import annotations

import math
import os
import re
import signal
from collections.abc import Iterable
from typing import Final

from jobyard.model.order import Order
from jobyard.model.outcome import SHARED_MEMORY, Cause, Outcome
from jobyard.model.units import MIB
from jobyard.system import kernel
from jobyard.worker.running import Running

_BY_ITSELF: Final = (Cause.SUCCESS, Cause.SIGNAL, Cause.EXIT_CODE)  # and not by our limits
_TASK_PROLOG: Final = os.path.join(os.path.dirname(__file__), "task_prolog.sh").encode()
_CORE_COUNTS: Final = (
    b"SLURM_CPUS_PER_TASK",
    b"SRUN_CPUS_PER_TASK",
    b"SLURM_CPUS_ON_NODE",
    b"SLURM_JOB_CPUS_PER_NODE",
)
_TASK_COUNTS: Final = (
    b"SLURM_NTASKS",
    b"SLURM_NPROCS",
    b"SLURM_NTASKS_PER_NODE",
    b"SLURM_TASKS_PER_NODE",
)
# A step then waits for no other, and is as free to use any of the pilot's cores as its job is.
_SHARED_STEPS: Final = {b"SLURM_OVERLAP": b"1", b"SLURM_WHOLE": b"1", b"SLURM_CPU_BIND": b"none"}


def narrow_slurm_variables(environment: dict[bytes, bytes], order: Order) -> None:
    """Have Slurm's variables describe the job, and not the pilot that it runs in."""
    tasks = order.resources.tasks
    cores = b"%d" % max(1, order.resources.cores // tasks)
    environment |= dict.fromkeys(_CORE_COUNTS, cores) | _SHARED_STEPS
    environment |= dict.fromkeys(environment.keys() & _TASK_COUNTS, b"%d" % tasks)
    if each := environment.get(b"SLURM_TRES_PER_TASK"):  # srun aborts if the two disagree
        environment[b"SLURM_TRES_PER_TASK"] = re.sub(rb"(?<=\bcpu[=:])\d+", cores, each)
    if memory := order.memory:
        environment[b"SLURM_MEM_PER_NODE"] = b"%d" % math.ceil(memory / MIB)
        environment.pop(b"SLURM_MEM_PER_CPU", None)
    if order.conditions.gpus is not None:
        environment[b"JOBYARD_GPUS"] = ",".join(order.conditions.gpus).encode()
    if os.access(_TASK_PROLOG, os.X_OK):
        environment.setdefault(b"SLURM_TASK_PROLOG", _TASK_PROLOG)


class Neighbours:
    """Tells which of a pilot's jobs a shortage of memory may have hit.

    The kernel only counts its kills, and a job may hide that it has lost a process.
    """

    def __init__(self) -> None:
        self._kills = kernel.oom_kills() or 0
        self._are_all_ours = kernel.has_own_control_group()
        self._has_had_company: dict[int, bool] = {}  # by token, for the jobs that run
        self._suspects: set[int] = set()
        self._is_taken = False  # by a job that must run by itself

    def admit(self, order: Order) -> bool:
        return not (self._is_taken or order.conditions.is_isolated)

    def note_start(self, order: Order) -> None:
        company = self._has_had_company
        if len(company) == 1:
            company[next(iter(company))] = True
        company[order.token] = bool(company)
        self._is_taken = order.conditions.is_isolated

    def judge(self, token: int, outcome: Outcome, others: Iterable[Running]) -> None:
        """Correct a job's outcome. Only one that had the pilot to itself is blamed."""
        had_company, self._is_taken = self._has_had_company.pop(token), False
        by_itself = outcome.cause in _BY_ITSELF
        was_killed = by_itself and signal.SIGKILL in (
            outcome.signal,
            (outcome.exit_code or 0) - 128,
        )
        is_hit = token in self._suspects
        self._suspects.discard(token)
        if self._are_all_ours or was_killed:
            before, self._kills = self._kills, kernel.oom_kills() or 0
            is_hit |= self._kills > before
            if self._are_all_ours and self._kills - before > was_killed:  # it explains one
                self._suspects.update(self._has_had_company)
        # The count leaves out srun's steps, and programs that give up for want of memory.
        if outcome.cause is not Cause.SUCCESS:
            is_hit |= any(0 < one.order.memory < one.peak_memory for one in others)
        if is_hit and by_itself and had_company:
            outcome.cause, outcome.detail = Cause.PREEMPTED, SHARED_MEMORY
        elif is_hit and by_itself:
            outcome.cause, outcome.detail = Cause.OUT_OF_MEMORY, "the kernel killed a process"
