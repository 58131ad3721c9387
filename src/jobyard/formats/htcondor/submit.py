"""A submit file as a workflow."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping

from jobyard.formats.htcondor.jobs import ProcessRule, rule_name, rules_of
from jobyard.formats.htcondor.macros import Definition
from jobyard.formats.htcondor.program import URL
from jobyard.formats.htcondor.reading import FileReader
from jobyard.formats.htcondor.submit_file import Context, Description
from jobyard.model.errors import JobyardError
from jobyard.model.files import folders_above, normal_path
from jobyard.model.job import NOTHING, Blueprint, Job
from jobyard.system.names import Names
from jobyard.system.text import warn


def load(
    path: str,
    *,
    name: str = "",
    folder: str = "",
    macros: Mapping[str, str] = NOTHING,
    attributes: Mapping[str, str] = NOTHING,
    requirements: str = "",
    remove_when: str = "",
) -> Blueprint:
    """The jobs `name[0]`, `name[1]`... that condor_submit would queue if it were run in `folder`.

    `macros` override the file's, and may be commands. `attributes` are ClassAd expressions, as are
    `requirements` and `remove_when`, which add to the file's own and to its `periodic_remove`.
    """
    name = name or rule_name(path)
    given = {**macros, **{f"MY.{key}": text for key, text in attributes.items()}}
    if requirements:
        given["requirements"] = f"($(requirements:true)) && ({requirements})"
    after = tuple(Definition(key, text, path) for key, text in given.items())
    reader = FileReader()
    before = after[: len(macros)]  # for `if`, `include` and `queue`
    description = Description(Context(name, folder, before, after), reader).read_file(path)
    description.variables.update(key.lower() for key in macros)
    jobs: list[Job] = []
    names = Names()
    for rule in rules_of(name, description, reader, remove_when):
        rule.check_files()
        rule.traces, rule.peers = _traces(rule), jobs
        jobs.append(Job(f"{name}[{len(jobs)}]", rule, _inputs(rule, names)))
    if not jobs:
        warn(path, "it queues no jobs")
    return Blueprint(
        jobs=jobs, default_jobs=jobs, place=path, limits=reader.limits, keep_going=True
    )


def read_macros(settings: Iterable[str]) -> dict[str, str]:
    macros = {}
    for text in settings:
        if not (match := re.fullmatch(r"\s*(\+?[\w.]+)\s*=(.*)", text)):
            raise JobyardError(f"'{text}' sets no macro", "Write NAME=VALUE.", "--set")
        macros[match[1]] = match[2].strip()
    return macros


def _traces(rule: ProcessRule) -> tuple[str, ...]:
    program = rule.program
    if rule.volatile or rule.is_noop:
        return ()
    returned = [path for _, path in program.outputs or () if program.sandboxed]
    return tuple(path for path in (program.output, *returned) if path and not URL.match(path))


def _inputs(rule: ProcessRule, names: Names) -> tuple[str, ...]:
    """Those that decide a rerun. What the job itself writes to would always seem changed."""
    program, log = rule.program, rule.audience.log if rule.audience else ""
    written = [program.output, program.error, log, program.destination, *program.remaps.values()]
    places = {
        names.absolute(names.real(normal_path(path))) for path in (*written, *rule.traces) if path
    }
    places.add(names.absolute("."))
    places |= {"/", *(folder for place in places for folder in folders_above(place))}
    needs = dict.fromkeys(program.needs())
    real = {one: names.absolute(names.real(normal_path(one))) for one in needs}
    return tuple(one for one in needs if real[one] not in places and os.path.exists(one))
