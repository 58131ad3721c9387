"""Run one job through Snakemake, in a process forked from a worker that has imported it."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Final

from jobyard.formats.snakemake.engine import Snakefile
from jobyard.formats.snakemake.facts import Invocation, Ticket
from jobyard.model.errors import JobyardError

PRELOAD: Final = "jobyard.formats.snakemake.warm"


def function_for(invocation: Invocation, sources: Iterable[str]) -> bytes:
    """It carries the `sources` that lie in the project, for a node that shares no files."""
    carried = {}
    for path in sources:
        if os.path.isfile(path) and not path.startswith(("/", "../")):
            with open(path, "rb") as file:
                carried[path] = file.read()
    return pickle.dumps(sys.path) + pickle.dumps(partial(_run, invocation, carried))


def _run(invocation: Invocation, carried: Mapping[str, bytes], ticket: Ticket) -> None:
    for path, content in carried.items():
        if not os.path.exists(path):
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            with open(draft := f"{path}.{os.getpid()}", "wb") as file:
                file.write(content)
            os.replace(draft, path)
    try:
        snakefile = Snakefile(invocation)
    except JobyardError as error:
        sys.exit(str(error))
    sys.exit(0 if snakefile.run(ticket) else 1)
