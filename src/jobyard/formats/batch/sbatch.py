"""`#SBATCH` directives."""

from __future__ import annotations

import math
import re
import signal
from collections.abc import Callable, Sequence
from typing import Final, TypeVar

from msgspec import structs

from jobyard.formats.batch.request import Option, Request, check_array_size, read_options
from jobyard.formats.resource_settings import whole_number
from jobyard.model.errors import JobyardError
from jobyard.model.resources import Resources
from jobyard.model.units import parse_duration, parse_size

T = TypeVar("T")

DIRECTIVE: Final = re.compile(r"#(?:SBATCH|SLURM)(?=\s|$)(.*)")
SEPARATOR: Final = re.compile(r"#(?:SBATCH|SLURM)\s+(?:hetjob|packjob)\s*(?:#.*)?$", re.IGNORECASE)
_SHORT: Final = {
    "A": "account",
    "a": "array",
    "C": "constraint",
    "c": "cpus-per-task",
    "D": "chdir",
    "e": "error",
    "G": "gpus",
    "H": "hold",
    "i": "input",
    "J": "job-name",
    "M": "clusters",
    "N": "nodes",
    "n": "ntasks",
    "o": "output",
    "p": "partition",
    "q": "qos",
    "t": "time",
    "W": "wait",
}
_ALIASES: Final = {"workdir": "chdir", "tasks-per-node": "ntasks-per-node", "cluster": "clusters"}
_SITE_OPTIONS: Final = ("partition", "account", "qos", "constraint", "reservation")
_STREAMS: Final = ("input", "output", "error")
_SHAPE: Final = (
    *("nodes", "ntasks", "ntasks-per-node", "cpus-per-task", "cpus-per-gpu"),
    *("mem", "mem-per-cpu", "mem-per-gpu", "gres", "gpus", "gpus-per-node", "gpus-per-task"),
)
_NEEDLESS: Final = ("requeue", "no-requeue", "parsable", "quiet", "wait")  # Jobyard sees to these
# With these, a job would be lost to us, or would have its worker signalled.
_IGNORED: Final = ("clusters", "hold", "signal", "test-only", "wrap")
_KNOWN: Final = (
    *(*_SITE_OPTIONS, *_STREAMS, *_SHAPE, *_NEEDLESS, *_IGNORED),
    *("array", "chdir", "export", "job-name", "open-mode", "time"),
)
_GPU: Final = re.compile(r"(?:(?!\d+$)([^:,]++):?)?(\d*)")  # [TYPE:]COUNT
_WARNING: Final = re.compile(r"R?BR?:(?:SIG)?(\w{1,9})(?:@([0-9]{1,5}))?", re.IGNORECASE | re.ASCII)


class _Component:
    """Its options. Those that nobody takes are for Slurm itself."""

    def __init__(self, lines: Sequence[tuple[str, str]]) -> None:
        self.left: dict[str, Option] = {}
        for line, place in lines:
            match = DIRECTIVE.match(line)
            for option in read_options(match[1], place, _SHORT) if match else ():
                name = _full_name(option.name)
                self.left[name] = structs.replace(option, name=name)
        self._shape = {name: self.left[name] for name in _SHAPE if name in self.left}
        self._is_exact = True  # `Resources` can say all that these say

    def take(self, name: str, read: Callable[[str], T]) -> T | None:
        if (option := self.left.pop(name, None)) is None:
            return None
        try:
            return read(option.text)
        except JobyardError as error:
            if error.place:
                raise
            problem = f"{option.flag}: {error.problem}"
            raise JobyardError(problem, error.remedy, option.place) from None

    def resources(self) -> Resources:
        nodes, total = self.take("nodes", self._nodes), self.take("ntasks", _count)
        tasks = self.take("ntasks-per-node", _count)
        if not nodes:
            nodes = math.ceil(total / tasks) if total and tasks else 1
            self._is_exact &= bool(tasks) or (total or 1) == 1  # Slurm may spread them
        tasks = math.ceil(total / nodes) if total else tasks or 1
        self._is_exact &= total in (None, nodes * tasks)
        gpus = max(
            self.take("gres", self._gres) or 0,
            self.take("gpus-per-node", self._gpus) or 0,
            math.ceil((self.take("gpus", self._gpus) or 0) / nodes),
            (self.take("gpus-per-task", self._gpus) or 0) * tasks,
        )
        for_gpus = math.ceil((self.take("cpus-per-gpu", _count) or 0) * gpus / tasks)
        cores = tasks * (self.take("cpus-per-task", _count) or for_gpus or 1)
        memory = max(
            self.take("mem", self._memory) or 0,
            (self.take("mem-per-cpu", self._memory) or 0) * cores,
            (self.take("mem-per-gpu", self._memory) or 0) * gpus,
        )
        self._is_exact &= "gpus-per-task" not in self._shape
        self._is_exact &= nodes == 1 or "gpus" not in self._shape
        return Resources(cores, memory, gpus, self.take("time", _time), nodes=nodes, tasks=tasks)

    def for_slurm(self) -> list[str]:
        options = [*self.left.values(), *(() if self._is_exact else self._shape.values())]
        return [word for option in options for word in option.words()]

    def _nodes(self, text: str) -> int:
        least, is_range, _ = text.partition("-")
        self._is_exact &= not is_range
        return _count(least)

    def _memory(self, text: str) -> int:
        """Megabytes unless it says otherwise; and to Slurm, GB is G."""
        size = parse_size(text + "M" if text.isdecimal() else re.sub("(?i)(?<=[kmgt])b$", "", text))
        self._is_exact &= size > 0  # 0 is all that the node has
        return size

    def _gres(self, text: str) -> int:
        kinds = [item.partition(":") for item in text.split(",")]
        self._is_exact &= all(kind == "gpu" for kind, _, _ in kinds)
        return sum(self._gpus(rest) for kind, _, rest in kinds if kind == "gpu")

    def _gpus(self, text: str) -> int:
        total = 0
        for item in text.split(","):
            if not (match := _GPU.fullmatch(item)):
                raise JobyardError(f"'{text}' is not a number of GPUs", "Write 2, or a100:2.")
            self._is_exact &= not match[1]
            total += whole_number(match[2] or 1)
        return total


def read(components: Sequence[Sequence[tuple[str, str]]]) -> Request:
    """Each component is its lines, with their places."""
    first, *others = parts = [_Component(lines) for lines in components]
    request = Request("slurm", name=first.take("job-name", str) or "")
    if others and (array := first.left.get("array")):
        raise JobyardError("a heterogeneous job cannot be an array", "Keep one.", array.place)
    request.tasks, request.at_once = first.take("array", _array) or ((), 0)
    request.folder = first.take("chdir", str) or ""
    request.streams = {name: path for name in _STREAMS if (path := first.take(name, str))}
    request.append = first.take("open-mode", str.lower) == "append"
    request.exports = first.take("export", _exports) or {}
    own, *further = (part.resources() for part in parts)
    request.resources = structs.replace(own, components=tuple(further))
    if own.time and "signal" in first.left and _WARNING.fullmatch(first.left["signal"].text):
        request.warning = first.take("signal", _warning)
    for part in parts:
        request.ignored += (part.left.pop(name) for name in _IGNORED if name in part.left)
        for name in (*_NEEDLESS, *_STREAMS, "array", "chdir", "export", "job-name", "open-mode"):
            part.left.pop(name, None)  # the script runs once, on the first component
        request.foreign += part.left.values()
    for name in () if others else _SITE_OPTIONS:
        if value := first.take(name, str):
            request.site_options[name] = value
    if any(arguments := [part.for_slurm() for part in parts]):
        request.site_options["component_extra"] = arguments
    return request


def _full_name(name: str) -> str:
    """sbatch takes any start of a name that fits only one."""
    name = _ALIASES.get(name, name)
    matches = [known for known in _KNOWN if known.startswith(name)]
    return matches[0] if len(matches) == 1 and len(name) > 2 else name


def _count(text: str) -> int:
    return whole_number(text, 1)


def _time(text: str) -> float | None:
    if text.lower() in ("infinite", "unlimited", "-1"):
        return None
    if not (match := re.fullmatch(r"(?:([0-9]{1,5})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text)):
        remedy = "Write minutes, MM:SS, HH:MM:SS, or D-HH:MM:SS."
        raise JobyardError(f"'{text}' is not a time limit", remedy)
    fields = [int(field) for field in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(fields) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86400 + sum(map(int.__mul__, fields, units))
    return parse_duration(seconds) or None


def _array(text: str) -> tuple[list[int], int]:
    spans, limited, at_once = text.partition("%")
    ranges = []
    for span in spans.strip("[]").split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([1-9][0-9]{0,8}))?)?", span.strip())
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise JobyardError(f"'{span}' is not a range", "Write it like 0-9, 1,4,7 or 0-99:2%10.")
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)))
    check_array_size(sum(map(len, ranges)))
    return sorted(set().union(*ranges)), whole_number(at_once) if limited else 0


def _warning(text: str) -> tuple[str, int]:
    """By name, as the numbers differ between systems."""
    match = _WARNING.fullmatch(text)
    assert match
    for one in signal.Signals:
        if match[1].upper() in (one.name[3:], str(one.value)):
            return one.name[3:], int(match[2] or 60)
    raise JobyardError(f"'{match[1]}' is not a signal", "Write it like B:USR1@120.")


def _exports(text: str) -> dict[str, str]:
    """Only assignments: a job always inherits the rest."""
    pairs = [item.split("=", 1) for item in text.split(",") if "=" in item]
    for name, _ in pairs:
        if not (name.isascii() and name.isidentifier()):
            raise JobyardError(f"'{name}' is not a variable's name", "Write it like ALL,N=3.")
    return dict(pairs)
