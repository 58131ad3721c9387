"""Start a job's first process, in a process group of its own."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Final

from jobyard.model.order import Order
from jobyard.model.units import MIB
from jobyard.system.processes import (
    ATTEMPT_MARK,
    BASH,
    THREAD_VARIABLES,
    UMASK,
    adopt_orphans,
    brand,
    inherited_environment,
)
from jobyard.worker.plain import PlainCommands, Redirection

if TYPE_CHECKING:
    from jobyard.worker.call_processes import CallProcesses
    from jobyard.worker.fork_servers import ForkServers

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
    calls: CallProcesses | None = None  # from the first call on

    def __init__(self, adjust: Callable[[dict[bytes, bytes], Order], None] | None = None) -> None:
        """`adjust` changes each job's environment, before the job's own variables are added."""
        self._adjust = adjust
        self._base = inherited_environment() | {b"PWD": os.getcwdb()}
        # Without it, every bash would first look the user up, which takes a tenth of its start.
        self._base.setdefault(b"SHELL", b"/bin/sh")
        self._by_size: dict[tuple[int, int, str], dict[bytes, bytes]] = {}
        self._plain = PlainCommands(os.environ)

    def spawn(self, order: Order, output: int, script_path: str) -> int:
        """Start the process, and return its id.

        `output` receives both streams. `script_path` is used if the command is very long.
        """
        environment = self._environment(order)
        if not order.executable.environment_file or not (mask := environment.get(UMASK.encode())):
            return self._start(order, output, environment, script_path)
        usual = os.umask(int(mask, 8))
        try:
            return self._start(order, output, environment, script_path)
        finally:
            os.umask(usual)

    def _start(
        self, order: Order, output: int, environment: dict[bytes, bytes], script_path: str
    ) -> int:
        brand(order.token)
        if order.executable.values:
            if self.calls is None:
                from jobyard.worker.call_processes import CallProcesses

                self.calls = CallProcesses()
            return self.calls.start_call(order, output, environment)
        if self.calls:
            self.calls.free_gpus(order)
        if order.executable.launcher and not order.executable.step:
            return _launch(order, output, environment, script_path)
        if order.executable.step:
            from jobyard.worker.function import fork_job, preload

            if order.transfers.urls:
                from jobyard.worker.url_staging import run_step
            elif order.cache and order.cache.entry:
                from jobyard.worker.cache_hit import run_step
            else:
                from jobyard.pools.steps import run_step
            if order.executable.preload:
                preload(order.executable.preload)
            return fork_job(lambda: run_step(order), output, environment)
        if order.executable.imports and self._fork_servers:
            return self._fork_servers.start_job(order, output, environment)
        if order.executable.function:
            from jobyard.worker.function import fork_function

            return fork_function(order, output, environment)
        command = order.executable.command
        if not order.executable.environment_file and (plain := self._plain.parse(command)):
            # If this fails, bash explains why in its usual words, or runs a bare script.
            with contextlib.suppress(OSError):
                return _spawn(plain[0], output, environment, plain[1])
        command = _with_trap(order)
        if len(command) <= _LONGEST_ARGUMENT:
            return _spawn([*BASH, "-c", "--", command], output, environment)
        with open(script_path, "w", encoding="utf-8") as script:
            script.write(command)
        return _spawn([*BASH, script_path], output, environment)

    @cached_property
    def _fork_servers(self) -> ForkServers | None:
        from jobyard.worker.fork_servers import ForkServers

        return ForkServers() if adopt_orphans() else None

    def _environment(self, order: Order) -> dict[bytes, bytes]:
        resources, changes = order.resources, order.executable.environment_file
        size = resources.cores // resources.tasks, resources.memory, changes
        if size not in self._by_size:
            if len(self._by_size) > 100:
                self._by_size.clear()
            self._by_size[size] = _changed(self._base, changes) | {
                name.encode(): value.encode() for name, value in size_variables(order).items()
            }
        environment = self._by_size[size].copy()
        environment[_ATTEMPT_MARK] = b"%d" % order.token
        environment[b"JOBYARD_JOB"] = order.job.encode()
        environment[b"JOBYARD_ATTEMPT"] = b"%d" % order.number
        if order.conditions.gpus is not None:
            environment[b"CUDA_VISIBLE_DEVICES"] = ",".join(order.conditions.gpus).encode()
        if order.conditions.checkpoint_folder:
            environment[b"JOBYARD_CHECKPOINT"] = order.conditions.checkpoint_folder.encode()
        if self._adjust:
            self._adjust(environment, order)
        for name, value in order.executable.environment.items():
            environment[name.encode()] = os.fsencode(value)
        return environment


def _changed(environment: dict[bytes, bytes], path: str) -> dict[bytes, bytes]:
    """Apply a file of `export` and `unset` lines, if there is one."""
    if not path:
        return environment
    import shlex

    from jobyard.system.claim import open_fresh

    changed = dict(environment)
    with open_fresh(path) as file:
        for word in shlex.split(os.fsdecode(file.read()))[1::2]:
            name, is_set, value = os.fsencode(word).partition(b"=")
            changed.pop(name, None)
            changed.update({name: value} if is_set else {})
    return changed


def size_variables(order: Order) -> dict[str, str]:
    threads = str(max(1, order.resources.cores // order.resources.tasks))
    return dict.fromkeys((*THREAD_VARIABLES, "JOBYARD_CORES"), threads) | {
        "JOBYARD_MEMORY_MB": str(order.resources.memory // MIB)
    }


def _with_trap(order: Order) -> str:
    """The command, with a trap: a checkpoint's warning is for its programs, not their shell."""
    trap = f"trap : {order.conditions.checkpoint.signal}; " if order.conditions.checkpoint else ""
    return trap + order.executable.command


def _launch(order: Order, output: int, environment: dict[bytes, bytes], script_path: str) -> int:
    from base64 import b64encode

    with open(script_path, "wb") as script:
        script.write(
            b64encode(order.executable.argument)
            if order.executable.function
            else _with_trap(order).encode()
        )
    return _spawn(["bash", "--norc", *order.executable.launcher, script_path], output, environment)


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
