"""`jobyard shell`."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys

import click
from msgspec import structs

from jobyard.backends.transport import clean_environment
from jobyard.cli import console, sources
from jobyard.cli.common import complete_jobs, folder_option, read_site_options
from jobyard.cli.naming import find_jobs
from jobyard.config.settings import read_settings
from jobyard.control.options import Options
from jobyard.control.shell import order_for, shell_folder
from jobyard.control.site_choice import fit_rules, sites_of
from jobyard.model.errors import JobyardError, abridge, count
from jobyard.model.files import is_url
from jobyard.model.job import LOCAL, Job
from jobyard.model.records import IN_FLIGHT, State
from jobyard.queries.view import StateView
from jobyard.sites import interactive
from jobyard.store.state_folder import make_state_folder
from jobyard.system import fresh
from jobyard.system.processes import inherited_environment


@click.command()
@click.argument("name", metavar="JOB", shell_complete=complete_jobs)
@click.argument("command", nargs=-1, metavar="[-- COMMAND...]")
@folder_option
@click.option("--on", default=LOCAL, metavar="SITE", help="In an allocation of the job's size.")
@click.option("-o", "site_options", multiple=True, metavar="KEY=VALUE", help="Set a site option.")
@sources.config_options
def shell(
    name: str,
    command: tuple[str, ...],
    on: str,
    site_options: tuple[str, ...],
    settings: tuple[str, ...],
    config_files: tuple[str, ...],
) -> int:
    """Open a shell with a job's folder, variables and software.

    There, `run-job` runs the job's command. With a COMMAND, that runs in place of the shell.
    """
    with StateView.open() as view:
        source, blueprint = sources.from_last_run(view.run, settings, config_files)
        graph, jobs = find_jobs(view, source, blueprint, name)
        job = _one_of(jobs, name, view)
        job.rule.site = None  # the user has said where
        options = Options(on=on, site_options=read_site_options(site_options))
        options = structs.replace(
            options, sites=sites_of(blueprint, read_settings().sites, options)
        )
        if site := options.sites.get(on):
            interactive.check_site(site)
        fit_rules(blueprint, options)
        _warn_of_differences(job, view)
        make_state_folder()
        order = order_for(job, view.plan(graph), view.tracker, on)
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda number, _: sys.exit(128 + number))  # and so tidy up
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(shell_folder(job, order, command, alone=bool(site)))
        words = ["sh", f"{folder}/open"]
        if site:
            words = stack.enter_context(interactive.allocation(site, order, folder, console.warn))
        if not command:
            console.warn(f"`run-job` runs the command of {job.id}, and the up arrow recalls it:")
            console.warn(console.indented(order.executable.shown.strip(), "    "))
        return _run(words, on_site=bool(site))


def _one_of(jobs: list[Job], name: str, view: StateView) -> Job:
    """The job that a name means. Of several, it is the first that is in trouble."""
    records = view.tracker.records
    troubled = (State.FAILED, State.HELD)
    failed = [job for job in jobs if job.id in records and records[job.id].state in troubled]
    if len(jobs) > 1 and not failed:
        remedy = f"Name one, or its output: {abridge(job.id for job in jobs)}."
        raise JobyardError(f"'{name}' stands for {count(len(jobs), 'job')}", remedy)
    job = (failed or jobs)[0]
    if job.provisional:
        deciders = abridge(one.id for one in job.awaited)
        remedy = f"Use `jobyard run --until` for {deciders} first."
        raise JobyardError(f"the command of {job.id} is not known yet", remedy)
    return job


def _warn_of_differences(job: Job, view: StateView) -> None:
    if (record := view.tracker.records.get(job.id)) and record.state in IN_FLIGHT:
        console.warn(f"{job.id} is {record.state} now, so leave its outputs alone.")
    if job.rule.buffer or any(map(is_url, (*job.inputs, *job.outputs))):
        console.warn("Nothing is staged for a shell: its buffers and URLs are not copied.")
    if missing := [path for path in job.inputs if not is_url(path) and not fresh.exists(path)]:
        console.warn(f"Missing inputs: {abridge(missing)}. `jobyard run FILE...` makes them.")


def _run(words: list[str], *, on_site: bool) -> int:
    """Run a command in the foreground. Ctrl-C is for it, not for us."""
    for number in signal.SIGINT, signal.SIGQUIT:
        signal.signal(number, lambda *_: None)
    inherited = {os.fsdecode(k): os.fsdecode(v) for k, v in inherited_environment().items()}
    with subprocess.Popen(words, env=clean_environment() if on_site else inherited) as process:
        try:
            status = process.wait()
        finally:
            process.send_signal(signal.SIGHUP)  # if it is still there
    return status if status >= 0 else 128 - status
