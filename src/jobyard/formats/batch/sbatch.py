"""Read `#SBATCH` directives, and sbatch's options from the command line and the environment."""

from __future__ import annotations

import math
import os
import re
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Final, TypeVar

from msgspec import structs

from jobyard.config.resources import whole_number
from jobyard.formats.batch import sbatch_options as names
from jobyard.formats.batch.request import (
    Option,
    ScriptRequest,
    Signal,
    check_array_size,
    options_among,
    read_options,
)
from jobyard.model.errors import JobyardError
from jobyard.model.resources import Resources
from jobyard.model.slurm_time import parse_slurm_time
from jobyard.model.units import parse_size

T = TypeVar("T")

DIRECTIVE: Final = re.compile(r"#(?:SBATCH|SLURM)(?=\s|$)(.*)")
SEPARATOR: Final = re.compile(r"#(?:SBATCH|SLURM)\s+(?:hetjob|packjob)\s*(?:#.*)?$", re.IGNORECASE)
_COMMAND_LINE: Final = "the command line"
# On the command line these rerun nothing, or do so through another field of the `ScriptRequest`.
_NO_RERUN: Final = {
    *(*names.PLACEMENT, *names.TIMING, *names.MEMORY, *names.OF_THE_SCRIPT),
    *(*names.OF_SBATCH_ITSELF, "time"),
}.difference(names.SEEN_BY_SCRIPT)
_GPU: Final = re.compile(r"(?:(?!\d+$)([^:,]++):?)?(\d*)")  # [TYPE:]COUNT
_SIGNAL: Final = re.compile(r"(?:([BR]{1,2}):)?(?:SIG)?(\w{1,9})(?:@([0-9]{1,5}))?", re.ASCII)


class _Component:
    """The options of one component of a job. Those that Jobyard does not take go to Slurm."""

    def __init__(self, *layers: Iterable[Option]) -> None:
        """Each layer overrides those before it."""
        self.left: dict[str, Option] = {}
        for layer in layers:
            options = {option.name: option for option in layer}
            for rivals in names.MEMORY, ("requeue", "no-requeue"):
                if not options.keys().isdisjoint(rivals):
                    self.left = {name: one for name, one in self.left.items() if name not in rivals}
            self.left |= options
        for name in self.left.keys() & names.REFUSED:
            raise self.left[name].refusal(names.REFUSED[name])
        if (after := self.left.get("dependency")) and "singleton" in after.text:
            remedy = "Leave singleton out: Slurm sees other names, and no job runs twice at once."
            raise after.refusal(remedy)
        self._shape = {name: self.left[name] for name in names.SHAPE if name in self.left}
        self._is_exact = True  # `Resources` can say all that these say

    def take(self, name: str, read: Callable[[str], T]) -> T | None:
        """Remove an option, and return its value as `read` parses it."""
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
        return Resources(
            cores, memory, gpus, self.take("time", parse_slurm_time), nodes=nodes, tasks=tasks
        )

    def for_slurm(self) -> list[str]:
        """The options that are left, with any request that `Resources` cannot express."""
        options = [*self.left.values(), *(() if self._is_exact else self._shape.values())]
        return [word for option in options for word in option.words()]

    def _nodes(self, text: str) -> int:
        least, is_range, _ = text.partition("-")
        self._is_exact &= not is_range
        return _count(least)

    def _memory(self, text: str) -> int:
        """Parse a size as Slurm does: in megabytes by default, and with GB the same as G."""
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


def read(
    components: Sequence[Sequence[tuple[str, str]]], words: Sequence[str] = ()
) -> ScriptRequest:
    """Read a script's request from the lines of each component, and the command line's `words`."""
    given = _with_full_names(options_among(words, _COMMAND_LINE, names.SHORT))
    layers = [_with_full_names(_directives(lines)) for lines in components]
    first, others = _Component(layers[0], _from_environment(), given), layers[1:]
    parts = [first, *map(_Component, others)]
    if others and (array := first.left.get("array")):
        raise JobyardError("a heterogeneous job cannot be an array", "Keep one.", array.place)
    request = _read_script_options(first)
    last = {one.name: one for one in given if one.name not in _NO_RERUN}
    request.given = [word for name in sorted(last) for word in last[name].words()]
    states_tasks = any(name.startswith("ntasks") for name in first.left)
    own, *further = (part.resources() for part in parts)
    request.resources = structs.replace(own, components=tuple(further))
    request.counts_tasks = states_tasks or own.nodes == 1
    for part in parts:
        for name in (*names.OF_SBATCH_ITSELF, *names.OF_THE_SCRIPT):
            part.left.pop(name, None)
        for option in part.left.values():
            (request.harmless if option.name in names.PLACEMENT else request.native).append(option)
    for name in () if others else names.SITE_OPTIONS:
        if value := first.take(name, str):
            request.site_options[name] = value
    if any(arguments := [part.for_slurm() for part in parts]):
        request.site_options["component_extra"] = arguments
    return request


def _read_script_options(first: _Component) -> ScriptRequest:
    request = ScriptRequest("slurm", name=first.take("job-name", str) or "")
    request.tasks, request.at_once = first.take("array", _array) or ((), 0)
    request.folder = first.take("chdir", str) or ""
    request.streams = {name: path for name in names.STREAMS if (path := first.take(name, str))}
    request.append = first.take("open-mode", str.lower) == "append"
    request.hold, request.requeues = "hold" in first.left, "no-requeue" not in first.left
    if exports := first.take("export", _exports):
        request.inherits, request.passed, request.exports = exports
    if warning := first.take("signal", _signal):
        is_open = "time" not in first.left or "time-min" in first.left
        request.signal = structs.replace(warning, asks_slurm=is_open)
    return request


def _directives(lines: Sequence[tuple[str, str]]) -> Iterator[Option]:
    for line, place in lines:
        if match := DIRECTIVE.match(line):
            yield from read_options(match[1], place, names.SHORT)


def _with_full_names(options: Iterable[Option]) -> list[Option]:
    return [structs.replace(one, name=names.full_name(one.name)) for one in options]


def _from_environment() -> Iterator[Option]:
    for variable, name in names.REFUSED_VARIABLES.items():
        if os.environ.get(variable):
            raise JobyardError(
                "Jobyard does not read it", f"Unset it, and give --{name}.", variable
            )
    for variable, name in names.VARIABLES.items():
        if value := os.environ.get(variable):
            yield Option(name, value, variable)


def _count(text: str) -> int:
    return whole_number(text, 1)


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


def _signal(text: str) -> Signal:
    """Parse `--signal`. The signal is kept by name, as the numbers differ between systems."""
    match = _SIGNAL.fullmatch(text.upper())
    for one in signal.Signals:
        if match and match[2] in (one.name[3:], str(one.value)):
            return Signal(one.name[3:], int(match[3] or 60), to_script="B" in (match[1] or ""))
    raise JobyardError(
        f"'{match[2] if match else text}' is not a signal", "Write it like B:USR1@120."
    )


def _exports(text: str) -> tuple[bool, list[str], dict[str, str]]:
    """Parse `--export`: whether all variables are inherited, those named, and those set."""
    items = [item.partition("=") for item in text.split(",") if item]
    for name, _, _ in items:
        if not (name.isascii() and name.isidentifier()):
            raise JobyardError(f"'{name}' is not a variable's name", "Write it like ALL,N=3.")
    bare = [name for name, is_set, _ in items if not is_set]
    passed = [name for name in bare if name.upper() not in ("ALL", "NONE", "NIL")]
    return "ALL" in map(str.upper, bare), passed, {name: v for name, is_set, v in items if is_set}
