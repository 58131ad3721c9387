"""A batch script as a rule, whose jobs are the tasks of its array."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from shlex import join, quote
from typing import Any, Final
from zlib import crc32

from msgspec import structs

from jobyard.formats.batch import sbatch_options
from jobyard.formats.batch.burst_buffers import BufferReader, directives_in
from jobyard.formats.batch.header import BatchScript
from jobyard.formats.batch.member import Member
from jobyard.formats.batch.request import ScriptRequest, on_one_node
from jobyard.formats.batch.usage import Usage, inherited_variables
from jobyard.formats.batch.wrapper import REQUEUE_CODE, Wrapper
from jobyard.model.buffer import BufferRequest
from jobyard.model.errors import JobyardError, abridge, closest
from jobyard.model.extra_files import ExtraFiles
from jobyard.model.files import normal_path
from jobyard.model.fingerprint import variable_conditions
from jobyard.model.job import Blueprint, Job, Rule, Setting
from jobyard.model.outcome import Cause
from jobyard.model.policy import Action, ExitClause, PeriodicClause, until_released
from jobyard.model.records import Source
from jobyard.model.references import Reference, References, Role
from jobyard.plan.references.languages import is_code_name
from jobyard.system.text import warn

_FIRST_ID: Final = 100_000_000  # above all of Slurm's, so that `scancel` can hit no other job
_ID_RANGE: Final = 999_999_937  # a prime that keeps ids below 2**31, as scripts use them for seeds
_IDS_PER_JOB: Final = 1000  # one for each attempt
_SPANS_NODES: Final = ("slurm", "oar")
# The recipe's own parameters, each of which hides an exported variable of the same name.
_PARAMETERS: Final = (*sbatch_options.STREAMS, "folder", "options", "staging", "arguments")
_ACCOUNTS: Final = {
    "account": "account",
    "partition": "partition",
    "qos": "qos",
    "project": "account",
    "queue": "partition",
}


class ScriptRule(Rule):
    """One script, with the arguments and options that it was given."""

    def __init__(
        self, path: str, arguments: Sequence[str] = (), options: Sequence[str] = ()
    ) -> None:
        """`arguments` are for the script, and `options` those of sbatch's command line."""
        super().__init__(os.path.splitext(normal_path(path))[0], path)
        self._script = script = BatchScript(path)
        self._request = request = script.request(options)
        self._arguments = arguments
        self._directives = list(directives_in(script.components))
        self._usage = Usage(script, request.folder)
        self._inherited = inherited_variables(script, request)
        self._params, self._conditions = self._common_parameters(), self._common_conditions()
        request.name = request.name or os.path.basename(path)
        self._backend = ""
        self._uses_native_buffers = False  # Slurm's own plugin gets the directives
        identity = (
            f"{os.path.abspath(path)}{script.digest}{arguments}{self._params}{self._conditions}"
        )
        self._array_id = _FIRST_ID + crc32(os.fsencode(identity)) // 5
        self._wrapper = Wrapper(self, script, request, self._usage)
        self.uses_scratch = bool(self._wrapper.node_files)
        self.policy = _policy(request)
        self.limits = {f"tasks of {self.name}": request.at_once} if request.at_once else {}
        named = tuple((name, 1) for name in self.limits)
        self.resources = structs.replace(request.resources, named=named)

    def replace_resources(self, values: Mapping[str, float]) -> None:
        if self._request.site_options.get("component_extra") and values.keys() - {"time"}:
            remedy = f"Give sbatch's own option, as in `jobyard run {self.place} --mem=8G`."
            raise JobyardError(f"{self.place} passes its own options on to Slurm", remedy)
        super().replace_resources(values)

    def jobs(self) -> list[Job]:
        tasks = enumerate(self._request.tasks)
        members = [Job(f"{self.name}[task={task}]", self, details=n) for n, task in tasks]
        return members or [Job(self.name, self, details=0)]

    def fit_site(self, backend: str, options: Mapping[str, Any]) -> Mapping[str, Any] | None:
        request, self._backend = self._request, backend
        if request.scheduler == "slurm":
            self._usage.check(on_slurm=backend == "slurm")
        if backend != request.scheduler:
            _do_without_scheduler(request)
        if backend not in _SPANS_NODES and (self.resources.nodes > 1 or self.resources.components):
            self.resources = on_one_node(self.resources)
            warn(self.place, f"here it runs on one node, with the sum: {self.resources}.")
        self._uses_native_buffers = bool(self._directives and options.get("native_buffers"))
        if self._directives and not self._uses_native_buffers:
            self.buffer = self._buffer_reader(0).request(self._directives)
        if backend != request.scheduler:
            return {} if self._uses_native_buffers else None
        self.fails_allocation = backend == "slurm"
        own = {
            key: [*options[key], *value] if isinstance(value, list) else value
            for key, value in request.site_options.items()
            if value != options[key]
        }
        asks_slurm = request.signal and request.signal.asks_slurm
        self.needs_allocation = bool(
            self._usage.needs_allocation or self._uses_native_buffers or asks_slurm
        )
        return own if own or self.needs_allocation else None

    def buffer_for(self, job: Job, input_size: int) -> BufferRequest | None:
        buffer = self._buffer_reader(job.details).request(self._directives)
        if buffer is None or self._backend == self._request.scheduler:  # then the site knows them
            return buffer
        named = {o.name: o.value or "" for o in self._request.harmless if o.name in _ACCOUNTS}
        return structs.replace(buffer, **{_ACCOUNTS[name]: value for name, value in named.items()})

    def directives(self, job: Job) -> tuple[tuple[str, ...], ...]:
        if not self._uses_native_buffers:
            return ()
        member = self._member(job)
        ours = "x" + "Aab" * (member.task is not None) + "d" * bool(self._request.folder)
        symbols = {
            name: value for name, value in member.directive_symbols().items() if name in ours
        }
        return tuple(
            tuple(one.for_slurm(symbols) for one in self._directives if one.component == index)
            for index in range(len(self._script.components))
        )

    def recipe(self, job: Job) -> tuple[str, dict[str, str]]:
        whole_array = self._member(job).array_variables().items()
        params = {name: value for name, value in whole_array if name in self._script.code}
        params |= self._params
        if staging := [one.text for one in self._directives if "source=" in one.text.lower()]:
            params["staging"] = "\n".join(staging)
        if arguments := self._arguments_of(job):
            params["arguments"] = join(arguments)
        return self._script.digest, params

    def conditions(self, job: Job) -> dict[str, str]:
        return self._conditions

    def variables_for_scripts(self, inherited: Mapping[str, str]) -> Mapping[str, str]:
        request = self._request
        names = inherited.keys() - request.exports.keys() if request.inherits else ()
        whole_array = Member(request, self._array_id, 0).array_variables()
        return {name: inherited[name] for name in names} | whole_array

    def references(self, job: Job) -> References:
        folder, runner = self._request.folder, "" if self._script.interpreter else "sh"
        scripts = (word for word in self._arguments_of(job) if is_code_name(word))
        return (
            Reference(Role.BODY, self._script.path, runner, folder),
            *(Reference(Role.SCRIPT, word, folder=folder) for word in scripts),
        )

    def command(self, job: Job, setting: Setting) -> str:
        member = self._attempt_of(job, setting)
        start = self._wrapper.start(member, setting, self._arguments_of(job))
        return "\n".join([*self._set_up(member, setting), *start])

    def gist(self, job: Job, setting: Setting) -> str:
        task = self._member(job).task
        index = "SLURM_ARRAY_TASK_ID" if self._request.scheduler == "slurm" else "OAR_ARRAY_INDEX"
        invocation = self._wrapper.invocation(quote(self.place), self._arguments_of(job))
        return f"{index}={task} " * (task is not None) + invocation

    def shell_set_up(self, job: Job, setting: Setting, enter: str) -> str:
        invocation = self._wrapper.invocation('"$jobyard_script"', self._arguments_of(job))
        set_up = self._set_up(self._attempt_of(job, setting), setting)
        return "\n".join([*set_up, f"{enter} {invocation}"])

    def extra_files(self, job: Job, setting: Setting) -> ExtraFiles | None:
        if not self._wrapper.outgoing_streams():
            return None
        return ExtraFiles(setting.extras_folder, places=(self._request.folder or ".",))

    def _common_parameters(self) -> dict[str, str]:
        """The recipe's parameters that are the same for all tasks."""
        request = self._request
        others = {"folder": request.folder, "options": join(request.given)}
        return request.exports | request.streams | {k: v for k, v in others.items() if v}

    def _common_conditions(self) -> dict[str, str]:
        """What else decides the result of every task: variables, the job's name and containers."""
        request, variables = self._request, dict(self._inherited)
        variables |= {name: value for name, value in request.exports.items() if name in _PARAMETERS}
        paths = "".join([*request.streams.values(), *(one.text for one in self._directives)])
        if request.name and ("SLURM_JOB_NAME" in self._usage.text or "%x" in paths):
            variables["SLURM_JOB_NAME"] = request.name
        placement = request.placement_variables().items()
        variables |= {name: value for name, value in placement if name in self._usage.text}
        if not request.inherits:
            variables["SLURM_EXPORT_ENV"] = ",".join(request.passed)
        containers = (one for one in request.native if one.name.startswith("container"))
        return variable_conditions(variables) | {one.flag: one.value or "" for one in containers}

    def _arguments_of(self, job: Job) -> Sequence[str]:
        return [*self._arguments, *(self._request.rows[job.details] if self._request.rows else ())]

    def _buffer_reader(self, position: int) -> BufferReader:
        request = self._request
        symbols = Member(request, self._array_id, position).directive_symbols()
        nodes = [part.nodes for part in (request.resources, *request.resources.components)]
        return BufferReader(symbols, nodes, request.folder)

    def _member(self, job: Job) -> Member:
        return Member(self._request, self._array_id, job.details, path=self.place)

    def _attempt_of(self, job: Job, setting: Setting) -> Member:
        """The task as this attempt sees it, with its job id."""
        member, record = self._member(job), setting.records.get(job.id)
        serial = record.serial if record else 0
        is_native = setting.alone and self._backend == self._request.scheduler
        if self.buffer and any(re.search("%[jA]", one.text) for one in self._directives):
            offset = member.task or 0  # it was needed before the attempt began
            is_native &= self._usage.needs_allocation
        elif self._usage.number_in_path and record:
            offset = serial  # it must outlast a requeue
            is_native &= self._usage.needs_allocation
        else:
            offset = (serial * _IDS_PER_JOB + setting.attempt) % _ID_RANGE
        number, restarts = self._array_id + offset, max(setting.attempt - 1, 0)
        return structs.replace(member, is_native=is_native, number=number, restarts=restarts)

    def _set_up(self, member: Member, setting: Setting) -> Iterator[str]:
        as_oarsub = self._backend == self._request.scheduler == "oar"  # which passes on no variable
        return self._wrapper.set_up(member, setting, {} if as_oarsub else self._inherited)


def load(source: Source) -> Blueprint:
    for setting in source.settings[:1]:
        remedy = (
            f"Set a variable with {quote(f'--export=ALL,{setting}')}, or give arguments after --."
        )
        raise JobyardError("a batch script does not read --set", remedy)
    rules: dict[str, ScriptRule] = {}
    for path in dict.fromkeys(map(normal_path, (source.file, *source.more_files))):
        rule = ScriptRule(path, source.arguments, source.sbatch_options)
        if (other := rules.setdefault(rule.name, rule)) is not rule:
            problem = f"its jobs would have the same names as those of {other.place}"
            raise JobyardError(problem, "Rename one.", path)
    jobs = [job for rule in rules.values() for job in rule.jobs()]
    for word in set(source.targets).difference(job.id for job in jobs) if source.targets else ():
        remedy = "A script's arguments go after --. For sbatch's -n, -q and -k, use the long names."
        raise JobyardError(f"'{word}' is neither a script nor the id of one of its jobs", remedy)
    limits = {name: most for rule in rules.values() for name, most in rule.limits.items()}
    return Blueprint(jobs=jobs, default_jobs=jobs, place=source.file, limits=limits)


def _policy(request: ScriptRequest) -> dict[str, Any]:
    is_slurms = request.scheduler == "slurm"
    policy: dict[str, Any] = {"restart_code": REQUEUE_CODE if is_slurms else request.restart_code}
    if request.hold:
        policy["periodic"] = (PeriodicClause(Action.HOLD, "idle", until_released, "it has --hold"),)
    if not request.requeues:
        causes = Cause.NODE_LOST, Cause.PREEMPTED
        policy["on_exit"] = tuple(
            ExitClause(one, Action.FAIL, "it has --no-requeue") for one in causes
        )
    return policy


def _do_without_scheduler(request: ScriptRequest) -> None:
    """Refuse the options that only the script's own scheduler can carry out, and name the rest."""
    for option in request.native:
        remedy = f"Run with --on {request.scheduler}, or leave it out."
        known = sbatch_options.KNOWN if request.scheduler == "slurm" else {option.name}
        if option.name not in known and (meant := closest(option.name, sorted(known))):
            remedy = f"Did you mean --{meant}?"
        problem = f"only the {request.scheduler} back end could carry out {option.flag}"
        raise JobyardError(problem, remedy, option.place)
    if harmless := [one for one in request.harmless if one.place not in sbatch_options.VARIABLES]:
        flags = abridge(dict.fromkeys(option.flag for option in harmless), 20)
        reason = f"only the {request.scheduler} back end takes it"
        warn(harmless[0].place, f"ignoring {flags} here: {reason}.")
