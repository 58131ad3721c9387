"""What the user docs show, as lines that stay true for as long as their readers' programs work."""

import enum
import inspect
import json
import pkgutil
import re
from pathlib import Path

import click
import msgspec

import jobyard
from jobyard.backends.registry import backend_class, backend_names
from jobyard.cli import jobyard as root
from jobyard.formats.rule_settings import KEYWORDS
from jobyard.model.context import JobContext, ResourceContext
from jobyard.sites.settings import Common

DOCS = Path(__file__).parents[2] / "docs"
# Under `jobyard.`: what a back end of one's own imports, is given and returns.
FOR_BACK_ENDS = (
    *(f"backends.base.{name}" for name in ("Backend", "Busy", "Refused", "Unavailable", "Phase")),
    *(f"backends.base.{name}" for name in ("Submission", "Ticket", "Report", "Survey", "Node")),
    *(f"backends.commands.{name}" for name in ("CommandBackend", "job_name", "token_in")),
    *("backends.transport.LocalTransport", "testing.BackendConformance"),
)
MADE_BY_JOBYARD = ("RunFailed", "RunResult", "Submission", "Ticket")  # users only read these
# These report what is stored, so every version must give the same values.
RECOLLECTIONS = (
    *("status", "history", "logs"),
    *("buffer list", "buffer show genome", "nodes", "exercise --last"),
)
OTHER_QUESTIONS = (
    *("run -n", "why failing", "why texts/a.txt", "provenance *", "history --summary", "graph"),
    *("sites local", "doctor", "simulate", "buffer usage", "buffer status", "buffer gc -n"),
    *("exercise --snapshot", "exercise --print-tests"),
)


def ask(project, questions):
    return {
        question: json.loads(project.jobyard(*question.split(), "--json", expect=None).stdout)
        for question in questions
    }


def _code_words(*pages):
    """The words that these pages show as code."""
    spans = (span for page in pages for span in re.findall(r"`+[^`]+`+", page.read_text()))
    return {word for span in spans for word in re.findall(r"\w+", span)}


def fields_of(answers):
    shown = _code_words(*DOCS.rglob("*.md"))
    return {
        f"jobyard {question} --json {path}"
        for question, answer in answers.items()
        for path in _paths(answer, "")
        if shown.issuperset(re.findall(r"\w+", path))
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
    shown = _code_words(*DOCS.rglob("*.md"))
    for name in jobyard.__all__:
        lines |= set(_member(getattr(jobyard, name), f"jobyard.{name}", shown))
    for kind, user in (JobContext, "a job's function"), (ResourceContext, "a resource's function"):
        lines |= {f"{user} gets job.{name}" for name in _attributes(kind) & shown}
    shown = _code_words(DOCS / "sites/writing-a-backend.md") | {"run", "write"}  # of a transport
    for name in (f"jobyard.{name}" for name in FOR_BACK_ENDS):
        lines |= set(_member(pkgutil.resolve_name(name), name, shown))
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


def _member(value, name, shown):
    yield name
    if inspect.isfunction(value):
        yield from _signature(value, name)
    elif isinstance(value, enum.EnumMeta):
        yield from (f"{name}.{member.name}" for member in value)
    elif inspect.isclass(value):
        has_own_init = issubclass(value, msgspec.Struct) or inspect.isfunction(value.__init__)
        if has_own_init and value.__name__ not in MADE_BY_JOBYARD:
            yield from _signature(value, name)
        if abstract := getattr(value, "__abstractmethods__", ()):
            yield f"{name} has subclasses define: {', '.join(sorted(abstract))}"
        for key in _attributes(value) & {*shown, *getattr(value, "__struct_fields__", ())}:
            yield from _member(_method(value, key), f"{name}.{key}", shown)


def _method(kind, name):
    return found if inspect.isfunction(found := getattr(kind, name, None)) else None


def _attributes(kind):
    """Those that are not private, nor listed for `Backend` already."""
    bases = [kind, *(base for base in kind.__mro__ if base.__name__ != "Backend")]
    bases = [base for base in bases if base.__module__.startswith("jobyard")]
    names = {name for base in bases for name in (*vars(base), *inspect.get_annotations(base))}
    return {name for name in names if not name.startswith("_")}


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
