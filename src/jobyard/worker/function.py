"""Run a Python function as a job, in a process forked from the worker."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import signal
import sys
from collections.abc import Callable
from functools import cache

from jobyard.model.messages import Order
from jobyard.worker.call import run_call


def fork_function(order: Order, output: int, environment: dict[bytes, bytes]) -> int:
    # Loaded once here, so that no forked job has to.
    import cloudpickle  # noqa: F401

    import jobyard.model.context  # noqa: F401

    if order.preload:
        preload(order.preload)
    return fork_job(lambda: run_call(order.function, order.argument), output, environment)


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
