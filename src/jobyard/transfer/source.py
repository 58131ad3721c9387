"""Collect the workflow's own code, which jobs use without declaring it, for a site's storage."""

from __future__ import annotations

import glob
import os
import shutil
from collections.abc import Sequence
from typing import Final

from jobyard.model import layout
from jobyard.model.errors import JobyardError
from jobyard.model.units import format_size
from jobyard.system.files import remove

_CODE: Final = (
    "*.py",
    "*.sh",
    "*.R",
    "*.pl",
    "*.jl",
    "*.awk",
    "bin/**",
    "scripts/**",
    "workflow/**",
)
_LARGEST: Final = 100 << 20


def gather(patterns: Sequence[str] | None) -> bool:
    """Copy the files that match to `layout.SOURCE`, and return whether there are any."""
    if patterns is None:
        packages = map(os.path.dirname, glob.glob("*/__init__.py"))
        patterns = [*_CODE, *(f"{glob.escape(package)}/**/*.py" for package in packages)]
    whole = (f"{one}/**" if os.path.isdir(one) else one for one in patterns)
    found = {os.path.normpath(path) for one in whole for path in glob.iglob(one, recursive=True)}
    paths = [p for p in found if os.path.isfile(p) and "__pycache__" not in p]
    if outside := [path for path in paths if path.startswith(("/", "../"))]:
        raise JobyardError(f"source names {outside[0]}, which is outside this folder")
    if (size := sum(map(os.path.getsize, paths))) > _LARGEST:
        raise JobyardError(
            f"the workflow's source has {format_size(size)}, and every job would fetch it",
            f"List up to {format_size(_LARGEST)} in the site's `source`, and make the rest inputs.",
        )
    remove(layout.SOURCE)
    for path in paths:
        os.makedirs(os.path.dirname(copy := f"{layout.SOURCE}/{path}"), exist_ok=True)
        shutil.copy(path, copy)
    return bool(paths)
