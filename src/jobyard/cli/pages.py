"""`jobyard web` and `jobyard report`."""

from __future__ import annotations

import contextlib
import os
import stat
import sys

import click

from jobyard.cli import console
from jobyard.cli.common import folder_option
from jobyard.model.errors import JobyardError
from jobyard.model.units import format_size

_working_option = click.option(
    "-w",
    "--working-dir",
    default="working",
    metavar="DIR",
    help="Where `exercise` keeps its sweeps.  [default: working]",
)


@click.command()
@folder_option
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="[default: a free one]"
)
@_working_option
def web(port: int, working_dir: str) -> None:
    """Serve a live dashboard of this folder's run, to you alone."""
    import secrets
    import socket

    from jobyard.web.server import Dashboard, serve

    _keep_output_private()
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        problem = f"cannot listen on port {port}: {os.strerror(error.errno or 0)}"
        raise JobyardError(problem, "Choose another, or leave out --port.") from None
    with listener:
        dashboard = Dashboard(working_dir)
        token, port = secrets.token_urlsafe(24), listener.getsockname()[1]
        console.say(f"http://127.0.0.1:{port}/?token={token}")
        console.warn(
            "Whoever has this address can hold and cancel your jobs. Ctrl-C ends only the page.\n"
            f"From another machine, first: ssh -N -L {port}:127.0.0.1:{port} {socket.gethostname()}"
        )
        serve(dashboard, listener, token)


def _keep_output_private() -> None:
    """Close a redirected standard output to others, since the token is about to be printed."""
    mode = os.fstat(sys.stdout.fileno()).st_mode
    if stat.S_ISREG(mode) and mode & 0o077:
        with contextlib.suppress(OSError):
            os.fchmod(sys.stdout.fileno(), stat.S_IMODE(mode) & 0o700)
        if os.fstat(sys.stdout.fileno()).st_mode & 0o077:
            raise JobyardError(
                "others can read the file that the token would be printed to",
                "Send the output to a file of your own, or to the terminal.",
            )


@click.command()
@folder_option
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True),
    default="report.html",
    metavar="FILE",
    help="Where to write it; - for standard output.  [default: report.html]",
)
@_working_option
def report(output: str, working_dir: str) -> None:
    """Write the latest run as one HTML file that needs nothing else."""
    from jobyard.cli.launch import without_collection
    from jobyard.web import report

    if output.lower().endswith((".pdf", ".zip")):
        remedy = "Name it .html. A browser can print that as a PDF."
        raise JobyardError(f"a report is one HTML file, so it cannot be {output}", remedy)
    with without_collection():
        page = report.report(working_dir).encode()
    if output == "-":
        sys.stdout.buffer.write(page)
        return
    try:
        if os.path.isfile(output) and os.path.getsize(output) and not _is_html(output):
            raise JobyardError(f"{output} exists, and is not a report", "Choose another name.")
        os.makedirs(os.path.dirname(output) or ".", exist_ok=True)
        with open(output, "wb") as file:
            file.write(page)
    except OSError as error:
        remedy = "Name another file with -o."
        raise JobyardError(f"cannot write {output}: {error.strerror}", remedy) from None
    console.say(f"Wrote {output} ({format_size(len(page))}).")


def _is_html(path: str) -> bool:
    with open(path, "rb") as file:
        return path.lower().endswith((".html", ".htm")) or file.read(14) == b"<!doctype html"
