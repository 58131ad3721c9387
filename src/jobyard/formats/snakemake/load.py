"""A Snakefile as a blueprint."""

from __future__ import annotations

import gc
import os
import re
import shlex
from functools import partial
from importlib import metadata
from typing import Any, Final

from jobyard.formats.config import split_setting
from jobyard.formats.snakemake import UnknownTarget
from jobyard.formats.snakemake.facts import Invocation
from jobyard.formats.snakemake.resources import MEGABYTE, Budget
from jobyard.formats.text import warn
from jobyard.model.errors import JobyardError
from jobyard.model.job import Blueprint
from jobyard.model.records import Source
from jobyard.worker import machine

OLDEST: Final = (9, 20)
TOO_NEW: Final = (10, 0)


def load(source: Source) -> Blueprint:
    _check_version(source.file)
    from jobyard.formats.snakemake.engine import Snakefile, warm_up
    from jobyard.formats.snakemake.rules import Pipeline

    warm_up()
    gc.freeze()  # taking Snakemake's modules apart would add half a second to the exit
    invocation = _invocation(source)
    snakefile = Snakefile(invocation)
    steps, given, limits = snakefile.steps(), snakefile.given, snakefile.limits
    here = source.offer.get("local_cores") or given.get("local_cores") or 1
    here = here if source.remote else limits["_cores"]
    budget = Budget(limits, here)
    pipeline = Pipeline(snakefile, invocation, budget)
    for method in snakefile.unused_software():
        advice = f"To use them, add --snakemake='--sdm {method}'."
        warn(source.file, f"its {method} directives are off, as under Snakemake. {advice}")
    if snakefile.is_locked:
        warn(source.file, "Snakemake has locked this folder. Make sure that it is not running.")
    options: dict[str, Any] = {"local_cores": here}
    if "latency_wait" in given:
        options["output_wait"] = given["latency_wait"]
    options["force"] = tuple(step.id for step in steps if snakefile.is_forced(step))
    jobs = pipeline.jobs(steps)
    hooks = {name: [partial(snakefile.handle, name)] for name in ("start", "success", "failure")}
    hooks["start"].insert(0, partial(snakefile.start))
    return Blueprint(
        rules=list(pipeline.declared.values()) if jobs else (),
        jobs=jobs,
        default_jobs=jobs,
        hooks=hooks,
        place=source.file,
        limits=budget.offered | {"cores": here},
        keep_going="keep_going" in given,
        made_for=source.targets,
        options=options,
        conclude=pipeline.conclude,
    )


def _check_version(place: str) -> None:
    supported = "snakemake>={}.{},<{}".format(*OLDEST, TOO_NEW[0])
    remedy = f"Install '{supported}' beside Jobyard, as the extra jobyard[snakemake] does."
    try:
        found = metadata.version("snakemake")
    except metadata.PackageNotFoundError:
        raise UnknownTarget("a Snakefile needs Snakemake to read it", remedy, place) from None
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", found)[:2])) < TOO_NEW:
        raise JobyardError(f"Jobyard does not work with Snakemake {found}", remedy, place)


def _invocation(source: Source) -> Invocation:
    try:
        arguments = shlex.split(source.tool_options)
    except ValueError as error:
        raise JobyardError(str(error).lower(), "Quote as in a shell.", "--snakemake") from None
    offer = dict(source.offer)
    offer.pop("local_cores", None)
    if cores := offer.pop("cores", None):
        arguments.append(f"--cores={cores}")
    if memory := offer.pop("memory", None):
        offer["mem_mb"] = memory // MEGABYTE
    if offer:
        arguments += "--resources", *(f"{name}={amount}" for name, amount in offer.items())
    for path in source.config_files:
        if not os.path.isfile(path):
            remedy = f"For a value, write --set {path}." if "=" in path else "Check its name."
            raise JobyardError(f"there is no config file '{path}'", remedy)
    if source.config_files:
        arguments += "--configfile", *source.config_files
    if source.targets:
        arguments += "--", *source.targets
    for setting in source.settings:
        split_setting(setting, "--set")
    cores = None if source.remote else machine.cores()
    return Invocation(source.file, tuple(arguments), source.settings, cores, source.remote)
