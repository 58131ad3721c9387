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
from jobyard.formats.mistyped_settings import refuse_mistyped
from jobyard.formats.set_resources import assignments, check_rule
from jobyard.formats.snakemake import UnknownTarget
from jobyard.formats.snakemake.facts import Invocation
from jobyard.formats.snakemake.options import without_effect
from jobyard.formats.snakemake.resources import MEGABYTE, Budget
from jobyard.model.errors import JobyardError
from jobyard.model.job import Blueprint
from jobyard.model.records import Source
from jobyard.system import machine
from jobyard.system.text import read_opening, warn

OLDEST: Final = (9, 20)
TOO_NEW: Final = (10, 0)


def load(source: Source) -> Blueprint:
    _check_version(source.file)
    from jobyard.formats.snakemake.engine import Snakefile, warm_up
    from jobyard.formats.snakemake.rules import Pipeline

    warm_up()
    gc.freeze()  # taking Snakemake's modules apart would add half a second to the exit
    snakefile = Snakefile(_invocation(source))
    for rule, _, _ in assignments(source.set_resources):
        check_rule(rule, [name for name, *_ in snakefile.rules()])
    source.remote = snakefile.invocation.remote  # a profile may have chosen a site
    if unused := without_effect(snakefile.given, snakefile.flags):
        warn(source.file, f"these options of Snakemake's have no effect: {unused}.")
    if source.settings:
        code = (read_opening(path) for path in snakefile.sources() if os.path.isfile(path))
        refuse_mistyped(source.settings, snakefile.config_of_files(), "\n".join(code))
    steps, given, limits = snakefile.steps(), snakefile.given, snakefile.limits
    here = source.offer.get("local_cores") or given.get("local_cores") or 1
    here = here if source.remote else limits["_cores"]
    budget = Budget(limits, here, snakefile.most_jobs)
    pipeline = Pipeline(snakefile, budget)
    for method in snakefile.unused_software():
        advice = f"To use them, add --snakemake='--sdm {method}'."
        warn(source.file, f"its {method} directives are off, as under Snakemake. {advice}")
    if "nolock" not in given and (locked := snakefile.locked_file()):
        raise JobyardError(
            f"Snakemake has locked {locked}, which this workflow uses too",
            "Let it finish. If it is not running, use `snakemake --unlock`.",
            source.file,
        )
    options: dict[str, Any] = {"local_cores": here}
    if snakefile.site:
        options["on"] = snakefile.site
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
        sets_resources=True,
        made_for=source.targets,
        options=options,
        site_options=pipeline.requests.for_site,
        texts=snakefile.texts(),
        config=snakefile.config,
        conclude=pipeline.conclude,
        would_make=pipeline.would_make,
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
    return Invocation(
        source.file,
        tuple(arguments),
        source.settings,
        cores,
        source.remote,
        set_resources=source.set_resources,
        has_site=source.has_site or source.remote,
    )
