"""The shell lines around a script: they set up its environment, start it and watch over it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from shlex import join, quote
from typing import Final

from jobyard.formats.batch.header import BatchScript
from jobyard.formats.batch.member import Member
from jobyard.formats.batch.request import ScriptRequest
from jobyard.formats.batch.usage import Usage
from jobyard.model.fingerprint import variable_digest
from jobyard.model.job import Rule, Setting

REQUEUE_CODE: Final = 113  # with which the wrapper exits after `scontrol requeue`
_STAND_INS: Final = ("srun", "scontrol", "scancel", "sbatch")
_NODE_FILE: Final = re.compile(r"OAR_(?:NODE_?FILE|FILE_NODES)")
_LOGIN_BASH: Final = re.compile(r"(?:\S*/)?bash (?:--login|-[a-z]*l[a-z]*)")


class Wrapper:
    """Writes the lines around one script, and attaches the files that they need to its rule."""

    def __init__(
        self, rule: Rule, script: BatchScript, request: ScriptRequest, usage: Usage
    ) -> None:
        self._interpreter = script.interpreter or ["bash"]
        self._request = request
        self._usage = usage
        self._file = rule.attach(os.path.basename(script.path), script.text.encode())
        self._functions = rule.attach("wrapper.sh", _shell_source("wrapper"))
        self._stand_ins = ""
        for name in _STAND_INS if request.scheduler == "slurm" else ():
            program = _shell_source("stand_in", *_STAND_INS) + b'\nmain "$@"\n'
            self._stand_ins = os.path.dirname(rule.attach(name, program))
        self.node_files = sorted(set(_NODE_FILE.findall(usage.text)))

    def outgoing_streams(self) -> list[str]:
        """The streams whose files can come back from a node that shares none."""
        return [
            stream
            for stream, path in self._request.streams.items()
            if stream != "input" and path[0] != "/" and ".." not in path.split("/")
        ]

    def invocation(self, script: str, arguments: Sequence[str]) -> str:
        return " ".join([join(self._interpreter), script, *map(quote, arguments)])

    def set_up(
        self, member: Member, setting: Setting, inherited: Mapping[str, str]
    ) -> Iterator[str]:
        """The lines that set the variables and the folder, and check that `inherited` arrived."""
        request, resources = self._request, setting.resources
        yield f'. ./{self._functions}; jobyard_script="$PWD"/{quote(self._file)}'
        for name, value in inherited.items():
            # In an allocation that this run has asked for, only the site can have changed one.
            yield f"expect_variable {name} {'' if setting.alone else variable_digest(name, value)}"
        if not request.inherits:
            yield f'eval "$({join(["login_environment", *request.passed])})"'
        yield " ".join(["unset", *member.misleading_variables()])
        variables = member.variables(resources, self._usage.text)
        if self.node_files and not member.is_native:
            path = '"$PWD"/' * (setting.scratch[:1] != "/") + quote(f"{setting.scratch}/.nodes")
            yield f"for _ in {{1..{resources.cores}}}; do uname -n; done >{path}"
            variables |= dict.fromkeys(self.node_files, path)
        variables |= {name: quote(value) for name, value in request.exports.items()}
        yield "export " + " ".join(f"{name}={word}" for name, word in variables.items())
        if self._stand_ins:
            requeue = "off" if not request.requeues else "lossy" if setting.extras_folder else "on"
            facts = member.for_stand_ins(resources) | {"REQUEUE": requeue}
            yield "export " + " ".join(f"JOBYARD_SLURM_{k}={word}" for k, word in facts.items())
            yield f"use_stand_ins {self._stand_ins} {REQUEUE_CODE}"
        if setting.extras_folder:
            yield f'jobyard_extras="$PWD"/{setting.extras_folder}/0'
            yield f"mkdir -p -- {quote(request.folder or '.')}"
        if request.folder:
            yield f"CDPATH= cd -- {quote(request.folder)}"

    def start(self, member: Member, setting: Setting, arguments: Sequence[str]) -> Iterator[str]:
        """The lines that redirect the streams, start the script, signal it and wait for it."""
        request = self._request
        files = {stream: member.file_name(name) for stream, name in request.streams.items()}
        for stream in self.outgoing_streams() if setting.extras_folder else ():
            files[stream] = '"$jobyard_extras"/' + files[stream]
        output, error = files.get("output"), files.get("error")
        if request.scheduler == "slurm":
            error = error or output
        for stream, file in files.items():
            if stream != "input" and (stream == "output" or file != output):
                if "/" in file:
                    yield f"make_folder_of {file}"
                if not request.append and member.reuses_number(request.streams[stream]):
                    yield f"keep_earlier {file}"
        into = ">>" if request.append else ">"
        redirections = [f"<{files['input']}"] if "input" in files else []
        if output:
            redirections.append(into + output)
        if error:
            redirections.append("2>&1" if error == output else f"2{into}{error}")
        script = '"$jobyard_script"'
        if self._stand_ins and _LOGIN_BASH.fullmatch(" ".join(self._interpreter)):
            script = f"""-c 'PATH=$JOBYARD_SLURM_BIN:$PATH; . "$0"' {script}"""  # after the profile
        yield " ".join(["start_script", self.invocation(script, arguments), *redirections])
        if (signal := request.signal) and (setting.resources.time or member.is_native):
            limit = (
                "" if member.is_native and signal.asks_slurm else round(setting.resources.time or 0)
            )
            whom = "script" if signal.to_script else "steps"
            yield f"send_signal {signal.name} {whom} {signal.before} {limit}"
        yield f"await_script {error or ''}"


@cache
def _shell_source(*names: str) -> bytes:
    folder = Path(__file__).with_name("shell")
    return b"\n".join((folder / f"{name}.sh").read_bytes() for name in names)
