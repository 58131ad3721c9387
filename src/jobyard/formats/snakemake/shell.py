"""The bash that does for a plain shell job all that Snakemake would."""

from __future__ import annotations

import inspect
import os
import tempfile
from shlex import join, quote
from typing import Final

from jobyard.formats.snakemake.facts import TIMESTAMP, Shell
from jobyard.system.processes import THREAD_VARIABLES

_STRICT: Final = "set -euo pipefail; "  # every job's shell is so already
_TEMPORARY: Final = ("TMPDIR", "TMP", "TEMPDIR", "TEMP")


def script(shell: Shell, *, on_site: bool) -> str:
    before: list[str] = []
    after: list[str] = []
    if shell.folder:
        before.append(f"cd {quote(os.path.join('.', shell.folder))}")
    if shell.command:
        before += _exports(shell, on_site)
    if shell.logs:
        before.append(_logs_at_exit(shell.logs))
    if shell.touched:
        after += *_folders_for(shell.touched), f"touch -- {join(shell.touched)}"
    for folder in map(quote, shell.stamped):
        after.append(f"[ ! -d {folder} ] || [ -h {folder} ] || : >{folder}/{TIMESTAMP}")
    body = _body(shell, alone=not (after or shell.logs))
    return "\n".join(filter(None, ("; ".join(before), body, "; ".join(after)))) or ":"


def own_command(shell: Shell) -> str:
    """The rule's command, with the prefix and suffix that the Snakefile has set, if any."""
    return inspect.cleandoc(shell.command.removeprefix(_STRICT))


def environment(threads: int, *, on_site: bool) -> dict[str, str]:
    """Snakemake's variables that a worker does not set, as far as they are known here."""
    temporary = {} if on_site else dict.fromkeys(_TEMPORARY, tempfile.gettempdir())
    return {"GOTO_NUM_THREADS": str(threads), **temporary}


def _exports(shell: Shell, on_site: bool) -> list[str]:
    values = [
        f"{name}={quote(value)}"
        for name, value in shell.variables.items()
        if name not in THREAD_VARIABLES and name.isidentifier()
    ]
    folder = quote(shell.temporary_folder) if shell.temporary_folder else '"${TMPDIR:-/tmp}"'
    if shell.temporary_folder or on_site:
        values.append(f"{{{','.join(_TEMPORARY)}}}={folder}")
    steps = [f"mkdir -p -- {folder}"] if shell.temporary_folder else []
    return [*steps, f"export {' '.join(values)}"] if values else []


def _logs_at_exit(logs: list[str]) -> str:
    """The line that makes each log exist afterwards, however the job ends."""
    make_missing = "; ".join(f"[ -e {path} ] || : >{path}" for path in map(quote, logs))
    return f"trap {quote(make_missing)} EXIT"


def _folders_for(paths: list[str]) -> list[str]:
    folders = dict.fromkeys(quote(folder) for path in paths if (folder := os.path.dirname(path)))
    return [f"[ -d {folder} ] || mkdir -p -- {folder}" for folder in folders]


def _body(shell: Shell, *, alone: bool) -> str:
    """The line that runs the command.

    Unless it is `alone`, the command's own `exit`, `cd` and `trap` must not reach ours.
    """
    if not (command := shell.command):
        return ""
    if shell.executable:
        return join([shell.executable, "-c", command])
    strict = command.startswith(_STRICT)
    command = command.removeprefix(_STRICT).lstrip() if strict else f"set +euo pipefail; {command}"
    return command if alone else f"(eval {quote(command)})"
