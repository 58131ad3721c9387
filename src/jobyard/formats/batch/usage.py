"""What a script's code asks of its scheduler and its environment, as far as its text shows."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Final

from jobyard.formats.batch.header import BatchScript
from jobyard.formats.batch.request import ScriptRequest
from jobyard.formats.variables import user_values
from jobyard.model.errors import JobyardError
from jobyard.plan.references.variables import COMMENT, names_read

_LARGEST_HELPER: Final = 1 << 18
_MOST_HELPERS: Final = 100
_HELPER: Final = re.compile(r"(?<![\w./-])[\w./-]++")
_HELPER_ENDINGS: Final = (".sh", ".bash", ".py")

# Each is looked for line by line, ahead of any `#`.
_NEEDS_ALLOCATION: Final = re.compile(
    r"\b(?:s(?:run|batch|cancel|queue|acct|stat|bcast)|mpirun|mpiexec|oar(?:sh|print|stat|sub))\b"
    r"|\bscontrol\b(?!\W++requeue\b)"
)
_REQUEUE: Final = re.compile(r"\bscontrol\W++requeue\b")
_REQUEUE_BY_PATH: Final = re.compile(r"/scontrol\W++requeue\b")
_AFTER_OWN_JOB: Final = re.compile(r"\bafter[a-z]*+:\W{0,4}SLURM_JOB_?ID\b")
_AFTER_OWN_ARRAY: Final = re.compile(r"\bafter[a-z]*+:\W{0,4}SLURM_ARRAY_JOB_ID\b")
_NEEDS_REAL_SRUN: Final = re.compile(
    r"""^\s*+srun(?:(?:\s++[-\d]\S*+)*?\s++--(?:multi-prog|container)|\s[^"']*?\s:\s)"""
)
_ID_IN_PATH: Final = re.compile(r"[\w/.-]\$\{?SLURM_JOB_?ID\b|\$\{?SLURM_JOB_?ID\}?/")
_LOG: Final = re.compile(r"\.(?:log|out|err|txt)\b|>")


class Usage:
    """The scheduler's commands that a script uses, itself or in shell and Python files it names."""

    def __init__(self, script: BatchScript, folder: str) -> None:
        self._texts = {script.path: script.text, **dict(_helpers(script, folder))}
        self.text = "\n".join(COMMENT.sub("", text) for text in self._texts.values())
        self.needs_allocation = bool(self._place_of(_NEEDS_ALLOCATION))
        self.requeues = bool(self._place_of(_REQUEUE))
        # Where it names a file after its number, and so may look there after a requeue.
        self.number_in_path = next(
            (
                place
                for line, place in (self._lines_with(_ID_IN_PATH) if self.requeues else ())
                if any(_ID_IN_PATH.search(word) for word in _without_logs(line))
            ),
            "",
        )

    def check(self, *, on_slurm: bool) -> None:
        """Refuse what is sure to go wrong. The stand-ins refuse the rest when it is called."""
        if place := self._place_of(_REQUEUE_BY_PATH):
            problem = "Jobyard cannot see a requeue by a scontrol that is called by its path"
            raise JobyardError(problem, "Call it as plain `scontrol`.", place)
        if place := self._place_of(_AFTER_OWN_ARRAY):
            raise JobyardError(
                "no job can depend on SLURM_ARRAY_JOB_ID, which is Jobyard's own number",
                "Run the successor afterwards: jobyard run array.sh && jobyard run next.sh.",
                place,
            )
        if on_slurm:
            if self.number_in_path and self.needs_allocation:
                raise JobyardError(
                    "after `scontrol requeue` the script would have a new SLURM_JOB_ID, and so "
                    "would not find what it had put under the old one",
                    "Name the path after something that lasts, such as $SLURM_JOB_NAME.",
                    self.number_in_path,
                )
            return
        if place := self._place_of(_AFTER_OWN_JOB):
            problem = "only on Slurm can a job depend on this script's SLURM_JOB_ID"
            raise JobyardError(problem, "Run it with --on slurm.", place)
        if place := self._place_of(_NEEDS_REAL_SRUN):
            problem = "only Slurm's own srun has containers, --multi-prog and heterogeneous steps"
            raise JobyardError(problem, "Run it with --on slurm.", place)

    def _place_of(self, pattern: re.Pattern[str]) -> str:
        return next((place for _, place in self._lines_with(pattern)), "")

    def _lines_with(self, pattern: re.Pattern[str]) -> Iterator[tuple[str, str]]:
        for path, text in self._texts.items():
            for number, line in enumerate(text.split("\n"), 1):
                if pattern.search(code := re.split(r"(?:^|\s)#", line, maxsplit=1)[0]):
                    yield code, f"{path}:{number}"


def inherited_variables(script: BatchScript, request: ScriptRequest) -> Mapping[str, str]:
    """The values of the variables that the script names, and gets from this environment."""
    names = {*request.passed, *(names_read(script.code) if request.inherits else ())}
    return user_values(names - request.exports.keys())


def _without_logs(line: str) -> list[str]:
    return [word for word in re.sub(r">\s+", ">", line).split() if not _LOG.search(word)]


def _helpers(script: BatchScript, folder: str) -> Iterator[tuple[str, str]]:
    """The path and text of each shell or Python file that the script names."""
    words = dict.fromkeys(_HELPER.findall(COMMENT.sub("", script.code)))
    named = [word for word in words if word.endswith(_HELPER_ENDINGS)][:_MOST_HELPERS]
    for word in named:
        for path in dict.fromkeys((word, word.lstrip("/"))):  # as in "$HERE/step.sh"
            path = os.path.normpath(os.path.join(folder, path))
            if os.path.isfile(path) and path != script.path:
                with contextlib.suppress(OSError), open(path, errors="replace") as file:
                    yield path, file.read(_LARGEST_HELPER)
