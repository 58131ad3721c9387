"""Turn the words of `jobyard submit` into jobs."""

from __future__ import annotations

import itertools
import math
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Final

from jobyard.config.resources import whole_number
from jobyard.model.errors import JobyardError, suggest
from jobyard.model.files import DIRECTORY, STATE_FOLDER, folders_above, is_url, normal_path
from jobyard.model.queue import NewJob
from jobyard.system.files import is_protected
from jobyard.system.names import Names
from jobyard.system.text import check_name, read_text

MOST_JOBS: Final = 1_000_000
_NUMBER: Final = r"-?\d{1,18}(?:\.\d{1,18})?"
_RANGE: Final = re.compile(rf"({_NUMBER})\.\.({_NUMBER})(?:\.\.({_NUMBER}))?")
_PLACEHOLDER: Final = re.compile(r"(?<![${])\{([A-Za-z_]\w*)\}")
_TAKEN: Final = ("input", "output", "cores", "memory_mb", "attempt", "scratch", "checkpoint")
_RUNS_ANOTHER: Final = re.compile(r"python[\d.]*|(ba|z)?sh|Rscript|julia|perl|node|env|time|srun")

Sweep = Mapping[str, Sequence[str]]


def read_sweep(settings: Sequence[str]) -> Sweep:
    """Read the values of each `--each NAME=VALUES`."""
    sweep: dict[str, Sequence[str]] = {}
    for setting in settings:
        name, equals, text = setting.partition("=")
        try:
            if not equals or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise JobyardError("it is not NAME=VALUES", "Write it like --each seed=1..10.")
            if name in sweep or name in _TAKEN:
                raise JobyardError(f"{{{name}}} already has a meaning", "Choose another name.")
            sweep[name] = _values(text)
        except JobyardError as error:
            raise error.at(f"--each {setting[:60]}") from None
    _check_size(math.prod(map(len, sweep.values())))
    return sweep


def read_named_resources(settings: Sequence[str]) -> tuple[dict[str, int], dict[str, int]]:
    """Read each `--resource NAME=N/TOTAL` into what a job uses, and what there is."""
    used, offered = {}, {}
    for setting in settings:
        if not (match := re.fullmatch(r"(\w+)=(\d+)(?:/(\d+))?", setting)):
            remedy = "Write it like licence=1/4, for one of four."
            raise JobyardError("it is not NAME=N/TOTAL", remedy, f"--resource {setting}")
        used[match[1]] = whole_number(match[2])
        offered[match[1]] = whole_number(match[3] or match[2])
    return used, offered


def command_of(words: Sequence[str], sweep: Sweep, files: Mapping[str, Sequence[str]]) -> str:
    """Write the command as a rule would have it. `files` has its `input` and its `output`."""
    if len(words) > 1:  # a placeholder that stands alone may become several words
        words = [word if _is_placeholder(word, sweep) else shlex.quote(word) for word in words]
    command = " ".join(words)
    try:
        command.encode()
    except UnicodeEncodeError:
        raise JobyardError("the command is not valid UTF-8", "Put it in a script.") from None
    if not command.strip():
        raise JobyardError("the command is empty", "Give one after --.")
    for name in _PLACEHOLDER.findall(command):
        if name in files and not files[name]:
            remedy = f"Give it with --{name}. To keep it as it is, write {{{{{name}}}}}."
            raise JobyardError(f"the command has {{{name}}}, but the job has no {name}", remedy)
    return _PLACEHOLDER.sub(lambda m: f"{{wildcards.{m[1]}}}" if m[1] in sweep else m[0], command)


def name_of(given: str | None, words: Sequence[str]) -> str:
    """Name a submission after its program, or the script that an interpreter is given."""
    if given is not None:
        if not re.fullmatch(r"\w[\w.-]{0,99}", given):
            raise JobyardError(f"--name cannot be '{given}'", "Use letters, digits, . - and _.")
        return given
    names = (os.path.basename(word) for word in " ".join(words).split()[:10])
    plain = (name for name in names if re.fullmatch(r"\w[\w.-]*", name))
    name = next((name for name in plain if not _RUNS_ANOTHER.fullmatch(name)), "job")
    return os.path.splitext(name)[0][:40]


def jobs_of(
    name: str, sweep: Sweep, inputs: Sequence[str], outputs: Sequence[str], after: Sequence[str]
) -> list[NewJob]:
    """Make a job for each combination of the sweep's values."""
    jobs, names, marks = [], Names(), marks_of(outputs)
    for values in itertools.product(*sweep.values()):
        chosen = dict(zip(sweep, values, strict=True))
        label = ",".join(f"{key}={value}" for key, value in chosen.items())
        job = NewJob(f"{name}[{label}]" if sweep else name, name, values, after=tuple(after))
        job.inputs = tuple([_path(path, chosen) for path in inputs])
        job.outputs = tuple([_path(path, chosen) for path in outputs])
        if outputs:
            _check_outputs(job, marks, names)
        jobs.append(job)
    if len({job.id for job in jobs}) < len(jobs):
        raise JobyardError("two combinations of values give the same id", "Rename one of --each.")
    return jobs


def marks_of(outputs: Sequence[str]) -> tuple[int, ...]:
    """Mark as folders the outputs that end in a slash."""
    marks = tuple([DIRECTORY * path.endswith("/") for path in outputs])
    return marks if any(marks) else ()


def _check_outputs(job: NewJob, marks: Sequence[int], names: Names) -> None:
    """Refuse the outputs whose clearing away would do harm."""
    read = [name for path in job.inputs for name in (path, *names.further(path))]
    needed = {place for name in read for place in (name, *folders_above(name))}
    written = set()
    for path, mark in itertools.zip_longest(job.outputs, marks):
        real = names.real(path) if path.endswith("..") else names.entry(path)
        remedy = "An output is cleared away before the job starts. Write to another file."
        if real.partition("/")[0] == STATE_FOLDER:
            problem = "is in Jobyard's own folder"
        elif real in (".", "/", names.absolute("."), *folders_above(names.absolute("."))):
            problem = "holds the whole project"
        elif real in needed:
            problem = "is both an input and an output" if real in read else "holds an input"
        elif real in written:
            problem, remedy = "is given twice as an output", "Give it once."
        elif protected := next(filter(is_protected, _members(path) if mark else [path]), ""):
            path, problem = protected, "is protected"
            remedy = "To let it be replaced, make it writable (chmod u+w) or move it away."
        elif not mark and not is_url(path) and names.is_folder(path):
            problem = "is a folder"
            remedy = f"Name the files that the job makes, or write {path}/ to have all replaced."
        else:
            written.add(real)
            continue
        raise JobyardError(f"{path} {problem}", remedy)


def _members(folder: str) -> Iterator[str]:
    """Yield a folder and all that would be cleared away with it."""
    yield folder
    for top, *names in () if os.path.islink(folder) else os.walk(folder):
        yield from (f"{top}/{name}" for name in itertools.chain(*names))


def _values(text: str) -> Sequence[str]:
    if text.startswith("@"):
        values = [line for line in map(str.strip, read_text(text[1:]).splitlines()) if line]
    else:
        values = [value for item in text.split(",") for value in _range(item.strip())]
    if not values or not all(values):
        raise JobyardError(
            "a value is missing", "Give a list like a,b,c, a range like 1..9, or @FILE."
        )
    seen: set[str] = set()
    for value in map(check_name, values):
        if value in seen:
            raise JobyardError(f"'{value}' comes twice", "To repeat a job, add --each n=1..2.")
        seen.add(value)
    return values


def _range(item: str) -> Sequence[str]:
    """Expand FIRST..LAST or FIRST..LAST..STEP, with both ends. Zeros in front give the width."""
    if not (match := _RANGE.fullmatch(item)):
        return [item]
    first, last, step = Decimal(match[1]), Decimal(match[2]), abs(Decimal(match[3] or 1))
    if not step or (not match[3] and "." in match[1] + match[2]):
        raise JobyardError(f"the range {item} has no step", "Write it like 0.1..0.5..0.1.")
    _check_size(size := int(abs(last - first) / step) + 1)
    width = len(match[1]) if re.match(r"0\d", match[1]) else 0
    step = step if first <= last else -step
    return [f"{first + index * step:f}".zfill(width) for index in range(size)]


def _check_size(jobs: int) -> None:
    if jobs > MOST_JOBS:
        problem = f"that makes {jobs:,} jobs, and one submission can have {MOST_JOBS:,}"
        raise JobyardError(problem, "Submit it in parts.")


def _is_placeholder(word: str, sweep: Sweep) -> bool:
    match = _PLACEHOLDER.fullmatch(word)
    return bool(match and (match[1] in sweep or match[1] in _TAKEN))


def _path(pattern: str, values: Mapping[str, str]) -> str:
    def fill(match: re.Match[str]) -> str:
        if match[1] not in values:
            raise JobyardError(
                f"{match[0]} in {pattern} is no name of --each", suggest(match[1], values)
            )
        return values[match[1]]

    if not pattern:
        raise JobyardError("the name of a file is empty", "Is a variable of the shell not set?")
    return normal_path(check_name(_PLACEHOLDER.sub(fill, pattern)))
