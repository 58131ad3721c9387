"""`jobyard simulate`."""

from __future__ import annotations

from typing import Any

import click
from msgspec import structs

from jobyard.cli import console, launch, sources
from jobyard.cli.common import disk_options, folder_option, json_option
from jobyard.formats import wfformat
from jobyard.formats.config import split_setting
from jobyard.model.errors import count
from jobyard.model.units import format_duration, format_size
from jobyard.plan.resolve import resolve
from jobyard.queries import traces
from jobyard.queries.view import StateView
from jobyard.system import machine

_LONGEST_SHOWN = 12


@click.command()
@click.argument("arguments", nargs=-1, type=click.Path(), metavar="[FILE] [TARGET]...")
@folder_option
@click.option("-j", "--cores", metavar="N", help="Cores to simulate.  [default: this machine's]")
@click.option("--memory", metavar="SIZE", help="Memory to simulate.  [default: no limit]")
@click.option(
    "--resource", multiple=True, metavar="NAME=N", help="Limit a named resource, or gpus."
)
@disk_options
@sources.config_options
@json_option
def simulate(arguments: tuple[str, ...], **given: Any) -> None:
    """Predict how long a whole run takes, and how much disk. Nothing is run.

    FILE is a workflow, whose jobs take their remembered times, or a WfFormat 1.5 trace whose name
    ends in .json.
    """
    options = launch.read_options(
        resources=dict(split_setting(text, "--resource") for text in given["resource"]),
        force=(),
        policy={},
        notify={},
        **{name: given[name] for name in ("cores", "memory", "disk", "order")},
    )
    options = structs.replace(options, cores=options.cores or machine.cores())
    with launch.without_collection():
        trace = _trace(arguments, given["settings"], given["config_files"])
        found = traces.replay(trace, options)
    if given["as_json"]:
        console.print_json(found)
        return
    console.say(
        f"{count(found.jobs, 'job')} on {count(found.cores, 'core')}: "
        f"{format_duration(found.makespan)}. No order can take less than "
        f"{format_duration(found.lower_bound)}.\n"
        f"Temporary files: {format_size(found.peak_bytes)} at the peak.\n"
        f"Critical path: {format_duration(found.critical_path_seconds)}"
    )
    seconds = {job.id: took for job, took in trace.seconds.items()}
    for name in found.critical_path[:_LONGEST_SHOWN]:
        console.say(f"{format_duration(seconds[name]):>8}  {name}")
    if (rest := len(found.critical_path) - _LONGEST_SHOWN) > 0:
        console.say(f"  ... and {rest:,} more; --json has them all.")


def _trace(
    arguments: tuple[str, ...], settings: tuple[str, ...], config_files: tuple[str, ...]
) -> wfformat.Trace:
    if arguments and arguments[0].lower().endswith(".json"):
        if len(arguments) > 1:
            raise click.UsageError("A trace is simulated whole: give one, and no targets.")
        return wfformat.read(arguments[0])
    with StateView.open() as view:
        if arguments:
            source, blueprint = sources.from_arguments(arguments, settings, config_files)
        else:
            source, blueprint = sources.from_last_run(view.run, settings, config_files)
        trace, notes = traces.of_workflow(resolve(blueprint, source.targets), view)
    for text in notes:
        console.warn(text)
    return trace
