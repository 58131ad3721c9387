"""Work out what decides a job's result beyond the code and parameters that Snakemake compares."""

from __future__ import annotations

import re
from types import SimpleNamespace
from typing import Any

from jobyard.formats.snakemake.values import OF_THE_JOB, NamedValues
from jobyard.formats.variables import conditions_of_code
from jobyard.model.fingerprint import UNDECIDED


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
        found |= values.in_command(command, given) | conditions_of_code(command)
    elif rule.is_run:
        found |= values.in_function(rule.run_func, {"wildcards": job.wildcards, "params": params})
    else:
        found |= values.in_script(script, scope["config"]) | conditions_of_code(script)
    for kind, paths in ("input", job.input), ("output", job.output):
        if not command:
            found |= values.of(kind, paths)
        if not command or re.search(rf"\{{{kind}[:}}]", command):  # which shows no names
            for index, (name, group) in enumerate(paths.items()):
                found |= values.of(f"{kind}.{index if command else name}", group)
    if around and (command or rule.is_run):
        found |= values.of("the shell's prefix or suffix", around)
    return found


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
