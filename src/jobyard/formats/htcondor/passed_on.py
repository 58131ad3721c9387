"""The submit commands that Jobyard does not carry out itself: pass each on, or refuse it."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Collection, Mapping
from typing import Any, Final

from jobyard.formats.htcondor import classads
from jobyard.formats.htcondor.commands import Commands
from jobyard.formats.htcondor.program import URL, Program
from jobyard.formats.htcondor.queueing import words_of
from jobyard.model.errors import JobyardError, abridge
from jobyard.system.text import warn

# Jobyard does the work of these in its own way.
_NOT_NEEDED: Final = (
    *("stream_input", "max_idle", "deferral_prep_time"),
    *("leave_in_queue", "copy_to_spool", "skip_filechecks"),
)
# The patterns below match `name=value` in lower case, and without the name's underscores.
# On HTCondor these would act on Jobyard's wrapper, and not on the job.
_UNSUPPORTED: Final = re.compile(
    r"(noopjobexit\w+|javavmarg\w+|remoteinitialdir|manifestdir|preserverelativeexecutable"
    r"|(machine|node)count|tooldaemon\w+|publicinputfiles|transfercommoninput|skipifdataflow"
    r"|encrypt(in|out)putfiles)=(?!false$).*"
    r"|manifest=true|(eraseoutputanderroronrestart|transfer(input|output|error))=false"
)
_ATTRIBUTE_OF_COMMAND: Final = re.compile(
    r"my\.(cmd|args|arguments|env|environment|in|out|err|(remote)?iwd|jobuniverse|killsig"
    r"|transfer(in|out|input|output|outputremaps|checkpoint|executable)|outputdestination"
    r"|shouldtransferfiles|whentotransferoutput|(pre|post)cmd|successcheckpoint\w+"
    r"|wantftoncheckpoint|wantcheckpointsignal)=.*"
)
# These change what a job can do, or when it runs, and only HTCondor can carry them out.
_NEEDS_HTCONDOR: Final = re.compile(
    r"(my\.)?(cron(minute|hour|day\w+|month)|(use)?x509userproxy|usescitokens?|scitokensfile"
    r"|useoauthservices?|transferplugins|wantioproxy|stacksize|concurrencylimitsexpr"
    r"|container(targetdir|servicenames)|dockernetworktype|mountunderscratch|primaryunixgroup"
    r"|encryptexecutedirectory)=(?!false$).*|wantjobnetworking=false"
)
# All others choose a machine or an account, or are no commands. These do not even earn a warning.
_QUIET: Final = re.compile(
    r"(requestdisk|(job)?batchname|description|(my\.)?(container|docker|singularity)image)=.*"
)
_CUSTOM_REQUEST: Final = re.compile(r"request_(?!disk$|virtual_?memory$)(\w+)")
_PATHS: Final = ("container_image", "x509userproxy", "scitokens_file")  # from `initialdir`
# These are commands even where a file also uses them as macros.
_ALWAYS_COMMANDS: Final = re.compile(
    r"my\..*|request_.*|requirements|rank|(container|docker)_image|accounting_.*|concurrency_limits"
    r"|x509userproxy"
)


class PassedOn:
    """The commands of one process that are left for an HTCondor pool."""

    def __init__(self, commands: Commands, program: Program, variables: Collection[str]) -> None:
        """Take every command that has not been read, so call this last.

        `variables` are the macros that are known to be no commands.
        """
        for name in _NOT_NEEDED:
            commands.find(name)
        self.commands: dict[str, str] = {}
        self.shared: dict[str, int] = {}  # what it takes of things that the pool would count
        self._unused: dict[str, str] = {}  # on any other site; with their places
        for name, text in commands.others().items():
            key = name.lower()
            setting = f"{key.replace('_', '')}={text.lower()}"
            is_macro = key in variables or key in commands.macros.referenced
            is_known = _UNSUPPORTED.fullmatch(setting) or _NEEDS_HTCONDOR.fullmatch(setting)
            if not is_macro or _ALWAYS_COMMANDS.fullmatch(key) or (is_known and "_" in key):
                self._classify(commands, name, text, setting)
                is_path = key in _PATHS and not URL.match(text)
                self.commands[name] = _absolute(program.initialdir, text) if is_path else text
        if program.universe in ("container", "docker"):
            self.commands["universe"] = program.universe
        if program.getenv:
            self.commands["getenv"] = commands.text("getenv")
        # The files were chosen for a machine like this one.
        self._platform = [f'TARGET.{one} == "{classads.MACHINE[one]}"' for one in commands.assumed]
        self.key = (*self.commands.items(), *self._platform)  # equal where the site options are

    def _classify(self, commands: Commands, name: str, text: str, setting: str) -> None:
        key, shown = name.lower(), re.sub(r"(?i)^my\.", "+", name)
        if _UNSUPPORTED.fullmatch(setting):
            problem = f"Jobyard cannot carry out `{shown} = {text[:200]}`"
            commands.refuse(key, problem, "Remove it, or use condor_submit.")
        elif _ATTRIBUTE_OF_COMMAND.fullmatch(setting):
            problem = f"{shown} sets an attribute that a submit command decides"
            commands.refuse(key, problem, "Write that command in its place.")
        elif _NEEDS_HTCONDOR.fullmatch(setting):
            commands.require_htcondor(key, f"only HTCondor can carry out `{shown}`")
        elif setting.startswith(("concurrencylimits=", "my.concurrencylimits=")):
            for limit in words_of(text.strip('"').lower()):
                self._count(commands, key, *limit.partition(":")[::2])
        elif request := _CUSTOM_REQUEST.fullmatch(key):
            self._count(commands, key, request[1], text)
        elif not _QUIET.fullmatch(setting):
            self._unused[shown] = commands.place_of(key)

    def _count(self, commands: Commands, key: str, resource: str, amount: str) -> None:
        try:
            if (number := math.ceil(classads.number(amount or "1"))) > 0:
                self.shared[resource] = number
        except JobyardError:
            commands.require_htcondor(key, f"only HTCondor can work out `{key}`")

    def warn_of_unused(self, warned: set[str]) -> None:
        """Name the commands that this site does without, except those already in `warned`."""
        if new := [name for name in self._unused if name.lower() not in warned]:
            warned.update(map(str.lower, new))
            text = f"only an HTCondor pool has a use for these: {abridge(new, 20)}"
            warn(self._unused[new[0]], text)

    def site_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options that pass the commands to an HTCondor site, added to its `options`."""
        wanted, lines = [options["requirements"], *self._platform], [*options["extra"]]
        for name, text in self.commands.items():
            if name.lower() == "requirements":
                wanted.append(text)
            else:  # its macros have been expanded already
                lines.append(f"{name} = " + re.sub(r"(?<!\$)\$(?!\$)", "$(DOLLAR)", text))
        requirements = " && ".join(f"({text})" for text in wanted if text)
        needed = self.commands or self._platform
        return {"requirements": requirements, "extra": lines} if needed else {}


def _absolute(folder: str, path: str) -> str:
    """Make a path absolute. A final slash is kept: it marks an image that is a folder."""
    return os.path.join(os.path.abspath(folder), path)
