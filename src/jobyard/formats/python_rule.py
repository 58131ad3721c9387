"""A rule, or an explicit job, of a Python workflow."""

from __future__ import annotations

import dataclasses
import linecache
import os
import pickle
import sys
from collections.abc import Callable, Container, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, Final

from msgspec import structs

from jobyard.config import policy, resources
from jobyard.formats import randomness, rule_settings
from jobyard.formats.deciding import Consultation, NotYetKnown
from jobyard.formats.describe import (
    describe,
    describe_fully,
    describe_function,
    details_of,
    draws_numbers,
    outside_values,
)
from jobyard.formats.function_imports import function_references
from jobyard.formats.module_state import Slot, attribute, changed_slots
from jobyard.formats.ordering import has_arbitrary_order, key_order
from jobyard.formats.own_modules import carried
from jobyard.formats.path_list import PathList
from jobyard.formats.paths import as_text
from jobyard.formats.template import Details, Template, compile_command
from jobyard.formats.user_code import blame
from jobyard.formats.variables import conditions_of_code, conditions_of_function
from jobyard.model.context import JobContext, Paths, ResourceContext, Values
from jobyard.model.errors import JobyardError, abridge
from jobyard.model.fingerprint import ORDER_OF, UNDECIDED
from jobyard.model.job import NO_CONDITIONS, NOTHING, Call, Job, Rule, Setting
from jobyard.model.pattern import Pattern, escape_braces, fixed_folder
from jobyard.model.references import References
from jobyard.model.resources import Resources
from jobyard.model.units import MIB, parse_size
from jobyard.plan.references.per_job import value_references
from jobyard.plan.references.shell import shell_references
from jobyard.system.text import check_name, plain

if TYPE_CHECKING:
    from jobyard.model.buffer import BufferRequest

_ANY_SETTING: Final = Setting(Resources())
_NO_DETAILS: Final = Details(NOTHING, NOTHING, NOTHING, {})


class PythonRule(Rule):
    function: Callable[[JobContext], object] | None = None
    _shell: Template | str | None = None
    _params: Any = NOTHING
    _params_vary = False
    _record = ""
    _logs: tuple[str, ...] = ()
    _sizes: Mapping[Any, Any] = NOTHING
    _software: Mapping[str, object] = NOTHING
    _modules: Mapping[str, bytes] = NOTHING
    _functions: dict[tuple[frozenset[str], bytes], bytes]
    _assignments: dict[tuple[Slot, ...], bytes]
    _variables = NO_CONDITIONS
    _seeds: Mapping[str, object] = NOTHING
    _seed_conditions = NO_CONDITIONS
    _details = _NO_DETAILS
    _varying_inputs: PathList | None = None

    def __init__(self, name: str, place: str, settings: dict[str, Any], *, explicit: bool) -> None:
        super().__init__(name, place)
        rule_settings.check_keywords(settings)
        inputs = PathList(settings.pop("input", None))
        outputs = PathList(settings.pop("output", None))
        self._read_outputs(outputs, settings.pop("constraints", None), explicit)
        self._read_inputs(inputs)
        self._read_params(settings.pop("params", None), inputs, outputs)
        if (shell := settings.pop("shell", None)) is not None:
            if not isinstance(shell, str):
                remedy = "Give one string. For a function, use the rule as @wf.rule(...)."
                raise JobyardError("shell must be text", remedy)
            self._variables = conditions_of_code(shell)
            params = () if callable(self._params) else tuple(self._params)
            self._shell = compile_command(check_name(shell), self.wildcards, params)
            if type(self._shell) is Template:
                self.uses_scratch = "scratch" in self._shell.heads
                self.uses_checkpoint = "checkpoint" in self._shell.heads
        if settings:
            self._read_options(settings)
        if type(self._shell) is Template:
            if "log" in self._shell.heads and not self._logs:
                raise JobyardError("{log} has no value", 'Add log="PATH".')
            for name in self._shell.buffers.difference(self.buffer.names if self.buffer else ()):
                problem = f"{{buffer.{name}}} is not a buffer of this rule"
                raise JobyardError(problem, f'Add buffers="{name}".')

    def set_function(self, function: Callable[[JobContext], object]) -> None:
        if self._shell is not None:
            raise JobyardError(f"'{self.name}' has a shell command and a function", "Keep one.")
        rule_settings.check_function(function)
        self.function = function
        self.uses_scratch = True

    def prepare(self, modules: Callable[[], Mapping[str, bytes]]) -> None:
        """Get the rule ready, before each run.

        What the function uses may have changed since the last.
        """
        vars(self).pop("_planning_code", None)
        if self._software:
            from jobyard.formats.software_settings import read_software

            try:
                self.software = read_software(**self._software)
            except JobyardError as error:
                raise error.at(self.place) from None
        if self.function:
            vars(self).pop("_function_recipe", None)
            vars(self).pop("_references", None)
            vars(self).pop("_first_imports", None)
            vars(self).pop("_function_conditions", None)
            vars(self).pop("_changed_slots", None)
            self._modules, self._functions, self._assignments = modules(), {}, {}
            self._seeds = randomness.seeded_states()
            counted = self._seeds if self._seeds and draws_numbers(self.function, set()) else {}
            self._seed_conditions = {
                f"the seed of {module.removesuffix('.mtrand')}": describe(state)
                for module, state in counted.items()
            }
        elif self._outputs and self._shell is None:
            raise JobyardError(
                f"'{self.name}' has outputs, but nothing to make them",
                'Give it shell="...", or put @ before it to decorate a function.',
                self.place,
            )

    def job(self, wildcards: tuple[str, ...] = (), ready: Container[str] = ()) -> Job:
        if wildcards:
            named = wildcards
            if len(wildcards) > 1:  # so that no two jobs have one id
                named = tuple([value.replace(",", "\\,") for value in wildcards])
            job = Job(
                self._id.format(*named),
                self,
                tuple([path.format(*wildcards) for path in self._inputs]),
                tuple([path.format(*wildcards) for path in self._outputs]),
                wildcards,
                self._details,
            )
        else:
            job = Job(self.name, self, self._inputs, self._outputs, (), self._details)
        if self._varying_inputs or self._params_vary:
            self._evaluate(job, ready)
        return job

    def outputs_for(self, combinations: Sequence[tuple[str, ...]]) -> Paths:
        """List the outputs of these jobs, for `outputs_of`.

        The outputs of one job keep their names.
        """
        paths = tuple(
            path.format(*values) if values else path
            for values in combinations
            for path in self._outputs
        )
        Consultation.ask_for(paths)
        return Paths.of(paths, self._details.outputs if len(combinations) == 1 else NOTHING)

    def unfold(self, job: Job) -> Sequence[Job]:
        return [self.job(job.wildcards, set(job.inputs))]

    def memo(self, unfolded: Job) -> bytes:
        details = unfolded.details
        facts = unfolded.inputs, dict(details.inputs), dict(details.params), unfolded.provisional
        try:
            return self._serialise((self._planning_code[-1], *facts), "parameters")
        except JobyardError:
            return b""

    def recall(self, job: Job, memo: bytes) -> Sequence[Job]:
        try:
            code, inputs, names, params, provisional = pickle.loads(memo)
        except Exception:  # a parameter's class may have gone
            return ()
        if code not in self._planning_code:
            return ()
        details = Details(names, job.details.outputs, params, _described(params))
        return [structs.replace(job, inputs=inputs, details=details, provisional=provisional)]

    def recipe(self, job: Job) -> tuple[str, dict[str, str]]:
        shell = self._shell
        if isinstance(shell, Template):
            try:
                return shell.recipe(job, _ANY_SETTING), job.details.described
            except JobyardError as error:
                raise error.at(self.place) from None
        if self.function is None:
            return shell or "", job.details.described
        code, uses = self._function_recipe
        # A function sees the order and the names of its paths, as a command's text would show.
        layout = describe([job.inputs, job.outputs, job.details.inputs, job.details.outputs])
        return f"{code} {layout}", job.details.described | uses

    def conditions(self, job: Job) -> dict[str, str]:
        if self.function:
            self._assignments_for(job)  # so that a refusal comes before anything starts
            if not self._params_vary:
                return self._function_conditions
            return self._function_conditions | self._conditions_of(job.details.params)
        if self._params is NOTHING or type(self._shell) is not Template or not self._shell.has_raw:
            return self._variables
        return conditions_of_code(self.recipe(job)[0])

    def references(self, job: Job) -> References:
        shell = self._shell
        if isinstance(shell, Template):
            return shell.references(job, _ANY_SETTING)
        if self.function and job.details.params:
            return *self._references, *value_references(job.details.params.values())
        return self._references

    def command(self, job: Job, setting: Setting) -> str:
        shell = self._shell
        if isinstance(shell, Template):
            try:
                return shell.render(job, setting)
            except JobyardError as error:
                raise error.at(self.place) from None
        if self.function is None:
            return shell or ":"
        return f"{getattr(self.function, '__name__', 'function')}(job)  # {self.place}"

    def call(self, job: Job, setting: Setting) -> Call | None:
        if self.function is None:
            return None
        context = JobContext(
            job.id,
            Paths.of(job.inputs, job.details.inputs),
            Paths.of(job.outputs, job.details.outputs),
            self._values(job),
            Values(job.details.params),
            setting.resources.cores,
            setting.resources.memory // MIB,
            setting.attempt,
            Path(setting.checkpoint) if setting.checkpoint else None,
            Path(setting.scratch),
            Values({name: Path(path) for name, path in setting.buffers}),
            Paths.of(self.logs(job), self.log_names),
        )
        from jobyard.formats.pickling import LARGE_VALUE, split_off_large

        function, files = self._function_bytes(job, setting.watched), dict[str, bytes]()
        if len(argument := self._serialise(context, "parameters")) > LARGE_VALUE:
            params, files = split_off_large(job.details.params)
            argument = self._serialise(dataclasses.replace(context, params=params), "parameters")
        return Call(function, argument, imports=self._first_imports, files=files)

    def resources_for(self, job: Job, input_size: int, attempt: int) -> Resources:
        if not self.resources_vary:
            return self.resources
        context = ResourceContext(self._values(job), input_size, attempt)
        try:
            values = {
                name: value(context) if callable(value) else value
                for name, value in self._resource_values.items()
            }
            if isinstance(values.get("memory"), int | float):  # small for a small input
                values["memory"] = f"{max(values['memory'], 0):.0f}B"
            return resources.read_resources(values)
        except Exception as error:
            raise blame(error, self.place, f"computing the resources of {job.id}") from error

    def replace_resources(self, values: Mapping[str, float]) -> None:
        super().replace_resources(values)
        if self.resources_vary:
            self._resource_values.update(values)

    def declared_size(self, job: Job, output: int, input_size: Callable[[], int]) -> int | None:
        size: int | Callable[[ResourceContext], object] | None = self._sizes.get(output)
        if not callable(size):
            return size
        try:
            return parse_size(size(ResourceContext(self._values(job), input_size(), 1)))
        except Exception as error:
            raise blame(
                error, self.place, f"computing the size of {job.outputs[output]}"
            ) from error

    def buffer_for(self, job: Job, input_size: int) -> BufferRequest | None:
        try:
            context = ResourceContext(self._values(job), input_size, 1)
            return self._buffer.for_job(job.wildcards, context)
        except Exception as error:
            raise blame(error, self.place, f"computing the scratch of {job.id}") from error

    def logs(self, job: Job) -> tuple[str, ...]:
        if not self._logs:
            return ()
        return tuple(path.format(*job.wildcards) if job.wildcards else path for path in self._logs)

    def group_of(self, job: Job) -> str:
        return self.group.format(*job.wildcards)

    def record_path(self, job: Job) -> str | None:
        return self._record.format(*job.wildcards) if self._record else None

    def _read_outputs(self, outputs: PathList, constraints: object, explicit: bool) -> None:
        self.wildcards = rule_settings.wildcards_of(outputs, explicit=explicit)
        if self.wildcards or constraints:
            self.matchers = rule_settings.matchers_of(outputs, self.wildcards, constraints)
            self.output_folders = tuple(fixed_folder(one.literals[0]) for one in outputs.patterns)
            fields = ",".join(f"{name}={{}}" for name in self.wildcards)
            self._id = f"{escape_braces(self.name)}[{fields}]"
        if any(outputs.marks):
            self.marks, self._sizes = tuple(outputs.marks), outputs.sizes or NOTHING
        self._outputs = outputs.formats(self.wildcards)

    def _read_inputs(self, inputs: PathList) -> None:
        if any(inputs.marks):
            raise JobyardError(
                "temp(), pipe(), directory() and protected() mark outputs, not inputs",
                "Mark the output of the rule that makes the file.",
            )
        self._inputs = inputs.formats(self.wildcards)
        if inputs.has_functions:
            self._inputs, self._varying_inputs, self.inputs_vary = (), inputs, True

    def _read_params(self, params: object, inputs: PathList, outputs: PathList) -> None:
        if params is not None:
            self._params = (
                params if callable(params) else rule_settings.read_params(params, self.wildcards)
            )
            self._params_vary = callable(params) or any(map(callable, self._params.values()))
        fixed = NOTHING if self._params_vary else self._params
        if fixed or inputs.names or outputs.names:
            self._details = Details(inputs.names, outputs.names, fixed, _described(fixed))

    def _read_options(self, settings: dict[str, Any]) -> None:
        self._software = {k: settings.pop(k) for k in rule_settings.SOFTWARE if k in settings}
        self.after = rule_settings.read_after(settings.pop("after", None))
        if not isinstance(cache := settings.pop("cache", None) or False, bool):
            remedy = "Write cache=True, and give the place with --cache or in jobyard.toml."
            raise JobyardError(f"cache cannot be {cache!r}", remedy)
        self.cache = cache
        self.decides = bool(settings.pop("decides", False))
        if self.decides and not self._outputs:
            raise JobyardError("a rule that decides later jobs needs an output", "Give it one.")
        if (group := settings.pop("group", None)) is not None:
            if not isinstance(group, str) or not group:
                raise JobyardError(f"the group {group!r} is not a name", 'Write it like "a-{s}".')
            self.group = Pattern(group).format_string(self.wildcards)
        self.priority = rule_settings.read_priority(settings.pop("priority", None))
        self.site = rule_settings.read_site(settings.pop("site", None), settings.pop("local", None))
        if (log := settings.pop("log", None)) is not None:
            logs = rule_settings.read_logs(log, self.wildcards)
            self._logs, self.log_names = logs.formats(self.wildcards), logs.names
            self.has_logs = True
        if (record := settings.pop("record", None)) is not None:
            self._record = Pattern(as_text(record)).format_string(self.wildcards)
        given = {key: settings.pop(key) for key in rule_settings.BUFFER_KEYWORDS & settings.keys()}
        if any(value is not None for value in given.values()):
            from jobyard.formats.buffer_settings import BufferSettings

            self._buffer = BufferSettings(given, self.wildcards)
            self.buffer = self._buffer.request
        values = rule_settings.take_resources(settings)
        fixed = {name: value for name, value in values.items() if not callable(value)}
        self.resources = resources.read_resources(fixed)
        if len(fixed) < len(values):
            self.resources_vary, self._resource_values = True, values
        if settings:
            self.policy = policy.read_policy(settings)

    def _evaluate(self, job: Job, ready: Container[str]) -> None:
        """Call the workflow's functions of the wildcards."""
        wildcards, shared = self._values(job), self._details
        details = job.details = Details(
            shared.inputs, shared.outputs, shared.params, shared.described
        )
        inputs = self._varying_inputs
        try:
            with Consultation(ready) as consultation:
                try:
                    if inputs:
                        job.inputs, details.inputs = inputs.evaluate(wildcards)
                    if self._params_vary:
                        details.params = self._params_for(wildcards)
                        details.described = _described(details.params)
                except NotYetKnown:
                    known = inputs.known_so_far(wildcards) if inputs else job.inputs
                    job.inputs = tuple(dict.fromkeys((*known, *consultation.asked)))
                    job.provisional = True
        except Exception as error:
            raise blame(error, self.place, f"planning {job.id}") from error

    def _params_for(self, wildcards: Values) -> dict[str, Any]:
        if callable(self._params):
            return rule_settings.read_params(self._params(wildcards))
        return {
            name: value(wildcards) if callable(value) else value
            for name, value in self._params.items()
        }

    @cached_property
    def _planning_code(self) -> tuple[str, str]:
        """All that goes into a job's inputs and parameters: as older memos have it, and fully."""
        items = self._varying_inputs.outline() if self._varying_inputs else self._inputs
        params = self._params if callable(self._params) else dict(self._params)
        return describe([items, params]), describe_fully([items, params])

    def _values(self, job: Job) -> Values:
        return Values(zip(self.wildcards, job.wildcards, strict=True))

    @cached_property
    def _references(self) -> References:
        if self.function is None:
            return shell_references(str(self._shell or ""))
        params = () if callable(self._params) else dict(self._params).values()
        return function_references(self.function, params, is_described=True)

    @cached_property
    def _first_imports(self) -> tuple[str, ...]:
        from jobyard.formats.first_imports import first_imports

        return first_imports(self.function, self._modules)

    @cached_property
    def _function_recipe(self) -> tuple[str, dict[str, str]]:
        return describe_function(self.function)

    @cached_property
    def _function_conditions(self) -> dict[str, str]:
        """The conditions that all jobs of the function share."""
        function, params = self.function, NOTHING if self._params_vary else self._params
        uses: dict[str, object] = {"its code": function}
        if isinstance(function, FunctionType):
            uses = {
                f"'{name}' of the function": value
                for name, value in outside_values(function)
                if not isinstance(value, ModuleType) or value.__name__ != name
            }
        assigned = {
            f"'{owner.__name__}.{name}' of the function": describe_fully(attribute(owner, name))
            for owner, name in self._changed_slots
        }
        found = self._seed_conditions | conditions_of_function(function, params)
        return found | self._conditions_of({**uses, **params}) | assigned

    def _conditions_of(self, values: Mapping[str, object]) -> dict[str, str]:
        """The conditions for all that `describe` ignores in these values."""
        details = details_of(values)
        return details | self._orders({name: values[name] for name in details})

    @cached_property
    def _changed_slots(self) -> tuple[Slot, ...]:
        """What the workflow has changed in the user's modules, of all that the function uses."""
        params = None if self._params_vary else self._params
        return tuple(changed_slots([self.function, params]))

    def _assignments_for(self, job: Job) -> bytes:
        """Serialise the call that repeats those changes in a job."""
        slots = self._changed_slots
        if self._params_vary:
            slots += tuple(changed_slots(job.details.params))
        if slots and slots not in self._assignments:
            from jobyard.formats.pickling import dumps

            values = [attribute(*slot) for slot in slots]
            try:
                call: object = partial(list, map(setattr, *zip(*slots, strict=True), values))
                self._assignments[slots] = dumps(call)
            except Exception as error:
                names = abridge(f"{owner.__name__}.{name}" for owner, name in slots)
                raise JobyardError(
                    f"the workflow has changed {names}, which '{self.name}' uses, and that cannot "
                    f"be sent to a worker: {error}",
                    "Open files, locks and connections inside the function, not outside it.",
                    self.place,
                ) from error
        return self._assignments.get(slots, b"")

    def _orders(self, values: Mapping[str, object]) -> dict[str, str]:
        """The conditions for the order of the dicts in these values, which `describe` ignores."""
        orders = {ORDER_OF + name: key_order(value) for name, value in values.items()}
        return {
            name: UNDECIDED if self._has_arbitrary_order else order
            for name, order in orders.items()
            if order
        }

    @cached_property
    def _has_arbitrary_order(self) -> bool:
        workflow = os.path.abspath(self.place.rpartition(":")[0])
        return has_arbitrary_order("".join(linecache.getlines(workflow)))

    def _function_bytes(self, job: Job, watched: frozenset[str]) -> bytes:
        if (key := (watched, self._assignments_for(job))) not in self._functions:
            self._functions[key] = self._serialise_function(watched) + key[1]
        return self._functions[key]

    def _serialise_function(self, watched: frozenset[str]) -> bytes:
        here = os.getcwd()  # where nodes work in a copy of it, its modules are at a relative path
        inside = [os.path.relpath(one) for one in sys.path if f"{one}/".startswith(f"{here}/")]
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        seeding = [randomness.restoring(*seed) for seed in self._seeds.items()]
        modules = carried(self._modules, watched)
        parts = [*sys.path, *inside], version, modules, self.function, *seeding  # see `worker.call`
        return b"".join(self._serialise(part, "function") for part in parts)

    def _serialise(self, value: object, noun: str) -> bytes:
        from jobyard.formats.pickling import dumps

        try:
            return dumps(value)
        except Exception as error:
            raise JobyardError(
                f"the {noun} of '{self.name}' cannot be sent to a worker: {error}",
                "Open files, locks and connections inside the function, not outside it.",
                self.place,
            ) from error


def _described(params: Mapping[str, Any]) -> dict[str, str]:
    return {plain(name): describe(value) for name, value in params.items()}
