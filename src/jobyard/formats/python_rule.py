"""A rule, or an explicit job, of a Python workflow."""

from __future__ import annotations

import pickle
import re
import sys
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Final

from jobyard.formats import policy_settings, resource_settings
from jobyard.formats.describe import describe, describe_function
from jobyard.formats.path_list import PathList
from jobyard.formats.paths import as_text, flatten
from jobyard.formats.template import Details, Template, compile_command
from jobyard.formats.text import check_name
from jobyard.formats.user_code import blame
from jobyard.model.context import JobContext, Paths, ResourceContext, Values
from jobyard.model.errors import JobyardError, suggest
from jobyard.model.job import LOCAL, NOTHING, Call, Job, Rule, Setting
from jobyard.model.pattern import Pattern, escape_braces
from jobyard.model.resources import Resources
from jobyard.model.units import MIB

KEYWORDS: Final = frozenset(
    {"input", "output", "shell", "params", "constraints", "after", "priority", "resources"}
    | {"record", "site", "local", *resource_settings.READERS, *policy_settings.READERS}
)
_ELSEWHERE: Final = {
    "threads": "cores",
    "cpus": "cores",
    "mem": "memory",
    "mem_mb": "memory",
    "runtime": "time",
    "walltime": "time",
    "command": "shell",
    "cmd": "shell",
    "wildcard_constraints": "constraints",
}
_ANY_SETTING: Final = Setting(Resources())
_NO_DETAILS: Final = Details(NOTHING, NOTHING, NOTHING, {})


class PythonRule(Rule):
    function: Callable[[JobContext], object] | None = None
    _shell: Template | str | None = None
    _params: Any = NOTHING
    _params_vary = False
    _record = ""
    _details = _NO_DETAILS
    _varying_inputs: PathList | None = None

    def __init__(self, name: str, place: str, settings: dict[str, Any], *, explicit: bool) -> None:
        super().__init__(name, place)
        for keyword in settings.keys() - KEYWORDS:
            remedy = suggest(_ELSEWHERE.get(keyword, keyword), sorted(KEYWORDS))
            raise JobyardError(f"'{keyword}' is not a keyword of a rule", remedy)
        inputs, outputs = (
            PathList(settings.pop("input", None)),
            PathList(settings.pop("output", None)),
        )
        self._read_outputs(outputs, settings.pop("constraints", None), explicit)
        self._read_inputs(inputs)
        self._read_params(settings.pop("params", None), inputs, outputs)
        if (shell := settings.pop("shell", None)) is not None:
            if not isinstance(shell, str):
                raise JobyardError(
                    "shell must be text", "For a function, use the rule as @wf.rule."
                )
            self._shell = compile_command(check_name(shell), self.wildcards)
            if type(self._shell) is Template:
                self.uses_scratch = "scratch" in self._shell.heads
                self.uses_checkpoint = "checkpoint" in self._shell.heads
        if settings:
            self._read_options(settings)

    def set_function(self, function: Callable[[JobContext], object]) -> None:
        if self._shell is not None:
            raise JobyardError(f"'{self.name}' has a shell command and a function", "Keep one.")
        self.function = function
        self.uses_scratch = True

    def check_body(self) -> None:
        if self._outputs and self._shell is None and self.function is None:
            raise JobyardError(
                f"'{self.name}' has outputs, but nothing to make them",
                'Give it shell="...", or put @ before it to decorate a function.',
                self.place,
            )

    def job(self, wildcards: tuple[str, ...] = ()) -> Job:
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
            self._evaluate(job)
        return job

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
        )
        return Call(self._function_bytes, self._serialise(context, "parameters"))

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
            return resource_settings.read_resources(values)
        except Exception as error:
            raise blame(error, self.place, f"computing the resources of {job.id}") from error

    def record_path(self, job: Job) -> str | None:
        return self._record.format(*job.wildcards) if self._record else None

    def _read_outputs(self, outputs: PathList, constraints: object, explicit: bool) -> None:
        if outputs.has_functions:
            raise JobyardError("an output cannot be a function", "Give a path or a pattern.")
        if len(outputs.items) > 1:
            texts = [getattr(item, "text", item) for item in outputs.items]
            if len(set(texts)) < len(texts):
                raise JobyardError("an output is listed twice", "List each once.")
        for path in outputs.items:
            if type(path) is str and (path in (".", "/") or path.rpartition("/")[2] == ".."):
                raise JobyardError(f"'{path}' cannot be an output", "Name something inside it.")
        if any(outputs.marks):
            self.marks = tuple(outputs.marks)
        if patterns := outputs.patterns:
            if explicit:
                raise JobyardError(
                    f"the output '{patterns[0].text}' of an explicit job has a wildcard",
                    "Use wf.rule, or double the braces.",
                )
            self._read_wildcards(outputs, constraints)
        elif constraints:
            raise JobyardError("there are constraints, but no wildcards", "Remove them.")
        self._outputs = self._formats(outputs)

    def _read_wildcards(self, outputs: PathList, constraints: object) -> None:
        patterns = outputs.patterns
        self.wildcards = patterns[0].names
        for item in outputs.items:
            if set(getattr(item, "names", ())) != set(self.wildcards):
                raise JobyardError(
                    f"the outputs '{patterns[0].text}' and '{getattr(item, 'text', item)}' "
                    "have different wildcards, so several jobs would write one file",
                    "Use the same wildcards in every output.",
                )
        if not isinstance(constraints, Mapping | None):
            raise JobyardError("constraints must be a dict", r'Write it like {"lane": r"\d+"}.')
        allowed = {
            name: getattr(rx, "pattern", str(rx)) for name, rx in (constraints or {}).items()
        }
        for name in allowed.keys() - set(self.wildcards):
            raise JobyardError(f"'{name}' is not a wildcard", suggest(name, self.wildcards))
        for pattern in patterns:
            allowed |= pattern.constraints
        self.matchers = tuple(pattern.regex(allowed) for pattern in patterns)
        fields = ",".join(f"{name}={{}}" for name in self.wildcards)
        self._id = f"{escape_braces(self.name)}[{fields}]"

    def _read_inputs(self, inputs: PathList) -> None:
        if any(inputs.marks):
            raise JobyardError(
                "temp(), directory() and protected() mark outputs, not inputs",
                "Mark the output of the rule that makes the file.",
            )
        self._inputs = self._formats(inputs)
        if inputs.has_functions:
            self._inputs, self._varying_inputs, self.inputs_vary = (), inputs, True

    def _formats(self, paths: PathList) -> tuple[str, ...]:
        """Format strings where there are wildcards, and plain paths where there are none."""
        literal = escape_braces if self.wildcards else str
        return tuple(
            item.format_string(self.wildcards) if type(item) is Pattern else literal(item)
            for item in paths.items
            if not callable(item)
        )

    def _read_params(self, params: object, inputs: PathList, outputs: PathList) -> None:
        if params is not None:
            self._params = params if callable(params) else _checked_params(params)
            self._params_vary = callable(params) or any(map(callable, self._params.values()))
        fixed = NOTHING if self._params_vary else self._params
        if fixed or inputs.names or outputs.names:
            self._details = Details(inputs.names, outputs.names, fixed, _described(fixed))

    def _read_options(self, settings: dict[str, Any]) -> None:
        if (after := settings.pop("after", None)) is not None:
            self.after = tuple(flatten(after))
            if not all(isinstance(name, str) for name in self.after):
                raise JobyardError("after takes names", 'Write it like after=["total"].')
        self.priority = settings.pop("priority", None)
        if not isinstance(self.priority, int | None):
            raise JobyardError(f"the priority {self.priority!r} is not a whole number", "Give one.")
        self.site = settings.pop("site", None)
        if not isinstance(self.site, str | None):
            raise JobyardError(f"the site {self.site!r} is not a name", 'Write it like site="gpu".')
        if settings.pop("local", False):
            if self.site:
                raise JobyardError("a rule cannot be local and have a site", "Keep one.")
            self.site = LOCAL
        if (record := settings.pop("record", None)) is not None:
            self._record = Pattern(as_text(record)).format_string(self.wildcards)
        named = settings.pop("resources", None) or {}
        if not isinstance(named, Mapping) or not all(
            re.fullmatch(r"[\w.-]+", str(n)) for n in named
        ):
            raise JobyardError("resources must map names to amounts", 'Write it like {"db": 1}.')
        values = {
            name: settings.pop(name) for name in resource_settings.READERS if name in settings
        }
        values |= named
        fixed = {name: value for name, value in values.items() if not callable(value)}
        self.resources = resource_settings.read_resources(fixed)
        if len(fixed) < len(values):
            self.resources_vary, self._resource_values = True, values
        if settings:
            self.policy = policy_settings.read_policy(settings)

    def _evaluate(self, job: Job) -> None:
        """Call the workflow's functions of the wildcards."""
        wildcards, shared = self._values(job), self._details
        details = job.details = Details(
            shared.inputs, shared.outputs, shared.params, shared.described
        )
        try:
            if self._varying_inputs:
                job.inputs, details.inputs = self._varying_inputs.evaluate(wildcards)
            if callable(self._params):
                details.params = _checked_params(self._params(wildcards))
            elif self._params_vary:
                details.params = {
                    name: value(wildcards) if callable(value) else value
                    for name, value in self._params.items()
                }
            if self._params_vary:
                details.described = _described(details.params)
        except Exception as error:
            raise blame(error, self.place, f"planning {job.id}") from error

    def _values(self, job: Job) -> Values:
        return Values(zip(self.wildcards, job.wildcards, strict=True))

    @cached_property
    def _function_recipe(self) -> tuple[str, dict[str, str]]:
        return describe_function(self.function)

    @cached_property
    def _function_bytes(self) -> bytes:
        return pickle.dumps(sys.path) + self._serialise(self.function, "function")

    def _serialise(self, value: object, noun: str) -> bytes:
        import cloudpickle

        try:
            return bytes(cloudpickle.dumps(value))
        except Exception as error:
            raise JobyardError(
                f"the {noun} of '{self.name}' cannot be sent to a worker: {error}",
                "Open files, locks and connections inside the function, not outside it.",
                self.place,
            ) from error


def _checked_params(params: object) -> Mapping[str, Any]:
    if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
        raise JobyardError("params must map names to values", 'Write it like {"depth": 10}.')
    return dict(params)


def _described(params: Mapping[str, Any]) -> dict[str, str]:
    return {name: describe(value) for name, value in params.items()}
