"""Work out which workflow a command line means."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Callable, Sequence
from shlex import quote
from typing import Any, Final, TypeVar

import click
from msgspec import structs

from jobyard.cli import console
from jobyard.cli.script_words import ScriptWords
from jobyard.control.options import Options
from jobyard.formats import command_list
from jobyard.formats.kinds import (
    DEFAULT_FILE,
    HTCONDOR,
    SCRIPTS,
    Kind,
    is_snakefile,
    kind_of,
    kind_of_file,
)
from jobyard.formats.load import SEVERAL, load, refuse_settings
from jobyard.formats.set_resources import set_resources
from jobyard.formats.snakemake import UnknownTarget, default_snakefile
from jobyard.model.errors import JobyardError
from jobyard.model.files import folders_above, normal_path
from jobyard.model.job import LOCAL, Blueprint
from jobyard.model.layout import STDIN
from jobyard.model.records import Run, Source
from jobyard.plan.resolve import resolve
from jobyard.system.text import OPENING, check_name, read_opening, read_stream

_MAY_BE_DATA: Final = (Kind.LIST, Kind.OTHER)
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
    script_words: ScriptWords | None = None,
) -> tuple[Source, Blueprint]:
    """Load the workflow that a command line means.

    The first argument is the file, unless it is a target of the folder's own workflow.
    """
    words = script_words or ScriptWords()
    for text in (*arguments, *settings, *config_files, *words.options, *words.arguments):
        check_name(text)
    first = arguments[0] if arguments else ""
    given = Source("", tuple(arguments), settings, config_files, tool_options=snakemake)
    given.set_resources = options.set_resources if options else ()
    if words.options or words.arguments:
        if os.path.isfile(first) and kind_of_file(first) is Kind.SCRIPT:
            given.file, given.targets = first, given.targets[1:]
            given.sbatch_options, given.arguments = words.options, words.arguments
            return _from_files(given, options)
        if words.options and (os.path.exists(first) or not first.lower().endswith(SCRIPTS)):
            problem = f"{words.options[0]} is an option of sbatch, and so needs a batch script"
            raise JobyardError(problem, "See `jobyard run --help` for Jobyard's own.")
        given.targets = arguments = (*arguments, *words.arguments)
    default = DEFAULT_FILE if os.path.exists(DEFAULT_FILE) else default_snakefile()
    named = structs.replace(given, file=first, targets=tuple(arguments[1:]))
    if _is_stream(first):
        return _from_stream(named)
    if arguments and (not default or _is_surely_a_file(first, default)):
        return _from_files(named, options)
    given.file = default or DEFAULT_FILE
    if not os.path.isfile(first):
        return _from_files(given, options)
    kind = kind_of_file(first)
    try:
        source, blueprint = _load(given, options)
        if _makes(blueprint, first) or (kind in _MAY_BE_DATA and _reads(blueprint, first)):
            _refuse_further_files(source, blueprint)
            return source, blueprint
    except UnknownTarget:
        pass
    if kind is Kind.LIST:
        _refuse_data(first, f"{default} has no use for it")
        console.warn(f"Taking {first} as a list of commands, since {default} has no use for it.")
    return _from_files(named, options)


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
    set_resources(blueprint := load(source), source.set_resources)
    return source, blueprint


def keep_standard_input(blueprint: Blueprint) -> None:
    """Save a list that was piped in, so that `why` and `graph` can load it again."""
    with open(STDIN, "w", encoding="utf-8") as file:
        file.writelines(job.details[0] + "\n" for job in blueprint.jobs)


def _offer(options: Options) -> dict[str, int]:
    amounts = {name: getattr(options, name) for name in ("cores", "local_cores", "memory")}
    return {name: amount for name, amount in amounts.items() if amount} | dict(options.resources)


def _is_stream(word: str) -> bool:
    """Whether this is standard input or a pipe such as <(command), which can be read only once."""
    if word in ("-", "/dev/stdin"):
        return True
    return os.path.exists(word) and stat.S_ISFIFO(os.stat(word).st_mode)


def _is_surely_a_file(word: str, default: str) -> bool:
    """Whether the name alone says that it is no target of `default`."""
    if word.lower().endswith(".py") and (default == DEFAULT_FILE or os.path.isfile(word)):
        return True
    if is_snakefile(word) or not os.path.isfile(word):
        return is_snakefile(word)
    if default != DEFAULT_FILE and word.lower().endswith(SCRIPTS + HTCONDOR):
        return True  # Snakemake takes seconds to ask, and such a script may be what starts it
    return os.path.splitext(os.path.basename(word))[0] == "commands"


def _from_stream(source: Source) -> tuple[Source, Blueprint]:
    place = "standard input"
    if source.file == "-":
        text = read_stream(sys.stdin.buffer, place)
    else:
        with open(source.file, "rb") as pipe:
            text = read_stream(pipe, place)
    if (kind := kind_of(text[:OPENING])) is not Kind.LIST:
        remedy = "Save it in a file, and give the file's name."
        raise JobyardError(f"this is {kind}, and only a list can be piped in", remedy, place)
    _refuse_snakemake_options(source)
    refuse_settings(source, kind)
    blueprint = command_list.parse(text, STDIN)
    for word in source.targets:
        if os.path.exists(word) or word == "-":
            raise JobyardError("it cannot run with a pipe", "Join them with cat.", word)
    return structs.replace(source, file=STDIN), blueprint


def _from_files(source: Source, options: Options | None) -> tuple[Source, Blueprint]:
    """Load a named file. Later words are more files if its kind allows that, or else targets."""
    kind = kind_of_file(source.file) if os.path.isfile(source.file) else Kind.OTHER
    if kind in SEVERAL:
        own_id = os.path.splitext(normal_path(source.file))[0]
        files = dict.fromkeys(w for w in source.targets if os.path.isfile(w) and w != own_id)
        source.targets = tuple(word for word in source.targets if word not in files)
        source.more_files = tuple(dict.fromkeys(map(normal_path, (source.file, *files))))[1:]
        for path in source.more_files:
            if kind is Kind.LIST and kind_of_file(path) is Kind.LIST:
                _refuse_data(path, f"it follows the list {source.file}")
    source, blueprint = _load(source, options)
    _refuse_further_files(source, blueprint)
    return source, blueprint


def _load(source: Source, options: Options | None) -> tuple[Source, Blueprint]:
    if not os.path.isfile(source.file) or kind_of_file(source.file) is not Kind.SNAKEFILE:
        _refuse_snakemake_options(source)
    elif options:
        source.offer, source.remote = _offer(options), options.on != LOCAL
        source.has_site = options.has_site
    return source, load(source)


def _refuse_snakemake_options(source: Source) -> None:
    if source.tool_options:
        raise JobyardError("--snakemake is for a Snakefile, and this is none", "Leave it out.")


def _refuse_data(path: str, reason: str) -> None:
    """Refuse a list whose lines do not look like commands, as running data could do harm."""
    if not command_list.looks_like_commands(read_opening(path)):
        raise JobyardError(
            f"{reason}, and most of its lines do not start with a program",
            f"Check the name. If it is a list of commands, use `jobyard run - < {quote(path)}`.",
            path,
        )


def _refuse_further_files(source: Source, blueprint: Blueprint) -> None:
    """Refuse a target that is itself something to run: it would count as made, and not run."""
    files = [word for word in source.targets if _is_stream(word) or os.path.isfile(word)]
    for path in _not_made(blueprint, files):
        if _is_stream(path) or _is_runnable(path, blueprint):
            remedy = "Run them one after the other."
            raise JobyardError(f"it is no target, and cannot run with {source.file}", remedy, path)


def _is_runnable(path: str, blueprint: Blueprint) -> bool:
    if (kind := kind_of_file(path)) not in _MAY_BE_DATA:
        return True
    is_list = kind is Kind.LIST and command_list.looks_like_commands(read_opening(path))
    return is_list and not _reads(blueprint, path)


def _makes(blueprint: Blueprint, path: str) -> bool:
    return not _not_made(blueprint, [path])


def _not_made(blueprint: Blueprint, words: Sequence[str]) -> list[str]:
    """The words that name no rule or job, and no output or anything in one."""
    if not words or blueprint.made_for:  # then its format has found a job for each
        return []
    names = {rule.name for rule in blueprint.rules}
    names.update(name for job in blueprint.jobs for name in (job.id, job.rule.name))
    outputs = {path for job in blueprint.jobs for path in job.outputs}
    matchers = [matcher for rule in blueprint.rules for matcher in rule.matchers]

    def is_made(path: str) -> bool:
        return path in names or any(
            place in outputs or any(matcher.fullmatch(place) for matcher in matchers)
            for place in (path, *folders_above(path))
        )

    return [word for word in words if not is_made(normal_path(word))]


def _reads(blueprint: Blueprint, word: str) -> bool:
    places = [path := normal_path(word), *folders_above(path)]
    if any(path in paths for paths, _ in blueprint.default_paths):
        return True
    return any(place in job.inputs for job in resolve(blueprint).jobs for place in places)
