"""`jobyard init`."""

from __future__ import annotations

import shutil
from typing import Final

import click

from jobyard.backends.registry import detected_backends
from jobyard.cli import console
from jobyard.cli.common import folder_option
from jobyard.config.settings import FILE_NAME
from jobyard.model.errors import JobyardError

_WORKFLOW: Final = '''\
"""A starter workflow. It runs as it is; put your own rules in place of these."""

from jobyard import Workflow, expand

# Settings and their defaults. To change one: jobyard run --set greeting=Howdy
wf = Workflow(config={"greeting": "Hello"})

# To take names from files that exist, import glob_wildcards and write:
#     names = glob_wildcards("data/{name}.csv").name
names = ["ada", "grace", "edsger"]

# A rule says how to make a file. {name} is a wildcard: each value gets a job of its own.
# A job runs again only when its command, its parameters or its inputs have changed.
wf.rule(
    "greet",
    output="greetings/{name}.txt",
    params={"greeting": wf.config["greeting"]},
    shell="echo {params.greeting} {wildcards.name} > {output}",  # values are quoted for you
    cores=1,  # what each job needs; `jobyard history --summary` shows what they used
    memory="200M",
    time="5m",
    retries=1,
)


# A job can also be a Python function. This one waits for the jobs that make its inputs.
@wf.rule("gather", input=expand("greetings/{name}.txt", name=names), output="greetings.txt")
def gather(job):
    job.output[0].write_text("".join(path.read_text() for path in job.input))


# What `jobyard run` makes, unless you name something else.
wf.target("greetings.txt")
'''

_SETTINGS: Final = """\
# Settings for this folder. They override those in ~/.config/jobyard/jobyard.toml.
# The options that are commented out are examples.

{sites}
# [policy]
# retries = 2  # for rules that state none

# [notify]
# events = "events.jsonl"  # or mail = "you@example.org"
"""
_EVERY_SITE: Final = """\
# preamble = ["module load python"]  # runs before each job
# max_queued = 200  # the most jobs in the queue at once
# pilots = "off"  # by default, short jobs share a few allocations
"""
_OWN_OPTIONS: Final = {
    "slurm": '# account = "lab"\n# partition = "short"\n',
    "htcondor": '# accounting_group = "lab"\n# disk = "4G"\n',
    "oar": '# project = "lab"\n# queue = "default"\n',
}
# Systems that the `cluster` back end has a preset for. Slurm can pose as PBS, so they come second.
_PRESETS: Final = {"gridengine": "qconf", "pbs": "pbsnodes", "lsf": "bjobs"}
_NO_SITE: Final = """\
# No scheduler was found here. To use one over SSH: jobyard run --on hpc
# [sites.hpc]
# backend = "slurm"  # or htcondor, or oar
# host = "login.example.org"
"""


@click.command()
@folder_option
def init() -> None:
    """Write a starter workflow.py, and a jobyard.toml for the scheduler that is here.

    A file that exists is left as it is.
    """
    sites = _sites()
    tables = "\n".join(
        f"# To run there: jobyard run --on {name}\n[sites.{name}]\n{options}{_EVERY_SITE}"
        for name, options in sites.items()
    )
    found = (
        f"with a site for {' and '.join(sites)}"
        if sites
        else "with examples: no scheduler was found"
    )
    _create("workflow.py", _WORKFLOW, "a small workflow to start from")
    _create(FILE_NAME, _SETTINGS.format(sites=tables or _NO_SITE), found)
    steps = {"run -n": "see what would run", "run": "run it on this machine"}
    for name in list(sites)[:1]:
        steps[f"doctor --on {name}"] = f"try one tiny job on {name}"
        steps[f"run --on {name}"] = "run the workflow there"
    steps["web"] = "watch it in a browser"
    console.say("\nNext:")
    for command, purpose in steps.items():
        console.say(f"  jobyard {command:<{max(map(len, steps))}}  # {purpose}")


def _sites() -> dict[str, str]:
    """The text of a table for each scheduler that is on the PATH."""
    native = {
        name: f'backend = "{name}"\n{_OWN_OPTIONS.get(name, "")}' for name in detected_backends()
    }
    return native or {
        name: f'backend = "cluster"\npreset = "{name}"\n# extra = ["-q", "short"]\n'
        for name, command in _PRESETS.items()
        if shutil.which(command)
    }


def _create(path: str, text: str, description: str) -> None:
    try:
        with open(path, "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        console.say(f"Kept {path}, which already exists.")
    except OSError as error:
        remedy = "Work in a folder of your own, with -C."
        raise JobyardError(f"cannot write {path}: {error.strerror}", remedy) from None
    else:
        console.say(f"Wrote {path}, {description}.")
