"""Command templates that users write, and the flags that ask a scheduler for resources."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import asdict, replace

from jobyard.backends.base import Submission
from jobyard.backends.commands import job_script
from jobyard.model.errors import JobyardError, closest
from jobyard.model.resources import Resources
from jobyard.model.units import MIB

Values = Mapping[str, str | int | Sequence[str]]

_PLACEHOLDER = re.compile(r"(?<!\$)\{([a-z_]+)\}")
_QUOTED = re.compile(r"""\\.|('[^']*'|"(?:\\.|[^"\\])*")""", re.DOTALL)
# These may need quotes of ours, which would be undone inside the user's.
_FREE_TEXT = ("script", "folder", "spool", "flags", "ids")


class Flags(Struct, frozen=True):
    """How a scheduler is asked for things. What is None comes from the preset."""

    cores_flag: str | None = None
    memory_flag: str | None = None
    time_flag: str | None = None
    gpus_flag: str | None = None
    after_flag: str | None = None
    task_variable: str | None = None
    extra: tuple[str, ...] = ()


FlagsT = TypeVar("FlagsT", bound=Flags)

GRID_ENGINE_FLAGS: dict[str, Any] = {
    "cores_flag": "-pe smp {cores}",
    "memory_flag": "-l h_vmem={memory_per_core_mb}M",
    "time_flag": "-l h_rt={seconds}",
    "gpus_flag": "-l gpu={gpus}",
    "after_flag": "-hold_jid {after}",
    "task_variable": "SGE_TASK_ID",
}


def with_preset(options: FlagsT, preset: Mapping[str, Any]) -> FlagsT:
    unset = (name for name, value in asdict(options).items() if value is None)
    return replace(options, **{name: preset[name] for name in unset if name in preset})


def fill(template: str, values: Values) -> str:
    """Fill in a shell template. A list becomes several words; unknown braces stay, for awk."""

    def quoted(match: re.Match[str]) -> str:
        value = values.get(match[1])
        if value is None:
            return match[0]
        return shlex.quote(str(value)) if isinstance(value, str | int) else shlex.join(value)

    return _PLACEHOLDER.sub(quoted, template)


def check_template(option: str, template: str | None, known: Collection[str]) -> None:
    for name in _PLACEHOLDER.findall(template or ""):
        if name not in known and (meant := closest(name, known)):
            raise JobyardError(
                f"{option}: unknown placeholder {{{name}}}", f"Did you mean {{{meant}}}?"
            )
    for name in _PLACEHOLDER.findall(" ".join(_QUOTED.findall(template or ""))):
        if name in known and name in _FREE_TEXT:
            raise JobyardError(
                f"{option}: {{{name}}} is inside quotes", "Remove them: Jobyard quotes the value."
            )


def amounts(resources: Resources) -> dict[str, str | int]:
    seconds, megabytes = math.ceil(resources.time or 0), math.ceil(resources.memory / MIB)
    return {
        "cores": resources.cores,
        "gpus": resources.gpus,
        "memory_mb": megabytes,
        "memory_per_core_mb": math.ceil(megabytes / max(1, resources.cores)),
        "seconds": seconds,
        "minutes": math.ceil(seconds / 60),
    }


def check_flags(flags: Flags) -> None:
    for option, template in asdict(flags).items():
        if option.endswith("_flag") and template:
            check_template(option, template, [*amounts(Resources()), "size", "after"])
            try:
                shlex.split(template)
            except ValueError as error:
                raise JobyardError(f"{option}: {error}", "Write it as shell words.") from None
    if not re.fullmatch(r"([A-Za-z_]\w*)?", flags.task_variable or "", re.ASCII):
        raise JobyardError(
            f"task_variable cannot be '{flags.task_variable}'", "Give a name, like SGE_TASK_ID."
        )


def check_gpus(flags: Flags, resources: Resources, submit: str = "") -> None:
    """Refuse a job whose GPUs nothing would ask for: it might run without, or on another's."""
    if resources.gpus and flags.gpus_flag is None and "{gpus}" not in submit:
        remedy = 'Set its gpus_flag, to "" if the queue gives them unasked.'
        raise JobyardError("this site has no way to ask for GPUs", remedy)


def request_flags(flags: Flags, resources: Resources, parents: Sequence[str]) -> list[str]:
    """Arguments for what the job states, then the user's own."""
    values = {**amounts(resources), "after": ",".join(dict.fromkeys(parents))}
    templates = (
        resources.cores > 1 and flags.cores_flag,
        resources.memory and flags.memory_flag,
        resources.time and flags.time_flag,
        resources.gpus and flags.gpus_flag,
        parents and flags.after_flag,
    )
    text = " ".join(fill(each, values) for each in templates if isinstance(each, str))
    return [*shlex.split(text), *flags.extra]


def task_script(flags: Flags, submission: Submission[Any], epilogue: str = "") -> str:
    """Write the `job_script` for tasks that are numbered from 1, which every scheduler allows."""
    index = f"$(({flags.task_variable} - 1))" if submission.size > 1 else "0"
    # Grid Engine reruns a job that exits with 99, and keeps one that exits with 100 for ever.
    body = (
        f"(\n:\n{submission.script}\n)\nstatus=$?\n{epilogue}\n"
        "case $status in 99 | 100) exit 1 ;; *) exit $status ;; esac"
    )
    return job_script(replace(submission, script=body), index)
