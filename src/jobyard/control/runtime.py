"""Let a Python that lacks Jobyard call a job's function."""

from __future__ import annotations

import os
import sys
from functools import cache
from typing import Final

import jobyard
from jobyard.model import layout
from jobyard.worker.outputs import write_whole

RUNTIME: Final = f"{layout.FUNCTIONS}/runtime-{jobyard.__version__}.zip"
PYTHON: Final = f"python{sys.version_info.major}.{sys.version_info.minor}"  # it runs our bytecode
_PACKAGE: Final = os.path.dirname(jobyard.__file__)
_RUNTIME_MODULES: Final = (
    *("__init__", "model/__init__", "model/context", "model/errors", "model/units"),
    *("formats/__init__", "formats/config", "formats/text", "worker/__init__", "worker/call"),
    "formats/samples",
)
CALL: Final = (
    "import base64, os, sys; sys.path.insert(0, sys.argv[1]); "
    "from jobyard.worker.call import run_call; "
    "os._exit(run_call(sys.argv[2], base64.b64decode(open(sys.argv[3]).read()), *sys.argv[4:]))"
)


def write_runtime() -> None:
    if not os.path.exists(RUNTIME):
        write_whole(RUNTIME, runtime())


@cache
def runtime() -> bytes:
    """An archive of what a bare Python needs to call a job's function."""
    import io
    import zipfile

    import cloudpickle

    with zipfile.ZipFile(content := io.BytesIO(), "w", strict_timestamps=False) as archive:
        for module in _RUNTIME_MODULES:
            archive.write(f"{_PACKAGE}/{module}.py", f"jobyard/{module}.py")
        for entry in os.scandir(os.path.dirname(cloudpickle.__file__)):
            if entry.name.endswith(".py"):
                archive.write(entry.path, f"cloudpickle/{entry.name}")
    return content.getvalue()
