"""What the body of a Snakemake job names: its shell command, its script or its `run:` block."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from functools import cache, partial
from types import CodeType
from typing import Any

from msgspec import structs
from snakemake.utils import format as format_command

from jobyard.formats.function_imports import function_references
from jobyard.model.references import Reference, References, Role
from jobyard.plan.references.per_job import CommandReferences
from jobyard.plan.references.shell import shell_references


def job_references(job: Any, folder: str, script: str) -> References:
    """List what a job's body names.

    `folder` is Snakemake's, and `script` is the job's, both as paths from the project's folder.
    """
    if script:
        runner = sys.executable if script.endswith(".py") else ""
        return (Reference(Role.BODY, script, runner, folder),)
    found = _rule_references(job.rule, folder)
    return found.filled(partial(_fill, job)) if found.varies else found.fixed


@cache
def _rule_references(rule: Any, folder: str) -> CommandReferences:
    if rule.shellcmd:
        command = re.sub(r"\$\{\{(\w+)\}\}", r"${\1}", rule.shellcmd)
        return CommandReferences(shell_references(command, folder=folder))
    if not rule.is_run:
        return CommandReferences(())
    found = function_references(rule.run_func, is_described=False)
    found += tuple(_filled_in_scripts(rule.run_func.__code__))
    wanted = (one for one in found if one.word.partition(".")[0] != "snakemake")
    return CommandReferences(structs.replace(one, folder=folder) for one in wanted)


def _filled_in_scripts(block: CodeType) -> Iterator[Reference]:
    """The scripts that a `run:` block names as in `shell("python {params.script}")`."""
    for text in block.co_consts if "shell" in block.co_names else ():
        if isinstance(text, str):
            found = shell_references(text, code_only=True)
            yield from (one for one in found if one.role is Role.SCRIPT and "{" in one.word)


def _fill(job: Any, word: str) -> str:
    with contextlib.suppress(Exception):  # a parameter may need an input that is yet to come
        own = {name: getattr(job, name) for name in ("input", "params") if name in word}
        names = job.rule.workflow.globals | own | {"wildcards": job.wildcards}
        return str(format_command(word, **names))
    return ""
