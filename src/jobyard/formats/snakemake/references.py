"""What the body of a Snakemake job names: its shell command, its script or its `run:` block."""

from __future__ import annotations

import contextlib
import re
import sys
from functools import cache, partial
from typing import Any

from msgspec import structs
from snakemake.utils import format as format_command

from jobyard.formats.function_imports import function_references
from jobyard.formats.snakemake.values import NamedValues
from jobyard.model.references import Reference, References, Role
from jobyard.plan.references.per_job import CommandReferences, value_references
from jobyard.plan.references.shell import shell_references


def job_references(job: Any, folder: str, script: str, values: NamedValues) -> References:
    """List what a job's body names.

    `folder` is Snakemake's, and `script` is the job's, both as paths from the project's folder.
    """
    if script:
        runner = sys.executable if script.endswith(".py") else ""
        return Reference(Role.BODY, script, runner, folder), *_in_parameters(job, folder)
    found = _rule_references(job.rule, folder, values)
    return found.filled(partial(_fill, job)) if found.varies else found.fixed


@cache
def _rule_references(rule: Any, folder: str, values: NamedValues) -> CommandReferences:
    if rule.shellcmd:
        return CommandReferences(_in_command(rule.shellcmd, folder))
    if not rule.is_run:
        return CommandReferences(())
    found = function_references(rule.run_func, is_described=False)
    wanted = (one for one in found if one.word.partition(".")[0] != "snakemake")
    commands = values.commands_in(rule.run_func)
    named = (one for command in commands for one in _in_command(command, folder))
    return CommandReferences([*(structs.replace(one, folder=folder) for one in wanted), *named])


def _in_parameters(job: Any, folder: str) -> References:
    with contextlib.suppress(Exception):  # one may need an input that is yet to come
        return value_references(job.params if job.rule.params else (), folder)
    return ()


def _in_command(command: str, folder: str) -> References:
    return shell_references(re.sub(r"\$\{\{(\w+)\}\}", r"${\1}", command), folder=folder)


def _fill(job: Any, word: str) -> str:
    with contextlib.suppress(Exception):  # a parameter may need an input that is yet to come
        own = {name: getattr(job, name) for name in ("input", "params") if name in word}
        names = job.rule.workflow.globals | own | {"wildcards": job.wildcards}
        text, cache = str(format_command(word, **names)), job.rule.workflow.sourcecache
        return text.replace(f"{cache.runtime_cache_path}/file/", "/")  # a copy, to its source
    return ""
