"""What every kind of test has, and how to find the ones that a person names."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Final

from jobyard.exercise.records import PLAN, RESOURCE_LIST, RESULT, SHARED_LOG, Sample, Target
from jobyard.formats.kinds import SCRIPTS
from jobyard.model.errors import JobyardError, abridge, suggest
from jobyard.model.job import Job
from jobyard.model.records import Attempt

BUILT_IN: Final = ("cpu", "memory", "scratch", "shared", "transfer", "clock", "software", "gpu")
USUAL_FOLDER: Final = "tests"
_NAME: Final = re.compile(r"\w[\w .+@-]{0,99}")
_DIRECTIVE: Final = re.compile(rb"^#(SBATCH|OAR)\b", re.MULTILINE)


class Test(ABC):
    """A test that a sweep sends to nodes. Its methods are called in the sweep's folder."""

    fault = ""  # of the test itself, found before anything was submitted

    def __init__(self, name: str) -> None:
        self.name = name

    def prepare(self) -> None:  # noqa: B027
        """Make the files that it needs. This is called once, for a new sweep."""

    def applies_to(self, target: Target) -> bool:
        return True

    @abstractmethod
    def jobs(self, target: Target) -> list[Job]:
        """Make its jobs for one node, each with a rule of its own. Their ids are set later."""

    def review(self, sample: Sample, target: Target, attempt: Attempt, seen: float) -> None:  # noqa: B027
        """Add to a sample what only this test can tell. Its end was `seen` by our clock."""


def find_tests(words: Iterable[str], folder: str | None) -> dict[str, str]:
    """The folder of each test by its name; empty for one that is built in."""
    if folder is not None and not os.path.isdir(folder):
        raise JobyardError(f"there is no folder of tests '{folder}'", "Check the path after -t.")
    offered = _subfolders(folder or USUAL_FOLDER)
    names = [name for word in words for name in map(str.strip, word.split(",")) if name]
    if not names:
        # Any project may have a `tests` folder, and its scripts are not meant for this.
        is_meant = folder is not None or any(_files(path, ".sub") for path in offered.values())
        names = list(offered if is_meant else BUILT_IN)
        if not names:
            raise JobyardError(f"'{folder}' holds no test", "Give each test a folder inside it.")
    found: dict[str, str] = {}
    for name in names:
        path = offered.get(name) or ("" if name.lower() in BUILT_IN else name)
        if path and not os.path.isdir(path):
            raise JobyardError(f"there is no test '{name}'", suggest(name, [*offered, *BUILT_IN]))
        path = path and os.path.abspath(path)
        own = _checked_name(path) if path else name.lower()
        if found.setdefault(own, path) != path:
            raise JobyardError(f"two tests are named '{own}'", "Rename one's folder.")
    return found


def main_file(folder: str) -> str:
    """The one submit file, or else the one batch script. Other scripts are just its files."""
    scripts = _files(folder, *SCRIPTS)
    batch = [name for name in scripts if _has_directives(os.path.join(folder, name))]
    candidates = _files(folder, ".sub") or batch or scripts
    if len(candidates) != 1:
        has = abridge(candidates) if candidates else "none"
        problem = f"a test needs exactly one .sub file or one batch script, and this has {has}"
        raise JobyardError(problem, "Give each test a folder of its own.", folder)
    return candidates[0]


def _checked_name(folder: str) -> str:
    name = os.path.basename(folder)
    if not _NAME.fullmatch(name) or name in (PLAN, RESULT, RESOURCE_LIST, SHARED_LOG):
        raise JobyardError("a test cannot have this name", "Use letters, digits, - and _.", folder)
    main_file(folder)
    return name


def _subfolders(folder: str) -> dict[str, str]:
    names = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
    paths = {name: os.path.join(folder, name) for name in names if name[0] not in "._"}
    return {name: path for name, path in paths.items() if os.path.isdir(path)}


def _files(folder: str, *endings: str) -> list[str]:
    names = (name for name in sorted(os.listdir(folder)) if name.lower().endswith(endings))
    return [name for name in names if name[0] != "." and os.path.isfile(f"{folder}/{name}")]


def _has_directives(path: str) -> bool:
    with open(path, "rb") as file:
        return bool(_DIRECTIVE.search(file.read(1 << 16)))
