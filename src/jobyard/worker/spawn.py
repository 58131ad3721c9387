"""Start a job's first process, in a process group of its own."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Sequence
from typing import Final

from jobyard.model.messages import Order
from jobyard.model.units import MIB
from jobyard.worker.plain import PlainCommands, Redirection
from jobyard.worker.processes import ATTEMPT_MARK, brand, inherited_environment

THREAD_VARIABLES: Final = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "JULIA_NUM_THREADS",
)
# Debian's bash reads ~/.bashrc even for -c if it seems to have been started by sshd.
BASH: Final = ("bash", "--norc", "-euo", "pipefail")

_ATTEMPT_MARK: Final = ATTEMPT_MARK.encode()
_LONGEST_ARGUMENT: Final = 30_000  # characters; Linux takes 128 KiB
# Python ignores some of these, and `nohup` or `&` others; a job expects the defaults.
_RESTORED_SIGNALS: Final = (
    signal.SIGPIPE,
    signal.SIGXFSZ,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGHUP,
)


class Spawner:
    def __init__(self) -> None:
        self._base = inherited_environment() | {b"PWD": os.getcwdb()}
        # Without it, every bash would first look the user up, which takes a tenth of its start.
        self._base.setdefault(b"SHELL", b"/bin/sh")
        self._by_size: dict[tuple[int, int], dict[bytes, bytes]] = {}
        self._plain = PlainCommands(os.environ)

    def spawn(self, order: Order, output: int, script_path: str) -> int:
        """`output` receives both streams. `script_path` is used if the command is very long."""
        environment = self._environment(order)
        brand(order.token)
        if order.launcher and not order.step:
            return _launch(order, output, environment, script_path)
        if order.step:
            from jobyard.worker.function import fork_job, preload

            if order.urls:
                from jobyard.worker.url_staging import run_step
            else:
                from jobyard.buffers.steps import run_step
            if order.preload:
                preload(order.preload)
            return fork_job(lambda: run_step(order), output, environment)
        if order.function:
            from jobyard.worker.function import fork_function

            return fork_function(order, output, environment)
        command = order.command
        if plain := self._plain.parse(command):
            # If this fails, bash explains why in its usual words, or runs a bare script.
            with contextlib.suppress(OSError):
                return _spawn(plain[0], output, environment, plain[1])
        command = _shielded(order)
        if len(command) <= _LONGEST_ARGUMENT:
            return _spawn([*BASH, "-c", "--", command], output, environment)
        with open(script_path, "w", encoding="utf-8") as script:
            script.write(command)
        return _spawn([*BASH, script_path], output, environment)

    def _environment(self, order: Order) -> dict[bytes, bytes]:
        size = order.resources.cores // order.resources.tasks, order.resources.memory
        if size not in self._by_size:
            if len(self._by_size) > 100:
                self._by_size.clear()
            self._by_size[size] = self._base | {
                name.encode(): value.encode() for name, value in size_variables(order).items()
            }
        environment = self._by_size[size].copy()
        environment[_ATTEMPT_MARK] = b"%d" % order.token
        environment[b"JOBYARD_JOB"] = order.job.encode()
        environment[b"JOBYARD_ATTEMPT"] = b"%d" % order.number
        if order.gpus is not None:
            environment[b"CUDA_VISIBLE_DEVICES"] = ",".join(order.gpus).encode()
        if order.checkpoint_folder:
            environment[b"JOBYARD_CHECKPOINT"] = order.checkpoint_folder.encode()
        for name, value in order.environment.items():
            environment[name.encode()] = os.fsencode(value)
        return environment


def size_variables(order: Order) -> dict[str, str]:
    threads = str(max(1, order.resources.cores // order.resources.tasks))
    return dict.fromkeys((*THREAD_VARIABLES, "JOBYARD_CORES"), threads) | {
        "JOBYARD_MEMORY_MB": str(order.resources.memory // MIB)
    }


def _shielded(order: Order) -> str:
    """A checkpoint's warning is meant for the job's programs, not their shell."""
    trap = f"trap : {order.checkpoint.signal}; " if order.checkpoint else ""
    return trap + order.command


def _launch(order: Order, output: int, environment: dict[bytes, bytes], script_path: str) -> int:
    from base64 import b64encode

    with open(script_path, "wb") as script:
        script.write(b64encode(order.argument) if order.function else _shielded(order).encode())
    return _spawn(["bash", "--norc", *order.launcher, script_path], output, environment)


def _spawn(
    argv: list[str],
    output: int,
    environment: dict[bytes, bytes],
    redirections: Sequence[Redirection] = (),
) -> int:
    capture = (os.POSIX_SPAWN_DUP2, output, 1), (os.POSIX_SPAWN_DUP2, output, 2)
    return os.posix_spawnp(
        argv[0],
        argv,
        environment,
        file_actions=(*capture, *redirections),
        setpgroup=0,
        setsigdef=_RESTORED_SIGNALS,
    )
