"""`jobyard submit`."""

from __future__ import annotations

import time
from typing import Any, Final

import click
from msgspec import structs

from jobyard.cli import console
from jobyard.cli.common import complete_jobs, folder_option, read_site_options
from jobyard.config.policy import read_policy
from jobyard.config.resources import read_resources, whole_number
from jobyard.config.settings import Settings, read_settings
from jobyard.control.queue.client import QueueClient, hello_from_here
from jobyard.formats import submission
from jobyard.model.errors import JobyardError, count
from jobyard.model.job import LOCAL
from jobyard.model.queue import AddJobs, QueueAnswer, QueuedRule
from jobyard.model.records import RunKind
from jobyard.system import machine

_PATIENCE: Final = 10.0  # seconds to wait for a controller's answer
_RESOURCES: Final = ("cores", "memory", "gpus", "time", "nodes", "tasks")
_POLICY: Final = ("retries", "on_failure", "enforce_memory")


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("words", nargs=-1, required=True, metavar="[--] COMMAND...")
@folder_option
@click.option("--name", metavar="NAME", help="What its id starts with.  [default: the program]")
@click.option(
    "--each", multiple=True, metavar="NAME=VALUES", help="A job for each of a,b,c or 1..9 or @FILE."
)
@click.option(
    "-i", "--input", "inputs", multiple=True, metavar="FILE", help="A file that it reads."
)
@click.option(
    "--output", "outputs", multiple=True, metavar="FILE", help="A file, or FOLDER/, to make."
)
@click.option(
    "--after", multiple=True, metavar="JOB", shell_complete=complete_jobs, help="Wait for this job."
)
@click.option("--cores", metavar="N", help="Cores for each job.  [default: 1]")
@click.option("--memory", metavar="SIZE", help="Memory for each job.")
@click.option("--gpus", metavar="N", help="GPUs for each job, or a fraction of one.")
@click.option("--time", metavar="TIME", help="The time limit of each job.")
@click.option("--nodes", metavar="N", help="Nodes for each job.")
@click.option("--tasks", metavar="N", help="MPI ranks on each node.")
@click.option(
    "--resource", multiple=True, metavar="NAME=N/TOTAL", help="Use N of a named resource."
)
@click.option("--priority", type=int, default=0, metavar="N", help="Higher ones start first.")
@click.option("-j", "most_cores", metavar="N", help="Cores for all submitted jobs.  [default: all]")
@click.option("--on", metavar="SITE", help="A back end, such as slurm, or a site of jobyard.toml.")
@click.option("-o", "site_options", multiple=True, metavar="KEY=VALUE", help="Set a site option.")
@click.option("--retries", metavar="N", help="Retries for each job.")
@click.option(
    "--on-failure", metavar="ACTION", help="When retries are spent: fail, hold or remove."
)
@click.option("--enforce-memory", is_flag=True, help="End a job that exceeds its memory.")
def submit(words: tuple[str, ...], **given: Any) -> None:
    """Queue a command, print its id, and return at once.

    A single word is a line for the shell. Several are a program and its arguments.
    {NAME} stands for a value of --each, in the command and in the names of files.
    """
    sweep = submission.read_sweep(given["each"])
    used, offered = submission.read_named_resources(given["resource"])
    resources = read_resources({**used, **{name: given[name] for name in _RESOURCES}})
    policy = {name: given[name] for name in _POLICY if given[name]}
    read_policy(policy)
    site = given["on"] or LOCAL
    settings = read_settings()  # no controller could start with a mistake in these
    site_options = _site_options(site, read_site_options(given["site_options"]), settings)
    most_cores = whole_number(given["most_cores"] or machine.cores(), 1)
    inputs, outputs = given["inputs"], given["outputs"]
    command = submission.command_of(words, sweep, {"input": inputs, "output": outputs})

    client = QueueClient()
    name = f"{submission.name_of(given['name'], words)}-{client.number}"
    jobs = submission.jobs_of(name, sweep, inputs, outputs, given["after"])
    rule = QueuedRule(name, site, site_options, policy, resources=resources, command=command)
    rule.wildcards, rule.priority = tuple(sweep), given["priority"]
    rule.marks = submission.marks_of(outputs)
    hello = structs.replace(hello_from_here(RunKind.SUBMIT), named=offered)
    if site == LOCAL:
        hello.cores, hello.memory, hello.gpus = most_cores, machine.memory(), machine.gpus()
        hello.needs_this_machine = True
    client.open(hello, rule, AddJobs(jobs, serial=1))
    try:
        answer = _await_answer(client)
    except (JobyardError, KeyboardInterrupt):
        if client.is_queued:  # or it would be submitted again, and run twice
            console.say(name)
            console.warn(f"{name} stays queued, and runs once a controller takes it.")
        raise
    finally:
        client.close()
    if answer and answer.problem:
        raise JobyardError(answer.problem, answer.remedy)
    console.say(name)
    if not answer:
        console.warn("No controller has taken it yet. It stays queued until one does.")
    elif sweep:
        console.warn(f"Queued {count(len(jobs), 'job')}.")


def _site_options(site: str, given: dict[str, object], settings: Settings) -> dict[str, Any]:
    if site == LOCAL and given:
        raise JobyardError("-o sets an option of a site, and this job has none", "Add --on SITE.")
    if site == LOCAL:
        return {}
    from jobyard.sites.settings import site_table

    return {**site_table(site, settings.sites), **given}


def _await_answer(client: QueueClient) -> QueueAnswer | None:
    """Wait for the controller to accept or refuse the jobs, unless it is another's or is busy."""
    began = time.monotonic()
    while (waited := time.monotonic() - began) < _PATIENCE:
        client.ensure_controller()
        if client.must_wait:
            return None
        client.wake_controller()
        time.sleep(min(0.1, 0.002 + waited / 10))
        for news in client.read_news():
            if type(news) is QueueAnswer:
                return news
    return None
