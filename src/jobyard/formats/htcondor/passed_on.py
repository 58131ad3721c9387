"""The commands that only HTCondor itself can honour."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, Final

from jobyard.formats.htcondor.commands import Commands
from jobyard.formats.htcondor.program import Program
from jobyard.formats.text import warn
from jobyard.model.errors import abridge

# Jobyard has its own way to the same end.
_MOOT: Final = (
    *("stream_output", "stream_error", "stream_input", "max_idle", "deferral_prep_time"),
    *("leave_in_queue", "copy_to_spool", "skip_filechecks", "transfer_checkpoint_files"),
    *("transfer_output", "transfer_error", "transfer_input"),
)
# No other site is the worse for not knowing these.
_QUIET: Final = ("request_disk", "batch_name", "jobbatchname", "description", "getenv")


class PassedOn:
    def __init__(self, commands: Commands, program: Program, variables: Collection[str]) -> None:
        """Make it last: it takes whatever has not been asked for."""
        for name in _MOOT:
            commands.find(name)
        self.commands = commands.others(variables)
        if program.universe in ("container", "docker"):
            self.commands["universe"] = program.universe
        if program.getenv:
            self.commands["getenv"] = commands.text("getenv")
        definitions = commands.macros.definitions
        self._missed = {
            re.sub(r"(?i)^my\.", "+", name): definitions[name.lower()].place
            for name in self.commands
            if name.lower() not in _QUIET and name.lower() in definitions
        }

    def for_site(
        self, backend: str, options: Mapping[str, Any], warned: set[str]
    ) -> dict[str, Any] | None:
        """Site options. `warned` has the commands that the user has been told of."""
        if backend != "htcondor":
            if new := [name for name in self._missed if name.lower() not in warned]:
                warned.update(map(str.lower, new))
                text = f"ignored here, as only the htcondor back end takes them: {abridge(new, 20)}"
                warn(self._missed[new[0]], text)
            return None
        wanted, lines = [options["requirements"]], [*options["extra"]]
        for name, text in self.commands.items():
            if name.lower() == "requirements":
                wanted.append(text)
            else:  # its macros have been expanded already
                lines.append(f"{name} = " + re.sub(r"(?<!\$)\$(?!\$)", "$(DOLLAR)", text))
        requirements = " && ".join(f"({text})" for text in wanted if text)
        return {"requirements": requirements, "extra": lines} if self.commands else None
