"""Work out which workflow a command line means."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO, Final, TypeVar

import click
from msgspec import structs

from jobyard.cli import console
from jobyard.control.options import Options
from jobyard.formats import command_list
from jobyard.formats.load import HTCONDOR, SCRIPTS, load
from jobyard.formats.snakemake import UnknownTarget, find_snakefile
from jobyard.formats.text import check_name, read_stream
from jobyard.model.errors import JobyardError
from jobyard.model.files import folders_above, normal_path
from jobyard.model.job import LOCAL, Blueprint
from jobyard.model.layout import STDIN
from jobyard.model.records import Run, Source
from jobyard.plan.resolve import resolve

DEFAULT_FILE: Final = "workflow.py"
F = TypeVar("F", bound=Callable[..., Any])


def config_options(command: F) -> F:
    values = click.option(
        "--set", "settings", multiple=True, metavar="KEY=VALUE", help="Set a value in wf.config."
    )
    files = click.option(
        "--config",
        "--configfile",
        "config_files",
        multiple=True,
        type=click.Path(),
        metavar="FILE",
        help="Read wf.config from a TOML, YAML or JSON file.",
    )
    return values(files(command))


def from_arguments(
    arguments: Sequence[str],
    settings: tuple[str, ...],
    config_files: tuple[str, ...],
    options: Options | None = None,
    snakemake: str = "",
) -> tuple[Source, Blueprint]:
    """The first argument is the file, unless it is something that workflow.py makes or reads."""
    for text in (*arguments, *settings, *config_files):
        check_name(text)
    first = arguments[0] if arguments else ""
    is_file = os.path.isfile(first)
    is_stream = first == "-" or (os.path.exists(first) and stat.S_ISFIFO(os.stat(first).st_mode))
    surely_a_file = first.lower().endswith(".py") or (
        is_file and os.path.splitext(os.path.basename(first))[0] == "commands"
    )
    is_other = is_stream or (is_file and surely_a_file) or os.path.exists(DEFAULT_FILE)
    is_other |= is_file and first.lower().endswith((*SCRIPTS, *HTCONDOR))
    if found := find_snakefile(arguments, by_default=not is_other):
        source = Source(*found, settings, config_files, tool_options=snakemake)
        if options:
            source.offer, source.remote = _offer(options), options.on != LOCAL
        try:
            return source, load(source)
        except UnknownTarget:
            if not is_file or first == source.file:
                raise
        console.warn(f"Taking {first} as a list of commands, not as a target of {source.file}.")
    if snakemake:
        raise JobyardError("--snakemake is for a Snakefile, and this is none", "Leave it out.")
    default = Source(DEFAULT_FILE, tuple(arguments), settings, config_files)
    if not arguments:
        return default, load(default)
    named = Source(first, tuple(arguments[1:]), settings, config_files)
    if is_script := first.lower().endswith(SCRIPTS):
        named.more_files = tuple(word for word in named.targets if word.lower().endswith(SCRIPTS))
        named.targets = tuple(word for word in named.targets if word not in named.more_files)
    if first == "-":
        return _from_stream(named, sys.stdin.buffer)
    if is_stream:  # as in <(command)
        with open(first, "rb") as pipe:
            return _from_stream(named, pipe)
    if surely_a_file or not os.path.exists(DEFAULT_FILE):
        return named, load(named)
    blueprint = load(default)
    if not is_file or _knows(blueprint, normal_path(first)):
        return default, blueprint
    blueprint = load(named)
    if not is_script and not first.lower().endswith(HTCONDOR):
        console.warn(
            f"Taking {first} as a list of commands, since {DEFAULT_FILE} has no use for it."
        )
    return named, blueprint


def from_last_run(
    run: Run | None, settings: tuple[str, ...], config_files: tuple[str, ...]
) -> tuple[Source, Blueprint]:
    last = run.source if run else Source(DEFAULT_FILE)
    source = structs.replace(
        last, settings=last.settings + settings, config_files=last.config_files + config_files
    )
    if not source.file:
        raise JobyardError(
            "the last run was started from Python code that cannot be loaded again",
            "Use `jobyard status --all`, or wf.run(dry_run=True) in that code.",
        )
    return source, load(source)


def keep_standard_input(blueprint: Blueprint) -> None:
    """So that `why` and `graph` can load the list again."""
    with open(STDIN, "w", encoding="utf-8") as file:
        file.writelines(job.details[0] + "\n" for job in blueprint.jobs)


def _offer(options: Options) -> dict[str, int]:
    amounts = {name: getattr(options, name) for name in ("cores", "local_cores", "memory")}
    return {name: amount for name, amount in amounts.items() if amount} | dict(options.resources)


def _from_stream(source: Source, stream: BinaryIO) -> tuple[Source, Blueprint]:
    text = read_stream(stream, "standard input")
    return structs.replace(source, file=STDIN), command_list.parse(text, STDIN)


def _knows(blueprint: Blueprint, path: str) -> bool:
    """Errs towards yes: to run a file of data as commands could do harm."""
    places = [path, *folders_above(path)]
    if any(rule.name == path for rule in blueprint.rules) or any(
        path == job.id or any(place in job.outputs for place in places) for job in blueprint.jobs
    ):
        return True
    matchers = [matcher for rule in blueprint.rules for matcher in rule.matchers]
    if any(matcher.fullmatch(place) for matcher in matchers for place in places):
        return True
    if any(path in paths for paths, _ in blueprint.default_paths):
        return True
    return any(place in job.inputs for job in resolve(blueprint).jobs for place in places)
