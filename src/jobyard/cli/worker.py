"""`jobyard worker`."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from typing import Final

import click
import msgspec

from jobyard.cli import console
from jobyard.cli.common import folder_option
from jobyard.config.resources import read_resources
from jobyard.model.errors import JobyardError
from jobyard.model.files import STATE_FOLDER
from jobyard.model.layout import allocation_token
from jobyard.model.messages import PilotSettings
from jobyard.model.units import parse_duration
from jobyard.system.offer import find_offer, listed_nodes
from jobyard.system.processes import WORKER_MARK, inherited_environment

_JOBYARD: Final = (sys.executable, "-P", "-m", "jobyard")


@click.command()
@folder_option
@click.option("-j", "--cores", metavar="N", help="Cores to offer on each node.  [default: all]")
@click.option("--memory", metavar="SIZE", help="Memory to offer on each node.  [default: all]")
@click.option("--time", "limit", metavar="TIME", help="Leave by then.  [default: its time limit]")
@click.option("--wait", default="10m", metavar="TIME", help="For work, if idle.  [default: 10m]")
@click.option(
    "--contact",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True),
    metavar="FILE",
    help="A copy of the run's .jobyard/contact.json, where its folder cannot be seen.",
)
@click.option("--this-node", is_flag=True, help="Leave the allocation's other nodes alone.")
def worker(
    cores: str | None,
    memory: str | None,
    limit: str | None,
    wait: str,
    contact: str | None,
    this_node: bool,
) -> int:
    """Offer this machine, or every node of this allocation, to a run.

    The run must be on a site that uses pilots, such as `jobyard run --on workers`.
    """
    size = read_resources({"cores": cores, "memory": memory, "time": limit})
    patience = parse_duration(wait)
    if not contact and not os.path.isdir(STATE_FOLDER):
        raise JobyardError(
            f"nothing has run in {os.getcwd()}",
            "Start `jobyard run --on workers` first, name its folder with -C, or give --contact.",
        )
    given = {
        "--cores": cores,
        "--memory": memory,
        "--time": limit,
        "--wait": wait,
        "--contact": contact,
    }
    os.environ.pop("JOBYARD_NODE", None)  # inside a job, it names only the first of its nodes
    flags = [word for flag, value in given.items() if value for word in (flag, value)]
    if not this_node and (commands := _for_each_node(flags)):
        return max(child.wait() for child in [subprocess.Popen(argv) for argv in commands])
    settings = PilotSettings(
        size.cores if cores else 0,
        size.memory,
        size.time or 0.0,
        patience,
        sandboxed=bool(contact),
        by_hand=True,
        contact=contact or "",
    )
    name = f"{allocation_token(time.time_ns() // 1000)}/0"
    argv = [
        sys.executable,
        "-P",
        "-m",
        "jobyard.pilot",
        name,
        msgspec.json.encode(settings).decode(),
    ]
    environment = inherited_environment() | {WORKER_MARK.encode(): name.encode()}
    console.warn(f"Offering {os.uname().nodename} to the run, as {name}.")
    if not contact:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.execve(sys.executable, argv, environment)
    with tempfile.TemporaryDirectory(prefix="jobyard-worker-", dir=".") as sandbox:
        return _supervise(
            subprocess.Popen(argv, cwd=sandbox, env=environment, stdin=subprocess.DEVNULL)
        )


def _supervise(child: subprocess.Popen[bytes]) -> int:
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda *_: child.terminate())
    return 1 if child.wait() else 0


def _for_each_node(flags: list[str]) -> list[list[str]]:
    """The commands that start a worker on each node of this allocation.

    There are none unless it has several nodes and this is its only process.
    """
    command = [*_JOBYARD, "worker", "--this-node", "-C", os.getcwd()]
    nodes = os.environ.get("SLURM_JOB_NUM_NODES", "")
    in_step = int(os.environ.get("SLURM_STEP_NUM_TASKS") or 0) > 1
    off_the_node = "SLURM_JOB_ID" in os.environ and "SLURMD_NODENAME" not in os.environ  # salloc
    if nodes.isdecimal() and not in_step and (int(nodes) > 1 or off_the_node):
        step = f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--cpu-bind=none"
        return [["srun", *step, "--whole", "--overlap", "--no-kill", "--wait=0", *command, *flags]]
    if len(listed := listed_nodes()) < 2:
        return []
    shell = "oarsh" if "OAR_NODEFILE" in os.environ else "ssh"
    (_, own_cores), *others = listed.items()
    left = ["--time", str(round(seconds))] if (seconds := find_offer().lifetime) else []
    return [
        [*command, "--cores", str(own_cores), *flags],
        *(
            [shell, node, shlex.join([*command, "--cores", str(n), *left, *flags])]
            for node, n in others
        ),
    ]
