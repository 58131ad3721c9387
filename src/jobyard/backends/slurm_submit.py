"""The options of a Slurm site, and the arguments that sbatch gets for a submission."""

from __future__ import annotations

import math
import re
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from jobyard.backends.base import Submission
from jobyard.backends.commands import job_name
from jobyard.model.resources import Resources
from jobyard.model.units import MIB

_SHAPE = re.compile(
    r"--(nodes|ntasks(-per-node)?|cpus-per-\w+|mem(-per-\w+)?|gres|gpus(-per-\w+)?)="
)
# A flag in `extra`, and those of ours that would contradict it.
_REPLACES = {
    r"--nodes\b|-N": ("nodes", "ntasks"),
    r"--ntasks(-per-gpu)?(=|$)|-n": ("nodes", "ntasks", "ntasks-per-node"),
    r"--ntasks-per-node": ("ntasks", "ntasks-per-node"),
    r"--cpus-per-gpu": ("cpus-per-task",),
    r"--mem(-per-\w+)?(=|$)": ("mem", "mem-per-cpu"),
    r"--gpus|-G": ("gres",),
}
_MOST_PARENTS = 5000  # in one argument


class SlurmOptions(Struct, frozen=True):
    partition: str = ""
    account: str = ""
    qos: str = ""
    constraint: str = ""
    reservation: str = ""
    cluster: str = ""
    gpu_type: str = ""
    memory_per_cpu: bool = False
    accounting: bool = True
    extra: tuple[str, ...] = ()
    component_extra: tuple[tuple[str, ...], ...] = ()
    native_buffers: bool = False


def job_id_of(native_id: str) -> str:
    return native_id.partition("_")[0]


def ending_with(options: SlurmOptions, argument: str) -> SlurmOptions:
    """Add an argument at the end of the options: of two like ones, Slurm takes the last."""
    own = tuple((*words, argument) for words in options.component_extra)
    return replace(options, extra=(*options.extra, argument), component_extra=own)


def excluded_nodes(submission: Submission[SlurmOptions]) -> str:
    """List the nodes to exclude, the user's included, since Slurm takes only the last list."""
    return ",".join(
        filter(None, [given_value(submission.options, "exclude", "x"), *submission.avoid])
    )


def given_value(options: SlurmOptions, name: str, letter: str = "") -> str:
    """The value that `extra` has for an option of sbatch."""
    words = " ".join(chain(options.extra, *options.component_extra[:1]))
    short = f"|-{letter} ?" if letter else ""
    values = re.findall(rf"(?:^| )(?:--{name}[= ]{short})(\S+)", words)
    return str(values[-1]) if values else ""


def arguments_for(submission: Submission[SlurmOptions]) -> list[str]:
    """List sbatch's arguments. Each component of a heterogeneous job has its own, after a colon."""
    first, *others = (submission.resources, *submission.resources.components)
    common = [
        f"--job-name={job_name(submission)}",
        f"--chdir={submission.folder}",
        f"--output={_output_pattern(submission)}",
        "--open-mode=append",
        "--no-requeue",
    ]
    arguments = [*_request(first, first.time, submission.options, 0), *common]
    if submission.size > 1:
        arguments.append(f"--array=0-{submission.size - 1}")
    if parents := submission.after:
        if len(parents) > _MOST_PARENTS:
            parents = tuple(dict.fromkeys(map(job_id_of, parents)))  # wait for whole arrays
        arguments.append(f"--dependency=afterany:{':'.join(parents)}")
    for index, part in enumerate(others, 1):
        seconds = part.time or first.time
        arguments += [":", *_request(part, seconds, submission.options, index), *common]
    return arguments


def _request(
    resources: Resources, seconds: float | None, options: SlurmOptions, index: int
) -> list[str]:
    gpu = f"gpu:{options.gpu_type}" if options.gpu_type else "gpu"
    memory, shares = ("mem-per-cpu", resources.cores) if options.memory_per_cpu else ("mem", 1)
    values = {
        "nodes": resources.nodes,
        "ntasks": resources.nodes * resources.tasks,
        "ntasks-per-node": resources.tasks,
        "cpus-per-task": resources.cores // resources.tasks,
        memory: resources.memory and f"{math.ceil(resources.memory / shares / MIB)}M",
        "time": seconds and math.ceil(seconds / 60),
        "gres": resources.gpus and f"{gpu}:{resources.gpus}",
        "partition": options.partition,
        "account": options.account,
        "qos": options.qos,
        "constraint": options.constraint,
        "reservation": options.reservation,
    }
    for flag, ours in _REPLACES.items():
        if any(re.match(flag, word) for word in options.extra):
            values |= dict.fromkeys(ours, "")
    own = options.component_extra[index] if index < len(options.component_extra) else ()
    if any(map(_SHAPE.match, own)):  # they could contradict ours, so they replace them all
        values = {name: value for name, value in values.items() if not _SHAPE.match(f"--{name}=")}
    return [*(f"--{name}={value}" for name, value in values.items() if value), *options.extra, *own]


def _output_pattern(submission: Submission[SlurmOptions]) -> str:
    """The file that the script appends to, so that Slurm's own last words land there too."""
    if "\\" in submission.spool:  # it switches Slurm's patterns off, and cannot be escaped
        return "/dev/null"
    return f"{submission.spool.replace('%', '%%')}/{'%a' if submission.size > 1 else 0}.out"
