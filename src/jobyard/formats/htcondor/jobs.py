"""Turn each process that a submit file queues into a job."""

from __future__ import annotations

import getpass
import json
import math
import os
import re
import time
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any, Final

import msgspec

from jobyard.formats.htcondor.classads import Expression, Value
from jobyard.formats.htcondor.commands import Commands
from jobyard.formats.htcondor.container import read_container
from jobyard.formats.htcondor.getenv import inherited_names, named_variables, names_in_code
from jobyard.formats.htcondor.passed_on import PassedOn
from jobyard.formats.htcondor.policy import JobPolicy
from jobyard.formats.htcondor.program import (
    HANDLING,
    ON_SUBMIT_HOST,
    Program,
    check_files,
    read_program,
)
from jobyard.formats.htcondor.reading import FileReader, placed
from jobyard.formats.htcondor.scripts import Records
from jobyard.formats.htcondor.starter import LIBRARY, Starter, delegation_of
from jobyard.formats.htcondor.submit_file import VOLATILE, Description, Process
from jobyard.model.delegation import Delegation
from jobyard.model.errors import JobyardError
from jobyard.model.event import Audience
from jobyard.model.extra_files import ExtraFiles
from jobyard.model.files import normal_path
from jobyard.model.fingerprint import variable_conditions
from jobyard.model.job import LOCAL, NOTHING, Job, Rule, Setting
from jobyard.model.references import References
from jobyard.model.resources import Resources
from jobyard.model.units import MIB
from jobyard.plan.references.shell import words_references
from jobyard.system.text import warn

_SIZE: Final = re.compile(r"(\d{1,15}(?:\.\d{0,15})?|\.\d{1,15})\s*(?:([KMGT])i?)?(B?)", re.I)
_WORD: Final = 60  # the bytes of memory for each word of a command
_CLOCK: Final = ("submit_time", "year", "month", "day")
_MAIL: Final = {"complete": "each", "always": "each", "error": "error"}
_OF_THE_HOST: Final = ["!PATH", "!HOME", "!PWD", "!TMPDIR", "!LD_*"]  # wrong inside an image
_NOTIFICATIONS: Final = ("never", "false", "start", *_MAIL)


class ProcessRule(Rule):
    """The rule of one process. Each has its own, since any command may differ between them."""

    uses_scratch = True
    # In a DAG: the process as its file now has it, and the values of VOLATILE that the DAG decides.
    when_due: Callable[[Records], tuple[Process, Mapping[str, Callable[[], object]]]] | None = None

    def __init__(
        self,
        name: str,
        process: Process,
        reader: FileReader,
        variables: Collection[str],
        *,
        remove_when: str = "",
    ) -> None:
        """`variables` are the macros that are known to be no commands."""
        super().__init__(name, process.place)
        self.process = process
        commands = Commands(process.macros(reader))
        with placed(process.place):
            self.resources = resources = _resources(commands)
            self._facts: dict[str, Value] = {
                "ClusterId": process.cluster_id(),
                "ProcId": process.number,
                "RequestCpus": resources.cores,
                "RequestMemory": resources.memory // MIB,
            }
            self.program = program = self._read_program(commands)
            words = program.arguments, program.environment, program.inputs, program.outputs or ()
            reader.spend(_WORD * sum(map(len, (*words, program.remaps))))
            self.is_noop = commands.switch("noop_job")
            self._allows_crlf = commands.switch("allow_crlf_script")
            policy = JobPolicy(commands, self._facts, program, remove_when)
            self.policy = NOTHING if self.is_noop else policy.fields
            self.has_own_exit_rules = policy.has_own_exit_rules
            self.priority = commands.number("priority")
            self.audience = _audience(commands, program, process)
            self.most_at_once = commands.number("max_materialize")
            self._attributes = commands.own_attributes
            self.software = self._container = read_container(commands, program)
            self.passed_on = PassedOn(commands, program, variables)
        self._variables = variables
        self._refusals = commands.refusal_on_htcondor, commands.refusal_elsewhere
        self._differs_on_htcondor = commands.differs_on_htcondor
        self._backend = ""  # until the site is known
        self._delegation = Delegation()  # that of the latest command, which `directives` follows
        self._warned = reader.warned
        self._library = self.attach("starter.sh", LIBRARY)
        self.site = LOCAL if program.universe in ON_SUBMIT_HOST else None
        macros = commands.macros
        self.volatile = tuple(macros.referenced.intersection(VOLATILE) - macros.names)

    def _read_program(self, commands: Commands) -> Program:
        slot = {"Cpus": self.resources.cores, "Memory": self.resources.memory // MIB or None}
        commands.facts |= self._facts | slot
        return read_program(commands, self.process.context.folder)

    def check_files(self) -> None:
        if not self.is_noop:
            with placed(self.place):
                check_files(self.program, allow_crlf=self._allows_crlf)

    def fit_site(self, backend: str, options: Mapping[str, Any]) -> Mapping[str, Any] | None:
        self._backend = backend
        if backend != "htcondor":
            self.passed_on.warn_of_unused(self._warned)
            for name, amount in self.passed_on.shared.items():
                self.take_resource(name, amount)
            return None
        self.software = None  # the pool starts the container
        program, commands = self.program, None
        if self._differs_on_htcondor:
            program, commands = self._read_again(self.process, VOLATILE)
        self._delegation = delegation_of(program, commands.matches if commands else ())
        uploads = {url.removeprefix("file://") for url in self._delegation.uploads}
        self.traces = tuple(path for path in self.traces if path not in uploads)
        own, self.needs_allocation = self.passed_on.site_options(options), True
        return own if own or self._delegation != Delegation() else None

    def take_resource(self, limit: str, amount: int = 1) -> None:
        """Have the job take this amount of the named resource `limit`."""
        named = tuple(sorted((dict(self.resources.named) | {limit: amount}).items()))
        self.resources = msgspec.structs.replace(self.resources, named=named)

    def recipe(self, job: Job) -> tuple[str, dict[str, str]]:
        fields = msgspec.to_builtins(self.program) | {"noop_job": self.is_noop}
        for name in "executable", "arguments", *HANDLING:
            fields.pop(name, None)
        params = {name: json.dumps(value) for name, value in fields.items()}
        return str(self.program), params

    def conditions(self, job: Job) -> dict[str, str]:
        """The inherited variables that it names, and its image, even if the pool starts that."""
        image = self._container.described if self._container else {}
        return image | variable_conditions(named_variables(self.program))

    def reads_own_place(self) -> bool:
        return "_CONDOR_JOB_AD" in names_in_code(self.program)  # which has its ProcId

    def variables_for_scripts(self, inherited: Mapping[str, str]) -> Mapping[str, str]:
        return {}  # `conditions` has those that `getenv` gives

    def references(self, job: Job) -> References:
        return () if self.is_noop else self._references

    @cached_property
    def _references(self) -> References:
        """Only code counts: of its data, it declares what it needs."""
        program = self.program
        executable = os.path.abspath(program.executable) if program.is_own else program.executable
        if self._container and not program.is_own:
            executable = "command"  # the image has it, and so decides what it is
        named = [*program.arguments, *(os.path.abspath(path) for path, _ in program.inputs)]
        return words_references([executable, *named], code_only=True, folder=program.initialdir)

    def command(self, job: Job, setting: Setting) -> str:
        return "true" if self.is_noop else self._starter(setting).command

    def gist(self, job: Job, setting: Setting) -> str:
        return "" if self.volatile else str(self.program)

    def shell_set_up(self, job: Job, setting: Setting, enter: str) -> str:
        return f"exec {enter}" if self.is_noop else self._starter(setting, enter).command

    def environment(self, setting: Setting) -> dict[str, str]:
        if not (self.software and (getenv := self.program.getenv)):
            return {}
        names = inherited_names(_OF_THE_HOST if getenv is True else getenv)
        return {"JOBYARD_INHERITED": " ".join(names)}

    def extra_files(self, job: Job, setting: Setting) -> ExtraFiles | None:
        if self.program.streamed and self._backend != "htcondor" and "stream" not in self._warned:
            self._warned.add("stream")
            warn(self.place, "this site shares no files, so streams arrive when a job has ended")
        return None if self.is_noop else self._starter(setting).extra_files

    def directives(self, job: Job) -> tuple[tuple[str, ...], ...]:
        return () if self.is_noop else self._delegation.as_directives()

    def _starter(self, setting: Setting, enter: str = "") -> Starter:
        on_htcondor = self._backend == "htcondor"
        self._check_site()
        program, process, facts, commands = self.program, self.process, NOTHING, None
        if self.when_due:
            process, facts = self.when_due(setting.records)
        if is_rewritten := process is not self.process:
            self._check_rewritten(process)
        is_retry = bool(facts and facts["retry"]())
        if self.volatile or is_rewritten or is_retry or (on_htcondor and self._differs_on_htcondor):
            moment = {name: str(facts[name]()) for name in facts.keys() & {"retry", *self.volatile}}
            moment |= zip(_CLOCK, time.strftime("%s %Y %m %d").split(), strict=True)
            program, commands = self._read_again(process, VOLATILE | moment)
        ad = self._facts | {"NumJobStarts": setting.attempt - 1}
        delegation = None
        if on_htcondor and (setting.alone or self._delegation != Delegation()):
            delegation = delegation_of(program, commands.matches if commands else ())
            self._delegation = delegation
        else:
            ad = self._attributes | ad
        in_container = self._container is not None
        return Starter(
            program, setting, self._library, ad, delegation, in_container=in_container, enter=enter
        )

    def _check_site(self) -> None:
        """Raise what the site must refuse. Only a job that has to run is checked."""
        on_htcondor, elsewhere = self._refusals
        if refusal := on_htcondor if self._backend == "htcondor" else elsewhere:
            raise refusal.at(self.place)

    def _read_again(self, process: Process, moment: Mapping[str, str]) -> tuple[Program, Commands]:
        macros = process.macros(FileReader(), moment)
        commands = Commands(macros, for_htcondor=self._backend == "htcondor")
        return self._read_program(commands), commands

    def _check_rewritten(self, process: Process) -> None:
        """Refuse a file that has changed, since it was planned, in where or how the job runs."""
        new = ProcessRule(self.name, process, FileReader(), self._variables)
        new._backend = self._backend
        new._check_site()
        if new._planned() != self._planned():
            problem = "the file has changed in a way that decides where or how the job runs"
            raise JobyardError(problem, "Run the DAG again.", process.place)

    def _planned(self) -> object:
        """What was fixed when the job was planned, and so a rewritten file may not change."""
        program = self.program
        delegated = self._backend == "htcondor" and (
            self._differs_on_htcondor or delegation_of(program, ()) != Delegation()
        )
        counted = self.passed_on.commands if self._backend == "htcondor" else self.passed_on.shared
        return counted, self._container and self._container.container, program.saves, delegated


def _resources(commands: Commands) -> Resources:
    def amount(text: str, unit: int = 1) -> int:
        """Parse a request. An expression that depends on the machine or earlier use gives 0."""
        if size := _SIZE.fullmatch(text):
            prefix = size[2] and 1024 ** ("KMGT".index(size[2].upper()) + 1)
            return math.ceil(float(size[1]) * (prefix or (1 if size[3] else unit)))
        value = Expression(text, commands.attributes).value({"NumJobStarts": 0})
        if isinstance(value, str) and _SIZE.fullmatch(value):
            return amount(value, unit)
        if isinstance(value, str) or not 0 <= (value or 0) < 1e15:
            raise JobyardError(f"{text[:200]!r} is not an amount", "Give a number, such as 4.")
        return math.ceil((value or 0) * unit)

    limits = [commands.read(f"allowed_{kind}_duration", amount, 0) for kind in ("execute", "job")]
    return Resources(
        commands.read("request_cpus", amount, 1) or 1,
        commands.read("request_memory", lambda text: amount(text, MIB), 0),
        commands.read("request_gpus", amount, 0),
        min(filter(None, limits), default=None),
    )


def _audience(commands: Commands, program: Program, process: Process) -> Audience | None:
    log = commands.read("log", lambda path: normal_path(os.path.join(program.initialdir, path)), "")
    log = "" if log.startswith("/dev/") else log
    when = _MAIL.get(commands.choice("notification", _NOTIFICATIONS), "")
    address = commands.text("notify_user").strip('"')
    if when and "@" not in address:
        address = f"{address or getpass.getuser()}@localhost"
    number = process.cluster_id(), process.number
    notes = commands.text("submit_event_notes")
    return Audience(log, number, notes, address if when else "", when) if log or when else None


def rule_name(path: str) -> str:
    return re.sub(r"[^\w.-]+", "_", os.path.splitext(os.path.basename(path))[0])


def rules_of(
    name: str, description: Description, reader: FileReader, remove_when: str = ""
) -> list[ProcessRule]:
    """Make a rule for each process.

    A site's options go by a rule's name, so processes that pass on different commands get different
    names.
    """
    rules, variants = [], reader.variants.setdefault(name, {})
    for process in description.processes:
        rule = ProcessRule(name, process, reader, description.variables, remove_when=remove_when)
        if variant := variants.setdefault(rule.passed_on.key, len(variants)):
            rule.name = f"{name}~{variant + 1}"
        if rule.most_at_once and rule.most_at_once > 0:
            reader.limits[limit := f"jobs:{description.identity}"] = rule.most_at_once
            rule.take_resource(limit)
        rules.append(rule)
    return rules
