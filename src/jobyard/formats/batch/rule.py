"""A batch script as a rule, whose jobs are the tasks of its array."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from shlex import join, quote
from typing import Any, Final
from zlib import crc32

from msgspec import structs

from jobyard.formats.batch.burst_buffers import Reading, directives_in
from jobyard.formats.batch.header import Script
from jobyard.formats.batch.member import Member
from jobyard.formats.batch.request import Option, on_one_node
from jobyard.formats.text import warn
from jobyard.model.buffer import BufferRequest
from jobyard.model.cargo import Cargo
from jobyard.model.errors import JobyardError, abridge
from jobyard.model.files import normal_path
from jobyard.model.job import Blueprint, Job, Rule, Setting
from jobyard.model.records import Source

_FIRST_ID: Final = 100_000_000  # above all of Slurm's, so that `scancel` can hit no other job
_SPANS_NODES: Final = ("slurm", "oar")
_ACCOUNTS: Final = {
    "account": "account",
    "partition": "partition",
    "qos": "qos",
    "project": "account",
    "queue": "partition",
}
_NEEDS_ALLOCATION: Final = re.compile(
    r"^[^#\n]*\b(srun|scontrol|scancel|sacct|sstat|sbcast|mpirun|mpiexec|oarsh|oarprint|oarstat)\b",
    re.MULTILINE,
)
_NODE_FILE: Final = re.compile(r"OAR_(?:NODE_?FILE|FILE_NODES)")
_OUTER_ARRAY: Final = "unset ${!SLURM_ARRAY_@}"  # ours, in which the job happens to travel
_REQUEUES_ITSELF: Final = re.compile(r"^[^#\n]*\bscontrol\s+requeue", re.MULTILINE)
_ALARM: Final = (
    "( (SECONDS=0; until ((SECONDS > {after})); do sleep 1; kill -0 $$ || exit; done;"
    " kill -s {signal} $$) &>/dev/null & )"
)


class ScriptRule(Rule):
    def __init__(self, path: str) -> None:
        super().__init__(os.path.splitext(normal_path(path))[0], path)
        self._script = script = Script(path)
        self._request = request = script.request()
        request.name = request.name or os.path.basename(path)
        self._backend = ""
        self._directives = list(directives_in(script.components))
        self._hands_over = False  # Slurm's own plugin gets the directives
        self._needs_allocation = bool(_NEEDS_ALLOCATION.search(script.code))
        self._array_id = _FIRST_ID + crc32(os.fsencode(os.path.abspath(path) + script.digest)) // 5
        self._file = self.attach(os.path.basename(path), script.text.encode())
        self._srun = ""
        if re.search(r"\bsrun\b", script.code):
            self._srun = self.attach("srun", Path(__file__).with_name("srun.sh").read_bytes())
        self._node_files = sorted(set(_NODE_FILE.findall(script.code)))
        self.uses_scratch = bool(self._node_files)
        self.limits = {f"tasks of {self.name}": request.at_once} if request.at_once else {}
        named = tuple((name, 1) for name in self.limits)
        self.resources = structs.replace(request.resources, named=named)

    def jobs(self) -> list[Job]:
        tasks = enumerate(self._request.tasks)
        members = [Job(f"{self.name}[task={task}]", self, details=n) for n, task in tasks]
        return members or [Job(self.name, self, details=0)]

    def fit_site(self, backend: str, options: Mapping[str, Any]) -> Mapping[str, Any] | None:
        request, self._backend = self._request, backend
        _warn_of(request.ignored, "on every site: Jobyard does not support it")
        if _REQUEUES_ITSELF.search(self._script.code):
            warn(self.place, "`scontrol requeue` will fail. Exit with an error, and use --retries.")
        if backend not in _SPANS_NODES and (self.resources.nodes > 1 or self.resources.components):
            self.resources = on_one_node(self.resources)
            warn(self.place, f"here it runs on one node, with the sum: {self.resources}.")
        self._hands_over = bool(self._directives and options.get("native_buffers"))
        if self._directives and not self._hands_over:
            self._map_directives()
        if backend != request.scheduler:
            _warn_of(request.foreign, f"here: only the {request.scheduler} back end takes it")
            return {} if self._hands_over else None
        own = {
            key: [*options[key], *value] if isinstance(value, list) else value
            for key, value in request.site_options.items()
            if value != options[key]
        }
        return own if own or self._needs_allocation or self._hands_over else None

    def buffer_for(self, job: Job, input_size: int) -> BufferRequest | None:
        buffer = self._reading(job.details).request(self._directives)
        if buffer is None or self._backend == self._request.scheduler:  # then the site knows them
            return buffer
        named = {o.name: o.value or "" for o in self._request.foreign if o.name in _ACCOUNTS}
        return structs.replace(buffer, **{_ACCOUNTS[name]: value for name, value in named.items()})

    def directives(self, job: Job) -> tuple[tuple[str, ...], ...]:
        if not self._hands_over:
            return ()
        member = self._member(job, alone=False)
        ours = "x" + "Aab" * (member.task is not None) + "d" * bool(self._request.folder)
        symbols = {
            name: value for name, value in member.directive_symbols().items() if name in ours
        }
        return tuple(
            tuple(one.for_slurm(symbols) for one in self._directives if one.component == index)
            for index in range(len(self._script.components))
        )

    def recipe(self, job: Job) -> tuple[str, dict[str, str]]:
        request, member = self._request, self._member(job, alone=False)
        whole_array = member.array_variables().items()
        params = {name: value for name, value in whole_array if name in self._script.code}
        params |= request.exports | request.streams
        if staging := [one.text for one in self._directives if "source=" in one.text.lower()]:
            params["staging"] = "\n".join(staging)
        if request.folder:
            params["folder"] = request.folder
        if request.arguments:
            params["arguments"] = join(request.arguments[job.details])
        return self._script.digest, params

    def command(self, job: Job, setting: Setting) -> str:
        member = self._member(job, alone=setting.alone)
        return "\n".join([*self._set_up(member, setting), *self._start(member, setting)])

    def gist(self, job: Job) -> str:
        request, task = self._request, self._member(job, alone=False).task
        index = "SLURM_ARRAY_TASK_ID" if request.scheduler == "slurm" else "OAR_ARRAY_INDEX"
        return f"{index}={task} " * (task is not None) + self._invocation(
            job.details, quote(self.place)
        )

    def _invocation(self, position: int, script: str) -> str:
        arguments = self._request.arguments[position] if self._request.arguments else ()
        return " ".join(
            [join(self._script.interpreter or ["bash"]), script, *map(quote, arguments)]
        )

    def cargo(self, job: Job, setting: Setting) -> Cargo | None:
        places = (self._request.folder or ".",)
        return Cargo(setting.cargo, places=places) if self._outgoing() else None

    def _outgoing(self) -> list[str]:
        """The streams whose files can come back from a node that shares none."""
        return [
            stream
            for stream, path in self._request.streams.items()
            if stream != "input" and path[0] != "/" and ".." not in path.split("/")
        ]

    def _map_directives(self) -> None:
        reading = self._reading(0)
        self.buffer = reading.request(self._directives)
        for place in list(reading.unknown.values())[:1]:
            words = abridge(reading.unknown, 20)
            warn(place, f"ignoring {words} here: only Slurm's plugin would know of that.")

    def _reading(self, position: int) -> Reading:
        request = self._request
        symbols = Member(request, self._array_id, position, False).directive_symbols()
        nodes = [part.nodes for part in (request.resources, *request.resources.components)]
        return Reading(symbols, nodes, request.folder)

    def _member(self, job: Job, *, alone: bool) -> Member:
        is_native = alone and self._backend == self._request.scheduler
        if self.buffer and not self._needs_allocation:  # its %j was needed before it was submitted
            is_native &= not any(re.search("%[jA]", one.text) for one in self._directives)
        return Member(self._request, self._array_id, job.details, is_native)

    def _set_up(self, member: Member, setting: Setting) -> Iterator[str]:
        request, resources = self._request, setting.resources
        yield f'{_OUTER_ARRAY}; script="$PWD"/{quote(self._file)}'
        variables = member.variables(resources, self._script.code)
        if self._srun and not (setting.alone and self._backend == "slurm"):
            variables["PATH"] = f'"$PWD"/{os.path.dirname(self._srun)}:"$PATH"'
        if self._node_files and not member.is_native:
            path = '"$PWD"/' * (setting.scratch[:1] != "/") + quote(f"{setting.scratch}/.nodes")
            yield f"for _ in {{1..{resources.cores}}}; do uname -n; done >{path}"
            variables |= dict.fromkeys(self._node_files, path)
        variables |= {name: quote(value) for name, value in request.exports.items()}
        yield "export " + " ".join(f"{name}={word}" for name, word in variables.items())
        if setting.cargo:
            yield f'cargo="$PWD"/{setting.cargo}/0; mkdir -p -- {quote(request.folder or ".")}'
        if request.folder:
            yield f"CDPATH= cd -- {quote(request.folder)}"

    def _start(self, member: Member, setting: Setting) -> Iterator[str]:
        request = self._request
        words = [self._invocation(member.position, '"$script"')]
        files = {stream: member.file_name(name) for stream, name in request.streams.items()}
        for stream in self._outgoing() if setting.cargo else ():
            files[stream] = '"$cargo"/' + files[stream]
        output, error = files.get("output"), files.get("error")
        if request.scheduler == "slurm":
            error = error or output
        into = ">>" if request.append else ">"
        if "input" in files:
            words.append(f"<{files['input']}")
        if output:
            words.append(into + output)
        for file in dict.fromkeys(filter(None, (output, error))):
            if "/" in file:
                yield f'file={file}; mkdir -p -- "${{file%/*}}/"'
        if error:
            words.append("2>&1" if error == output else f"2{into}{error}")
        if request.warning and (limit := setting.resources.time):
            name, before = request.warning
            yield _ALARM.format(signal=name, after=max(1, round(limit - before)))
        if request.warning or not error:  # the signal goes to this very process
            yield "exec " + " ".join(words)
            return
        # The end of it goes to the log too, so that the report of a failure can show it.
        yield f"{' '.join(words)} || {{ s=$?; tail -v -n 9 -- {error} || :; exit $s; }}"


def load(source: Source) -> Blueprint:
    rules: dict[str, ScriptRule] = {}
    for path in dict.fromkeys(map(normal_path, (source.file, *source.more_files))):
        rule = ScriptRule(path)
        if (other := rules.setdefault(rule.name, rule)) is not rule:
            problem = f"its jobs would have the same names as those of {other.place}"
            raise JobyardError(problem, "Rename one.", path)
    jobs = [job for rule in rules.values() for job in rule.jobs()]
    for word in set(source.targets).difference(job.id for job in jobs) if source.targets else ():
        remedy = "Scripts get no arguments here. Pass values with #SBATCH --export=ALL,NAME=VALUE."
        raise JobyardError(f"'{word}' is neither a script nor the id of one of its jobs", remedy)
    limits = {name: most for rule in rules.values() for name, most in rule.limits.items()}
    return Blueprint(jobs=jobs, default_jobs=jobs, place=source.file, limits=limits)


def _warn_of(options: list[Option], reason: str) -> None:
    if options:
        flags = abridge(dict.fromkeys(option.flag for option in options), 20)
        warn(options[0].place, f"ignoring {flags} {reason}.")
