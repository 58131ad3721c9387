"""`jobyard provenance`."""

from __future__ import annotations

import os
from importlib.util import find_spec

import click

from jobyard.cli import console
from jobyard.cli.common import folder_option, json_option
from jobyard.model.errors import JobyardError, abridge
from jobyard.queries.methods import Section, headline, sections
from jobyard.queries.provenance import Tracer
from jobyard.queries.view import StateView


@click.command()
@click.argument("names", nargs=-1, required=True, type=click.Path(), metavar="FILE...")
@folder_option
@json_option
@click.option("--ro-crate", type=click.Path(), metavar="DIR", help="Write an RO-Crate there.")
def provenance(names: tuple[str, ...], as_json: bool, ro_crate: str | None) -> None:
    """Show how files were made, back to their sources.

    A job, a rule or a folder stands for its outputs.
    """
    if as_json and ro_crate:
        raise click.UsageError("--json and --ro-crate do not go together.")
    if ro_crate is not None:
        _check_crate(ro_crate)
    with StateView.open() as view:
        tracer = Tracer(view.store)
        found = tracer.trace(names)
        if as_json:
            console.print_json(found)
        elif ro_crate:
            from jobyard.queries.ro_crate import write_crate

            if lacking := write_crate(found, tracer.text, ro_crate):
                console.warn(f"Only described, as changed, gone or remote: {abridge(lacking, 10)}.")
            console.say(f"Wrote {os.path.join(ro_crate, 'ro-crate-metadata.json')}.")
        else:
            console.say(headline(found))
            for section in sections(found, tracer.text):
                _print(section)


def _check_crate(folder: str) -> None:
    if not find_spec("rocrate"):
        raise JobyardError("--ro-crate needs the package rocrate", "Install jobyard[rocrate].")
    if not folder or (os.path.lexists(folder) and not _is_empty_folder(folder)):
        raise JobyardError(f"'{folder}' is in the way", "Name a new or empty folder.", "--ro-crate")


def _is_empty_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path) and not os.listdir(path)


def _print(section: Section) -> None:
    console.say(f"\n{section.title}")
    if section.command:
        console.say("   $ " + section.command.replace("\n", "\n     "))
    width = max((len(label) for label, _ in section.facts), default=0)
    for label, text in section.facts:
        console.say(f"   {label:{max(width, 10)}}  {text}".rstrip())
