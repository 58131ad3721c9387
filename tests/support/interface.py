"""The public interface, as lines that stay true for as long as old callers keep working."""

import enum
import inspect
import json
from importlib import import_module

import click
import msgspec

import jobyard
from jobyard.backends.registry import backend_class, backend_names
from jobyard.cli import jobyard as root
from jobyard.control.sites.site_settings import Common
from jobyard.formats.rule_settings import KEYWORDS

FOR_BACK_ENDS = ("base", "commands", "transport")
ALSO_PUBLIC = {
    "jobyard.model.context": ("JobContext", "ResourceContext"),
    "jobyard.model.outcome": ("Cause", "Outcome"),
    "jobyard.model.resources": ("Resources",),
    "jobyard.testing": ("BackendConformance",),
}
# These report what is stored, so every version must give the same values.
RECOLLECTIONS = (
    *("status", "history", "logs"),
    *("buffer list", "buffer show genome", "nodes", "exercise --last"),
)
OTHER_QUESTIONS = (
    *("run -n", "why failing", "why texts/a.txt", "history --summary", "graph"),
    *("sites local", "doctor", "simulate", "buffer usage", "buffer status", "buffer gc -n"),
    *("exercise --snapshot", "exercise --print-tests"),
)


def ask(project, questions):
    return {
        question: json.loads(project.jobyard(*question.split(), "--json", expect=None).stdout)
        for question in questions
    }


def fields_of(answers):
    return {
        f"jobyard {question} --json {path}"
        for question, answer in answers.items()
        for path in _paths(answer, "")
    }


def _paths(value, path):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from _paths(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _paths(item, f"{path}[]")


def names_and_flags():
    lines = {*_command(root, "jobyard"), *(f"rule keyword {name}" for name in KEYWORDS)}
    lines |= {f"site option {name}" for name in Common.__struct_fields__}
    for site in backend_names():
        if (kind := backend_class(site)).__module__.startswith("jobyard."):
            lines |= {
                f"site option {name} of {site}" for name in kind.options_type.__struct_fields__
            }
    for name in jobyard.__all__:
        lines |= set(_member(getattr(jobyard, name), f"jobyard.{name}"))
    for name, members in ALSO_PUBLIC.items():
        for member in members:
            lines |= set(_member(getattr(import_module(name), member), f"{name}.{member}"))
    for module in (import_module(f"jobyard.backends.{name}") for name in FOR_BACK_ENDS):
        for name, value in vars(module).items():
            if name[0] != "_" and getattr(value, "__module__", "") == module.__name__:
                lines |= set(_member(value, f"{module.__name__}.{name}"))
    return lines


def _command(command, name):
    yield name
    for position, one in enumerate(p for p in command.params if isinstance(p, click.Argument)):
        yield f"{name} argument {position}{' ...' * (one.nargs < 0)}{' required' * one.required}"
    for one in (p for p in command.params if isinstance(p, click.Option) and not p.hidden):
        for flag in (*one.opts, *one.secondary_opts):
            value = " VALUE" * (not one.is_flag) + " ..." * one.multiple
            yield f"{name} {flag}{value}{' required' * one.required}"
            yield from (f"{name} {flag} {choice}" for choice in getattr(one.type, "choices", ()))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for word in command.list_commands(context):
            yield from _command(command.get_command(context, word), f"{name} {word}")


def _member(value, name):
    yield name
    if inspect.isfunction(value):
        yield from _signature(value, name)
    elif isinstance(value, enum.EnumMeta):
        yield from (f"{name}.{member.name} = {member.value}" for member in value)
    elif inspect.isclass(value):
        if issubclass(value, msgspec.Struct) or inspect.isfunction(value.__init__):
            yield from _signature(value, name)
        if abstract := getattr(value, "__abstractmethods__", ()):
            yield f"{name} has subclasses define: {', '.join(sorted(abstract))}"
        for base in value.__mro__:
            if base.__module__.startswith("jobyard"):
                for key, member in vars(base).items():
                    if not key.startswith(("_", "test_")) and not inspect.ismemberdescriptor(
                        member
                    ):
                        is_method = inspect.isfunction(member)
                        yield from _member(member if is_method else None, f"{name}.{key}")


def _signature(function, name):
    """A parameter that is added must be optional, and come after the positional ones."""
    parameters = list(inspect.signature(function).parameters.values())
    for position, one in enumerate(parameters):
        stars = {one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**"}.get(one.kind, "")
        is_plain = isinstance(one.default, str | int | float | None) or one.default == ()
        default = "" if one.default is one.empty else f"={one.default!r}" if is_plain else "=..."
        place = f" at {position}" if one.kind <= one.POSITIONAL_OR_KEYWORD else ""
        if one.name != "self":
            yield f"{name}({stars}{one.name}{default}){place}"
    needed = [
        one.name
        for one in parameters
        if one.default is one.empty
        and one.name != "self"
        and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    ]
    yield f"{name} needs: {', '.join(needed) or 'nothing'}"
