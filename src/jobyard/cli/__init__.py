"""The `jobyard` command. Each subcommand is imported only when it is used."""

from __future__ import annotations

import errno
import os
import sys
from importlib import import_module

import click

from jobyard.cli.common import folder_option, open_missing_streams
from jobyard.model.version import VERSION

_MODULES = {
    "init": "init",
    "run": "run",
    "submit": "submit",
    "wait": "wait",
    "status": "status",
    "why": "why",
    "logs": "logs",
    "history": "history",
    "provenance": "provenance",
    "shell": "shell",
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
    "serve": "wait",
    "resume": "resume",
}

_LIMITS = {
    errno.EAGAIN: "End some of your processes, or raise their limit with `ulimit -u`.",
    errno.EMFILE: "Raise the limit on open files with `ulimit -n`.",
}


class _ReaderGone(Exception):
    """Carries a broken pipe past click, which would turn it into an exit with 1."""


class _Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except BrokenPipeError:
            raise _ReaderGone from None

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise _ReaderGone from None

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _MODULES:
            command: click.Command = getattr(
                import_module(f"jobyard.cli.{_MODULES[cmd_name]}"), cmd_name
            )
            return command
        if ctx.resilient_parsing:
            return None
        from jobyard.model.errors import suggest

        raise click.UsageError(f"No such command '{cmd_name}'. {suggest(cmd_name, _MODULES)}", ctx)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, message="jobyard %(version)s")
@folder_option
def jobyard() -> None:
    """Run a graph of jobs. A crash costs no finished work: run the same command again."""


def main() -> None:
    open_missing_streams()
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
    except (BrokenPipeError, _ReaderGone):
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
    if isinstance(error, RuntimeError) and "start new thread" in str(error):
        error = BlockingIOError(errno.EAGAIN, "cannot start a thread")
    if not isinstance(error, JobyardError | OSError):
        raise error
    if os.environ.get("JOBYARD_TRACEBACK"):
        import traceback

        traceback.print_exception(error)
    remedy = _LIMITS.get(getattr(error, "errno", 0))
    console.error(f"{error}\n  {remedy}" if remedy else str(error))
    return 2 if isinstance(error, JobyardError) else 1
