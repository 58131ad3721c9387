"""Read a submit description into the processes that it queues."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Final

from msgspec import Struct

from jobyard.formats.htcondor import classads
from jobyard.formats.htcondor.macros import Definition, Macros, define
from jobyard.formats.htcondor.queueing import read_queue
from jobyard.formats.htcondor.reading import FileReader, Line, lines_of, placed
from jobyard.model.errors import JobyardError
from jobyard.system.text import warn

_VERSION: Final = (25, 0, 0)  # what `if version` takes us for
_ASSIGNMENT: Final = re.compile(r"(\+?[\w.]+)\s*(@?)=(.*)")
_STATEMENT: Final = re.compile(r"([A-Za-z]+)\b\s*(.*)")
_COMPARISON: Final = re.compile(r"version\s*([<>=!]=?)\s*(\d{1,9}(?:\.\d{1,9}){0,2})", re.I)
_BUILT_IN: Final = {
    "opsys": str(classads.MACHINE["OpSys"]),
    "arch": str(classads.MACHINE["Arch"]),
    "islinux": str(classads.MACHINE["OpSys"] == "LINUX").lower(),
    "iswindows": "false",
}
# The macros that differ between attempts, with the values that the fingerprint has for them.
VOLATILE: Final = dict.fromkeys(
    ("submit_time", "year", "month", "day", "retry", "max_retries", "dag_status", "failed_count"),
    "0",
)


def made_up_number(identity: str) -> int:
    """A number of nine digits that depends only on this text."""
    return 100_000_000 + zlib.crc32(identity.encode()) % 800_000_000


class Context(Struct, frozen=True):
    """What a description gets from outside."""

    identity: str  # decides $(Cluster)
    folder: str = ""  # where condor_submit would be run
    before: tuple[Definition, ...] = ()  # the file may override these
    after: tuple[Definition, ...] = ()  # these override the file


class Process(Struct, frozen=True, gc=False):
    """One queued process, with the macros as they stood at its `queue` statement."""

    definitions: Mapping[str, Definition]
    row: Mapping[str, str]
    context: Context
    cluster: int  # counts the description's own clusters
    number: int  # within its cluster
    place: str

    def cluster_id(self, retry: str = "0") -> int:
        """Make up $(Cluster): the same in every run, but not for another file, node or retry."""
        return made_up_number(f"{self.context.identity} {retry}") + self.cluster

    def macros(self, reader: FileReader, moment: Mapping[str, str] = VOLATILE) -> Macros:
        cluster, number = str(self.cluster_id(moment["retry"])), str(self.number)
        ids = {"cluster": cluster, "clusterid": cluster, "process": number, "procid": number}
        values = {**ids, "jobid": f"{cluster}.{number}", **self.row}
        defaults = {**_BUILT_IN, **moment}
        return Macros(self.definitions, defaults, values, reader, self.context.folder)


class Description:
    """Reads a submit description, statement by statement, into `processes`."""

    def __init__(self, context: Context, reader: FileReader) -> None:
        self.processes: list[Process] = []
        self.variables: set[str] = set()  # macros that its statements use
        self.reads_other_files = False  # what it queues depends on other files
        self.identity = context.identity
        self._context = context
        self._reader = reader
        self._definitions: dict[str, Definition] = {}
        self._has_queue = False
        self._executable = ""
        for one in context.before:
            define(self._definitions, one.name, one.text, one.place)

    def read_file(self, path: str) -> Description:
        define(self._definitions, "SUBMIT_FILE", path, path)
        self.variables.add("submit_file")
        self._include_file(os.path.join(self._context.folder, path))
        if not self._has_queue:
            raise JobyardError("it has no `queue` statement", "End it with `queue`.", path)
        return self

    def read_inline(self, lines: list[Line], place: str) -> Description:
        self._read(iter(lines))
        if not self._has_queue:
            self._queue("", iter(()), place)
        return self

    def _include_file(self, path: str) -> None:
        with self._reader.inside(path):
            self._read(lines_of(self._reader.text(path), path.removeprefix("./")))

    def _read(self, lines: Iterator[Line]) -> None:
        # For each open `if`: its place, whether this branch is taken, and whether any has been.
        branches: list[tuple[str, bool, bool]] = []
        for line, place in lines:
            with placed(place):
                active = not branches or branches[-1][1]
                if assignment := _ASSIGNMENT.fullmatch(line):
                    name, block, text = assignment.groups()
                    text = _block(text.strip(), lines) if block else text.strip()
                    if active:
                        define(self._definitions, name, text, place)
                    continue
                match = _STATEMENT.fullmatch(line)
                word, rest = (match[1].lower(), match[2]) if match else ("", line)
                if word == "if":
                    taken = active and self._condition(rest)
                    branches.append((place, taken, taken or not active))
                elif word in ("elif", "else", "endif"):
                    if not branches:
                        raise JobyardError(f"this `{word}` has no `if`", "Remove it.")
                    opened, _, settled = branches.pop()
                    if word != "endif":
                        taken = not settled and (word == "else" or self._condition(rest))
                        branches.append((opened, taken, settled or taken))
                elif active:
                    self._statement(word, rest, lines, place)
        if branches:
            raise JobyardError("this `if` never ends", "Add `endif`.", branches[-1][0])

    def _statement(self, word: str, rest: str, lines: Iterator[Line], place: str) -> None:
        options, colon, argument = (part.strip() for part in rest.partition(":"))
        if word == "queue":
            self._queue(self._expand(rest), lines, place)
        elif word == "include" and colon:
            self._include(options.lower().split(), self._expand(argument))
        elif word == "error" and colon:
            raise JobyardError(self._expand(argument) or "error", "The file itself says so.")
        elif word == "warning" and colon:
            warn(place, self._expand(argument))
        elif word == "use" and colon:
            problem = f"`use {rest[:200]}` needs a template from a pool's configuration"
            raise JobyardError(problem, "Write out the commands that it stands for.")
        else:
            raise JobyardError(
                "this line is neither `name = value` nor a statement",
                "Start a comment with #, and end a line that goes on with a backslash.",
            )

    def _include(self, options: list[str], argument: str) -> None:
        folder, self.reads_other_files = self._context.folder, True
        if "command" in options or argument.endswith("|"):
            command = argument.removesuffix("|").strip()
            with self._reader.inside(command):
                self._read(lines_of(self._reader.output_of(command, folder), f"`{command}`"))
        elif "ifexist" not in options or os.path.exists(os.path.join(folder, argument)):
            self._include_file(os.path.join(folder, argument))

    def _queue(self, text: str, lines: Iterator[Line], place: str) -> None:
        queue = read_queue(text, lines, self._reader, self._context.folder)
        self._reader.count_jobs(queue.count * len(queue.items))
        self._reader.spend(50 * len(self._definitions))
        self._reader.spend(50 * len(queue.names) * queue.count * len(queue.items))
        self.reads_other_files |= queue.reads_other_files
        self._has_queue = True
        definitions = dict(self._definitions)
        for one in self._context.after:
            define(definitions, one.name, one.text, one.place)
        cluster = number = 0
        executable = definitions["executable"].text if "executable" in definitions else ""
        if self.processes:
            last, is_new = self.processes[-1], executable != self._executable
            cluster, number = (last.cluster + 1, 0) if is_new else (last.cluster, last.number + 1)
        self._executable = executable
        self.processes += (
            Process(definitions, row, self._context, cluster, number + offset, place)
            for offset, row in enumerate(queue.rows())
        )

    def _expand(self, text: str) -> str:
        macros = Process(self._definitions, {}, self._context, 0, 0, "").macros(self._reader)
        expanded = macros.expand(text)
        self.variables |= macros.referenced
        return expanded.strip()

    def _condition(self, text: str) -> bool:
        negated, text = text.startswith("!"), text.removeprefix("!").strip()
        expanded = self._expand(text)
        if text.lower().split()[:1] == ["defined"]:
            name = expanded[len("defined") :].strip()
            result = bool(self._expand(f"$({name})") if re.fullmatch(r"[\w.]+", name) else name)
            result |= bool(name) and "$" in text
        elif match := _COMPARISON.fullmatch(expanded):
            theirs = tuple(map(int, match[2].split(".")))
            ours = _VERSION[: len(theirs)]
            sign = "<" if ours < theirs else ">" if ours > theirs else "="
            result = sign != "=" if match[1] == "!=" else sign in match[1]
        elif expanded.lower() in ("", "yes", "no"):
            result = expanded.lower() == "yes"
        elif (truth := classads.Expression(expanded).holds({})) is not None:
            result = truth
        else:
            problem = f"{expanded[:200]!r} is neither true nor false"
            raise JobyardError(problem, "Write `if defined NAME`, or `if $(NAME)`.")
        return result != negated


def _block(tag: str, lines: Iterator[Line]) -> str:
    """A value of several lines, between `@=tag` and `@tag`."""
    body: list[str] = []
    for line, _ in lines:
        if line == f"@{tag}":
            return "\n".join(body)
        body.append(line)
    raise JobyardError("this value never ends", f"Put @{tag} on a line of its own.")
