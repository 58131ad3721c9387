"""Collects the rules of a Python workflow. `jobyard.Workflow` adds the means to run it."""

from __future__ import annotations

import linecache
import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from itertools import product
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, ClassVar, TypeVar

from jobyard.config.lists import flatten
from jobyard.config.policy import read_policy
from jobyard.formats.config import Config
from jobyard.formats.describe import describe_fully, outside_values
from jobyard.formats.module_state import note_imports
from jobyard.formats.own_modules import imported_modules
from jobyard.formats.path_list import PathList
from jobyard.formats.paths import PathLike
from jobyard.formats.python_rule import PythonRule
from jobyard.formats.randomness import note_seeding
from jobyard.formats.user_code import caller
from jobyard.model.context import Paths
from jobyard.model.errors import JobyardError, suggest
from jobyard.model.job import Blueprint, Hook
from jobyard.system.text import check_name, plain

F = TypeVar("F", bound=Callable[..., object])
H = TypeVar("H", bound=Hook)

note_seeding()  # on import, as a script makes its generators before it makes its workflow
note_imports()


class Loading:
    """What passes between the loader and the file that it is executing."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.workflows: list[Builder] = []


class Handover(BaseException):
    """Stops a file that is being loaded at its call of `Workflow.run`."""

    def __init__(self, workflow: Builder) -> None:
        self.workflow = workflow


class Builder:
    _loading: ClassVar[Loading | None] = None

    def __init__(self, config: Mapping[str, Any] | None = None, **policy: Any) -> None:
        """Start a workflow.

        `config` holds defaults for `--config` and `--set`; `policy`, defaults for rules.
        """
        self._place = caller()
        self._rules: dict[str, PythonRule] = {}
        self._explicit: set[str] = set()
        self._targets: list[tuple[list[str], str]] = []
        self._functions: dict[CodeType, tuple[FunctionType, dict[str, object]]] = {}
        self._hooks: dict[str, list[Hook]] = {}
        try:
            self._policy = read_policy(policy)
        except JobyardError as error:
            raise error.at(self._place) from None
        self._defaults = config or {}
        self.config = Config()
        self.config.merge(self._defaults)
        if self._loading:
            self.config.merge(self._loading.config)
            self._loading.workflows.append(self)

    def rule(self, name: str, **settings: Any) -> Callable[[F], F]:
        """Say how to make files. The result can decorate a function, which is then the body."""
        return self._add(name, caller(), settings, explicit=False)

    def job(self, name: str, **settings: Any) -> Callable[[F], F]:
        """Add one job, which is always among the default targets. Takes what `rule` takes."""
        return self._add(name, caller(), settings, explicit=True)

    def target(self, *paths: PathLike | Iterable[PathLike]) -> None:
        """Name files to make when the command line names none."""
        place = caller()
        try:
            given = flatten(paths)
            for path in given:
                if type(path) is str and "{" in path and (found := re.search(r"\{\w+\}", path)):
                    raise JobyardError(
                        f"the target '{path}' has the wildcard {found[0]}",
                        "Fill it in with expand(), or give a Path if the braces are in the name.",
                    )
            self._targets.append((PathList(given, literal=True).items, place))
        except JobyardError as error:
            raise error.at(place) from None

    def outputs_of(self, rule: str, /, **wildcards: object) -> Paths:
        """The outputs of a rule with `decides=True`, for an input or params function to look at.

        The function is stopped here, and called again once they are made. A list of values stands
        for a job each.
        """
        if (found := self._rules.get(rule)) is None:
            raise JobyardError(f"there is no rule named {rule!r}", suggest(str(rule), self._rules))
        if not found.decides:
            raise JobyardError(
                f"'{rule}' is not marked as deciding later jobs",
                f"Give it decides=True, at {found.place}.",
            )
        if missing := [name for name in found.wildcards if name not in wildcards]:
            raise JobyardError(
                f"outputs_of() was given no value for {{{missing[0]}}}", f"Pass {missing[0]}=..."
            )
        choices = [list(map(str, flatten(wildcards[name]))) for name in found.wildcards]
        return found.outputs_for(list(product(*choices)))

    def on_start(self, hook: H) -> H:
        """Run a shell command, or a function, before the first job."""
        return self._add_hook("start", hook, caller())

    def on_success(self, hook: H) -> H:
        """Run a shell command, or a function, when a run has finished all of its jobs."""
        return self._add_hook("success", hook, caller())

    def on_failure(self, hook: H) -> H:
        """Run a shell command, or a function, when a run ends with jobs unfinished."""
        return self._add_hook("failure", hook, caller())

    def __reduce__(self) -> tuple[Any, ...]:
        """A job's function that names the workflow gets its configuration, and no rules."""
        return SimpleNamespace, (), {"config": self.config}

    def _add(
        self, name: str, place: str, settings: dict[str, Any], *, explicit: bool
    ) -> Callable[[F], F]:
        for value in settings.values():
            for one in value.values() if isinstance(value, Mapping) else [value]:
                self._refuse_loop_variable(one, place)
        try:
            if not isinstance(name, str) or not name.strip() or not name.isprintable():
                raise JobyardError(
                    f"{name!r} is not a name", 'Give the name first, as in wf.rule("count", ...).'
                )
            name = plain(check_name(name))
            if other := self._rules.get(name):
                raise JobyardError(f"'{name}' is already defined at {other.place}", "Rename one.")
            rule = self._rules[name] = PythonRule(name, place, settings, explicit=explicit)
        except JobyardError as error:
            raise error.at(place) from None
        if explicit:
            self._explicit.add(name)

        def decorate(function: F) -> F:
            try:
                rule.set_function(function)
            except JobyardError as error:
                raise error.at(place) from None
            self._refuse_loop_variable(function, place)
            return function

        return decorate

    def _refuse_loop_variable(self, function: object, place: str) -> None:
        """Functions that are defined in a loop would all see its variable's last value."""
        if not isinstance(function, FunctionType):
            return
        if function.__code__ not in self._functions:
            self._functions[function.__code__] = function, dict(outside_values(function))
            return
        first, then = self._functions[function.__code__]
        for name, now in outside_values(first):
            if then.get(name, now) is now or name == "defaults" or callable(now):
                continue
            if describe_fully(then[name]) != describe_fully(now):
                raise JobyardError(
                    f"every job of this function would see the last value of '{name}'",
                    f"Pass it in params, or bind it with a last parameter, {name}={name}.",
                    place,
                )

    def _add_hook(self, moment: str, hook: H, place: str) -> H:
        if not isinstance(hook, str) and not callable(hook):
            raise JobyardError(f"{hook!r} is not a hook", "Give a command or a function.", place)
        self._hooks.setdefault(moment, []).append(hook)
        return hook


def blueprint_of(workflow: Builder) -> Blueprint:
    rules = workflow._rules.values()
    modules = cache(imported_modules)
    for rule in rules:
        rule.prepare(modules)
    jobs = [rule.job() for rule in rules if not rule.wildcards]
    named_only = bool(workflow._targets)
    return Blueprint(
        rules=[rule for rule in rules if rule.wildcards],
        jobs=jobs,
        default_jobs=[job for job in jobs if not named_only or job.id in workflow._explicit],
        default_paths=workflow._targets,
        policy=workflow._policy,
        hooks=workflow._hooks,
        place=workflow._place,
        texts=_texts(workflow),
        config=workflow.config,
    )


def _texts(workflow: Builder) -> dict[str, bytes]:
    """The files that define the rules, as they were executed, and their conda environments."""
    rules = workflow._rules.values()
    places = dict.fromkeys([workflow._place, *(rule.place for rule in rules)])
    texts = {
        path: "".join(linecache.getlines(os.path.abspath(path))).encode(errors="replace")
        for path in dict.fromkeys(place.rpartition(":")[0] for place in places)
    }
    software = (rule.software for rule in rules)
    return texts | {one.conda: one.definition for one in software if one and one.definition}
