"""Run a graph of jobs on a laptop or a cluster."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jobyard.api import RunFailed, RunResult, Workflow
    from jobyard.formats.paths import directory, expand, glob_wildcards, pipe, protected, temp
    from jobyard.formats.samples import read_samples
    from jobyard.model.errors import JobyardError

__version__ = "0.1.0"
__all__ = [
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


def __getattr__(name: str) -> object:
    """Imports on first use, so that workers and short commands start quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'jobyard' has no attribute {name!r}")
    from importlib import import_module

    home = "formats.paths" if name.islower() else "model.errors" if "Error" in name else "api"
    home = "formats.samples" if name == "read_samples" else home
    return getattr(import_module(f"jobyard.{home}"), name)
