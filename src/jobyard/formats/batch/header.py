"""Split a script into its interpreter, its directives and its code."""

from __future__ import annotations

import re
from collections.abc import Sequence
from hashlib import sha256
from typing import Final

from jobyard.formats.batch import oarsub, sbatch
from jobyard.formats.batch.request import ScriptRequest
from jobyard.model.errors import JobyardError
from jobyard.system.text import read_text, warn

_LARGEST: Final = 64 << 20  # Slurm's own limit is 4M by default
_STRAY: Final = re.compile(r"\s*#(SBATCH|DW|BB|BB_LUA)\s+\S", re.IGNORECASE)


class BatchScript:
    def __init__(self, path: str) -> None:
        self.path = path
        self.text = read_text(path, _LARGEST)
        lines = self.text.split("\n")
        # As the kernel reads it: a program, and at most one argument.
        self.interpreter = lines[0][2:].strip().split(None, 1) if lines[0][:2] == "#!" else []
        self._lines = [(line, f"{path}:{number}") for number, line in enumerate(lines, 1)]
        self._end = next((n for n, line in enumerate(lines) if line.strip()[:1] not in "#"), None)
        code = [] if self._end is None else lines[self._end :]
        self.code = "\n".join(line for line in code if not oarsub.DIRECTIVE.match(line)).rstrip()
        self.digest = sha256(f"{self.interpreter}\n{self.code}".encode()).hexdigest()[:32]
        self.components: list[list[tuple[str, str]]] = [[]]  # the leading comments of each
        for line, place in self._lines[: self._end]:
            if sbatch.SEPARATOR.match(line):
                self.components.append([])
            else:
                self.components[-1].append((line, place))

    def request(self, sbatch_options: Sequence[str] = ()) -> ScriptRequest:
        """Read what the script asks for. If it is written for both schedulers, `#SBATCH` wins."""
        self._warn_of_stray_directive()
        for_slurm = any(sbatch.DIRECTIVE.match(line) for line, _ in self._lines[: self._end])
        if not for_slurm and any(oarsub.DIRECTIVE.match(line) for line, _ in self._lines):
            if sbatch_options:
                problem = f"{sbatch_options[0]} is for sbatch, and this script is for oarsub"
                raise JobyardError(problem, "Put the option in an #OAR line.", self.path)
            return oarsub.read(self._lines)  # oarsub reads the whole file
        return sbatch.read(self.components, sbatch_options)

    def _warn_of_stray_directive(self) -> None:
        for index, (line, place) in enumerate(self._lines):
            is_late = self._end is not None and index > self._end
            if (match := _STRAY.match(line)) and (is_late or line[1:].find(match[1].upper()) != 0):
                rule = "is in capitals, starts its line, and comes before the first command"
                warn(place, f"this is only a comment, as it is to sbatch. A directive {rule}.")
                return
