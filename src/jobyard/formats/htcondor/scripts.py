"""The jobs of a DAG that run beside the controller: its scripts, and steps that join nodes."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from shlex import join, quote
from typing import Final

from jobyard.formats.htcondor.dag_file import Script
from jobyard.model.job import LOCAL, Job, Rule, Setting
from jobyard.model.records import JobRecord, State
from jobyard.model.references import References
from jobyard.model.resources import Resources
from jobyard.plan.references.shell import words_references

SCRIPTS: Final = "dag_scripts"  # a named resource. They take no core, as they mostly wait.
MOST_SCRIPTS: Final = 20
Records = Mapping[str, JobRecord]
_REDIRECTIONS: Final = {"STDOUT": ">>{}", "STDERR": "2>>{}"}


class DagScriptRule(Rule):
    """A local job whose command depends on how other jobs have ended.

    The fingerprint has `code` in place of that command.
    """

    site = LOCAL
    script_references: References = ()
    resources = Resources(cores=0, named=((SCRIPTS, 1),))

    def __init__(
        self, name: str, place: str, code: str, command: Callable[[Records], str] | None = None
    ) -> None:
        super().__init__(name, place)
        self.policy = {"retries": 0}
        self._code = code
        self._command = command

    def recipe(self, job: Job) -> tuple[str, dict[str, str]]:
        return self._code, {}

    def references(self, job: Job) -> References:
        return self.script_references

    def command(self, job: Job, setting: Setting) -> str:
        return self._command(setting.records) if self._command else "true"


def is_done(records: Records, name: str) -> bool:
    """Whether a job is done. Before a run there are no records, and all is taken to go well."""
    return name not in records or records[name].state is State.DONE


def ending(status: int, words: str) -> str:
    """A command that prints these words and exits with this status."""
    return f"echo {quote(words)} >&2; exit {status if 0 <= status < 256 else 1}"


def references_of(script: Script | None, folder: str) -> References:
    if not script:
        return ()
    program, *arguments = script.words
    if os.path.isfile(os.path.join(folder, program)):
        program = os.path.join(".", program)
    return words_references([program, *arguments], code_only=True, folder=folder)


def script_command(script: Script, folder: str, value_of: Callable[[str], object]) -> str:
    """The command for a PRE or POST script. `value_of` gives the value of a word like $JOB."""
    program, *arguments = script.words
    values = (value_of(word.upper()) if word[0] == "$" else None for word in arguments)
    arguments = [
        word if new is None else str(new) for word, new in zip(arguments, values, strict=True)
    ]
    command = join([*_launcher(program, folder), *arguments])
    if script.debug:
        command += " " + _REDIRECTIONS.get(script.debug[1], ">>{} 2>&1").format(
            quote(script.debug[0])
        )
    if script.defer:
        code, seconds = script.defer
        command = f"until {command}; do s=$?; [ $s = {code} ] || exit $s; sleep {seconds}; done"
    return command if folder == "." else f"cd -- {quote(os.path.join('.', folder))}; {command}"


def _launcher(program: str, folder: str) -> list[str]:
    """The words that start a script. One without its execute bit is given to its interpreter."""
    path, local = os.path.join(folder, program), os.path.join(".", program)
    if not os.path.isfile(path):
        return [program]
    if os.access(path, os.X_OK):
        return [local]
    with open(path, "rb") as file:
        first = file.readline(500).decode(errors="replace").replace("\0", "")
    return [*first[2:].strip().split(None, 1), local] if first.startswith("#!") else [local]
