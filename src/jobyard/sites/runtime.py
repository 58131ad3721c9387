"""Let a Python that lacks Jobyard call a job's function."""

from __future__ import annotations

import os
import sys
from functools import cache
from typing import Final

from jobyard.model import layout
from jobyard.model.version import VERSION
from jobyard.system.files import write_whole

RUNTIME: Final = f"{layout.FUNCTIONS}/runtime-{VERSION}.zip"
PYTHON: Final = f"python{sys.version_info.major}.{sys.version_info.minor}"  # it runs our bytecode
_PACKAGE: Final = os.path.dirname(os.path.dirname(__file__))
_RUNTIME_MODULES: Final = {  # by package
    ".": "",
    "config": "documents",
    "formats": "config samples sheet_layout",
    "model": "context errors units version",
    "system": "text",
    "worker": "call child_main invocation values",
}
CALL: Final = (
    "import base64, sys; sys.path.insert(0, sys.argv[1]); "
    "from jobyard.worker.call import run_call; "
    "sys.exit(run_call(sys.argv[2], base64.b64decode(open(sys.argv[3]).read()), *sys.argv[4:]))"
)
INVOKE: Final = CALL.replace("worker.call", "worker.invocation").replace("run_call", "invoke_once")


def write_runtime() -> None:
    if not os.path.exists(RUNTIME):
        os.makedirs(layout.FUNCTIONS, exist_ok=True)
        write_whole(RUNTIME, runtime())


@cache
def runtime() -> bytes:
    """An archive of what a bare Python needs to call a job's function."""
    import io
    import zipfile

    import cloudpickle

    with zipfile.ZipFile(content := io.BytesIO(), "w", strict_timestamps=False) as archive:
        for package, modules in _RUNTIME_MODULES.items():
            for module in "__init__", *modules.split():
                archive.write(f"{_PACKAGE}/{package}/{module}.py", f"jobyard/{package}/{module}.py")
        for entry in os.scandir(os.path.dirname(cloudpickle.__file__)):
            if entry.name.endswith(".py"):
                archive.write(entry.path, f"cloudpickle/{entry.name}")
    return content.getvalue()
