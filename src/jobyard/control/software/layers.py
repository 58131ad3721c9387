"""Put the layers of a rule's software around a job's command."""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from functools import cache
from hashlib import sha256
from pathlib import Path
from shlex import quote
from typing import Final

from jobyard.model.job import Job, Rule
from jobyard.model.layout import FUNCTIONS
from jobyard.model.order import Order
from jobyard.model.software import Software
from jobyard.sites.runtime import CALL, PYTHON, runtime

_MOST_BOUND_SIBLINGS: Final = 8  # with more, their folder is bound instead


def wrap(order: Order, job: Job, software: Software) -> None:
    """Set the order's launcher, and attach the files that it names to the rule."""
    rule, (folder, scripts) = job.rule, _scripts()
    rule.attachments = {**rule.attachments, **scripts}
    words: list[str] = []
    place = "host"  # where a function's Python may come from
    if software.modules:
        words += f"{folder}/modules.sh", " ".join(software.modules)
        place = "modules"
    contained = bool(software.container) and not software.site_starts_image
    if contained:
        words += f"{folder}/container.sh", software.container, image_key(software)
        words += str(order.resources.gpus), *_outside(job, software), "--"
    if software.container:
        place = "container"
    if software.conda:
        copy = _attach_definition(rule, software) if software.definition else ""
        words += f"{folder}/conda.sh", software.conda, copy, conda_key(software)
        place = "conda"
    words += f"{folder}/start.sh", _attach_variables(rule, software)
    if order.executable.function:
        archive = rule.attach("runtime.zip", runtime())
        ours = "" if software.container else sys.executable
        words += "call", place, ours, PYTHON, CALL, archive, order.executable.function
    else:
        words.append("shell")
    order.executable.launcher = tuple(words)


def image_key(software: Software) -> str:
    return _key(software.described["software container"])


def conda_key(software: Software) -> str:
    """An environment is built inside its image, if it has one."""
    described = software.described
    return _key(described["software conda"] + described.get("software container", ""))


def _key(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]


def _attach_variables(rule: Rule, software: Software) -> str:
    """Attach a file that sets the variables. Any user of a machine can read a command line."""
    lines = "".join(f"export {name}={quote(value)}\n" for name, value in software.variables.items())
    return rule.attach("variables.sh", os.fsencode(lines)) if lines else "/dev/null"


def _attach_definition(rule: Rule, software: Software) -> str:
    return rule.attach(os.path.basename(software.conda).lower(), software.definition)


@cache
def _scripts() -> tuple[str, dict[str, bytes]]:
    """The layers' scripts, and their folder. They read each other, so they share one."""
    files = {path.name: path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.sh"))}
    folder = f"{FUNCTIONS}/{sha256(b''.join(files.values())).hexdigest()[:20]}.d"
    return folder, {f"{folder}/{name}": content for name, content in files.items()}


def _outside(job: Job, software: Software) -> list[str]:
    """What a container must see of the job's files, beyond the project's folder."""
    inside, by_folder = os.getcwd() + "/", defaultdict(set)
    folders = (os.path.dirname(path) or "." for path in (*job.outputs, *job.rule.logs(job)))
    for path in (*job.inputs, *folders, *software.mounts):
        for name in os.path.abspath(path), os.path.realpath(path):
            if not (name + "/").startswith(inside):
                by_folder[os.path.dirname(name)].add(name)
    return sorted(
        name
        for folder, names in by_folder.items()
        for name in (names if len(names) <= _MOST_BOUND_SIBLINGS else [folder])
    )
