"""Have Snakemake read its command line and profiles, with or without their executor's plugin."""

from __future__ import annotations

import contextlib
import dataclasses
import io
from collections.abc import Sequence
from typing import Any, Final

from snakemake import cli

from jobyard.formats.snakemake.engine.patching import replaced
from jobyard.formats.snakemake.options import PLUGIN_OPTIONS
from jobyard.model.errors import JobyardError

_usual_parser: Final = cli.get_argument_parser


def parse_arguments(words: Sequence[str]) -> tuple[Any, Any]:
    """Give the parser, which has read the profiles, and the arguments."""
    try:
        with (
            contextlib.redirect_stderr(io.StringIO()) as said,
            replaced(cli, get_argument_parser=_parser),
        ):
            parser, arguments = cli.parse_args(list(words))
    except (SystemExit, Exception) as error:  # Snakemake checks some values with an assertion
        problem = said.getvalue().strip().rpartition("rror: ")[2] or "it would only print"
        if isinstance(error, Exception):
            problem = " ".join(str(error).split()) or "a value is out of range"
        remedy = "Correct --snakemake or the profile."
        raise JobyardError(f"Snakemake refuses its options: {problem}", remedy) from None
    return parser, arguments


def given_options(arguments: Any) -> dict[str, Any]:
    """The options that differ from Snakemake's defaults."""
    defaults = vars(_parser().parse_args([]))
    return {
        name: value
        for name, value in vars(arguments).items()
        if _plain(value) != _plain(defaults[name]) and value is not dataclasses.MISSING
    }


def flags_of(parser: Any) -> dict[str, str]:
    return {one.dest: max(one.option_strings or [""], key=len) for one in parser._actions}


def _parser(profiles: object = None) -> Any:
    parser = _usual_parser(profiles)
    known = {action.dest: action for action in parser._actions}
    known["executor"].choices = None
    for name, kind in PLUGIN_OPTIONS.items():
        if name not in known:
            how = {"action": "store_true"} if kind is bool else {"type": kind}
            parser.add_argument(f"--{name.replace('_', '-')}", **how)
    return parser


def _plain(value: object) -> object:
    """Something to compare. Some of Snakemake's settings have no `==`, or one that raises."""
    is_setting = type(value).__module__ == "snakemake.settings.types"
    return vars(value) if is_setting else value
