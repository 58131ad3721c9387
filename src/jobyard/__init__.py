"""Run a graph of jobs on a laptop or a cluster."""

from jobyard.model.version import VERSION

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jobyard.api import RunFailed, RunResult, Workflow
    from jobyard.executor.pool import Executor
    from jobyard.formats.paths import directory, expand, glob_wildcards, pipe, protected, temp
    from jobyard.formats.samples import read_samples
    from jobyard.model.errors import CallFailed, JobyardError

__version__ = VERSION
__all__ = [
    "CallFailed",
    "Executor",
    "JobyardError",
    "RunFailed",
    "RunResult",
    "Workflow",
    "directory",
    "expand",
    "glob_wildcards",
    "pipe",
    "protected",
    "read_samples",
    "temp",
]
_HOMES = {
    "CallFailed": "model.errors",
    "Executor": "executor.pool",
    "JobyardError": "model.errors",
    "read_samples": "formats.samples",
}


def __getattr__(name: str) -> object:
    """Imports on first use, so that workers and short commands start quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'jobyard' has no attribute {name!r}")
    from importlib import import_module

    home = _HOMES.get(name, "formats.paths" if name.islower() else "api")
    return getattr(import_module(f"jobyard.{home}"), name)
