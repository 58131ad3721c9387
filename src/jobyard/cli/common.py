"""Options that several commands share."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from typing import Any

import click


def open_missing_streams() -> None:
    """Send closed standard streams to /dev/null, before a file of ours takes their numbers."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            setattr(sys, name, stream := open(os.devnull, mode))  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)


def _change_folder(context: click.Context, _: click.Parameter, folder: str | None) -> None:
    if folder:
        os.chdir(folder)
        os.environ["PWD"] = os.getcwd()


def complete_jobs(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    from jobyard.queries.view import StateView

    with StateView.open() as view:
        names = {name for job in view.statuses() for name in (job.id, job.rule)}
    return sorted(name for name in names if name.startswith(start))[:500]


folder_option = click.option(
    "-C",
    type=click.Path(exists=True, file_okay=False),
    metavar="DIR",
    callback=_change_folder,
    expose_value=False,
    is_eager=True,
    help="Work in this folder.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def disk_options(command: Callable[..., Any]) -> Callable[..., Any]:
    disk = click.option("--disk", metavar="SIZE", help="The most room for temporary files.")
    order = click.option(
        "--order", metavar="time|disk", help="What to save first.  [default: time]"
    )
    return disk(order(command))


def read_site_options(settings: tuple[str, ...]) -> dict[str, object]:
    """Parse the `-o` options. Lists and tables are as in TOML, and a repeated key makes a list."""
    from jobyard.config.documents import parse_toml
    from jobyard.formats.config import split_setting

    given: dict[str, list[object]] = {}
    for key, text in (split_setting(setting, "-o") for setting in settings):
        structured = text.startswith(('["', "['", "[{", "[]", "{ ")) or re.match(r"\{\w+ *=", text)
        value = parse_toml(f"value = {text}", f"-o {key}")["value"] if structured else text
        given.setdefault(key, []).append(value)
    return {key: values[0] if len(values) == 1 else values for key, values in given.items()}
