"""Write the scripts that open a shell where a job's command would run.

They follow the job's own order, so the shell cannot differ from what a worker would set up.
"""

from __future__ import annotations

import contextlib
import os
import sys
from base64 import b64encode
from collections.abc import Iterator, Sequence
from pathlib import Path
from shlex import join, quote

from msgspec import structs

from jobyard.control.orders import OrderBuilder
from jobyard.control.planning import Plan, foreseen_resources
from jobyard.control.tracker import AttemptTracker
from jobyard.model import layout
from jobyard.model.job import Job, Setting
from jobyard.model.order import Executable, Order
from jobyard.model.policy import Policy
from jobyard.model.records import Attempt
from jobyard.schedule import overrides
from jobyard.schedule.task import Task
from jobyard.sites.runtime import CALL
from jobyard.system.files import remove_quietly
from jobyard.system.processes import ATTEMPT_MARK, BASH
from jobyard.worker.spawn import size_variables


def order_for(job: Job, plan: Plan, attempts: AttemptTracker, site: str) -> Order:
    """The order that a job would get now, with any resources that it has been raised to."""
    record = attempts.records.get_or_add(job.id, job.rule.name)
    record.attempts = record.attempts or 1
    declared = foreseen_resources(plan, job)
    task = Task(job, record, Policy().overridden_by(job.rule.policy), site)
    task.resources = overrides.applied(record, declared, declared)
    for last in attempts.store.read("attempts", Attempt, "WHERE key = ?", record.token):
        memory = task.resources.memory or last.order.resources.memory  # which was an estimate
        task.resources = structs.replace(task.resources, memory=memory)
    return OrderBuilder(plan, attempts).build_order(task)


@contextlib.contextmanager
def shell_folder(job: Job, order: Order, instead: Sequence[str], *, alone: bool) -> Iterator[str]:
    """Give a folder whose script `open` starts the shell, or the command `instead` of one."""
    folder = os.path.abspath(f"{layout.SHELLS}/{os.urandom(6).hex()}")
    executable, conditions = order.executable, order.conditions
    checkpoint, scratch = conditions.checkpoint_folder, conditions.scratch
    setting = Setting(order.resources, order.number, checkpoint, scratch, alone)
    enter = join(["sh", f"{folder}/enter"])
    files = {
        "enter": Path(__file__).with_suffix(".sh").read_text(),
        "shown": executable.shown.strip(),
        "command": executable.command,
        "bin/run-job": f"#!/bin/sh\ncd {quote(os.getcwd())} || exit\n{_run(executable, folder)}",
        "set-up": job.rule.shell_set_up(job, setting, enter),
        "open": _opening(order, folder),
    }
    if executable.function:
        files["command"] = b64encode(executable.argument).decode()
    if instead:
        files["instead"] = f"exec {join(instead)}"
    os.makedirs(layout.SHELLS, exist_ok=True)
    os.mkdir(folder, 0o700)  # the job's variables may be secrets
    try:
        output_folders = map(os.path.dirname, order.files)
        for place in filter(None, [f"{folder}/bin", scratch, checkpoint, *output_folders]):
            os.makedirs(place, exist_ok=True)
        for name, text in files.items():
            Path(folder, name).write_bytes(os.fsencode(text + "\n"))
        os.chmod(f"{folder}/bin/run-job", 0o700)
        yield folder
    finally:
        for place in filter(None, (folder, scratch)):
            remove_quietly(place)


def _opening(order: Order, folder: str) -> str:
    """The script that sets a worker's variables, and passes through the layers of software."""
    variables = size_variables(order) | {
        "JOBYARD_JOB": order.job,
        "JOBYARD_ATTEMPT": str(order.number),
        "JOBYARD_SHELL": "1",  # see container.sh
        ATTEMPT_MARK: str(order.token),
    }
    if order.conditions.checkpoint_folder:
        variables["JOBYARD_CHECKPOINT"] = order.conditions.checkpoint_folder
    settings = (f"{n}={value}" for n, value in (variables | order.executable.environment).items())
    start: Sequence[str] = BASH
    if layers := order.executable.launcher:
        start = "bash", "--norc", *layers[: _last_layer(layers) + 2], "shell"
    return f"export {join(settings)}\nexec {join([*start, f'{folder}/set-up'])}"


def _run(executable: Executable, folder: str) -> str:
    """The line that runs the job's command or function, once its software is set up."""
    words: Sequence[str] = BASH
    if layers := executable.launcher:
        words = "sh", *layers[_last_layer(layers) :]
    elif executable.function:
        words = (
            sys.executable,
            "-P",
            "-c",
            CALL,
            str(Path(__file__).parents[2]),
            executable.function,
        )
    return "exec " + join([*words, f"{folder}/command"])


def _last_layer(launcher: Sequence[str]) -> int:
    return next(n for n, word in enumerate(launcher) if word.endswith(".d/start.sh"))
