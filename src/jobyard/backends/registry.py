"""Find a back end by its name. Only the one that is asked for is imported."""

from __future__ import annotations

import shutil
from pkgutil import resolve_name
from typing import Any

from jobyard.backends.base import Backend
from jobyard.model.errors import JobyardError, suggest

_BUILT_IN = {
    "allocation": "jobyard.backends.workers:AllocationBackend",
    "aws-batch": "jobyard.backends.aws_batch:AwsBatchBackend",
    "cluster": "jobyard.backends.cluster:ClusterBackend",
    "drmaa": "jobyard.backends.drmaa:DrmaaBackend",
    "htcondor": "jobyard.backends.htcondor:HTCondorBackend",
    "kubernetes": "jobyard.backends.kubernetes:KubernetesBackend",
    "local": "jobyard.backends.local:LocalBackend",
    "oar": "jobyard.backends.oar:OarBackend",
    "slurm": "jobyard.backends.slurm:SlurmBackend",
    "ssh": "jobyard.backends.ssh:SshBackend",
    "tibanna": "jobyard.backends.tibanna:TibannaBackend",
    "workers": "jobyard.backends.workers:WorkersBackend",
}
_SUBMIT_COMMANDS = {"slurm": "sbatch", "htcondor": "condor_submit", "oar": "oarsub"}


def detected_backends() -> list[str]:
    """Name the back ends whose commands are on the PATH."""
    return [name for name, command in _SUBMIT_COMMANDS.items() if shutil.which(command)]


def backend_names() -> list[str]:
    return sorted({*_BUILT_IN, *_plugins()})


def backend_class(name: str) -> type[Backend[Any]]:
    """Import a back end. A built-in name cannot be taken over by another package."""
    target = _BUILT_IN.get(name) or _plugins().get(name)
    if target is None:
        raise JobyardError(f"unknown back end '{name}'", suggest(name, backend_names()))
    remedy = "Reinstall or upgrade the package that provides it."
    try:
        found = resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise JobyardError(f"cannot load the back end '{name}': {error}", remedy) from None
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise JobyardError(f"the back end '{name}' is {target}, which is not a Backend", remedy)
    return found


def _plugins() -> dict[str, str]:
    from importlib.metadata import entry_points  # slow to import and to scan

    points = entry_points(group="jobyard.backends")
    return {point.name: f"{point.module}:{point.attr or ''}" for point in points}
