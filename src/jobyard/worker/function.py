"""Run a Python function as a job, in a process forked from the worker."""

from __future__ import annotations

import _thread
import contextlib
import faulthandler
import gc
import importlib
import os
import signal
import sys
from collections.abc import Callable, Hashable
from functools import cache, partial
from itertools import takewhile
from types import FunctionType, ModuleType
from typing import Final
from weakref import WeakValueDictionary

from jobyard.formats.user_code import is_users
from jobyard.model.order import Order
from jobyard.system.processes import brand
from jobyard.worker.call import reseed, run_call

# The variables that differ from job to job, and that no package reads as it is imported.
_OWN_VARIABLES: Final = (
    *(b"JOBYARD_" + name for name in (b"TOKEN", b"JOB", b"ATTEMPT", b"CHECKPOINT", b"MEMORY_MB")),
    b"SLURM_MEM_PER_NODE",
)


def fork_function(order: Order, output: int, environment: dict[bytes, bytes]) -> int:
    import_runtime()
    executable = order.executable
    if executable.preload:
        preload(executable.preload)
    body = partial(run_as_script, executable.function, executable.argument)
    return fork_job(body, output, environment)


def import_runtime() -> None:
    """Import what every function needs, so that no forked job has to."""
    import ctypes  # noqa: F401

    import cloudpickle  # noqa: F401

    import jobyard.model.context  # noqa: F401


def fork_job(body: Callable[[], int], output: int, environment: dict[bytes, bytes]) -> int:
    # A signal must not reach the child while it still has the worker's handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        if not (pid := os.fork()):
            status = 1
            try:
                _become_job(output, environment)
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                status = body()
            finally:
                os._exit(status)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    with contextlib.suppress(OSError):
        os.setpgid(pid, pid)  # the child does the same; whichever is first counts
    return pid


@cache
def preload(module: str) -> None:
    with contextlib.suppress(Exception):  # the job meets the same error, and reports it
        importlib.import_module(module)
    gc.freeze()  # or each job's first collection would copy every page


def run_as_script(function_file: str, argument: bytes) -> int:
    """Call the function, with the start and the end of an interpreter of its own."""
    import ctypes

    gc.freeze()  # the worker's files are not the job's to flush
    last_inherited = next(reversed(sys.modules))  # to list them all would copy their pages
    if signal.getsignal(signal.SIGINT) is signal.SIG_DFL:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    reseed()
    status = run_call(function_file, argument)
    own = {*takewhile(last_inherited.__ne__, reversed(sys.modules)), "__main__"}
    if _thread._count() == 0 and _unload(own):
        ctypes.pythonapi.exit(status)  # C's, which closes the streams of C libraries
    # Python's real exit closes what is still open, such as a gzip file. Taking the worker's
    # modules apart too would only cost time.
    for name in sys.modules.keys() - {*own, "sys", "builtins"}:
        del sys.modules[name]
    ctypes.pythonapi.Py_Exit(status)
    return status


def _unload(names: set[str]) -> bool:
    """Free the job's modules. True if that has left Python's slow exit nothing to close."""
    modules = WeakValueDictionary(
        {name: sys.modules.pop(name) for name in names if type(sys.modules.get(name)) is ModuleType}
    )
    gc.collect(1)  # a full one would touch far more pages
    sys.modules.update(modules)
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    return not any(map(_may_hold_files, gc.get_objects()))


def _may_hold_files(value: object) -> bool:
    if type(value) is FunctionType:  # through its globals
        return is_users(value.__code__.co_filename)
    if type(value) is ModuleType:
        return value.__name__ not in sys.stdlib_module_names
    return hasattr(type(value), "__del__")


def split_environment(environment: dict[bytes, bytes]) -> tuple[Hashable, dict[bytes, bytes]]:
    """Give what a process must have had from its start, and what it can take on for each job."""
    lasting = environment.copy()
    own = {name: lasting.pop(name) for name in _OWN_VARIABLES if name in lasting}
    return (*lasting, *lasting.values()), own


def become_attempt(token: int, variables: dict[bytes, bytes], output: int) -> None:
    """Make a process that the worker has kept an attempt's own. Closes `output`."""
    brand(token)
    if b"JOBYARD_CHECKPOINT" not in variables:
        os.environb.pop(b"JOBYARD_CHECKPOINT", None)
    os.environb.update(variables)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)


def _become_job(output: int, environment: dict[bytes, bytes]) -> None:
    os.setpgid(0, 0)
    faulthandler.disable()
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout = open(1, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    os.environb.clear()
    os.environb.update(environment)
