"""Run one job through Snakemake, in a process forked from a worker that has imported it."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Mapping
from functools import partial
from typing import Final

from jobyard.formats.snakemake.engine import Snakefile
from jobyard.formats.snakemake.facts import Invocation, JobRequest
from jobyard.model.errors import JobyardError

PRELOAD: Final = "jobyard.formats.snakemake.warm"


def function_for(
    invocation: Invocation, files: Mapping[str, bytes], modules: dict[str, bytes]
) -> bytes:
    """Serialise the job, with the files and modules as they were when it was planned."""
    parts = sys.path, modules, partial(_run, invocation, files)  # see `worker.call`
    return b"".join(map(pickle.dumps, parts))


def _run(invocation: Invocation, files: Mapping[str, bytes], request: JobRequest) -> None:
    for path, content in files.items():
        if not request.shares_files and not path.startswith("/") and not os.path.exists(path):
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            with open(draft := f"{path}.{os.getpid()}", "wb") as file:
                file.write(content)
            os.replace(draft, path)
    try:
        snakefile = Snakefile(invocation, files, on_site=request.on_site)
    except JobyardError as error:
        sys.exit(str(error))
    sys.exit(0 if snakefile.run(request) else 1)
