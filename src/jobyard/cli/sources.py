"""Work out which workflow a command line means."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, Final, TypeVar

import click
from msgspec import structs

from jobyard.formats import command_list
from jobyard.formats.load import load
from jobyard.formats.text import check_name, read_stream
from jobyard.model.errors import JobyardError
from jobyard.model.files import normal_path
from jobyard.model.job import Blueprint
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
        "config_files",
        multiple=True,
        type=click.Path(),
        metavar="FILE",
        help="Read wf.config from a TOML, YAML or JSON file.",
    )
    return values(files(command))


def from_arguments(
    arguments: Sequence[str], settings: tuple[str, ...], config_files: tuple[str, ...]
) -> tuple[Source, Blueprint]:
    """The first argument is the file, unless it is something that workflow.py makes or reads."""
    for text in (*arguments, *settings, *config_files):
        check_name(text)
    default = Source(DEFAULT_FILE, tuple(arguments), settings, config_files)
    if not arguments:
        return default, load(default)
    first = arguments[0]
    named = Source(first, tuple(arguments[1:]), settings, config_files)
    if first == "-":
        text = read_stream(sys.stdin.buffer, "standard input")
        return structs.replace(named, file=STDIN), command_list.parse(text, STDIN)
    surely_a_file = first.lower().endswith(".py") or os.path.basename(first).startswith("command")
    if os.path.exists(DEFAULT_FILE) and not surely_a_file:
        blueprint = load(default)
        if not os.path.isfile(first) or _knows(blueprint, normal_path(first)):
            return default, blueprint
    return named, load(named)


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


def _knows(blueprint: Blueprint, path: str) -> bool:
    if any(path in job.outputs or path == job.id for job in blueprint.jobs):
        return True
    if any(matcher.fullmatch(path) for rule in blueprint.rules for matcher in rule.matchers):
        return True
    return any(path in job.inputs for job in resolve(blueprint).jobs)
