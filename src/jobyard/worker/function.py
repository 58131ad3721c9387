"""Run a Python function as a job, in a process forked from the worker."""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

# Loaded once here, so that no forked job has to.
import cloudpickle  # noqa: F401

import jobyard.model.context  # noqa: F401
from jobyard.model.messages import Order


def fork_function(order: Order, output: int, environment: dict[bytes, bytes]) -> int:
    # A signal must not reach the child while it still has the worker's handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        if not (pid := os.fork()):
            status = 1
            try:
                _become_job(output, environment)
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                status = _run(order)
            finally:
                os._exit(status)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    with contextlib.suppress(OSError):
        os.setpgid(pid, pid)  # the child does the same; whichever is first counts
    return pid


def _become_job(output: int, environment: dict[bytes, bytes]) -> None:
    os.setpgid(0, 0)
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout = open(1, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    os.environb.clear()
    os.environb.update(environment)


def _run(order: Order) -> int:
    try:
        with open(order.function, "rb") as file:
            sys.path[:] = pickle.load(file)
            function = pickle.load(file)
        _restore_module(function)
        function(pickle.loads(order.argument))
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return (stop.code or 0) & 0xFF
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        traceback.print_exception(error.with_traceback(getattr(error.__traceback__, "tb_next")))  # noqa: B009
        return 1
    finally:
        _finish_like_python()
    return 0


def _restore_module(function: Callable[..., Any]) -> None:
    """Let `multiprocessing` find the workflow's helpers by name."""
    names = getattr(function, "__globals__", None)
    if names and (names["__name__"] == "__main__" or names["__name__"] not in sys.modules):
        module = sys.modules[names["__name__"]] = ModuleType(names["__name__"])
        vars(module).update(names)


def _finish_like_python() -> None:
    """`os._exit` would cut short threads and exit handlers that may still be writing."""
    if threading := sys.modules.get("threading"):
        threading._shutdown()
    atexit._run_exitfuncs()
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
