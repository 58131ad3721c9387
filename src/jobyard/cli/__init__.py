"""The `jobyard` command. Each subcommand is imported only when it is used."""

from __future__ import annotations

import os
import sys
from importlib import import_module

import click

from jobyard import __version__
from jobyard.cli.common import folder_option

_HOMES = {
    "init": "init",
    "run": "run",
    "status": "status",
    "why": "why",
    "logs": "logs",
    "history": "history",
    "graph": "graph",
    "simulate": "simulate",
    "hold": "steer",
    "release": "steer",
    "cancel": "steer",
    "clean": "clean",
    "buffer": "buffer",
    "worker": "worker",
    "sites": "sites",
    "doctor": "sites",
    "web": "pages",
    "report": "pages",
    "exercise": "exercise",
    "nodes": "nodes",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_HOMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _HOMES:
            command: click.Command = getattr(
                import_module(f"jobyard.cli.{_HOMES[cmd_name]}"), cmd_name
            )
            return command
        if ctx.resilient_parsing:
            return None
        from jobyard.model.errors import suggest

        raise click.UsageError(f"No such command '{cmd_name}'. {suggest(cmd_name, _HOMES)}", ctx)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="jobyard %(version)s")
@folder_option
def jobyard() -> None:
    """Run a graph of jobs. A crash costs no finished work: run the same command again."""


def main() -> None:
    for stream in sys.stdout, sys.stderr:
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        status = jobyard.main(prog_name="jobyard", standalone_mode=False)
        sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        status = 2
    except (click.Abort, KeyboardInterrupt):
        status = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        status = 141
    except Exception as error:
        status = _report(error)
    sys.exit(status)


def _report(error: Exception) -> int:
    from jobyard.cli import console
    from jobyard.model.errors import JobyardError

    if isinstance(error, UnicodeEncodeError) and sys.getfilesystemencoding() != "utf-8":
        problem = f"this locale cannot spell {error.object[:200]!a}"
        error = JobyardError(problem, "Use a UTF-8 locale, or set PYTHONUTF8=1.")
    if not isinstance(error, JobyardError | OSError):
        raise error
    if os.environ.get("JOBYARD_TRACEBACK"):
        import traceback

        traceback.print_exception(error)
    console.error(str(error))
    return 2 if isinstance(error, JobyardError) else 1
