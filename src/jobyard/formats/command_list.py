"""A text file with one shell command a line."""

from __future__ import annotations

import os
import re
from hashlib import sha256
from typing import Final

from jobyard.formats.text import read_text, warn
from jobyard.model.errors import JobyardError
from jobyard.model.job import Blueprint, Job, Rule, Setting
from jobyard.model.layout import STDIN

_NOT_FOR_NAMES: Final = re.compile(r"[^\w.]+")
_ONLY_SETS_UP: Final = re.compile(r"(cd|export|source|module|conda activate) [^;&|<>]*")
_ENDS_OF_BLOCKS: Final = frozenset({"done", "fi", "esac", "}"})


class _Line(Rule):
    def command(self, job: Job, setting: Setting) -> str:
        command: str = job.details[0]
        return command

    def recipe(self, job: Job) -> tuple[str, dict[str, str]]:
        return job.details[0], {}

    def place_of(self, job: Job) -> str:
        return f"{self.place}:{job.details[1]}"


def load(path: str) -> Blueprint:
    return parse(read_text(path), path)


def parse(text: str, path: str) -> Blueprint:
    """A job is named by its text, so that lines can be added, removed and moved."""
    name = _NOT_FOR_NAMES.sub("_", os.path.splitext(os.path.basename(path))[0])
    rule = _Line(name, "standard input" if path == STDIN else path)
    jobs: list[Job] = []
    copies: dict[str, int] = {}
    for number, line in enumerate(text.split("\n"), 1):
        command = line.strip()
        if not command or command[0] == "#":
            continue
        if (len(command) - len(command.rstrip("\\"))) % 2 and line.endswith("\\"):
            raise JobyardError(
                "this line ends in a backslash, but each line is a job of its own",
                "Join the lines.",
                f"{rule.place}:{number}",
            )
        if command in _ENDS_OF_BLOCKS:  # the lines inside would run unconditionally
            raise JobyardError(
                f"`{command}` ends a block of lines, but each line is a job of its own",
                "Put the block on one line, or in a script that a line runs.",
                f"{rule.place}:{number}",
            )
        if _ONLY_SETS_UP.fullmatch(command):
            advice = "Each line has a shell of its own; put it before each command, with &&."
            warn(f"{rule.place}:{number}", f"`{command}` does not affect other lines. {advice}")
        hint = _NOT_FOR_NAMES.sub("-", command[:28]).strip("-")
        label = f"{hint}~{sha256(command.encode()).hexdigest()[:8]}"
        copies[label] = copy = copies.get(label, 0) + 1
        job_id = f"{name}[{label}]" if copy == 1 else f"{name}[{label}~{copy}]"
        jobs.append(Job(job_id, rule, details=(command, number)))
    return Blueprint(jobs=jobs, default_jobs=jobs, place=rule.place)
