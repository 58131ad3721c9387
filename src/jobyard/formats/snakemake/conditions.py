"""Work out what decides a job's result beyond the code and parameters that Snakemake compares."""

from __future__ import annotations

import re
from functools import cache
from string import Formatter
from types import SimpleNamespace
from typing import Any

from jobyard.formats.snakemake.values import OF_THE_JOB, NamedValues, root_of, value_of
from jobyard.formats.variables import conditions_of_code
from jobyard.model.fingerprint import UNDECIDED, WILDCARDS


class _AnyResources:
    """Has 1 of every resource, since resources are no part of a fingerprint."""

    def __getattr__(self, name: str) -> int:
        return 1

    def __getitem__(self, name: str) -> int:
        return 1

    def get(self, name: str, default: object = None) -> int:
        return 1


def conditions_of(job: Any, values: NamedValues, script: str, around: str) -> dict[str, str]:
    """Give those of one of Snakemake's jobs. `around` is the shell's own prefix and suffix."""
    rule, command, scope = job.rule, job.rule.shellcmd, job.rule.run_func.__globals__
    params, found = _parameters(job, values)
    if command:
        given = {name: scope[name] for name in scope.keys() - OF_THE_JOB if name in command}
        given |= {"input": job.input, "output": job.output}
        given |= dict.fromkeys(("rule", "rulename", "name"), rule.name)
        found |= values.in_command(command, given) | conditions_of_code(command)
    elif rule.is_run:
        found |= values.in_function(rule.run_func, {"wildcards": job.wildcards, "params": params})
    else:
        found |= values.in_script(script, scope["config"]) | conditions_of_code(script)
    if job.wildcards_dict and (used := _wildcards_used(job, script)):
        found[WILDCARDS] = repr(used)
    for kind, paths in ("input", job.input), ("output", job.output):
        if not command:
            found |= values.of(kind, paths)
        if not command or re.search(rf"\{{{kind}[:}}]", command):  # which shows no names
            for index, (name, group) in enumerate(paths.items()):
                found |= values.of(f"{kind}.{index if command else name}", group)
    if around and (command or rule.is_run):
        found |= values.of("the shell's prefix or suffix", around)
    return found


def _wildcards_used(job: Any, script: str) -> list[object]:
    """Give the values that fill a command, in order; or all by name, for code that may read any."""
    rule = job.rule
    if rule.shellcmd:
        try:
            fields = _wildcard_fields(rule.shellcmd)
            return [str(value_of(field, {"wildcards": job.wildcards})) for field in fields]
        except (AttributeError, LookupError, TypeError, ValueError):  # the job will report it
            return [None]
    code = rule.run_func_src if rule.is_run else script
    return sorted(job.wildcards_dict.items()) if not code or "wildcards" in code else []


@cache
def _wildcard_fields(command: str) -> list[str]:
    fields = (field for _, field, _, _ in Formatter().parse(command) if field)
    return [field for field in fields if root_of(field) == "wildcards"]


def _parameters(job: Any, values: NamedValues) -> tuple[Any, dict[str, str]]:
    rule = job.rule
    params: Any = ()
    names = [f"params.{name or index}" for index, (name, _) in enumerate(rule.params._allitems())]
    if names:
        fixed = SimpleNamespace(resources=_AnyResources())
        try:
            params, _ = rule.expand_params(job.wildcards_dict, job.input, job.output, fixed)
        except Exception:  # its inputs may be yet to come
            return None, dict.fromkeys(names, UNDECIDED)
    found: dict[str, str] = {}
    for name, value in zip(names, params, strict=False):
        is_known = type(value).__name__ != "TBDString"
        found |= values.of(name, value) if is_known else {name: UNDECIDED}
    return params, found
