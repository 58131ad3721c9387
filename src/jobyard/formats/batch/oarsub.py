"""Read `#OAR` directives."""

from __future__ import annotations

import math
import re
import shlex
import signal
from collections.abc import Sequence
from typing import Final

from msgspec import structs

from jobyard.config.resources import time_limit, whole_number
from jobyard.formats.batch.request import (
    Option,
    ScriptRequest,
    Signal,
    check_array_size,
    read_options,
)
from jobyard.model.errors import JobyardError
from jobyard.model.resources import Resources
from jobyard.system.text import read_text, warn

DIRECTIVE: Final = re.compile(r"#OAR(?=\s|$)(.*)")
_SHORT: Final = {
    "a": "anterior",
    "k": "use-job-key",
    "d": "directory",
    "E": "stderr",
    "l": "resource",
    "n": "name",
    "O": "stdout",
    "p": "property",
    "q": "queue",
    "t": "type",
    "S": "scanscript",
    "I": "interactive",
    "r": "reservation",
    "C": "connect",
}
_SITE_OPTIONS: Final = {"queue": "queue", "project": "project", "property": "properties"}
_STREAMS: Final = {"stdout": "output", "stderr": "error"}
_REFUSED: Final = ("connect", "interactive", "reservation")
# These say where and on whose terms a job runs, and so cannot change its result.
_PLACEMENT: Final = (*_SITE_OPTIONS, "notify", "use-job-key")
_PLACING_TYPES: Final = re.compile(
    r"besteffort|day|night(=.*)?|weekend|exotic|allow_classic_ssh|timesharing=.*"
)
_RESUBMIT_CODE: Final = 99
_NODE_LEVELS: Final = ("nodes", "node", "host", "network_address")
_FILTER: Final = re.compile(r"\{[^{}]*\}")
_WALLTIME: Final = re.compile(r"(?:^|,)\s*walltime=([^,]*)$")


def read(lines: Sequence[tuple[str, str]]) -> ScriptRequest:
    """Read a script's request from its lines, each of which comes with its place."""
    request = ScriptRequest("oar", append=True, signal=Signal("USR2", 0))
    for line, place in lines:
        match = DIRECTIVE.match(line)
        for option in read_options(match[1], place, _SHORT) if match else ():
            try:
                _apply(option, request)
            except JobyardError as error:
                raise error.at(place) from None
    if request.signal and not request.signal.before:
        request.signal = None
    return request


def _apply(option: Option, request: ScriptRequest) -> None:
    name, for_oar = option.name, request.site_options
    if name == "name":
        request.name = option.text
    elif name == "directory":
        request.folder = option.text
    elif name in _STREAMS:
        request.streams[_STREAMS[name]] = option.text
    elif name in ("array", "array-param-file") and request.tasks:
        raise JobyardError("the array is already given", "Keep one --array or --array-param-file.")
    elif name == "array":
        check_array_size(size := whole_number(option.text))
        request.tasks = range(1, size + 1)
    elif name == "array-param-file":
        request.rows = _read_arguments(option.text)
        request.tasks = range(1, len(request.rows) + 1)
    elif name == "resource":
        _read_resources(option, request)
    elif name in _REFUSED:
        raise option.refusal("Leave it out, or give the script to oarsub.")
    elif name == "hold":
        request.hold = True
    elif name == "checkpoint" and request.signal:
        request.signal = structs.replace(request.signal, before=whole_number(option.text))
    elif name == "signal" and request.signal:
        request.signal = structs.replace(request.signal, name=_signal_name(option.text))
    elif name == "type" and option.text == "idempotent":
        request.restart_code = _RESUBMIT_CODE
    elif name != "scanscript":
        places = name in _PLACEMENT or (name == "type" and _PLACING_TYPES.fullmatch(option.text))
        (request.harmless if places else request.native).append(option)
        if name in _SITE_OPTIONS:
            for_oar[_SITE_OPTIONS[name]] = option.text
        elif name == "type":
            for_oar.setdefault("types", []).append(option.text)
        else:
            for_oar.setdefault("extra", []).extend(option.words())


def _signal_name(text: str) -> str:
    try:
        return signal.Signals(whole_number(text)).name[3:]
    except ValueError:
        raise JobyardError(f"'{text}' is not a signal", "Give its number, such as 12.") from None


def _read_resources(option: Option, request: ScriptRequest) -> None:
    text, known = option.text, request.resources
    if walltime := _WALLTIME.search(text):
        text = text[: walltime.start()]
        if not re.fullmatch(r"[0-9]{1,9}(:[0-9]{1,9}){0,2}", walltime[1]):
            raise JobyardError(f"'{walltime[1]}' is not a walltime", "Write hours, or H:MM:SS.")
        seconds = sum(map(int.__mul__, map(int, walltime[1].split(":")), (3600, 60, 1)))
        request.resources = structs.replace(known, time=time_limit(seconds))
    if not text:
        return
    if "request" in request.site_options or known.cores > 1:  # a moldable job's alternative
        request.resources = known
        warn(option.place, "this -l is an alternative to the first, which Jobyard always takes.")
        return
    own, *further = map(_read_part, _FILTER.sub("", text).split("+"))
    time = request.resources.time
    request.resources = structs.replace(own, time=time, components=tuple(further))
    if not re.fullmatch(r"/?((nodes|host)=1/core=\d+|core=1)", text):  # OAR knows best
        request.site_options["request"] = text


def _read_part(text: str) -> Resources:
    """Parse one part of `-l`. A whole node or socket, whose size only OAR knows, is one core."""
    levels: dict[str, int] = {}
    for level in filter(None, text.strip().split("/")):
        name, is_amount, amount = level.partition("=")
        if not is_amount:
            remedy = "Write it like /nodes=1/core=4,walltime=2:00:00."
            raise JobyardError(f"'{text}' is not a request for resources", remedy)
        levels[name] = 1 if amount in ("ALL", "BEST", "BESTHALF") else whole_number(amount, 1)
    names, amounts = list(levels), list(levels.values())
    within = max((names.index(name) + 1 for name in _NODE_LEVELS if name in levels), default=0)
    gpus = math.prod(amounts[within : names.index("gpu") + 1]) if "gpu" in levels else 0
    return Resources(math.prod(amounts[within:]), gpus=gpus, nodes=math.prod(amounts[:within]))


def _read_arguments(path: str) -> list[list[str]]:
    rows = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if words := shlex.split(line, comments=True):
                rows.append(words)
        except ValueError:
            raise JobyardError("a quote is left open", "Close it.", f"{path}:{number}") from None
    check_array_size(len(rows))
    return rows
