"""A text file with one shell command a line."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from hashlib import sha256
from itertools import islice
from typing import Final

from jobyard.formats.foreign_directives import refuse_foreign_directives
from jobyard.formats.shell_syntax import outline
from jobyard.formats.variables import conditions_of_code
from jobyard.model.errors import JobyardError
from jobyard.model.job import Blueprint, Job, Rule, Setting
from jobyard.model.layout import STDIN
from jobyard.model.references import References
from jobyard.plan.references.shell import shell_references
from jobyard.system.text import read_text

_NOT_FOR_NAMES: Final = re.compile(r"[^\w.]+")
_ONE_JOB: Final = "To run the whole file as one job, start it with #!/bin/bash."
_PART_OF_BLOCK: Final = re.compile(r"(?:do|done|then|elif|else|fi|esac|\}|\))(?![^\s;&|<>])")
_FALLBACK: Final = re.compile(r"\|\|\s*+(?:\{[^{}]*+\}|[^;&|]*+)")
_SETS_UP: Final = re.compile(
    r"""(?:then\s+|else\s+)?(?:
        (?:cd|pushd|popd|export|unset|declare|typeset|readonly|alias|set|shopt|ulimit|umask|trap
          |read|mapfile|readarray|source|\.|ml|workon|deactivate|spack\s+(?:load|env\s+activate)
          |module\s+(?:-\S+\s+)*+(?:load|add|unload|rm|purge|swap|switch|use|restore|reset)
          |(?:conda|mamba|micromamba|pyenv)\s+(?:de)?activate)(?:\s[^|]*)?
        |exec(?:\s*+\d?[<>&]++\s*+\S++)++
        |(?:[A-Za-z_][\w\[\]]*+\+?=\S*+\s*+)++
    )""",
    re.VERBOSE,
)
_TIDIES_UP: Final = re.compile(r"cd\s+(?:-|[./]+)$|popd|unset|set \+|.*(?:deactivate|unload|purge)")
_REPORTS: Final = re.compile(
    r"""(?:echo|printf|pwd|date|ls|hostname|printenv|which|type|command\s+-v|nvidia-smi|true
          |(?:module|conda|mamba|pip3?)\s+(?:list|info))(?:\s[^<>|]*+)?
        |env|\S+\s+--?(?:version|V)""",
    re.VERBOSE,
)
# A test that ends the script, as in `[ -d out ] || exit`.
_GUARDS: Final = re.compile(
    r"(?:(?:if\s++)?(?:\[\[?\s[^]]*+\]++|test\s[^;&|]*+)\s*+(?:\|\||&&|;\s*+then)[\s{]*+"
    r"(?:echo[^;]*+;\s*+)?)?exit[\s\d;]*+(?:\}|fi)?"
)
_DEFINES: Final = re.compile(
    r"""(?:function\s+[\w-]+|[\w-]+\s*\(\)).*\};?|eval\s+"?(?:\$\(.*\)|`.*`)"?"""
)
_STARTS_COMMAND: Final = re.compile(r"[({]\s*[a-z./]|[A-Za-z_]\w*=\S*\s+\S|\$\{?[A-Za-z_]")
_SHELL_WORDS: Final = frozenset(
    {"cd", "for", "if", "while", "until", "[[", "time", "exec", "source", ".", "export", "module"}
)


class _Line(Rule):
    def command(self, job: Job, setting: Setting) -> str:
        command: str = job.details[0]
        return command

    def recipe(self, job: Job) -> tuple[str, dict[str, str]]:
        return job.details[0], {}

    def conditions(self, job: Job) -> dict[str, str]:
        return conditions_of_code(job.details[0])

    def references(self, job: Job) -> References:
        return shell_references(job.details[0], code_only=True)

    def place_of(self, job: Job) -> str:
        return f"{self.place}:{job.details[1]}"


def load(path: str) -> Blueprint:
    return parse(read_text(path), path)


def parse(text: str, path: str) -> Blueprint:
    """Make a job of each line. It is named by its text, so lines can be added and moved."""
    name = _NOT_FOR_NAMES.sub("_", os.path.splitext(os.path.basename(path))[0])
    rule = _Line(name, "standard input" if path == STDIN else path)
    refuse_foreign_directives(text, rule.place)
    jobs: list[Job] = []
    copies: dict[str, int] = {}
    lines = list(_commands(text))
    for number, command in lines:
        if fault := _fault(command, is_last=number == lines[-1][0]):
            problem, remedy = fault
            raise JobyardError(
                f"{problem}: each line is a job of its own",
                f"{remedy} {_ONE_JOB}",
                f"{rule.place}:{number}",
            )
        hint = _NOT_FOR_NAMES.sub("-", command[:28]).strip("-")
        label = f"{hint}~{sha256(command.encode()).hexdigest()[:8]}"
        copies[label] = copy = copies.get(label, 0) + 1
        job_id = f"{name}[{label}]" if copy == 1 else f"{name}[{label}~{copy}]"
        jobs.append(Job(job_id, rule, details=(command, number)))
    return Blueprint(jobs=jobs, default_jobs=jobs, place=rule.place)


def looks_like_commands(text: str) -> bool:
    """Whether most of the first lines start with a program, as those of a file of data do not."""
    from shutil import which

    def starts_command(line: str) -> bool:
        word = line.split()[0]
        return bool(word in _SHELL_WORDS or _STARTS_COMMAND.match(line) or which(word))

    verdicts = [starts_command(command) for _, command in islice(_commands(text), 50)]
    return "\0" not in text and 2 * sum(verdicts) > len(verdicts)


def _commands(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        if (command := line.strip()) and command[0] != "#":
            yield number, command


def _fault(command: str, *, is_last: bool) -> tuple[str, str] | None:
    """Why a line cannot stand alone, and the remedy; or None if it can."""
    text, left_open = outline(command)
    text = text.rstrip("; \t")
    if (len(command) - len(command.rstrip("\\"))) % 2:
        return "this line ends in a backslash", "Join the lines."
    if left_open or text.endswith(("|", "&&")):
        return f"this line leaves `{left_open or text[-2:].strip()}` open", "Join the lines."
    if block := _PART_OF_BLOCK.match(text):  # the lines inside would run unconditionally
        return f"`{block[0]}` is part of a block of lines", "Put the block on one line."
    if text.endswith("&"):
        return "nothing would wait for this command", "Delete the &: lines run side by side."
    if not is_last and text == "wait":
        return "`wait` would not hold back other lines", "Run the parts as two lists, in turn."
    if not is_last and _GUARDS.fullmatch(text):
        return "`exit` would not stop other lines", "Put the test, with &&, before each command."
    if not is_last and (_DEFINES.fullmatch(command) or _only_sets_up(text)):
        remedy = "Put it, with &&, before each command that needs it."
        return f"`{command[:80]}` would not affect other lines", remedy
    return None


def _only_sets_up(text: str) -> bool:
    """Whether a line's last work is to change its shell, which can only be for later lines."""
    parts = _FALLBACK.sub("", text).removesuffix("; fi").replace("&&", ";").split(";")
    while len(parts) > 1 and _REPORTS.fullmatch(parts[-1].strip()):
        parts.pop()
    last = parts[-1].strip()
    return bool(_SETS_UP.fullmatch(last)) and not (len(parts) > 1 and _TIDIES_UP.match(last))
