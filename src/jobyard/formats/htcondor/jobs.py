"""The job that a queued process becomes."""

from __future__ import annotations

import getpass
import json
import math
import os
import re
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, Final

import msgspec

from jobyard.formats.htcondor.classads import Expression, Value
from jobyard.formats.htcondor.commands import Commands
from jobyard.formats.htcondor.passed_on import PassedOn
from jobyard.formats.htcondor.policy import JobPolicy
from jobyard.formats.htcondor.program import ON_SUBMIT_HOST, Program, check_files, read_program
from jobyard.formats.htcondor.reading import Reader, placed
from jobyard.formats.htcondor.scripts import Records
from jobyard.formats.htcondor.starter import LIBRARY, Starter
from jobyard.formats.htcondor.submit_file import VOLATILE, Description, Process
from jobyard.model.cargo import Cargo
from jobyard.model.errors import JobyardError
from jobyard.model.event import Audience
from jobyard.model.files import normal_path
from jobyard.model.job import LOCAL, NOTHING, Job, Rule, Setting
from jobyard.model.resources import Resources
from jobyard.model.units import MIB

_SIZE: Final = re.compile(r"(\d{1,15}(?:\.\d{0,15})?|\.\d{1,15})\s*(?:([KMGT])i?)?(B?)", re.I)
_WORD: Final = 60  # the bytes that it takes to keep one
_CLOCK: Final = ("submit_time", "year", "month", "day")
_MAIL: Final = {"complete": "each", "always": "each", "error": "error"}
_NOTIFICATIONS: Final = ("never", "false", "start", *_MAIL)


class ProcessRule(Rule):
    """Each process has a rule of its own, since any command may differ between them."""

    uses_scratch = True
    # In a DAG: the process as its file now has it, and the values of VOLATILE that the DAG decides.
    when_due: Callable[[Records], tuple[Process, Mapping[str, Callable[[], object]]]] | None = None

    def __init__(
        self,
        name: str,
        process: Process,
        reader: Reader,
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
            policy = JobPolicy(commands, self._facts, program.success, remove_when)
            self.policy = NOTHING if self.is_noop else policy.fields
            self.ends_itself = policy.ends_itself
            self.priority = commands.number("priority")
            self.audience = _audience(commands, program, process)
            self.most_at_once = commands.number("max_materialize")
            self._attributes = commands.attributes
            self.passed_on = PassedOn(commands, program, variables)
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
        return self.passed_on.for_site(backend, options, self._warned)

    def count_among(self, limit: str) -> None:
        """`limit` is a named resource, of which the job takes one."""
        named = tuple(sorted((*self.resources.named, (limit, 1))))
        self.resources = msgspec.structs.replace(self.resources, named=named)

    def recipe(self, job: Job) -> tuple[str, dict[str, str]]:
        fields = msgspec.to_builtins(self.program) | {"noop_job": self.is_noop}
        del fields["executable"]
        fields.pop("arguments", None)
        return str(self.program), {name: json.dumps(value) for name, value in fields.items()}

    def command(self, job: Job, setting: Setting) -> str:
        return "true" if self.is_noop else self._starter(setting).command

    def gist(self, job: Job) -> str:
        return "" if self.volatile else str(self.program)

    def cargo(self, job: Job, setting: Setting) -> Cargo | None:
        return None if self.is_noop else self._starter(setting).cargo

    def _starter(self, setting: Setting) -> Starter:
        program, process, facts = self.program, self.process, NOTHING
        if self.when_due:
            process, facts = self.when_due(setting.records)
        if self.volatile or process is not self.process or (facts and facts["retry"]()):
            moment = {name: str(facts[name]()) for name in facts.keys() & {"retry", *self.volatile}}
            moment |= zip(_CLOCK, time.strftime("%s %Y %m %d").split(), strict=True)
            program = self._read_program(Commands(process.macros(Reader(), VOLATILE | moment)))
        ad = self._attributes | self._facts | {"NumJobStarts": setting.attempt - 1}
        return Starter(program, setting, self._library, [f"{key} = {ad[key]}" for key in ad])


def _resources(commands: Commands) -> Resources:
    def amount(text: str, unit: int = 1) -> int:
        """An expression that goes by the machine, or by earlier use, states nothing here."""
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
    name: str, description: Description, reader: Reader, remove_when: str = ""
) -> list[ProcessRule]:
    """A site's options go by a rule's name, so processes that pass on others get other names."""
    rules, variants = [], reader.variants.setdefault(name, {})
    for process in description.processes:
        rule = ProcessRule(name, process, reader, description.variables, remove_when=remove_when)
        if variant := variants.setdefault(tuple(rule.passed_on.commands.items()), len(variants)):
            rule.name = f"{name}~{variant + 1}"
        if rule.most_at_once and rule.most_at_once > 0:
            reader.limits[limit := f"jobs:{description.identity}"] = rule.most_at_once
            rule.count_among(limit)
        rules.append(rule)
    return rules
