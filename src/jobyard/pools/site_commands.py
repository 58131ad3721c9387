"""Run the commands that a site gives a pool, and bound each step in time."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Final

from jobyard.model.errors import JobyardError
from jobyard.model.pool import Pool
from jobyard.model.pool_ledger import Entry
from jobyard.model.units import format_duration
from jobyard.pools.folder import Folder, root_of
from jobyard.system import processes
from jobyard.transfer.copying import CopyError

_LONGEST_ERROR: Final = 500
_running: set[int] = set()


class Interrupted(BaseException):
    """A signal has ended a step. It is no `Exception`, so that no ordinary handler swallows it."""


class CommandError(CopyError):
    pass


FAILURES: Final = (OSError, CopyError, JobyardError, Interrupted)


def message_of(error: BaseException) -> str:
    return error.problem if isinstance(error, JobyardError) else str(error)


def run_command(pool: Pool, name: str, entry: Entry | None = None, **more: str) -> str:
    """Run one of the pool's commands, if it has that one, and return what it printed."""
    if not (command := getattr(pool.commands, name)):
        return ""
    root = root_of(pool)
    values = {"pool": pool.name, "pool_path": root, **more}
    if entry:
        values |= {"buffer": Folder(root, entry.key).data, "buffer_size": str(entry.size)}
        values |= {"buffer_name": entry.name or entry.key, "job": entry.job}
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            [*processes.BASH, "-c", command],
            env=os.environ | {f"JOBYARD_{key.upper()}": value for key, value in values.items()},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            process_group=0,
        )
        _running.add(process.pid)
        status = process.wait()
        _running.discard(process.pid)
        output.seek(0)
        errors.seek(0)
        printed, complaint = (file.read().decode(errors="replace") for file in (output, errors))
    if status:
        text = " ".join((complaint.strip() or printed).split())[-_LONGEST_ERROR:]
        raise CommandError(f"{name} exited with {status}" + f": {text}" * bool(text))
    return printed


@contextlib.contextmanager
def time_limit(pool: Pool, setting: str) -> Iterator[None]:
    """Interrupt the block after one of the pool's timeouts.

    It works only on the main thread. No command outlives the block.
    """
    seconds = getattr(pool, setting)

    def expire(*_: object) -> None:
        _kill_commands()
        raise Interrupted(f"it timed out after {format_duration(seconds)}, its {setting}")

    previous = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        _kill_commands()


def stop_on_signal() -> None:
    def stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_IGN)
        _kill_commands()
        raise Interrupted("it was stopped")

    signal.signal(signal.SIGTERM, stop)


@contextlib.contextmanager
def without_stopping() -> Iterator[None]:
    """Ignore SIGTERM, which may come just after the one that has ended a command."""
    previous = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _kill_commands() -> None:
    processes.send([-pid for pid in tuple(_running)], signal.SIGKILL)
    _running.clear()
