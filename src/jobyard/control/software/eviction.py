"""Keep the cache of environments and images within a size.

Each job leaves a file NAME.use-N beside what it uses, which holds its project's folder; see `once`
in common.sh. That protects NAME until the project has no job left, and then becomes NAME.used.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from pathlib import Path
from typing import Final

from jobyard.system import fresh
from jobyard.system.files import remove

_NAME: Final = re.compile(r"[a-z]+-[0-9a-f]{16}")
_LONGEST_JOB: Final = 30 * 86400  # seconds; an older mark is that of a project that was given up


def trim_software(cache: str, limit: int | None) -> list[str]:
    """Remove what was used longest ago, and return its names. This project must have no job out."""
    folder, in_use = Path(cache), set()
    for mark in (folder / name for name in fresh.listdir(cache) if ".use-" in name):
        with contextlib.suppress(OSError):
            is_old = fresh.stat(str(mark)).st_mtime_ns / 1e9 < time.time() - _LONGEST_JOB
            in_use.add(mark.name)
            if is_old or os.path.realpath(os.fsdecode(mark.read_bytes())) == os.getcwd():
                mark.replace(mark.with_suffix(".used"))
                in_use.remove(mark.name)
    if limit is None:
        return []
    links = [folder / name for name in fresh.listdir(cache) if _NAME.fullmatch(name)]
    builds = {link: link.resolve() for link in links if link.is_symlink()}
    sizes = {link: _size_of(build) for link, build in builds.items()}
    total, removed = sum(sizes.values()), []
    for link in sorted(builds, key=_last_use):
        is_ours = builds[link].parent == folder.resolve()  # a copied cache leads to the original
        if total > limit and is_ours and not any(m.startswith(link.name) for m in in_use):
            with contextlib.suppress(OSError):
                for path in link, builds[link], link.with_suffix(".used"):  # no job finds a part
                    remove(str(path))
                total -= sizes[link]
                removed.append(link.name)
    return removed


def _last_use(link: Path) -> int:
    for path in link.with_suffix(".used"), link:
        with contextlib.suppress(OSError):
            return fresh.stat(str(path)).st_mtime_ns
    return 0


def _size_of(folder: Path) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                size += os.lstat(os.path.join(parent, name)).st_size
    return size
